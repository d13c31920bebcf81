"""PyTorch's scaled_dot_product_attention, translated to the native function."""

import math
from typing import Any

import torch
from torch import Tensor

from heedful._options import read_options
from heedful.torch import _dispatcher
from heedful.torch._attention import attend
from heedful.torch._eager import fast_path


def _head_counts(heads: list[int], enable_gqa: bool) -> tuple[int, int]:
    """How many heads q gets, and how many k and v both get."""
    q_heads, *kv_heads = heads
    if enable_gqa and all(count > 0 and q_heads % count == 0 for count in kv_heads):
        return q_heads, math.lcm(*kv_heads)
    full = next((count for count in heads if count != 1), 1)
    if enable_gqa or any(count not in (1, full) for count in heads):
        rule = (
            "the last two must divide the first" if enable_gqa else "without enable_gqa they must broadcast"
        )
        raise ValueError(f"query, key and value have {q_heads}, {heads[1]} and {heads[2]} heads, but {rule}")
    return full, 1 if kv_heads == [1, 1] else full


def _broadcast(tensors: list[Tensor], enable_gqa: bool) -> list[Tensor]:
    """Gives q, k and v a head axis and the same batch axes, and k and v the same heads."""
    for name, tensor in zip(("query", "key", "value"), tensors, strict=True):
        if not isinstance(tensor, Tensor) or tensor.is_nested or tensor.ndim < 2:
            raise ValueError(f"{name} must be a tensor with at least 2 axes, and nested only if query is")
    tensors = [tensor if tensor.ndim > 2 else tensor[None] for tensor in tensors]
    try:
        batch = torch.broadcast_shapes(*(tensor.shape[:-3] for tensor in tensors))
    except RuntimeError:
        shapes = ", ".join(str(tuple(tensor.shape)) for tensor in tensors)
        raise ValueError(
            f"query, key and value have shapes {shapes}, whose batch axes must broadcast"
        ) from None
    q_heads, kv_heads = _head_counts([tensor.shape[-3] for tensor in tensors], enable_gqa)
    results = []
    for tensor, heads in zip(tensors, (q_heads, kv_heads, kv_heads), strict=True):
        if tensor.shape[-3] not in (1, heads):
            tensor = tensor.repeat_interleave(heads // tensor.shape[-3], -3)
        results.append(tensor.expand(*batch, heads, *tensor.shape[-2:]))
    return results


def _is_ready(query: Any, key: Any, value: Any, enable_gqa: bool) -> bool:
    """Whether they have four axes each, and nothing to broadcast."""
    for tensor in (query, key, value):
        if not isinstance(tensor, Tensor) or tensor.is_nested:
            return False
    q, k, v = query.shape, key.shape, value.shape
    if not len(q) == len(k) == len(v) == 4:
        return False
    return bool(q[0] == k[0] == v[0] and k[1] == v[1] and q[1] > 0 and (enable_gqa or q[1] == k[1]))


def _options(q: Tensor, attn_mask: Any, dropout: Any, is_causal: bool, scale: Any) -> dict[str, Any]:
    options = {"scale": scale, "dropout": dropout}
    if is_causal:
        options["causal"], options["diagonal"] = is_causal, 0
    if attn_mask is None:
        return options
    if type(attn_mask).__name__ == "CausalBias":  # by name, since its module takes seconds to import
        if is_causal:
            raise ValueError("attn_mask is a CausalBias, so is_causal must be False")
        lower_right = attn_mask.variant.name == "LOWER_RIGHT"
        diagonal = attn_mask.seq_len_kv - attn_mask.seq_len_q if lower_right else 0
        return options | {"causal": True, "diagonal": diagonal}
    if not isinstance(attn_mask, Tensor):
        raise ValueError(f"attn_mask is of type {type(attn_mask).__name__}, but must be a Tensor")
    missing = q.ndim - attn_mask.ndim
    name = "mask" if attn_mask.dtype == torch.bool else "bias"
    options[name] = attn_mask[(None,) * missing] if missing > 0 else attn_mask
    return options


def _number(value: Any) -> Any:
    """PyTorch takes a bool, or a constant tensor of no axes, for a number."""
    is_constant = type(value) is Tensor and value.ndim == 0 and not value.requires_grad
    return float(value) if is_constant or isinstance(value, bool) else value


def has_ragged_rows(tensor: Any) -> bool:
    """Whether it is a jagged tensor of shape (B, ..., lengths, D)."""
    is_jagged = isinstance(tensor, Tensor) and tensor.layout is torch.jagged
    return is_jagged and tensor.ndim > 2 and tensor._ragged_idx == tensor.ndim - 2


def _attend_jagged(query: Any, key: Any, value: Any, options: dict[str, Any], enable_gqa: bool) -> Tensor:
    """The values of jagged tensors are packed sequences."""
    if not all(has_ragged_rows(x) and x.ndim == query.ndim <= 4 for x in (query, key, value)):
        raise ValueError(
            "nested query, key and value must all be jagged, and (B, H, lengths, D) or without H"
        )
    if key.shape[-2] != value.shape[-2] or key.shape[0] != query.shape[0]:
        raise ValueError("nested key and value must share their offsets, and have as many sequences as query")
    if "mask" in options or "bias" in options:
        raise ValueError("attn_mask is given, but nested tensors take none")
    q, k, v = (x.transpose(0, 1) for x in _broadcast([x.values() for x in (query, key, value)], enable_gqa))
    options.update(q_offsets=query.offsets(), q_lengths=query.lengths(), max_q_len=query._maybe_max_seqlen)
    options.update(kv_offsets=key.offsets(), kv_lengths=key.lengths(), max_kv_len=key._maybe_max_seqlen)
    out = attend(*read_options(Tensor, q, k, v, options))[0]
    nested = _dispatcher.jagged_like(query, out if query.ndim == 4 else out[:, 0])
    return nested.transpose(1, 2) if query.ndim == 4 else nested


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """torch.nn.functional.scaled_dot_product_attention, with its signature and meaning.

    Tensors are (..., H, T, D), and `is_causal` is aligned top-left. A mask may come with `is_causal`. Jagged
    nested tensors run as packed sequences.
    """
    q, k, v, seed = query, key, value, None
    if isinstance(q, Tensor) and q.is_nested:
        options = _options(q, attn_mask, _number(dropout_p), is_causal, _number(scale))
        return _attend_jagged(q, k, v, options, enable_gqa)
    if type(q) is type(k) is Tensor and q.ndim == k.ndim == 4 and (enable_gqa or q.shape[1] == k.shape[1]):
        options = _options(q, attn_mask, dropout_p, is_causal, scale)
        out = fast_path(q, k, v, options, True)
        if out is not None:
            return out
        seed = options.get("seed")
    if not _is_ready(q, k, v, enable_gqa):
        q, k, v = _broadcast([q, k, v], enable_gqa)
        if q.shape[-3] == 0:  # the native function needs a head
            return q @ k.mT @ v
    options = _options(q, attn_mask, _number(dropout_p), is_causal, _number(scale))
    arrays, settings = read_options(Tensor, q, k, v, options | {"seed": seed})
    result: Tensor = attend(arrays, settings, None, False, True)[0]
    return result[0] if query.ndim == 2 and key.ndim == value.ndim == 2 else result
