"""heedful.torch.flex_attention, and PyTorch's under install(), against PyTorch's own."""

import functools
import inspect
import warnings
from unittest import mock

import formula
import pytest
import torch
from formula import assert_accurate, assert_same, randn, with_gradients
from torch.nn.attention import flex_attention as pytorch
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, create_block_mask

import heedful
import heedful.torch
from heedful.torch import _block_mask

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")


def problem_on(device="cpu", length=40):
    sizes = {"q": (2, 4, length, 64), "k": (2, 2, length, 64), "v": (2, 2, length, 64), "table": (4, length)}
    return {name: randn(*shape, device=device) for name, shape in sizes.items()}


def documents(device="cpu", length=40, block=8):
    ids = torch.arange(length, device=device) * 2 // length
    rule = pytorch.and_masks(lambda b, h, i, j: j <= i + b, lambda b, h, i, j: ids[i] == ids[j])
    return create_block_mask(rule, 2, None, length, length, device, BLOCK_SIZE=block)


def layer(flex, q, k, v, table, block_mask):
    out, aux = flex(
        q,
        k,
        v,
        lambda s, b, h, i, j: s + table[h, i - j],
        block_mask,
        enable_gqa=True,
        return_aux=AuxRequest(lse=True),
    )
    return out, aux.lse


def unfused(q, k, v, score_mod, block_mask, enable_gqa, return_aux):
    rows = (x.transpose(1, 2) for x in (q, k, v))
    out, lse = formula.attention(*rows, score_mod=score_mod, mask_mod=block_mask.mask_mod, return_lse=True)
    return out.transpose(1, 2), pytorch.AuxOutput(lse=lse)


def calls():
    return sum(heedful.call_counts().values())


def test_the_signature_is_pytorchs():
    ours, theirs = (inspect.signature(m.flex_attention).parameters.values() for m in (heedful.torch, pytorch))
    assert [(p.name, p.kind, p.default) for p in ours] == [(p.name, p.kind, p.default) for p in theirs]


@pytest.mark.parametrize("compiled", [False, True])
def test_the_drop_in(device, compiled):
    sizes = (300, 128) if device.type == "cuda" else (40, 8)
    problem = problem_on(device, sizes[0]) | {"block_mask": documents(device, *sizes)}
    ours = functools.partial(layer, heedful.torch.flex_attention)
    ours = torch.compile(ours, fullgraph=True, backend="aot_eager") if compiled else ours
    assert_accurate(with_gradients(ours, problem), functools.partial(layer, unfused), problem)


def test_the_tables_rule_and_full_blocks_skip_the_function():
    q, k, v, _ = problem_on(length=16).values()
    one, partial, full = (
        torch.tensor(x, dtype=torch.int32) for x in ([[[1, 1]]], [[[[0, 1], [1, 0]]]], [[[[1, 0], [0, 1]]]])
    )
    blocks = BlockMask.from_kv_blocks(
        one, partial, one.new_tensor([[[0, 1]]]), full, 8, lambda b, h, i, j: j % 2 == 0
    )
    mask = (torch.arange(16) % 2 == 0).repeat(16, 1)
    mask[:8, 8:], mask[8:, :8] = False, True
    out, aux = heedful.torch.flex_attention(
        q, k[:1], v[:1], None, blocks, enable_gqa=True, return_aux=AuxRequest(max_scores=True)
    )
    scores = (q @ k[:1].repeat_interleave(2, 1).mT / 8).where(mask, -torch.inf)
    assert_same((out, aux.max_scores), (scores.softmax(-1) @ v[:1].repeat_interleave(2, 1), scores.amax(-1)))
    assert aux.lse is None and out.is_contiguous()


@pytest.mark.parametrize("made_in_inference", [False, True])
def test_tables_are_read_again_when_they_change(device, made_in_inference):
    q, k, v, _ = problem_on(device, 256).values()

    def blocks_for(rule):
        return create_block_mask(rule, None, None, 256, 256, device)

    def attend(blocks):
        return heedful.torch.flex_attention(q, k, v, None, blocks, enable_gqa=True)

    def halves(b, h, i, j):
        return i // 128 == j // 128

    with torch.inference_mode(made_in_inference):
        blocks = blocks_for(halves)
        first = attend(blocks)
        blocks.full_kv_indices.copy_(blocks.full_kv_indices.flip(2))
        assert_same(attend(blocks), attend(blocks_for(lambda b, h, i, j: i // 128 != j // 128)))
        blocks.full_kv_indices = blocks_for(halves).full_kv_indices
        assert_same(attend(blocks), first)


def test_a_block_mask_is_read_once_and_trains_after_inference():
    q, k, v, _ = problem_on().values()
    blocks = documents()
    with torch.inference_mode():
        heedful.torch.flex_attention(q, k, v, None, blocks, enable_gqa=True)
    with mock.patch.object(_block_mask, "from_tables", wraps=_block_mask.from_tables) as read:
        for _ in range(3):
            out = heedful.torch.flex_attention(q.requires_grad_(), k, v, None, blocks, enable_gqa=True)
            out.sum().backward()
    assert read.call_count == 1


def test_faulty_calls():
    q, k, v, _ = problem_on().values()
    one_row = documents()[:, :, 2]
    one_row.mask_mod = pytorch.noop_mask
    for options, message in [
        ({"enable_gqa": False}, "needs enable_gqa"),
        ({"block_mask": documents(length=48)}, r"made for the lengths \(48, 48\)"),
        ({"return_lse": True, "return_aux": AuxRequest()}, "both given"),
        ({"block_mask": one_row}, "tables for 8 queries, but there are 40"),
    ]:
        with pytest.raises(ValueError, match=message):
            heedful.torch.flex_attention(q, k, v, **{"enable_gqa": True} | options)


@pytest.mark.parametrize("backend", [None, "aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_install_routes_pytorchs(device, backend):
    problem = problem_on(device) | {"block_mask": documents(device)}
    theirs = functools.partial(layer, pytorch.flex_attention)
    with heedful.torch.install(), warnings.catch_warnings():
        warnings.filterwarnings("error", "heedful|flex_attention called")
        before, routed = (
            calls(),
            theirs if backend is None else torch.compile(theirs, fullgraph=True, backend=backend),
        )
        assert_accurate(with_gradients(routed, problem), functools.partial(layer, unfused), problem)
        assert calls() == before + 1


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16])
def test_install_keeps_the_overflow_of_narrow_integers(dtype):
    q, ids = randn(1, 2, 16, 16), (torch.arange(16) * 7919).to(dtype)

    def score_mod(s, b, h, i, j):
        return s + (ids[i] - ids[j]) / 64 + (ids[j] * 3) % 5 + (ids[i].long() * 3) % 7 + ~ids[j] / 64

    expected = pytorch.flex_attention(q, q, q, score_mod)
    before = heedful.call_counts()["cpu"]
    with heedful.torch.install():
        torch.testing.assert_close(pytorch.flex_attention(q, q, q, score_mod), expected, atol=1e-4, rtol=1e-4)
    assert heedful.call_counts()["cpu"] == before + 1


def test_install_leaves_what_it_cannot_trace_with_one_warning():
    q, _, _, _ = problem_on().values()

    def run():
        return pytorch.flex_attention(q, q, q, lambda s, b, h, i, j: torch.asinh(s))

    with heedful.torch.install(), pytest.warns(match="leaves this attention to PyTorch.*asinh") as caught:
        before, results = calls(), [run(), run()]
    assert sum("heedful" in str(warning.message) for warning in caught) == 1
    assert_same(results, [run()] * 2)
    assert calls() == before


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_install_keeps_the_layout_where_the_batch_is_not_outermost(backend):
    rows = randn(6, 2, 3, 8).permute(1, 2, 0, 3)

    def run():
        return [pytorch.flex_attention(q, rows, rows[..., :4]) for q in (rows, rows[:1].expand_as(rows))]

    expected = run()
    with heedful.torch.install():
        got = run() if backend is None else torch.compile(run, fullgraph=True, backend=backend)()
    assert_same(got, expected)
    assert [x.stride() for x in got] == [x.stride() for x in expected]
