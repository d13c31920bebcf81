"""FlashAttention-3's fp8 arguments, against the formula on the scaled values."""

import formula
import pytest
import torch
from formula import ints, randn

from heedful.flash_attn import v3

E4M3 = torch.float8_e4m3fn


def descales(device, names="qkv"):
    return {f"{name}_descale": torch.rand(2, 2, device=device) + 0.5 for name in names}


def scaled(x, descale):
    """(B, rows, heads, D) in fp64, for (B, Hk)."""
    return x.double() * descale.repeat_interleave(x.shape[2] // 2, 1)[:, None, :, None]


def assert_close_in_bf16(got, exact):
    assert got.dtype == torch.bfloat16
    assert (got - exact).norm() <= torch.finfo(got.dtype).eps * exact.norm()


def test_each_function_applies_the_descales(device):
    qkv, scales = randn(2, 90, 8, 64, device=device).to(E4M3), descales(device)
    q, k, v = qkv.split([4, 2, 2], 2)
    exact = formula.attention(*map(scaled, (q, k, v), scales.values()), causal=True)
    at = ints([0, 90, 180], device)
    packed = (x.flatten(0, 1) for x in (q, k, v))
    for got in (
        v3.flash_attn_func(q, k, v, causal=True, **scales),
        v3.flash_attn_qkvpacked_func(qkv, causal=True, num_heads_q=4, **scales),
        v3.flash_attn_varlen_func(*packed, at, at, 90, 90, causal=True, **scales).view(exact.shape),
        v3.flash_attn_with_kvcache(q, k, v, causal=True, **scales),
    ):
        if device.type == "cpu":
            assert_close_in_bf16(got, exact)
        else:  # the contract's bound, since the weights may be in fp8 too
            assert got.dtype == torch.bfloat16 and (got - exact).norm() < 0.04 * exact.norm()


@pytest.mark.parametrize("cache", [E4M3, torch.float8_e5m2], ids=str)
@pytest.mark.parametrize("new_keys", ["bf16", "fp8", "bf16, compiled"])
def test_new_keys_are_divided_by_their_descale_unless_they_are_fp8(device, cache, new_keys):
    q, k, v = (randn(2, 1, heads, 64, device=device, dtype=torch.bfloat16) for heads in (4, 2, 2))
    caches, scales = list(randn(2, 2, 40, 2, 64, device=device).to(cache)), descales(device, "kv")
    lengths = ints([7, 39], device)
    stored = [
        (x / scale[:, None, :, None]).to(cache) for x, scale in zip((k, v), scales.values(), strict=True)
    ]
    expected = [x.float() for x in caches]
    for whole, new in zip(expected, stored, strict=True):
        whole[[0, 1], lengths] = new[:, 0].float()

    def step(*tensors):
        return v3.flash_attn_with_kvcache(*tensors, cache_seqlens=lengths, **scales)

    function = torch.compile(step, fullgraph=True, backend="aot_eager") if "compiled" in new_keys else step
    got = function(q, *caches, *(stored if new_keys == "fp8" else (k, v)))
    assert all(torch.equal(x.float(), whole) for x, whole in zip(caches, expected, strict=True))
    exact = formula.attention(q.double(), *map(scaled, expected, scales.values()), kv_lengths=lengths + 1)
    assert_close_in_bf16(got, exact)


def test_a_latent_cache_has_one_descale(device):
    q, qv = randn(2, 1, 4, 96, device=device, dtype=torch.bfloat16).split([32, 64], -1)
    latent, scale = randn(2, 40, 2, 96, device=device).to(E4M3), descales(device, "k")["k_descale"]
    got = v3.flash_attn_with_kvcache(q, *latent.split([32, 64], -1), qv=qv, k_descale=scale, v_descale=scale)
    keys = scaled(latent, scale)
    assert_close_in_bf16(got, formula.attention(torch.cat([q, qv], -1).double(), keys, keys[..., 32:]))


def test_a_graph_follows_a_new_mix_of_decodes_and_prefills(cuda):
    q, (k, v) = randn(201, 4, 64, device=cuda), randn(2, 40, 16, 2, 64, device=cuda).to(E4M3)
    at, lengths = ints([0, 1, 201], cuda), ints([300, 200], cuda)
    table = torch.randperm(40, device=cuda).int().view(2, 20)
    options = {"cache_seqlens": lengths, "page_table": table, "cu_seqlens_q": at, "max_seqlen_q": 200}
    options |= descales(cuda, "kv")
    before = v3.flash_attn_with_kvcache(q, k, v, causal=True, **options)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got = v3.flash_attn_with_kvcache(q, k, v, causal=True, **options)
    at[1], lengths[1] = 198, 320
    graph.replay()
    assert torch.equal(got, v3.flash_attn_with_kvcache(q, k, v, causal=True, **options))
    assert not torch.equal(got, before)
