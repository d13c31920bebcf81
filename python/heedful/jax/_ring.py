"""Ring attention: queries stay on their device, while keys and values go round."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp

from heedful import _batch, _shapes
from heedful._options import Arrays, Settings, known_diagonal, lists_options, require_values
from heedful.jax import _arguments
from heedful.jax._attention import merge_operands
from heedful.jax._call import Call, Named, to_arrays, vary, varying_axes
from heedful.jax._gradients import differentiable
from heedful.jax._ring_layout import Ring, RingLayout, Side
from heedful.jax._vmap import run

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from heedful._options import Options

_QUERY_AXIS = {"q": -3, "out": -3, "d_out": -3, "lse": -1, "lse_residual": -1, "d_lse": -1}
_RESULTS = ("out", "lse", "lse_residual")


def _pass_on(ring: Ring, tree: Any) -> Any:
    count = ring.keys.devices
    return jax.lax.ppermute(tree, ring.axis_name, [(rank, (rank + 1) % count) for rank in range(count)])


def _circulate(ring: Ring, operands: Named, visit: Callable[[Any, Named, Any, bool], Any], state: Any) -> Any:
    """state = visit(state, keys and values, their owner's rank, whether they are the last), for each device.

    A step's transfer does not depend on its visit, so XLA can run the two side by side.
    """
    count, rank = ring.keys.devices, jax.lax.axis_index(ring.axis_name)

    def step(carry: Any, hops: jax.Array) -> tuple[Any, None]:
        state, held = carry
        coming = _pass_on(ring, held)
        return (visit(state, held, (rank - hops) % count, False), coming), None

    carry = vary(state, varying_axes(operands)), {name: operands[name] for name in ("k", "v")}
    (state, held), _ = jax.lax.scan(step, carry, jnp.arange(count - 1, dtype=rank.dtype))
    return visit(state, held, (rank + 1) % count, True)


def _pairs(ring: Ring, operands: Named, held: Named, owner: Any, last: bool) -> Iterator[tuple[Any, ...]]:
    """For each pair of chunks: the two pieces, where they start, and the operands of their call."""
    rank = jax.lax.axis_index(ring.axis_name)
    for i, j in ring.pairs:
        starts = ring.queries.start(rank, i), ring.keys.start(owner, j)
        local = ring.in_chunks(operands, starts, _batch.batch_rank(to_arrays(operands)))
        local |= {name: ring.keys.cut(array)[j] for name, array in held.items()}
        for name, axis in _QUERY_AXIS.items():
            if name in operands:
                local[name] = ring.queries.cut(operands[name], axis)[i]
        if "sinks" in operands and last and j == 0:
            local["sinks"] = operands["sinks"]
        yield i, j, starts, local


def _call(ring: Ring, target: str, results: tuple[str, ...]) -> Call:
    return Call(target, results, ring.settings._replace(diagonal=None), wide=results)


def _accumulator(shape: tuple[int, ...], like: jax.Array, value: float = 0) -> jax.Array:
    return jnp.full(shape, value, jnp.float64 if like.dtype == jnp.float64 else jnp.float32)


def _merge(parts: list[Named]) -> Named:
    """Merges relative to the largest lse, since beside a huge logit fp32 has no room for a row's sum."""
    top = functools.reduce(jnp.maximum, (part["lse"] for part in parts))
    top = jnp.where(jnp.isneginf(top), 0, top)
    lses = [(part["lse"] - top) + part["lse_residual"] for part in parts]
    merged = run(Call("merge", ("out", "lse")), merge_operands([part["out"] for part in parts], lses))
    lse = top + merged["lse"]
    residual = jnp.where(jnp.isfinite(lse), (top - lse) + merged["lse"], 0)
    return {"out": merged["out"], "lse": lse, "lse_residual": residual}


def _forward(ring: Ring, out_dtype: Any, operands: Named, for_backward: bool) -> Named:
    def visit(merged: list[Named], held: Named, owner: Any, last: bool) -> list[Named]:
        parts = [[part] for part in merged]
        for i, _, _, local in _pairs(ring, operands, held, owner, last):
            parts[i].append(run(_call(ring, "forward", _RESULTS), local))
        return [_merge(own) for own in parts]

    q = ring.queries.cut(operands["q"])[0]
    nothing = {
        "out": _accumulator(_shapes.out_shape(q.shape, operands["v"].shape), q),
        "lse": _accumulator(_shapes.lse_shape(q.shape), q, -jnp.inf),
        "lse_residual": _accumulator(_shapes.lse_shape(q.shape), q),
    }
    merged = _circulate(ring, operands, visit, [nothing] * ring.queries.pieces)
    names = _RESULTS if for_backward else ("out", "lse")
    results = {name: jnp.concatenate([piece[name] for piece in merged], _QUERY_AXIS[name]) for name in names}
    return results | {"out": results["out"].astype(out_dtype)}


def _backward(ring: Ring, operands: Named, wanted: tuple[str, ...]) -> Named:
    """Each pair's gradients come from the merged out and lse. Those of k and v follow k and v round."""
    sides = {"d_q": ring.queries, "d_k": ring.keys, "d_v": ring.keys}

    def pass_on_keys(sums: dict[str, Any]) -> dict[str, Any]:
        arrived: dict[str, Any] = _pass_on(
            ring, {name: sums[name] for name in ("d_k", "d_v") if name in sums}
        )
        return sums | arrived

    def visit(sums: dict[str, Any], held: Named, owner: Any, last: bool) -> dict[str, Any]:
        sums = {name: list(x) if name in sides else x for name, x in pass_on_keys(sums).items()}
        for i, j, starts, local in _pairs(ring, operands, held, owner, last):
            names = tuple(name for name in wanted if name[2:] in local)
            if "d_bias" in names and "d_lse" not in local and local["bias"].shape[-1] == 1:
                # Without d_lse, the core takes these keys for a whole row, where such a bias has no gradient.
                local["d_lse"] = jnp.zeros_like(local["lse"])
            for name, term in (run(_call(ring, "backward", names), local) if names else {}).items():
                if name in sides:
                    sums[name][i if name == "d_q" else j] += term
                else:
                    corner, shape = ring.window(name[2:], sums[name], starts)
                    term += jax.lax.dynamic_slice(sums[name], corner, shape)
                    sums[name] = jax.lax.dynamic_update_slice(sums[name], term, corner)
        return sums

    zeros: dict[str, Any] = {
        name: _accumulator(operands[name[2:]].shape, operands[name[2:]]) for name in wanted
    }
    zeros |= {name: side.cut(zeros[name]) for name, side in sides.items() if name in wanted}
    sums = pass_on_keys(_circulate(ring, operands, visit, zeros))
    sums |= {name: jnp.concatenate(sums[name], -3) for name in sides if name in wanted}
    return {name: sums[name].astype(operands[name[2:]].dtype) for name in wanted}


def _visible_pairs(queries: Side, keys: Side, arrays: Arrays, settings: Settings) -> tuple[Any, ...]:
    """Leaves out the early queries with the late keys, where no device's could see any device's."""
    pairs = tuple(itertools.product(range(queries.pieces), range(keys.pieces)))
    right = 0 if settings.causal else settings.window_right
    diagonal = known_diagonal(arrays, settings, queries.length, keys.length)
    if len(pairs) < 4 or right is None or diagonal is None:
        return pairs
    hidden = queries.padded_length // 2 + diagonal + right <= keys.padded_length // 2
    return tuple(pair for pair in pairs if not (hidden and pair == (0, 1)))


def _validate(queries: Side, keys: Side, arrays: Arrays, settings: Settings) -> None:
    def whole(array: jax.Array, side: Side) -> Any:
        return jax.ShapeDtypeStruct((*array.shape[:-3], side.length, *array.shape[-2:]), array.dtype)

    if arrays.page_table is not None:
        raise ValueError("page_table is given, but a ring cannot split a pool of pages")
    if (arrays.q_offsets is None) != (arrays.kv_offsets is None):
        raise ValueError("a ring needs both q_offsets and kv_offsets, or neither")
    if arrays.q_offsets is not None and (arrays.bias is not None or arrays.mask is not None):
        raise ValueError("a ring cannot split a bias or mask by offsets; give the documents as segments")
    q, k, v = whole(arrays.q, queries), whole(arrays.k, keys), whole(arrays.v, keys)
    _arguments.validate(arrays._replace(q=q, k=k, v=v), settings)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _attend(arrays: Arrays, ring: Ring, out_dtype: Any) -> Named:
    operands, settings = _arguments.to_operands(arrays, ring.settings)
    ring = ring._replace(settings=settings)
    operands = vary(ring.padded(operands), varying_axes(jax.lax.axis_index(ring.axis_name)))
    forward, backward = functools.partial(_forward, ring, out_dtype), functools.partial(_backward, ring)
    return differentiable(forward, backward, operands)


@lists_options
def ring_attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    *,
    axis_name: Any,
    layout: RingLayout | None = None,
    kv_layout: RingLayout | None = None,
    out_dtype: Any = None,
    return_lse: bool = False,
    **options: Unpack[Options[jax.Array]],
) -> Any:
    """attention() over a sequence that shard_map has split along `axis_name`.

    q, k, v and the results are this device's rows: those of `layout`, or without one, an even share in order.
    `kv_layout` is for keys of another length. The options speak of the whole sequence, in its own order.
    """
    require_values(v)
    arrays, settings = _arguments.read(q, k, v, dict(options))
    if min(arrays.q.ndim, arrays.k.ndim, arrays.v.ndim) < 3:
        _arguments.validate(arrays, settings)
    devices = jax.lax.axis_size(axis_name)
    queries = Side.of("q", arrays.q, layout, devices)
    keys = Side.of("kv", arrays.k, kv_layout or layout, devices)
    if arrays.v.shape[-3] != arrays.k.shape[-3]:
        raise ValueError(f"v has {arrays.v.shape[-3]} rows, but must have k's {arrays.k.shape[-3]}")
    _validate(queries, keys, arrays, settings)
    ring = Ring(axis_name, queries, keys, settings, _visible_pairs(queries, keys, arrays, settings))
    results = _attend(
        arrays, ring, jnp.float32 if _arguments.wants_fp32(out_dtype, arrays.q) else arrays.q.dtype
    )
    return (results["out"], results["lse"]) if return_lse else results["out"]
