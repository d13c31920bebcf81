"""PyTorch's flex_attention, translated to the native function."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.nn.attention import flex_attention as _pytorch

from heedful._options import read_options
from heedful.torch import _dispatcher, _subgraphs
from heedful.torch._attention import attend
from heedful.torch._block_mask import NO_TABLES, blocks_of, from_tables, masking
from heedful.torch._dispatcher import Kernel
from heedful.torch._dtensor import is_dtensor
from heedful.torch._eager import fast_path
from heedful.torch._refusals import refusal
from heedful.torch._tracing import Extras

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import AuxRequest, BlockMask


def _attend(q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any], with_lse: bool, extras: Extras) -> Any:
    """out, lse and max_logits, of which the last two may be None."""
    if k.size(0) == 1 != q.size(0) and v.size(0) == 1:
        k, v = k.expand(q.shape[0], -1, -1, -1), v.expand(q.shape[0], -1, -1, -1)
    found = fast_path(q, k, v, options, True, with_lse, extras)
    return found or attend(*read_options(Tensor, q, k, v, options), None, with_lse, True, extras)


def _check(query: Any, key: Any, value: Any, block_mask: Any, enable_gqa: bool) -> None:
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        if not isinstance(tensor, Tensor) or tensor.is_nested or tensor.ndim != 4:
            raise ValueError(f"{name} must be a tensor of shape (B, H, length, D), and not nested")
    (_, heads, queries, _), (_, key_heads, keys, _) = query.shape, key.shape
    if not enable_gqa and heads != key_heads:
        raise ValueError(f"query has {heads} heads and key {key_heads}, which needs enable_gqa")
    if block_mask is None:
        return
    if not isinstance(block_mask, _pytorch.BlockMask):
        raise ValueError(f"block_mask is of type {type(block_mask).__name__}, but must be a BlockMask")
    lengths = queries, keys
    if block_mask.BLOCK_SIZE[0] != NO_TABLES and tuple(block_mask.seq_lengths) != lengths:
        raise ValueError(
            f"block_mask was made for the lengths {tuple(block_mask.seq_lengths)}, but they are {lengths}"
        )


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Any] | None = None,
    block_mask: BlockMask | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Any = None,
    *,
    return_aux: AuxRequest | None = None,
) -> Any:
    """torch.nn.attention.flex_attention.flex_attention, with its signature and its results when compiled.

    Tensors are (B, H, T, D). It is fused without torch.compile, and trains on the CPU too. `kernel_options`
    only tunes PyTorch's kernels, and has no effect. See docs/functions.md.
    """
    _check(query, key, value, block_mask, enable_gqa)
    if return_lse and return_aux is not None:
        raise ValueError("return_lse and return_aux are both given; use return_aux=AuxRequest(lse=True)")
    options: dict[str, Any] = {}
    mask_mod = None
    if block_mask is not None:
        given = None if block_mask.mask_mod is _pytorch.noop_mask else block_mask.mask_mod
        options, mask_mod = masking(blocks_of(block_mask, query, key), given)
    with_lse, with_max = (
        (return_lse, False) if return_aux is None else (return_aux.lse, return_aux.max_scores)
    )
    extras = Extras(score_mod, mask_mod, with_max)
    out, lse, max_scores = _attend(query, key, value, options | {"scale": scale}, with_lse, extras)
    if return_aux is not None:
        return out, _pytorch.AuxOutput(lse=lse, max_scores=max_scores)
    return (out, lse) if return_lse else out


def _in_order_of(query: Tensor, out: Tensor) -> Tensor:
    """PyTorch's result has the order of its query in memory. Ours may not, unless the batch is outermost."""
    from torch.fx.experimental.symbolic_shapes import guard_or_false  # slow to import

    if not any(guard_or_false(query.stride(0) < query.stride(axis)) for axis in (1, 2)):
        return out
    order = sorted(range(3), key=query.stride, reverse=True)
    return out.movedim(order, (0, 1, 2)).contiguous().movedim((0, 1, 2), order)


def routed(pytorch: Kernel, notices: _dispatcher.Notices) -> Kernel:
    """The operator behind PyTorch's function, for install(). Its lse and largest scores are in base 2."""

    def serve(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        score_mod: Any,
        block_mask: Sequence[Any],
        scale: float,
        kernel_options: dict[str, Any],
        score_mod_other_buffers: Sequence[Any] = (),
        mask_mod_other_buffers: Sequence[Any] = (),
    ) -> Any:
        options: dict[str, Any] = {}
        mask_mod: Any = _subgraphs.function_of(block_mask[-1], mask_mod_other_buffers, wraps=True)
        if _dispatcher.is_traced(query):  # uncompiled, PyTorch's reads only the function
            options, mask_mod = masking(from_tables(query, key, block_mask[2:6], block_mask[-3:-1]), mask_mod)
        with_lse, with_max = (bool(kernel_options.get(x, True)) for x in ("OUTPUT_LOGSUMEXP", "OUTPUT_MAX"))
        score_mod = _subgraphs.function_of(score_mod, score_mod_other_buffers, wraps=True)
        extras = Extras(score_mod, mask_mod, with_max)
        out, *rows = _attend(query, key, value, options | {"scale": scale}, with_lse, extras)
        unit = 1.0 if kernel_options.get("BACKEND") == "FLASH" else 1 / math.log(2)
        return _in_order_of(query, out), *(query.new_empty(0) if row is None else row * unit for row in rows)

    def operator(query: Tensor, key: Tensor, value: Tensor, score_mod: Any, *rest: Any, **named: Any) -> Any:
        call: Any = query, key, value, score_mod, *rest
        if not _subgraphs.is_dynamos(score_mod) or query.is_meta or _dispatcher.is_studied(query):
            return pytorch(*call, **named)
        reason = "its flex_attention has DTensors" if is_dtensor(query) else refusal(query, key, value, None)
        if reason is None:
            try:
                return serve(*call, **named)
            except ValueError as error:
                reason = str(error)
        results = pytorch(*call, **named)  # if the call is at fault, this says so
        notices.left_to_pytorch(reason)
        return results

    return operator
