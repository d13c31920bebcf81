"""Attention on NumPy arrays, on the CPU. bfloat16 is that of ml_dtypes."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, overload

import numpy as np
from numpy.typing import DTypeLike, NDArray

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

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from heedful._options import Options

__all__ = ["attention", "attention_vjp", "explain", "merge", "scores"]

_Array: TypeAlias = NDArray[Any]
_FLOAT32 = np.dtype(np.float32)


def _describe(name: str, array: _Array) -> _abi.Layout:
    dtype = _abi.DTYPES.get(array.dtype.name)
    if dtype is None:
        raise _abi.dtype_error(name, array.dtype)
    strides = [stride // array.itemsize for stride in array.strides]
    return array.__array_interface__["data"][0], dtype, array.shape, strides, _abi.CPU


def _layouts(*arrays: _Array | None) -> tuple[Any, ...]:
    return tuple(None if array is None else _describe("an array", array) for array in arrays)


def _readable(array: Any) -> Any:
    """The array, or a copy if it is misaligned or has the other byte order."""
    if np.ma.is_masked(array):
        raise ValueError("an argument is a masked array, whose mask would be ignored; use the option mask")
    if array is None or (array.flags.aligned and array.dtype.isnative):
        return array
    return array.astype(array.dtype.newbyteorder("="))


def _allocate(size: int, like: None) -> tuple[int, _Array]:
    workspace = np.empty(size, np.uint8)
    return workspace.ctypes.data, workspace


_CONTEXT: _abi.Context = (_abi.RUN, _allocate, None, 0)


def _read(
    q: Any, k: Any, v: Any, out_dtype: DTypeLike | None, options: Any
) -> tuple[Arrays, Settings, np.dtype[Any]]:
    arrays, settings = read_options(np.ndarray, q, k, v, options)
    arrays = Arrays(*map(_readable, arrays))
    if arrays.mask is not None and arrays.q.ndim > 4:
        arrays = _batch.without_repeats(arrays, "mask", arrays.mask.strides)
    wide = is_wide(None if out_dtype is None else np.dtype(out_dtype), arrays.q.dtype, _FLOAT32)
    return arrays, settings, _FLOAT32 if wide else arrays.q.dtype


def _seeded(arrays: Arrays, settings: Settings) -> Settings:
    if needs_seed(arrays, settings):
        return settings._replace(seed=int(np.random.randint(2**63 - 1, dtype=np.int64)))
    return settings


def _forward(arrays: Arrays, settings: Settings, dtype: np.dtype[Any], for_backward: bool) -> tuple[Any, ...]:
    def run(arrays: Arrays, settings: Settings) -> tuple[Any, ...]:
        problem = _native.Problem(arrays, settings, _describe)
        out = np.empty(_shapes.out_shape(arrays.q.shape, arrays.v.shape), dtype)
        lse = np.empty(_shapes.lse_shape(arrays.q.shape), np.float64 if dtype == np.float64 else _FLOAT32)
        results = out, lse, np.empty_like(lse) if for_backward else None
        problem.forward(_layouts(*results), for_backward, _CONTEXT)
        return results

    require_values(arrays.v)
    return _batch.fold_batch(np, run, arrays, settings)


def _backward(arrays: Arrays, settings: Settings, *given: _Array | None) -> list[_Array | None]:
    """`given` is out, lse, its residual, d_out and d_lse."""
    inputs = arrays[: len(DIFFERENTIABLE)]
    gradients = [None if array is None else np.empty(array.shape, array.dtype) for array in inputs]
    problem = _native.Problem(arrays, settings, _describe)
    problem.backward(_layouts(*given[:3]), _layouts(*given[3:], *gradients), _abi.ANY_BACKEND, _CONTEXT)
    return gradients


def _check_gradient(name: str, gradient: Any, result: _Array) -> None:
    if not isinstance(gradient, np.ndarray) or gradient.shape != result.shape:
        raise ValueError(
            f"{name} has shape {np.shape(gradient)}, but must be an array of shape {result.shape}"
        )


def _summed_like(gradient: _Array, array: _Array) -> _Array:
    """Sums over the batch axes that folding left over."""
    if gradient.shape == array.shape:
        return gradient
    shape = (1,) * (gradient.ndim - array.ndim) + array.shape
    axes = tuple(axis for axis, size in enumerate(shape) if size != gradient.shape[axis])
    total: _Array = gradient.sum(axes, dtype=np.float64)
    return total.reshape(array.shape).astype(array.dtype)


@overload
def attention(
    q: _Array,
    k: _Array,
    v: _Array,
    *,
    out_dtype: DTypeLike | None = None,
    return_lse: Literal[False] = False,
    **options: Unpack[Options[_Array]],
) -> _Array: ...
@overload
def attention(
    q: _Array,
    k: _Array,
    v: _Array,
    *,
    out_dtype: DTypeLike | None = None,
    return_lse: Literal[True],
    **options: Unpack[Options[_Array]],
) -> tuple[_Array, _Array]: ...
@lists_options
def attention(
    q: Any, k: Any, v: Any, *, out_dtype: Any = None, return_lse: bool = False, **options: Any
) -> Any:
    """Attention of q (B, T, H, D) over k (B, S, Hk, D) and v (B, S, Hk, Dv).

    Returns out (B, T, H, Dv), or with `return_lse` (out, lse), where lse is (B, H, T). docs/contract.md
    explains the options. The default dropout seed comes from numpy.random's global generator.
    """
    arrays, settings, dtype = _read(q, k, v, out_dtype, options)
    out, lse, _ = _forward(arrays, _seeded(arrays, settings), dtype, for_backward=False)
    return (out, lse) if return_lse else out


@lists_options
def attention_vjp(
    q: _Array,
    k: _Array,
    v: _Array,
    *,
    out_dtype: DTypeLike | None = None,
    return_lse: bool = False,
    **options: Unpack[Options[_Array]],
) -> tuple[Any, Callable[..., tuple[_Array, ...]]]:
    """Returns what attention() does, and a function from its gradient to the inputs' gradients.

    That function takes d_out, and optionally d_lse. It returns the gradients of q, k and v, then of bias if
    there is one, then of sinks if there are any. It reads the inputs and out again, so leave them unchanged.
    """
    arrays, settings, dtype = _read(q, k, v, out_dtype, options)
    settings = _seeded(arrays, settings)
    out, lse, residual = _forward(arrays, settings, dtype, for_backward=True)

    def vjp(d_out: _Array, d_lse: _Array | None = None) -> tuple[_Array, ...]:
        _check_gradient("d_out", d_out, out)
        if d_lse is not None:
            _check_gradient("d_lse", d_lse, lse)
        spread = arrays
        if _batch.batch_rank(arrays) > 2 and arrays.sinks is not None and arrays.sinks.ndim == 1:
            spread = arrays._replace(sinks=arrays.sinks[(None,) * _batch.batch_rank(arrays)])
        given = out, lse, residual, _readable(d_out), _readable(d_lse)
        gradients = _batch.fold_batch(np, _backward, spread, settings, *given)
        return tuple(_summed_like(g, x) for g, x in zip(gradients, arrays, strict=False) if x is not None)

    return ((out, lse) if return_lse else out), vjp


@lists_options
def scores(
    q: _Array, k: _Array, *, out_dtype: DTypeLike | None = None, **options: Unpack[Options[_Array]]
) -> _Array:
    """The attention weights after dropout, (B, H, T, S). For packed sequences T and S are the two maxima."""
    arrays, settings, dtype = _read(q, k, None, out_dtype, options)

    def run(arrays: Arrays, settings: Settings) -> tuple[_Array]:
        problem = _native.Problem(arrays, settings, _describe)
        weights = np.empty(_shapes.weights_shape(arrays, settings), dtype)
        problem.scores(_describe("weights", weights), _CONTEXT)
        return (weights,)

    settings = _shapes.with_packed_sizes(arrays, _seeded(arrays, settings))
    weights: _Array = _batch.fold_batch(np, run, arrays, settings)[0]
    return weights


def merge(outs: Any, lses: Any) -> tuple[_Array, _Array]:
    """(out, lse) over the union of disjoint key sets, from those of each set. Give sinks to one set only."""

    def run(outs: list[_Array], lses: list[_Array]) -> tuple[_Array, _Array]:
        outs, lses = list(map(_readable, outs)), list(map(_readable, lses))
        out, lse = np.empty(outs[0].shape, outs[0].dtype), np.empty(lses[0].shape, lses[0].dtype)
        _native.merge(_layouts(*outs), _layouts(*lses), _layouts(out, lse, None), _CONTEXT)
        return out, lse

    return _batch.fold_merge(run, np.ndarray, outs, lses)


@lists_options
def explain(
    q: _Array,
    k: _Array,
    v: _Array,
    *,
    out_dtype: DTypeLike | None = None,
    return_lse: bool = False,
    **options: Unpack[Options[_Array]],
) -> Explanation:
    """Which back end attention() would run with these arguments, and why the others would not."""
    require_values(v)
    arrays, settings, dtype = _read(q, k, v, out_dtype, options)
    return _abi.explain(*_batch.first_folded(np, arrays, settings), _describe, dtype != arrays.q.dtype, ())
