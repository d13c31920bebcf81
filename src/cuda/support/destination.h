// Where a kernel writes a result: in place if it can, and else to the workspace until finish().
#pragma once

#include "cuda/support/support.h"

namespace heedful::cuda {

// The result may be absent. Several parts are fp32 tensors, part_stride() apart, which finish() sums.
class Destination {
 public:
  // For a kernel that writes `dtype` in whole, aligned pieces of rows.
  static Destination of_rows(Call& call, const View& result, DType dtype, const Extents& extents,
                             int parts = 1);
  // For a kernel that serves any strides and dtype.
  static Destination of_elements(Call& call, const View& result, const Extents& extents, int parts);
  // The same, but a head's parts are neighbouring heads of view().
  static Destination of_heads(Call& call, const View& result, const Extents& extents, int parts);

  const View& view() const { return view_; }
  int64_t part_stride() const { return part_stride_; }

  void finish(Launcher& launcher) const;

 private:
  Destination(const View& result, const Extents& extents, int parts)
      : result_(result), view_(result), extents_(extents), parts_(parts) {}

  void stage(Call& call, DType dtype);

  View result_;
  View view_;
  View first_part_;  // absent if the kernel writes in place
  Extents extents_;
  int parts_;
  int64_t part_stride_ = 0;
};

}  // namespace heedful::cuda
