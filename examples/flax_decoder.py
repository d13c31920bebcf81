"""Trains a small Flax decoder on the source of Python's own library, once for each kind of attention.

The copies start from the same weights and take turns on the same batches, so their losses stay together.
"""

import argparse
import functools
import statistics
import sysconfig
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn

import heedful.jax

ON_GPU = jax.default_backend() == "gpu"
ATTENTIONS: dict[str, Callable[..., Any]] = {
    "heedful": heedful.jax.dot_product_attention,
    "xla": functools.partial(jax.nn.dot_product_attention, implementation="xla"),
}
if ON_GPU:
    ATTENTIONS["cudnn"] = functools.partial(jax.nn.dot_product_attention, implementation="cudnn")
HEADS, KV_HEADS, HEAD_SIZE, DTYPE = (8, 2, 128, jnp.bfloat16) if ON_GPU else (4, 2, 32, jnp.float32)
OPTIMIZER = optax.adamw(5e-4 if ON_GPU else 3e-3)


class Decoder(nn.Module):
    attention: Callable[..., Any]
    layers: int

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        width = HEADS * HEAD_SIZE
        dense = functools.partial(nn.DenseGeneral, dtype=DTYPE)
        norm = functools.partial(nn.LayerNorm, dtype=DTYPE)
        x = nn.Embed(256, width, dtype=DTYPE)(tokens)
        x += self.param("positions", nn.initializers.normal(0.02), x.shape[1:]).astype(DTYPE)
        for _ in range(self.layers):
            normed = norm()(x)
            q, k, v = (dense((heads, HEAD_SIZE))(normed) for heads in (HEADS, KV_HEADS, KV_HEADS))
            x += dense(width, axis=(-2, -1))(self.attention(q, k, v, is_causal=True))
            x += dense(width)(nn.gelu(dense(3 * width)(norm()(x))))
        logits: jax.Array = dense(256)(norm()(x))
        return logits.astype(jnp.float32)


def train_step(model: Decoder, state: Any, tokens: jax.Array) -> tuple[Any, jax.Array]:
    def loss_of(weights: Any) -> Any:
        logits = model.apply(weights, tokens[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    weights, moments = state
    loss, gradients = jax.value_and_grad(loss_of)(weights)
    updates, moments = OPTIMIZER.update(gradients, moments, weights)
    return (optax.apply_updates(weights, updates), moments), loss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--length", type=int, default=8192 if ON_GPU else 2048)
    parser.add_argument("--batch", type=int, default=2 if ON_GPU else 1)
    parser.add_argument("--layers", type=int, default=2)
    flags = parser.parse_args()

    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = np.frombuffer(b"".join(path.read_bytes() for path in sources), np.uint8)
    starts = np.random.default_rng(0).integers(len(text) - flags.length, size=(flags.steps, flags.batch, 1))
    batches = text[starts + np.arange(flags.length + 1)].astype(np.int32)

    models = {name: Decoder(attention, flags.layers) for name, attention in ATTENTIONS.items()}
    weights = jax.jit(models["heedful"].init)(jax.random.key(0), batches[0, :, :-1])
    states = dict.fromkeys(models, (weights, jax.jit(OPTIMIZER.init)(weights)))
    steps = {
        name: jax.jit(functools.partial(train_step, model)).lower(states[name], batches[0]).compile()
        for name, model in models.items()
    }
    seconds: dict[str, list[float]] = {name: [] for name in models}
    for number, tokens in enumerate(batches, 1):
        losses = {}
        for name, step in steps.items():
            start = time.perf_counter()
            states[name], losses[name] = jax.block_until_ready(step(states[name], tokens))
            seconds[name].append(time.perf_counter() - start)
        if number in (1, flags.steps) or number % 10 == 0:
            print(f"step {number:3}  loss", *(f" {name} {loss:.4f}" for name, loss in losses.items()))

    print(f"{jax.devices()[0].device_kind}: the median step, and the temporary buffers that XLA plans for it")
    for name, step in steps.items():
        memory: Any = step.memory_analysis()
        milliseconds = 1e3 * statistics.median(seconds[name])
        print(f"{name:8} {milliseconds:8.1f} ms {memory.temp_size_in_bytes >> 20:7} MiB")


if __name__ == "__main__":
    main()
