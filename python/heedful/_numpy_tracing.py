"""Traces score_mod and mask_mod that are written in NumPy.

NumPy hands its functions to a symbol, but not `table[symbol]`. So a copy of the function runs, in which each
array that it reaches is a symbol already. The gradient of an array then covers all that is computed from it.
"""

from __future__ import annotations

import enum
import functools
import numbers
from collections.abc import Callable
from types import BuiltinFunctionType, CellType, FunctionType, MethodType, MethodWrapperType, ModuleType
from typing import Any

import numpy as np

from heedful import _guards
from heedful._function import NO_FUNCTIONS, Functions, Steps
from heedful._symbol_math import FUNCTIONS, call, narrowed
from heedful._symbols import BOOL, INTEGER, REAL, Symbol, Trace, cast

_DTYPES = np.dtype(bool), np.dtype(np.int64), np.dtype(np.float64)


def _kind(dtype: np.dtype[Any]) -> int | None:
    return (
        REAL
        if dtype.name == "bfloat16"
        else {"b": BOOL, "i": INTEGER, "u": INTEGER, "f": REAL}.get(dtype.kind)
    )


def _astype(x: Symbol, dtype: Any = None) -> Any:
    dtype = np.dtype(_DTYPES[x.kind] if dtype is None else dtype)
    if (kind := _kind(dtype)) is None:
        raise x.trace.unknown(f"a cast to {dtype}")
    return narrowed(x, 8 * dtype.itemsize, dtype.kind == "i") if kind == INTEGER else cast(x, kind)


def _full_like(x: Symbol, fill_value: Any, dtype: Any = None) -> Any:
    return _astype(x.trace.lift(fill_value), _DTYPES[x.kind] if dtype is None else dtype)


_FUNCTIONS: dict[str, Callable[..., Any]] = FUNCTIONS | {
    "astype": _astype,
    "min": FUNCTIONS["amin"],
    "max": FUNCTIONS["amax"],
    "clip": lambda x, a_min=None, a_max=None, **bounds: FUNCTIONS["clamp"](
        x, **{"min": a_min, "max": a_max} | bounds
    ),
    "reciprocal": lambda x: FUNCTIONS["div"](1, x, rounding_mode=None if x.kind == REAL else "trunc"),
    "full_like": _full_like,
    "zeros_like": lambda x, dtype=None: _full_like(x, 0, dtype),
    "ones_like": lambda x, dtype=None: _full_like(x, 1, dtype),
}


class _Symbol(Symbol):
    @property
    def dtype(self) -> np.dtype[Any]:
        return _DTYPES[self.kind]

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **options: Any) -> Any:
        name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
        return call(self.trace, _FUNCTIONS, name, *map(self.trace.lift, operands), **options)

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> Any:
        return call(self.trace, _FUNCTIONS, function.__name__, *arguments, **options)

    def __array__(self, *arguments: Any, **options: Any) -> Any:
        raise self.trace.refusal(
            "makes an array of a score or an index, or indexes an array that it has made itself",
            "cast with x.astype(dtype), and make arrays outside the function",
        )

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name not in _FUNCTIONS:
            raise self.trace.unknown(name)
        return functools.partial(call, self.trace, _FUNCTIONS, name, self)


def _is_constant(value: Any) -> bool:
    if isinstance(value, (np.ufunc, np.dtype, np.generic)):
        return not (isinstance(value, np.floating) and value == 0)  # its sign would not show in a key
    if isinstance(value, type):
        return issubclass(value, np.generic)
    name = getattr(value, "__name__", "")
    return name in _FUNCTIONS and value is getattr(np, name, None)


class _Holder:
    """An object whose attributes and methods see symbols for its arrays."""

    def __init__(self, held: Any, seen: Callable[[Any], Any]) -> None:
        self.__held, self.__seen = held, seen

    def __getattr__(self, name: str) -> Any:
        return self.__seen(getattr(self.__held, name))

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self.__getattr__("__call__")(*arguments, **options)

    def __getitem__(self, index: Any) -> Any:
        return self.__seen(self.__getattr__("__getitem__")(index))

    def __iter__(self) -> Any:
        return map(self.__seen, self.__held)

    def __len__(self) -> int:
        return len(self.__held)

    def __bool__(self) -> bool:
        return bool(self.__held)

    def __eq__(self, other: object) -> bool:
        return bool(self.__held == (other.__held if type(other) is _Holder else other))

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return type(self.__held)


_AS_THEY_ARE = (
    *(numbers.Number, str, bytes, enum.Enum, type, range, slice, set, frozenset, type(None), type(...)),
    *(BuiltinFunctionType, MethodWrapperType, np.ufunc, np.generic, Symbol, _Holder),
)


class _Trace(Trace):
    symbol, host = _Symbol, "numpy"

    def __init__(self, name: str, captured: list[Any], replaced: set[int]) -> None:
        super().__init__(name, captured)
        self._replaced = replaced  # the ids of the arrays that the function sees as symbols
        self._copies: dict[int, tuple[Any, Any]] = {}
        self._own: list[tuple[Any, bytes]] = []  # arrays that it can write, with what they held when read

    def steps(self, function: Any) -> Steps:
        steps = super().steps(function)
        if any(array.tobytes() != held for array, held in self._own):
            raise self.refusal("changes an array in place after reading it", "write x = x + y for x += y")
        return steps

    def capture(self, value: Any) -> Symbol:
        if not isinstance(value, (np.ndarray, np.generic)) or (kind := _kind(value.dtype)) is None:
            what = getattr(value, "dtype", type(value).__name__)
            raise self.refusal(
                f"computes with a {what}", "use numbers, and arrays of bools, integers or floats"
            )
        if not isinstance(value, np.ndarray):
            return self.lift(value.item())
        if id(value) not in self._replaced:
            self._own.append((value, value.tobytes()))
        return self.array(value, kind)

    def seen(self, value: Any) -> Any:
        """The value, with symbols for the arrays in it."""
        if id(value) in self._copies:
            return self._copies[id(value)][1]
        if isinstance(value, np.ndarray):
            if _kind(value.dtype) is None:
                return value
            self._replaced.add(id(value))
            return self.capture(value)
        if isinstance(value, _AS_THEY_ARE):
            return value
        module = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None)
        if str(module).partition(".")[0] in ("numpy", "math"):
            return value
        kind = type(value)
        if kind is FunctionType:
            return self._copy_of(value)
        if kind is MethodType:
            return MethodType(self.seen(value.__func__), self.seen(value.__self__))
        if kind is functools.partial:
            return functools.partial(
                self.seen(value.func), *self.seen(value.args), **self.seen(value.keywords)
            )
        if kind is tuple or kind is list:
            return kind(map(self.seen, value))
        if kind is dict:
            return {key: self.seen(item) for key, item in value.items()}
        return self._copies.setdefault(id(value), (value, _Holder(value, self.seen)))[1]

    def _copy_of(self, function: Any) -> Any:
        cells = tuple(CellType() for _ in function.__closure__ or ())
        copy = FunctionType(function.__code__, dict(function.__globals__), function.__name__, None, cells)
        self._copies[id(function)] = function, copy
        for place, _ in _guards.Reads.of(function.__code__).outer:
            if isinstance(place, str) and place in function.__globals__:
                copy.__globals__[place] = self.seen(function.__globals__[place])
        for cell, original in zip(cells, function.__closure__ or (), strict=True):
            if original != CellType():  # which an unbound name has
                cell.cell_contents = self.seen(original.cell_contents)
        copy.__defaults__, copy.__kwdefaults__ = map(
            self.seen, (function.__defaults__, function.__kwdefaults__)
        )
        copy.__dict__.update(self.seen(function.__dict__))
        return copy


_RULES = _guards.Rules.of_host((np.ndarray,), lambda array: (array.dtype, array.shape), _is_constant)
_traces: dict[Any, Functions] = {}  # with places among a snapshot's arrays for the captured ones


def traced(score_mod: Any, mask_mod: Any) -> Functions:
    if score_mod is None and mask_mod is None:
        return NO_FUNCTIONS
    key, arrays = _guards.snapshot(_RULES, score_mod, mask_mod) or (None, [])
    if known := _traces.get(key):
        return Functions(known.score_mod, known.mask_mod, tuple(arrays[place] for place in known.captured))
    captured: list[Any] = []
    steps, replaced = [], set[int]()
    for name, function in (("score_mod", score_mod), ("mask_mod", mask_mod)):
        trace = _Trace(name, captured, replaced)
        steps.append(
            () if function is None else trace.steps(trace.seen(function) if callable(function) else function)
        )
    functions = Functions(steps[0], steps[1], tuple(captured) if any(steps) else ())
    places = {id(array): place for place, array in enumerate(arrays)}
    # From an array that it saw as it is, such as a class's, the function may have read values.
    if (
        key is not None
        and replaced.issuperset(places)
        and all(id(array) in places for array in functions.captured)
    ):
        _guards.remember(
            _traces, key, functions._replace(captured=tuple(places[id(x)] for x in functions.captured))
        )
    return functions
