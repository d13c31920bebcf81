"""flash_attn_with_kvcache: rotary embedding and the append in PyTorch, then attention on the cache in place.

Nothing here reads a device's memory on the host, so a call can be captured in a CUDA graph.
"""

from typing import Any

import torch
from torch import Tensor

from heedful.flash_attn._conventions import refuse_fp8, run, shared_options, version_2_lse


def _check_shape(name: str, tensor: Tensor, *sizes: int | str) -> None:
    """A size given as a name may be anything."""
    pairs = zip(tensor.shape, sizes, strict=False)
    if tensor.ndim != len(sizes) or any(not isinstance(size, str) and got != size for got, size in pairs):
        must_be = ", ".join(str(size) for size in sizes)
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}, but must be ({must_be})")


def _check_range(name: str, indices: Tensor, most: int, because: str) -> None:
    """A GPU would stall for this; there PyTorch's indexing asserts instead."""
    if indices.is_cpu and not torch.compiler.is_compiling():
        wrong = indices[(indices < 0) | (indices > most)]
        if wrong.numel() > 0:
            raise ValueError(f"{name} holds {int(wrong[0])}, but must be from 0 to {most}, {because}")


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """Turns the first 2 · cos.shape[-1] features of x in pairs, in at least fp32."""
    pairs = cos.shape[-1]
    axis = -1 if interleaved else -2
    turned = x[..., : 2 * pairs].to(torch.promote_types(x.dtype, torch.float32))
    first, second = turned.unflatten(-1, (pairs, 2) if interleaved else (2, pairs)).unbind(axis)
    halves = torch.addcmul(first * cos, second, sin, value=-1), torch.addcmul(second * cos, first, sin)
    turned = torch.stack(halves, axis).flatten(-2).to(x.dtype)
    return turned if 2 * pairs == x.shape[-1] else torch.cat([turned, x[..., 2 * pairs :]], -1)


def _positions(starts: Tensor, count: int) -> Tensor:
    """(B, count)"""
    return starts[:, None] if count == 1 else starts[:, None] + torch.arange(count, device=starts.device)


def _with_rotary(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, starts: Tensor, advancing: bool, interleaved: bool
) -> tuple[Tensor, Tensor]:
    """Keys stand at `starts` and onwards; so do queries if `advancing`, and else all at `starts`."""
    _check_shape("rotary_cos", cos, "positions", "rotary size / 2")
    _check_shape("rotary_sin", sin, *cos.shape)
    if 2 * cos.shape[1] > q.shape[-1]:
        raise ValueError(f"rotary_cos turns {2 * cos.shape[1]} features, but the head size is {q.shape[-1]}")
    queries, keys = q.shape[1] if advancing else 1, k.shape[1]
    count = max(queries, keys)
    _check_range("cache_seqlens", starts, cos.shape[0] - count, "for rotary_cos to have every new position")
    positions = _positions(starts, count)[..., None]
    cos, sin = cos[positions], sin[positions]
    if queries == keys == q.shape[1]:
        # One rotation for both halves the launches, which are most of what a decode step costs the host.
        both = _rotate(torch.cat([q, k], 2), cos, sin, interleaved)
        return both[:, :, : q.shape[2]], both[:, :, q.shape[2] :]
    return (
        _rotate(q, cos[:, :queries], sin[:, :queries], interleaved),
        _rotate(k, cos[:, :keys], sin[:, :keys], interleaved),
    )


def _places(cache: Tensor, pages: Tensor | None, starts: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Indexes the first two axes of a cache at `count` positions from each of `starts`."""
    positions = _positions(starts, count)
    if pages is None:
        return torch.arange(starts.shape[0], device=starts.device)[:, None], positions
    used = pages.gather(1, (positions // cache.shape[1]).long())
    _check_range("block_table or cache_batch_idx", used, cache.shape[0] - 1, "to lie in the cache")
    return used, positions % cache.shape[1]


def _page_table(batch: int, block_table: Tensor | None, cache_batch_idx: Tensor | None) -> Tensor | None:
    """A cache indexed by sequence is a paged one with one page for each."""
    if cache_batch_idx is not None:
        if block_table is not None:
            raise ValueError("cache_batch_idx and block_table are both given, but only one may be")
        _check_shape("cache_batch_idx", cache_batch_idx, batch)
        return cache_batch_idx[:, None]
    if block_table is not None:
        _check_shape("block_table", block_table, batch, "blocks")
    return block_table


def _check_new(name: str, new: Tensor, cache: Tensor, batch: int, count: int | str) -> None:
    _check_shape(name, new, batch, count, *cache.shape[2:])
    if new.dtype != cache.dtype:
        raise ValueError(f"{name} is {new.dtype}, but must be {cache.dtype}, as {name}_cache is")


@torch.no_grad()
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Writes k and v into the caches at cache_seqlens, and attends to all that they then hold. No gradient.

    The caches are (B, capacity, Hk, D), or (blocks, page size, Hk, D) with block_table. heedful splits the
    keys by itself, whatever num_splits is.
    """
    refuse_fp8(q=q, k_cache=k_cache, v_cache=v_cache)
    _check_shape("q", q, "B", "T", "H", "D")
    _check_shape("k_cache", k_cache, "B or blocks", "S", "Hk", q.shape[3])
    _check_shape("v_cache", v_cache, *k_cache.shape[:3], "Dv")
    if (k is None) != (v is None) or (rotary_cos is None) != (rotary_sin is None):
        raise ValueError("k and v must be given together, and so must rotary_cos and rotary_sin")
    if k is None and rotary_cos is not None:
        raise ValueError("rotary_cos is given, but needs new k and v")
    if k is not None and cache_seqlens is None:
        raise ValueError("k and v are given, but need cache_seqlens to say where they go")
    options = shared_options(softmax_scale, causal, window_size, softcap)

    batch, queries = q.shape[:2]
    pages = _page_table(batch, block_table, cache_batch_idx)
    capacity = k_cache.shape[1] * (1 if pages is None else pages.shape[1])
    if pages is None:
        if k_cache.shape[0] < batch:
            raise ValueError(f"k_cache holds {k_cache.shape[0]} sequences, but q has {batch}")
        k_cache, v_cache = k_cache[:batch], v_cache[:batch]
    count = 0
    if k is not None and v is not None:
        _check_new("k", k, k_cache, batch, "new keys")
        count = k.shape[1]
        _check_new("v", v, v_cache, batch, count)

    most, because = capacity - count, f"since the cache has room for {capacity} keys and {count} are new"
    if isinstance(cache_seqlens, Tensor):
        _check_shape("cache_seqlens", cache_seqlens, batch)
        _check_range("cache_seqlens", cache_seqlens, most, because)
        lengths = cache_seqlens
    else:
        length = capacity if cache_seqlens is None else cache_seqlens
        if isinstance(length, (list, tuple, float)):
            raise ValueError(f"cache_seqlens is {length}, but must be an integer or a Tensor")
        if not 0 <= length <= most:
            raise ValueError(f"cache_seqlens is {length}, but must be from 0 to {most}, {because}")
        lengths = torch.full((batch,), length, dtype=torch.int32, device=q.device)
        options["max_kv_len"] = length + count

    if k is not None and v is not None:
        if rotary_cos is not None and rotary_sin is not None:
            advancing = causal or options["window"] != (None, None)
            q, k = _with_rotary(q, k, rotary_cos, rotary_sin, lengths, advancing, rotary_interleaved)
        places = _places(k_cache, pages, lengths, count)
        k_cache[places], v_cache[places] = k, v
        lengths = lengths + count
    if queries == capacity:  # where the contract wants to be told which diagonal is meant
        options["diagonal"] = lengths - queries

    options.update(alibi=alibi_slopes, kv_lengths=lengths, kv_starts=cache_leftpad, page_table=pages)
    out, lse = run(q, k_cache, v_cache, return_softmax_lse, **options)
    return (out, version_2_lse(lse)) if return_softmax_lse else out
