"""Every option reaches the library as the contract means it."""

import functools
import inspect
import itertools

import formula
import pytest
import torch
from formula import assert_accurate, assert_same, qkv, randn, with_gradients
from hypothesis import given, settings
from hypothesis import strategies as st

import heedful.numpy
from heedful.torch import attention, explain, merge, scores


@st.composite
def problems(draw, dtypes, device="cpu"):
    torch.manual_seed(draw(st.integers(0, 2**16)))
    dtype = draw(st.sampled_from(dtypes))
    batch = draw(st.lists(st.integers(1, 3), max_size=4))
    queries, keys = draw(st.integers(1, 20)), draw(st.integers(1, 40))
    kv_heads = draw(st.integers(1, 2))
    heads = kv_heads * draw(st.integers(1, 3))
    dim, value_dim = draw(st.sampled_from([(64, 64), (24, 8), (5, 3)]))

    def strided(*shape):
        order = draw(st.permutations(range(len(shape))))
        return torch.empty_permuted(shape, order, dtype=dtype).normal_()

    def broadcast(*shape):
        return [size if draw(st.booleans()) else 1 for size in (*batch, *shape)]

    def integers(low, high, *shape):
        kind = draw(st.sampled_from([torch.int32, torch.int64]))
        return torch.randint(low, high + 1, (*broadcast(), *shape), dtype=kind)

    def mask():
        rows, columns = draw(st.sampled_from([(1, 1), (4, 3)]))
        shape = broadcast(heads, -(-queries // rows), -(-keys // columns))
        return {"mask": torch.rand(shape) < 0.7, "mask_block": (rows, columns)}

    side = st.none() | st.integers(0, 10)
    options = [
        lambda: {"scale": draw(st.sampled_from([0.1, 0, -0.2]))},
        lambda: {"causal": True},
        lambda: {"window": (draw(side), draw(side))},
        lambda: {"diagonal": draw(st.integers(-3, 9)) if draw(st.booleans()) else integers(-3, 9)},
        lambda: {"bias": strided(*broadcast(heads, queries, keys))},
        mask,
        lambda: {"softcap": 3},
        lambda: {"alibi": torch.rand(*(broadcast() if draw(st.booleans()) else ()), heads) / 8},
        lambda: {"sinks": strided(heads)},
        lambda: {"q_lengths": integers(0, queries), "kv_lengths": integers(0, keys)},
        lambda: {"kv_starts": integers(0, keys // 2)},
        lambda: {"q_segments": integers(-1, 1, queries), "kv_segments": integers(-1, 1, keys)},
        lambda: {"dropout": 0.25, "seed": 7 if draw(st.booleans()) else torch.tensor(7)},
    ]
    problem = {
        "q": strided(*batch, queries, heads, dim),
        "k": strided(*batch, keys, kv_heads, dim),
        "v": strided(*batch, keys, kv_heads, value_dim),
    }
    for option in options:
        problem |= option() if draw(st.integers(0, 2)) == 2 else {}
    return {name: x.to(device) if isinstance(x, torch.Tensor) else x for name, x in problem.items()}


def dropout_factors(q, k, dropout, seed):
    """From equal scores over one batch axis, on the CPU: the mask depends on neither shape nor device."""
    flat = [torch.zeros(q.shape[:-3].numel(), *x.shape[-3:-1], 1, dtype=torch.float64) for x in (q, k)]
    weights = scores(*flat, dropout=dropout, seed=int(seed))
    return (weights * k.shape[-3]).reshape(*q.shape[:-3], *weights.shape[1:]).to(q.device)


def with_dropout(function):
    def call(*, q, k, dropout=0, seed=None, **options):
        return function(q=q, k=k, keep=dropout_factors(q, k, dropout, seed) if dropout else None, **options)

    return call


def for_all_problems(device, count, check):
    """On a GPU each draw compiles kernels, so it gets fewer; the library's own tests draw many there."""
    dtypes = [torch.bfloat16, torch.float16, torch.float32] + [torch.float64] * (device.type == "cpu")
    draws = settings(max_examples=count if device.type == "cpu" else count // 20)
    draws(given(problems(dtypes, device))(check))()


def test_attention_follows_the_formula(device):
    def check(problem):
        got = with_gradients(functools.partial(attention, return_lse=True), problem)
        assert_accurate(got, with_dropout(functools.partial(formula.attention, return_lse=True)), problem)

    for_all_problems(device, 150, check)


def test_scores_follow_the_formula(device):
    def check(problem):
        del problem["v"]
        weights = with_dropout(lambda **arguments: formula.weights_and_lse(**arguments)[0])
        assert_accurate(with_gradients(scores, problem), weights, problem)

    for_all_problems(device, 50, check)


@settings(max_examples=60)
@given(problems([torch.float64]))
def test_numpy_agrees_with_pytorch(problem):
    arrays = {name: x.numpy() if isinstance(x, torch.Tensor) else x for name, x in problem.items()}
    (out, lse), vjp = heedful.numpy.attention_vjp(**arrays, return_lse=True)
    d_out, d_lse = torch.randn(out.shape, dtype=torch.float64), torch.randn(lse.shape, dtype=torch.float64)
    leaves = [problem[name].requires_grad_() for name in formula.TRAINED if name in problem]
    results = attention(**problem, return_lse=True)
    expected = [*results, *torch.autograd.grad(results, leaves, (d_out, d_lse))]
    assert_same([torch.from_numpy(x) for x in (out, lse, *vjp(d_out.numpy(), d_lse.numpy()))], expected)
    assert_same(torch.from_numpy(heedful.numpy.attention(**arrays)), results[0])
    del arrays["v"], problem["v"]
    assert_same(torch.from_numpy(heedful.numpy.scores(**arrays)), scores(**problem))


@pytest.mark.parametrize("outer", [(), (2, 3)])
def test_packed_sequences_equal_separate_calls(device, outer):
    q_edges, kv_edges = [0, 5, 5, 40], [0, 9, 12, 60]
    problem = qkv(device, batch=outer, queries=40, keys=60)
    offsets = {
        name: torch.tensor(edges, device=device)[(None,) * len(outer)]
        for name, edges in (("q_offsets", q_edges), ("kv_offsets", kv_edges))
    }

    def separately(q, k, v):
        q, k, v = (x.tensor_split(e[1:-1], -3) for x, e in ((q, q_edges), (k, kv_edges), (v, kv_edges)))
        parts = [formula.attention(*part, causal=True, return_lse=True) for part in zip(q, k, v, strict=True)]
        return torch.cat([out for out, _ in parts], -3), torch.cat([lse for _, lse in parts], -1)

    packed = functools.partial(attention, **offsets, causal=True, max_q_len=2, return_lse=True)
    assert_accurate(with_gradients(packed, problem), separately, problem)
    weights = scores(problem["q"], problem["k"], **offsets)
    assert weights.shape == (*outer, 3, 4, 35, 48)
    assert_same(weights[..., 2, :, :, :], scores(problem["q"][..., 5:, :, :], problem["k"][..., 12:, :, :]))


def test_pages_equal_the_gathered_cache(device):
    q, k, v = qkv(device, queries=1, keys=48).values()
    order = torch.randperm(6, device=device)
    pools = [x.reshape(6, 16, 2, 64)[order] for x in (k, v)]
    lengths = torch.tensor([48, 17], device=device)
    paged = {"page_table": order.argsort().int().view(2, 3), "kv_lengths": lengths}
    assert_same(attention(q, *pools, **paged), attention(q, k, v, kv_lengths=lengths))
    assert_same(scores(q, pools[0], **paged), scores(q, k, kv_lengths=lengths))


@pytest.mark.parametrize("batch", [(2,), (2, 1, 2)])
def test_merged_parts_equal_the_whole(device, batch):
    def in_parts(q, k, v):
        cuts = itertools.pairwise([0, 0, 17, 48])
        parts = [(k[..., a:b, :, :], v[..., a:b, :, :]) for a, b in cuts]
        results = [attention(q, *part, out_dtype=torch.float32, return_lse=True) for part in parts]
        return merge(*zip(*results, strict=True))

    problem = qkv(device, batch=batch, dtype=torch.bfloat16)
    got = with_gradients(in_parts, problem)
    assert got["result 0"].dtype == torch.float32
    assert_accurate(got, functools.partial(formula.attention, return_lse=True), problem)


@pytest.mark.parametrize("shape", [(0, 4, 4), (2, 0, 4), (2, 4, 0), (2, 0, 3, 4, 4)])
def test_empty_axes(device, shape):
    *batch, queries, keys = shape
    q, k, v = (randn(*batch, rows, 2, 64, device=device) for rows in (queries, keys, keys))
    got = with_gradients(functools.partial(attention, return_lse=True), {"q": q, "k": k, "v": v})
    assert got.pop("result 1").isneginf().all()
    assert [x.shape for x in got.values()] == [q.shape, q.shape, k.shape, v.shape]
    assert not any(x.any() for x in got.values())


def test_only_the_wanted_gradients_and_results(device):
    problem = qkv(device) | {"bias": randn(1, 4, 48, 48, device=device)}
    bias = problem["bias"].requires_grad_()
    attention(**problem, return_lse=True)[1].sum().backward()
    exact = {name: x.detach().double().requires_grad_() for name, x in problem.items()}
    formula.attention(**exact, return_lse=True)[1].sum().backward()
    assert_same(bias.grad, exact["bias"].grad.to(bias.dtype))


def test_the_default_seed_comes_from_the_generator(device):
    problem = qkv(device)
    state = torch.get_device_module(device).get_rng_state if device.type == "cuda" else torch.get_rng_state
    before = state()
    attention(**problem)
    assert torch.equal(state(), before)
    outs = []
    for _ in range(2):
        torch.manual_seed(5)
        outs += [attention(**problem, dropout=0.5), attention(**problem, dropout=0.5)]
    assert not torch.equal(outs[0], outs[1])
    assert torch.equal(outs[0], outs[2])
    assert torch.equal(
        attention(**problem, dropout=0.5, seed=2**64 - 1), attention(**problem, dropout=0.5, seed=-1)
    )


def test_explain_names_the_choice_and_the_reasons(device):
    problem = qkv(device)
    explanation = explain(**problem, causal=True, dropout=0.1)
    assert (explanation.backend == "cpu") == (device.type == "cpu")
    assert {explanation.backend, *explanation.declined} == {"cpu", "hopper", "portable", "cudnn"}
    assert all(f"not {name}: {reason}" in str(explanation) for name, reason in explanation.declined.items())
    assert explain(**problem, backend="hopper" if device.type == "cpu" else "cpu").backend is None


def test_signatures_list_the_options():
    for function in (attention, scores, explain, heedful.numpy.attention_vjp):
        assert {"causal", "page_table", "out_dtype"} <= inspect.signature(function).parameters.keys()
