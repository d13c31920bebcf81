"""Times one attention call, forward and backward, through heedful.jax and its alternatives.

A sample queues several calls and waits for the last. The contestants take turns, and the best sample counts.
On the CPU it counts the time of all threads together, so pin it to one core to get a call's duration.
"""

import argparse
import functools
import os
import time
from collections.abc import Callable
from typing import Any

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import jax.numpy as jnp

import heedful.jax


def through_jax(attention: Callable[..., Any], arrays: list[jax.Array]) -> Callable[[int], object]:
    @jax.jit
    def step(q: jax.Array, k: jax.Array, v: jax.Array, d_out: jax.Array) -> Any:
        out, pull_back = jax.vjp(attention, q, k, v)
        return out, pull_back(d_out)

    def run(calls: int) -> object:
        for _ in range(calls):
            results = step(*arrays)
        return jax.block_until_ready(results)

    return run


def through_pytorch(causal: bool, arrays: list[jax.Array]) -> Callable[[int], object]:
    import torch

    import heedful.torch

    *inputs, d_out = (torch.from_dlpack(array).clone().requires_grad_() for array in arrays)

    def run(calls: int) -> None:
        for _ in range(calls):
            torch.autograd.grad(heedful.torch.attention(*inputs, causal=causal), inputs, d_out)  # type: ignore[call-overload]
        torch.cuda.synchronize()

    return run


def main() -> None:
    on_gpu = jax.default_backend() == "gpu"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--shape", default="2,8192,32,8,128" if on_gpu else "1,2048,8,8,64", help="B,T,H,Hk,D"
    )
    parser.add_argument("--samples", type=int, default=8)
    flags = parser.parse_args()
    batch, length, heads, kv_heads, size = map(int, flags.shape.split(","))
    dtype, calls, peer = (jnp.bfloat16, 10, "cudnn") if on_gpu else (jnp.float32, 1, "xla")
    clock = time.perf_counter if on_gpu else time.process_time
    arrays = [
        jax.random.normal(jax.random.key(seed), (batch, length, count, size), dtype)
        for seed, count in enumerate((heads, kv_heads, kv_heads, heads))
    ]

    print(jax.devices()[0].device_kind, f"JAX {jax.__version__}", arrays[0].dtype, flags.shape, sep=", ")
    for causal in (False, True):
        options: dict[str, Any] = {"is_causal": causal, "implementation": peer}
        runs = {
            name: through_jax(functools.partial(module.dot_product_attention, **options), arrays)
            for name, module in (("heedful.jax", heedful.jax), (peer, jax.nn))
        }
        if on_gpu:
            runs["heedful.torch"] = through_pytorch(causal, arrays)
        best = dict.fromkeys(runs, float("inf"))
        for _ in range(1 + flags.samples):
            for name, run in runs.items():
                time.sleep(0.1)  # so that each starts at full clocks, whatever ran before
                start = clock()
                run(calls)
                best[name] = min(best[name], (clock() - start) / calls)
        print("causal" if causal else "full  ", *(f" {name} {1e3 * s:.3f} ms" for name, s in best.items()))


if __name__ == "__main__":
    main()
