"""A call under JAX's transformations. vmap gives it one more batch axis."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap

from heedful.jax._call import LIKE_LSE, LIKE_Q, Call, Named, kind_of, shared, vary, varying_axes
from heedful.jax._sharding import run_sharded

# These must have the whole batch. The others are read in place, at a stride of 0.
_EXPANDED = (*LIKE_Q, *LIKE_LSE, "d_weights")


def _with_one_pool(operands: Named, mapped: dict[str, bool], size: int) -> Named:
    """Joins mapped pools of pages end to end."""
    pools = {
        name: operands[name]
        if mapped[name]
        else jnp.broadcast_to(operands[name], (size, *operands[name].shape))
        for name in ("k", "v")
        if name in operands
    }
    table, pages = operands["page_table"], pools["k"].shape[1]
    firsts = (jnp.arange(size, dtype=table.dtype) * pages).reshape(size, *[1] * (table.ndim - 1))
    table = jnp.where((table >= 0) & (table < pages), table + firsts, -1)
    joined = {name: pool.reshape(size * pages, *pool.shape[2:]) for name, pool in pools.items()}
    return operands | joined | {"page_table": table}


def _run_mapped(call: Call, operands: Named, mapped: dict[str, bool], size: int) -> Named:
    if mapped.get("dropout_origins"):
        varying = {name: array for name, array in operands.items() if mapped[name]}
        results: Named = jax.lax.map(lambda part: run(call, operands | part), varying)
        return results

    def with_axis(name: str, array: jax.Array) -> jax.Array:
        if mapped[name] or name in shared(operands):
            return array
        return jnp.broadcast_to(array, (size if kind_of(name) in _EXPANDED else 1, *array.shape))

    operands = {name: with_axis(name, array) for name, array in operands.items()}
    if "page_table" in operands and (mapped["k"] or mapped.get("v")):
        operands = _with_one_pool(operands, mapped, size)
    settings = call.settings
    if settings.dropout_steps is not None:
        # As with jax.random, the masks differ only if the seed is mapped.
        settings = settings._replace(dropout_steps=(0, *settings.dropout_steps))
    return run(call._replace(settings=settings, mapped=call.mapped + 1), operands)


def run(call: Call, operands: Named) -> Named:
    @custom_vmap
    def mappable(operands: Named) -> Named:
        return run_sharded(call, operands)

    @mappable.def_vmap
    def _(size: int, mapped: Any, operands: Named) -> tuple[Named, dict[str, bool]]:
        results = _run_mapped(call, operands, mapped[0], size)
        return results, dict.fromkeys(results, True)

    @jax.custom_jvp
    def guarded(operands: Named) -> Any:
        axes = varying_axes(operands)
        return vary(mappable(vary(operands, axes)), axes)

    @guarded.defjvp
    def _(*_: Any) -> Any:
        raise NotImplementedError("heedful's attention has first derivatives only, in reverse mode")

    results: Named = guarded(operands)
    return results
