// A validated tensor, on the five named axes that every back end indexes by.
#pragma once

#include "core/base.h"

namespace heedful {

// The numbers are those of the C ABI.
enum class DType : int32_t {
  kAbsent,
  kBool,
  kInt32,
  kInt64,
  kFloat16,
  kBfloat16,
  kFloat32,
  kFloat64,
  kFloat8E4m3,
  kFloat8E5m2
};

HEEDFUL_INLINE constexpr int size_of(DType dtype) {
  if (dtype == DType::kInt64 || dtype == DType::kFloat64) return 8;
  if (dtype == DType::kInt32 || dtype == DType::kFloat32) return 4;
  return dtype == DType::kFloat16 || dtype == DType::kBfloat16 ? 2 : 1;
}

// A sequence's place on the two batch axes. With fewer axes, outer is 0.
struct BatchIndex {
  int64_t outer = 0;
  int64_t inner = 0;
};

// Strides are in elements, and 0 on every axis that the tensor lacks or has with size 1.
//
//   tensor                               batch   head   row        column
//   q, k, v, out, their gradients        yes     yes    position   feature
//   bias, mask, weights                  yes     yes    query      key
//   kv_indices                           yes     yes    block      entry
//   lse                                  yes     yes    query
//   segments                             yes            position
//   alibi, sinks                         yes     yes
//   lengths, offsets                     yes
//   page_table                           yes                       page
//   dropout origins                                                which
//
// Packed tensors have inner == 0; Sequence says where their rows begin. Paged k and v have outer == 0, and
// inner steps from one page of the pool to the next.
struct View {
  void* data = nullptr;
  DType dtype = DType::kAbsent;
  int32_t heads_per_slice = 1;  // H / Hk where a bias, its gradient, a mask or lists have Hk heads
  int64_t outer = 0;
  int64_t inner = 0;
  int64_t head = 0;
  int64_t row = 0;
  int64_t column = 0;

  // Not the same as having data: a call that only measures has none.
  HEEDFUL_INLINE bool given() const { return dtype != DType::kAbsent; }

  // The head to give offset() and at() for query head h. Apart from them, so that q, k and v pay nothing.
  HEEDFUL_INLINE int64_t slice(int64_t h) const { return heads_per_slice == 1 ? h : h / heads_per_slice; }

  HEEDFUL_INLINE int64_t offset(BatchIndex b, int64_t h = 0, int64_t r = 0, int64_t c = 0) const {
    return b.outer * outer + b.inner * inner + h * head + r * row + c * column;
  }

  template <class T>
  HEEDFUL_INLINE T* at(BatchIndex b, int64_t h = 0, int64_t r = 0, int64_t c = 0) const {
    return static_cast<T*>(data) + offset(b, h, r, c);
  }

  // For int32 and int64 tensors.
  HEEDFUL_INLINE int64_t integer(int64_t element) const {
    return dtype == DType::kInt32 ? static_cast<const int32_t*>(data)[element]
                                  : static_cast<const int64_t*>(data)[element];
  }
};

// An integer for each sequence. Smaller than its View, as kernels' parameters are nearly full.
struct SequenceIntegers {
  void* data = nullptr;
  DType dtype = DType::kAbsent;
  int64_t outer = 0;
  int64_t inner = 0;

  HEEDFUL_INLINE static SequenceIntegers of(const View& view) {
    return {view.data, view.dtype, view.outer, view.inner};
  }
  HEEDFUL_INLINE bool given() const { return dtype != DType::kAbsent; }
  HEEDFUL_INLINE int64_t at(BatchIndex b) const {
    return View{data, dtype}.integer(b.outer * outer + b.inner * inner);
  }
};

}  // namespace heedful
