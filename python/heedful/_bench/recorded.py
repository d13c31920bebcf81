"""Times that were recorded once, for peers that may not be installed, and the targets set from them.

They are from December 2026: PyTorch 2.11, cuDNN 9.19, CUDA 13.0 and FlashAttention-3 of August 2026.
"""

from typing import NamedTuple

from heedful._bench.workloads import read_table

CALIBRATION = ("llama3-8k", "cudnn")


class Record(NamedTuple):
    """Forward plus backward, in microseconds."""

    best_peer: str
    best_peer_us: float
    target_us: float


def records(card: str | None) -> dict[str, Record]:
    return {
        row["name"]: Record(row["best_peer"], float(row["best_peer_us"]), float(row["target_us"]))
        for row in read_table("gpu-targets.csv")
        if row["card"] == card
    }


def calibration_us(card: str) -> float:
    """The recorded time of CALIBRATION, which shows whether this card is like the recorded one."""
    rows = read_table("gpu-peers.csv")
    row = next(row for row in rows if (row["card"], row["name"], row["peer"]) == (card, *CALIBRATION))
    return float(row["forward_us"]) + float(row["backward_us"])
