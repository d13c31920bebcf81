"""The keys that a sparse model's indexer chooses for each query, as `indices` or `block_indices`."""

from typing import Any

import torch
from torch import Tensor

from heedful.torch import explain
from heedful.torch._private import without_modes

_TILE_ROWS = 64


def pass_token_counts(layer: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]] | None:
    """A hook. MiniMax M3 gives a kernel that takes blocks no mask, and so no word of the padding."""
    counts = kwargs.get("attention_mask")
    if layer.config._attn_implementation != "heedful" or counts is None or counts.ndim != 2:
        return None
    return args, kwargs | {"token_counts": counts}


def options_from_counts(counts: Tensor, queries: int, keys: int) -> dict[str, Any]:
    """`counts` (B, keys + 1) is the running count of real tokens, after a negative for each unused slot."""
    unused = -counts[:, :1]
    slots = (torch.arange(keys, device=counts.device) + unused).clamp(max=counts.shape[1] - 2)
    real = counts.diff().gather(1, slots) > 0
    return {
        "causal": True,
        "diagonal": counts.shape[1] - 1 - queries - unused[:, 0],
        "mask": real[:, None, None],
    }


def keys_per_block(layer: Any) -> int:
    size: int | None = getattr(getattr(layer, "indexer", None), "block_size", None)
    if size is None:
        raise ValueError(
            f"{type(layer).__name__} passes block_indices, but has no indexer.block_size to say how many "
            "keys a block holds; use sdpa or eager"
        )
    return size


_backends: dict[tuple[Any, ...], str | None] = {}


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _backend_of(
    device: torch.device, dtype: torch.dtype, sizes: tuple[int, int, int], block: int | None, mask_rows: int
) -> str | None:
    """In training, with lists of `block` keys or with none. `sizes` are the heads of a group, D and Dv."""
    if (key := (device, dtype, sizes, block, mask_rows)) not in _backends:
        group, size, value_size = sizes
        with without_modes(), torch.enable_grad():
            shapes = (2 * group, size), (2, size), (2, value_size)
            q, k, v = (torch.zeros(1, 2, *x, dtype=dtype, device=device, requires_grad=True) for x in shapes)
            options: dict[str, Any] = {
                "mask": torch.ones(1, 1, mask_rows, 2, dtype=torch.bool, device=device)
            }
            if block is not None:
                lists = torch.zeros(1, 2, 2, 1, dtype=torch.int32, device=device)
                options |= {"kv_indices": lists, "index_block": (1, block)}
            _backends[key] = explain(q, k, v, **options).backend
    return _backends[key]


def cost_of_a_listed_key(queries: int, group: int) -> int:
    """Over that of one under a mask, whose tile many queries share. A list's has only one group's heads."""
    return max(1, min(queries, _TILE_ROWS // group))


def _prefers_lists(
    q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any], entries: int, block: int
) -> bool:
    if q.device.type == "cpu":
        return True
    group = q.shape[2] // k.shape[2]
    layer = q.device, q.dtype, (group, q.shape[3], v.shape[3])
    by_query = (
        "bias" in options or "q_segments" in options or ("mask" in options and options["mask"].shape[-2] > 1)
    )
    backend = _backend_of(*layer, block, 2 if by_query else 1)
    cost = cost_of_a_listed_key(q.shape[1], group)
    if backend != _backend_of(*layer, None, 2):
        cost *= 2
    elif backend == "hopper" and block >= _TILE_ROWS:  # it gathers the queries that name each block
        cost = min(cost, 4)
    return bool(entries * block * cost <= k.shape[1])


def _distinct(lists: Tensor) -> Tensor:
    """An indexer may name a key twice, which its mask counts once."""
    lists = lists.sort(-1).values
    return lists.masked_fill(lists.diff(prepend=lists[..., :1] - 1) == 0, -1)


def _as_mask(lists: Tensor, block: int, heads: int, keys: int) -> Tensor:
    blocks = (keys + block - 1) // block
    slots = torch.where((lists < 0) | (lists >= blocks), blocks, lists).long()
    chosen = lists.new_zeros((*lists.shape[:3], blocks + 1), dtype=torch.bool).scatter(3, slots, True)
    mask = chosen[..., None].expand(-1, -1, -1, -1, block).flatten(3)[..., :keys]
    return mask if mask.shape[1] == 1 else mask.repeat_interleave(heads // mask.shape[1], 1)


def select(
    options: dict[str, Any], indices: Tensor, block: int, q: Tensor, k: Tensor, v: Tensor
) -> dict[str, Any]:
    """Narrows `options` to the blocks of keys in `indices`, which is (B, T, K) or (B, heads, T, K)."""
    lists, heads = indices[:, None] if indices.ndim == 3 else indices, q.shape[2]
    if not _prefers_lists(q, k, v, options, lists.shape[3], block):
        mask = _as_mask(lists, block, heads, k.shape[1])
        return options | {"mask": mask & options["mask"] if "mask" in options else mask}
    lists = _distinct(lists)
    if lists.shape[1] not in (1, k.shape[2]):
        lists = lists.repeat_interleave(heads // lists.shape[1], 1)
    return options | {"kv_indices": lists, "index_block": (1, block)}
