// Checks one tensor of the C ABI against what a call needs of it, and turns it into a View.
#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>
#include <string>

#include "core/backend.h"

namespace heedful {

constexpr int64_t kMostRows = INT32_MAX;

template <class... Pieces>
[[noreturn, gnu::cold, gnu::noinline]] void refuse(const Pieces&... pieces) {
  fail(HEEDFUL_INVALID_ARGUMENT, pieces...);
}

const char* name_of(DType dtype);
std::string name_of(Device device);

inline bool given(const heedful_tensor& tensor) { return tensor.dtype != HEEDFUL_ABSENT; }
inline DType dtype_of(const heedful_tensor& tensor) { return static_cast<DType>(tensor.dtype); }
inline DType lse_dtype(DType input) { return input == DType::kFloat64 ? DType::kFloat64 : DType::kFloat32; }
bool has_elements(const heedful_tensor& tensor);

// The size of the axis that is `place` from the end, or 1 if there is none. The tensor need not be valid.
int64_t size_from_end(const heedful_tensor& tensor, int place);

class DTypes {
 public:
  constexpr DTypes(std::initializer_list<DType> dtypes) {
    for (const DType dtype : dtypes) bits_ |= 1U << static_cast<int>(dtype);
  }
  constexpr DTypes operator|(DTypes others) const {
    others.bits_ |= bits_;
    return others;
  }
  bool has(heedful_dtype dtype) const { return dtype > 0 && dtype < 32 && (bits_ >> dtype & 1U) != 0; }

 private:
  uint32_t bits_ = 0;
};

constexpr DTypes kFloats = {DType::kFloat16, DType::kBfloat16, DType::kFloat32, DType::kFloat64};
constexpr DTypes kFp8 = {DType::kFloat8E4m3, DType::kFloat8E5m2};
constexpr DTypes kIntegers = {DType::kInt32, DType::kInt64};

// An axis that a tensor must have, and the stride of the View that it sets.
struct Axis {
  static constexpr int64_t kAny = -1;

  const char* name;
  int64_t View::* stride;
  int64_t size = kAny;
  bool may_be_one = false;
};

class Shape {
 public:
  // A copy just after these stores would stall, so the shapes that every call needs are built in place.
  template <class... Axes>
  void append(const Axes&... axes) {
    ((axes_.at(rank_++) = axes), ...);
  }
  Shape operator+(const Axis& axis) const {
    Shape longer = *this;
    longer.append(axis);
    return longer;
  }
  // With every axis allowed to be 1.
  Shape or_ones() const;
  // With the sizes of a tensor that matches.
  Shape sized_like(const heedful_tensor& tensor) const;

  int rank() const { return rank_; }
  const Axis& operator[](int i) const { return axes_[i]; }

 private:
  std::array<Axis, HEEDFUL_MAX_RANK> axes_;  // NOLINT(*-member-init): only rank_ of them are read
  int rank_ = 0;
};

// The last `rank` of the two batch axes.
Shape batch_axes(int rank, int64_t outer, int64_t inner);

// A tensor with compact strides and no data.
heedful_tensor compact_tensor(const Shape& shape, DType dtype, Device device);

enum class Role : uint8_t { kInput, kResult };

// Holds all tensors of a call to the device of the first.
class TensorChecker {
 public:
  TensorChecker(const char* first_name, const heedful_tensor& first, bool runs);

  Device device() const { return device_; }
  bool runs() const { return runs_; }

  View required(const char* name, const heedful_tensor& tensor, const Shape& shape, DTypes dtypes,
                Role role = Role::kInput) const;

  // Absent if the tensor is. `shape` is a function, so that an option that is off costs nothing.
  template <class MakeShape>
  View optional(const char* name, const heedful_tensor& tensor, MakeShape shape, DTypes dtypes,
                Role role = Role::kInput) const {
    if (!given(tensor) && tensor.data == nullptr) return {};
    return required(name, tensor, shape(), dtypes, role);
  }

  // The scale of an fp8 tensor, which may lack its batch axes, or all axes.
  Fp8Scale scale(const char* name, const heedful_tensor& tensor, const Shape& batch, int64_t kv_heads) const;

 private:
  const char* first_name_;
  Device device_;
  bool runs_;
};

// Checks the dtype, and that the rank is within [least, most], so that the sizes can be read.
void check_outline(const char* name, const heedful_tensor& tensor, DTypes dtypes, int least, int most,
                   const char* axes);

// Keeps products of these sizes, and byte counts made of them, far from overflow.
void check_count(const char* what, std::initializer_list<int64_t> sizes);

}  // namespace heedful
