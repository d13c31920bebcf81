"""The two passes of ring attention, on plain tensors.

At each step a rank gets the next keys straight from their owner, while it computes with the present ones.
In the backward pass their gradients go straight back, during the next step.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from heedful import _native
from heedful._options import Arrays, Settings
from heedful.torch import _kernels
from heedful.torch.context_parallel._blocks import Restrictor, bias_block
from heedful.torch.context_parallel._layout import Span, group_named, spans_of
from heedful.torch.context_parallel._plan import Geometry, Step, steps_of
from heedful.torch.context_parallel._transfer import Transfer

_KEYS_TAG, _GRADIENTS_TAG = 1, 2
_NO_KEYS = Span(0, 0, 0)
# A merge reads and writes the running result, so merging every few parts saves memory traffic.
_MOST_PARTS = 4

Results = tuple[Tensor, Tensor, Tensor]  # out, lse, and what lse lost in rounding
Block = tuple[Span, Span, Tensor, Tensor]  # queries, keys, k and v


def _merge(parts: Sequence[Results], out: Tensor) -> Results:
    """Merges relative to the largest lse, since beside a huge logit fp32 has no room for a row's sum."""
    outs, lses, residuals = zip(*parts, strict=True)
    stacked = torch.stack(lses)
    top = stacked.amax(0).nan_to_num_(neginf=0)
    rest = torch.empty_like(top)
    _kernels.merge(outs, stacked.sub_(top).add_(torch.stack(residuals)).unbind(), out, rest)
    lse = top + rest
    return out, lse, (top - lse).add_(rest).nan_to_num_()


def _pairs(tensors: Sequence[Tensor]) -> list[tuple[Tensor, Tensor]]:
    return list(zip(tensors[::2], tensors[1::2], strict=True))


class Ring:
    def __init__(
        self, arrays: Arrays, settings: Settings, group: str, queries: int, keys: int, diagonal: int | None
    ) -> None:
        self._arrays, self._settings, self._rows = arrays, settings, (queries, keys)
        self._group = group_named(group)
        rank, ranks = self._group.rank(), self._group.size()
        lowest, highest = -queries, keys
        right = 0 if settings.causal else settings.window_right
        if diagonal is not None and settings.window_left is not None:
            lowest = diagonal - settings.window_left
        if diagonal is not None and right is not None:
            highest = diagonal + right
        self._steps = steps_of(rank, Geometry(ranks, queries, keys, lowest, highest))
        self._queries = [span for span in spans_of(rank, ranks, queries) if span.size > 0]
        self._restrictor = Restrictor(arrays, settings, self._rows, diagonal)

    def validate(self) -> None:
        """Has the core judge the whole problem, so that all ranks refuse alike, before anything is sent."""
        whole, (queries, keys) = self._arrays, self._rows

        def stand_in(x: Tensor, rows: int, *rest: int) -> Tensor:
            return x.new_empty(()).expand(*x.shape[:-3], rows, *(rest or x.shape[-2:]))

        sides = (whole.q, queries), (whole.k, keys), (whole.v, keys)
        q, k, v = (stand_in(x, rows) for x, rows in sides)
        _native.Problem(whole._replace(q=q, k=k, v=v), self._settings, _kernels.describe).validate()
        names = "q_lengths", "kv_lengths", "kv_starts", "q_offsets", "kv_offsets"
        indices = {name: getattr(whole, name) for name in names}
        if whole.q.is_cpu and any(x is not None for x in indices.values()):
            # The core checks their values only in a call that runs; this one is linear in the length.
            cheap = Arrays(*(stand_in(x, rows, 1, 1) for x, rows in sides), **indices)
            results = _kernels.new_out(cheap.q, cheap.v, False, False), None, None
            _kernels.forward(cheap, Settings(window_left=0, window_right=0, diagonal=0), results, False)

    def _own(self, k: Tensor, v: Tensor, spans: Sequence[Span]) -> list[Tensor]:
        return [span.of(x) for span in spans for x in (k, v)]

    def _shapes(self, spans: Sequence[Span]) -> list[tuple[int, ...]]:
        k, v = self._arrays[1:3]
        return [(*x.shape[:-3], span.size, *x.shape[-2:]) for span in spans for x in (k, v)]

    def _keys_by_step(self) -> Iterator[tuple[Step, list[Tensor]]]:
        """Yields each step with its k and v, in turns, once the transfer for the next has started."""
        k, v = self._arrays[1:3]
        present = self._own(k, v, self._steps[0].received)
        for step, coming in zip(self._steps, self._steps[1:], strict=False):
            sent, shapes, first = (
                self._own(k, v, coming.sent),
                self._shapes(coming.received),
                step is self._steps[0],
            )
            transfer = Transfer(self._group, k, sent, coming.target, shapes, coming.source, _KEYS_TAG, first)
            yield step, present
            present = transfer.wait()
        yield self._steps[-1], present

    def _keyless(self, queries: Span) -> Block:
        return queries, _NO_KEYS, _NO_KEYS.of(self._arrays.k), _NO_KEYS.of(self._arrays.v)

    def _attend(self, block: Block) -> list[Results]:
        parts = []
        for arrays, settings in self._restrictor.problems(*block):
            parts.append(_kernels.new_results(arrays.q, arrays.v, True, False))
            _kernels.forward(arrays, settings, parts[-1], True)
        return parts

    def forward(self, results: Results) -> None:
        parts: dict[Span, list[Results]] = {queries: [] for queries in self._queries}
        for step, tensors in self._keys_by_step():
            for queries, index in step.blocks:
                own = parts[queries]
                if len(own) >= _MOST_PARTS:
                    own[:] = [_merge(own, torch.empty_like(own[0][0]))]
                own += self._attend((queries, step.received[index], *_pairs(tensors)[index]))

        out, lse, residual = results
        if sum(queries.size for queries in parts) < out.shape[-3]:
            out.zero_(), lse.fill_(-torch.inf), residual.zero_()
        for queries, own in parts.items():
            if self._arrays.sinks is not None or not own:
                own += self._attend(self._keyless(queries))
            _, own_lse, own_residual = _merge(own, queries.of(out))
            queries.of(lse, -1).copy_(own_lse)
            queries.of(residual, -1).copy_(own_residual)

    def _differentiate(self, block: Block, given: Sequence[Any], sums: list[Any]) -> None:
        """Adds a block's gradients to `sums`, or puts them where that has True. False is not wanted."""
        queries = block[0]
        out, lse, residual, d_out, d_lse = (
            None if x is None else queries.of(x, dim)
            for x, dim in zip(given, (-3, -1, -1, -3, -1), strict=True)
        )
        for arrays, settings in self._restrictor.problems(*block):
            wanted = [total is not False and x is not None for total, x in zip(sums, arrays, strict=False)]
            gradients = _kernels.new_gradients(arrays, wanted, True)
            if d_lse is None and wanted[3] and arrays.bias is not None and arrays.bias.shape[-1] == 1:
                # Without d_lse, the core takes these keys for a whole row, where such a bias has no gradient.
                d_lse = torch.zeros_like(queries.of(given[1], -1))
            _kernels.backward(arrays, settings, (out, lse, residual), (d_out, d_lse, *gradients))
            for index, gradient in enumerate(gradients):
                if gradient is not None:
                    sums[index] = gradient if sums[index] is True else sums[index].add_(gradient)

    def backward(self, given: Sequence[Any], wanted: Sequence[bool]) -> list[Any]:
        """`given` is out, lse, its residual, d_out and d_lse. Gives the wanted gradients, in fp32 or fp64."""
        keys_wanted = wanted[1] or wanted[2]
        wide = torch.promote_types(self._arrays.q.dtype, torch.float32)
        summed = zip(self._arrays, (wanted[0], keys_wanted, keys_wanted, *wanted[3:]), strict=False)
        totals: list[Any] = [x.new_zeros(x.shape, dtype=wide) if want else False for x, want in summed]
        d_q, d_k, d_v, d_bias, d_sinks = totals

        def run(
            step: Step, tensors: list[Tensor], blocks: Sequence[tuple[Span, int]], d_kv: list[Any]
        ) -> None:
            for queries, index in blocks:
                keys, own = step.received[index], slice(2 * index, 2 * index + 2)
                bias_sum = wanted[3] and bias_block(d_bias, queries, keys)
                sums = [wanted[0] and queries.of(d_q), *d_kv[own], bias_sum, False]
                self._differentiate((queries, keys, *_pairs(tensors)[index]), given, sums)
                d_kv[own] = sums[1:3]

        def collect(step: Step, transfer: Transfer) -> None:
            for total, part in zip(self._own(d_k, d_v, step.sent), transfer.wait(), strict=True):
                total.add_(part)

        # The rank's own blocks need no transfer: one hides the first keys, and the rest the last gradients.
        home = self._steps[0]
        home_keys = self._own(self._arrays.k, self._arrays.v, home.received)
        home_sums: list[Any] = self._own(d_k, d_v, home.received) if keys_wanted else [False] * len(home_keys)
        returning: list[tuple[Step, Transfer]] = []
        for step, tensors in self._keys_by_step():
            if step is home:
                run(home, home_keys, home.blocks[:1], home_sums)
                continue
            d_kv: list[Any] = [keys_wanted] * len(tensors)
            run(step, tensors, step.blocks, d_kv)
            if returning:
                collect(*returning.pop())
            if keys_wanted:
                shapes = self._shapes(step.sent)
                transfer = Transfer(self._group, d_k, d_kv, step.source, shapes, step.target, _GRADIENTS_TAG)
                returning.append((step, transfer))
        run(home, home_keys, home.blocks[1:], home_sums)
        if wanted[4]:
            for queries in self._queries:
                self._differentiate(self._keyless(queries), given, [False] * 4 + [d_sinks])
        if returning:
            collect(*returning.pop())
        return totals
