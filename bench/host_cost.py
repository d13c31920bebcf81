"""What one eager GPU call costs the host: heedful's two functions beside PyTorch's attention."""

import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import heedful.torch

CALLS = 30  # too few to fill the GPU's queue, so that the host never waits
ROUNDS = 41
HEADS, KV_HEADS, HEAD_SIZE = 32, 8, 128


class Case(NamedTuple):
    name: str
    queries: int
    keys: int
    native: dict[str, Any]
    sdpa: dict[str, Any]


def cases() -> list[Case]:
    mask = torch.ones(1, 1, 2048, 2048, dtype=torch.bool, device="cuda").tril()
    bias = torch.randn(1, HEADS, 2048, 2048, dtype=torch.bfloat16, device="cuda")
    offsets = torch.tensor([[0, 300, 1000, 1100, 2048]], dtype=torch.int32, device="cuda")
    packed = {"q_offsets": offsets, "kv_offsets": offsets, "max_q_len": 948, "max_kv_len": 948}
    causal: dict[str, Any] = {"causal": True}
    is_causal: dict[str, Any] = {"is_causal": True}
    slopes = torch.rand(HEADS, device="cuda")
    functions = {
        "score_mod": lambda score, b, h, i, j: score + slopes[h] * (j - i),
        "mask_mod": lambda b, h, i, j: j <= i,
    }
    return [
        Case("causal", 128, 128, causal, is_causal),
        Case("causal", 2048, 2048, causal, is_causal),
        # PyTorch has no such options, so it runs without them.
        Case("window, softcap", 2048, 2048, causal | {"window": (1023, 0), "softcap": 50.0}, is_causal),
        Case("packed", 2048, 2048, causal | packed, is_causal),
        Case("bias", 2048, 2048, {"bias": bias}, {"attn_mask": bias}),
        Case("mask", 2048, 2048, {"mask": mask}, {"attn_mask": mask}),
        Case("functions", 2048, 2048, functions, is_causal),
        Case("dropout", 2048, 2048, causal | {"dropout": 0.1}, is_causal | {"dropout_p": 0.1}),
        Case("decode", 1, 2048, {}, {}),
    ]


def microseconds(call: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(CALLS):
        call()
    return (time.perf_counter() - start) / CALLS * 1e6


def compare(case: Case, train: bool, backward: bool) -> list[dict[str, float]]:
    """Each round's costs. A shared host's speed drifts, so only those of one round may be compared."""
    rows_first = [
        torch.randn(1, rows, heads, HEAD_SIZE, device="cuda", dtype=torch.bfloat16, requires_grad=train)
        for rows, heads in ((case.queries, HEADS), (case.keys, KV_HEADS), (case.keys, KV_HEADS))
    ]
    heads_first = [x.detach().transpose(1, 2).requires_grad_(train) for x in rows_first]

    def step(function: Callable[..., Tensor], inputs: list[Tensor], **options: Any) -> Callable[[], object]:
        d_out = torch.randn_like(function(*inputs, **options))
        if backward:
            return lambda: torch.autograd.grad(function(*inputs, **options), inputs, d_out)
        return lambda: function(*inputs, **options)

    calls = {
        "PyTorch": step(F.scaled_dot_product_attention, heads_first, enable_gqa=True, **case.sdpa),
        "attention": step(heedful.torch.attention, rows_first, **case.native),
        "drop-in": step(
            heedful.torch.scaled_dot_product_attention, heads_first, enable_gqa=True, **case.sdpa
        ),
    }
    return [{name: microseconds(call) for name, call in calls.items()} for _ in range(ROUNDS)]


def summary(name: str, rounds: list[dict[str, float]]) -> str:
    """The median cost, and the quartiles of its ratio to PyTorch's."""
    text = f"{name} {statistics.median(costs[name] for costs in rounds):6.1f} us"
    if name == "PyTorch":
        return text
    low, median, high = statistics.quantiles(costs[name] / costs["PyTorch"] for costs in rounds)
    return f"{text} {median:.2f} ({low:.2f} to {high:.2f})"


def main() -> None:
    print(torch.cuda.get_device_name(), "PyTorch", torch.__version__)
    passes = {"inference": (False, False), "forward": (True, False), "both passes": (True, True)}
    for case in cases():
        for title, (train, backward) in passes.items():
            if train and case.queries == 1:
                continue
            rounds = compare(case, train, backward)
            cells = (summary(name, rounds) for name in rounds[0])
            print(f"{case.name:16}{case.keys:5} keys  {title:12}", *cells, sep="  ", flush=True)


if __name__ == "__main__":
    main()
