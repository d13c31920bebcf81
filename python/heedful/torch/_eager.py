"""Attention straight on the library, for calls that nothing in PyTorch is watching.

The dispatcher and a Python autograd kernel would cost the host more than the rest of the call together, and
each line here shows in bench/host_cost.py. With `transposed`, q, k, v and out are (B, H, T, D).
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
from torch.nn import Parameter

from heedful import _batch, _native
from heedful._options import Arrays, Settings
from heedful.torch import _operators
from heedful.torch._kernels import context, new_gradients, new_out, new_results, new_statistics, problem_of


def transpose(tensor: Tensor) -> Tensor:
    """Between (B, H, T, D) and (B, T, H, D)."""
    return tensor.transpose(-2, -3)


def transpose_inputs(arrays: Arrays) -> Arrays:
    return arrays._replace(q=transpose(arrays.q), k=transpose(arrays.k), v=transpose(arrays.v))


def _unobserved(tensors: Sequence[Tensor | None]) -> list[Tensor] | None:
    """Those that are given, if the dispatcher would do nothing but autograd."""
    if (
        is_compiling()
        or _len_torch_dispatch_stack()
        or _is_torch_function_mode_enabled()
        or _are_functorch_transforms_active()
        or _is_tracing()
        or forward_ad._current_level >= 0
    ):
        return None
    given = [tensor for tensor in tensors if tensor is not None]
    for tensor in given:
        if (type(tensor) is not Tensor and type(tensor) is not Parameter) or tensor.is_neg():
            return None
    return given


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
    """The name shows in grad_fn and in profiles."""

    @staticmethod
    def forward(ctx: Any, q: Any, k: Any, v: Any, bias: Any, sinks: Any, call: Any) -> Any:
        problem, inputs, settings, wide, with_lse, transposed = call
        results: tuple[Tensor, ...]
        if with_lse:
            results = new_results(q, v, wide, False)
            ctx.set_materialize_grads(False)
        else:
            results = new_out(q, v, wide, transposed), new_statistics(q, transposed)
        backend, _ = problem.forward(results, True, context(q), transposed)
        ctx.call = settings, backend, transposed, len(results)
        ctx.save_for_backward(*results, *inputs)
        return results[:2] if with_lse else results[0]

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None = None) -> Any:
        settings, backend, transposed, count = ctx.call
        saved = ctx.saved_tensors
        results, arrays = saved[:count], Arrays(*saved[count:])
        given = _operators.or_zeros(d_out, results[0]), d_lse
        wanted = ctx.needs_input_grad[:-1]
        plain = None if is_grad_enabled() else _unobserved(given)
        # Gradients that is_grads_batched has mapped have no storage.
        if plain is None or not all(map(_has_storage, plain)):
            return *_observed_backward(arrays, settings, results, given, wanted, transposed), None
        gradients = new_gradients(arrays, wanted, False)
        problem_of(arrays, settings).backward(
            results, given + gradients, backend, context(arrays.q), transposed
        )
        return *gradients, None


# Function.apply's Python wrapper only serves torch.func.
_apply = super(torch.autograd.Function, HeedfulAttention).apply  # type: ignore[misc]


def attention(
    arrays: Arrays, settings: Settings, wide: bool, with_lse: bool, transposed: bool
) -> tuple[Tensor, Any] | None:
    """(out, lse), or None if the operator must serve. lse is None unless asked for, and if `transposed`."""
    given = _unobserved(arrays)
    q, k, v, bias, sinks = arrays[:5]
    if given is None or (q.ndim > 4 and _batch.batch_rank(arrays) > 2):
        return None
    try:
        problem = problem_of(arrays, settings)
    except _native.Unreadable:  # a meta tensor, or one that torch.func has wrapped
        return None
    if is_grad_enabled():
        for tensor in given:
            if tensor.requires_grad:
                # Saving even a None takes time.
                inputs = given if len(given) == 3 else arrays
                results = _apply(
                    q, k, v, bias, sinks, (problem, inputs, settings, wide, with_lse, transposed)
                )
                return results if with_lse else (results, None)
    results = (
        new_results(q, v, wide, False, False) if with_lse else (new_out(q, v, wide, transposed), None, None)
    )
    problem.forward(results, False, context(q), transposed)
    return results[:2]
