"""Stand-ins for jax.nn.dot_product_attention and for Flax's attention_fn."""

from typing import Any

import jax
import jax.numpy as jnp

from heedful.jax import _arguments
from heedful.jax._attention import attend, attention, scores


def with_rank(array: Any, rank: int) -> Any:
    """Adds the leading axes that broadcasting would."""
    if array is None:
        return None
    array = jnp.asarray(array)
    return array[(None,) * (rank - array.ndim)]


def as_bias(bias: Any, q: jax.Array) -> Any:
    bias = with_rank(bias, q.ndim)
    if bias is None or bias.dtype in (q.dtype, jnp.float32):
        return bias
    return bias.astype(jnp.promote_types(q.dtype, jnp.float32))


def _clipped(lengths: Any, most: int) -> Any:
    return None if lengths is None else jnp.clip(jnp.asarray(lengths), 0, most)


def dot_product_attention(
    query: Any,
    key: Any,
    value: Any,
    bias: Any = None,
    mask: Any = None,
    *,
    scale: Any = None,
    is_causal: bool = False,
    query_seq_lengths: Any = None,
    key_value_seq_lengths: Any = None,
    local_window_size: int | tuple[int, int] | None = None,
    implementation: str | None = None,
    return_residual: bool = False,
) -> Any:
    """jax.nn.dot_product_attention on heedful's kernels, which stand in for either `implementation`.

    A row that sees no key gives zeros, not the mean of the values. docs/jax.md lists the differences.
    """
    if implementation not in (None, "xla", "cudnn"):
        raise ValueError(f"implementation is {implementation!r}, but must be None, 'xla' or 'cudnn'")
    shape = jnp.shape(query)
    q, k, v = (with_rank(array, 4) for array in (query, key, value))
    if isinstance(scale, jax.core.Tracer):
        q, scale = (q * scale).astype(q.dtype), 1.0
    window = (local_window_size,) * 2 if isinstance(local_window_size, int) else local_window_size
    out, lse = attention(
        q,
        k,
        v,
        scale=None if scale is None else float(scale),
        causal=is_causal,
        window=window,  # type: ignore[arg-type]
        diagonal=0,
        bias=as_bias(bias, q),
        mask=with_rank(mask, q.ndim),
        q_lengths=_clipped(query_seq_lengths, q.shape[-3]),
        kv_lengths=_clipped(key_value_seq_lengths, k.shape[-3]),
        return_lse=True,
    )
    out = out.reshape(*shape[:-1], v.shape[-1])
    if not return_residual:
        return out
    return out, jax.lax.stop_gradient(lse).swapaxes(-1, -2).astype(q.dtype).reshape(shape[:-1])


def _sow(module: Any, weights: jax.Array) -> None:
    from flax import nnx

    module.sow(
        nnx.Intermediate if isinstance(module, nnx.Module) else "intermediates", "attention_weights", weights
    )


def flax_attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    bias: jax.Array | None = None,
    mask: jax.Array | None = None,
    broadcast_dropout: bool = True,
    dropout_rng: jax.Array | None = None,
    dropout_rate: float = 0.0,
    deterministic: bool = False,
    dtype: Any = None,
    precision: Any = None,
    module: Any = None,
    force_fp32_for_softmax: bool = False,
    qk_attn_weights_einsum: Any = None,
    attn_weights_value_einsum: Any = None,
    is_causal: bool = False,
) -> jax.Array:
    """An `attention_fn` for the multi-head attention of Linen and of NNX. The softmax is always in fp32."""
    # Linen passes only what the signature names, so leaving these two out would ignore them.
    if qk_attn_weights_einsum is not None or attn_weights_value_einsum is not None:
        raise ValueError(
            "qk_attn_weights_einsum and attn_weights_value_einsum cannot be fused, and must be None"
        )
    dtype = jnp.result_type(query, key, value) if dtype is None else dtype
    q, k, v = (jnp.asarray(array, dtype) for array in (query, key, value))
    options: dict[str, Any] = {"causal": is_causal, "diagonal": 0, "bias": as_bias(bias, q)}
    if mask is not None:
        options["mask"] = with_rank(mask, q.ndim).astype(bool)
    if module is not None:
        _sow(module, scores(q, k, **options))
    if dropout_rate > 0 and not deterministic:
        if dropout_rng is None:
            raise ValueError(f"dropout_rate is {dropout_rate}, so dropout_rng must be given")
        options |= {"dropout": dropout_rate, "seed": dropout_rng}
    arrays, settings = _arguments.read(q, k, v, options)
    if precision is not None:
        each = precision if isinstance(precision, tuple) else (precision,)
        settings = settings._replace(allow_tf32=all(map(_arguments.allows_tf32, each)))
    if broadcast_dropout:
        settings = settings._replace(dropout_steps=(0,) * (q.ndim - 2))
    out: jax.Array = attend(arrays, settings, False, False)[0]
    return out
