"""What the rings of PyTorch and JAX share: the layout, the options of each block, and the merge.

A block is a span of one rank's queries with a span of any rank's keys. `xp` is the framework's module.
"""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

from heedful._options import Arrays, Settings
from heedful._table import DEFAULTS, FIELDS

Results: TypeAlias = tuple[Any, Any, Any]
"""out, lse, and what lse lost in rounding."""
Problem: TypeAlias = tuple[Arrays, Settings]


class Span(NamedTuple):
    """Rows of the whole sequence, which lie in their owner's shard from row `local` on."""

    begin: Any  # in JAX it is traced, and a multiple of the size
    size: int
    local: int = 0

    @property
    def end(self) -> Any:
        return self.begin + self.size

    def aligned(self, block: int) -> int:
        """The largest divisor of `block` at a multiple of which the span begins."""
        return math.gcd(block, self.begin if isinstance(self.begin, int) else self.size)


class Split(NamedTuple):
    """Rows that are padded at their end, and dealt to the ranks in equal chunks."""

    length: int
    ranks: int
    chunks: int = 2
    """For each rank. One is a split in order; two, an early and a late one, are the zigzag."""

    @property
    def chunk_length(self) -> int:
        return (self.length + self.chunks * self.ranks - 1) // (self.chunks * self.ranks)

    @property
    def shard_length(self) -> int:
        return self.chunks * self.chunk_length

    @property
    def padded_length(self) -> int:
        return self.ranks * self.shard_length

    def spans(self, rank: Any) -> list[Span]:
        size, places = self.chunk_length, (rank, 2 * self.ranks - 1 - rank)
        return [Span(places[index] * size, size, index * size) for index in range(self.chunks)]

    def used_spans(self, rank: int) -> list[Span]:
        """The same without padding."""
        return [
            Span(min(begin, self.length), max(min(size, self.length - begin), 0), local)
            for begin, size, local in self.spans(rank)
        ]


class Band(NamedTuple):
    """Query row i can see only the key rows from i + lowest to i + highest."""

    lowest: int
    highest: int

    @staticmethod
    def of(settings: Settings, queries: int, keys: int, diagonal: int | None) -> Band:
        left, right = settings.window_left, 0 if settings.causal else settings.window_right
        return Band(
            -queries if diagonal is None or left is None else diagonal - left,
            keys if diagonal is None or right is None else diagonal + right,
        )

    def seen(self, queries: Span, keys: Span) -> range:
        if queries.size == 0:
            return range(0)
        return range(max(keys.begin, queries.begin + self.lowest), min(keys.end, queries.end + self.highest))


def _row_axes(axes: str) -> list[tuple[int, int, str]]:
    words = [word.partition("/") for word in axes.split()]
    return [
        (i - len(words), "TS".index(w), block) for i, (w, _, block) in enumerate(words) if w in ("T", "S")
    ]


ROW_AXES = {f.name: axes for f in FIELDS if f.name not in ("q", "k", "v") and (axes := _row_axes(f.axes))}
"""Of the options that are sliced: each axis, 0 for queries or 1 for keys, and its block size's setting."""

_RESTATED = (
    "q k v bias sinks diagonal diagonals q_lengths kv_lengths kv_starts q_offsets kv_offsets kv_indices"
    " index_block_keys dropout precise_gradients"
)
_SAME_IN_EVERY_BLOCK = (
    "scale softcap alibi causal window_left window_right lookback max_q_len max_kv_len seed seeds"
    " deterministic allow_tf32 backend disabled_backends"
)
_SERVED = {*_RESTATED.split(), *_SAME_IN_EVERY_BLOCK.split()}
_SERVED |= {block for axes in ROW_AXES.values() for _, _, block in axes}
_SERVED |= {
    field.name
    for field in FIELDS
    if field.name in ROW_AXES
    and not field.has_gradient
    and all(word.partition("/")[0] in ("B", "B?", "H", "T", "S") for word in field.axes.split())
}
_REFUSED = [field for field in FIELDS if field.name not in _SERVED]
_BY_POSITION_IN_SEQUENCE = [name for name in ROW_AXES if not name.endswith("_segments")]


def _flag_or_default(flag: bool | None, variable: str) -> bool:
    return os.environ.get(variable, "") not in ("", "0") if flag is None else flag


def ring_settings(arrays: Arrays, settings: Settings) -> Settings:
    """Refuses what a ring cannot split, and settles the flags that the environment may set."""
    if _flag_or_default(settings.batch_invariant, "HEEDFUL_BATCH_INVARIANT"):
        raise ValueError(
            "batch_invariant is set, here or by HEEDFUL_BATCH_INVARIANT, but a ring's bits depend on where"
            " the sequence is cut; pass batch_invariant=False"
        )
    if arrays.k.dtype.itemsize == 1:
        raise ValueError(f"k has dtype {arrays.k.dtype}, but a ring takes 16 bits or more")
    for field in _REFUSED:
        value = (arrays if field.kind == "tensor" else settings)[field.place]
        if value is not DEFAULTS.get(field.name) and value is not False:
            raise ValueError(f"{field.keyword or field.name} is given, but a ring cannot split it")
    if (arrays.q_offsets is None) != (arrays.kv_offsets is None):
        raise ValueError("a ring needs both q_offsets and kv_offsets, or neither")
    for name in _BY_POSITION_IN_SEQUENCE:
        if arrays.q_offsets is not None and getattr(arrays, name) is not None:
            raise ValueError(f"a ring cannot split {name} by offsets; give the documents as segments")
    precise = _flag_or_default(settings.precise_gradients, "HEEDFUL_PRECISE_GRADIENTS")
    return settings._replace(precise_gradients=precise, batch_invariant=False)


class _Cut(NamedTuple):
    """What a span leaves of the sequences on one side."""

    offsets: Any
    lengths: Any
    skipped: Any  # the rows of each sequence that lie before the span
    room: Any  # and those within it
    whole: Any  # each sequence's length


def _within(counts: Any, skipped: Any, room: Any) -> Any:
    return None if counts is None else (counts - skipped).clip(min=0).clip(max=room)


def _cut(xp: Any, offsets: Any, lengths: Any, span: Span, split: Split) -> _Cut:
    if offsets is None:
        whole = split.length if lengths is None else lengths.clip(0, split.length)
        may_hold_padding = not isinstance(span.begin, int) and split.length < split.padded_length
        used = whole if lengths is not None or may_hold_padding else None
        return _Cut(None, _within(used, span.begin, span.size), span.begin, span.size, whole)
    shifted = offsets - span.begin
    inside, skipped = shifted.clip(0, span.size), (-shifted[..., :-1]).clip(min=0)
    room, whole = xp.diff(inside), xp.diff(offsets) if lengths is None else lengths
    return _Cut(inside, _within(lengths, skipped, room), skipped, room, whole)


class Host(NamedTuple):
    """What the frameworks spell differently."""

    xp: Any
    narrow: Callable[[Any, int, Any, int], Any]  # (array, axis, begin, size)
    arange: Callable[[int], Any]  # on the problem's device


class Blocks:
    """Holds a problem whose q is a rank's shard and whose options are whole, and restates it for blocks."""

    def __init__(
        self,
        host: Host,
        whole: Problem,
        splits: Sequence[Split],
        queries: Sequence[Span],
        diagonal: int | None,
    ) -> None:
        """`splits` is of the queries and of the keys. `diagonal` is that of all sequences, if it is known."""
        self._host, (arrays, settings), self._key_split, self._queries = host, whole, splits[1], queries
        self._arrays, self._settings = arrays, settings
        self._sliced = [name for name in ROW_AXES if getattr(arrays, name) is not None]
        self._q = [host.narrow(arrays.q, -3, span.local, span.size) for span in queries]
        self._q_cuts = [
            _cut(host.xp, arrays.q_offsets, arrays.q_lengths, span, splits[0]) for span in queries
        ]
        self._diagonal = diagonal if settings.diagonal is None else settings.diagonal
        bounds = settings.window_left, settings.window_right, arrays.lookback, arrays.alibi
        self._diagonal_matters = settings.causal or any(bound is not None for bound in bounds)

    def keyless(self, index: int) -> Problem:
        """The one block of a span of queries that has the sinks."""
        whole, cut = self._arrays, self._q_cuts[index]
        k, v = (self._host.narrow(x, -3, 0, 0) for x in (whole.k, whole.v))
        arrays = Arrays(self._q[index], k, v, sinks=whole.sinks, q_lengths=cut.lengths)
        if cut.offsets is not None:
            arrays = arrays._replace(q_offsets=cut.offsets, kv_offsets=0 * cut.offsets)
        kept = "deterministic", "backend", "precise_gradients", "batch_invariant"
        return arrays, Settings(**{name: getattr(self._settings, name) for name in kept})

    def problems(self, index: int, keys: Span, k: Any, v: Any) -> list[Problem]:
        """Those that together make up the block of these keys with a span of queries."""
        whole, queries, q_cut = self._arrays, self._queries[index], self._q_cuts[index]
        kv_cut = _cut(self._host.xp, whole.kv_offsets, whole.kv_lengths, keys, self._key_split)
        diagonal: Any = 0
        if self._diagonal_matters:
            diagonal = self._diagonal if whole.diagonals is None else whole.diagonals
            diagonal = kv_cut.whole - q_cut.whole if diagonal is None else diagonal
            diagonal = diagonal + q_cut.skipped - kv_cut.skipped
        on_host = isinstance(diagonal, int)
        sliced, numbers = self._slices(queries, keys)
        arrays = whole._replace(
            q=self._q[index],
            k=k,
            v=v,
            sinks=None,
            diagonals=None if on_host else diagonal,
            q_lengths=q_cut.lengths,
            kv_lengths=kv_cut.lengths,
            kv_starts=_within(whole.kv_starts, kv_cut.skipped, kv_cut.room),
            q_offsets=q_cut.offsets,
            kv_offsets=kv_cut.offsets,
            **sliced,
        )
        settings = self._settings._replace(diagonal=diagonal if on_host else None, **numbers)
        if settings.dropout == 0:
            return [(arrays, settings)]
        if q_cut.offsets is not None:
            return [(part, settings) for part in self._by_dropout_origin(arrays, q_cut, kv_cut)]
        if isinstance(queries.begin, int):
            return [(arrays, settings._replace(dropout_origin=(0, 0, queries.begin, keys.begin)))]
        return [(arrays._replace(dropout_origins=self._origins(queries.begin, keys.begin)), settings)]

    def _slices(self, *spans: Span) -> tuple[dict[str, Any], dict[str, int]]:
        """The options that have entries for rows, and block sizes, which shrink to fit where spans begin."""
        arrays, numbers = {}, {}
        for name in self._sliced:
            array = getattr(self._arrays, name)
            for axis, side, setting in ROW_AXES[name]:
                span, block = spans[side], block_size(self._settings, setting)
                finer = span.aligned(block)
                count = (span.size + finer - 1) // finer
                if setting:
                    numbers[setting] = finer
                if array.shape[axis] == 1 and name != "kv_indices":  # it is broadcast
                    continue
                if finer == block:
                    array = self._host.narrow(array, axis, span.begin // block, count)
                else:
                    entries = (span.begin + finer * self._host.arange(count)) // block
                    array = array[(..., entries, *[slice(None)] * (-1 - axis))]
            arrays[name] = array
        if "kv_indices" in arrays:
            arrays["kv_indices"], numbers["index_block_keys"] = self._lists(arrays["kv_indices"], spans[1])
        return arrays, numbers

    def _lists(self, lists: Any, keys: Span) -> tuple[Any, int]:
        """Counts the entries from the span's first key. Those outside it then name nothing."""
        block = block_size(self._settings, "index_block_keys")
        finer = keys.aligned(block)
        lists = lists.clip(-1, self._key_split.length // block + 1)
        if finer != block:
            parts = lists[..., None] * (block // finer) + self._host.arange(block // finer)
            lists = parts.reshape(*lists.shape[:-1], lists.shape[-1] * (block // finer))
        lists = lists - keys.begin // finer
        return self._host.xp.where((lists >= 0) & (lists * finer < keys.size), lists, -1), finer

    def _origins(self, query: Any, key: Any) -> Any:
        axis = self._host.arange(4)
        return (axis == 2) * query + (axis == 3) * key

    def _by_dropout_origin(self, arrays: Arrays, q_cut: _Cut, kv_cut: _Cut) -> Iterator[Arrays]:
        """Dropout counts from each sequence's first row, and a call has one origin.

        Of the sequences that are packed in a row, and have both queries and keys in a block, only the first
        can begin before it. Each of those gets a call.
        """
        xp = self._host.xp
        shared = (q_cut.room > 0) & (kv_cut.room > 0)
        first = shared & (shared.cumsum(-1) == 1)
        lengths = q_cut.room if q_cut.lengths is None else q_cut.lengths
        yield arrays._replace(q_lengths=xp.where(first, 0, lengths))
        rows = math.prod(first.shape[:-1])
        places = self._host.arange(rows).reshape(*first.shape[:-1], 1)
        for row in range(rows):
            chosen = first & (places == row)
            origins = self._origins(*(xp.where(chosen, cut.skipped, 0).sum() for cut in (q_cut, kv_cut)))
            yield arrays._replace(q_lengths=xp.where(chosen, lengths, 0), dropout_origins=origins)


def block_size(settings: Settings, name: str) -> int:
    return (name and getattr(settings, name)) or 1


def merge(xp: Any, merge_parts: Callable[[Any, Any], Sequence[Any]], parts: Sequence[Results]) -> Results:
    """Runs the core's merge relative to the largest lse, since beside a huge one fp32 loses a row's sum."""
    outs, lses, residuals = zip(*parts, strict=True)
    stacked = xp.stack(lses)
    top = xp.nan_to_num(xp.amax(stacked, 0), neginf=0)
    out, rest = merge_parts(outs, list((stacked - top) + xp.stack(residuals)))
    lse = top + rest
    return out, lse, xp.nan_to_num((top - lse) + rest)


def backward_inputs(
    xp: Any, forward: Callable[[Problem], Results], problem: Problem, merged: Results, d_out: Any, d_lse: Any
) -> tuple[Results, Any, Any]:
    """The results, d_out and d_lse for a block's backward pass, from those of its queries over all keys."""
    (arrays, settings), (out, lse, residual) = problem, merged
    if not settings.precise_gradients:
        if d_lse is None and arrays.bias is not None and arrays.bias.shape[-1] == 1:
            # Without d_lse, the core takes these keys for a whole row, where such a bias has no gradient.
            d_lse = xp.zeros_like(lse)
        return merged, d_out, d_lse
    # The core now sums delta over the block's keys alone. So the block is differentiated as a call of its
    # own, with what the merge passes back to it. For that, `out` must not have been rounded.
    own_out, own_lse, own_residual = own = forward(problem)
    share = xp.where(xp.isneginf(own_lse), 0, xp.exp((own_lse - lse) + (own_residual - residual)))
    excess = ((own_out - out) * d_out).sum(-1).swapaxes(-1, -2)
    return (
        own,
        d_out * share.swapaxes(-1, -2)[..., None],
        share * (excess if d_lse is None else excess + d_lse),
    )
