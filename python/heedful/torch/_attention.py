"""The native functions of heedful.torch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal, overload

import torch
from torch import Tensor

from heedful import _abi, _batch, _shapes
from heedful._explanation import Explanation
from heedful._function import NO_FUNCTIONS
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
from heedful._table import LARGE, WITHOUT_GRADIENT
from heedful.torch import _dtensor, _eager, _extended, _kernels, _operators, _private, _seeds, _subgraphs
from heedful.torch._library import copied, refuse_lost_tangents
from heedful.torch._schema import arguments_of, join
from heedful.torch._tracing import Extras, traced

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from heedful._options import Options, OptionsAndFunctions


def autocast(arrays: Arrays) -> Arrays:
    """Lowers q, k and v as autocast does for PyTorch's attention, which leaves fp64 alone; and fp8."""
    device_type = arrays.q.device.type
    if device_type not in ("cpu", "cuda") or not torch.is_autocast_enabled(device_type):
        return arrays
    dtype = torch.get_autocast_dtype(device_type)

    def cast(tensor: Tensor | None, kept: torch.dtype) -> Tensor | None:
        if (
            tensor is None
            or not tensor.is_floating_point()
            or tensor.dtype in (kept, torch.float64, *_kernels.FP8)
        ):
            return tensor
        return tensor.to(dtype)

    q, k, v = (cast(tensor, dtype) for tensor in (arrays.q, arrays.k, arrays.v))
    bias, sinks = cast(arrays.bias, torch.float32), cast(arrays.sinks, torch.float32)
    return arrays._replace(q=q, k=k, v=v, bias=bias, sinks=sinks)


def _without_repeats(arrays: Arrays) -> Arrays:
    """A trained bias stays whole, as its gradient does; under vmap any may be trained."""
    for name in LARGE:
        tensor = getattr(arrays, name)
        if (
            tensor is None
            or tensor.requires_grad
            or (name in DIFFERENTIABLE and _private.may_be_transformed())
        ):
            continue
        arrays = _batch.without_repeats(arrays, name, tensor.stride())
    return arrays


def _checked_fp8(arrays: Arrays) -> Arrays:
    """The core refuses a gradient too, but a compiler would not ask it before the graph runs."""
    for name, tensor in zip(DIFFERENTIABLE, arrays, strict=False):
        if tensor is not None and tensor.requires_grad and torch.is_grad_enabled():
            raise ValueError(
                f"{name} requires a gradient, but k has dtype {arrays.k.dtype}, and fp8 inputs serve the"
                " forward pass only; call it under torch.no_grad()"
            )
    # A scale without axes has no place for vmap's.
    scales = {name: getattr(arrays, name) for name in ("q_scale", "k_scale", "v_scale")}
    heads = arrays.k.shape[-2:-1]
    return arrays._replace(
        **{name: x.expand(heads) for name, x in scales.items() if x is not None and x.ndim == 0}
    )


def _is_wide(out_dtype: torch.dtype | None, q: Tensor) -> bool:
    """The operators give no fp16 for fp8 queries, so that is rounded from fp32."""
    if out_dtype is torch.float16 and q.dtype in _kernels.FP8:
        return True
    return is_wide(out_dtype, _kernels.widened(q.dtype), torch.float32)


def checked(arrays: Arrays) -> Arrays:
    if arrays.q.is_nested or arrays.k.is_nested:
        name, side = ("q", "q") if arrays.q.is_nested else ("k", "kv")
        raise ValueError(
            f"{name} is a nested tensor; give its values(), with its offsets() as {side}_offsets"
        )
    for name, tensor in zip(WITHOUT_GRADIENT, arrays[len(DIFFERENTIABLE) :], strict=True):
        if tensor is not None and tensor.requires_grad and torch.is_grad_enabled():
            raise ValueError(f"{name} requires a gradient, but has none; detach it, or train a bias")
    if arrays.k.dtype in _kernels.FP8:
        arrays = _checked_fp8(arrays)
    refuse_lost_tangents(arrays)
    if arrays.q.ndim > 4:
        arrays = _without_repeats(arrays)
    return autocast(arrays) if _private.may_autocast() else arrays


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
    extras: Extras | None = None,
) -> tuple[Any, ...]:
    """attention() on options already read: out and lse, and with `extras` max_logits.

    What is not asked for is None. With `transposed`, q, k, v and out are (B, H, T, D), and out lies in memory
    as q does.
    """
    arrays = seeded(checked(arrays), settings)
    wide = out_dtype is not None and _is_wide(out_dtype, arrays.q)
    given = None if _private.is_observed() else _eager.plain_tensors(arrays)
    results = given and _eager.attention(
        given, _eager.places_of(arrays), settings, wide, with_lse, transposed, extras
    )
    results = results or _attend_by_operator(arrays, settings, wide, with_lse, transposed, extras)
    return (results[0].half(), *results[1:]) if wide and out_dtype is torch.float16 else results


def _with_saveable_mask(arrays: Arrays) -> Arrays:
    """A compiler cannot tell that a mask was made under inference_mode. PyTorch's attention saves a copy."""
    is_traced = torch.compiler.is_compiling() or type(arrays.mask) is not Tensor
    if arrays.mask is None or not is_traced or not torch.is_grad_enabled():
        return arrays
    if not any(x.requires_grad for x in arrays[:3]):
        return arrays
    return arrays._replace(mask=copied(arrays.mask, lambda mask: mask | mask))  # it would drop a clone


def _run_operator(
    arrays: Arrays, settings: Settings, wide: bool, like_q: bool, extras: Extras | None
) -> tuple[Any, ...]:
    """out or the weights, lse, and with `extras` max_logits."""
    # Our own autograd kernel sets this where it is needed.
    own = wide, like_q, not _private.HAS_AUTOGRAD_KERNELS and torch.is_grad_enabled()
    has_functions = extras is not None and (extras.score_mod is not None or extras.mask_mod is not None)
    if extras is not None and has_functions and torch.compiler.is_dynamo_compiling():
        like = arrays.q if arrays.q.requires_grad else arrays.k  # Dynamo's scores have a gradient if it has
        like = like[..., :0].to(torch.float64 if like.dtype is torch.float64 else torch.float32)
        rest = wide, like_q, extras.with_max, *arrays, *settings
        return tuple(_subgraphs.call_with_graphs("attention", like, extras.score_mod, extras.mask_mod, *rest))
    functions = NO_FUNCTIONS
    if extras is not None and has_functions:
        functions = traced(extras, arrays.q, settings, _eager.places_of(arrays))
    with_max = extras is not None and extras.with_max
    is_plain = not (functions.score_mod or functions.mask_mod or with_max)

    def run(arrays: Arrays, settings: Settings) -> tuple[Any, ...]:
        if not is_plain:
            extended = *arguments_of(functions), *own, with_max
            out, lse, _, max_logits = _extended.forward(*join(arrays, settings, *extended))
            return out, lse, max_logits
        if arrays.v is None:
            return _operators.scores(*join(arrays, settings, wide)), None, None
        return *_operators.attention(*join(arrays, settings, *own))[:2], None

    return _batch.fold_batch(torch, run, arrays, settings, keep_last=has_functions)


def _run_graphs(score_mod: Any, mask_mod: Any, wide: bool, like_q: bool, with_max: bool, *fields: Any) -> Any:
    arrays, settings = Arrays(*fields[: len(Arrays._fields)]), Settings(*fields[len(Arrays._fields) :])
    return _run_operator(arrays, settings, wide, like_q, Extras(score_mod, mask_mod, with_max))


_subgraphs.TARGETS["attention"] = _run_graphs


def _attend_by_operator(
    arrays: Arrays, settings: Settings, wide: bool, with_lse: bool, transposed: bool, extras: Extras | None
) -> tuple[Any, ...]:
    if transposed:
        arrays = _with_saveable_mask(_eager.transpose_inputs(arrays))
    if _dtensor.is_dtensor(arrays.q):
        if extras is not None and (extras.score_mod is not None or extras.mask_mod is not None):
            raise ValueError(
                "q is a DTensor, but score_mod and mask_mod take only plain tensors; call it on the shards,"
                " and add their offsets to b and h"
            )
        dtype = torch.float32 if wide else None
        out, lse, *more = _dtensor.attend_locally(
            lambda a, s: attend(a, s, dtype, with_lse, False, extras), arrays, settings
        )
    else:
        out, lse, max_logits = _run_operator(arrays, settings, wide, transposed, extras)
        more = [] if extras is None else [max_logits]
    return _eager.transpose(out) if transposed else out, lse if with_lse else None, *more


@overload
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    out_dtype: torch.dtype | None = None,
    return_lse: Literal[False] = False,
    return_max_logits: Literal[False] = False,
    **options: Unpack[OptionsAndFunctions[Tensor]],
) -> Tensor: ...
@overload
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    out_dtype: torch.dtype | None = None,
    return_lse: Literal[True],
    return_max_logits: Literal[False] = False,
    **options: Unpack[OptionsAndFunctions[Tensor]],
) -> tuple[Tensor, Tensor]: ...
@overload
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    out_dtype: torch.dtype | None = None,
    return_lse: bool = False,
    return_max_logits: Literal[True],
    **options: Unpack[OptionsAndFunctions[Tensor]],
) -> tuple[Tensor, ...]: ...
@lists_options
def attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    out_dtype: Any = None,
    return_lse: bool = False,
    return_max_logits: bool = False,
    score_mod: Any = None,
    mask_mod: Any = None,
    **options: Any,
) -> Any:
    """Attention of q (B, T, H, D) over k (B, S, Hk, D) and v (B, S, Hk, Dv).

    Returns out (B, T, H, Dv), then lse (B, H, T) with `return_lse`, then each row's largest logit with
    `return_max_logits`. out and lse have gradients, which reach q, k, v, bias, sinks and the tensors that
    score_mod captures. docs/contract.md explains the options.
    """
    extras = found = None
    if score_mod is not None or mask_mod is not None or return_max_logits:
        extras = Extras(score_mod, mask_mod, bool(return_max_logits))
    if out_dtype is None:
        found = _eager.fast_path(q, k, v, options, False, return_lse, extras)
        if found is not None and extras is None:
            return found
    if found is None:
        require_values(v)
        found = attend(*read_options(Tensor, q, k, v, options), out_dtype, return_lse, False, extras)
    return tuple([x for x in found if x is not None]) if return_lse or return_max_logits else found[0]


@lists_options
def scores(
    q: Tensor,
    k: Tensor,
    *,
    out_dtype: torch.dtype | None = None,
    score_mod: Callable[..., Any] | None = None,
    mask_mod: Callable[..., Any] | None = None,
    **options: Unpack[Options[Tensor]],
) -> Tensor:
    """The attention weights after dropout, (B, H, T, S). For packed sequences T and S are the two maxima."""
    arrays, settings = read_options(Tensor, q, k, None, options)
    arrays = seeded(checked(arrays), settings)
    settings, wide = _shapes.with_packed_sizes(arrays, settings), _is_wide(out_dtype, arrays.q)
    weights: Tensor = _run_operator(arrays, settings, wide, False, Extras(score_mod, mask_mod))[0]
    return weights.half() if out_dtype is torch.float16 else weights


def merge(outs: Sequence[Tensor] | Tensor, lses: Sequence[Tensor] | Tensor) -> tuple[Tensor, Tensor]:
    """(out, lse) over the union of disjoint key sets, from those of each set. Give sinks to one set only."""

    def run(outs: list[Tensor], lses: list[Tensor]) -> Any:
        refuse_lost_tangents([*outs, *lses])
        return _operators.merge(outs, lses)

    return _batch.fold_merge(run, Tensor, outs, lses)


@lists_options
def explain(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    out_dtype: torch.dtype | None = None,
    return_lse: bool = False,
    return_max_logits: bool = False,
    score_mod: Callable[..., Any] | None = None,
    mask_mod: Callable[..., Any] | None = None,
    **options: Unpack[Options[Tensor]],
) -> Explanation:
    """Which back end attention() would run with these arguments, and why the others would not."""
    require_values(v)
    arrays, settings = read_options(Tensor, q, k, v, options)
    arrays, settings = _batch.first_folded(torch, checked(arrays), settings)
    inputs = zip(DIFFERENTIABLE, arrays, strict=False)
    trained = [name for name, x in inputs if x is not None and x.requires_grad and torch.is_grad_enabled()]
    functions = traced(Extras(score_mod, mask_mod), arrays.q, settings, _eager.places_of(arrays))
    places = [n for n, x in enumerate(functions.captured) if x.requires_grad and torch.is_grad_enabled()]
    extras = _abi.Extras(functions, places, return_max_logits)
    settings = _kernels.with_global_settings(arrays.q, settings)
    _kernels.problem_of(arrays, settings, functions).validate()
    return _abi.explain(arrays, settings, _kernels.describe, _is_wide(out_dtype, arrays.q), trained, extras)
