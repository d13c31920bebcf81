"""The passes on plain tensors: allocate the results, and call the library on the current stream.

The functions that allocate also serve as the operators' fake kernels, so that both give the same strides.
They pass `size` by name, which more than halves the time that PyTorch takes to read the arguments.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor, empty_like, float32, float64, get_num_threads, uint8

from heedful import _abi, _native, _shapes
from heedful._function import Functions
from heedful._options import Arrays, Settings
from heedful.torch._private import is_deterministic

_Tensors: TypeAlias = tuple[Tensor | None, ...]
FP8 = torch.float8_e4m3fn, torch.float8_e5m2


def describe(name: str, tensor: Tensor) -> _abi.Layout:
    """For explain(); the passes hand the native module the tensors themselves."""
    dtype = _abi.DTYPES[str(tensor.dtype).removeprefix("torch.")]
    return tensor.data_ptr(), dtype, tensor.shape, tensor.stride(), tensor.get_device()


def _allocate(size: int, like: Tensor) -> tuple[int, Tensor]:
    workspace = like.new_empty(size=(size,), dtype=uint8)
    return workspace.data_ptr(), workspace


def context(like: Tensor) -> _abi.Context:
    return _abi.RUN, _allocate, like, get_num_threads()


def with_global_settings(q: Tensor, settings: Settings) -> Settings:
    """Fills in what the caller left to PyTorch's own switches."""
    if is_deterministic() and settings.deterministic is None:
        settings = settings._replace(deterministic=True)
    if q.dtype is float32 and q.is_cuda and settings.allow_tf32 is None:
        settings = settings._replace(allow_tf32=torch.backends.cuda.matmul.fp32_precision == "tf32")
    return settings


def problem_of(arrays: Arrays, settings: Settings, functions: Functions | None = None) -> _native.Problem:
    problem = _native.Problem(arrays, with_global_settings(arrays.q, settings), None)
    if functions is not None:
        problem.set_functions(*functions, None)
    return problem


def widened(dtype: torch.dtype) -> torch.dtype:
    """The output's dtype, for queries of this one."""
    return torch.bfloat16 if dtype in FP8 else dtype


def _is_heads_first(tensor: Tensor) -> bool:
    """Whether a (B, T, H, D) tensor lies in memory as (B, H, T, D)."""
    strides = tensor.stride()
    return len(strides) >= 3 and bool(strides[-2] > strides[-3])


def _new_rows(like: Tensor, shape: Sequence[int], wide: bool, heads_first: bool) -> Tensor:
    dtype = float32 if wide and like.dtype is not float64 else widened(like.dtype)
    if not heads_first:
        return like.new_empty(size=shape, dtype=dtype)
    *batch, rows, heads, features = range(len(shape))
    return torch.empty_permuted(shape, (*batch, heads, rows, features), dtype=dtype, device=like.device)


def new_out(q: Tensor, v: Tensor, wide: bool, like_q: bool) -> Tensor:
    """It is compact, or with `like_q` lies in memory as q does."""
    shape, v_shape = q.shape, v.shape
    alike = not wide and shape and v_shape and shape[-1] == v_shape[-1] and q.dtype not in FP8
    if alike and (q.stride()[-1] == 1 if like_q else q.is_contiguous()):
        return empty_like(q)  # the cheapest way
    return _new_rows(q, _shapes.out_shape(shape, v_shape), wide, like_q and _is_heads_first(q))


def _new_row_values(q: Tensor, shape: Sequence[int]) -> Tensor:
    return q.new_empty(size=shape, dtype=float64 if q.dtype is float64 else float32)


def new_results(
    q: Tensor, v: Tensor, wide: bool, like_q: bool, with_residual: bool = True
) -> tuple[Tensor, Tensor, Any]:
    """out, lse, and what lse loses in rounding."""
    lse = _new_row_values(q, _shapes.lse_shape(tuple(q.shape)))
    return new_out(q, v, wide, like_q), lse, empty_like(lse) if with_residual else None


def _new_like(rows: Tensor, wide: bool) -> Tensor:
    if not wide and rows.stride()[-1] == 1:
        return empty_like(rows)
    return _new_rows(rows, rows.shape, wide, _is_heads_first(rows))


def new_gradients(inputs: Sequence[Any], wanted: Sequence[bool], wide: bool) -> tuple[Any, ...]:
    """Those of q, k, v, bias and sinks, or None. The first three lie as their inputs do, to spare copies."""
    return (
        _new_like(inputs[0], wide) if wanted[0] else None,
        _new_like(inputs[1], wide) if wanted[1] else None,
        _new_like(inputs[2], wide) if wanted[2] else None,
        _new_rows(inputs[3], inputs[3].shape, wide, False) if wanted[3] else None,
        _new_rows(inputs[4], inputs[4].shape, wide, False) if wanted[4] else None,
    )


def new_captured_gradients(q: Tensor, captured: Sequence[Tensor], wanted: Sequence[bool]) -> tuple[Any, ...]:
    """They have lse's dtype, and autograd rounds each to its tensor's."""
    return tuple(
        _new_row_values(q, x.shape) if want else None for x, want in zip(captured, wanted, strict=True)
    )


def new_weights(arrays: Arrays, settings: Settings, wide: bool) -> Tensor:
    return _new_rows(arrays.q, _shapes.weights_shape(arrays, settings), wide, False)


def new_compact(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in tensors]


def forward(arrays: Arrays, settings: Settings, results: _Tensors, for_backward: bool) -> None:
    """Fills new_results()."""
    problem_of(arrays, settings).forward(results, for_backward, context(arrays.q))


def backward(arrays: Arrays, settings: Settings, results: _Tensors, gradients: _Tensors) -> None:
    """`gradients` is d_out, d_lse, and new_gradients() to fill."""
    problem_of(arrays, settings).backward(results, gradients, _abi.ANY_BACKEND, context(arrays.q))


def scores(arrays: Arrays, settings: Settings, weights: Tensor) -> None:
    problem_of(arrays, settings).scores(weights, context(arrays.q))


def scores_backward(arrays: Arrays, settings: Settings, d_weights: Tensor, gradients: Sequence[Any]) -> None:
    problem_of(arrays, settings).scores_backward((d_weights, None, *gradients), context(arrays.q))


def merge(outs: Sequence[Tensor], lses: Sequence[Tensor], out: Tensor, lse: Tensor) -> None:
    _native.merge(outs, lses, (out, lse, None), context(out))


def merge_backward(
    parts: Sequence[Sequence[Tensor]],
    d_out: Tensor,
    d_lse: Tensor | None,
    d_parts: Sequence[Sequence[Tensor]],
) -> None:
    """`parts` is outs and lses; `d_parts` is their gradients, to fill."""
    _native.merge_backward(parts[0], parts[1], d_out, d_lse, d_parts[0], d_parts[1], context(d_out))
