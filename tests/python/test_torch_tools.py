"""The native functions under tools and modes of PyTorch that change what a call may assume."""

import ast
import contextlib
import functools
import re
from pathlib import Path

import pytest
import torch
from formula import assert_one_dropout_mask, assert_same, ints, qkv, with_gradients
from recording import recorded_passes
from torch.utils.flop_counter import FlopCounterMode, sdpa_backward_flop_count, sdpa_flop_count

import heedful.torch
from heedful.torch import attention, scores


@pytest.mark.parametrize(
    ("budget", "backend"),
    [(0.0, "aot_eager"), (0.1, "aot_eager"), pytest.param(0.1, "inductor", marks=pytest.mark.slow)],
)
def test_a_compiler_that_recomputes_keeps_one_dropout_mask(device, budget, backend):
    def layer(q, k, v):
        return attention(q.sin(), k.sin(), v, dropout=0.25)

    torch.compiler.reset()
    q, k, v = (x.requires_grad_() for x in qkv(device, dtype=torch.float32).values())
    compiled = torch.compile(layer, fullgraph=True, backend=backend)
    with torch._functorch.config.patch(activation_memory_budget=budget):
        outs = [compiled(q, k, v) for _ in range(2)]
    assert not torch.equal(*outs)
    for out in outs:
        assert_one_dropout_mask(out, v, *torch.autograd.grad(out, v, out), rtol=1e-4)


@pytest.mark.parametrize("way", [contextlib.nullcontext, torch.autograd.graph.save_on_cpu])
def test_options_made_under_inference_mode_serve_training(device, way):
    problem = qkv(device)
    with torch.inference_mode():
        rows = torch.rand(1, 1, 1, 48, device=device) < 0.7
        options = {"mask": rows.expand(2, 4, 48, 48), "kv_starts": ints([0, 3], device)}
    expected = with_gradients(attention, problem | {name: x.clone() for name, x in options.items()})
    with way():
        assert_same(with_gradients(attention, problem | options), expected)
    out = attention(problem["q"].requires_grad_(), problem["k"], problem["v"], **options)
    assert [
        x.untyped_storage().nbytes()
        for x in out.grad_fn.saved_tensors
        if x is not None and x.dtype == torch.bool
    ] == [48]


@pytest.mark.parametrize("installed", [False, True])
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_the_compiled_drop_in_takes_such_a_mask_as_pytorch_does(device, backend, installed):
    module = torch.nn.functional if installed else heedful.torch

    def layer(q, k, v):
        return module.scaled_dot_product_attention(q, k, v, mask)

    with torch.inference_mode():
        mask = torch.rand(8, 8, device=device) < 0.8
    problem = qkv(device, queries=8, heads=8, kv_heads=8)
    torch.compiler.reset()
    with heedful.torch.install() if installed else contextlib.nullcontext(), recorded_passes() as passes:
        got = with_gradients(torch.compile(layer, fullgraph=True, backend=backend), problem)
        assert [one.name for one in passes] == ["forward", "backward"]
        assert_same(got, with_gradients(layer, problem))


def counted(function, problem):
    with FlopCounterMode(display=False) as counter:
        with_gradients(function, problem)
    return counter.get_total_flops()


def test_flops_are_counted_as_for_pytorchs_attention():
    problem = qkv(queries=6, keys=10, kv_heads=4, dim=8)
    problem["v"] = problem["v"][..., :4]
    shapes = [x.transpose(1, 2).shape for x in problem.values()]
    expected = sdpa_flop_count(*shapes) + sdpa_backward_flop_count((2, 4, 6, 4), *shapes)
    assert counted(functools.partial(attention, causal=True), problem) == expected
    packed = {name: x.flatten(0, 1) for name, x in problem.items()}
    assert (
        counted(attention, packed | {"q_offsets": ints([0, 6, 12]), "kv_offsets": ints([0, 10, 20])})
        == expected
    )
    assert counted(scores, {"q": problem["q"], "k": problem["k"]}) == 4 * 2 * (2 * 4 * 6 * 10 * 8)


WITHOUT_PRIVATE_NAMES = """
import pkgutil
from unittest import mock
import pytest, torch, formula

with mock.patch.object(pkgutil, "resolve_name", side_effect=AttributeError), pytest.warns(match="has no"):
    import heedful.torch as ht
from recording import recorded_passes

def both(function):
    def call(q, k, v):
        if function is formula.attention:
            return function(q, k, v, return_lse=True)
        halves = [function(q, k[:, part], v[:, part], return_lse=True) for part in (slice(9), slice(9, None))]
        return ht.merge(*zip(*halves))
    return call

problem = formula.qkv()
formula.assert_accurate(formula.with_gradients(both(ht.attention), problem), both(formula.attention), problem)
q, k, v = problem.values()
with torch.autograd.forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
    ht.attention(torch.autograd.forward_ad.make_dual(q, q), k, v)

def doubled(q):
    mul = torch.ops.aten.mul
    return ht.attention(q, k, v, score_mod=lambda score, *_: mul(mul.Tensor(score, 4), 0.5), scale=0.25)

for function in (doubled, torch.compile(doubled, backend="eager")):
    torch.testing.assert_close(function(q), ht.attention(q, k, v, scale=0.5))

from torch.nn.attention.flex_attention import flex_attention
with mock.patch.object(pkgutil, "resolve_name", side_effect=AttributeError):
    with pytest.warns(match="leaves flex_attention to PyTorch"):
        ht.install()
with recorded_passes() as passes:
    routed = torch.nn.functional.scaled_dot_product_attention(q, q, q)
    torch.testing.assert_close(flex_attention(q, q, q), routed)
assert len(passes) == 1

from heedful.transformers._mask import make_mask
with pytest.raises(RuntimeError, match="has no torch._C:DisableTorchFunctionSubclass, so heedful cannot"):
    make_mask(1, 2, 2).sum()
"""


def test_a_pytorch_without_the_private_names(run_python):
    run_python("-c", WITHOUT_PRIVATE_NAMES)


def test_private_names_are_reached_only_through_the_guards():
    """Or the test above would not take them away. An operator's name is no Python name."""
    private = re.compile(r"(torch|Tensor|dist)(?!\.ops\.aten)(\.\w+)*\.(_[^_]|ops\.higher_order)")
    package, found = Path(heedful.__file__).resolve().parent, []
    for path in package.rglob("*.py"):
        if path.name in ("_private.py", "_dispatcher.py") or path.parent.name == "_bench":
            continue
        for node in ast.walk(ast.parse(path.read_text())):
            names = [ast.unparse(node)] if isinstance(node, ast.Attribute) else []
            if isinstance(node, (ast.Import, ast.ImportFrom)):
                names = [f"{getattr(node, 'module', '')}.{x.name}".lstrip(".") for x in node.names]
            found += [f"{path.name}: {name}" for name in names if private.match(name)]
    assert not found
