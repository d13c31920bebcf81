"""Times one attention call, forward and backward, through heedful.jax and its alternatives.

The contestants take turns, in an order that rotates. Each sample follows a pause, since a GPU at its power
limit runs as fast as its recent load allows. There a sample queues several calls, and is timed twice: by the
wall clock, and as the time for which the profiler saw the GPU busy.
On the CPU it counts the time of all threads together, so pin it to one core to get a call's duration.
"""

import argparse
import functools
import math
import os
import statistics
import time
from collections.abc import Callable, Iterable
from typing import Any

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler announces each start and stop

import jax
import jax.numpy as jnp

import heedful.jax

Run = Callable[[int], object]
"""Makes that many calls, and waits for the last."""


def through_jax(attention: Callable[..., Any], arrays: list[jax.Array]) -> Run:
    @jax.jit
    def step(q: jax.Array, k: jax.Array, v: jax.Array, d_out: jax.Array) -> Any:
        out, pull_back = jax.vjp(attention, q, k, v)
        return out, pull_back(d_out)

    def run(calls: int) -> object:
        for _ in range(calls):
            results = step(*arrays)
        return jax.block_until_ready(results)

    return run


def through_pytorch(causal: bool, arrays: list[jax.Array]) -> Run:
    import torch

    import heedful.torch

    *inputs, d_out = (torch.from_dlpack(array).clone().requires_grad_() for array in arrays)

    def run(calls: int) -> None:
        for _ in range(calls):
            torch.autograd.grad(heedful.torch.attention(*inputs, causal=causal), inputs, d_out)  # type: ignore[call-overload]
        torch.cuda.synchronize()

    return run


def covered(spans: Iterable[tuple[float, float]]) -> float:
    """The length of their union: a kernel may start before the previous one ends."""
    total, reached = 0.0, -math.inf
    for start, end in sorted(spans):
        total += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return total


def sample_cpu(run: Run) -> dict[str, float]:
    start = time.process_time()
    run(1)
    return {"CPU": time.process_time() - start}


def sample_gpu(run: Run, calls: int = 10) -> dict[str, float]:
    """PyTorch's profiler sees every kernel and copy of the process, and so serves for JAX too."""
    import torch

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        start = time.perf_counter()
        run(calls)
        wall = time.perf_counter() - start
    spans = [e.time_range for e in profile.events() or () if e.device_type == torch.autograd.DeviceType.CUDA]
    busy = covered((span.start, span.end) for span in spans) / 1e6 if spans else math.nan
    return {"wall": wall / calls, "GPU": busy / calls}


def compare(
    runs: dict[str, Run], sample: Callable[[Run], dict[str, float]], rounds: int, pause: float
) -> dict[str, list[dict[str, float]]]:
    """Each contestant's samples, in seconds a call by each clock."""
    names = list(runs)
    for run in runs.values():
        sample(run)
    samples: dict[str, list[dict[str, float]]] = {name: [] for name in names}
    for _ in range(rounds):
        for name in names:
            time.sleep(pause)
            samples[name].append(sample(runs[name]))
        names.append(names.pop(0))
    return samples


def summary(samples: list[dict[str, float]]) -> str:
    clocks = {clock: [1e3 * sample[clock] for sample in samples] for clock in samples[0]}
    return "".join(f"{c:>7}{min(ms):10.3f}{statistics.median(ms):10.3f}" for c, ms in clocks.items())


def main() -> None:
    on_gpu = jax.default_backend() == "gpu"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--shape", default="2,8192,32,8,128" if on_gpu else "1,2048,8,8,64", help="B,T,H,Hk,D"
    )
    parser.add_argument("--samples", type=int, default=9)
    parser.add_argument("--pause", type=float, default=0.2, help="seconds before each sample")
    parser.add_argument("--masks", nargs="+", choices=("full", "causal"), default=("full", "causal"))
    flags = parser.parse_args()
    batch, length, heads, kv_heads, size = map(int, flags.shape.split(","))
    dtype, peer = (jnp.bfloat16, "cudnn") if on_gpu else (jnp.float32, "xla")
    arrays = [
        jax.random.normal(jax.random.key(seed), (batch, length, count, size), dtype)
        for seed, count in enumerate((heads, kv_heads, kv_heads, heads))
    ]

    print(jax.devices()[0].device_kind, f"JAX {jax.__version__}", arrays[0].dtype, flags.shape, sep=", ")
    print("The best and the median sample, in ms a call")
    for mask in flags.masks:
        options: dict[str, Any] = {"is_causal": mask == "causal", "implementation": peer}
        runs = {
            name: through_jax(functools.partial(module.dot_product_attention, **options), arrays)
            for name, module in (("heedful.jax", heedful.jax), (peer, jax.nn))
        }
        if on_gpu:
            runs["heedful.torch"] = through_pytorch(mask == "causal", arrays)
        samples = compare(runs, sample_gpu if on_gpu else sample_cpu, flags.samples, flags.pause)
        for name, own in samples.items():
            print(f"{mask:8}{name:14}{summary(own)}", flush=True)


if __name__ == "__main__":
    main()
