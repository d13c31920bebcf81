"""The native functions of heedful.torch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, overload

import torch
from torch import Tensor
from torch._C import _is_any_autocast_enabled

from heedful import _abi, _batch, _native, _shapes
from heedful._explanation import Explanation
from heedful._options import (
    DIFFERENTIABLE,
    Arrays,
    Settings,
    is_wide,
    lists_options,
    needs_seed,
    read_options,
    require_values,
)
from heedful.torch import _dtensor, _eager, _kernels, _operators, _seeds

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from heedful._options import Options


def autocast(arrays: Arrays) -> Arrays:
    """Lowers q, k and v as autocast does for PyTorch's attention, which leaves fp64 alone."""
    device_type = arrays.q.device.type
    if device_type not in ("cpu", "cuda") or not torch.is_autocast_enabled(device_type):
        return arrays
    dtype = torch.get_autocast_dtype(device_type)

    def cast(tensor: Tensor | None, kept: torch.dtype) -> Tensor | None:
        if tensor is None or not tensor.is_floating_point() or tensor.dtype in (kept, torch.float64):
            return tensor
        return tensor.to(dtype)

    q, k, v = (cast(tensor, dtype) for tensor in (arrays.q, arrays.k, arrays.v))
    bias, sinks = cast(arrays.bias, torch.float32), cast(arrays.sinks, torch.float32)
    return arrays._replace(q=q, k=k, v=v, bias=bias, sinks=sinks)


def _without_repeats(arrays: Arrays) -> Arrays:
    """A trained bias stays whole, as its gradient does; under vmap any may be trained."""
    if arrays.mask is not None:
        arrays = _batch.without_repeats(arrays, "mask", arrays.mask.stride())
    if arrays.bias is None or arrays.bias.requires_grad or torch._C._are_functorch_transforms_active():
        return arrays
    return _batch.without_repeats(arrays, "bias", arrays.bias.stride())


def checked(arrays: Arrays) -> Arrays:
    if arrays.q.is_nested or arrays.k.is_nested:
        name, side = ("q", "q") if arrays.q.is_nested else ("k", "kv")
        raise ValueError(
            f"{name} is a nested tensor; give its values(), with its offsets() as {side}_offsets"
        )
    if arrays.alibi is not None and arrays.alibi.requires_grad and torch.is_grad_enabled():
        raise ValueError("alibi requires a gradient, but its slopes have none; detach them, or train a bias")
    if arrays.q.ndim > 4:
        arrays = _without_repeats(arrays)
    return autocast(arrays) if _is_any_autocast_enabled() else arrays


def seeded(arrays: Arrays, settings: Settings) -> Arrays:
    if not needs_seed(arrays, settings):
        return arrays
    q = arrays.q
    seed = _seeds.new_seed(q)
    return arrays._replace(
        seeds=_dtensor.common_seed(seed, q.device_mesh) if _dtensor.is_dtensor(q) else seed
    )


def attend(
    arrays: Arrays,
    settings: Settings,
    out_dtype: torch.dtype | None = None,
    with_lse: bool = False,
    transposed: bool = False,
) -> tuple[Tensor, Any]:
    """attention() on options already read; lse is None unless asked for.

    With `transposed`, q, k, v and out are (B, H, T, D), out lies in memory as q does, and there is no lse.
    """
    arrays = seeded(checked(arrays), settings)
    wide = out_dtype is not None and is_wide(out_dtype, arrays.q.dtype, torch.float32)
    results = _eager.attention(arrays, settings, wide, with_lse, transposed)
    return results or _attend_by_operator(arrays, settings, wide, with_lse, transposed)


def _attend_by_operator(
    arrays: Arrays, settings: Settings, wide: bool, with_lse: bool, transposed: bool
) -> tuple[Tensor, Any]:
    def run(arrays: Arrays, settings: Settings) -> tuple[Tensor, Any]:
        out, lse, _ = _operators.attention(*arrays, *settings, wide, transposed, False)
        return out, lse if with_lse else None

    if transposed:
        arrays = _eager.transpose_inputs(arrays)
    if _dtensor.is_dtensor(arrays.q):
        out_dtype = torch.float32 if wide else None
        out, lse = _dtensor.attend_locally(lambda a, s: attend(a, s, out_dtype, with_lse), arrays, settings)
    else:
        out, lse = _batch.fold_batch(torch, run, arrays, settings)
    return _eager.transpose(out) if transposed else out, lse


@overload
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    out_dtype: torch.dtype | None = None,
    return_lse: Literal[False] = False,
    **options: Unpack[Options[Tensor]],
) -> Tensor: ...
@overload
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    out_dtype: torch.dtype | None = None,
    return_lse: Literal[True],
    **options: Unpack[Options[Tensor]],
) -> tuple[Tensor, Tensor]: ...
@lists_options
def attention(
    q: Any, k: Any, v: Any, *, out_dtype: Any = None, return_lse: bool = False, **options: Any
) -> Any:
    """Attention of q (B, T, H, D) over k (B, S, Hk, D) and v (B, S, Hk, Dv).

    Returns out (B, T, H, Dv), or with `return_lse` (out, lse), where lse is (B, H, T). Both have gradients,
    which reach q, k, v, bias and sinks. docs/contract.md explains the options.
    """
    if out_dtype is None and not return_lse:
        out = _eager.usual_attention(q, k, v, options, False)
        if out is not None:
            return out
    require_values(v)
    results = attend(*read_options(Tensor, q, k, v, options), out_dtype, return_lse)
    return results if return_lse else results[0]


@lists_options
def scores(
    q: Tensor, k: Tensor, *, out_dtype: torch.dtype | None = None, **options: Unpack[Options[Tensor]]
) -> Tensor:
    """The attention weights after dropout, (B, H, T, S). For packed sequences T and S are the two maxima."""
    arrays, settings = read_options(Tensor, q, k, None, options)
    arrays = seeded(checked(arrays), settings)
    wide = is_wide(out_dtype, arrays.q.dtype, torch.float32)

    def run(arrays: Arrays, settings: Settings) -> tuple[Tensor]:
        return (_operators.scores(*arrays, *settings, wide),)

    weights: Tensor = _batch.fold_batch(torch, run, arrays, _shapes.with_packed_sizes(arrays, settings))[0]
    return weights


def merge(outs: Sequence[Tensor] | Tensor, lses: Sequence[Tensor] | Tensor) -> tuple[Tensor, Tensor]:
    """(out, lse) over the union of disjoint key sets, from those of each set. Give sinks to one set only."""
    return _batch.fold_merge(_operators.merge, Tensor, outs, lses)


@lists_options
def explain(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    out_dtype: torch.dtype | None = None,
    return_lse: bool = False,
    **options: Unpack[Options[Tensor]],
) -> Explanation:
    """Which back end attention() would run with these arguments, and why the others would not."""
    require_values(v)
    arrays, settings = read_options(Tensor, q, k, v, options)
    arrays, settings = _batch.first_folded(torch, checked(arrays), settings)
    inputs = zip(DIFFERENTIABLE, arrays, strict=False)
    trained = [name for name, x in inputs if x is not None and x.requires_grad and torch.is_grad_enabled()]
    wide = is_wide(out_dtype, arrays.q.dtype, torch.float32)
    settings = _kernels.with_global_settings(arrays.q, settings)
    _native.Problem(arrays, settings, None).validate()
    return _abi.explain(arrays, settings, _kernels.describe, wide, trained)
