"""score_mod and mask_mod as data (include/heedful/function.h), for each framework's tracer to write."""

from __future__ import annotations

import enum
import struct
from typing import Any, NamedTuple

Op = enum.IntEnum(
    "Op",
    "SCORE BATCH HEAD QUERY KEY BOOL INTEGER REAL TENSOR INDEX TO_BOOL TO_INTEGER TO_REAL STOP_GRADIENT "
    "NEGATE ABS NOT FLOOR ROUND EXP EXP2 EXPM1 LOG LOG2 LOG1P SQRT TANH SIN COS ATAN ERF "
    "ADD SUBTRACT MULTIPLY DIVIDE FLOOR_DIVIDE REMAINDER POWER MINIMUM MAXIMUM "
    "AND OR XOR SHIFT_LEFT SHIFT_RIGHT EQUAL NOT_EQUAL LESS LESS_EQUAL WHERE LOG10",
    start=0,
)

Steps = tuple[int, ...]
"""Four integers for each step; empty for no function."""


class Functions(NamedTuple):
    score_mod: Steps
    mask_mod: Steps
    captured: tuple[Any, ...]  # the framework's arrays, which both functions index

    def has_gradient(self, place: int) -> bool:
        """Of a captured array. One that only mask_mod reads has none."""
        return (Op.TENSOR, place) in zip(self.score_mod[::4], self.score_mod[1::4], strict=True)


NO_FUNCTIONS = Functions((), (), ())
CAPTURED_ARE_FIXED = (
    "a tensor that score_mod captures is being differentiated, but has no forward-mode or second derivative;"
    " hold it constant, or give it as a bias"
)


class Program:
    """Collects one function's steps. Each method returns the number of a step."""

    def __init__(self, captured: list[Any]) -> None:
        self._captured = captured
        self._steps: dict[tuple[int, int, int, int], int] = {}

    def step(self, operation: int, a: int = 0, b: int = 0, c: int = 0) -> int:
        return self._steps.setdefault((int(operation), a, b, c), len(self._steps))

    def constant(self, value: float) -> int:
        if isinstance(value, bool):
            return self.step(Op.BOOL, int(value))
        if isinstance(value, int):
            return self.step(Op.INTEGER, value)
        return self.step(Op.REAL, *struct.unpack("q", struct.pack("d", value)))

    def tensor(self, array: Any) -> int:
        if not any(array is known for known in self._captured):
            self._captured.append(array)
        return self.step(Op.TENSOR, next(n for n, known in enumerate(self._captured) if known is array))

    def giving(self, result: int) -> Steps:
        return tuple(field for step in list(self._steps)[: result + 1] for field in step)
