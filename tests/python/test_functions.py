"""score_mod, mask_mod and max_logits in PyTorch: with other options, compilers and transforms."""

import functools

import formula
import pytest
import torch
from formula import assert_accurate, assert_same, ints, qkv, randn, with_gradients
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import heedful
import heedful.torch
from heedful.torch import attention


def layer(attend, q, k, v, table, shift=3, **options):
    def score_mod(score, b, h, i, j):
        return torch.tanh(score) * (b + 2) + table.T[(i - j) % 7, h] * table.sigmoid()[0, 1]

    return attend(q, k, v, score_mod=score_mod, mask_mod=lambda b, h, i, j: j <= i + shift + h, **options)


def problem_on(device="cpu", **sizes):
    return qkv(device, **{"queries": 20, "dim": 16} | sizes) | {"table": randn(4, 7, device=device)}


ours, plain = functools.partial(layer, attention), functools.partial(layer, formula.attention)


def test_functions_combine_with_options(device):
    problem = problem_on(device, queries=150, dim=64)
    problem |= {"bias": randn(1, 4, 1, 150, device=device), "sinks": randn(4, device=device)}
    lengths = ints([150, 90], device)
    problem |= {"q_lengths": lengths, "kv_lengths": lengths, "window": (70, None), "return_lse": True}
    assert_accurate(with_gradients(ours, problem), plain, problem)


@pytest.mark.parametrize(("size", "first"), [(96, 0), (20, 1)])
def test_a_long_trained_dot(device, size, first):
    """Rows that are aligned or not, with more partial derivatives than fit the registers or fewer."""

    def rotary(attend, q, k, v, table):
        left, right = table[:4, :, first:], table[4, :, first:]
        return attend(q, k, v, score_mod=lambda s, b, h, i, j: s + (left[h, i] * right[j]).sum(-1) / 8)

    problem = qkv(device, queries=70, dim=64) | {"table": randn(5, 70, first + size, device=device)}
    results = with_gradients(functools.partial(rotary, attention), problem)
    assert_accurate(results, functools.partial(rotary, formula.attention), problem)


def test_indices_count_within_packed_and_paged_sequences(device):
    problem = problem_on(device, queries=32, dim=64)
    expected, offsets = ours(**problem), ints([0, 32, 64], device)
    packed = {name: problem[name].flatten(0, 1) for name in "qkv"}
    assert_same(ours(**problem | packed, q_offsets=offsets, kv_offsets=offsets), expected.flatten(0, 1))
    pools = {name: problem[name].view(4, 16, 2, 64).flip(0) for name in "kv"}
    pages = {"page_table": ints([[3, 2], [1, 0]], device), "kv_lengths": ints([32, 32], device)}
    assert_same(ours(**problem | pools, **pages), expected)


@pytest.mark.parametrize("batch", [(), (2, 3), (2, 2, 3)])
def test_b_counts_along_the_last_batch_axis(batch):
    problem = problem_on(batch=batch)
    if len(batch) == 3:  # which would rather fold with the axis before it
        problem["bias"] = randn(2, 1, 1, 4, 20, 20)
    assert_accurate(with_gradients(ours, problem), plain, problem)


def test_scores_take_functions(device):
    def weights(function):
        return functools.partial(layer, lambda q, k, v, **options: function(q, k, **options), v=None)

    problem = problem_on(device)
    del problem["v"]
    expected = weights(lambda *arrays, **options: formula.weights_and_lse(*arrays, **options)[0])
    assert_accurate(with_gradients(weights(heedful.torch.scores), problem), expected, problem)


def test_only_a_captured_tensor_may_be_trained():
    problem = problem_on()
    expected = with_gradients(lambda table: plain(**problem | {"table": table}), {"table": problem["table"]})
    assert_same(
        with_gradients(lambda table: ours(**problem | {"table": table}), {"table": problem["table"]}),
        expected,
    )
    assert layer(heedful.torch.explain, **problem, return_max_logits=True).backend == "cpu"


def test_a_softcap_as_a_function_is_the_option(device):
    inputs = qkv(device, dim=48)
    for score_mod in (lambda s, *_: 3 * torch.tanh(s / 3), lambda s, *_: (s / 3.0).tanh() * 3):
        assert torch.equal(attention(**inputs, score_mod=score_mod), attention(**inputs, softcap=3.0))


@pytest.mark.parametrize("trains", [False, True])
def test_max_logits(device, trains):
    q, k, v = (x.requires_grad_(trains) for x in qkv(device, kv_heads=4).values())
    sinks, lengths = torch.full((4,), 50.0, device=device), ints([48, 0], device)
    options = {
        "causal": True,
        "diagonal": 0,
        "sinks": sinks,
        "kv_lengths": lengths,
        "return_max_logits": True,
    }
    scores = torch.einsum("thd,shd->hts", q[0].double(), k[0].double()).detach() / 8
    expected = scores.where(torch.ones_like(scores, dtype=bool).tril(), -torch.inf).amax(-1).float()
    with FlopCounterMode(display=False) as counter:  # which takes the operator
        by_operator = attention(q, k, v, **options)
    assert counter.get_total_flops() == 4 * q.numel() * 48
    for out, *_, largest in (by_operator, attention(q, k, v, **options, return_lse=True)):
        torch.testing.assert_close(largest[0], expected, rtol=1e-4, atol=1e-4)
        assert largest[1].isneginf().all() and not largest.requires_grad and out.requires_grad == trains


def test_max_logits_leave_the_other_derivatives():
    q, k, v = qkv(queries=6, dim=8, dtype=torch.float64).values()

    def hessian(function):
        return torch.func.jvp(torch.func.grad(lambda q: function(q).sin().sum()), (q,), (q.cos(),))

    got = hessian(lambda q: attention(q, k, v, return_max_logits=True)[0])
    assert_same(got, hessian(lambda q: attention(q, k, v)))


@pytest.mark.parametrize("batch", [(), (2,)])
@pytest.mark.parametrize("outer", [torch.func.jacfwd, torch.func.jacrev])
@pytest.mark.parametrize("inner", [torch.func.jacfwd, torch.func.jacrev])
def test_functions_have_the_formulas_hessian(outer, inner, batch):
    problem = problem_on(batch=batch, queries=3, dim=2, dtype=torch.float64)
    problem["table"] = problem["table"].double()

    def hessian(function):
        return outer(inner(lambda k: function(**problem | {"k": k}, softcap=2.0).sin().sum()))(problem["k"])

    torch.testing.assert_close(hessian(ours), hessian(plain))


def test_a_gradient_penalty_ignores_what_a_score_mod_makes_of_hidden_keys(device):
    problem = qkv(device, queries=20)

    def penalty(attend, root):
        def loss(**x):
            options = {"score_mod": lambda score, b, h, i, j: score.tanh() * root(i - j), "causal": True}
            (d_q,) = torch.autograd.grad(attend(**x, **options).sin().sum(), x["q"], create_graph=True)
            return d_q

        return loss

    got = with_gradients(penalty(attention, torch.sqrt), problem)
    assert_accurate(got, penalty(formula.attention, lambda x: x.abs().sqrt()), problem)


def test_a_mask_mod_may_read_the_positions_that_forces_are_taken_by():
    def force_loss(attend):
        def energy(x):
            q = x[:, None].expand(-1, 2, -1)
            return attend(q, q, q.cos(), mask_mod=lambda b, h, i, j: (x[i] - x[j]).square().sum(-1) < 3).sum()

        x = positions.clone().requires_grad_()
        (forces,) = torch.autograd.grad(energy(x), x, create_graph=True)
        return torch.autograd.grad(forces.square().sum(), x)

    positions = randn(12, 3, dtype=torch.float64)
    torch.testing.assert_close(force_loss(attention), force_loss(formula.attention))


def test_a_captured_tensor_has_only_its_gradient():
    problem = problem_on()
    q, table = problem["q"].requires_grad_(), problem["table"].requires_grad_()
    refused = functools.partial(pytest.raises, NotImplementedError, match="that score_mod captures")
    (d_q,) = torch.autograd.grad(ours(**problem).sum(), q, create_graph=True)
    with refused():
        d_q.sum().backward()
    with refused():
        torch.func.jvp(lambda x: ours(**problem | {"table": x}), (table,), (table,))

    # As in MeanFlow, which trains the output alone.
    out, tangent = torch.func.jvp(lambda x: ours(**problem | {"q": x}), (q,), (q.detach(),))
    expected = torch.autograd.grad(ours(**problem).sum(), table)
    torch.testing.assert_close(torch.autograd.grad(out.sum(), table, retain_graph=True), expected)
    with refused():
        tangent.sum().backward()


def test_a_vectorized_hessian():
    problem = problem_on(queries=3, dim=2, dtype=torch.float64)
    problem["table"] = problem["table"].double()

    def hessian(function):
        return torch.autograd.functional.hessian(
            lambda k: function(**problem | {"k": k}).sin().sum(), problem["k"], vectorize=True
        )

    torch.testing.assert_close(hessian(ours), hessian(plain))


def test_without_our_autograd_kernels_no_tangent_is_lost(monkeypatch):
    monkeypatch.setattr(heedful.torch._private, "HAS_AUTOGRAD_KERNELS", False)
    problem = problem_on(queries=3, dim=2)
    q, table = problem["q"].requires_grad_(), problem["table"]
    out = ours(**problem)
    with forward_ad.dual_level():
        with pytest.raises(NotImplementedError, match="no forward-mode derivative here"):
            ours(**problem | {"table": forward_ad.make_dual(table, table)})
        with pytest.raises(NotImplementedError, match="no forward-mode derivative here"):
            torch.autograd.grad(out, q, forward_ad.make_dual(out.detach(), out.detach()))


def test_a_third_derivative_with_a_function_is_refused():
    problem = problem_on(queries=3, dim=2)

    def along(function):
        return lambda q: torch.func.jvp(function, (q,), (q,))[1]

    with pytest.raises(NotImplementedError, match="no third derivative with a score_mod"):
        along(along(along(lambda q: ours(**problem | {"q": q}))))(problem["q"])


@pytest.mark.parametrize(("mapped", "batch"), [("q", (2,)), ("q", ()), ("table", (2,))])
def test_vmap(mapped, batch):
    problem = problem_on(batch=batch)
    problem[mapped] = torch.stack([problem[mapped], -problem[mapped]])
    axes = {name: 0 if name == mapped else None for name in problem}

    def over(function):
        return lambda **given: torch.vmap(lambda given: function(**given), (axes,))(given)

    assert_accurate(with_gradients(over(ours), problem), over(plain), problem)
    got, expected = (
        torch.vmap(torch.func.grad(lambda given, f=f: f(**given).sin().sum()), (axes,))(problem)
        for f in (ours, plain)
    )
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)


def test_checkpointing_runs_the_forward_pass_once():
    def saved(**problem):
        return checkpoint(ours, **problem, use_reentrant=False, context_fn=heedful.torch.checkpoint_contexts)

    problem = problem_on()
    expected, before = with_gradients(ours, problem), heedful.call_counts()["cpu"]
    assert_same(with_gradients(saved, problem), expected)
    assert heedful.call_counts()["cpu"] == before + 1


def test_compiled_code_follows_new_lengths_and_numbers(device):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    compiled = torch.compile(lambda **given: ours(**given), fullgraph=True, backend=backend)
    for length in (20, 24, 31):
        problem = problem_on(device, queries=length, dim=64) | {"shift": length - 17, "return_lse": True}
        assert_accurate(with_gradients(compiled, problem), plain, problem)
    assert len(graphs) == 2


@pytest.mark.slow
def test_a_graph_break_in_a_function_leaves_the_call_to_python():
    problem, width = qkv(queries=9, dim=4), torch.tensor(3)

    def windowed(**x):
        return attention(**x, mask_mod=lambda b, h, i, j: (i - j).abs() < width.item())

    compiled = torch.compile(windowed, backend="aot_eager")
    for value in (3, 5):
        width.fill_(value)
        assert_same(with_gradients(compiled, problem), with_gradients(windowed, problem))


def test_inductor(device):
    problem = problem_on(device, dim=64)
    compiled = torch.compile(lambda **given: ours(**given, return_max_logits=True)[0], fullgraph=True)
    assert_accurate(with_gradients(compiled, problem), plain, problem)


@pytest.mark.parametrize("strict", [False, True])
def test_export(tmp_path, strict):
    class Layer(torch.nn.Module):
        def forward(self, q, k, v, table):
            return ours(q, k, v, table)

    problem = problem_on()
    torch.export.save(torch.export.export(Layer(), (), problem, strict=strict), tmp_path / "layer.pt2")
    program, problem = torch.export.load(tmp_path / "layer.pt2").module(), problem_on()
    assert_same(with_gradients(program, problem), with_gradients(ours, problem))


@pytest.mark.parametrize("queries", [1, 150])
def test_an_offset_for_each_sequence_moves_a_window(device, queries):
    offsets = torch.zeros(2, 3, dtype=torch.int64, device=device)[:, 1]
    problem = qkv(device, batch=(2,), queries=queries, keys=700, dim=64)
    problem["mask_mod"] = lambda b, h, i, j: (i + offsets[b] >= j) & (i + offsets[b] - j < 300)
    for values in ([500, 0], [-20, 1100]):
        offsets.copy_(torch.tensor(values))
        assert_accurate(with_gradients(attention, problem), formula.attention, problem)


def test_a_graph_replays_functions_on_new_values(cuda):
    problem, offset = problem_on(cuda, queries=150, dim=64), torch.tensor(0, device=cuda)
    ours(**problem, shift=offset)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = ours(**problem, shift=offset)
    offset.fill_(40)
    problem["table"].normal_()
    graph.replay()
    assert torch.equal(out, ours(**problem, shift=offset))
    assert not torch.equal(out, ours(**problem, shift=0 * offset))


def test_an_index_out_of_range_is_an_error_on_the_cpu():
    short = torch.ones(5, dtype=torch.bool)
    with pytest.raises(ValueError, match="range"):
        attention(**qkv(), mask_mod=lambda b, h, i, j: short[j])
