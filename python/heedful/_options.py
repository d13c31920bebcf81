"""The keyword options of every front end, sorted into the fields of the C ABI's problem.

Only Python types are checked here. Values, shapes and dtypes are the core's to judge.
"""

from __future__ import annotations

import inspect
import numbers
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

Array = TypeVar("Array")
Function = TypeVar("Function", bound=Callable[..., Any])

if TYPE_CHECKING:
    from typing_extensions import TypedDict

    class Options(TypedDict, Generic[Array], total=False):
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


class Arrays(NamedTuple):
    """The arrays of a problem, or None. The native module reads them by position."""

    q: Any
    k: Any
    v: Any = None
    bias: Any = None
    sinks: Any = None
    mask: Any = None
    alibi: Any = None
    diagonals: Any = None
    q_lengths: Any = None
    kv_lengths: Any = None
    kv_starts: Any = None
    q_segments: Any = None
    kv_segments: Any = None
    q_offsets: Any = None
    kv_offsets: Any = None
    page_table: Any = None
    seeds: Any = None
    dropout_origins: Any = None


DIFFERENTIABLE = Arrays._fields[:5]


class Settings(NamedTuple):
    """The rest of a problem; hashable. The native module reads it by position."""

    scale: float | None = None
    softcap: float | None = None
    causal: bool = False
    window_left: int | None = None
    window_right: int | None = None
    diagonal: int | None = None
    mask_block_rows: int | None = None
    mask_block_keys: int | None = None
    max_q_len: int | None = None
    max_kv_len: int | None = None
    dropout: float = 0.0
    seed: int | None = None
    dropout_origin: Sequence[int] | None = None  # sequence, head, query, key
    dropout_steps: Sequence[int] | None = None  # one for each batch axis, then the head's
    deterministic: bool | None = None  # None leaves it to the framework, as for allow_tf32
    allow_tf32: bool | None = None
    backend: str | None = None


def split_arguments(arguments: Sequence[Any]) -> tuple[Arrays, Settings, Sequence[Any]]:
    """Undoes (*arrays, *settings, *rest)."""
    middle = len(Arrays._fields)
    end = middle + len(Settings._fields)
    return Arrays._make(arguments[:middle]), Settings._make(arguments[middle:end]), arguments[end:]


def _wrong(name: str, value: object, must_be: str) -> ValueError:
    shown = f"an array of shape {tuple(value.shape)}" if hasattr(value, "shape") else repr(value)
    return ValueError(f"{name} is {shown}, but must be {must_be}")


def _not_an_array(name: str, value: object, array_type: Any) -> ValueError:
    kind = getattr(array_type, "__name__", "array")
    return ValueError(f"{name} is of type {type(value).__name__}, but must be {kind}")


def _is_symbolic(value: object) -> bool:
    """Whether a tracer stands in for a number."""
    return type(value).__name__ in ("SymInt", "SymFloat", "SymBool")


def _integer(name: str, value: Any) -> Any:
    if isinstance(value, bool):
        raise _wrong(name, value, "an integer")
    if value is None or isinstance(value, int) or _is_symbolic(value):
        return value
    try:
        return operator.index(value)
    except TypeError:
        raise _wrong(name, value, "an integer") from None


def _real(name: str, value: Any) -> Any:
    if isinstance(value, float) or _is_symbolic(value):
        return value
    if isinstance(value, numbers.Real):
        return float(value)
    raise _wrong(name, value, "a number")


def _flag(name: str, value: Any) -> bool:
    if isinstance(value, bool):
        return value
    if isinstance(value, numbers.Integral) or type(value).__name__ in ("bool", "bool_", "SymBool"):
        return bool(value)
    raise _wrong(name, value, "True or False")


def _pair(name: str, value: Any, must_be: str) -> tuple[Any, Any]:
    if not isinstance(value, (tuple, list)) or len(value) != 2:
        raise _wrong(name, value, must_be)
    return _integer(name, value[0]), _integer(name, value[1])


def _seed(name: str, value: Any) -> Any:
    """Generators give unsigned seeds, and the C ABI takes the same bits as a signed one."""
    seed = _integer(name, value)
    return seed - 2**64 if 2**63 <= seed < 2**64 else seed


def _backend(name: str, value: Any) -> str:
    if isinstance(value, str):
        return value
    raise _wrong(name, value, "the name of a back end")


# Every option and its default, in the order that help() shows.
_DEFAULTS = dict.fromkeys(
    (
        "scale", "causal", "window", "diagonal", "bias", "mask", "mask_block", "softcap", "alibi", "sinks",
        "q_lengths", "kv_lengths", "kv_starts", "q_segments", "kv_segments", "q_offsets", "kv_offsets",
        "max_q_len", "max_kv_len", "page_table", "dropout", "seed", "deterministic", "backend",
    )
) | {"causal": False, "dropout": 0.0}  # fmt: skip

_ARRAY_PLACES = {name: place for place, name in enumerate(Arrays._fields) if name in _DEFAULTS} | {
    "diagonal": Arrays._fields.index("diagonals"),
    "seed": Arrays._fields.index("seeds"),
}
# A setting's place, its usual type, and what reads it.
_SCALARS: dict[str, tuple[int, type, Callable[[str, Any], Any]]] = {
    name: (Settings._fields.index(name), usual_type, read)
    for name, usual_type, read in (
        ("scale", float, _real),
        ("softcap", float, _real),
        ("causal", bool, _flag),
        ("diagonal", int, _integer),
        ("max_q_len", int, _integer),
        ("max_kv_len", int, _integer),
        ("dropout", float, _real),
        ("seed", int, _seed),
        ("deterministic", bool, _flag),
        ("backend", str, _backend),
    )
}
_PAIRS = {
    "window": (Settings._fields.index("window_left"), "(left, right), each an integer or None"),
    "mask_block": (Settings._fields.index("mask_block_rows"), "(rows, keys)"),
}
_NO_ARRAYS = Arrays(None, None)[3:]
_NO_SETTINGS: tuple[Any, ...] = Settings()[:]


def read_options(
    array_type: Any, q: Any, k: Any, v: Any, options: Mapping[str, Any]
) -> tuple[Arrays, Settings]:
    """`array_type` is what isinstance needs to know the framework's arrays. `v` is None for scores."""
    arrays, settings = [q, k, v, *_NO_ARRAYS], [*_NO_SETTINGS]
    for name, value in options.items():
        if name not in _DEFAULTS:
            raise TypeError(f"heedful got an unexpected keyword argument {name!r}")
        if value is None and _DEFAULTS[name] is None:
            continue
        if name in _ARRAY_PLACES and isinstance(value, array_type):
            arrays[_ARRAY_PLACES[name]] = value
        elif name in _SCALARS:
            place, _, read = _SCALARS[name]
            settings[place] = read(name, value)
        elif name in _PAIRS:
            place, must_be = _PAIRS[name]
            settings[place], settings[place + 1] = _pair(name, value, must_be)
        else:
            raise _not_an_array(name, value, array_type)
    if not isinstance(q, array_type):
        raise _not_an_array("q", q, array_type)
    if not isinstance(k, array_type):
        raise _not_an_array("k", k, array_type)
    if v is not None and not isinstance(v, array_type):
        raise _not_an_array("v", v, array_type)
    return Arrays._make(arrays), Settings._make(settings)


def usual_places() -> dict[str, tuple[object, int | None, int | None, type | None]]:
    """The same tables, for _native.UsualOptions."""
    settings: dict[str, tuple[int | None, type | None]] = {name: row[:2] for name, row in _SCALARS.items()}
    settings |= {name: (place, tuple) for name, (place, _) in _PAIRS.items()}
    return {
        name: (default, _ARRAY_PLACES.get(name), *settings.get(name, (None, None)))
        for name, default in _DEFAULTS.items()
    }


def needs_seed(arrays: Arrays, settings: Settings) -> bool:
    """Whether the front end must draw one from its framework's generator."""
    return settings.dropout > 0 and settings.seed is None and arrays.seeds is None


def known_diagonal(arrays: Arrays, settings: Settings, queries: int, keys: int) -> int | None:
    """How far each query's key position lies beyond its own row, if the host can tell without waiting."""
    if arrays.diagonals is not None or arrays.q_offsets is not arrays.kv_offsets:
        return None
    if settings.diagonal is not None:
        return settings.diagonal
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
    options = [inspect.Parameter(name, keyword, default=default) for name, default in _DEFAULTS.items()]
    own = [
        p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD and p.name not in _DEFAULTS
    ]
    parameters = [p.replace(annotation=p.empty) for p in (*own, *options)]
    function.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    return function
