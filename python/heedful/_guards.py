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
from types import CodeType, EllipsisType, FunctionType, MethodType, NoneType
from typing import Any, NamedTuple

from heedful import _native

_MOST_ENTRIES = 1024
_LONGEST_DICT = 500
_CONSTANT_TYPES = range, EllipsisType, enum.Enum
_CALLED_AS_THEY_ARE = {FunctionType, MethodType, functools.partial, NoneType}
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
_known_reads: dict[int, "Reads"] = {}  # by the id of their code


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
    """What a code object takes from outside: a global by name or a cell by number, and which attributes."""

    def __init__(self, code: CodeType) -> None:
        self.code = code  # which keeps its id taken
        parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        self.outer: list[tuple[str | int, tuple[str, ...]]] = []
        self.of_parameters: dict[str, list[tuple[str, ...]]] = {name: [] for name in parameters}
        chains = [*_chains(code)]  # each is complete only once the next has begun
        for is_global, (name, *attributes) in dict.fromkeys((kind, tuple(chain)) for kind, chain in chains):
            if is_global:
                self.outer.append((name, tuple(attributes)))
            elif name in code.co_freevars:
                self.outer.append((code.co_freevars.index(name), tuple(attributes)))
            elif name in parameters:
                self.of_parameters[name].append(tuple(attributes))

    @classmethod
    def of(cls, code: CodeType) -> "Reads":
        return _known_reads.get(id(code)) or remember(_known_reads, id(code), cls(code))


_Part = tuple[Any, tuple[str, ...]]  # a value, and the attributes that are taken of it


def _of_parameters(function: Any, given: dict[str, Any]) -> list[_Part]:
    taken = Reads.of(function.__code__).of_parameters
    return [part for name, x in given.items() for part in ((name, ()), *((x, a) for a in taken[name]))]


def _parts_of(value: Any, array_types: tuple[type, ...]) -> list[_Part]:
    kind = type(value)
    if kind is FunctionType:
        names = value.__code__.co_varnames[: value.__code__.co_argcount]
        defaults = dict(zip(names[::-1], (value.__defaults__ or ())[::-1], strict=False))
        own = [(value.__dict__, ())] if value.__dict__ else []
        return own + _of_parameters(value, defaults | (value.__kwdefaults__ or {}))
    if kind is MethodType and type(function := value.__func__) is FunctionType:
        code = function.__code__
        first = code.co_varnames[: code.co_argcount][0]
        return [(function, ()), *_of_parameters(function, {first: value.__self__})]
    if kind in array_types:  # for a function that it is passed on to
        parts = [x for item in vars(value).items() if not item[0].startswith("_") for x in item]
    elif kind is functools.partial:
        parts = [value.func, value.args, value.keywords]
    elif kind is dict and len(value) < _LONGEST_DICT:
        parts = [*value, *value.values()]
    else:
        raise TypeError(f"a {kind.__name__} may change unseen")
    return [(part, ()) for part in parts]


class Rules(NamedTuple):
    """What the walk in bindings/python/snapshot.h needs to know."""

    array_types: tuple[type, ...]
    outline: Callable[[Any], Hashable]  # what a trace may know of an array
    function_type: type
    constants: dict[int, Any]  # by their id
    reads: dict[int, Reads]
    learn: Callable[[Any], Any]  # of a value that is in neither: itself if it is constant, its Reads, or None
    parts_of: Callable[[Any], list[_Part]]

    @classmethod
    def of_host(
        cls,
        array_types: tuple[type, ...],
        outline: Callable[[Any], Hashable],
        is_constant: Callable[[Any], bool],
    ) -> "Rules":
        """`is_constant` tells the framework's functions, dtypes and the like."""
        constants: dict[int, Any] = {}

        def learn(value: Any) -> Any:
            if id(value) in _PURE or isinstance(value, _CONSTANT_TYPES) or is_constant(value):
                return remember(constants, id(value), value)
            return Reads.of(value.__code__) if type(value) is FunctionType else None

        parts_of = functools.partial(_parts_of, array_types=array_types)
        return cls(array_types, outline, FunctionType, constants, _known_reads, learn, parts_of)


def _as_called(function: Any) -> Any:
    return function.__call__ if type(function) not in _CALLED_AS_THEY_ARE and callable(function) else function


def snapshot(rules: Rules, score_mod: Any, mask_mod: Any) -> tuple[tuple[Any, ...], list[Any]] | None:
    """A key, and the arrays that the functions reach, in an order that the key fixes."""
    if type(score_mod) not in _CALLED_AS_THEY_ARE or type(mask_mod) not in _CALLED_AS_THEY_ARE:
        score_mod, mask_mod = _as_called(score_mod), _as_called(mask_mod)
    try:
        return _native.snapshot(rules, score_mod, mask_mod)
    except Exception:  # also a name that only a branch not taken would miss
        return None
