"""What one eager GPU call costs the host: heedful beside PyTorch's attention, on a problem of no size."""

import statistics
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F

import heedful.torch

CALLS = 200


def microseconds(call: Callable[[], object]) -> float:
    """Too few calls to fill the GPU's queue, so that the host never waits."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(CALLS):
        call()
    return (time.perf_counter() - start) / CALLS * 1e6


def compare(title: str, train: bool, backward: bool) -> None:
    def new(heads: int) -> torch.Tensor:
        return torch.randn(1, 128, heads, 128, device="cuda", dtype=torch.bfloat16, requires_grad=train)

    rows_first = q, k, v = new(8), new(2), new(2)
    heads_first = qt, kt, vt = [x.detach().transpose(1, 2).requires_grad_(train) for x in rows_first]
    drop_in = heedful.torch.scaled_dot_product_attention
    calls: dict[str, Callable[[], object]] = {}

    def add(name: str, call: Callable[[], torch.Tensor], inputs: list[torch.Tensor]) -> None:
        d_out = torch.randn_like(call())
        calls[name] = (lambda: torch.autograd.grad(call(), inputs, d_out)) if backward else call

    add(
        "PyTorch",
        lambda: F.scaled_dot_product_attention(qt, kt, vt, is_causal=True, enable_gqa=True),
        heads_first,
    )
    add("attention", lambda: heedful.torch.attention(q, k, v, causal=True), list(rows_first))
    # Any other option, even one that changes nothing, turns a call away from the short cut.
    add("with options", lambda: heedful.torch.attention(q, k, v, causal=True, dropout=0.0), list(rows_first))
    add("drop-in", lambda: drop_in(qt, kt, vt, is_causal=True, enable_gqa=True), heads_first)
    rounds = [{name: microseconds(call) for name, call in calls.items()} for _ in range(7)]
    medians = {name: statistics.median(times[name] for times in rounds) for name in calls}
    cells = (f"{name} {cost:6.1f} us ({cost / medians['PyTorch']:.2f})" for name, cost in medians.items())
    print(f"{title:22}", *cells, sep="  ")


if __name__ == "__main__":
    print(torch.cuda.get_device_name(), "PyTorch", torch.__version__)
    compare("forward, inference", train=False, backward=False)
    compare("forward, training", train=True, backward=False)
    compare("forward and backward", train=True, backward=True)
