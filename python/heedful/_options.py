"""The keyword options of every front end, sorted into the fields of the C ABI's problem.

Only Python types are checked here. Values, shapes and dtypes are the core's to judge.
"""

from __future__ import annotations

import inspect
import numbers
import operator
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from heedful._table import DEFAULTS, FIELDS
from heedful._table import DIFFERENTIABLE as DIFFERENTIABLE
from heedful._table import Arrays as Arrays
from heedful._table import Settings as Settings

Array = TypeVar("Array")
Function = TypeVar("Function", bound=Callable[..., Any])

if TYPE_CHECKING:
    from typing_extensions import TypedDict

    class Options(TypedDict, Generic[Array], total=False):
        """For type checkers alone."""

        scale: float | None
        causal: bool
        window: tuple[int | None, int | None] | None
        diagonal: int | Array | None
        bias: Array | None
        mask: Array | None
        mask_block: tuple[int, int] | None
        softcap: float | None
        alibi: Array | None
        sinks: Array | None
        q_lengths: Array | None
        kv_lengths: Array | None
        kv_starts: Array | None
        q_segments: Array | None
        kv_segments: Array | None
        q_offsets: Array | None
        kv_offsets: Array | None
        max_q_len: int | None
        max_kv_len: int | None
        page_table: Array | None
        dropout: float
        seed: int | Array | None
        deterministic: bool | None
        backend: str | None
        precise_gradients: bool | None
        batch_invariant: bool | None
        kv_indices: Array | None
        index_block: tuple[int, int] | None
        q_scale: Array | None
        k_scale: Array | None
        v_scale: Array | None
        lookback: Array | None

    class OptionsAndFunctions(Options[Array], total=False):
        score_mod: Callable[..., Any] | None
        mask_mod: Callable[..., Any] | None


def _wrong(name: str, value: object, must_be: str) -> ValueError:
    shown = f"an array of shape {tuple(value.shape)}" if hasattr(value, "shape") else repr(value)
    return ValueError(f"{name} is {shown}, but must be {must_be}")


def not_an_array(name: str, value: object, array_type: Any) -> ValueError:
    kind = getattr(array_type, "__name__", "array")
    return ValueError(f"{name} is of type {type(value).__name__}, but must be {kind}")


def _is_symbolic(value: object) -> bool:
    """Whether a tracer stands in for a number."""
    return type(value).__name__ in ("SymInt", "SymFloat", "SymBool")


def _integer(name: str, value: Any) -> Any:
    if value is None or type(value) is int or _is_symbolic(value):
        return value
    if isinstance(value, bool) or "bool" in str(getattr(value, "dtype", "")):
        raise _wrong(name, value, "an integer")
    try:
        return operator.index(value)
    except TypeError:
        raise _wrong(name, value, "an integer") from None


def _real(name: str, value: Any) -> Any:
    if isinstance(value, float) or _is_symbolic(value):
        return value
    # `training and rate` is a common way to turn dropout off.
    if isinstance(value, numbers.Real) and (not isinstance(value, bool) or (name == "dropout" and not value)):
        return float(value)
    raise _wrong(name, value, "a number")


def _flag(name: str, value: Any) -> bool:
    if isinstance(value, bool):
        return value
    if isinstance(value, numbers.Integral) or type(value).__name__ in ("bool", "bool_", "SymBool"):
        return bool(value)
    raise _wrong(name, value, "True or False")


def _pair(name: str, value: Any) -> tuple[Any, Any]:
    if not isinstance(value, (tuple, list)) or len(value) != 2:
        sides = ", ".join(field.name.removeprefix(f"{name}_") for field in FIELDS if field.keyword == name)
        raise _wrong(name, value, f"({sides}), each an integer or None")
    return _integer(name, value[0]), _integer(name, value[1])


def _seed(name: str, value: Any) -> Any:
    """Generators give unsigned seeds, and the C ABI takes the same bits as a signed one."""
    seed = _integer(name, value)
    return seed - 2**64 if 2**63 <= seed < 2**64 else seed


def _backend(name: str, value: Any) -> str:
    if isinstance(value, str):
        return value
    raise _wrong(name, value, "the name of a back end")


_READERS: dict[str, Callable[[str, Any], Any]] = {
    "integer": _integer,
    "real": _real,
    "flag": _flag,
    "backend": _backend,
}
_KEYWORDS = {field.keyword: DEFAULTS.get(field.keyword) for field in FIELDS if field.keyword}
ARRAY_PLACES = {field.keyword: field.place for field in FIELDS if field.keyword and field.kind == "tensor"}
_SCALARS = {
    field.name: (field.place, _seed if field.name == "seed" else _READERS[field.kind])
    for field in FIELDS
    if field.keyword == field.name and field.kind != "tensor"
}
_PAIR_PLACES = {
    field.keyword: field.place
    for field in reversed(FIELDS)
    if field.keyword not in ("", field.name) and field.kind != "tensor"
}
_NO_ARRAYS = Arrays(None, None)[3:]
_NO_SETTINGS = Settings()[:]


def read_settings(array_type: Any, /, **options: Any) -> Settings:
    """From the options that are not arrays."""
    settings = [*_NO_SETTINGS]
    for name, value in options.items():
        if name not in _KEYWORDS:
            raise TypeError(f"heedful got an unexpected keyword argument {name!r}")
        if value is None and _KEYWORDS[name] is None:
            continue
        if name in _SCALARS:
            place, read = _SCALARS[name]
            settings[place] = read(name, value)
        elif name in _PAIR_PLACES:
            place = _PAIR_PLACES[name]
            settings[place], settings[place + 1] = _pair(name, value)
        else:
            raise not_an_array(name, value, array_type)
    return Settings._make(settings)


def read_options(
    array_type: Any, q: Any, k: Any, v: Any, options: Mapping[str, Any]
) -> tuple[Arrays, Settings]:
    """`array_type` is what isinstance needs to know the framework's arrays. `v` is None for scores."""
    arrays, others = [q, k, v, *_NO_ARRAYS], {}
    for name, value in options.items():
        if name in ARRAY_PLACES and isinstance(value, array_type):
            arrays[ARRAY_PLACES[name]] = value
        else:
            others[name] = value
    settings = read_settings(array_type, **others)
    if not isinstance(q, array_type):
        raise not_an_array("q", q, array_type)
    if not isinstance(k, array_type):
        raise not_an_array("k", k, array_type)
    if v is not None and not isinstance(v, array_type):
        raise not_an_array("v", v, array_type)
    return Arrays._make(arrays), settings


def needs_seed(arrays: Arrays, settings: Settings) -> bool:
    """Whether the front end must draw one from its framework's generator."""
    return bool(settings.dropout > 0) and settings.seed is None and arrays.seeds is None


def known_diagonal(arrays: Arrays, settings: Settings, queries: int, keys: int) -> int | None:
    """How far each query's key position lies beyond its own row, if the host can tell without waiting."""
    if arrays.diagonals is not None or arrays.q_offsets is not arrays.kv_offsets:
        return None
    if settings.diagonal is not None:
        diagonal: int = settings.diagonal
        return diagonal
    if arrays.q_lengths is not arrays.kv_lengths:
        return None
    return keys - queries if arrays.q_lengths is None and arrays.q_offsets is None else 0


def require_values(v: object) -> None:
    if v is None:
        raise ValueError("v is None, but must be an array; scores() gives the weights alone")


def is_wide(out_dtype: object, q_dtype: object, float32: object) -> bool:
    """Whether `out_dtype` asks for fp32 rather than q's dtype."""
    if out_dtype is None or out_dtype == q_dtype:
        return False
    if out_dtype == float32:
        return True
    shown = repr(out_dtype) if isinstance(out_dtype, str) else out_dtype
    raise ValueError(f"out_dtype is {shown}, but must be q's dtype, {q_dtype}, or {float32}")


def lists_options(function: Function) -> Function:
    """Spells out a function's **options for help() and inspect.signature."""
    signature = inspect.signature(function)
    keyword = inspect.Parameter.KEYWORD_ONLY
    options = [inspect.Parameter(name, keyword, default=default) for name, default in _KEYWORDS.items()]
    own = [
        p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD and p.name not in _KEYWORDS
    ]
    parameters = [p.replace(annotation=p.empty) for p in (*own, *options)]
    function.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    return function
