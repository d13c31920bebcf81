"""The native functions: attention, scores, merge and explain."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any, Literal, overload

import jax

from heedful import _abi, _batch, _native, _shapes
from heedful._explanation import Explanation
from heedful._options import Arrays, Settings, lists_options, require_values
from heedful.jax import _arguments
from heedful.jax._call import Call, Named
from heedful.jax._gradients import differentiable
from heedful.jax._vmap import run

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from heedful._options import Options


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def attend(arrays: Arrays, settings: Settings, wide: bool, heads_first: bool) -> tuple[jax.Array, jax.Array]:
    """With `heads_first`, the kernels get (B, H, T, D) arrays, so that the caller's transposes cancel out."""
    require_values(arrays.v)
    _arguments.validate(arrays, settings)
    operands, settings = _arguments.to_operands(arrays, settings)

    def forward(operands: Named, for_backward: bool) -> Named:
        results = ("out", "lse", "lse_residual") if for_backward else ("out", "lse")
        return run(Call("forward", results, settings, ("out",) if wide else (), heads_first), operands)

    def backward(operands: Named, wanted: tuple[str, ...]) -> Named:
        return run(Call("backward", wanted, settings, (), heads_first), operands)

    results = differentiable(forward, backward, operands)
    return results["out"], results["lse"]


@overload
def attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    *,
    out_dtype: Any = None,
    return_lse: Literal[False] = False,
    **options: Unpack[Options[jax.Array]],
) -> jax.Array: ...
@overload
def attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    *,
    out_dtype: Any = None,
    return_lse: Literal[True],
    **options: Unpack[Options[jax.Array]],
) -> tuple[jax.Array, jax.Array]: ...
@lists_options
def attention(
    q: Any, k: Any, v: Any, *, out_dtype: Any = None, return_lse: bool = False, **options: Any
) -> Any:
    """Attention of q (B, T, H, D) over k (B, S, Hk, D) and v (B, S, Hk, Dv).

    Returns out (B, T, H, Dv), or with `return_lse` (out, lse), where lse is (B, H, T). docs/contract.md
    explains the options. Dropout needs a `seed`: a key or an integer.
    """
    arrays, settings = _arguments.read(q, k, v, options)
    out, lse = attend(arrays, settings, _arguments.wants_fp32(out_dtype, arrays.q), False)
    return (out, lse) if return_lse else out


@functools.partial(jax.jit, static_argnums=(1, 2))
def _weigh(arrays: Arrays, settings: Settings, wide: bool) -> jax.Array:
    _arguments.validate(arrays, settings)
    operands, settings = _arguments.to_operands(arrays, settings)
    forward = Call("scores", ("weights",), settings, ("weights",) if wide else ())
    return differentiable(
        lambda operands, _: run(forward, operands),
        lambda operands, wanted: run(Call("scores_backward", wanted, settings), operands),
        operands,
    )["weights"]


@lists_options
def scores(
    q: jax.Array, k: jax.Array, *, out_dtype: Any = None, **options: Unpack[Options[jax.Array]]
) -> jax.Array:
    """The attention weights after dropout, (B, H, T, S). For packed sequences T and S are the two maxima."""
    arrays, settings = _arguments.read(q, k, None, dict(options))
    try:
        settings = _shapes.with_packed_sizes(arrays, settings)
    except jax.errors.ConcretizationTypeError:
        raise ValueError(
            "the offsets are traced, so max_q_len and max_kv_len must be given: they size the weights"
        ) from None
    weights: jax.Array = _weigh(arrays, settings, _arguments.wants_fp32(out_dtype, arrays.q))
    return weights


def merge_operands(outs: list[jax.Array], lses: list[jax.Array]) -> Named:
    return {f"outs.{i}": out for i, out in enumerate(outs)} | {f"lses.{i}": lse for i, lse in enumerate(lses)}


@jax.jit
def _merge(outs: list[jax.Array], lses: list[jax.Array]) -> tuple[jax.Array, jax.Array]:
    layouts = [[_arguments.describe(name, x) for x in xs] for name, xs in (("outs", outs), ("lses", lses))]
    _native.merge(layouts[0], layouts[1], (layouts[0][0], layouts[1][0], None), (_abi.MEASURE, None, None, 0))
    parts = merge_operands(outs, lses)
    backward = Call("merge_backward", tuple(f"d_{name}" for name in parts))
    results = differentiable(
        lambda operands, _: run(Call("merge", ("out", "lse")), operands),
        lambda operands, _: run(backward, operands),
        parts,
    )
    return results["out"], results["lse"]


def merge(outs: Any, lses: Any) -> tuple[jax.Array, jax.Array]:
    """(out, lse) over the union of disjoint key sets, from those of each set. Give sinks to one set only."""
    return _batch.fold_merge(
        _merge, jax.Array, map(_arguments.as_array, outs), map(_arguments.as_array, lses)
    )


def _device_of(array: jax.Array) -> int:
    devices = (
        jax.local_devices() if isinstance(array, jax.core.Tracer) else array.sharding.addressable_devices
    )
    device = min(devices, key=lambda device: device.id)
    return _abi.CPU if device.platform == "cpu" else int(device.local_hardware_id)


@lists_options
def explain(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    *,
    out_dtype: Any = None,
    return_lse: bool = False,
    **options: Unpack[Options[jax.Array]],
) -> Explanation:
    """Which back end attention() would run on q's device, or while tracing on the default one, and why."""
    require_values(v)
    arrays, settings = _arguments.read(q, k, v, dict(options))
    describe = functools.partial(_arguments.describe, device=_device_of(arrays.q))
    wide = _arguments.wants_fp32(out_dtype, arrays.q)
    return _abi.explain(*_arguments.folded_types(arrays, settings), describe, wide, ())
