"""Which rows of a sequence each device of a ring holds, and what a pair of chunks needs of the options."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from heedful._options import Settings
from heedful.jax._call import Named


@dataclass(frozen=True)
class RingLayout:
    """A split of `length` rows over `devices` that gives each the same work under a causal mask.

    The rows are padded and cut into 2 * devices chunks. Device r holds the r-th and the r-th from the end.
    """

    length: int
    devices: int

    def __post_init__(self) -> None:
        if self.length < 0 or self.devices < 1:
            raise ValueError(f"{self} must have a length of at least 0, and at least 1 device")

    @property
    def padded_length(self) -> int:
        return -(-self.length // (2 * self.devices)) * 2 * self.devices

    def _order(self) -> Any:
        chunks = np.arange(self.padded_length).reshape(2 * self.devices, -1)
        return np.stack([chunks[: self.devices], chunks[::-1][: self.devices]], axis=1).ravel()

    def shard(self, x: Any, axis: int = 1) -> jax.Array:
        """Pads and reorders the whole array, so that splitting `axis` evenly gives each device its rows."""
        _check_rows("x", x, axis, self.length)
        return jnp.take(_padded(jnp.asarray(x), axis, self.padded_length), self._order(), axis)

    def unshard(self, x: Any, axis: int = 1) -> jax.Array:
        """Undoes shard()."""
        _check_rows("x", x, axis, self.padded_length)
        return jnp.take(x, np.argsort(self._order())[: self.length], axis)


def _check_rows(name: str, array: Any, axis: int, rows: int) -> None:
    if array.shape[axis] != rows:
        raise ValueError(f"{name} has {array.shape[axis]} rows on axis {axis}, but the layout needs {rows}")


def _padded(array: jax.Array, axis: int, size: int) -> jax.Array:
    widths = [(0, 0)] * array.ndim
    widths[axis] = (0, size - array.shape[axis])
    return jnp.pad(array, widths)


class Side(NamedTuple):
    """The split of the queries or of the keys."""

    name: str  # "q" or "kv"
    length: int
    devices: int
    pieces: int  # chunks on each device
    chunk: int

    @staticmethod
    def of(name: str, array: jax.Array, layout: RingLayout | None, devices: int) -> Side:
        rows = array.shape[-3]
        if layout is None:
            return Side(name, rows * devices, devices, 1, rows)
        if layout.devices != devices:
            raise ValueError(f"the layout is for {layout.devices} devices, but the axis has {devices}")
        _check_rows(name[0], array, -3, layout.padded_length // devices)
        return Side(name, layout.length, devices, 2, rows // 2)

    @property
    def padded_length(self) -> int:
        return self.chunk * self.pieces * self.devices

    def start(self, rank: Any, piece: int) -> Any:
        return (2 * self.devices - 1 - rank if piece else rank) * self.chunk

    def cut(self, array: jax.Array, axis: int = -3) -> list[jax.Array]:
        return jnp.split(array, self.pieces, axis)

    def lengths(self, options: Named) -> Any:
        """Of the whole sequences."""
        offsets = options.get(f"{self.name}_offsets")
        return options.get(f"{self.name}_lengths", self.length if offsets is None else jnp.diff(offsets))

    def in_chunk(self, options: Named, start: Any) -> tuple[Named, Any]:
        """This side's options for the chunk at `start`, and how many rows of each sequence precede it."""
        offsets, lengths, segments = (f"{self.name}_{kind}" for kind in ("offsets", "lengths", "segments"))
        local: Named = {}
        skipped = start
        room: Any = self.chunk
        if offsets in options:
            local[offsets] = jnp.clip(options[offsets] - start, 0, self.chunk)
            skipped, room = jnp.maximum(start - options[offsets][..., :-1], 0), jnp.diff(local[offsets])
        if lengths in options or (offsets not in options and self.length < self.padded_length):
            local[lengths] = jnp.clip(self.lengths(options) - skipped, 0, room)
        if self.name == "kv" and "kv_starts" in options:
            local["kv_starts"] = jnp.clip(options["kv_starts"] - skipped, 0, room)
        if segments in options:
            local[segments] = jax.lax.dynamic_slice_in_dim(options[segments], start, self.chunk, -1)
        return local, skipped


class Ring(NamedTuple):
    axis_name: Any
    queries: Side
    keys: Side
    settings: Settings  # of the whole problem
    pairs: tuple[tuple[int, int], ...]  # the pieces of queries and of keys that can see each other

    def _axes(self, name: str, array: jax.Array) -> list[tuple[int, Side, int]]:
        """Each axis along which an option follows a side, with the side and the rows that an entry covers."""
        if name.endswith("_segments"):
            return [(-1, self.queries if name[0] == "q" else self.keys, 1)]
        if name not in ("bias", "mask"):
            return []
        blocks = (self.settings.mask_block_rows, self.settings.mask_block_keys) if name == "mask" else (1, 1)
        both = (-2, self.queries, blocks[0] or 1), (-1, self.keys, blocks[1] or 1)
        return [(axis, side, block) for axis, side, block in both if array.shape[axis] > 1]

    def padded(self, options: Named) -> Named:
        """Pads the options that have an entry for each row, so that every chunk can be cut from them."""
        options = dict(options)
        for name in options:
            for axis, side, block in self._axes(name, options[name]):
                if side.chunk % block != 0:
                    raise ValueError(
                        f"mask_block has {block}, which must divide the chunks of {side.chunk} rows"
                    )
                options[name] = _padded(options[name], axis, side.padded_length // block)
        return options

    def window(self, name: str, array: jax.Array, starts: tuple[Any, Any]) -> tuple[list[Any], list[int]]:
        """The corner and the shape of the part of a bias or mask that belongs to a pair of chunks."""
        corner: list[Any] = [jnp.zeros_like(starts[0])] * array.ndim
        shape = list(array.shape)
        for axis, side, block in self._axes(name, array):
            corner[axis], shape[axis] = starts[axis] // block, side.chunk // block
        return corner, shape

    def in_chunks(self, options: Named, starts: tuple[Any, Any], batch_rank: int) -> Named:
        """The options of the call on a pair of chunks, except for the sinks."""
        settings = self.settings
        of_queries, q_skipped = self.queries.in_chunk(options, starts[0])
        of_keys, k_skipped = self.keys.in_chunk(options, starts[1])
        local = of_queries | of_keys
        if settings.causal or {settings.window_left, settings.window_right} != {None} or "alibi" in options:
            diagonal = options.get("diagonals", settings.diagonal)
            if diagonal is None:
                diagonal = self.keys.lengths(options) - self.queries.lengths(options)
            local["diagonals"] = diagonal + q_skipped - k_skipped
        local = {name: x[(None,) * (batch_rank - x.ndim)] if x.ndim == 0 else x for name, x in local.items()}
        for name in ("bias", "mask"):
            if name in options:
                local[name] = jax.lax.dynamic_slice(options[name], *self.window(name, options[name], starts))
        if settings.dropout:
            local["dropout_origins"] = jnp.array([0, 0, *starts], jnp.int32)
        return local | {name: options[name] for name in ("alibi", "seeds") if name in options}
