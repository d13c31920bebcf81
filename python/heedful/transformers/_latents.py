"""DeepSeek's sparse attention, on the latent itself.

Such a layer expands its latent to keys and values for each head, and its lists to a mask, before it calls us.
Both steps are wrapped, and hand on their inputs instead. Those are no tensors, so any other use raises.
"""

import functools
import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor

from heedful.transformers._selection import cost_of_a_listed_key

MASK_BUILDER = "build_attention_mask_from_topk"


class ChosenKeys(NamedTuple):
    indices: Tensor


class Latent(NamedTuple):
    """Both parts are (B, 1, S, size)."""

    compressed: Tensor
    rotary: Tensor

    @property
    def shape(self) -> torch.Size:
        return self.compressed.shape


@functools.cache
def keep_latents(kind: Any, implementation: str) -> None:
    home = sys.modules[kind.__module__]
    expand, build_mask = kind.expand_kv, getattr(home, MASK_BUILDER)

    @functools.wraps(expand)
    def expand_later(layer: Any, kv_nope: Tensor, k_rot: Tensor, now: bool = False) -> Any:
        if now or type(layer) is not kind or layer.config._attn_implementation != implementation:
            return expand(layer, kv_nope, k_rot)
        return Latent(kv_nope, k_rot), None

    @functools.wraps(build_mask)
    def keep_lists(config: Any, topk_indices: Tensor, *args: Any, **kwargs: Any) -> Any:
        if config._attn_implementation == implementation:
            return ChosenKeys(topk_indices)
        return build_mask(config, topk_indices, *args, **kwargs)

    kind.expand_kv = expand_later
    setattr(home, MASK_BUILDER, keep_lists)


def _is_only_a_matrix(projection: Any) -> bool:
    """One that is adapted, quantised, sharded or watched must itself be called."""
    return (
        type(projection) is torch.nn.Linear
        and type(projection.weight) is torch.nn.Parameter
        and projection.bias is None
        and "forward" not in projection.__dict__
        and not (projection._forward_hooks or projection._forward_pre_hooks or projection._backward_hooks)
    )


def _is_cheaper_absorbed(layer: Any, query: Tensor, latent: Latent, entries: int) -> bool:
    """By the multiplications of one head. Absorbed heads are wider, but share their lists."""
    _, heads, queries, size = query.shape
    keys, rank = latent.shape[2:]
    projection = rank * (layer.qk_nope_head_dim + layer.v_head_dim)
    listed = entries * cost_of_a_listed_key(queries, heads)
    absorbed = queries * (projection + listed * (2 * rank + latent.rotary.shape[3]))
    return bool(absorbed <= keys * projection + queries * (keys - queries // 2) * (size + layer.v_head_dim))


def operands(
    layer: Any, query: Tensor, latent: Latent, indices: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """q, k and v as (B, H, T, D). If those are absorbed, also the (H, Dv, rank) that expands the output."""
    if not (
        indices is not None
        and _is_only_a_matrix(layer.kv_b_proj)
        and _is_cheaper_absorbed(layer, query, latent, indices.shape[-1])
    ):
        key, value = layer.expand_kv(*latent, now=True)
        return query, key, value, None
    plain = layer.qk_nope_head_dim
    to_keys, to_values = layer.kv_b_proj.weight.unflatten(0, (query.shape[1], -1)).split(
        [plain, layer.v_head_dim], 1
    )
    absorbed = torch.einsum("bhtd,hdr->bthr", query[..., :plain].to(to_keys.dtype), to_keys)
    q = torch.cat([absorbed, query[..., plain:].transpose(1, 2).to(absorbed.dtype)], 3)
    k = torch.cat([*latent], 3).to(q.dtype)
    return q.transpose(1, 2), k, k[..., : latent.shape[3]], to_values
