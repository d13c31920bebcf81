"""The passes on plain tensors: allocate the results, and call the library on the current stream.

The functions that allocate also serve as the operators' fake kernels, so that both give the same strides.
They pass `size` by name, which more than halves the time that PyTorch takes to read the arguments.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from heedful import _abi, _native, _shapes
from heedful._options import Arrays, Settings

_DTYPES = {getattr(torch, name): code for name, code in _abi.DTYPES.items()}


def describe(name: str, tensor: Tensor) -> _abi.Layout:
    dtype = _DTYPES.get(tensor.dtype)
    if dtype is None:
        raise _abi.dtype_error(name, tensor.dtype)
    if not (tensor.is_cuda or tensor.is_cpu):
        raise ValueError(f"{name} is on {tensor.device}, but must be on the CPU or a CUDA device")
    return tensor.data_ptr(), dtype, tensor.shape, tensor.stride(), tensor.get_device()


def _layouts(*tensors: Tensor | None) -> tuple[Any, ...]:
    return tuple([None if tensor is None else describe("a tensor", tensor) for tensor in tensors])


def _allocate(like: Tensor, size: int) -> tuple[int, Tensor]:
    workspace = like.new_empty(size=(size,), dtype=torch.uint8)
    return workspace.data_ptr(), workspace


def _context(like: Tensor) -> _abi.Context:
    allocate = functools.partial(_allocate, like)
    if like.is_cuda:
        return _abi.RUN, allocate, torch._C._cuda_getCurrentRawStream(like.get_device()), 0
    return _abi.RUN, allocate, 0, torch.get_num_threads()


def with_global_settings(q: Tensor, settings: Settings) -> Settings:
    """Fills in what the caller left to PyTorch's own switches."""
    if settings.deterministic is None and torch._C._get_deterministic_algorithms():
        settings = settings._replace(deterministic=True)
    if q.dtype is torch.float32 and q.is_cuda and settings.allow_tf32 is None:
        settings = settings._replace(allow_tf32=torch.backends.cuda.matmul.fp32_precision == "tf32")
    return settings


def _problem(arrays: Arrays, settings: Settings) -> _native.Problem:
    return _native.Problem(arrays, with_global_settings(arrays.q, settings), describe)


def is_heads_first(tensor: Tensor) -> bool:
    """Whether a (B, T, H, D) tensor lies in memory as (B, H, T, D)."""
    strides = tensor.stride()
    return len(strides) >= 3 and bool(strides[-2] > strides[-3])


def _new_rows(like: Tensor, shape: Sequence[int], wide: bool, heads_first: bool) -> Tensor:
    dtype = torch.float32 if wide and like.dtype is not torch.float64 else like.dtype
    if not heads_first:
        return like.new_empty(size=shape, dtype=dtype)
    *batch, rows, heads, features = range(len(shape))
    return torch.empty_permuted(shape, (*batch, heads, rows, features), dtype=dtype, device=like.device)


def new_results(
    arrays: Arrays, wide: bool, heads_first: bool, with_lse: bool = True, with_residual: bool = True
) -> tuple[Tensor, Any, Any]:
    """out, lse, and what lse loses in rounding."""
    q = arrays.q
    shape = tuple(q.shape)
    out = _new_rows(q, _shapes.out_shape(shape, tuple(arrays.v.shape)), wide, heads_first)
    if not with_lse:
        return out, None, None
    lse_dtype = torch.float64 if q.dtype is torch.float64 else torch.float32
    lse = q.new_empty(size=_shapes.lse_shape(shape), dtype=lse_dtype)
    return out, lse, torch.empty_like(lse) if with_residual else None


def new_gradients(arrays: Arrays, wanted: Sequence[bool], wide: bool) -> tuple[Any, ...]:
    """Those of q, k, v, bias and sinks, or None. The first three lie as their inputs do, to spare copies."""
    return tuple(
        [
            _new_rows(tensor, tensor.shape, wide, index < 3 and is_heads_first(tensor)) if want else None
            for index, (tensor, want) in enumerate(zip(arrays, wanted, strict=False))
        ]
    )


def new_weights(arrays: Arrays, settings: Settings, wide: bool) -> Tensor:
    return _new_rows(arrays.q, _shapes.weights_shape(arrays, settings), wide, False)


def new_compact(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in tensors]


def forward(arrays: Arrays, settings: Settings, results: Sequence[Tensor | None], for_backward: bool) -> int:
    """Fills new_results(), and returns the back end that ran."""
    return _problem(arrays, settings).forward(_layouts(*results), for_backward, _context(arrays.q))[0]


def backward(
    arrays: Arrays,
    settings: Settings,
    results: Sequence[Tensor | None],
    gradients: Sequence[Tensor | None],
    backend: int = _abi.ANY_BACKEND,
) -> None:
    """`gradients` is d_out, d_lse, and new_gradients() to fill."""
    _problem(arrays, settings).backward(_layouts(*results), _layouts(*gradients), backend, _context(arrays.q))


def scores(arrays: Arrays, settings: Settings, weights: Tensor) -> None:
    _problem(arrays, settings).scores(describe("q", weights), _context(arrays.q))


def scores_backward(arrays: Arrays, settings: Settings, d_weights: Tensor, gradients: Sequence[Any]) -> None:
    _problem(arrays, settings).scores_backward(_layouts(d_weights, None, *gradients), _context(arrays.q))


def merge(outs: Sequence[Tensor], lses: Sequence[Tensor], out: Tensor, lse: Tensor) -> None:
    _native.merge(_layouts(*outs), _layouts(*lses), _layouts(out, lse, None), _context(out))


def merge_backward(
    parts: Sequence[Sequence[Tensor]],
    d_out: Tensor,
    d_lse: Tensor | None,
    d_parts: Sequence[Sequence[Tensor]],
) -> None:
    """`parts` is outs and lses; `d_parts` is their gradients, to fill."""
    outs, lses, d_outs, d_lses = (_layouts(*tensors) for tensors in (*parts, *d_parts))
    given = _layouts(d_out, d_lse)
    _native.merge_backward(outs, lses, given[0], given[1], d_outs, d_lses, _context(d_out))
