"""The keyword options of every front end, sorted into the fields of the C ABI's problem.

Only Python types are checked here. Values, shapes and dtypes are the core's to judge.
"""

from __future__ import annotations

import inspect
import numbers
import operator
from collections.abc import Callable, Sequence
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


def _not_an_array(arrays: Arrays, culprit: object, array_type: Any) -> ValueError:
    name = next(name for name, array in zip(Arrays._fields, arrays, strict=True) if array is culprit)
    kind = getattr(array_type, "__name__", "array")
    return ValueError(f"{name} is of type {type(culprit).__name__}, but must be {kind}")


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
    if isinstance(value, numbers.Integral) or type(value).__name__ in ("bool", "bool_", "SymBool"):
        return bool(value)
    raise _wrong(name, value, "True or False")


def _pair(name: str, value: Any, must_be: str) -> tuple[Any, Any]:
    if not isinstance(value, (tuple, list)) or len(value) != 2:
        raise _wrong(name, value, must_be)
    return _integer(name, value[0]), _integer(name, value[1])


def _seed(value: Any) -> Any:
    """Generators give unsigned seeds, and the C ABI takes the same bits as a signed one."""
    seed = _integer("seed", value)
    return seed - 2**64 if 2**63 <= seed < 2**64 else seed


def read_options(
    array_type: Any,
    q: Any,
    k: Any,
    v: Any,
    /,
    *,
    scale: Any = None,
    causal: Any = False,
    window: Any = None,
    diagonal: Any = None,
    bias: Any = None,
    mask: Any = None,
    mask_block: Any = None,
    softcap: Any = None,
    alibi: Any = None,
    sinks: Any = None,
    q_lengths: Any = None,
    kv_lengths: Any = None,
    kv_starts: Any = None,
    q_segments: Any = None,
    kv_segments: Any = None,
    q_offsets: Any = None,
    kv_offsets: Any = None,
    max_q_len: Any = None,
    max_kv_len: Any = None,
    page_table: Any = None,
    dropout: Any = 0.0,
    seed: Any = None,
    deterministic: Any = None,
    backend: Any = None,
    **unknown: Any,
) -> tuple[Arrays, Settings]:
    """`array_type` is what isinstance needs to know the framework's arrays. `v` is None for scores."""
    if unknown:  # Python's own error would name this function, which the user never called
        raise TypeError(f"heedful got an unexpected keyword argument {next(iter(unknown))!r}")
    diagonals = seeds = left = right = block_rows = block_keys = None
    if diagonal is not None:
        on_device = isinstance(diagonal, array_type)
        diagonals, diagonal = (diagonal, None) if on_device else (None, _integer("diagonal", diagonal))
    if seed is not None:
        seeds, seed = (seed, None) if isinstance(seed, array_type) else (None, _seed(seed))
    if window is not None:
        left, right = _pair("window", window, "(left, right), each an integer or None")
    if mask_block is not None:
        block_rows, block_keys = _pair("mask_block", mask_block, "(rows, keys)")
    if backend is not None and not isinstance(backend, str):
        raise _wrong("backend", backend, "the name of a back end")
    arrays = Arrays(
        q, k, v, bias, sinks, mask, alibi, diagonals, q_lengths, kv_lengths, kv_starts, q_segments,
        kv_segments, q_offsets, kv_offsets, page_table, seeds,
    )  # fmt: skip
    for array in arrays:
        if array is not None and not isinstance(array, array_type):
            raise _not_an_array(arrays, array, array_type)
    if q is None or k is None:
        raise _not_an_array(arrays, None, array_type)
    settings = Settings(
        None if scale is None else _real("scale", scale),
        None if softcap is None else _real("softcap", softcap),
        causal if isinstance(causal, bool) else _flag("causal", causal),
        left,
        right,
        diagonal,
        block_rows,
        block_keys,
        None if max_q_len is None else _integer("max_q_len", max_q_len),
        None if max_kv_len is None else _integer("max_kv_len", max_kv_len),
        _real("dropout", dropout),
        seed,
        None,
        None,
        None if deterministic is None else _flag("deterministic", deterministic),
        None,
        backend,
    )
    return arrays, settings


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
    options = [p for p in inspect.signature(read_options).parameters.values() if p.kind is p.KEYWORD_ONLY]
    names = {p.name for p in options}
    own = [p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD and p.name not in names]
    parameters = [p.replace(annotation=p.empty) for p in (*own, *options)]
    function.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    return function
