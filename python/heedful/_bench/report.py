"""The results as a table, a CSV file and a plot."""

import csv
import dataclasses
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path


@dataclass
class Row:
    """One implementation on one workload. A speed is the other's time over ours: above 1, we are faster."""

    workload: str
    implementation: str
    backend: str = ""
    forward_us: float | None = None
    backward_us: float | None = None
    forward_tflops: float | None = None
    backward_tflops: float | None = None
    peak_mib: float | None = None
    error: float | None = None
    best_peer: str = ""
    forward_speed_vs_peer: float | None = None
    backward_speed_vs_peer: float | None = None
    speed_vs_peer: float | None = None
    speed_vs_floor: float | None = None
    recorded_peer: str = ""
    speed_vs_recorded_peer: float | None = None
    limit_tflops: float | None = None
    limit_gb_per_s: float | None = None
    note: str = ""
    group: str = ""
    shape: str = ""

    @property
    def total_us(self) -> float:
        return (self.forward_us or 0) + (self.backward_us or 0)

    def has_passes_of(self, other: "Row") -> bool:
        return bool(self.backward_us or not other.backward_us)


# Field, heading, width and format.
_COLUMNS = (
    ("forward_us", "fwd us", 10, ".1f"),
    ("backward_us", "bwd us", 10, ".1f"),
    ("forward_tflops", "fwd TF/s", 9, ".3g"),
    ("backward_tflops", "bwd TF/s", 9, ".3g"),
    ("peak_mib", "MiB", 8, ".1f"),
    ("error", "error", 8, ".1e"),
    ("forward_speed_vs_peer", "fwd/peer", 9, ".2f"),
    ("backward_speed_vs_peer", "bwd/peer", 9, ".2f"),
    ("speed_vs_peer", "/peer", 6, ".2f"),
    ("speed_vs_floor", "/floor", 7, ".2f"),
)
_RECORDED_COLUMNS = (("speed_vs_recorded_peer", "/recorded", 10, ".2f"),)


class Table:
    def __init__(self, with_records: bool) -> None:
        self._columns = (*_COLUMNS, *_RECORDED_COLUMNS) if with_records else _COLUMNS

    def heading(self) -> str:
        return " " * 20 + "".join(f"{title:>{width}}" for _, title, width, _ in self._columns)

    def line(self, row: Row) -> str:
        label = f"  {row.implementation}" + (f" ({row.backend})" if row.backend else "")
        if row.forward_us is None:
            return f"{label:20}  {row.note}"
        values = ((getattr(row, name), width, form) for name, _, width, form in self._columns)
        cells = "".join(f" {'' if x is None else format(x, form):>{width - 1}}" for x, width, form in values)
        return f"{label:20}{cells} {row.recorded_peer} {row.note}".rstrip()


def summary(rows: Sequence[Row]) -> list[str]:
    others = {
        "speed_vs_peer": "the best peer of this run",
        "forward_speed_vs_peer": "the best peer of this run, in the forward pass",
        "speed_vs_recorded_peer": "the best recorded peer",
        "speed_vs_floor": "the floor",
    }
    lines = []
    for field, other in others.items():
        if speeds := [getattr(row, field) for row in rows if getattr(row, field)]:
            mean = statistics.geometric_mean(speeds)
            lines.append(f"{mean:.2f} times the speed of {other} (geometric mean of {len(speeds)})")
    return lines


def write_csv(rows: Sequence[Row], path: Path) -> None:
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(field.name for field in dataclasses.fields(Row))
        for row in rows:
            writer.writerow(f"{x:.6g}" if isinstance(x, float) else x for x in dataclasses.astuple(row))


def plot(rows: Sequence[Row], title: str, path: Path) -> None:
    """A bar for each implementation's speed, forward plus backward, as a share of the floor's."""
    from matplotlib.figure import Figure

    ours = {row.workload: row for row in rows if row.speed_vs_floor}
    series: dict[str, dict[str, float]] = {}
    for row in rows:
        if row.total_us and (own := ours.get(row.workload)) and row.has_passes_of(own):
            floor_us = (own.speed_vs_floor or 0) * own.total_us
            series.setdefault(row.implementation, {})[row.workload] = floor_us / row.total_us
        if row.speed_vs_floor and row.speed_vs_recorded_peer:
            share = row.speed_vs_floor / row.speed_vs_recorded_peer
            series.setdefault("best recorded peer", {})[row.workload] = share
    names = list(ours)
    figure = Figure(figsize=(9, 1.6 + len(names) * (0.12 + 0.11 * len(series))), layout="constrained")
    axes = figure.subplots()
    for index, (label, shares) in enumerate(series.items()):
        height = 0.8 / len(series)
        places = [names.index(name) - 0.4 + (index + 0.5) * height for name in shares]
        axes.barh(places, [100 * share for share in shares.values()], height, label=label)
    axes.set_yticks(range(len(names)), names)
    axes.set(ylim=(len(names) - 0.4, -0.6), xlabel="speed, % of the floor's", title=title)
    axes.grid(axis="x", alpha=0.3)
    figure.legend(loc="outside lower center", ncols=4)
    figure.savefig(path, dpi=130)
