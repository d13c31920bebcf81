"""Which keys travel at each step of the ring, and which queries meet them. Every rank works out the same."""

import functools
from typing import NamedTuple

from heedful.torch.context_parallel._layout import Span, spans_of


class Geometry(NamedTuple):
    ranks: int
    queries: int
    keys: int
    # Query row i can see only key rows from i + lowest to i + highest.
    lowest: int
    highest: int


class Step(NamedTuple):
    """At step s a rank uses the keys of the rank s places behind it, and serves the rank s places ahead."""

    source: int
    target: int
    received: list[Span]
    sent: list[Span]
    blocks: list[tuple[Span, int]]  # a span of our queries, and an index into `received`


def _seen(geometry: Geometry, queries: Span, keys: Span) -> range:
    if queries.size == 0:
        return range(0)
    return range(
        max(keys.begin, queries.begin + geometry.lowest), min(keys.end, queries.end + geometry.highest)
    )


def _needed(geometry: Geometry, reader: int, owner: int) -> list[Span]:
    """The part of each of the owner's chunks that the reader's queries can see."""
    needed = []
    for keys in spans_of(owner, geometry.ranks, geometry.keys):
        each = (
            _seen(geometry, queries, keys) for queries in spans_of(reader, geometry.ranks, geometry.queries)
        )
        if seen := [rows for rows in each if rows]:
            begin, end = min(rows.start for rows in seen), max(rows.stop for rows in seen)
            needed.append(Span(begin, end, keys.local + begin - keys.begin))
    return needed


@functools.lru_cache(maxsize=64)
def steps_of(rank: int, geometry: Geometry) -> list[Step]:
    """Step 0 is the rank's own keys."""
    steps = []
    for distance in range(geometry.ranks):
        source, target = (rank - distance) % geometry.ranks, (rank + distance) % geometry.ranks
        received = _needed(geometry, rank, source)
        blocks = [
            (queries, index)
            for queries in spans_of(rank, geometry.ranks, geometry.queries)
            for index, keys in enumerate(received)
            if _seen(geometry, queries, keys)
        ]
        steps.append(Step(source, target, received, _needed(geometry, target, rank), blocks))
    return steps
