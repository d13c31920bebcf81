"""Tells when a function would trace as it did before.

A snapshot holds all that the function can read: its code, and the closure cells, globals, defaults and
attributes that the code names, through every function that it reaches. An array counts by its type and shape,
so a new closure over new arrays finds the old trace. A function that reaches anything else, such as a
generator of random numbers or an object that it passes on whole, has no snapshot and is traced at each call.
"""

import dis
import enum
import functools
import math
import operator
from collections.abc import Callable, Hashable, Iterator
from types import CodeType, FunctionType, MethodType
from typing import Any, NamedTuple

_MOST_ENTRIES = 1024
_LONGEST_KEY = 500
_BY_VALUE = {type(None), bool, int, str, range, type(Ellipsis)}
_CONTAINERS = {tuple, list}
_BUILT_IN = {*_BY_VALUE, *_CONTAINERS, dict, float}  # these count whole, whichever method is called
_CALLED_AS_THEY_ARE = {FunctionType, MethodType, functools.partial}
_PURE_BUILTINS = abs, all, any, bool, divmod, enumerate, float, int, isinstance, len, list, max, min, pow
_PURE = {
    id(function)
    for function in (
        *_PURE_BUILTINS,
        *(range, reversed, round, slice, sum, tuple, zip, functools.reduce),
        *vars(math).values(),
        *(getattr(operator, name) for name in operator.__all__ if not name.endswith(("getter", "caller"))),
    )
}
CELL, GLOBAL = range(2)
_known_reads: dict[int, "Reads"] = {}  # by the id of their code


class Host(NamedTuple):
    array_types: tuple[type, ...]
    outline: Callable[[Any], Hashable]  # what a trace may know of an array
    is_constant: Callable[[Any], bool]  # of the framework's functions, dtypes and the like


class _Opaque(Exception):
    pass


def remember(cache: dict[Any, Any], key: Hashable, value: Any) -> Any:
    if len(cache) >= _MOST_ENTRIES:
        cache.clear()
    cache[key] = value
    return value


def _chains(code: CodeType) -> Iterator[tuple[bool, list[str]]]:
    """Each name that is loaded, with the attributes that are then taken, and whether it is a global."""
    chain: list[str] = []
    for instruction in dis.get_instructions(code):
        name, argument = instruction.opname, instruction.argval
        if name in ("LOAD_ATTR", "LOAD_METHOD"):
            chain.append(argument)
        elif "LOAD_FAST" in name or name.endswith("DEREF") or name in ("LOAD_GLOBAL", "LOAD_NAME"):
            for variable in argument if isinstance(argument, tuple) else (argument,):
                chain = [variable]
                yield name in ("LOAD_GLOBAL", "LOAD_NAME"), chain
        elif name == "IMPORT_NAME":
            yield True, ["__import__"]
        elif name != "EXTENDED_ARG":
            chain = []
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _chains(constant)


class Reads:
    """What a code object takes from outside: where, under which name or place, and which attributes of it."""

    def __init__(self, code: CodeType) -> None:
        self.code = code  # which keeps its id taken
        parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        self.outer: list[tuple[int, Any, tuple[str, ...]]] = []
        self.of_parameters: dict[str, list[tuple[str, ...]]] = {name: [] for name in parameters}
        chains = [*_chains(code)]  # each is complete only once the next has begun
        for is_global, (name, *attributes) in dict.fromkeys((kind, tuple(chain)) for kind, chain in chains):
            if is_global:
                self.outer.append((GLOBAL, name, tuple(attributes)))
            elif name in code.co_freevars:
                self.outer.append((CELL, code.co_freevars.index(name), tuple(attributes)))
            elif name in parameters:
                self.of_parameters[name].append(tuple(attributes))

    @classmethod
    def of(cls, code: CodeType) -> "Reads":
        return _known_reads.get(id(code)) or remember(_known_reads, id(code), cls(code))


class _Snapshot:
    """Each call of a method here shows in bench/host_cost.py, so the common kinds take few."""

    __slots__ = ("_host", "arrays", "key")

    def __init__(self, host: Host) -> None:
        self._host = host
        self.key: list[Any] = []
        self.arrays: dict[int, Any] = {}

    def add(self, value: Any, attributes: tuple[str, ...] = ()) -> None:
        kind, host = type(value), self._host
        for name in attributes:
            if kind in _BUILT_IN or (kind in host.array_types and hasattr(kind, name)):
                break
            value = getattr(value, name)
            kind = type(value)
        if kind in _BY_VALUE:
            self.key += kind, value
        elif kind in host.array_types:
            self._add_array(value)
        elif kind is float:
            self.key += kind, value.hex()  # NaN is unequal to itself, and 0.0 equals -0.0
        elif len(self.key) > _LONGEST_KEY:
            raise _Opaque
        elif kind in _CONTAINERS and len(value) < _LONGEST_KEY:
            self.key += kind, len(value)
            for part in value:
                self.add(part)
        elif id(value) in _PURE or host.is_constant(value):
            self.key += kind, value
        elif kind is FunctionType:
            self._add_function(value, ())
        else:
            self._add_composite(kind, value)

    def _add_array(self, array: Any) -> None:
        if id(array) in self.arrays:
            self.key += "again", list(self.arrays).index(id(array))
        else:
            self.arrays[id(array)] = array
            self.key.append(self._host.outline(array))
            if attributes := getattr(array, "__dict__", None):  # for a function that it is passed on to
                self.add({name: x for name, x in attributes.items() if not name.startswith("_")})

    def _add_composite(self, kind: type, value: Any) -> None:
        if kind is MethodType and type(value.__func__) is FunctionType:
            return self._add_function(value.__func__, (value.__self__,))
        if kind is functools.partial:
            parts = value.func, value.args, value.keywords
        elif kind is dict and len(value) < _LONGEST_KEY:
            parts = (*value, *value.values())
        elif isinstance(value, enum.Enum):
            return self.key.extend((kind, value))
        else:
            raise _Opaque
        self.key += kind, len(parts)
        for part in parts:
            self.add(part)

    def _add_function(self, function: Any, bound: tuple[Any, ...]) -> None:
        code = function.__code__
        reads = _known_reads.get(id(code)) or Reads.of(code)
        self.key.append(reads)
        if function.__dict__:
            self.add(function.__dict__)
        for source, place, attributes in reads.outer:
            if source == CELL:
                value = function.__closure__[place].cell_contents
            else:
                scope = function.__globals__
                value = scope[place] if place in scope else function.__builtins__[place]
            kind = type(value)
            if kind in _BY_VALUE:
                self.key += kind, value
            elif not attributes and kind in self._host.array_types:
                self._add_array(value)
            else:
                self.add(value, attributes)
        if bound or function.__defaults__ or function.__kwdefaults__:
            names = reads.code.co_varnames[: reads.code.co_argcount]
            given = dict(zip(names[::-1], (function.__defaults__ or ())[::-1], strict=False))
            given |= (function.__kwdefaults__ or {}) | ({names[0]: bound[0]} if bound else {})
            for name, value in given.items():
                self.key.append(name)
                for attributes in reads.of_parameters[name]:
                    self.add(value, attributes)


def snapshot(host: Host, *functions: Any) -> tuple[tuple[Any, ...], list[Any]] | None:
    """A key, and the arrays that the functions reach, in an order that the key fixes."""
    found = _Snapshot(host)
    try:
        for function in functions:
            if type(function) not in _CALLED_AS_THEY_ARE and callable(function):
                function = function.__call__
            found.add(function)
    except Exception:  # also a name that only a branch not taken would miss
        return None
    return tuple(found.key), list(found.arrays.values())
