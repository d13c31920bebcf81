"""One pass of the C ABI as JAX sees it: named operands in, named results out, and a static description.

The names are those of the ABI's fields; a part of a merge is like "outs.0". Every operand starts with all the
batch axes, any of which an option may have as 1, except for those that `shared` names.
"""

from __future__ import annotations

from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

from heedful import _shapes
from heedful._options import Arrays, Settings

Named: TypeAlias = dict[str, jax.Array]

LIKE_Q = ("q", "out", "d_out", "d_q", "outs", "d_outs")
LIKE_K = ("k", "v", "d_k", "d_v")
LIKE_LSE = ("lse", "lse_residual", "d_lse", "lses", "d_lses")
LIKE_SCORES = ("bias", "mask", "d_bias", "weights", "d_weights")
LIKE_SINKS = ("sinks", "alibi", "d_sinks")


class Call(NamedTuple):
    target: str
    results: tuple[str, ...]
    settings: Settings = Settings()
    wide: tuple[str, ...] = ()  # the results to give in at least fp32
    heads_first: bool = False  # q, k, v and their like lie in memory as (B, H, T, D)
    mapped: int = 0  # leading axes that vmap added; a gradient is not summed over these


def kind_of(name: str) -> str:
    return name.partition(".")[0]


def leader(operands: Named) -> str:
    """The operand whose batch axes and heads are those of the call."""
    return "q" if "q" in operands else "outs.0"


def to_named(arrays: Arrays) -> Named:
    return {name: array for name, array in arrays._asdict().items() if array is not None}


def to_arrays(operands: Named) -> Arrays:
    return Arrays._make(operands.get(name) for name in Arrays._fields)


def shared(operands: Named) -> tuple[str, ...]:
    """The operands that have no batch axes."""
    return ("dropout_origins", "k", "v") if "page_table" in operands else ("dropout_origins",)


def _result_shape(call: Call, operands: Named, name: str) -> tuple[int, ...]:
    lead = operands[leader(operands)].shape
    if name.startswith("d_"):
        return (*lead[: call.mapped], *operands[name[2:]].shape[call.mapped :])
    if name == "weights":
        return _shapes.weights_shape(to_arrays(operands), call.settings)
    if name == "out":
        return _shapes.out_shape(lead, operands["v"].shape if "v" in operands else lead)
    return _shapes.lse_shape(lead)


def result_types(call: Call, operands: Named) -> dict[str, Any]:
    types = {}
    for name in call.results:
        dtype = operands[name[2:] if name.startswith("d_") else leader(operands)].dtype
        if (name in call.wide or name in LIKE_LSE) and dtype.itemsize < 4:
            dtype = jnp.dtype(jnp.float32)
        types[name] = jax.ShapeDtypeStruct(_result_shape(call, operands, name), dtype)
    return types


def varying_axes(tree: Any) -> frozenset[Any]:
    """The axes of shard_map over which any of the arrays differs from device to device."""
    return frozenset().union(*(jax.typeof(x).manual_axis_type.varying for x in jax.tree.leaves(tree)))


def vary(tree: Any, axes: frozenset[Any]) -> Any:
    """Marks the arrays as varying. The gradient of one that was not is thereby summed over the devices."""

    def cast(array: jax.Array) -> Any:
        missing = tuple(sorted(axes - varying_axes(array)))
        return jax.lax.pcast(array, missing, to="varying") if missing else array

    return jax.tree.map(cast, tree)
