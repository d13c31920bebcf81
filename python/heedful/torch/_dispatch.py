"""Sends attention to the operator if anything in PyTorch is watching, and straight to the library if not.

The dispatcher and a Python autograd kernel would cost the host more than the rest of the call together.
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


class HeedfulAttention(torch.autograd.Function):
    """The name shows in grad_fn and in profiles."""

    @staticmethod
    def forward(ctx: Any, q: Any, k: Any, v: Any, bias: Any, sinks: Any, call: Any) -> Any:
        arrays, settings, wide, heads_first, with_lse = call
        results = _kernels.new_results(arrays, wide, heads_first)
        ctx.call = settings, _kernels.forward(arrays, settings, results, True)
        ctx.save_for_backward(*arrays, *results)
        if not with_lse:
            return results[0]
        ctx.set_materialize_grads(False)
        return results[:2]

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None = None) -> Any:
        *inputs, out, lse, residual = ctx.saved_tensors
        settings, backend = ctx.call
        given = _operators.or_zeros(d_out, out), d_lse
        wanted = ctx.needs_input_grad[:_TRAINABLE]
        if is_grad_enabled() or not _is_unobserved(given):
            rest = out, lse, residual, *given, False, list(wanted)
            return *_operators.attention_backward(*inputs, *settings, *rest), None
        arrays = Arrays._make(inputs)
        gradients = _kernels.new_gradients(arrays, wanted, False)
        _kernels.backward(arrays, settings, (out, lse, residual), (*given, *gradients), backend)
        return *gradients, None


# Function.apply's Python wrapper only serves torch.func.
_apply = super(torch.autograd.Function, HeedfulAttention).apply  # type: ignore[misc]


def _any_trained(*tensors: Tensor | None) -> bool:
    return any(tensor is not None and tensor.requires_grad for tensor in tensors)


def attention(
    arrays: Arrays, settings: Settings, wide: bool, heads_first: bool, with_lse: bool
) -> tuple[Tensor, Any]:
    """(out, lse) of a problem with at most two batch axes; lse is None unless asked for."""
    if not _is_unobserved(arrays):
        out, lse, _ = _operators.attention(*arrays, *settings, wide, heads_first, False)
        return out, lse if with_lse else None
    q, k, v, bias, sinks = arrays[:_TRAINABLE]
    if is_grad_enabled() and (q.requires_grad or _any_trained(k, v, bias, sinks)):
        results = _apply(q, k, v, bias, sinks, (arrays, settings, wide, heads_first, with_lse))
        return results if with_lse else (results, None)
    results = _kernels.new_results(arrays, wide, heads_first, with_lse, False)
    _kernels.forward(arrays, settings, results, False)
    return results[:2]
