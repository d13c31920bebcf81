"""Attention straight on the library, for calls that nothing in PyTorch is watching.

The dispatcher and a Python autograd kernel would cost the host more than the rest of the call together, and
each line here shows in bench/host_cost.py. With `transposed`, q, k, v and out are (B, H, T, D).
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, bfloat16, empty_like, float16, float32, is_grad_enabled
from torch._C import (
    _any_requires_grad,
    _are_functorch_transforms_active,
    _get_deterministic_algorithms,
    _has_storage,
    _is_any_autocast_enabled,
    _is_torch_function_mode_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch._C._autograd import _top_saved_tensors_default_hooks
from torch.autograd import forward_ad
from torch.compiler import is_compiling
from torch.nn import Parameter

from heedful import _batch, _native
from heedful._options import Arrays, Settings, usual_places
from heedful.torch import _operators
from heedful.torch._kernels import (
    context,
    new_gradients,
    new_out,
    new_results,
    new_statistics,
    problem_of,
)
from heedful.torch._seeds import eager_seed

_read_usual = _native.UsualOptions((Tensor, Parameter), Arrays(None, None), Settings(), usual_places()).read


def transpose(tensor: Tensor) -> Tensor:
    """Between (B, H, T, D) and (B, T, H, D)."""
    return tensor.transpose(-2, -3)


def transpose_inputs(arrays: Arrays) -> Arrays:
    return arrays._replace(q=transpose(arrays.q), k=transpose(arrays.k), v=transpose(arrays.v))


def _is_observed() -> bool:
    """Whether a compiler, a mode, a transform or a hook on saved tensors is watching.

    A checkpoint is such a hook. Both its runs must save the same tensors, even if a mode watches only one.
    """
    return bool(
        is_compiling()
        or _len_torch_dispatch_stack()
        or _is_torch_function_mode_enabled()
        or _are_functorch_transforms_active()
        or _is_tracing()
        or forward_ad._current_level >= 0
        or _top_saved_tensors_default_hooks(False)
    )


def _are_ordinary(tensors: Sequence[Tensor]) -> bool:
    for tensor in tensors:
        if (type(tensor) is not Tensor and type(tensor) is not Parameter) or tensor.is_neg():
            return False
    return True


def _observed_backward(
    arrays: Arrays,
    settings: Settings,
    results: Sequence[Tensor],
    given: tuple[Tensor, Tensor | None],
    wanted: Sequence[bool],
    transposed: bool,
) -> Sequence[Any]:
    """`given` is d_out and d_lse."""
    out, (d_out, d_lse) = results[0], given
    statistics = results[1].unbind() if len(results) == 2 else results[1:]
    if transposed:
        arrays, out, d_out = transpose_inputs(arrays), transpose(out), transpose(d_out)
    rest = out, *statistics, d_out, d_lse, False, list(wanted)
    gradients = list(_operators.attention_backward(*arrays, *settings, *rest))
    if transposed:
        gradients[:3] = (None if gradient is None else transpose(gradient) for gradient in gradients[:3])
    return gradients


class HeedfulAttention(torch.autograd.Function):
    """Joins a forward pass that has already run to the graph. The name shows in grad_fn."""

    @staticmethod
    def forward(ctx: Any, done: Any, *trainable: Tensor | None) -> Any:
        """`done` is what backward() needs: the results and then the arrays to save, and the rest."""
        saved, ctx.call = done
        ctx.save_for_backward(*saved)
        if not ctx.call[3]:
            return saved[0]
        ctx.set_materialize_grads(False)
        return saved[:2]

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None = None) -> Any:
        settings, backend, transposed, with_lse = ctx.call
        saved, count = ctx.saved_tensors, 3 if with_lse else 2
        results, arrays = saved[:count], Arrays(*saved[count:])
        given = _operators.or_zeros(d_out, results[0]), d_lse
        present: Any = given[:1] if d_lse is None else given
        wanted = (*ctx.needs_input_grad, False, False)[1:6]
        # Gradients that is_grads_batched has mapped have no storage.
        if (
            is_grad_enabled()
            or _is_observed()
            or not (_are_ordinary(present) and all(map(_has_storage, present)))
        ):
            return None, *_observed_backward(arrays, settings, results, given, wanted, transposed)
        gradients = new_gradients(arrays, wanted, False)
        problem_of(arrays, settings).backward(
            results, given + gradients, backend, context(arrays.q), transposed
        )
        return None, *gradients


# Function.apply's Python wrapper only serves torch.func.
_apply = super(torch.autograd.Function, HeedfulAttention).apply  # type: ignore[misc]


def attention(
    arrays: Arrays, settings: Settings, wide: bool, with_lse: bool, transposed: bool
) -> tuple[Tensor, Any] | None:
    """(out, lse), or None if the operator must serve. lse is None unless asked for, and if `transposed`."""
    if _is_observed():
        return None
    given = [tensor for tensor in arrays if tensor is not None]
    q, k, v, bias, sinks = arrays[:5]
    if not _are_ordinary(given) or q.is_meta or (q.ndim > 4 and _batch.batch_rank(arrays) > 2):
        return None
    try:
        problem = problem_of(arrays, settings)
    except _native.Unreadable:  # such as a tensor that has outlived torch.func in its wrapper
        return None
    trains = is_grad_enabled() and _any_requires_grad(q, k, v, bias, sinks)
    results: tuple[Any, ...]
    if with_lse:
        results = new_results(q, v, wide, False, trains)
    elif trains:
        results = new_out(q, v, wide, transposed), new_statistics(q, transposed)
    else:
        results = new_out(q, v, wide, transposed), None, None
    backend, _ = problem.forward(results, trains, context(q), transposed)
    if not trains:
        return results[:2]
    inputs = given if len(given) == 3 else arrays  # saving even a None takes time
    joined = _apply(((*results, *inputs), (settings, backend, transposed, with_lse)), q, k, v, bias, sinks)
    return joined if with_lse else (joined, None)


def _options_are_ready(arrays: Arrays, given: Sequence[Tensor]) -> bool:
    return _are_ordinary(given) and (arrays.alibi is None or not arrays.alibi.requires_grad)


def usual_attention(q: Any, k: Any, v: Any, options: dict[str, Any], transposed: bool) -> Tensor | None:
    """A short cut for the commonest calls: 16 bits, and nothing to convert or fold.

    It repeats attention() in one frame. The arguments are unchecked, and whatever is in doubt gets None: the
    general way then serves it, or says what is wrong. A seed drawn here is left in `options` for that way, so
    that the generator moves once.
    """
    if _is_observed():
        return None
    if type(rate := options.get("dropout")) is float and rate > 0 and options.get("seed") is None:
        if type(q) is not Tensor and type(q) is not Parameter:
            return None
        options["seed"] = eager_seed(q)
    call = _read_usual(q, k, v, options)
    if call is None:
        return None
    arrays, settings, given = call
    dtype, only_qkv = q.dtype, len(given) == 3
    if (
        (dtype is not bfloat16 and dtype is not float16)
        or q.is_meta
        or (q.is_neg() or k.is_neg() or v.is_neg())
        or not (only_qkv or _options_are_ready(arrays, given[3:]))
        or _get_deterministic_algorithms()
        or (_is_any_autocast_enabled() and dtype is not torch.get_autocast_dtype(q.device.type))
    ):
        return None
    try:
        problem = _native.Problem(arrays, settings, None)
        *batch, first, second, size = q.shape
        if len(batch) > 1:
            return None
        alike = size == v.shape[-1] and (q.stride()[-1] == 1 if transposed else q.is_contiguous())
        out = empty_like(q) if alike else new_out(q, v, False, transposed)
        trainable = given if only_qkv else arrays[:5]
        if not (is_grad_enabled() and (q.requires_grad or _any_requires_grad(*trainable))):
            problem.forward((out, None, None), False, context(q), transposed)
            return out
        shape = (2, *batch, first, second) if transposed else (2, *batch, second, first)
        results = out, q.new_empty(size=shape, dtype=float32)
        backend, _ = problem.forward(results, True, context(q), transposed)
    except (ValueError, IndexError):
        return None
    saved = results + (given if only_qkv else arrays)
    joined: Tensor = _apply((saved, (settings, backend, transposed, False)), *trainable)
    return joined
