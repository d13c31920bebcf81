"""Attention straight on the library, for calls that nothing in PyTorch is watching.

The dispatcher and a Python autograd kernel would cost the host more than the rest of the call together, and
each line here shows in bench/host_cost.py. With `transposed`, q, k, v and out are (B, H, T, D). Even a None
takes time, so `given` is q, k, v and only the arrays that are given, which have `places` in an Arrays.
"""

import functools
from collections.abc import Sequence
from typing import Any, overload

import torch
from torch import Tensor, empty_like, float32, float64, is_grad_enabled
from torch.nn import Parameter

from heedful import _batch, _native
from heedful._function import NO_FUNCTIONS, Functions
from heedful._native import split_options
from heedful._options import ARRAY_PLACES, DIFFERENTIABLE, Arrays, Settings, read_settings
from heedful.torch import _extended
from heedful.torch._kernels import (
    context,
    new_captured_gradients,
    new_gradients,
    new_out,
    with_global_settings,
)
from heedful.torch._library import or_zeros, saveable
from heedful.torch._private import has_storage, is_deterministic, is_observed, may_autocast
from heedful.torch._seeds import new_seed
from heedful.torch._tracing import Extras, traced

_PLAIN = Tensor, Parameter
_NO_OPTIONS = Arrays(None, None)[3:]
_DIFFERENTIABLE = len(DIFFERENTIABLE)
_cached_settings = functools.lru_cache(1024, typed=True)(functools.partial(read_settings, Tensor))
_READER = _PLAIN, ARRAY_PLACES, _cached_settings


def transpose(tensor: Tensor) -> Tensor:
    """Between (B, H, T, D) and (B, T, H, D)."""
    return tensor.transpose(-2, -3)


def transpose_inputs(arrays: Arrays) -> Arrays:
    return arrays._replace(q=transpose(arrays.q), k=transpose(arrays.k), v=transpose(arrays.v))


def plain_tensors(tensors: Sequence[Tensor | None]) -> tuple[Tensor, ...] | None:
    """Those that are given, or None if any is of a subclass."""
    given = [tensor for tensor in tensors if tensor is not None]
    for tensor in given:
        if type(tensor) not in _PLAIN:
            return None
    return tuple(given)


def places_of(arrays: Arrays) -> tuple[int, ...]:
    return tuple([place for place, array in enumerate(arrays) if array is not None][3:])


def _as_arrays(given: Sequence[Tensor], places: Sequence[int]) -> Arrays:
    arrays = [*given[:3], *_NO_OPTIONS]
    for n, place in enumerate(places, 3):
        arrays[place] = given[n]
    return Arrays._make(arrays)


def _with_trained_options(read: Sequence[Tensor], places: Sequence[int]) -> tuple[Any, ...]:
    """The inputs that have a gradient, then the captured tensors. Empty if another option requires one."""
    inputs = [*read[:3], None, None, *read[3 + len(places) :]]
    for n, place in enumerate(places, 3):
        if read[n].requires_grad:
            if place >= _DIFFERENTIABLE:
                return ()
            inputs[place] = read[n]
    return tuple(inputs)


def _is_in_memory(gradient: Tensor | None) -> bool:
    """One that is_grads_batched has mapped has no storage."""
    return gradient is None or (type(gradient) in _PLAIN and not gradient.is_neg() and has_storage(gradient))


def _observed_backward(
    arrays: Arrays,
    settings: Settings,
    functions: Functions,
    results: Sequence[Tensor],
    incoming: tuple[Tensor, Tensor | None],
    wanted: Sequence[bool],
    transposed: bool,
) -> Sequence[Any]:
    """`incoming` is d_out and d_lse."""
    out, (d_out, d_lse) = results[0], incoming
    statistics = results[1].unbind() if len(results) == 2 else results[1:]
    if transposed:
        arrays, out, d_out = transpose_inputs(arrays), transpose(out), transpose(d_out)
    gradients = list(
        _extended.gradients(arrays, settings, functions, (out, *statistics), (d_out, d_lse), wanted)
    )
    if transposed:
        gradients[:3] = (None if gradient is None else transpose(gradient) for gradient in gradients[:3])
    return gradients


class HeedfulAttention(torch.autograd.Function):
    """Joins a forward pass that has already run to the graph. The name shows in grad_fn."""

    @staticmethod
    def forward(ctx: Any, done: Any, *trainable: Tensor | None) -> Any:
        """`done` is what backward() needs: the results, arrays and captured tensors to save, and the rest."""
        saved, ctx.call = done
        ctx.save_for_backward(*saved)
        if not ctx.call[3]:
            return saved[0]
        ctx.set_materialize_grads(False)
        return saved[:2]

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None = None) -> Any:
        settings, backend, transposed, with_lse, places, steps = ctx.call
        saved, count = ctx.saved_tensors, 3 if with_lse else 2
        end = count + 3 + len(places)
        results, given, needs = saved[:count], saved[count:end], ctx.needs_input_grad
        incoming = or_zeros(d_out, results[0]), d_lse
        wanted = needs[1:] if len(needs) > 4 else needs[1:] + (False,) * (2 + len(saved) - end)
        functions = NO_FUNCTIONS if steps is None else Functions(steps[0], steps[1], saved[end:])
        if is_grad_enabled() or is_observed() or not (_is_in_memory(incoming[0]) and _is_in_memory(d_lse)):
            arrays = _as_arrays(given, places)
            return None, *_observed_backward(
                arrays, settings, functions, results, incoming, wanted, transposed
            )
        q = given[0]
        gradients = new_gradients(_as_arrays(given, places) if len(needs) > 4 else given, wanted, False)
        problem = _native.Problem(given, with_global_settings(q, settings), None, places, transposed)
        if steps is not None:
            gradients += new_captured_gradients(q, functions.captured, wanted[5:])
            problem.set_functions(*functions, None)
        problem.backward(results, incoming + gradients, backend, context(q))
        return None, *gradients


# Function.apply's Python wrapper only serves torch.func.
_apply = super(torch.autograd.Function, HeedfulAttention).apply  # type: ignore[misc]


def attention(
    given: tuple[Tensor, ...],
    places: tuple[int, ...],
    settings: Settings,
    wide: bool,
    with_lse: bool,
    transposed: bool,
    extras: Extras | None = None,
) -> tuple[Any, ...] | None:
    """What attend() gives, or None if the operator must serve. For plain tensors that nothing watches."""
    q, k, v = inputs = given[:3]
    if q.is_meta or q.is_neg() or k.is_neg() or v.is_neg():
        return None
    if q.ndim > 4 and _batch.batch_rank(_as_arrays(given, places)) > 2:
        return None
    read, steps, with_rows = given, None, with_lse
    if extras is not None:
        functions, with_rows = traced(extras, q, settings, places), with_lse or extras.with_max
        read, steps = given + functions.captured, functions[:2]
        if plain_tensors(functions.captured) is None:
            return None
    records = is_grad_enabled()
    trains = records and (q.requires_grad or k.requires_grad or v.requires_grad)
    options = read[3:]
    for tensor in options:
        if tensor.is_neg():
            return None
        if records and len(inputs) == 3 and tensor.requires_grad:
            inputs, trains = _with_trained_options(read, places), True
            if not inputs:
                return None
    dtype = q.dtype
    filled = with_global_settings(q, settings) if dtype is float32 or is_deterministic() else settings
    try:
        problem = _native.Problem(given, filled, None, places, transposed)
        if extras is not None:
            problem.set_functions(*functions, None)
    except _native.Unreadable:  # such as a tensor that has outlived torch.func in its wrapper
        return None
    out = empty_like(q) if not wide and problem.out_can_lie_as_q() else new_out(q, v, wide, transposed)
    results: tuple[Any, ...] = out, None, None
    if trains or with_rows:
        shape, dtype = problem.statistics_shape(), float64 if dtype is float64 else float32
        rows = q.new_empty(size=shape[1:] if with_rows else shape, dtype=dtype)
        results = (out, rows, empty_like(rows) if trains else None) if with_rows else (out, rows)
    more = () if extras is None else (empty_like(rows) if extras.with_max else None,)
    backend, _ = problem.forward(results + more if with_rows else results, trains, context(q))
    if not trains:
        return out, results[1] if with_lse else None, *more
    for tensor in options:
        if tensor.is_inference():
            read = (q, k, v, *map(saveable, options))
            break
    joined = _apply((results + read, (settings, backend, transposed, with_rows, places, steps)), *inputs)
    return (joined[0], joined[1] if with_lse else None, *more) if with_rows else (joined, None, *more)


@overload
def fast_path(q: Any, k: Any, v: Any, options: dict[str, Any], transposed: bool) -> Tensor | None: ...
@overload
def fast_path(
    q: Any,
    k: Any,
    v: Any,
    options: dict[str, Any],
    transposed: bool,
    with_lse: bool,
    extras: Extras | None = None,
) -> Any: ...
def fast_path(
    q: Any,
    k: Any,
    v: Any,
    options: dict[str, Any],
    transposed: bool,
    with_lse: bool = False,
    extras: Extras | None = None,
) -> Any:
    """out, or with lse or extras what attend() gives, for keywords that need no conversion.

    Those are read from a cache. Whatever is in doubt gets None: the caller then converts it, or says what is
    wrong. A seed drawn here is left in `options`, so that the generator moves once.
    """
    if is_observed():
        return None
    if type(rate := options.get("dropout")) is float and rate > 0 and options.get("seed") is None:
        if type(q) not in _PLAIN:
            return None
        options["seed"] = new_seed(q)
    try:
        if (call := split_options(_READER, q, k, v, options)) is None:
            return None
        given, places, settings = call
        if may_autocast() and q.dtype is not torch.get_autocast_dtype(q.device.type):
            return None
        results = attention(given, places, settings, False, with_lse, transposed, extras)
    except (ValueError, IndexError):
        return None
    return results if results is None or with_lse or extras else results[0]
