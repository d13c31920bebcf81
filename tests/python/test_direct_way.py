"""Eager calls that go straight to the library give what the registered operator does."""

import contextlib
import functools
import itertools
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import formula
import pytest
import torch
from formula import assert_accurate, assert_same, ints, qkv, randn, with_gradients
from recording import recorded_passes

from heedful import _native
from heedful._bench.memory import peak_bytes
from heedful._options import read_options
from heedful._table import FIELDS
from heedful.torch import _eager, _operators, attention, scaled_dot_product_attention


def only_the_direct_way():
    return mock.patch.object(_operators, "attention", side_effect=AssertionError("it took the operator"))


def by_the_operator(function=attention):
    def call(**arguments):
        with mock.patch.object(_eager, "attention", return_value=None):
            return function(**arguments)

    return call


Q, K, V, OTHER = torch.zeros(4, 1).unbind()
VALUES = [
    None,
    True,
    False,
    1,
    0,
    2**63,
    0.0,
    1.0,
    "cpu",
    OTHER,
    (3, None),
    (1, 1),
    (1, True),
    (1.0, 1),
    [2, 0],
    (),
]


def test_the_cache_of_keywords_changes_no_answer():
    """Some of the values are equal, though only one of them is valid."""

    def answer(read, *arguments):
        try:
            found = read(*arguments)
        except (TypeError, ValueError) as error:
            return str(error)
        return found and ([id(array) for array in found[0]], repr(found[1]))

    def split(*arguments):
        found = _native.split_options(_eager._READER, *arguments)
        return found and (_eager._as_arrays(*found[:2]), found[2])

    served, keywords = set(), {field.keyword for field in FIELDS}
    for name, value in itertools.product(sorted(keywords), VALUES):
        cached = answer(split, Q, K, V, {name: value})
        assert cached in (None, answer(read_options, torch.Tensor, Q, K, V, {name: value}))
        served |= {name} if isinstance(cached, tuple) and value is not None else set()
    assert served == keywords - {""}


def some_options(device):
    offsets = ints([0, 7, 20], device)
    return {
        "plain": {"causal": True, "scale": 0.2},
        "numbers": {"window": (5, None), "diagonal": 3, "softcap": 3.0, "dropout": 0.0, "mask": None},
        "constant arrays": {"mask": torch.rand(2, 1, 20, 20, device=device) < 0.7, "kv_starts": offsets[:2]},
        "trained arrays": {
            "bias": randn(1, 4, 20, 20, device=device).bfloat16(),
            "sinks": torch.ones(4).to(device),
        },
    }


@pytest.mark.parametrize("kind", some_options("cpu"))
def test_options_stay_on_the_direct_way(device, kind):
    problem = qkv(device, queries=20, dtype=torch.bfloat16) | some_options(device)[kind]
    with only_the_direct_way():
        got = with_gradients(attention, problem)
    used = {name: x for name, x in problem.items() if x is not None and name != "dropout"}
    assert_accurate(got, formula.attention, used)


@pytest.mark.parametrize("trained", formula.TRAINED)
def test_any_one_input_may_be_trained(device, trained):
    problem = qkv(device, queries=20, dtype=torch.bfloat16) | some_options(device)["trained arrays"]
    expected = with_gradients(by_the_operator(), problem)
    others = {name: x for name, x in problem.items() if name != trained}
    with only_the_direct_way():
        got = with_gradients(functools.partial(attention, **others), {trained: problem[trained]})
    assert_same(got, {name: expected[name] for name in got})


def test_other_shapes_stay_on_the_direct_way(device):
    q, k, v = randn(2, 20, 8, 64, device=device, dtype=torch.bfloat16).split([4, 2, 2], 2)
    offsets = ints([0, 7, 20], device)
    for problem in (
        {"q": q, "k": k, "v": v, "dropout": 0.5, "seed": offsets[1].long()},
        {"q": q, "k": k, "v": v, "dropout": 0.5, "seed": 2**63 - 1},
        {"q": q.contiguous(), "k": k, "v": v[..., :32]},
        {"q": q[0], "k": k[0], "v": v[0], "q_offsets": offsets, "kv_offsets": offsets, "max_q_len": 13},
    ):
        expected = with_gradients(by_the_operator(), problem)
        with only_the_direct_way():
            got = with_gradients(attention, problem)
        assert_same(got, expected)
        assert all(got[name].stride() == expected[name].stride() for name in got)


def test_earlier_calls_leave_the_memory_of_a_call_as_it_is():
    """The module recalls the size of a workspace, and allocates it before the call."""
    device = torch.device("cpu")  # a GPU's allocator rounds by what it has cached
    problem = qkv(device, queries=83, keys=291, dtype=torch.bfloat16)
    segments = {
        f"{side}_segments": (torch.arange(rows, device=device) // 40).expand(2, -1)
        for side, rows in (("q", 83), ("kv", 291))
    }
    kinds = [{}, segments, {"deterministic": True}, {"dropout": 0.5, "seed": 1}]
    steps = [functools.partial(with_gradients, attention, problem | options) for options in kinds]
    first = [peak_bytes(step, device) for step in steps]
    assert [peak_bytes(step, device) for step in reversed(steps)] == first[::-1]


def test_the_drop_in_takes_masks_on_the_direct_way(device):
    def drop_in(q, k, v, bias=None, mask=None):
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        return scaled_dot_product_attention(q, k, v, mask if bias is None else bias, enable_gqa=True)

    noise = randn(20, 31, device=device, dtype=torch.bfloat16)
    for options in ({"bias": noise}, {"mask": noise > 0}):
        problem = qkv(device, queries=20, keys=31, dtype=torch.bfloat16) | options
        expected = with_gradients(by_the_operator(drop_in), problem)
        with only_the_direct_way():
            assert_same(with_gradients(drop_in, problem), expected)


@pytest.mark.parametrize("function", [attention, scaled_dot_product_attention])
@pytest.mark.parametrize("batch", [(2,), (1, 2), (2, 3, 2)])
def test_every_way_draws_one_seed(device, function, batch):
    q = randn(*batch, 8, 8, 64, device=device, dtype=torch.bfloat16)
    # Broadcasting makes the drop-in start again, after the draw.
    k = q if function is attention else q[:1]
    dropout = {"dropout" if function is attention else "dropout_p": 0.5}
    results = []
    # Hooks, like a checkpoint's, send a call to the operator.
    for way in (contextlib.nullcontext(), torch.autograd.graph.save_on_cpu()):
        torch.manual_seed(3)
        with way:
            results.append({call: function(q, k, k, **dropout) for call in ("first", "second")})
    assert_same(*results)
    assert not torch.equal(*results[0].values())


def test_dropout_stays_on_the_direct_way(device):
    q, k, v = qkv(device, dtype=torch.bfloat16).values()
    with only_the_direct_way():
        assert not torch.equal(attention(q, k, v, dropout=0.5), attention(q, k, v, dropout=0.5))


def test_threads_never_share_a_seed(device):
    q = torch.zeros(1, 1, 1, 64, device=device, dtype=torch.bfloat16)
    attention(q, q, q, dropout=0.5)
    calls = 2000 if q.is_cuda else 100
    with recorded_passes() as passes, ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: [attention(q, q, q, dropout=0.5) for _ in range(calls)], range(4)))
    assert len(torch.stack([one.fields["seeds"] for one in passes]).unique()) == 4 * calls


def test_the_direct_way_misses_nothing_that_changes_a_call():
    q, k, v = qkv(dtype=torch.float16).values()
    bias = randn(1, 1, 48, 48, dtype=torch.float16)
    assert_same(attention(q, k, torch._neg_view(v)), -attention(q, k, v))
    assert_same(attention(q, k, v, bias=torch._neg_view(bias)), attention(q, k, v, bias=-bias))
    with pytest.raises(ValueError, match="alibi requires a gradient"):
        attention(q, k, v, alibi=torch.ones(4, requires_grad=True))
    with torch.autocast("cpu", torch.bfloat16):
        assert attention(q, k, v).dtype == attention(q.bfloat16(), k, v.float()).dtype == torch.bfloat16
        lowered = q.bfloat16(), k.bfloat16(), v.bfloat16()
        assert_same(attention(*lowered, bias=bias), attention(*lowered, bias=bias.bfloat16()))
    with torch.no_grad():
        assert not attention(q.requires_grad_(), k, v).requires_grad
    for wrong in ({"causal": "no"}, {"scale": "1"}, {"scale": float("nan")}, {"window": (1.0, 0)}):
        with pytest.raises(ValueError, match=next(iter(wrong))):
            attention(q, k, v, **wrong)
    out = attention(q, k, v)
    k += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()
