"""Options that the front ends know only from the table: lists of keys, slices for key heads, lookback."""

import functools
import inspect

import numpy as np
import pytest
import torch
from formula import assert_same, ints, qkv, randn, with_gradients
from recording import recorded_passes

import heedful.numpy
from heedful._table import FIELDS
from heedful.torch import attention, scores

BLOCK = (2, 3)


def lists(*leading, rows=4):
    """Two of the three blocks of keys, for each block of queries."""
    return torch.rand(*leading, rows, 3).argsort(-1)[..., :2]


def by_mask(function, q, k, *v, kv_indices, index_block=BLOCK, bias=None, **options):
    """The same call, with a mask for the lists and a slice for each query head."""

    def each_head(x):
        return None if x is None else x.repeat_interleave(q.shape[-2] // x.shape[-3], -3)

    mask = each_head((kv_indices[..., None] == torch.arange(3)).any(-2))
    return function(q, k, *v, mask=mask, mask_block=index_block, bias=each_head(bias), **options)


def listed(q, k, v, **options):
    return attention(q, k, v, index_block=BLOCK, **options)


def masked(q, k, v, **options):
    return by_mask(attention, q, k, v, **options)


def test_every_keyword_of_the_table_is_in_the_signatures():
    keywords = {field.keyword for field in FIELDS} - {""}
    assert {"kv_indices", "index_block", "batch_invariant", "precise_gradients"} <= keywords
    for function in (attention, heedful.numpy.attention):
        assert keywords <= inspect.signature(function).parameters.keys()


@pytest.mark.parametrize(("batch", "own"), [((2,), (2,)), ((2, 3, 2), (1, 1, 2)), ((2, 3, 2), (2, 1, 2))])
def test_batch_axes_fold(batch, own):
    problem = qkv(batch=batch, queries=8, dim=8) | {
        "bias": randn(*own, 2, 8, 8),
        "kv_indices": lists(*own, 2),
    }
    expected = with_gradients(masked, problem)
    assert_same(with_gradients(listed, problem), expected)
    out = heedful.numpy.attention(**{name: x.numpy() for name, x in problem.items()}, index_block=BLOCK)
    assert_same(torch.from_numpy(out), expected["result 0"])
    given = problem["q"], problem["k"]
    rest = {"kv_indices": problem["kv_indices"], "index_block": BLOCK}
    assert_same(scores(*given, **rest), by_mask(scores, *given, **rest))


@pytest.mark.parametrize("mapped", ["q", "kv_indices"])
def test_vmap(mapped):
    problem = qkv(queries=8, dim=8) | {"bias": randn(1, 2, 8, 8), "kv_indices": lists(2, 2)}
    problem[mapped] = torch.stack([problem[mapped], problem[mapped].flip(0)])

    def over(function):
        axes = {name: 0 if name == mapped else None for name in problem}
        return lambda **given: torch.vmap(lambda given: function(**given), (axes,))(given)

    assert_same(with_gradients(over(listed), problem), with_gradients(over(masked), problem))


@pytest.mark.parametrize("outer", [(), (2,), (2, 2)])
def test_packed_lists_are_packed_as_q_is(outer):
    problem = qkv(batch=(*outer, 2), queries=8, dim=8) | {"kv_indices": lists(*outer, 2, 2, rows=8)}
    packed = {name: problem[name].flatten(-4, -3) for name in "qkv"}
    offsets = ints([0, 8, 16]).expand(*outer, 3)
    indices = problem["kv_indices"].transpose(-4, -3).flatten(-3, -2)
    got = attention(**packed, q_offsets=offsets, kv_offsets=offsets, kv_indices=indices, index_block=(1, 3))
    assert_same(got, masked(**problem, index_block=(1, 3)).flatten(-4, -3))


def test_later_options_survive_compilation_and_export(tmp_path):
    class Layer(torch.nn.Module):
        def forward(self, q, k, v, kv_indices):
            return listed(q, k, v, kv_indices=kv_indices, precise_gradients=True, batch_invariant=False)

    problem = qkv(queries=8, dim=8) | {"kv_indices": lists(2, 2)}
    torch.export.save(torch.export.export(Layer(), (), problem), tmp_path / "layer.pt2")
    compiled = torch.compile(Layer(), fullgraph=True, backend="aot_eager")
    expected = with_gradients(masked, problem)
    for program in (compiled, torch.export.load(tmp_path / "layer.pt2").module()):
        with recorded_passes() as passes:
            assert_same(with_gradients(program, problem), expected)
        assert [(x.fields["precise_gradients"], x.fields["batch_invariant"]) for x in passes] == [
            (True, False)
        ] * 2


@pytest.mark.parametrize(("heads", "key_heads", "k_axes"), [(8, 4, ("y", "x")), (8, 2, "y"), (12, 3, None)])
def test_jax_shards_and_maps_slices_with_their_key_heads(heads, key_heads, k_axes):
    from jax_support import CPU, jax
    from jax_support import with_gradients as jax_gradients

    import heedful.jax

    def function(q, k, v, bias, **options):
        attend = functools.partial(heedful.jax.attention, **options)
        return jax.vmap(lambda q: attend(q, k, v, bias=bias))(q[None])

    indices = lists(2, key_heads).int().numpy()
    mask = (indices[..., None] == np.arange(3)).any(-2).repeat(heads // key_heads, 1)
    arrays = *CPU.qkv((2,), 8, 8, heads, key_heads, 8), CPU.normal(3, 1, key_heads, 8, 8)
    expected = jax_gradients(
        lambda q, k, v, bias: function(
            q, k, v, bias.repeat(heads // key_heads, 1), mask=mask, mask_block=BLOCK
        )
    )(*arrays)

    mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")).reshape(2, 2), ("x", "y"))
    specs = [jax.P(None, None, axes) for axes in (("y", "x"), k_axes, k_axes, None)]
    sharded = [
        jax.device_put(x, jax.NamedSharding(mesh, spec)) for x, spec in zip(arrays, specs, strict=True)
    ]
    got = jax_gradients(functools.partial(function, kv_indices=indices, index_block=BLOCK))(*sharded)
    CPU.assert_close(got, expected)


def by_windows(q, k, v, lookback):
    rows = zip(q, k, v, lookback.tolist(), strict=True)
    return torch.stack([attention(*x, causal=True, window=(n if n >= 0 else None, 0)) for *x, n in rows])


@pytest.mark.parametrize("way", ["eager", "compiled", "vmap", "numpy"])
def test_lookback_is_a_window_for_each_sequence(way):
    problem = qkv(batch=(3,), queries=8, dim=8) | {"lookback": ints([2, -1, 0])}
    expected = with_gradients(by_windows, problem)
    if way == "numpy":
        out = heedful.numpy.attention(**{name: x.numpy() for name, x in problem.items()}, causal=True)
        return assert_same(torch.from_numpy(out), expected["result 0"])

    def ours(q, k, v, lookback):
        return attention(q, k, v, causal=True, lookback=lookback)

    function = {
        "eager": ours,
        "compiled": torch.compile(ours, fullgraph=True, backend="aot_eager"),
        "vmap": lambda **given: torch.vmap(ours)(*given.values()),
    }[way]
    assert_same(with_gradients(function, problem), expected)


def test_jax_scans_over_layers_of_different_lookback():
    from jax_support import CPU, jax
    from jax_support import with_gradients as jax_gradients

    import heedful.jax

    attend = functools.partial(heedful.jax.attention, causal=True)

    def scanned(q, k, v):
        return jax.lax.scan(lambda x, n: (attend(x, k, v, lookback=n), None), q, np.int32([3, -1]))[0]

    def unrolled(q, k, v):
        return attend(attend(q, k, v, window=(3, 0)), k, v)

    arrays = CPU.qkv((2,), 8, 8, 4, 2, 8)
    CPU.assert_close(jax_gradients(scanned)(*arrays), jax_gradients(unrolled)(*arrays))
