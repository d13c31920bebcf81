"""Time and memory of a compiled, checkpointed Llama-3-8B block, with three kinds of attention.

Each way saves attention's results and recomputes the rest. The step's peak falls in the MLP's backward pass,
where attention holds only those results, so the peak during attention's backward pass is printed too.
"""

import argparse
import functools
import itertools
import re
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import heedful.torch
from heedful._bench.memory import peak_bytes

WIDTH, HIDDEN, HEADS, KV_HEADS, HEAD_DIM = 4096, 14336, 32, 8, 128
Attention = Callable[[Tensor, Tensor, Tensor], Tensor]


def sdpa_enable_gqa(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    grouped = k.shape[1] != HEADS
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=grouped).transpose(1, 2)


def sdpa_repeat_kv(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return sdpa_enable_gqa(
        q, k.repeat_interleave(HEADS // KV_HEADS, 2), v.repeat_interleave(HEADS // KV_HEADS, 2)
    )


def heedful_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return heedful.torch.attention(q, k, v, causal=True)


def save_attention(ctx: Any, op: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
    if "_scaled_dot_product" in str(op):
        return CheckpointPolicy.MUST_SAVE
    return heedful.torch.checkpoint_policy(ctx, op, *args, **kwargs)


class Block(nn.Module):
    def __init__(self, length: int) -> None:
        super().__init__()
        linear = functools.partial(nn.Linear, bias=False)
        self.norms = nn.ModuleList([nn.RMSNorm(WIDTH), nn.RMSNorm(WIDTH)])
        self.qkv = nn.ModuleList(linear(WIDTH, heads * HEAD_DIM) for heads in (HEADS, KV_HEADS, KV_HEADS))
        self.project = linear(WIDTH, WIDTH)
        self.gate, self.up, self.down = linear(WIDTH, HIDDEN), linear(WIDTH, HIDDEN), linear(HIDDEN, WIDTH)
        angles = torch.arange(length)[:, None, None] * 500_000 ** -(torch.arange(0, HEAD_DIM, 2) / HEAD_DIM)
        self.cos, self.sin = nn.Buffer(angles.cos()), nn.Buffer(angles.sin())

    def rotate(self, x: Tensor) -> Tensor:
        first, second = x.chunk(2, -1)
        return torch.cat([first * self.cos - second * self.sin, first * self.sin + second * self.cos], -1)

    def forward(self, x: Tensor, attention: Attention) -> Any:
        normed = self.norms[0](x)
        q, k, v = (projection(normed).unflatten(-1, (-1, HEAD_DIM)) for projection in self.qkv)
        x = x + self.project(attention(self.rotate(q), self.rotate(k), v).flatten(2))
        normed = self.norms[1](x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))


def training_step(block: Block, attention: Attention, x: Tensor) -> Callable[[], object]:
    contexts = functools.partial(create_selective_checkpoint_contexts, save_attention)

    @torch.compile(fullgraph=True)
    def forward(x: Tensor) -> Any:
        return checkpoint(block, x, attention, use_reentrant=False, context_fn=contexts)

    d_out = torch.randn_like(x)
    return lambda: torch.autograd.grad(forward(x), [x, *block.parameters()], d_out)


def milliseconds(step: Callable[[], object]) -> float:
    synchronize = torch.get_device_module("cuda" if torch.cuda.is_available() else "cpu").synchronize
    synchronize()
    start = time.perf_counter()
    step()
    synchronize()
    return (time.perf_counter() - start) * 1e3


def peak_in_attention(step: Callable[[], object], device: torch.device) -> int:
    """The most bytes that `step` holds at once, for any purpose, while attention's backward pass runs."""
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        step()
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    backward = next(event for event in events if re.search(r"::\w*attention\w*_backward$", event.name()))
    changes = [e for e in events if e.name() == "[memory]" and e.device_type().name.lower() == device.type]
    held = itertools.accumulate(change.nbytes() for change in changes)
    return max(
        int(total)
        for total, change in zip(held, changes, strict=True)
        if backward.start_ns() <= change.start_ns() <= backward.end_ns()
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--length", type=int, default=8192)
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--repeats", type=int, default=15)
    arguments = parser.parse_args()
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        block = Block(arguments.length).bfloat16()
        x = torch.randn(arguments.batch, arguments.length, WIDTH, dtype=torch.bfloat16, requires_grad=True)
    ways = (sdpa_repeat_kv, sdpa_enable_gqa, heedful_attention)
    steps = {way.__name__: training_step(block, way, x) for way in ways}
    for step in steps.values():
        step()
    rounds = [{name: milliseconds(step) for name, step in steps.items()} for _ in range(arguments.repeats)]
    print(torch.cuda.get_device_name() if x.is_cuda else "CPU", "PyTorch", torch.__version__)
    for name, step in steps.items():
        median = statistics.median(times[name] for times in rounds)
        peak, inside = (measure(step, x.device) / 2**20 for measure in (peak_bytes, peak_in_attention))
        print(f"{name:18}{median:8.2f} ms{peak:8.0f} MiB at the peak{inside:8.0f} in attention's backward")


if __name__ == "__main__":
    main()
