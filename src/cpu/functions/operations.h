// The interpreter's operations. Each works on many lines of kStrip values, which pays for its call.
//
// A bool is an int32 with all bits equal.
#pragma once

#include "core/operations.h"
#include "core/view.h"

namespace heedful::cpu {

// Lines of kStrip values. With a pitch of 0 they are all one, and with one of minus a value they overlap, so
// that each diagonal has one value.
struct Operand {
  char* data = nullptr;
  int64_t pitch = 0;  // in bytes

  template <class T>
  T* line(int64_t number) const {
    return reinterpret_cast<T*>(data + number * pitch);
  }
};

// An operand that the operation lacks repeats the first.
struct Arguments {
  Operand result, a, b, c;
  const void* tensor;  // of a load
  int lines;
};

// Returns whether an index was out of range, which only kPosition can find. Its operand b is the size.
using Operation = bool (*)(const Arguments& arguments);

// An instruction set's operation. `from` is the type of the last operand. A cast of a real to int64 is
// to_integer(), and one to int32 must be in range.
using VectorOperations = Operation (*)(Op op, DType from, DType to);

// Those for which fp64 takes the C library's functions.
Operation fp64_elementary(Op op);
Operation load_operation(DType tensor, DType offset, DType real);

// One element of a captured tensor.
double element_at(const void* data, DType dtype, int64_t offset);

}  // namespace heedful::cpu
