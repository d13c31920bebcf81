"""The caller's arguments as the operands and settings of a call, checked while tracing."""

from __future__ import annotations

import os
import re
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from heedful import _abi, _batch, _native
from heedful._options import Arrays, Settings, is_wide, needs_seed, read_options
from heedful.jax._call import Named, to_named

_DETERMINISM_FLAG = re.compile(
    r"--xla_gpu_(deterministic|exclude_nondeterministic)_ops(=(true|1))?(\s|$)", re.I
)
_TF32_OR_LESS = ("default", "fastest", "bfloat16", "high", "bfloat16_3x", "tensorfloat32", "tf32_tf32_f32")


def allows_tf32(precision: Any) -> bool:
    """Whether the caller chose one of JAX's precisions that rounds fp32 products. None chooses nothing."""
    return str(getattr(precision, "name", precision)).lower() in _TF32_OR_LESS


def as_array(value: Any) -> Any:
    if np.ma.isMaskedArray(value):
        raise ValueError("an argument is a masked array, whose mask would be ignored; use the option mask")
    return jnp.asarray(value) if isinstance(value, np.ndarray) else value


def describe(name: str, array: Any, device: int = _abi.CPU) -> _abi.Layout:
    dtype = _abi.DTYPES.get(array.dtype.name)
    if dtype is None:
        raise _abi.dtype_error(name, array.dtype)
    return _abi.compact(array.shape, dtype, device)


def _seed(seed: Any) -> Any:
    """A key becomes an integer. A number becomes an array if it fits, so that a new one compiles nothing."""
    if type(seed) is int and -(2**31) <= seed < 2**31:
        return jnp.asarray(seed, jnp.int32)
    if not isinstance(seed, jax.Array):
        return seed
    if seed.dtype == jnp.uint32 and seed.ndim > 0:
        seed = jax.random.wrap_key_data(seed)
    if jax.dtypes.issubdtype(seed.dtype, jax.dtypes.prng_key):

        def draw(key: jax.Array) -> jax.Array:
            return jax.random.bits(key, (), jnp.uint32)

        for _ in seed.shape:
            draw = jax.vmap(draw)
        seed = draw(seed)
    return jax.lax.bitcast_convert_type(seed, jnp.int32) if seed.dtype == jnp.uint32 else seed


def read(q: Any, k: Any, v: Any, options: dict[str, Any]) -> tuple[Arrays, Settings]:
    options = {name: as_array(value) for name, value in options.items()}
    options["seed"] = _seed(options.get("seed"))
    arrays, settings = read_options(jax.Array, as_array(q), as_array(k), as_array(v), options)
    if settings.deterministic is None:
        deterministic = _DETERMINISM_FLAG.search(os.environ.get("XLA_FLAGS", "")) is not None
        settings = settings._replace(deterministic=deterministic)
    precision = jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]
    return arrays, settings._replace(allow_tf32=allows_tf32(precision))


def wants_fp32(out_dtype: Any, q: jax.Array) -> bool:
    return is_wide(None if out_dtype is None else jnp.dtype(out_dtype), q.dtype, jnp.dtype(jnp.float32))


def folded_types(arrays: Arrays, settings: Settings) -> tuple[Arrays, Settings]:
    """The shapes and settings of the problem that the C ABI will get."""
    if _batch.batch_rank(arrays) <= 2:
        return arrays, settings
    found = []

    def fold(arrays: Arrays) -> Arrays:
        folded, folded_settings = _batch.first_folded(jnp, arrays, settings)
        found.append(folded_settings)
        return folded

    types = jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype), arrays)
    return jax.eval_shape(fold, types), found[0]


def validate(arrays: Arrays, settings: Settings) -> None:
    _native.Problem(*folded_types(arrays, settings), describe).validate()
    if needs_seed(arrays, settings):
        raise ValueError(f"dropout is {settings.dropout}, so a seed must be given: a key or an integer")


def to_operands(arrays: Arrays, settings: Settings) -> tuple[Named, Settings]:
    """Gives each option its batch axes, and fixes the dropout mask before anything splits the batch."""
    operands = to_named(arrays)
    for name in ("sinks", "alibi", "diagonals", "seeds"):
        if name in operands and not _batch.has_batch_axes(arrays, name):
            operands[name] = operands[name][(None,) * _batch.batch_rank(arrays)]
    steps = tuple(_batch.dropout_steps(arrays, settings)) if settings.dropout else None
    return operands, settings._replace(dropout_steps=steps)
