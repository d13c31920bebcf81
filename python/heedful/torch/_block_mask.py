"""FlexAttention's BlockMask, as a block `mask` and a mask_mod."""

import weakref
from collections.abc import Callable, Sequence
from operator import index
from typing import Any, NamedTuple

import torch
from torch import Tensor

from heedful.torch import _private

NO_TABLES = 1 << 30  # the size of a block where PyTorch has made the BlockMask up
_Function = Callable[..., Any]


class Blocks(NamedTuple):
    """Each tensor has a bool for each block."""

    size: tuple[int, int]
    kept: Tensor
    full: Tensor | None


def _dense(counts: Tensor, indices: Tensor, shape: Sequence[int]) -> Tensor:
    """A bool for each block of `shape`, whose batch and heads it may broadcast over."""
    indices = indices[(None,) * (4 - indices.ndim)][:, :, : shape[2]]
    counts = counts[(None,) * (3 - counts.ndim)][:, :, : shape[2], None]
    is_unused = torch.arange(indices.shape[3], device=indices.device) >= counts
    columns = indices.clamp(0, shape[3]).masked_fill(is_unused, shape[3]).long()
    table = columns.new_zeros((*columns.shape[:3], shape[3] + 1), dtype=torch.bool)
    table = table.scatter_(3, columns, True)[..., : shape[3]]
    for axis in (0, 1):
        if table.shape[axis] not in (1, shape[axis]):  # FlexAttention goes round such an axis
            table = table.index_select(
                axis, torch.arange(shape[axis], device=table.device) % table.shape[axis]
            )
    return table


def from_tables(query: Tensor, key: Tensor, tables: Sequence[Any], block: Sequence[int]) -> Blocks | None:
    """`tables` are the counts and indices of the partial blocks, and then of the full ones."""
    rows, keys = index(block[0]), index(block[1])  # static, so that the kernel divides by constants
    if rows == keys == NO_TABLES:
        return None
    shape = *query.shape[:2], (query.shape[2] + rows - 1) // rows, (key.shape[2] + keys - 1) // keys
    if tables[1].shape[-2] < shape[2]:  # a slice of a BlockMask keeps the lengths of the whole
        raise ValueError(
            f"block_mask has tables for {tables[1].shape[-2] * rows} queries, but there are {query.shape[2]}"
        )
    partial = _dense(tables[0], tables[1], shape)
    if tables[2] is None:
        return Blocks((rows, keys), partial, None)
    full = _dense(tables[2], tables[3], shape)
    return Blocks((rows, keys), partial | full, full)


# The tables are held too, so that their ids stay taken.
_last_read: weakref.WeakKeyDictionary[Any, tuple[Any, Blocks | None, Any]] = weakref.WeakKeyDictionary()


def blocks_of(block_mask: Any, query: Tensor, key: Tensor) -> Blocks | None:
    """Reading the tables costs the host more than the rest of a call, so the last result is kept."""
    m = block_mask
    tables = m.kv_num_blocks, m.kv_indices, m.full_kv_num_blocks, m.full_kv_indices
    if _private.is_observed() or (state := _private.eager_state(tables)) is None:
        return from_tables(query, key, tables, m.BLOCK_SIZE)
    facts = state, m.BLOCK_SIZE, query.shape, key.shape
    last = _last_read.get(m)
    if last is None or last[0] != facts:
        last = _last_read[m] = facts, from_tables(query, key, tables, m.BLOCK_SIZE), tables
    return last[1]


def masking(blocks: Blocks | None, mask_mod: _Function | None) -> tuple[dict[str, Any], _Function | None]:
    """The options, and a mask_mod that is true in full blocks."""
    if blocks is None:
        return {}, mask_mod
    (rows, keys), kept, full = blocks
    options = {"mask": kept, "mask_block": (rows, keys)}
    if mask_mod is None or full is None:
        return options, mask_mod
    by_batch, by_head = full.shape[0] != 1, full.shape[1] != 1

    def unless_full(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Any:
        is_full = full[b if by_batch else 0, h if by_head else 0, q_idx // rows, kv_idx // keys]
        return is_full | mask_mod(b, h, q_idx, kv_idx)

    return options, unless_full
