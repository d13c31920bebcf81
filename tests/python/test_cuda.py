"""CUDA graphs, streams, PyTorch's global switches, and sizes that only a GPU can run."""

import functools
from concurrent.futures import ThreadPoolExecutor

import formula
import pytest
import torch
from formula import assert_one_dropout_mask, assert_same, ints, qkv, randn, with_gradients
from torch.utils.checkpoint import checkpoint

from heedful._bench import check, peers
from heedful._bench.inputs import Inputs
from heedful._bench.workloads import Workload
from heedful.torch import attention, checkpoint_contexts


def captured(step):
    """A graph of step(), and what step() returned in it."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        return graph, step()


def test_each_replay_draws_a_new_mask_for_both_passes(cuda):
    q, k, v = qkv(cuda, queries=128, dtype=torch.float16).values()

    def step():
        leaf = v.detach().requires_grad_()
        out = attention(q, k, leaf, dropout=0.1)
        return out.detach(), torch.autograd.grad(out, leaf, out.detach())[0]

    graph, (out, d_v) = captured(step)
    outs = []
    for _ in range(2):
        graph.replay()
        outs.append(out.clone())
        assert_one_dropout_mask(out, v, d_v, rtol=2e-3)
    assert not torch.equal(*outs)


@pytest.mark.parametrize("paged", [False, True])
def test_a_graph_follows_lengths_and_pages_changed_in_place(cuda, paged):
    problem = qkv(cuda, batch=(4,), queries=1, keys=1024)
    problem["kv_lengths"] = torch.full((4,), 16, dtype=torch.int32, device=cuda)
    if paged:
        problem |= {name: problem[name].view(256, 16, 2, 64) for name in "kv"}
        problem["page_table"] = torch.arange(256, dtype=torch.int32, device=cuda).view(4, 64)
    graph, out = captured(lambda: attention(**problem))
    problem["kv_lengths"].copy_(torch.tensor([1024, 3, 0, 0]))
    if paged:
        problem["page_table"].copy_(torch.randperm(256).view(4, 64))
    for _ in range(2):
        graph.replay()
        assert torch.equal(out, attention(**problem))
    assert out[1].any()
    assert not out[2:].any()


def test_a_graph_trains_on_any_packing(cuda):
    problem = qkv(cuda, batch=(), queries=512)
    edges = ints([0, 10, 20, 30], cuda)

    def step():
        leaves = [x.detach().requires_grad_() for x in problem.values()]
        out = attention(*leaves, q_offsets=edges, kv_offsets=edges, causal=True)
        return out.detach(), *torch.autograd.grad(out, leaves, problem["q"])

    graph, results = captured(step)
    edges.copy_(torch.tensor([0, 300, 300, 500]))
    graph.replay()
    assert_same(results, step())


def test_compiled_with_cuda_graphs(cuda):
    layer = functools.partial(attention, causal=True)
    compiled = torch.compile(lambda q, k, v: layer(q, k, v), fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        problem = qkv(cuda)
        assert_same(with_gradients(compiled, problem), with_gradients(layer, problem))


def test_compiled_cuda_graphs_draw_new_masks(cuda):
    compiled = torch.compile(
        lambda q: attention(q, q, q, dropout=0.5), fullgraph=True, mode="reduce-overhead"
    )
    q = randn(2, 48, 4, 64, device=cuda)
    assert len({compiled(q).float().sum().item() for _ in range(5)}) == 5


@pytest.mark.parametrize("policy", [{}, {"context_fn": checkpoint_contexts}])
def test_a_compiled_checkpoint_has_one_mask_for_both_passes(cuda, policy):
    def block(q, k, v):
        return attention(q.sin(), k, v, dropout=0.25)

    def checkpointed(q, k, v):
        return checkpoint(block, q, k, v, use_reentrant=False, **policy)

    q, k, v = qkv(cuda).values()
    out = torch.compile(checkpointed, fullgraph=True, backend="aot_eager")(q, k, v.requires_grad_())
    (d_v,) = torch.autograd.grad(out, v, out.detach())
    assert_one_dropout_mask(out, v, d_v, rtol=2e-3)


def test_work_is_queued_on_the_current_stream(cuda):
    q, k, v = qkv(cuda, queries=128).values()
    attention(q, k, v)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for value in range(1, 6):
            torch.cuda._sleep(20_000_000)
            v.fill_(value)
            assert_same(attention(q, k, v), torch.full_like(q, value))


def test_many_threads_and_streams(cuda):
    problems = [qkv(cuda, queries=100 + 50 * index) for index in range(4)]
    expected = [with_gradients(attention, problem) for problem in problems]
    torch.cuda.synchronize()

    def work(index):
        with torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(20):
                assert_same(with_gradients(attention, problems[index]), expected[index])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


def test_streams_and_graphs_that_run_one_kernel_at_once(cuda):
    """Blocks draw their work from a counter, which these calls must not share."""
    q, k, v = qkv(cuda, queries=1500, heads=16).values()
    values = [v + index for index in range(24)]  # so that stale memory never holds the answer
    expected = [attention(q, k, value, causal=True) for value in values]
    streams = [torch.cuda.Stream() for _ in range(3)]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=streams[0]):
        replayed = [attention(q, k, value, causal=True) for value in values]
    torch.cuda.synchronize()

    torch.cuda._sleep(200_000_000)  # all is queued meanwhile, and then starts together
    outs = []
    for stream in streams:
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            outs.append([attention(q, k, value, causal=True) for value in values])
    graph.replay()
    torch.cuda.synchronize()
    for got in (*outs, replayed):
        assert all(map(torch.equal, got, expected))


def test_the_global_deterministic_switch(cuda):
    problem = qkv(cuda, queries=2048, heads=8)
    expected = with_gradients(functools.partial(attention, deterministic=True), problem)
    torch.use_deterministic_algorithms(True)
    try:
        for _ in range(10):
            torch.testing.assert_close(with_gradients(attention, problem), expected, rtol=0, atol=0)
    finally:
        torch.use_deterministic_algorithms(False)


def test_tf32_only_where_allowed(cuda, monkeypatch):
    problem = qkv(cuda, queries=256, dtype=torch.float32)
    exact = formula.attention(*(x.double() for x in problem.values()))
    errors = {}
    for precision in ("tf32", "ieee"):
        monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", precision)
        errors[precision] = (attention(**problem) - exact).norm() / exact.norm()
    assert errors["ieee"] < 1e-5 < errors["tf32"] < 2e-3


def needs_gib(count):
    if torch.cuda.mem_get_info()[0] < count << 30:
        pytest.skip(f"it needs {count} GiB free on the GPU")


@pytest.mark.slow
def test_more_than_two_billion_elements(cuda):
    needs_gib(44)
    shape = (2**31 // (256 * 8 * 128) + 2, 256, 8, 128)
    leaves = [randn(*shape, device=cuda).requires_grad_() for _ in range(3)]
    out = attention(*leaves, causal=True)
    results = [out.detach(), *torch.autograd.grad(out, leaves, leaves[0].detach())]
    for sequence in (0, len(out) // 2, -1):
        exact = [x.detach()[sequence].double().requires_grad_() for x in leaves]
        truth = formula.attention(*exact, causal=True)
        for got, expected in zip(results, [truth, *torch.autograd.grad(truth, exact, exact[0])], strict=True):
            assert (got[sequence] - expected).norm() < check.LIMITS["bf16"] * expected.norm()


@pytest.mark.slow
def test_a_million_tokens(cuda):
    needs_gib(24)
    inputs = Inputs(Workload("", True, "bf16", 1, 1, 1, 10**6, 10**6, 64, 64, causal=True), cuda)
    errors = check.Reference(inputs).errors(peers.heedful_call(inputs, None))
    assert all(error < check.LIMITS["bf16"] for error in errors.values()), errors


@pytest.mark.slow
def test_ten_thousand_deterministic_passes_under_load(cuda):
    leaves = [x.requires_grad_() for x in qkv(cuda, queries=1024, heads=8, dim=128).values()]
    out = attention(*leaves, causal=True, deterministic=True)
    d_out, matrix, other = torch.randn_like(out), randn(4096, 4096, device=cuda), torch.cuda.Stream()

    def backward():
        return torch.cat([x.flatten() for x in torch.autograd.grad(out, leaves, d_out, retain_graph=True)])

    first, differs = backward(), torch.zeros((), dtype=torch.bool, device=cuda)
    torch.cuda.synchronize()
    for _ in range(10_000):
        with torch.cuda.stream(other):
            matrix @ matrix
        differs |= (backward() != first).any()
    assert not differs
