"""The options of the whole sequence, restated for one block of queries and keys."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from heedful._options import Arrays, Settings
from heedful.torch.context_parallel._layout import Span


class Cut(NamedTuple):
    """What a span leaves of the sequences on one side."""

    offsets: Tensor | None
    lengths: Tensor | None
    skipped: Any  # the rows of each sequence that lie before the span
    room: Any  # and those within it
    whole: Any  # each sequence's length


def _within(counts: Tensor | None, skipped: Any, room: Any) -> Tensor | None:
    return None if counts is None else (counts - skipped).clamp(min=0).clamp(max=room)


def _cut(offsets: Tensor | None, lengths: Tensor | None, span: Span, rows: int) -> Cut:
    if offsets is None:
        whole = rows if lengths is None else lengths.clamp(0, rows)
        return Cut(None, _within(lengths, span.begin, span.size), span.begin, span.size, whole)
    shifted = offsets - span.begin
    inside, skipped = shifted.clamp(0, span.size), (-shifted[:-1]).clamp(min=0)
    room, whole = inside.diff(), offsets.diff() if lengths is None else lengths
    return Cut(inside, _within(lengths, skipped, room), skipped, room, whole)


def _rows(tensor: Any, dim: int, span: Span) -> Any:
    """An axis of size 1 is broadcast."""
    return tensor if tensor is None or tensor.shape[dim] == 1 else tensor.narrow(dim, span.begin, span.size)


def bias_block(bias: Any, queries: Span, keys: Span) -> Any:
    return _rows(_rows(bias, -2, queries), -1, keys)


def _mask_rows(mask: Tensor, dim: int, span: Span, block: int) -> tuple[Tensor, int]:
    """The mask along one axis, and its block size there, which shrinks if the span starts within a block."""
    if mask.shape[dim] == 1:
        return mask, block
    finer = math.gcd(block, span.begin)
    if finer == block:
        return mask.narrow(dim, span.begin // block, (span.size + block - 1) // block), block
    return mask.index_select(
        dim, torch.arange(span.begin, span.end, finer, device=mask.device) // block
    ), finer


class Restrictor:
    """Holds the options of a whole problem, and gives those of its blocks."""

    def __init__(
        self, arrays: Arrays, settings: Settings, rows: tuple[int, int], diagonal: int | None
    ) -> None:
        """`diagonal` is the one that all sequences share, if it is known."""
        self._arrays, self._settings, self._rows = arrays, settings, rows
        self._diagonal = diagonal if settings.diagonal is None else settings.diagonal
        self._query_cuts: dict[Span, Cut] = {}

    def _query_cut(self, queries: Span) -> Cut:
        if queries not in self._query_cuts:
            whole = self._arrays
            self._query_cuts[queries] = _cut(whole.q_offsets, whole.q_lengths, queries, self._rows[0])
        return self._query_cuts[queries]

    def problems(self, queries: Span, keys: Span, k: Tensor, v: Tensor) -> list[tuple[Arrays, Settings]]:
        """Problems that together make up a block. Only a block without keys gets the sinks."""
        whole, settings = self._arrays, self._settings
        q_cut = self._query_cut(queries)
        if keys.size == 0:
            arrays = Arrays(queries.of(whole.q), k, v, sinks=whole.sinks, q_lengths=q_cut.lengths)
            if q_cut.offsets is not None:
                arrays = arrays._replace(q_offsets=q_cut.offsets, kv_offsets=torch.zeros_like(q_cut.offsets))
            return [(arrays, Settings(deterministic=settings.deterministic, backend=settings.backend))]

        kv_cut = _cut(whole.kv_offsets, whole.kv_lengths, keys, self._rows[1])
        diagonal = self._diagonal if whole.diagonals is None else whole.diagonals
        diagonal = (
            (kv_cut.whole - q_cut.whole if diagonal is None else diagonal) + q_cut.skipped - kv_cut.skipped
        )
        on_device = isinstance(diagonal, Tensor)
        settings = settings._replace(diagonal=None if on_device else diagonal)
        mask = whole.mask
        if mask is not None:
            mask, block_rows = _mask_rows(mask, -2, queries, settings.mask_block_rows or 1)
            mask, block_keys = _mask_rows(mask, -1, keys, settings.mask_block_keys or 1)
            settings = settings._replace(mask_block_rows=block_rows, mask_block_keys=block_keys)
        arrays = whole._replace(
            q=queries.of(whole.q),
            k=k,
            v=v,
            bias=bias_block(whole.bias, queries, keys),
            sinks=None,
            mask=mask,
            diagonals=diagonal if on_device else None,
            q_lengths=q_cut.lengths,
            kv_lengths=kv_cut.lengths,
            kv_starts=_within(whole.kv_starts, kv_cut.skipped, kv_cut.room),
            q_segments=_rows(whole.q_segments, -1, queries),
            kv_segments=_rows(whole.kv_segments, -1, keys),
            q_offsets=q_cut.offsets,
            kv_offsets=kv_cut.offsets,
        )
        if q_cut.offsets is None:
            return [(arrays, settings._replace(dropout_origin=(0, 0, queries.begin, keys.begin)))]
        if settings.dropout == 0 or q_cut.room.numel() == 0:
            return [(arrays, settings)]
        return [(part, settings) for part in _by_dropout_origin(arrays, q_cut, kv_cut)]


def _by_dropout_origin(arrays: Arrays, q_cut: Cut, kv_cut: Cut) -> list[Arrays]:
    """Dropout counts from each sequence's first row, and a call has one origin.

    Of the packed sequences that have both queries and keys in a block, only the first can begin before it.
    """
    shared = (q_cut.room > 0) & (kv_cut.room > 0)
    first = shared & (shared.cumsum(0) == 1)
    skipped = (torch.stack([q_cut.skipped.long(), kv_cut.skipped.long()]) * first).sum(1)
    lengths = q_cut.room if q_cut.lengths is None else q_cut.lengths
    return [
        arrays._replace(q_lengths=lengths * first, dropout_origins=torch.nn.functional.pad(skipped, (2, 0))),
        arrays._replace(q_lengths=lengths * ~first),
    ]
