"""Finds the numbers in a function that keep changing, such as a decoding offset.

A constant is part of a GPU kernel, so each new value would compile one. From its third value on, the function
reads it from a tensor instead.
"""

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
    # These are the usual forms among those that core/function_band.cpp takes.
    distances = 1 - 1j, 1j - 1
    sums: dict[int, complex] = {}  # by step: how many times it counts the query, and as 1j the key
    magnitudes, bands = set[int](), set[int]()
    for step, (operation, a, b) in enumerate(zip(mask[::4], mask[1::4], mask[2::4], strict=True)):
        of_sums = a in sums and b in sums
        match operation:
            case Op.INTEGER:
                sums[step] = 0
            case Op.QUERY | Op.KEY:
                sums[step] = 1 if operation == Op.QUERY else 1j
            case Op.ADD | Op.SUBTRACT if of_sums:
                sums[step] = sums[a] + (sums[b] if operation == Op.ADD else -sums[b])
            case Op.ABS if sums.get(a) in distances:
                magnitudes.add(step)
            case Op.LESS | Op.LESS_EQUAL:
                if (of_sums and sums[a] - sums[b] in distances) or (a in magnitudes and sums.get(b) == 0):
                    bands.add(step)
            case Op.BOOL:
                bands.add(step)
            case Op.TO_BOOL if sums.get(a) == 0:
                bands.add(step)
            case Op.AND if a in bands and b in bands:
                bands.add(step)
    return len(mask) // 4 - 1 in bands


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
