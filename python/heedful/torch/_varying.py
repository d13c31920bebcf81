"""Finds the numbers in a function that keep changing, such as a decoding offset.

A constant is part of a GPU kernel, so each new value would compile one. From its third value on, the function
reads it from a tensor instead.
"""

import math
import struct
from collections.abc import Callable, Sequence

from torch import Tensor

from heedful._function import Op, Steps
from heedful._guards import remember
from heedful._options import ARRAY_PLACES, Settings

_MOST_VALUES = 2
_values: dict[Steps, dict[int, set[int]]] = {}  # by the steps without their constants, and by place


def compiles_kernels(q: Tensor) -> bool:
    return q.is_cuda


def becomes_window(mask: Steps, settings: Settings, places: Sequence[int]) -> bool:
    """Whether the library makes the mask the call's window, whose numbers are part of no kernel."""
    if settings.causal or (settings.window_left, settings.window_right) != (None, None):
        return False
    if any(ARRAY_PLACES[name] in places for name in ("alibi", "diagonal", "lookback")):
        return False
    drifts: list[float] = []  # how much each step grows when the query and the key both grow by 1
    for operation, a, b in zip(mask[::4], mask[1::4], mask[2::4], strict=True):
        match operation:
            case Op.QUERY | Op.KEY:
                drifts.append(1)
            case Op.ADD | Op.SUBTRACT:
                drifts.append(drifts[a] + (drifts[b] if operation == Op.ADD else -drifts[b]))
            case Op.BATCH | Op.HEAD:  # which are steps even if nothing uses them
                drifts.append(math.nan)
            case Op.LESS | Op.LESS_EQUAL if drifts[a] == drifts[b]:
                drifts.append(0)
            case Op.ABS | Op.TO_BOOL if drifts[a] == 0:
                drifts.append(0)
            case Op.INTEGER | Op.BOOL | Op.AND:
                drifts.append(0)
            case _:
                return False
    return True


def without_changing_constants(steps: Steps, capture: Callable[[float], int | None]) -> Steps:
    """capture(value) gives the number of a new captured tensor, or None if there is no room."""
    places = [place for place in range(0, len(steps), 4) if steps[place] in (Op.INTEGER, Op.REAL)]
    outline, result = list(steps), list(steps)
    for place in places:
        outline[place + 1] = 0
    seen = _values.get(tuple(outline)) or remember(_values, tuple(outline), {p: set() for p in places})
    for place in places:
        operation, bits = steps[place : place + 2]
        if len(seen[place]) <= _MOST_VALUES:
            seen[place].add(bits)
        if len(seen[place]) > _MOST_VALUES:
            value = bits if operation == Op.INTEGER else struct.unpack("d", struct.pack("q", bits))[0]
            if (tensor := capture(value)) is not None:
                result[place : place + 2] = int(Op.TENSOR), tensor
    return tuple(result)
