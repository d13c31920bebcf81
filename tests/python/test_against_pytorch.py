"""Error beside PyTorch's fused kernels, and memory as the length grows."""

import functools

import formula
import pytest
import torch
import torch.nn.functional as F
from formula import ints, qkv, randn, with_gradients
from torch.nn.attention import SDPBackend, sdpa_kernel

from heedful._bench.memory import peak_bytes
from heedful.torch import attention


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("dim", "causal"), [(64, False), (128, True)])
def test_rms_error_is_no_worse_than_the_fused_kernels(device, dtype, dim, causal):
    def fused(q, k, v):
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            heads_first = (x.transpose(1, 2) for x in (q, k, v))
            return F.scaled_dot_product_attention(*heads_first, is_causal=causal, enable_gqa=True).transpose(
                1, 2
            )

    problem = qkv(device, queries=384, dim=dim, dtype=dtype)
    exact = with_gradients(functools.partial(formula.attention, causal=causal), problem, torch.float64)
    ours = with_gradients(functools.partial(attention, causal=causal), problem)
    theirs = with_gradients(fused, problem)
    ratios = {name: float((ours[name] - x).norm() / (theirs[name] - x).norm()) for name, x in exact.items()}
    assert max(ratios.values()) <= 1.1, ratios


OPTIONS = {
    "plain": lambda n, device: {},
    "window": lambda n, device: {"window": (n // 2, 0)},
    "softcap alibi sinks": lambda n, device: {
        "softcap": 30,
        "alibi": torch.rand(2, device=device) / n,
        "sinks": randn(2, device=device),
    },
    "bias of keys": lambda n, device: {"bias": randn(1, 2, 1, n, device=device)},
    "mask": lambda n, device: {"mask": torch.ones(1, 1, n, n, dtype=torch.bool, device=device).tril()},
    "lengths": lambda n, device: dict.fromkeys(("q_lengths", "kv_lengths"), ints([n - 9], device)),
    "packed": lambda n, device: dict.fromkeys(("q_offsets", "kv_offsets"), ints([[0, 9, n]], device)),
    "segments": lambda n, device: dict.fromkeys(
        ("q_segments", "kv_segments"), torch.arange(n, device=device)[None] // (n // 2)
    ),
    "dropout": lambda n, device: {"dropout": 0.1},
    "deterministic": lambda n, device: {"deterministic": True},
}


@pytest.mark.parametrize("option", [*OPTIONS, "dense bias"])
def test_peak_memory_is_linear(device, option):
    def peak(length):
        problem = qkv(
            device, batch=(1,), queries=length, heads=2, kv_heads=1, dim=16 if device.type == "cpu" else 64
        )
        problem |= OPTIONS.get(option, OPTIONS["plain"])(length, device)
        leaves = [problem[name].requires_grad_() for name in formula.TRAINED if name in problem]
        if option == "dense bias":  # its gradient is not linear, so it is not trained
            problem["bias"] = randn(1, 1, 1, length, device=device).expand(1, 1, length, length).contiguous()
        return peak_bytes(lambda: torch.autograd.grad(attention(**problem).sum(), leaves), device)

    length = 384 if device.type == "cpu" else 2048
    assert 0 < peak(10 * length) <= 11 * peak(length)


def test_a_shared_bias_gradient_needs_no_copy_for_each_sequence(device):
    length = 512 if device.type == "cpu" else 2048  # so that the bias outweighs the workspace
    problem = qkv(device, batch=(16,), queries=length, heads=1, kv_heads=1, dim=16)
    bias = randn(1, 1, length, length, device=device).requires_grad_()
    assert peak_bytes(lambda: attention(**problem, bias=bias).sum().backward(), device) < 8 * bias.nbytes


def test_folding_batch_axes_copies_no_repeated_mask_or_bias():
    problem = qkv(batch=(2, 2, 2), queries=1024, heads=1, kv_heads=1, dim=4)
    shared = {"mask": torch.rand(2, 1, 2, 1, 1024, 1024) < 0.5, "bias": randn(1, 2, 1, 1, 1024, 1024)}
    repeated = {name: x.expand(2, 2, 2, -1, -1, -1) for name, x in shared.items()}
    assert peak_bytes(lambda: attention(**problem, **repeated), torch.device("cpu")) < shared["mask"].nbytes
    assert torch.equal(attention(**problem, **repeated), attention(**problem, **shared))
