"""Attention straight on the library, for calls that nothing in PyTorch is watching.

The dispatcher and a Python autograd kernel would cost the host more than the rest of the call together.
With `transposed`, q, k, v and out are (B, H, T, D): a view of each, and its node in the graph, cost as much.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch._C import (
    _are_functorch_transforms_active,
    _has_storage,
    _is_torch_function_mode_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from heedful import _batch
from heedful._options import DIFFERENTIABLE, Arrays, Settings
from heedful.torch import _kernels, _operators

_TRAINABLE = len(DIFFERENTIABLE)
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def _is_unobserved(tensors: Sequence[Tensor | None]) -> bool:
    """Whether the dispatcher would do nothing but autograd."""
    if (
        is_compiling()
        or _len_torch_dispatch_stack()
        or _is_torch_function_mode_enabled()
        or _are_functorch_transforms_active()
        or _is_tracing()
        or forward_ad._current_level >= 0
    ):
        return False
    for tensor in tensors:
        if tensor is not None and (
            type(tensor) not in _PLAIN_TYPES or not _has_storage(tensor) or tensor.is_neg() or tensor.is_meta
        ):
            return False
    return True


def serves(arrays: Arrays) -> bool:
    return _is_unobserved(arrays) and (arrays.q.ndim <= 4 or _batch.batch_rank(arrays) <= 2)


def transpose(tensor: Tensor) -> Tensor:
    """Between (B, H, T, D) and (B, T, H, D)."""
    return tensor.transpose(-2, -3)


def transpose_inputs(arrays: Arrays) -> Arrays:
    return arrays._replace(q=transpose(arrays.q), k=transpose(arrays.k), v=transpose(arrays.v))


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


def _to_save(arrays: Arrays) -> Sequence[Tensor | None]:
    """Saving even a None takes time, so options are left out if there are none."""
    for option in arrays[3:]:
        if option is not None:
            return arrays
    return arrays[:3]


class HeedfulAttention(torch.autograd.Function):
    """The name shows in grad_fn and in profiles."""

    @staticmethod
    def forward(ctx: Any, q: Any, k: Any, v: Any, bias: Any, sinks: Any, call: Any) -> Any:
        arrays, settings, wide, with_lse, transposed = call
        results: tuple[Tensor, ...]
        if with_lse:
            results = _kernels.new_results(arrays, wide, False)
            ctx.set_materialize_grads(False)
        else:
            results = _kernels.new_out(q, v, wide, transposed), _kernels.new_statistics(q, transposed)
        backend = _kernels.forward(arrays, settings, results, True, transposed)
        ctx.call = settings, backend, transposed, len(results)
        ctx.save_for_backward(*results, *_to_save(arrays))
        return results[:2] if with_lse else results[0]

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None = None) -> Any:
        settings, backend, transposed, count = ctx.call
        saved = ctx.saved_tensors
        results, arrays = saved[:count], Arrays(*saved[count:])
        given = _operators.or_zeros(d_out, results[0]), d_lse
        wanted = ctx.needs_input_grad[:_TRAINABLE]
        if is_grad_enabled() or not _is_unobserved(given):
            return *_observed_backward(arrays, settings, results, given, wanted, transposed), None
        gradients = _kernels.new_gradients(arrays, wanted, False)
        _kernels.backward(arrays, settings, results, (*given, *gradients), backend, transposed)
        return *gradients, None


# Function.apply's Python wrapper only serves torch.func.
_apply = super(torch.autograd.Function, HeedfulAttention).apply  # type: ignore[misc]


def _any_trained(*tensors: Tensor | None) -> bool:
    return any(tensor is not None and tensor.requires_grad for tensor in tensors)


def attention(
    arrays: Arrays, settings: Settings, wide: bool, with_lse: bool, transposed: bool
) -> tuple[Tensor, Any]:
    """(out, lse), where lse is None unless asked for, which a transposed call cannot do."""
    q, k, v, bias, sinks = arrays[:_TRAINABLE]
    if is_grad_enabled() and (q.requires_grad or _any_trained(k, v, bias, sinks)):
        results = _apply(q, k, v, bias, sinks, (arrays, settings, wide, with_lse, transposed))
        return results if with_lse else (results, None)
    if with_lse:
        results = _kernels.new_results(arrays, wide, False, False)
    else:
        results = _kernels.new_out(q, v, wide, transposed), None, None
    _kernels.forward(arrays, settings, results, False, transposed)
    return results[:2]
