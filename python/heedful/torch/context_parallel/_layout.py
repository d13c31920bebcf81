"""Which rows of a sequence each process holds."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from heedful._ring_plan import Span, Split
from heedful.torch._private import group_named


def rows_of(shard: Tensor, span: Span, dim: int) -> Tensor:
    return shard.narrow(dim, span.local, span.size)


class Layout:
    """Splits a sequence of `length` rows among the processes of `group`, by default all of them.

    The split is the zigzag: the sequence is padded at its end to 2N equal chunks, and rank r holds chunks r
    and 2N - 1 - r.
    """

    def __init__(self, length: int, group: dist.ProcessGroup | None = None) -> None:
        if isinstance(length, bool) or not isinstance(length, int) or length < 0:
            raise ValueError(f"length is {length!r}, but must be an integer that is not negative")
        self._rank = dist.get_rank(group)
        if self._rank < 0:
            raise ValueError("this process is not a member of group")
        self._ranks = dist.get_world_size(group)
        self._group_name: str = (group or dist.group.WORLD).group_name  # type: ignore[union-attr]
        self._length = length

    @property
    def length(self) -> int:
        """The rows of the whole sequence."""
        return self._length

    @property
    def shard_length(self) -> int:
        """The rows of each shard, padding included."""
        return Split(self._length, self._ranks).shard_length

    def __repr__(self) -> str:
        return f"Layout(length={self._length}, rank {self._rank} of {self._ranks})"

    def shard(self, x: Tensor, dim: int = 1, *, fill: float = 0) -> Tensor:
        """This process's rows of a whole tensor, with `fill` for padding. Nothing is sent."""
        _check_rows(x, dim, self._length, "the whole sequence")
        parts = []
        for span in Split(self._length, self._ranks).used_spans(self._rank):
            padding = list(x.shape)
            padding[dim] = self.shard_length // 2 - span.size
            parts += [x.narrow(dim, span.begin, span.size), x.new_full(padding, fill)]
        return torch.cat(parts, dim)

    def unshard(self, x: Tensor, dim: int = 1) -> Tensor:
        """Gathers the whole tensor on every process, without padding.

        Its gradient is this process's rows of the whole one: right if all processes compute the same loss.
        """
        _check_rows(x, dim, self.shard_length, "a shard")
        whole: Tensor = _Unshard.apply(x, self, dim)
        return whole


def _check_rows(x: Tensor, dim: int, rows: int, what: str) -> None:
    if not -x.ndim <= dim < x.ndim or x.shape[dim] != rows:
        raise ValueError(f"x has shape {tuple(x.shape)}, but must be {what}, with {rows} rows on axis {dim}")


class _Unshard(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, layout: Layout, dim: int) -> Tensor:
        ctx.layout, ctx.dim = layout, dim
        shards = [x.new_empty(x.shape) for _ in range(layout._ranks)]
        dist.all_gather(shards, x.contiguous(), group_named(layout._group_name))
        spans = [Split(layout.length, layout._ranks).used_spans(rank) for rank in range(layout._ranks)]
        early = [rows_of(shard, own[0], dim) for own, shard in zip(spans, shards, strict=True)]
        late = [rows_of(shard, own[1], dim) for own, shard in zip(spans, shards, strict=True)]
        return torch.cat([*early, *reversed(late)], dim)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.layout.shard(gradient, ctx.dim), None, None
