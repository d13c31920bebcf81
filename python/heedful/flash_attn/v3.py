"""The training functions of FlashAttention-3, with its signatures and conventions; see docs/flash-attn.md.

num_splits, pack_gqa and sm_margin only tune its kernels. heedful makes those choices by itself.
"""

import math
from typing import Any

import torch
from torch import Tensor

from heedful.flash_attn._conventions import run, shared_options

__all__ = ["flash_attn_func", "flash_attn_varlen_func"]


def _refuse_unoffered(qv: Tensor | None, attention_chunk: int, **descales: Tensor | None) -> None:
    if qv is not None:
        raise ValueError("qv is given, but heedful does not offer it; concatenate qv to q, and v to k")
    for name, descale in descales.items():
        if descale is not None:
            raise ValueError(f"{name} is given, but heedful does not offer fp8")
    if attention_chunk < 0:
        raise ValueError(f"attention_chunk is {attention_chunk}, but must be positive, or 0 for none")


def _chunks(q_positions: Tensor, kv_positions: Tensor, size: int) -> dict[str, Tensor]:
    """A query before the first key gets a negative segment, and so sees nothing."""
    return {"q_segments": q_positions // size, "kv_segments": kv_positions // size}


def _packed_positions(offsets: Tensor, total: int, first_positions: Tensor | int) -> Tensor:
    """Each row's place in its sequence, counted from that sequence's first position."""
    rows = torch.arange(total, dtype=offsets.dtype, device=offsets.device)
    sequences = torch.searchsorted(offsets[1:-1].contiguous(), rows, right=True)
    return rows + (first_positions - offsets[:-1])[sequences]


def _attend(q: Tensor, k: Tensor, v: Tensor, with_lse: bool, options: dict[str, Any]) -> Any:
    out, lse = run(q, k, v, with_lse, **options)
    if not with_lse:
        return out
    return out, torch.full_like(lse, math.inf) if k.shape[-3] == 0 else lse


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """q is (B, T, H, D), and k and v are (B, S, Hk, D). Gives out, or (out, lse) with return_attn_probs."""
    _refuse_unoffered(qv, attention_chunk, q_descale=q_descale, k_descale=k_descale, v_descale=v_descale)
    options = shared_options(softmax_scale, causal, window_size, softcap, deterministic)
    if attention_chunk > 0:
        queries, keys = q.shape[1], k.shape[1]
        q_positions = torch.arange(keys - queries, keys, device=q.device)[None]
        options |= _chunks(q_positions, torch.arange(keys, device=q.device)[None], attention_chunk)
    return _attend(q, k, v, return_attn_probs, options)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """Packed sequences of shape (total, H, D), which use the first seqused rows of their slots."""
    _refuse_unoffered(qv, attention_chunk, q_descale=q_descale, k_descale=k_descale, v_descale=v_descale)
    options = shared_options(softmax_scale, causal, window_size, softcap, deterministic)
    options.update(q_offsets=cu_seqlens_q, q_lengths=seqused_q, max_q_len=max_seqlen_q)
    options.update(kv_offsets=cu_seqlens_k, kv_lengths=seqused_k, max_kv_len=max_seqlen_k)
    if attention_chunk > 0 and cu_seqlens_q.shape[0] > 1:
        queries = cu_seqlens_q.diff() if seqused_q is None else seqused_q
        keys = cu_seqlens_k.diff() if seqused_k is None else seqused_k
        q_positions = _packed_positions(cu_seqlens_q, q.shape[0], keys - queries)
        options |= _chunks(q_positions, _packed_positions(cu_seqlens_k, k.shape[0], 0), attention_chunk)
    return _attend(q, k, v, return_attn_probs, options)
