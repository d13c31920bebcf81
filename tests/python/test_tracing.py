"""What the tracers of NumPy and PyTorch make of a function, and when they may remember it."""

import functools
import itertools
import math
import random
import types

import formula
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from formula import assert_accurate, assert_same, qkv, with_gradients

import heedful.numpy
from heedful import _guards
from heedful._options import Settings
from heedful.torch import _tracing, _varying, attention
from heedful.torch._tracing import Extras, traced

IDS = torch.tensor([2, 0, 1, 1, 0, 2, 2, 1, 0], dtype=torch.int16)
LONG_IDS = IDS.long()


def in_place(s, t, i, j):
    alias = s = s * 1
    s += t[0, j]
    s.mul_(0.5)
    return alias


def in_no_grad(s, t, i, j):
    with torch.no_grad():
        fixed = s * t[0, j]
    return s * fixed


# Of the score, a table, the query's index and the key's.
IN_PYTORCH = [
    lambda s, t, i, j: s + (i - j) // 3 + (j - i) % -4 + torch.div(i - j, 2, rounding_mode="trunc"),
    lambda s, t, i, j: s * torch.fmod(i - j, 3) + (s * 2).detach() // 1 + s % 0.7 + (i - j).sign(),
    lambda s, t, i, j: torch.fmod(s, torch.inf) + torch.fmod(3 * s, 0.7),
    lambda s, t, i, j: s + t[LONG_IDS[i], -1 - j] * t[1][i] + t.flip(0)[2, j] + IDS[j],
    lambda s, t, i, j: s.clamp(-0.5, 0.5) + torch.clamp(i - j, min=-2, max=3) + t[0, j].clamp_min(0),
    lambda s, t, i, j: (0 * t)[0, j].clamp(min=0) + F.relu(s - s) + s + (t - t.detach())[1, j].clamp(max=0),
    lambda s, t, i, j: torch.where((i > j) ^ (j == 2), s, -1.0) + s.where(~(i < 3), t[0, 0]),
    lambda s, t, i, j: s.masked_fill(i < j, -torch.inf) + torch.tensor(0.5) * i.new_ones(()),
    lambda s, t, i, j: torch.sigmoid(1e4 * s) * 0 + s.sigmoid() + F.logsigmoid(s) + F.softplus(s) + F.silu(s),
    lambda s, t, i, j: F.gelu(s) + F.gelu(s, approximate="tanh") + F.elu(s) + F.leaky_relu(s, 0.2),
    lambda s, t, i, j: s**2 + 2**s + (s.abs() + 1) ** t[0, j] + (i**2 + 3**j + 2**i + j ** (i % 3)) % 5,
    lambda s, t, i, j: s.exp().log1p() + s.expm1() + s.exp2().log2() + s.cosh().log10() + s.sinh().atan(),
    lambda s, t, i, j: s.sin() * s.cos() + s.tanh().tan() + s.erf() + (s * s + 1).rsqrt().sqrt().reciprocal(),
    lambda s, t, i, j: (
        s * ((3 * s).floor() + (3 * s).ceil() + (3 * s).round() + (3 * s).trunc() + (3 * s).int())
    ),
    lambda s, t, i, j: s + ((i << 2 | j >> 1) & 5) + (i * 100).to(torch.int8) / 64 + (i % 2).bool() * s,
    lambda s, t, i, j: torch.maximum(s, t[0, j]) + torch.min(s, t[1, i]) + torch.logaddexp(s, t[2, j]),
    lambda s, t, i, j: (
        s.add(t[0, j], alpha=2) * s.detach() + ((i > 1) + (j > 1)) - torch.logical_and(i, j).long()
    ),
    lambda s, t, i, j: s * (10**j).double().log10().floor() / 8 + j.masked_fill(i > j, 1.5),
    in_place,
    in_no_grad,
]


@pytest.mark.parametrize("expression", IN_PYTORCH)
def test_operations_of_pytorch(expression):
    def layer(attend, q, k, v, table):
        return attend(q, k, v, score_mod=lambda s, b, h, i, j: expression(s, table, i, j) + table[2, j])

    problem = qkv(queries=9, dim=4, dtype=torch.float64) | {"table": torch.randn(3, 9, dtype=torch.float64)}
    torch.set_default_dtype(torch.float64)  # for the formula's quotients of integers
    try:
        got = with_gradients(functools.partial(layer, attention), problem)
        assert_accurate(got, functools.partial(layer, formula.attention), problem)
    finally:
        torch.set_default_dtype(torch.float32)


def test_short_vectors_are_written_out():
    def traced_layer(q, k, v, table):
        def score_mod(s, b, h, i, j):
            return s + torch.dot(table[i], table[j]) + (table[i][1:] * table[j, :2]).sum(-1)

        return attention(
            q, k, v, score_mod=score_mod, mask_mod=lambda b, h, i, j: (lists[i] == j[None]).any(-1)
        )

    def plain_layer(q, k, v, table):
        bias, mask = (
            table @ table.T + table[:, 1:] @ table[:, :2].T,
            (lists[..., None] == torch.arange(9)).any(1),
        )
        return formula.attention(q, k, v, bias=bias, mask=mask)

    lists, problem = torch.randint(9, (9, 4)), qkv(queries=9, dim=4) | {"table": torch.randn(9, 3)}
    assert_accurate(with_gradients(traced_layer, problem), plain_layer, problem)


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x)
    backward = staticmethod(lambda ctx, gradient: -gradient)


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        (lambda s, i: s if i > 2 else 0, r"Python `if`.*torch\.where"),
        (lambda s, i: max(s, 0), r"`max`.*torch\.maximum"),
        (lambda s, i: math.exp(s), r"module math.*torch\.exp"),
        (lambda s, i: [1, 2][i], "Python list"),
        (lambda s, i: torch.lgamma(s), "uses lgamma, which cannot be traced"),
        (lambda s, i: s.cumsum(0), "uses cumsum"),
        (lambda s, i: s.round(decimals=2), "round with decimals"),
        (lambda s, i: IDS[s], "an index must be one integer"),
        (lambda s, i: IDS[i, i], "more indices"),
        (lambda s, i: s + IDS, r"returns an array of shape \(9,\)"),
        (lambda s, i: s & 1, "bitwise AND"),
        (lambda s, i: s * (x := torch.ones(9))[i] + x.mul_(2)[i], "in place after reading it"),
        (lambda s, i: IDS.add_(i), "changes a captured tensor"),
        (lambda s, i: s + torch.ones(9, device="meta")[i], "a tensor on meta"),
        (lambda s, i: Reversed.apply(s), "autograd.Function"),
        (lambda s, i: None, "returns None"),
        (lambda s, i: sum(s * n for n in range(400)), "at most 1024"),
        (lambda s, i: sum(torch.ones(9)[i] for _ in range(17)), "17 captured tensors"),
    ],
)
def test_what_cannot_be_traced_is_named(expression, message):
    with pytest.raises(ValueError, match=message):
        attention(**qkv(queries=9), score_mod=lambda s, b, h, i, j: expression(s, i))


def test_a_mask_must_be_a_function_that_gives_bools():
    with pytest.raises(ValueError, match="mask_mod returns a number"):
        attention(**qkv(), mask_mod=lambda b, h, i, j: i - j)
    with pytest.raises(ValueError, match="mask_mod is of type Tensor"):
        attention(**qkv(), mask_mod=IDS)


WIDTH = 1
CONFIG = types.SimpleNamespace(inner=types.SimpleNamespace(width=1))


def width_of(config):
    return config.inner.width


class Window:
    def __init__(self):
        self.width, self.widths = 1, [1]

    def __call__(self, b, h, i, j):
        return (i - j).abs() < self.width

    def listed(self, b, h, i, j):
        return all_of([(i - j).abs() < width for width in self.widths])


def all_of(terms):
    return functools.reduce(torch.logical_and, terms)


def test_no_change_gives_a_stale_result(monkeypatch):
    problem, width, window, widths = qkv(queries=9, dim=4), 1, Window(), torch.ones(2, dtype=torch.int8)
    options, generator = {"width": 1}, random.Random()

    def by_default(b, h, i, j, width=1):
        return (i - j).abs() < width

    def set_all(value):
        nonlocal width, other
        width = window.width = window.widths[0] = options["width"] = CONFIG.inner.width = value
        monkeypatch.setitem(globals(), "WIDTH", value)
        by_default.__defaults__, other = (value,), torch.tensor([value] * value)
        widths.fill_(value)
        by_default.width = tagged.width = value
        start.fill_(value)
        generator.random = lambda: value

    other, tagged, start, counts = None, torch.ones(1), torch.tensor(0), torch.arange(9)[None]
    functions = [
        lambda b, h, i, j: (i - j).abs() < width,
        lambda b, h, i, j: (i - j).abs() < WIDTH,
        lambda b, h, i, j: (i - j).abs() < CONFIG.inner.width,
        lambda b, h, i, j: (i - j).abs() < width_of(CONFIG),
        lambda b, h, i, j: (i - j).abs() < options["width"],
        lambda b, h, i, j: (i - j).abs() < generator.random(),
        lambda b, h, i, j: (i - j).abs() < widths[b],
        lambda b, h, i, j: (i - j).abs() < widths.sum() // 2,
        lambda b, h, i, j: (i - j).abs() < widths[0].item(),
        lambda b, h, i, j: (i - j).abs() < len(other),
        lambda b, h, i, j: (i - j).abs() < len(torch.arange(9)[: widths[0]]),
        lambda b, h, i, j: (i - j).abs() < (torch.arange(9) < widths[0]).nonzero().shape[0],
        lambda b, h, i, j: (i - j).abs() < counts[b * 0, start:][0],
        lambda b, h, i, j: (i - j).abs() < (lambda x: x.width)(by_default),
        lambda b, h, i, j: (i - j).abs() < (lambda x: x.width)(tagged),
        lambda *indices: by_default(*indices),
        window,
        window.listed,
    ]
    for value in (1, 2, 3, 1):
        set_all(value)
        expected = attention(**problem, window=(value - 1, value - 1))
        for function in (*functions, functools.partial(by_default, width=value)):
            assert_same(attention(**problem, mask_mod=function), expected)


def test_the_walk_gives_up_on_a_long_chain_before_the_stack_does():
    chain = [torch.ones(9) for _ in range(1000)]
    for tensor, following in itertools.pairwise(chain):
        tensor.following = following
    for first, is_remembered in ((chain[0], False), (chain[-3], True)):
        found = _guards.snapshot(_tracing._RULES, None, lambda b, h, i, j, first=first: first[j] > 0)
        assert (found is not None) == is_remembered


def test_a_new_closure_over_new_tensors_is_not_run_again(monkeypatch):
    problem, runs = qkv(queries=9, dim=4), []
    steps = heedful._symbols.Trace.steps
    monkeypatch.setattr(heedful._symbols.Trace, "steps", lambda *given: runs.append(1) or steps(*given))

    def layer(attend, q, k, v, table, second):
        return attend(q, k, v, score_mod=lambda s, b, h, i, j: torch.tanh(s) * table.exp()[j] + second[i] * s)

    for shared in (False, False, True, True, False):
        table = torch.randn(9)
        given = problem | {"table": table, "second": table if shared else torch.randn(9)}
        assert_same(layer(attention, **given), layer(formula.attention, **given))
    assert len(runs) == 2
    assert_accurate(
        with_gradients(functools.partial(layer, attention), given),
        functools.partial(layer, formula.attention),
        given,
    )


def test_a_number_that_keeps_changing_leaves_the_program(monkeypatch):
    monkeypatch.setattr(_varying, "compiles_kernels", lambda q: True)
    problem, programs = qkv(queries=9, dim=4), set()
    for n in range(10, 30):
        functions = {
            "score_mod": lambda s, b, h, i, j, n=n: s * (n / 7) - 0.25 * j,
            "mask_mod": lambda b, h, i, j, n=n: j * 3 <= i + n,
        }
        assert_accurate(
            with_gradients(attention, problem | functions), formula.attention, problem | functions
        )
        found = traced(Extras(**functions), problem["q"], Settings(), ())
        programs.add(found[:2])
    assert len(programs) == 3 and len(found.captured) == 2


@pytest.mark.parametrize(
    ("mask", "settings", "stays"),
    [
        (lambda n: lambda b, h, i, j: (j <= i) & (i - j < n), Settings(), True),
        (
            lambda n: lambda b, h, i, j: i.new_ones((), dtype=torch.bool) & ((i - j).abs() <= n),
            Settings(),
            True,
        ),
        (lambda n: lambda b, h, i, j: j - i < n, Settings(causal=True), False),
        (lambda n: lambda b, h, i, j: j < n, Settings(), False),
        (lambda n: lambda b, h, i, j: j <= i + n + h, Settings(), False),
        (lambda n: lambda b, h, i, j: (i - j).abs() > n, Settings(), False),
        (lambda n: lambda b, h, i, j: (i & n) < (j & 7), Settings(), False),
        (lambda n: lambda b, h, i, j: i + i - j - j < n, Settings(), False),
    ],
)
def test_a_changing_number_stays_only_where_it_sets_a_window(monkeypatch, mask, settings, stays):
    monkeypatch.setattr(_varying, "compiles_kernels", lambda q: True)
    found = [traced(Extras(None, mask(n)), torch.ones(1), settings, ()) for n in range(40, 44)]
    assert len(found[-1].captured) == (0 if stays else 1)


def test_numpy_sees_new_values_in_an_array_of_a_class():
    class Config:
        widths = np.array([1])

    x = np.random.default_rng(0).standard_normal((9, 1, 4))
    for width in (1, 3):
        Config.widths[0] = width
        out = heedful.numpy.attention(x, x, x, mask_mod=lambda b, h, i, j: abs(i - j) <= Config.widths[0])
        np.testing.assert_allclose(out, heedful.numpy.attention(x, x, x, window=(width, width)))


class Biases:
    def __init__(self, table):
        self.tables = {"first": table}

    def at(self, h, j):
        return self.tables["first"][h, j]


@pytest.mark.parametrize("batch", [(2,), (2, 2, 2)])
def test_numpy_agrees_with_pytorch(batch):
    def functions(xp, table, ids):
        held = Biases(table)

        def score_mod(s, b, h, i, j, scale=0.5):
            s += xp.exp(table.T)[ids[j], h] * scale + held.at(h, -1 - j)
            return xp.where(i % 2 == b, xp.tanh(s), xp.clip(s, -1, 1)) + xp.minimum(i, j) // 2 * s

        return {"score_mod": score_mod, "mask_mod": lambda b, h, i, j: xp.logical_or(j <= i, ids[j] == 2)}

    def in_pytorch(table, **problem):
        return attention(**problem, **functions(torch, table, IDS), return_max_logits=True)

    for _ in range(2):  # the second time from the cache
        problem = qkv(batch=batch, queries=9, dim=4) | {"table": torch.randn(4, 9)}
        q, k, v, table = (x.numpy() for x in problem.values())
        options = functions(np, table, IDS.numpy())
        (out, largest), vjp = heedful.numpy.attention_vjp(q, k, v, **options, return_max_logits=True)
        expected = in_pytorch(**{name: x.requires_grad_() for name, x in problem.items()})
        expected += torch.autograd.grad(expected[0], list(problem.values()), expected[0])
        assert_same(tuple(map(torch.from_numpy, (out, largest, *vjp(out, captured=[table])))), expected)
    np.testing.assert_allclose(
        np.einsum("...hts,...shd->...thd", heedful.numpy.scores(q, k, **options), v.repeat(2, -2)),
        out,
        atol=1e-5,
    )
    with pytest.raises(ValueError, match="no gradient"):
        vjp(out, captured=[table.copy()])


def test_numpys_reciprocal_of_an_integer_is_an_integer():
    x = np.random.default_rng(0).standard_normal((9, 1, 4))
    out = heedful.numpy.attention(x, x, x, score_mod=lambda s, b, h, i, j: s + np.reciprocal(2 * j - 3))
    bias = np.reciprocal(2 * np.arange(9) - 3).astype(float).reshape(1, 1, 9)
    np.testing.assert_allclose(out, heedful.numpy.attention(x, x, x, bias=bias))


def reusing_an_array(s, i):
    factor = np.ones(())
    s = s * factor
    factor += 1
    return s + factor


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        (reusing_an_array, "in place after reading"),
        (lambda s, i: s if i else 0, r"Python `if`.*numpy\.where"),
        (lambda s, i: np.arange(9)[i], "make arrays outside"),
        (lambda s, i: np.arccos(s), "uses arccos"),
    ],
)
def test_what_numpy_cannot_trace_is_named(expression, message):
    with pytest.raises(ValueError, match=message):
        heedful.numpy.attention(*np.ones((3, 9, 1, 4)), score_mod=lambda s, b, h, i, j: expression(s, i))
