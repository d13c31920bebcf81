#include "core/arguments.h"

#include <algorithm>
#include <cstdlib>
#include <span>

namespace heedful {
namespace {

constexpr int64_t kMostElements = int64_t{1} << 58;

std::string listed(const int64_t* numbers, int count) {
  std::string text = "(";
  for (int i = 0; i < count; ++i) text += (i == 0 ? "" : ", ") + std::to_string(numbers[i]);
  return text + ")";
}

std::string spelled(const Shape& shape) {
  std::string text = "(";
  for (int i = 0; i < shape.rank(); ++i) {
    const Axis& axis = shape[i];
    text += concat(i == 0 ? "" : ", ", axis.name);
    if (axis.size == Axis::kAny) continue;
    text += concat(" = ", axis.size, axis.may_be_one && axis.size != 1 ? " or 1" : "");
  }
  return text + ")";
}

std::string spelled(DTypes dtypes) {
  std::string text;
  for (heedful_dtype dtype = HEEDFUL_BOOL; dtype <= HEEDFUL_FLOAT8_E5M2; ++dtype) {
    if (dtypes.has(dtype)) text += concat(text.empty() ? "" : " or ", name_of(static_cast<DType>(dtype)));
  }
  return text;
}

void check_dtype(const char* name, const heedful_tensor& tensor, DTypes dtypes) {
  if (dtypes.has(tensor.dtype)) return;
  if (!given(tensor) && tensor.data == nullptr) refuse(name, " is absent, but must be given");
  if (!given(tensor)) refuse(name, " has data but no dtype, which must be ", spelled(dtypes));
  if (tensor.dtype < 0 || tensor.dtype > HEEDFUL_FLOAT8_E5M2) {
    refuse(name, " has the unknown dtype ", tensor.dtype, ", but must be ", spelled(dtypes));
  }
  refuse(name, " has dtype ", name_of(dtype_of(tensor)), ", but must be ", spelled(dtypes));
}

[[noreturn]] void refuse_shape(const char* name, const heedful_tensor& tensor, const std::string& wanted) {
  if (tensor.rank < 0 || tensor.rank > HEEDFUL_MAX_RANK) {
    refuse(name, " has ", tensor.rank, " axes, but must be ", wanted);
  }
  refuse(name, " has shape ", listed(tensor.sizes, tensor.rank), ", but must be ", wanted);
}

bool matches(const heedful_tensor& tensor, const Shape& shape) {
  if (tensor.rank != shape.rank()) return false;
  for (int i = 0; i < tensor.rank; ++i) {
    const int64_t size = tensor.sizes[i];
    const Axis& axis = shape[i];
    if (size < 0 || (axis.size != Axis::kAny && size != axis.size && !(axis.may_be_one && size == 1))) {
      return false;
    }
  }
  return true;
}

void check_strides(const char* name, const heedful_tensor& tensor, Role role) {
  uint64_t reach = 0;
  for (int i = 0; i < tensor.rank; ++i) {
    if (tensor.sizes[i] <= 1) continue;
    const int64_t stride = tensor.strides[i];
    if (role == Role::kResult && stride <= 0 && has_elements(tensor)) {
      refuse(name, " has strides ", listed(tensor.strides, tensor.rank),
             ", but a result's must be positive, so that it does not overlap itself");
    }
    const uint64_t step = stride < 0 ? -static_cast<uint64_t>(stride) : stride;
    uint64_t more = 0;
    if (__builtin_mul_overflow(step, tensor.sizes[i] - 1, &more) || more > kMostElements - reach) {
      refuse(name, " has shape ", listed(tensor.sizes, tensor.rank), " and strides ",
             listed(tensor.strides, tensor.rank), ", but must span fewer than 2^58 elements");
    }
    reach += more;
  }
}

void check_data(const char* name, const heedful_tensor& tensor, bool runs) {
  const int bytes = size_of(dtype_of(tensor));
  if (runs && tensor.data == nullptr && has_elements(tensor)) {
    refuse(name, " has elements, so its data must not be NULL");
  }
  if ((reinterpret_cast<uintptr_t>(tensor.data) & (bytes - 1)) != 0 && has_elements(tensor)) {
    refuse(name, " has its data at ", tensor.data, ", but must be aligned to its ", bytes, "-byte elements");
  }
}

Device device_of(const char* name, const heedful_tensor& tensor) {
  if (tensor.device_type == HEEDFUL_DEVICE_CPU) return {};
  if (tensor.device_type != HEEDFUL_DEVICE_CUDA) {
    refuse(name, " has device type ", tensor.device_type, ", but must be on the CPU or a CUDA device");
  }
  return {tensor.device_type, tensor.device_index};
}

}  // namespace

const char* name_of(DType dtype) {
  static constexpr std::array kNames = {"absent",   "bool",    "int32",   "int64",         "float16",
                                        "bfloat16", "float32", "float64", "float8_e4m3fn", "float8_e5m2"};
  return kNames.at(static_cast<size_t>(dtype));
}

std::string name_of(Device device) {
  return device.type == HEEDFUL_DEVICE_CPU ? "cpu" : concat("cuda:", device.index);
}

bool has_elements(const heedful_tensor& tensor) {
  return std::ranges::none_of(std::span(tensor.sizes, tensor.rank), [](int64_t size) { return size == 0; });
}

int64_t size_from_end(const heedful_tensor& tensor, int place) {
  const bool exists = tensor.rank >= place && tensor.rank <= HEEDFUL_MAX_RANK;
  return exists ? tensor.sizes[tensor.rank - place] : 1;
}

Shape Shape::or_ones() const {
  Shape shape = *this;
  for (int i = 0; i < rank_; ++i) shape.axes_[i].may_be_one = true;
  return shape;
}

Shape Shape::sized_like(const heedful_tensor& tensor) const {
  Shape shape = *this;
  for (int i = 0; i < rank_; ++i) shape.axes_[i] = {axes_[i].name, axes_[i].stride, tensor.sizes[i]};
  return shape;
}

Shape batch_axes(int rank, int64_t outer, int64_t inner) {
  Shape shape;
  if (rank == 1) shape.append(Axis{"B", &View::inner, inner});
  if (rank > 1) shape.append(Axis{"B1", &View::outer, outer}, Axis{"B2", &View::inner, inner});
  return shape;
}

heedful_tensor compact_tensor(const Shape& shape, DType dtype, Device device) {
  heedful_tensor tensor{};
  tensor.dtype = static_cast<heedful_dtype>(dtype);
  tensor.rank = shape.rank();
  tensor.device_type = device.type;
  tensor.device_index = device.index;
  int64_t stride = 1;
  for (int i = shape.rank() - 1; i >= 0; --i) {
    tensor.sizes[i] = shape[i].size;
    tensor.strides[i] = stride;
    stride *= std::max<int64_t>(shape[i].size, 1);
  }
  return tensor;
}

TensorChecker::TensorChecker(const char* first_name, const heedful_tensor& first, bool runs)
    : first_name_(first_name), device_(device_of(first_name, first)), runs_(runs) {}

View TensorChecker::required(const char* name, const heedful_tensor& tensor, const Shape& shape,
                             DTypes dtypes, Role role) const {
  check_dtype(name, tensor, dtypes);
  if (!matches(tensor, shape)) refuse_shape(name, tensor, spelled(shape));
  const Device device = device_of(name, tensor);
  if (device.type != device_.type || device.index != device_.index) {
    refuse(name, " is on device ", name_of(device), ", but must be on ", name_of(device_), ", like ",
           first_name_);
  }
  check_strides(name, tensor, role);
  check_data(name, tensor, runs_);

  View view{tensor.data, dtype_of(tensor)};
  for (int i = 0; i < tensor.rank; ++i) view.*shape[i].stride = tensor.sizes[i] > 1 ? tensor.strides[i] : 0;
  return view;
}

Fp8Scale TensorChecker::scale(const char* name, const heedful_tensor& tensor, const Shape& batch,
                              int64_t kv_heads) const {
  const auto shape = [&] {
    if (tensor.rank == 0) return Shape();
    return ((tensor.rank == 1 ? Shape() : batch) + Axis{"Hk", &View::head, kv_heads}).or_ones();
  };
  const View view = optional(name, tensor, shape, {DType::kFloat32});
  const auto narrow = [&](int64_t stride) {
    if (std::abs(stride) > kMostRows) refuse(name, " has the stride ", stride, ", but must be below 2^31");
    return static_cast<int32_t>(stride);
  };
  return {static_cast<const float*>(view.data), view.given(), narrow(view.outer), narrow(view.inner),
          narrow(view.head)};
}

void check_outline(const char* name, const heedful_tensor& tensor, DTypes dtypes, int least, int most,
                   const char* axes) {
  check_dtype(name, tensor, dtypes);
  if (tensor.rank < least || tensor.rank > most) refuse_shape(name, tensor, axes);
  for (int i = 0; i < tensor.rank; ++i) {
    if (tensor.sizes[i] < 0) refuse_shape(name, tensor, concat(axes, ", with no negative size"));
  }
}

void check_count(const char* what, std::initializer_list<int64_t> sizes) {
  int64_t count = 1;
  for (const int64_t size : sizes) {
    if (__builtin_mul_overflow(count, std::max<int64_t>(size, 1), &count) || count > kMostElements) {
      refuse(what, " are ", listed(sizes.begin(), static_cast<int>(sizes.size())),
             ", but their product must be below 2^58");
    }
  }
}

}  // namespace heedful
