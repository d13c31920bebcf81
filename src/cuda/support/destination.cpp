#include "cuda/support/destination.h"

#include "cuda/kernels/support/params.h"

namespace heedful::cuda {

Destination Destination::of_rows(Call& call, const View& result, DType dtype, const Extents& extents,
                                 int parts) {
  Destination destination = of_elements(call, result, extents, parts);
  if (result.given() && parts == 1 &&
      (result.dtype != dtype || extents.columns % kPiece != 0 || !rows_are_aligned(result, extents))) {
    destination.stage(call, dtype);
  }
  return destination;
}

Destination Destination::of_elements(Call& call, const View& result, const Extents& extents, int parts) {
  Destination destination(result, extents, parts);
  if (result.given() && parts > 1) destination.stage(call, DType::kFloat32);
  return destination;
}

Destination Destination::of_heads(Call& call, const View& result, const Extents& extents, int parts) {
  Destination destination(result, extents, parts);
  if (!result.given() || parts == 1) return destination;
  Extents all = extents;
  all.heads *= parts;
  destination.view_ = destination.first_part_ = compact_view(call, DType::kFloat32, all);
  destination.part_stride_ = destination.view_.head;
  destination.first_part_.head *= parts;
  return destination;
}

void Destination::stage(Call& call, DType dtype) {
  Extents all = extents_;
  all.outer *= parts_;
  view_ = compact_view(call, dtype, all);
  part_stride_ = view_.outer * extents_.outer;
  if (extents_.outer == 1) view_.outer = 0;
  first_part_ = view_;
}

void Destination::finish(Launcher& launcher) const {
  if (first_part_.given()) sum_parts(launcher, first_part_, parts_, part_stride_, result_, extents_);
}

}  // namespace heedful::cuda
