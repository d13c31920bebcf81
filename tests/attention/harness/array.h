// A tensor's values on the host, whatever its dtype and layout.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "harness/doubles.h"
#include "heedful/heedful.h"

namespace harness {

// Every array has these five axes, with size 1 where the tensor lacks one.
enum AxisIndex : uint8_t { kOuter, kInner, kHead, kRow, kColumn };
using Index = std::array<int64_t, 5>;

struct Array {
  Array() = default;
  // Zeros.
  Array(heedful_dtype element, std::vector<AxisIndex> order, const Index& all_sizes)
      : dtype(element), axes(std::move(order)) {
    for (const AxisIndex axis : axes) sizes[axis] = shown[axis] = all_sizes[axis];
    values = Doubles(sizes[0] * sizes[1] * sizes[2] * sizes[3] * sizes[4]);
  }

  bool given() const { return dtype != HEEDFUL_ABSENT; }

  // Axes of size 1 broadcast.
  size_t place(const Index& index) const {
    int64_t at = 0;
    for (size_t axis = 0; axis < 5; ++axis) at = at * sizes[axis] + (sizes[axis] == 1 ? 0 : index[axis]);
    return at;
  }
  Index index_of(size_t place) const {
    Index index{};
    for (size_t axis = 5; axis-- > 0; place /= sizes[axis])
      index[axis] = static_cast<int64_t>(place % sizes[axis]);
    return index;
  }
  double& operator[](const Index& index) { return values[place(index)]; }
  double operator[](const Index& index) const { return values[place(index)]; }
  int64_t integer(const Index& index) const { return static_cast<int64_t>((*this)[index]); }

  // Sets each value to value_at(its index).
  template <class Function>
  void fill(Function value_at) {
    Index index{};
    for (double& value : values) {
      value = static_cast<double>(value_at(index));
      for (size_t axis = 5; axis-- > 0 && ++index[axis] == sizes[axis];) index[axis] = 0;
    }
  }

  heedful_dtype dtype = HEEDFUL_ABSENT;
  std::vector<AxisIndex> axes;  // those that the C ABI sees, in its order
  Index sizes = {1, 1, 1, 1, 1};
  Index shown = {1, 1, 1, 1, 1};  // the sizes that the C ABI sees: where larger, the stride is 0
  Doubles values;
};

// By their names in the C ABI.
using Arrays = std::map<std::string, Array>;

// An absent array if there is none.
inline const Array& find(const Arrays& arrays, const std::string& name) {
  static const Array absent;
  const auto found = arrays.find(name);
  return found == arrays.end() ? absent : found->second;
}

}  // namespace harness
