"""The two passes of ring attention, on plain tensors.

At each stage a rank gets the next keys straight from their owners, while it computes with the present ones.
In the backward pass their gradients go straight back, during the next stage.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from heedful import _abi, _native
from heedful._options import Arrays, Settings
from heedful._ring_plan import Band, Blocks, Host, Problem, Results, Span, Split, backward_inputs, merge
from heedful.torch import _kernels
from heedful.torch._private import group_named
from heedful.torch.context_parallel import _stages
from heedful.torch.context_parallel._layout import rows_of
from heedful.torch.context_parallel._stages import Message, Stage
from heedful.torch.context_parallel._transfer import Transfer, joined

_KEYS_TAG, _GRADIENTS_TAG = 1, 2
# A merge reads and writes the running result, so merging every few parts saves memory traffic.
_MOST_PARTS = 4


def _attend(problem: Problem) -> Results:
    arrays, settings = problem
    results = _kernels.new_results(arrays.q, arrays.v, True, False)
    _kernels.forward(arrays, settings, results, True)
    return results


def _merge(parts: Sequence[Results], out: Tensor) -> Results:
    def merge_parts(outs: Sequence[Tensor], lses: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        lse = torch.empty_like(lses[0])
        _kernels.merge(outs, lses, out, lse)
        return out, lse

    return merge(torch, merge_parts, parts)


class _KeyRows:
    """Keys and values in a flat buffer, as (S, B, Hk, D + Dv), so that any span can be sent as it lies."""

    def __init__(self, k_shape: Sequence[int], value_dim: int) -> None:
        *self._batch, _, self._heads, self._dim = k_shape
        self._value_dim = value_dim
        pair = self._dim + self._value_dim
        self.width = math.prod(self._batch) * self._heads * pair
        batch_strides = [
            math.prod(self._batch[i + 1 :]) * self._heads * pair for i in range(len(self._batch))
        ]
        self._strides = *batch_strides, self.width, pair, 1

    def rows(self, buffer: Tensor, first: int, count: int) -> Tensor:
        return buffer[first * self.width : (first + count) * self.width]

    def views(self, buffer: Tensor, count: int) -> tuple[Tensor, Tensor]:
        shape, start = (*self._batch, count, self._heads), buffer.storage_offset()
        return (
            buffer.as_strided((*shape, self._dim), self._strides, start),
            buffer.as_strided((*shape, self._value_dim), self._strides, start + self._dim),
        )

    def of_shard(self, shard: Tensor, messages: Sequence[Message]) -> list[tuple[int, Tensor]]:
        parts = {keys: self.rows(shard, keys.local, keys.size) for keys in {keys for _, keys in messages}}
        return [(peer, parts[keys]) for peer, keys in messages]

    def of_runs(self, buffers: Sequence[Tensor], stage: Stage) -> list[tuple[int, Tensor]]:
        """Cuts a buffer for each run into the messages that brought its keys."""
        parts: dict[int, Tensor] = {}
        for buffer, run in zip(buffers, stage.runs, strict=True):
            sizes = [stage.received[index].keys.size * self.width for index in run.messages]
            parts.update(zip(run.messages, buffer.split_with_sizes(sizes), strict=True))
        return [(peer, parts[index]) for index, (peer, _) in enumerate(stage.received)]

    def sizes(self, messages: Sequence[Message]) -> list[tuple[int, int]]:
        return [(peer, keys.size * self.width) for peer, keys in messages]


_key_rows = functools.lru_cache(maxsize=64)(_KeyRows)


@functools.lru_cache(maxsize=64)
def _check_types(types: tuple[Any, ...], settings: Settings) -> None:
    def describe(name: str, entry: tuple[Sequence[int], torch.dtype, int]) -> _abi.Layout:
        shape, dtype, device = entry
        if (number := _abi.DTYPES.get(str(dtype).removeprefix("torch."))) is None:
            raise _abi.dtype_error(name, dtype)
        return _abi.compact(shape, number, device)

    _native.Problem(types, settings, describe).validate()


class Ring:
    def __init__(
        self, arrays: Arrays, settings: Settings, group: str, queries: int, keys: int, diagonal: int | None
    ) -> None:
        if settings.precise_gradients is None:
            # The environment's default must not reach a block unless `out` was saved for it.
            settings = settings._replace(precise_gradients=False)
        self._arrays, self._settings, self._diagonal = arrays, settings, diagonal
        self._group = group_named(group)
        rank, ranks = self._group.rank(), self._group.size()
        self._splits = Split(queries, ranks), Split(keys, ranks)
        self._band = Band.of(settings, queries, keys, diagonal)
        shards = _stages.shards_per_stage(self._splits[1])
        self._queries, self._stages, self._uses = _stages.plan_of(rank, *self._splits, self._band, shards)
        self._key_rows = _key_rows(arrays.k.shape, arrays.v.shape[-1])

    def validate(self) -> None:
        """Has the core judge the whole problem, so that all ranks refuse alike, before anything is sent."""
        whole, (queries, keys) = self._arrays, self._splits
        lengths = queries.length, keys.length, keys.length
        types: list[Any] = [None if x is None else (x.shape, x.dtype, x.get_device()) for x in whole]
        for place, length in enumerate(lengths):
            (*batch, _, heads, features), dtype, device = types[place]
            types[place] = (*batch, length, heads, features), dtype, device
        _check_types(tuple(types), self._settings)
        names = "q_lengths", "kv_lengths", "kv_starts", "q_offsets", "kv_offsets", "kv_indices"
        if whole.q.is_cpu and any(getattr(whole, name) is not None for name in names):
            # The core checks their values only in a call that runs; this one is linear in the length.
            q, k, v = (whole.q.new_zeros(()).expand(*shape[:-1], 1) for shape, _, _ in types[:3])
            cheap = whole._replace(q=q, k=k, v=v, diagonals=None)
            settings = self._settings._replace(window_left=0, window_right=0, diagonal=0)
            _kernels.forward(cheap, settings, (_kernels.new_out(q, v, False, False), None, None), False)

    def _blocks(self) -> Blocks:
        host = Host(torch, torch.narrow, functools.partial(torch.arange, device=self._arrays.q.device))
        return Blocks(host, (self._arrays, self._settings), self._splits, self._queries, self._diagonal)

    def _keys_by_stage(self) -> Iterator[tuple[Stage, list[tuple[Tensor, Tensor]]]]:
        """Yields each stage with the k and v of its runs, once the transfer for the next has started."""
        k, v, key_rows = self._arrays.k, self._arrays.v, self._key_rows
        shard = torch.cat([k.movedim(-3, 0), v.movedim(-3, 0)], -1).flatten()
        present = [(rows_of(k, keys, -3), rows_of(v, keys, -3)) for keys, _ in self._stages[0].runs]
        for stage, coming in zip(self._stages, self._stages[1:], strict=False):
            messages = key_rows.of_shard(shard, coming.sent), key_rows.sizes(coming.received)
            collective, first = coming.has_all_ranks, stage is self._stages[0]
            transfer = Transfer(
                self._group, shard, *messages, tag=_KEYS_TAG, collective=collective, first=first
            )
            yield stage, present
            parts = transfer.wait()
            present = [
                key_rows.views(joined([parts[i] for i in own]), keys.size) for keys, own in coming.runs
            ]
        yield self._stages[-1], present

    def forward(self, results: Results) -> None:
        out, lse, residual = results
        if sum(queries.size for queries in self._queries) < out.shape[-3]:
            out.zero_(), lse.fill_(-torch.inf), residual.zero_()
        blocks, has_sinks = self._blocks(), self._arrays.sinks is not None
        parts: dict[int, list[Results]] = {index: [] for index in range(len(self._queries))}
        for stage, present in self._keys_by_stage():
            for own in parts.values():
                if len(own) >= _MOST_PARTS and stage.blocks:
                    own[:] = [_merge(own, torch.empty_like(own[0][0]))]
            for index, run in stage.blocks:
                problems = blocks.problems(index, stage.runs[run].keys, *present[run])
                if len(problems) == 1 and self._uses[index] == 1 and not has_sinks:
                    _kernels.forward(*problems[0], self._query_rows(results, index), True)
                    del parts[index]
                else:
                    parts[index] += map(_attend, problems)

        for index, own in parts.items():
            if has_sinks or not own:
                own.append(_attend(blocks.keyless(index)))
            out, lse, residual = self._query_rows(results, index)
            _, merged_lse, merged_residual = _merge(own, out)
            lse.copy_(merged_lse)
            residual.copy_(merged_residual)

    def _query_rows(self, tensors: Sequence[Any], index: int) -> tuple[Any, ...]:
        """A span of out, lse and its residual, and of d_out and d_lse if they follow."""
        pairs = zip(tensors, (-3, -1, -1, -3, -1), strict=False)
        return tuple(None if x is None else rows_of(x, self._queries[index], dim) for x, dim in pairs)

    def backward(self, given: Sequence[Any], wanted: Sequence[bool]) -> tuple[Any, ...]:
        """`given` is out, lse, its residual, d_out and d_lse. Sums stay in fp32 or fp64 until the end."""
        whole, blocks, key_rows = self._arrays, self._blocks(), self._key_rows
        new = functools.partial(whole.q.new_empty, dtype=torch.promote_types(whole.q.dtype, torch.float32))
        keys_wanted, shard_keys = wanted[1] or wanted[2], whole.k.shape[-3]
        d_bias, d_sinks = (new(whole[i].shape).zero_() if wanted[i] else None for i in (3, 4))
        d_shard = new(size=(shard_keys * key_rows.width * keys_wanted,)).zero_()
        d_queries: dict[int, Tensor] = {}
        given_rows = [self._query_rows(given, index) for index in range(len(self._queries))]

        def differentiate(index: int, problem: Problem, gradients: Sequence[Any]) -> None:
            *merged, d_out, d_lse = given_rows[index]
            results, d_out, d_lse = backward_inputs(torch, _attend, problem, tuple(merged), d_out, d_lse)
            _kernels.backward(*problem, results, (d_out, d_lse, *gradients))

        def run_block(index: int, keys: Span, k: Tensor, v: Tensor, d_run: Tensor | None) -> Tensor | None:
            """Gives the sum so far of the gradients of these keys."""
            queries, skipped = self._queries[index], 0
            if d_run is not None and len(seen := self._band.seen(queries, keys)) < keys.size:
                skipped, keys = seen.start - keys.begin, Span(seen.start, len(seen))
                k, v = k.narrow(-3, skipped, keys.size), v.narrow(-3, skipped, keys.size)
            for problem in blocks.problems(index, keys, k, v):
                d_q, d_part = (new(size=problem[0][i].shape) if wanted[i] else None for i in (0, 3))
                d_keys = new(size=(keys.size * key_rows.width,)) if keys_wanted else None
                d_k, d_v = (None, None) if d_keys is None else key_rows.views(d_keys, keys.size)
                differentiate(index, problem, (d_q, d_k, d_v, d_part, None))
                if d_q is not None:
                    d_queries[index] = d_queries[index].add_(d_q) if index in d_queries else d_q
                if d_bias is not None and d_part is not None:
                    _bias_block(d_bias, queries, keys).add_(d_part)
                if d_run is None:
                    d_run = d_keys
                elif d_keys is not None:
                    key_rows.rows(d_run, skipped, keys.size).add_(d_keys)
            return d_run

        def run_blocks(
            stage: Stage, pairs: Sequence[tuple[int, int]], present: Any, d_runs: list[Any]
        ) -> None:
            for index, run in pairs:
                d_runs[run] = run_block(
                    index, stage.runs[run].keys, present[run][0], present[run][1], d_runs[run]
                )

        def collect() -> None:
            stage, transfer = returning.pop()
            for (_, total), term in zip(key_rows.of_shard(d_shard, stage.sent), transfer.wait(), strict=True):
                total.add_(term)

        # The rank's own blocks need no transfer: one hides the first keys, and the rest the last gradients.
        stages = self._keys_by_stage()
        home, home_keys = next(stages)
        home_sums = [key_rows.rows(d_shard, keys.local, keys.size) for keys, _ in home.runs]
        run_blocks(home, home.blocks[:1], home_keys, home_sums)
        returning: list[tuple[Stage, Transfer]] = []
        for stage, present in stages:
            d_runs: list[Any] = [None] * len(stage.runs)
            run_blocks(stage, stage.blocks, present, d_runs)
            if returning:
                collect()
            if keys_wanted:
                messages = key_rows.of_runs(d_runs, stage), key_rows.sizes(stage.sent)
                transfer = Transfer(
                    self._group, d_shard, *messages, tag=_GRADIENTS_TAG, collective=stage.has_all_ranks
                )
                returning.append((stage, transfer))
        run_blocks(home, home.blocks[1:], home_keys, home_sums)
        if d_sinks is not None:
            for index in range(len(self._queries)):
                differentiate(
                    index, blocks.keyless(index), (None, None, None, None, term := new(d_sinks.shape))
                )
                d_sinks += term
        d_q = None
        if wanted[0]:
            d_q = whole.q.new_empty(size=whole.q.shape)
            if sum(self._queries[index].size for index in d_queries) < d_q.shape[-3]:
                d_q.zero_()
            for index, term in d_queries.items():
                rows_of(d_q, self._queries[index], -3).copy_(term)
        if returning:
            collect()
        sums = *(key_rows.views(d_shard, shard_keys) if keys_wanted else (None, None)), d_bias, d_sinks
        rest = zip(sums, whole[1:], wanted[1:], strict=False)
        return d_q, *(x.new_empty(size=x.shape).copy_(total) if want else None for total, x, want in rest)


def _bias_block(bias: Tensor, queries: Span, keys: Span) -> Tensor:
    for dim, span in ((-2, queries), (-1, keys)):
        if bias.shape[dim] > 1:
            bias = bias.narrow(dim, span.begin, span.size)
    return bias
