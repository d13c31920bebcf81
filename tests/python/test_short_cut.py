"""The short cut of eager calls gives what the general way does, or leaves the call to it."""

import contextlib
import functools
import itertools
from unittest import mock

import formula
import pytest
import torch
from formula import assert_accurate, assert_same, ints, qkv, randn, with_gradients

from heedful import _native
from heedful._options import read_options, usual_places
from heedful.torch import _eager, _seeds, attention, scaled_dot_product_attention


def only_the_short_cut(module="_attention"):
    return mock.patch(
        f"heedful.torch.{module}.read_options", side_effect=AssertionError("it took the long way")
    )


def the_long_way(function=attention):
    def call(**arguments):
        with mock.patch.object(_eager, "_read_usual", return_value=None):
            return function(**arguments)

    return call


Q, K, V, OTHER = torch.zeros(4, 1).unbind()
VALUES = [None, True, False, 0, 2**63, 0.0, 0.5, "cpu", OTHER, (3, None), (1, True), (1,), [2, 0], ()]


def test_both_readers_agree():
    served = set()
    for name, value in itertools.product([*usual_places(), "unknown"], VALUES):
        if (read := _eager._read_usual(Q, K, V, {name: value})) is None:
            continue
        arrays, settings = read_options(torch.Tensor, Q, K, V, {name: value})
        assert list(map(id, read[0])) == list(map(id, arrays))
        assert repr(read[1]) == repr(settings)
        assert list(map(id, read[2])) == [id(array) for array in arrays if array is not None]
        served |= {name} if value is not None else set()
    assert served == usual_places().keys()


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
def test_options_stay_on_the_short_cut(device, kind):
    problem = qkv(device, queries=20, dtype=torch.bfloat16) | some_options(device)[kind]
    with only_the_short_cut():
        got = with_gradients(attention, problem)
    used = {name: x for name, x in problem.items() if x is not None and name != "dropout"}
    assert_accurate(got, formula.attention, used)


@pytest.mark.parametrize("trained", formula.TRAINED)
def test_any_one_input_may_be_trained(device, trained):
    problem = qkv(device, queries=20, dtype=torch.bfloat16) | some_options(device)["trained arrays"]
    expected = with_gradients(the_long_way(), problem)
    others = {name: x for name, x in problem.items() if name != trained}
    with only_the_short_cut():
        got = with_gradients(functools.partial(attention, **others), {trained: problem[trained]})
    assert_same(got, {name: expected[name] for name in got})


def test_other_shapes_stay_on_the_short_cut(device):
    q, k, v = randn(2, 20, 8, 64, device=device, dtype=torch.bfloat16).split([4, 2, 2], 2)
    offsets = ints([0, 7, 20], device)
    for problem in (
        {"q": q, "k": k, "v": v, "dropout": 0.5, "seed": offsets[1].long()},
        {"q": q, "k": k, "v": v, "dropout": 0.5, "seed": 2**63 - 1},
        {"q": q.contiguous(), "k": k, "v": v[..., :32]},
        {"q": q[0], "k": k[0], "v": v[0], "q_offsets": offsets, "kv_offsets": offsets, "max_q_len": 13},
    ):
        expected = with_gradients(the_long_way(), problem)
        with only_the_short_cut():
            got = with_gradients(attention, problem)
        assert_same(got, expected)
        assert all(got[name].stride() == expected[name].stride() for name in got)


def test_the_drop_in_takes_masks_on_the_short_cut(device):
    def drop_in(q, k, v, bias=None, mask=None):
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        return scaled_dot_product_attention(q, k, v, mask if bias is None else bias, enable_gqa=True)

    noise = randn(20, 31, device=device, dtype=torch.bfloat16)
    for options in ({"bias": noise}, {"mask": noise > 0}):
        problem = qkv(device, queries=20, keys=31, dtype=torch.bfloat16) | options
        expected = with_gradients(the_long_way(drop_in), problem)
        with only_the_short_cut("_sdpa"):
            assert_same(with_gradients(drop_in, problem), expected)


@pytest.mark.parametrize("function", [attention, scaled_dot_product_attention])
@pytest.mark.parametrize("batch", [(2,), (1, 2), (2, 3, 2)])
def test_every_way_draws_one_seed(device, function, batch):
    q = randn(*batch, 8, 8, 64, device=device, dtype=torch.bfloat16)
    # Broadcasting turns the drop-in off the short cut, after the draw.
    k = q if function is attention else q[:1]
    dropout = {"dropout" if function is attention else "dropout_p": 0.5}
    if q.is_cuda:
        settled_seed(q)
    results = []
    # Hooks, like a checkpoint's, send a call to the operator.
    for way in (contextlib.nullcontext(), torch.autograd.graph.save_on_cpu()):
        torch.manual_seed(3)
        with way:
            results.append({call: function(q, k, k, **dropout) for call in ("first", "second")})
    assert_same(*results)
    assert not torch.equal(*results[0].values())


def test_dropout_stays_on_the_short_cut(device):
    q, k, v = qkv(device, dtype=torch.bfloat16).values()
    if q.is_cuda:
        settled_seed(q)
    with only_the_short_cut():
        assert not torch.equal(attention(q, k, v, dropout=0.5), attention(q, k, v, dropout=0.5))


def test_philox_gives_the_published_words():
    assert _native.philox(0, 0) == 0x6627E8D5_E169C58D


def settled_seed(like):
    """After the GPU has answered the trial."""
    _seeds.eager_seed(like)
    torch.cuda.synchronize()
    return _seeds.eager_seed(like)


def test_the_host_draws_the_seeds_that_the_gpu_would(cuda):
    like = torch.zeros(1, device=cuda)
    assert type(settled_seed(like)) is int
    draws = []
    for draw in (_seeds.new_seed, _seeds.eager_seed):
        torch.manual_seed(2**64 - 5)
        torch.cuda.default_generators[like.get_device()].set_offset(2**34 - 40)
        draws.append([(int(draw(like)), float(torch.rand_like(like))) for _ in range(10)])
    assert draws[0] == draws[1]


def test_the_gpu_draws_the_seed_if_the_host_disagrees(cuda):
    with (
        mock.patch.object(_seeds, "_agreement", _seeds._Agreement()),
        mock.patch.object(_native, "philox", return_value=7),
    ):
        assert isinstance(settled_seed(torch.zeros(1, device=cuda)), torch.Tensor)


def test_the_short_cut_misses_nothing_that_changes_a_call():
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
