"""Trains a small GQA transformer on the source of Python's own library, twice side by side.

One copy uses heedful and the other PyTorch's attention. They start from the same weights and take turns on
the same batches, so their losses should stay together.
"""

import argparse
import copy
import functools
import statistics
import sysconfig
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import heedful.torch
from heedful._bench.memory import peak_bytes

Attention = Callable[[Tensor, Tensor, Tensor], Tensor]


def heedful_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return heedful.torch.attention(q, k, v, causal=True)


def pytorch_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2)


@dataclass(frozen=True)
class Size:
    batch: int
    length: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    learning_rate: float


SIZES = {
    "cpu": Size(batch=2, length=1024, layers=2, heads=4, kv_heads=2, head_dim=32, learning_rate=3e-3),
    "cuda": Size(batch=2, length=8192, layers=4, heads=8, kv_heads=2, head_dim=128, learning_rate=5e-4),
}


def rotate(x: Tensor, angles: Tensor) -> Tensor:
    """Rotary position embedding."""
    first, second = x.chunk(2, -1)
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    return torch.cat([first * cos - second * sin, first * sin + second * cos], -1)


class Block(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        width = size.heads * size.head_dim
        self.heads = [size.heads, size.kv_heads, size.kv_heads]
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, sum(self.heads) * size.head_dim))
        self.project = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.GELU(), nn.Linear(3 * width, width)
        )

    def forward(self, x: Tensor, angles: Tensor, attention: Attention) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (sum(self.heads), -1)).split(self.heads, 2)
        x = x + self.project(attention(rotate(q, angles), rotate(k, angles), v).flatten(2))
        return x + self.mlp(x)  # type: ignore[no-any-return]


class Transformer(nn.Module):
    """Predicts the next byte."""

    def __init__(self, size: Size) -> None:
        super().__init__()
        width = size.heads * size.head_dim
        self.embed = nn.Embedding(256, width)
        self.blocks = nn.ModuleList(Block(size) for _ in range(size.layers))
        self.predict = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 256))
        rates = 10_000 ** -torch.linspace(0, 1, size.head_dim // 2)
        self.angles = nn.Buffer(torch.arange(size.length)[:, None, None] * rates)

    def forward(self, text: Tensor, attention: Attention) -> Tensor:
        x = self.embed(text[:, :-1])
        for block in self.blocks:
            x = block(x, self.angles, attention)
        return F.cross_entropy(self.predict(x).flatten(0, 1), text[:, 1:].flatten())


class Run:
    def __init__(self, model: Transformer, attention: Attention, learning_rate: float) -> None:
        self.model, self.attention = copy.deepcopy(model), attention
        self.optimizer = torch.optim.AdamW(self.model.parameters(), learning_rate, (0.9, 0.95), fused=True)
        self.warm_up = torch.optim.lr_scheduler.LinearLR(self.optimizer, 0.05, total_iters=20)
        self.losses: list[float] = []
        self.seconds: list[float] = []

    def gradients(self, text: Tensor) -> Tensor:
        with torch.autocast(text.device.type, torch.bfloat16, enabled=text.is_cuda):
            loss: Tensor = self.model(text, self.attention)
        loss.backward()
        return loss.detach()

    def step(self, text: Tensor) -> None:
        start = time.perf_counter()
        loss = self.gradients(text)
        nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.warm_up.step()
        self.losses.append(loss.item())  # waits for the GPU
        self.seconds.append(time.perf_counter() - start)

    def recent(self, steps: int) -> str:
        loss, seconds = statistics.fmean(self.losses[-steps:]), statistics.median(self.seconds[-steps:])
        return f"{loss:12.4f}{seconds * 1e3:10.1f}"


def library_source(device: torch.device) -> Tensor:
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = bytearray(b"".join(file.read_bytes() for file in files))
    return torch.frombuffer(text, dtype=torch.uint8).to(device)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60, help="how long to train (default 60)")
    parser.add_argument("--device", choices=SIZES, default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args()
    device, size = torch.device(arguments.device), SIZES[arguments.device]

    torch.manual_seed(0)
    source, model = library_source(device), Transformer(size).to(device)
    ours, theirs = (Run(model, f, size.learning_rate) for f in (heedful_attention, pytorch_attention))

    def batch() -> Tensor:
        starts = torch.randint(len(source) - size.length, (size.batch, 1), device=device)
        return source[starts + torch.arange(size.length + 1, device=device)].long()

    print(
        f"{sum(p.numel() for p in model.parameters()) / 1e6:.1f}M parameters, {size.heads} query heads on "
        f"{size.kv_heads} key heads, {size.batch} x {size.length} bytes a step,\n"
        f"from {len(source) / 1e6:.1f} MB of Python source, "
        f"on {torch.cuda.get_device_name() if source.is_cuda else 'the CPU'}\n\n"
        f"{'heedful':>28}{'PyTorch':>22}\n{'step':>6}" + f"{'loss':>12}{'ms/step':>10}" * 2
    )
    for _ in range(10):
        until, steps = time.perf_counter() + arguments.seconds / 10, 0
        while steps == 0 or time.perf_counter() < until:
            text = batch()
            ours.step(text)
            theirs.step(text)
            steps += 1
        print(f"{len(ours.losses):6}{ours.recent(steps)}{theirs.recent(steps)}", flush=True)

    print()
    for name, run in (("heedful", ours), ("PyTorch", theirs)):
        peak = peak_bytes(functools.partial(run.gradients, batch()), device)
        print(
            f"{name}: {statistics.median(run.seconds) * 1e3:.1f} ms a step, "
            f"{peak / 2**20:.1f} MiB of activations and gradients at the peak"
        )


if __name__ == "__main__":
    main()
