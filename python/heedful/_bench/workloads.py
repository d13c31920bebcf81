"""What is timed: shapes, options, and the work that they need."""

import csv
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32", "fp64": "float64"}
EXTRAS = ("bias", "mask", "softcap", "dropout", "deterministic", "alibi", "sinks")
SOFTCAP = 50.0
DROPOUT = 0.1


def read_table(name: str) -> list[dict[str, str]]:
    with (Path(__file__).parent / "data" / name).open(newline="") as file:
        return list(csv.DictReader(file))


def _spread(count: int, low: int, high: int) -> list[int]:
    """Lengths that are log-uniform from low to high, in a fixed, well-mixed order."""
    golden = (5**0.5 - 1) / 2
    return [round(low * (high / low) ** (i * golden % 1)) for i in range(count)]


@dataclass(frozen=True)
class Workload:
    name: str
    train: bool
    dtype: str
    batch: int
    heads_q: int
    heads_kv: int
    len_q: int
    len_kv: int
    dim: int
    dim_v: int
    causal: bool = False
    window: int | None = None  # counts the query itself
    layout: str = ""  # "padded" or "packed": sequences have from `shortest` to len_kv keys
    shortest: int = 0
    extras: tuple[str, ...] = ()
    page_size: int | None = None

    @cached_property
    def kv_lengths(self) -> list[int]:
        return _spread(self.batch, self.shortest, self.len_kv) if self.layout else [self.len_kv] * self.batch

    @cached_property
    def q_lengths(self) -> list[int]:
        return self.kv_lengths if self.len_q == self.len_kv else [self.len_q] * self.batch

    @cached_property
    def documents(self) -> NDArray[np.int64]:
        """The document of each position. A `mask` shows a query the earlier keys of its own."""
        sizes = _spread(self.len_kv // 64 + 1, 64, max(self.len_kv // 2, 64))
        return np.repeat(np.arange(len(sizes)), sizes)[: self.len_kv]

    def _pairs(self, queries: int, keys: int) -> int:
        position = np.arange(queries) + keys - queries
        first, end = np.zeros_like(position), np.full_like(position, keys)
        if self.causal or "mask" in self.extras:
            end = position + 1
        if self.window:
            first = np.maximum(position + 1 - self.window, 0)
        if "mask" in self.extras:
            first = np.maximum(first, np.searchsorted(self.documents, self.documents[:queries]))
        return int(np.maximum(end - first, 0).sum())

    @cached_property
    def flops(self) -> tuple[int, int]:
        """Forward and backward, over the visible query-key pairs alone."""
        pairs = self.heads_q * sum(map(self._pairs, self.q_lengths, self.kv_lengths))
        return 2 * (self.dim + self.dim_v) * pairs, 2 * (3 * self.dim + 2 * self.dim_v) * pairs * self.train

    @cached_property
    def bytes(self) -> tuple[int, int]:
        """Forward and backward, if the used rows of each tensor move once."""
        rows = sum(self.q_lengths) * self.heads_q + sum(self.kv_lengths) * self.heads_kv
        forward = rows * (self.dim + self.dim_v) * int(self.dtype[2:]) // 8
        return forward, 2 * forward * self.train

    def arrays(self) -> dict[str, tuple[tuple[int, ...], str]]:
        """The shape and dtype of each array argument."""
        dtype = DTYPES[self.dtype]
        queries, keys = [self.batch, self.len_q], [self.batch, self.len_kv]
        integers: dict[str, tuple[int, ...]] = {}
        if self.layout == "packed":
            queries, keys = [sum(self.q_lengths)], [sum(self.kv_lengths)]
            integers = dict.fromkeys(("q_offsets", "kv_offsets"), (self.batch + 1,))
        elif self.layout or self.page_size:
            names = ("q_lengths", "kv_lengths") if self.len_q == self.len_kv else ("kv_lengths",)
            integers = dict.fromkeys(names, (self.batch,))
        if self.page_size:
            pages = -(-self.len_kv // self.page_size)
            keys, integers["page_table"] = [self.batch * pages, self.page_size], (self.batch, pages)
        extras = {
            "bias": ((1, self.heads_q, self.len_q, self.len_kv), dtype),
            "mask": ((self.batch, 1, self.len_q, self.len_kv), "bool"),
            "alibi": ((self.heads_q,), "float32"),
            "sinks": ((self.heads_q,), dtype),
        }
        return {
            "q": ((*queries, self.heads_q, self.dim), dtype),
            "k": ((*keys, self.heads_kv, self.dim), dtype),
            "v": ((*keys, self.heads_kv, self.dim_v), dtype),
            **{name: (shape, "int32") for name, shape in integers.items()},
            **{name: array for name, array in extras.items() if name in self.extras},
        }

    def options(self) -> dict[str, Any]:
        """The other arguments."""
        options: dict[str, Any] = {"causal": self.causal}
        if self.window:
            options["window"] = (self.window - 1, 0)
        if self.layout == "packed":
            options.update(max_q_len=self.len_q, max_kv_len=self.len_kv)
        extras = {"softcap": SOFTCAP, "dropout": DROPOUT, "deterministic": True}
        return options | {name: value for name, value in extras.items() if name in self.extras}

    def summary(self) -> str:
        words = [
            f"{self.dtype} B={self.batch} H={self.heads_q}/{self.heads_kv} T={self.len_q} S={self.len_kv}",
            f"D={self.dim}" + (f"/{self.dim_v}" if self.dim_v != self.dim else ""),
            "causal" if self.causal else "",
            f"window={self.window}" if self.window else "",
            f"{self.layout}:{self.shortest}" if self.layout else "",
            f"page={self.page_size}" if self.page_size else "",
            *self.extras,
            "" if self.train else "infer",
        ]
        return " ".join(filter(None, words))


def standard(device: str) -> list[Workload]:
    """Shaped after real models."""

    def parse(row: dict[str, str]) -> Workload:
        layout, _, shortest = row["lengths"].partition(":")
        sizes = ("batch", "heads_q", "heads_kv", "len_q", "len_kv", "dim", "dim_v")
        numbers: dict[str, Any] = {name: int(row[name]) for name in sizes}
        return Workload(
            name=row["name"],
            train=row["passes"] == "train",
            dtype=row["dtype"],
            causal=row["causal"] == "1",
            window=int(row["window"]) if row["window"] else None,
            layout=layout,
            shortest=int(shortest or 0),
            extras=tuple(row["extra"].split()),
            **numbers,
        )

    return [parse(row) for row in read_table("cpu-workloads.csv" if device == "cpu" else "gpu-workloads.csv")]
