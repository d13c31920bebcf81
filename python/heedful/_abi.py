"""What the native module takes, and the calls that need no data: explaining and compiling."""

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeAlias

from heedful import _native
from heedful._explanation import Explanation
from heedful._options import DIFFERENTIABLE, Arrays, Settings
from heedful._shapes import lse_shape, out_shape

# Plain tuples, since a call builds several and the host's time counts.
Layout: TypeAlias = tuple[int, int, Sequence[int], Sequence[int], int]
"""An array: address, dtype, sizes, strides in elements, and the CUDA device's index or CPU."""
Context: TypeAlias = tuple[int, Callable[[int, Any], tuple[int, Any]] | None, Any, int]
"""Action, allocator, an array or None, and threads.

Through DLPack, the array's framework gives the stream and the workspace on that array's device. Otherwise the
allocator turns a size and that array into an address and its owner.
"""
Describe: TypeAlias = Callable[[str, Any], Layout]
"""Gives the layout of a framework's array, or raises a ValueError that names it."""

DTYPES = {"bool": 1, "int32": 2, "int64": 3, "float16": 4, "bfloat16": 5, "float32": 6, "float64": 7}
CPU = -1
LARGEST_HEAD = 576
RUN, MEASURE, PREPARE = 0, 1, 2
ANY_BACKEND = 0


def dtype_error(name: str, dtype: object) -> ValueError:
    return ValueError(f"{name} has dtype {dtype}, but heedful takes only {', '.join(DTYPES)}")


def compact(sizes: Sequence[int], dtype: int, device: int) -> Layout:
    """The layout of a new row-major array, without its memory."""
    return 0, dtype, tuple(sizes), [math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))], device


def already_described(name: str, layout: Layout) -> Layout:
    """The Describe of arrays that are layouts."""
    return layout


def _plan(
    arrays: Arrays, describe: Describe, wide_out: bool, trained: Collection[str]
) -> tuple[tuple[Layout | None, ...], tuple[Layout | None, ...] | None]:
    """The layouts of the results, and of the gradients if any of the inputs is trained."""
    _, dtype, q_sizes, _, device = describe("q", arrays.q)
    v_sizes = describe("v", arrays.v)[2]
    out = compact(out_shape(q_sizes, v_sizes), DTYPES["float32"] if wide_out else dtype, device)
    lse = compact(lse_shape(q_sizes), max(dtype, DTYPES["float32"]), device)
    if not trained:
        return (out, None, None), None

    def gradient(name: str) -> Layout:
        _, dtype, sizes, _, _ = describe(name, getattr(arrays, name))
        return compact(sizes, dtype, device)

    return (out, lse, lse), (out, None, *(gradient(n) if n in trained else None for n in DIFFERENTIABLE))


def explain(
    arrays: Arrays, settings: Settings, describe: Describe, wide_out: bool, trained: Collection[str]
) -> Explanation:
    """`trained` names the inputs whose gradients will be asked for."""
    problem = _native.Problem(arrays, settings, describe)
    problem.validate()
    backend, text = problem.explain(*_plan(arrays, describe, wide_out, trained))
    reasons = (line.partition(": ") for line in text.splitlines())
    return Explanation(backend, {name: reason for name, _, reason in reasons})


def prepare(arrays: Arrays, settings: Settings, describe: Describe, trained: Collection[str]) -> None:
    """Compiles the kernels of a call. Other threads run meanwhile."""
    problem = _native.Problem(arrays, settings, describe)
    problem.validate()
    results, gradients = _plan(arrays, describe, False, trained)
    context = (PREPARE, None, None, 0)
    backend, _ = problem.forward(results, gradients is not None, context)
    if gradients is not None:
        problem.backward(results, gradients, backend, context)
