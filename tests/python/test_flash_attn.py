"""The flash-attn drop-ins, against the formula with that package's conventions."""

import functools
import inspect
import itertools

import formula
import numpy as np
import pytest
import torch
from formula import assert_accurate, assert_same, ints, qkv, randn, with_gradients
from recording import recorded_passes
from torch.autograd import forward_ad

import heedful.torch
from heedful import flash_attn
from heedful.flash_attn import flash_attn_with_kvcache, v3

SHARED = "dropout_p softmax_scale causal window_size softcap alibi_slopes deterministic return_attn_probs"
SHARED_V3 = (
    "softmax_scale causal qv q_descale k_descale v_descale window_size attention_chunk softcap num_splits "
    "pack_gqa deterministic sm_margin return_attn_probs"
)
LENGTHS = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"
QUERIES, KEYS = [5, 0, 40, 9], [8, 3, 40, 4]


def offsets(lengths, device):
    return ints([0, *itertools.accumulate(lengths)], device)


def packed(device, queries=QUERIES, keys=KEYS):
    return qkv(device, batch=(), queries=sum(queries), keys=sum(keys))


def each_sequence(function, q, k, v):
    sequences = zip(range(len(KEYS)), q.split(QUERIES), k.split(KEYS), v.split(KEYS), strict=True)
    return torch.cat([function(*sequence) for sequence in sequences])


@pytest.mark.parametrize(
    ("function", "names"),
    [
        (flash_attn.flash_attn_func, f"q k v {SHARED}"),
        (flash_attn.flash_attn_qkvpacked_func, f"qkv {SHARED}"),
        (flash_attn.flash_attn_kvpacked_func, f"q kv {SHARED}"),
        (flash_attn.flash_attn_varlen_func, f"q k v {LENGTHS} {SHARED} block_table"),
        (flash_attn.flash_attn_varlen_qkvpacked_func, f"qkv cu_seqlens max_seqlen {SHARED}"),
        (flash_attn.flash_attn_varlen_kvpacked_func, f"q kv {LENGTHS} {SHARED}"),
        (
            flash_attn_with_kvcache,
            "q k_cache v_cache k v rotary_cos rotary_sin cache_seqlens cache_batch_idx cache_leftpad "
            "block_table softmax_scale causal window_size softcap rotary_interleaved alibi_slopes num_splits "
            "return_softmax_lse",
        ),
        (v3.flash_attn_func, f"q k v {SHARED_V3}"),
        (
            v3.flash_attn_with_kvcache,
            "q k_cache v_cache k v qv rotary_cos rotary_sin cache_seqlens cache_batch_idx cache_leftpad "
            "page_table cu_seqlens_q cu_seqlens_k_new max_seqlen_q rotary_seqlens q_descale k_descale "
            "v_descale softmax_scale causal window_size attention_chunk softcap rotary_interleaved "
            "scheduler_metadata num_splits pack_gqa sm_margin return_softmax_lse",
        ),
        (v3.flash_attn_combine, "out_partial lse_partial out out_dtype"),
        (v3.flash_attn_varlen_func, f"q k v {LENGTHS} seqused_q seqused_k {SHARED_V3}"),
    ],
)
def test_arguments_come_in_flash_attns_order(function, names):
    assert list(inspect.signature(function).parameters) == names.split()


@pytest.mark.parametrize("function", [flash_attn.flash_attn_func, v3.flash_attn_func])
@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({}, {}),
        ({"causal": True, "softmax_scale": 0.3}, {"causal": True, "scale": 0.3}),
        ({"window_size": (7, -1), "softcap": 2.0}, {"window": (7, None), "softcap": 2.0}),
        ({"window_size": (-1, 3), "softcap": -1.0}, {"window": (None, 3)}),
        (
            {"window_size": torch.tensor([3, 0]), "softcap": torch.tensor(2.0)},
            {"window": (3, 0), "softcap": 2.0},
        ),
        (
            {"window_size": (torch.tensor(-1), np.int64(2)), "causal": torch.tensor(False)},
            {"window": (None, 2)},
        ),
        (
            {"window_size": np.array([4, -1]), "softmax_scale": torch.tensor(0.25)},
            {"window": (4, None), "scale": 0.25},
        ),
    ],
)
def test_options_mean_what_they_do_in_flash_attn(device, function, theirs, ours):
    problem = qkv(device, queries=33, keys=50)
    got = with_gradients(functools.partial(function, **theirs), problem)
    assert_accurate(got, functools.partial(formula.attention, **ours), problem)


def test_varlen_with_alibi_aligns_each_sequence_bottom_right(device):
    problem, slopes = packed(device), torch.rand(len(KEYS), 4, device=device)
    lengths = offsets(QUERIES, device), offsets(KEYS, device), max(QUERIES), max(KEYS)

    def ours(q, k, v):
        return flash_attn.flash_attn_varlen_func(q, k, v, *lengths, causal=True, alibi_slopes=slopes)

    def one(index, q, k, v):
        return formula.attention(q, k, v, causal=True, alibi=slopes[index])

    assert_accurate(with_gradients(ours, problem), functools.partial(each_sequence, one), problem)


@pytest.mark.parametrize("name", ["qkvpacked", "kvpacked", "varlen_qkvpacked", "varlen_kvpacked"])
def test_stacked_inputs_pass_on_every_option(name):
    varlen, with_q = name.startswith("varlen"), "qkv" in name
    problem = qkv(batch=() if varlen else (2,), queries=20, heads=2)
    cuts = offsets([8, 12], "cpu")
    lengths = (cuts, cuts, 12, 12) if varlen else ()
    options = 0.25, 0.3, True, (6, -1), 3.0, torch.rand(2), True

    def stacked(q, k, v):
        torch.manual_seed(1)
        function = getattr(flash_attn, f"flash_attn_{name}_func")
        if with_q:
            return function(torch.stack([q, k, v], -3), *lengths[::2], *options)
        return function(q, torch.stack([k, v], -3), *lengths, *options)

    def native(q, k, v):
        torch.manual_seed(1)
        packing = {"q_offsets": cuts, "kv_offsets": cuts} if varlen else {}
        named = {"dropout": 0.25, "scale": 0.3, "window": (6, 0), "softcap": 3.0, "alibi": options[5]}
        return heedful.torch.attention(q, k, v, **named, **packing)

    assert_same(with_gradients(stacked, problem), with_gradients(native, problem))


def test_lse_has_no_gradient_and_each_versions_mark_on_empty_rows(device):
    q, k, v = (x.requires_grad_() for x in qkv(device, queries=5, keys=2).values())
    _, exact = formula.attention(q.double(), k.double(), v.double(), causal=True, return_lse=True)
    out, lse_2, weights = flash_attn.flash_attn_func(q, k, v, causal=True, return_attn_probs=True)
    _, lse_3 = v3.flash_attn_func(q, k, v, causal=True, return_attn_probs=True)
    assert not out[:, :3].any() and weights.numel() == 0
    assert lse_2[..., :3].isposinf().all() and lse_3[..., :3].isneginf().all()
    for lse in (lse_2, lse_3):
        assert not lse.requires_grad
        torch.testing.assert_close(lse[..., 3:], exact[..., 3:].float(), atol=1e-4, rtol=1e-4)
    assert v3.flash_attn_func(q, k[:, :0], v[:, :0], return_attn_probs=True)[1].isposinf().all()


@pytest.mark.parametrize("form", ["dense", "packed", "cache"])
@pytest.mark.parametrize(
    ("options", "by_column"),
    [
        ({"causal": True}, True),
        ({"window_size": (64, 0)}, True),
        ({"causal": True, "window_size": (5, -1)}, False),
        ({}, False),
    ],
)
def test_lse_has_version_2s_alibi(device, form, options, by_column):
    """Under a mask that is causal alone, its kernel adds slope · j to the scores."""
    slopes = torch.rand(2, 4, device=device).div(4).requires_grad_()
    q, k, v = qkv(device, queries=9, keys=20).values()
    starts, lengths = ([2, 0], [15, 20]) if form == "cache" else ([0, 0], [20, 20])
    shared = {"alibi_slopes": slopes} | options
    if form == "dense":
        lse = flash_attn.flash_attn_func(q, k, v, return_attn_probs=True, **shared)[1]
    elif form == "packed":
        edges = offsets([9, 9], device), offsets([20, 20], device), 9, 20
        rows = (x.flatten(0, 1) for x in (q, k, v))
        lse = flash_attn.flash_attn_varlen_func(*rows, *edges, return_attn_probs=True, **shared)[1]
        lse = lse.unflatten(1, (2, 9)).transpose(0, 1)
    else:
        shared |= {"cache_seqlens": ints(lengths, device), "cache_leftpad": ints(starts, device)}
        lse = flash_attn_with_kvcache(q, k, v, return_softmax_lse=True, **shared)[1]

    left, right = (None if side < 0 else side for side in options.get("window_size", (-1, -1)))
    for b, (start, length) in enumerate(zip(starts, lengths, strict=True)):
        own, keys = slopes[b].detach().double(), k[b, start:length].double()
        columns = torch.arange(len(keys), device=device)
        alibi = {"bias": own[:, None, None] * columns} if by_column else {"alibi": own}
        mask = {"causal": options.get("causal", False), "window": (left, right)}
        exact = formula.weights_and_lse(q[b].double(), keys, **alibi, **mask)[1]
        torch.testing.assert_close(lse[b].double(), exact, atol=1e-4, rtol=1e-4)


def chunked(q, k, v, size):
    i, j = torch.arange(q.shape[-3], device=q.device), torch.arange(k.shape[-3], device=q.device)
    mask = (i[:, None] + len(j) - len(i)) // size == j // size
    return formula.attention(q, k, v, mask=mask[None]) if len(i) else q


@pytest.mark.parametrize(("queries", "keys"), [(20, 31), (31, 20)])
def test_v3_attention_chunk(device, queries, keys):
    problem = qkv(device, queries=queries, keys=keys)
    got = with_gradients(functools.partial(v3.flash_attn_func, attention_chunk=6), problem)
    assert_accurate(got, functools.partial(chunked, size=6), problem)


def test_v3_varlen_uses_the_start_of_each_slot(device):
    problem, used_q, used_k = packed(device), [3, 0, 30, 9], [8, 1, 37, 2]
    lengths = (
        offsets(QUERIES, device),
        offsets(KEYS, device),
        40,
        40,
        ints(used_q, device),
        ints(used_k, device),
    )

    def one(index, q, k, v):
        out = chunked(q[: used_q[index]], k[: used_k[index]], v[: used_k[index]], 6)
        return torch.cat([out, torch.zeros_like(q[used_q[index] :])])

    got = with_gradients(
        lambda q, k, v: v3.flash_attn_varlen_func(q, k, v, *lengths, attention_chunk=6), problem
    )
    assert_accurate(got, functools.partial(each_sequence, one), problem)


def test_v3_qv_adds_its_product_with_v(device):
    problem = qkv(device, queries=9, keys=20) | {"bias": randn(2, 9, 4, 64, device=device)}

    def exact(q, k, v, bias):
        second = torch.einsum("bthd,bshd->bhts", bias, v.repeat_interleave(2, 2))
        return formula.attention(q, k, v, causal=True, scale=128**-0.5, bias=second * 128**-0.5)

    got = with_gradients(lambda q, k, v, bias: v3.flash_attn_func(q, k, v, None, True, bias), problem)
    assert_accurate(got, exact, problem)


def test_v3_qv_on_one_buffer_follows_tangents_and_vmap():
    (q, qv), latent, (d_k, d_v) = randn(2, 2, 3, 4, 8), randn(2, 5, 1, 16), randn(2, 2, 5, 1, 8)

    def attend(k, v):
        return v3.flash_attn_func(q, k, v, qv=qv)

    def tangent(k, v):
        with forward_ad.dual_level():
            out = attend(forward_ad.make_dual(k.detach(), d_k), forward_ad.make_dual(v.detach(), d_v))
            return forward_ad.unpack_dual(out).tangent

    k, v = latent.chunk(2, -1)
    assert_same(tangent(k, v), tangent(k.clone(), v.clone()))
    assert_same(torch.vmap(attend)(k[None], v[None])[0], attend(k, v))


def test_v3_varlen_takes_a_padded_batch_with_used_keys_alone(device):
    problem, used = qkv(device, queries=5), ints([3, 5], device)

    def ours(q, k, v):
        return v3.flash_attn_varlen_func(q, k, v, None, None, 5, 5, seqused_k=used, causal=True)

    exact = functools.partial(formula.attention, kv_lengths=used, causal=True)
    assert_accurate(with_gradients(ours, problem), exact, problem)


def test_v3_takes_stacked_heads():
    q, k, v = qkv(queries=9).values()
    got = v3.flash_attn_qkvpacked_func(torch.cat([q, k, v], 2), causal=True, num_heads_q=4)
    assert_same(got, formula.attention(q, k, v, causal=True))
    assert_same(v3.flash_attn_qkvpacked_func(torch.stack([k, k, v], 2)), formula.attention(k, k, v))


def test_v3_combines_splits(device):
    q, k, v = qkv(device, queries=5, dtype=torch.float32).values()
    parts = [v3.flash_attn_func(q, k[:, s], v[:, s], return_attn_probs=True) for s in (slice(2), slice(2, 5))]
    outs = torch.stack([parts[0][0], torch.full_like(q, torch.nan), parts[1][0]])
    lses = torch.stack([parts[0][1], torch.full_like(parts[0][1], -torch.inf), parts[1][1]]).mT
    expected, lse = formula.attention(q, k, v, return_lse=True)
    assert_same(v3.flash_attn_combine(outs, lses), (expected, lse.mT))
    given = torch.empty_like(q, dtype=torch.bfloat16)
    assert v3.flash_attn_combine(outs, lses, given, torch.bfloat16)[0] is given
    assert_same(given, expected.bfloat16())


def test_v3_combines_a_split_without_keys(device):
    q, k, v = qkv(device, queries=5, dtype=torch.float32).values()
    parts = [v3.flash_attn_func(q, k[:, :n], v[:, :n], return_attn_probs=True) for n in (0, 5)]
    outs, lses = (torch.stack(x) for x in zip(*parts, strict=True))
    assert_same(v3.flash_attn_combine(outs, lses.mT), (outs[1], lses[1].mT))


def test_v3_combine_rounds_only_to_out_dtype(device):
    outs, lses = randn(3, 2, 5, 4, 8, device=device, dtype=torch.bfloat16), torch.rand(3, 2, 5, 4).to(device)
    exact = (outs.double() * lses.double().softmax(0)[..., None]).sum(0)
    assert_close_to_exact(v3.flash_attn_combine(outs, lses, out_dtype=torch.float32)[0], exact)


def to_pages(cache, page_size):
    """(the pool, its table) with the pages of a (B, S, Hk, D) cache, in reverse order."""
    pool = cache.unflatten(1, (-1, page_size)).flatten(0, 1).flip(0)
    table = torch.arange(len(pool), dtype=torch.int32, device=cache.device).flip(0)
    return pool, table.view(len(cache), -1)


def assert_close_to_exact(got, exact):
    tolerance = 1e-5 if got.dtype == torch.float32 else 2 * torch.finfo(got.dtype).eps
    torch.testing.assert_close(got.double(), exact, atol=tolerance, rtol=tolerance, equal_nan=True)


def test_varlen_reads_a_paged_cache(device):
    q, (_, k, v) = randn(sum(QUERIES), 4, 64, device=device), qkv(device, batch=(4,)).values()
    (k_pool, table), (v_pool, _) = to_pages(k, 16), to_pages(v, 16)
    lengths = offsets(QUERIES, device), offsets(KEYS, device), 40, 40
    got = flash_attn.flash_attn_varlen_func(q, k_pool, v_pool, *lengths, causal=True, block_table=table)
    k, v = (torch.cat([rows[:n] for rows, n in zip(x, KEYS, strict=True)]).double() for x in (k, v))
    exact = each_sequence(lambda _, *rows: formula.attention(*rows, causal=True), q.double(), k, v)
    assert_close_to_exact(got, exact)


def rotated(x, angles, interleaved):
    """As a product of complex numbers, rounded to the dtype of x."""
    pairs = angles.shape[-1]
    first = torch.arange(pairs) * 2 if interleaved else torch.arange(pairs)
    second = first + (1 if interleaved else pairs)
    exact = x.to(torch.float64, copy=True)
    turned = torch.complex(exact[..., first], exact[..., second]) * torch.exp(1j * angles[:, :, None])
    exact[..., first], exact[..., second] = turned.real, turned.imag
    return exact.to(x.dtype)


@pytest.mark.parametrize("form", ["plain", "larger", "indexed", "paged"])
@pytest.mark.parametrize(
    ("queries", "new", "causal", "interleaved", "pairs"),
    [(1, 1, True, True, 32), (3, 3, True, False, 16), (3, 2, False, True, 16), (1, 4, False, None, 0)],
)
def test_kvcache_rotates_appends_and_attends(device, form, queries, new, causal, interleaved, pairs):
    q, k, v = qkv(device, batch=(3,), queries=queries, keys=new).values()
    lengths, starts = ints([0, 15, 44], device), ints([0, 4, 20], device)
    caches = [randn(3, 48, 2, 64, device=device) for _ in range(2)]
    for cache in caches:
        cache[torch.arange(48, device=device) >= lengths[:, None]] = torch.nan

    options = {"cache_seqlens": lengths, "cache_leftpad": starts, "causal": causal}
    exact_q, exact_k = q, k
    if pairs:
        angles = 6 * torch.rand(48, pairs, dtype=torch.float64, device=device)
        options.update(rotary_cos=angles.cos().float(), rotary_sin=angles.sin().float())
        options.update(rotary_interleaved=interleaved)
        steps = torch.arange(4, device=device)
        exact_q = rotated(q, angles[lengths[:, None] + steps[:queries] * causal], interleaved)
        exact_k = rotated(k, angles[lengths[:, None] + steps[:new]], interleaved)
    expected = [cache.double() for cache in caches]
    for row, length in enumerate(lengths.tolist()):
        expected[0][row, length : length + new], expected[1][row, length : length + new] = (
            exact_k[row],
            v[row],
        )
    used = {"kv_lengths": lengths + new, "kv_starts": starts, "causal": causal}
    exact = formula.attention(exact_q.double(), *(x.nan_to_num() for x in expected), **used)

    def stored(cache):
        if form == "paged":
            pool, options["block_table"] = to_pages(cache, 16)
            return pool
        if form == "indexed":
            options["cache_batch_idx"] = ints([5, 4, 3], device)
        larger = torch.cat([cache, torch.zeros_like(cache)])
        return {"plain": cache, "larger": larger, "indexed": larger.flip(0)}[form]

    caches = [stored(cache) for cache in caches]
    assert_close_to_exact(flash_attn_with_kvcache(q, *caches, k, v, **options), exact)
    for cache, wanted in zip(caches, expected, strict=True):
        assert_close_to_exact(cache, stored(wanted))
    assert lengths.tolist() == [0, 15, 44]


@pytest.mark.parametrize("layout", ["apart", "k then v", "v then k"])
@pytest.mark.parametrize("chunk", [0, 8])
def test_v3_kvcache_serves_a_packed_step(device, layout, chunk):
    """Three sequences in a pool that is larger than they are, with qv and rotary positions of their own."""
    queries, added, cached, padding, positions = [3, 0, 1], [3, 2, 1], [15, 4, 44], [2, 0, 9], [0, 7, 20]
    q, qv = randn(2, 4, 4, 32, device=device)
    k, v = randn(2, 6, 2, 32, device=device)
    caches = randn(2, 3, 48, 2, 32, device=device)
    angles = 6 * torch.rand(24, 8, dtype=torch.float64, device=device)
    (k_pool, table), (v_pool, _) = (to_pages(cache, 16) for cache in caches)
    pools = [torch.cat([pool, pool * torch.nan]) for pool in (k_pool, v_pool)]
    if layout != "apart":
        step = 1 if layout == "k then v" else -1
        pools = torch.cat(pools[::step], -1).chunk(2, -1)[::step]

    lengths = ints(cached, device)
    out, lse, *_ = v3.flash_attn_with_kvcache(
        q, *pools, k, v, qv, angles.cos().float(), angles.sin().float(), lengths, None, ints(padding, device),
        table, offsets(queries, device), offsets(added, device), 3, ints(positions, device), causal=True,
        attention_chunk=chunk, scheduler_metadata=v3.get_scheduler_metadata(3, 3, 48, 4, 2, 32, lengths),
        return_softmax_lse=True,
    )  # fmt: skip

    def turned(rows, b):
        return rotated(rows[None], angles[None, positions[b] : positions[b] + len(rows)], True)[0]

    exact = []
    for b, rows in enumerate(
        zip(q.split(queries), qv.split(queries), k.split(added), v.split(added), strict=True)
    ):
        end = cached[b] + added[b]
        caches[0, b, cached[b] : end], caches[1, b, cached[b] : end] = turned(rows[2], b), rows[3]
        keys, values = caches[:, b, padding[b] : end].double()
        longer = torch.cat([turned(rows[0], b), rows[1]], -1).double(), torch.cat([keys, values], -1)
        i, j = torch.arange(queries[b], device=device), torch.arange(len(keys), device=device)
        mask = (i[:, None] + len(j) - len(i)) // (chunk or 99) == j // (chunk or 99)
        if queries[b]:
            exact.append(formula.attention(*longer, values, causal=True, mask=mask[None]))
    assert_close_to_exact(out, torch.cat(exact))
    assert lse.shape == (4, 4)
    for pool, cache in zip(pools, caches, strict=True):
        assert_close_to_exact(pool[:9], to_pages(cache, 16)[0].double())


@pytest.mark.parametrize("function", [flash_attn_with_kvcache, v3.flash_attn_with_kvcache])
def test_one_split_decodes_the_bits_of_prefill(function):
    q, k, v = qkv(queries=300, dtype=torch.bfloat16).values()
    whole = heedful.torch.attention(q, k, v, causal=True, batch_invariant=True)
    with recorded_passes() as passes:
        step = function(q[:, -1:], k, v, cache_seqlens=300, causal=True, num_splits=1)
    assert passes[0].fields["batch_invariant"] and torch.equal(step, whole[:, -1:])


@pytest.mark.parametrize("paged", [False, True])
def test_an_append_that_does_not_fit_spares_the_gpu(cuda, paged):
    """The caches lie inside a larger buffer. Only the sequence that does not fit gets NaN."""
    q, k, v = qkv(cuda, queries=2).values()
    buffers = randn(2, 4, 16, 2, 64, device=cuda)
    expected = buffers.clone()
    expected[0, 1, 3:5], expected[1, 1, 3:5] = k[0], v[0]
    table = ints([[0], [1]], cuda) if paged else None
    out = flash_attn_with_kvcache(
        q, *buffers[:, 1:3], k, v, None, None, ints([3, 15], cuda), block_table=table
    )
    assert out[0].isfinite().all() and out[1].isnan().all() and torch.equal(buffers, expected)


def test_an_append_applies_a_lazy_negation():
    factors = torch.exp(6j * torch.rand(6, 4)).conj()
    caches = torch.zeros(2, 2, 2, 6, 2, 8)
    for pair, sin in zip(caches, (factors.imag, factors.imag.resolve_neg()), strict=True):
        flash_attn_with_kvcache(Q, *pair, NEW, NEW, factors.real, sin, cache_seqlens=2)
    assert torch.equal(*caches)


def test_an_append_is_seen_by_autograd():
    cache = torch.zeros(2, 6, 2, 8)
    loss = (cache * torch.ones(8, requires_grad=True)).sum()
    flash_attn_with_kvcache(Q, cache, cache.clone(), NEW, NEW, cache_seqlens=2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("length", [None, 5, 8])
def test_kvcache_with_one_length_for_all(device, length):
    q, k, v = qkv(device, queries=8).values()
    out, lse = flash_attn_with_kvcache(
        q.requires_grad_(), k, v, cache_seqlens=length, causal=True, return_softmax_lse=True
    )
    exact = formula.attention(q.double(), k[:, :length].double(), v[:, :length].double(), causal=True)
    assert_close_to_exact(out, exact)
    assert not out.requires_grad
    assert lse.isposinf().sum(-1).unique().tolist() == [8 - (length or 8)]


def decode_step(device):
    q, k, v = qkv(device, queries=1).values()
    angles = torch.rand(32, 32, device=device)
    table = ints([[3, 1], [0, 2]], device)

    def step(k_cache, v_cache, lengths):
        rotary = angles.cos(), angles.sin()
        return flash_attn_with_kvcache(q, k_cache, v_cache, k, v, *rotary, lengths, block_table=table)

    return step, [randn(4, 16, 2, 64, device=device) for _ in range(2)], ints([3, 20], device)


@pytest.mark.parametrize("compiled", [False, True])
def test_kvcache_has_no_gradient(compiled):
    def step(q, k_cache, v_cache, k):
        return flash_attn_with_kvcache(q, k_cache, v_cache, k, k, cache_seqlens=2)

    function = torch.compile(step, fullgraph=True, backend="aot_eager") if compiled else step
    q, k = (x.clone().requires_grad_() for x in (Q, NEW))
    caches = CACHE.clone(), CACHE.clone()
    assert not any(x.requires_grad for x in (function(q, *caches, k), *caches)) and caches[1][:, 2].all()


def test_an_append_refuses_a_tangent():
    q, k, v = torch.randn(3, 1, 1, 2, 8)
    caches = torch.randn(2, 1, 4, 2, 8)
    with pytest.raises(ValueError, match="q has a tangent"):
        torch.func.jvp(lambda q: flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=2), (q,), (q,))


def test_kvcache_compiles_whole():
    step, caches, lengths = decode_step("cpu")
    copies = [cache.clone() for cache in caches]
    got = torch.compile(step, fullgraph=True, backend="aot_eager")(*copies, lengths)
    assert_same((got, copies), (step(*caches, lengths), caches))


def test_kvcache_replays_in_a_cuda_graph(cuda):
    step, caches, lengths = decode_step(cuda)
    step(*caches, lengths)
    copies, graph = [cache.clone() for cache in caches], torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = step(*copies, lengths)
    lengths.copy_(ints([16, 31], cuda))
    graph.replay()
    assert_same((got, copies), (step(*caches, lengths), caches))


Q, NEW, CACHE = torch.ones(2, 1, 4, 8), torch.ones(2, 1, 2, 8), torch.zeros(2, 6, 2, 8)
FP8, COS = Q.to(torch.float8_e4m3fn), torch.ones(4, 4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: flash_attn.flash_attn_func(Q, Q, Q, 0.1, return_attn_probs=True), "dropout mask"),
        (lambda: flash_attn.flash_attn_func(Q, Q, Q, window_size=4), "window_size is 4"),
        (lambda: flash_attn.flash_attn_func(Q, Q, Q, window_size=(None, 0)), "with -1 for no bound"),
        (lambda: flash_attn.flash_attn_func(Q, Q, Q, softcap=None), "softcap is None"),
        (lambda: flash_attn.flash_attn_with_kvcache(Q, Q, Q, cache_seqlens=[1, 2]), "an integer or a Tensor"),
        (lambda: flash_attn.flash_attn_qkvpacked_func(Q), r"qkv has shape .* \(batch, length, 3"),
        (lambda: v3.flash_attn_func(FP8, FP8, FP8, qv=FP8, k_descale=COS), "must be the same tensor"),
        (lambda: v3.flash_attn_func(Q, Q, Q, k_descale=Q), "k_descale .* fp8"),
        (lambda: v3.flash_attn_func(Q, Q, Q, qv=NEW), "qv has shape"),
        (lambda: v3.flash_attn_combine(Q[None], Q), "lse_partial have shapes"),
        (lambda: v3.flash_attn_combine(Q[None], Q[None, ..., 0], out=NEW), "out is .* but must be"),
        (lambda: v3.flash_attn_func(Q, Q, Q, attention_chunk=-1), "attention_chunk is -1"),
        (lambda: v3.flash_attn_func(Q, Q, Q, attention_chunk=2.5), "attention_chunk is 2.5"),
        (lambda: v3.flash_attn_func(FP8, FP8, FP8, k_descale=0.5), "k_descale is of type float"),
        (lambda: v3.flash_attn_with_kvcache(Q, Q, Q, cache_batch_idx=[0, 1]), "cache_batch_idx is of type"),
        (lambda: v3.flash_attn_with_kvcache(Q[0], Q, Q, cu_seqlens_q=COS.int()), "cu_seqlens_q has shape"),
    ],
)
def test_what_is_not_offered_is_refused_by_name(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"v": None}, "k and v must be given together"),
        ({"cache_seqlens": None}, "need cache_seqlens"),
        ({"cache_seqlens": 6}, "cache_seqlens is 6, but must be from 0 to 5"),
        ({"cache_seqlens": torch.tensor([0, -1])}, "cache_seqlens holds -1"),
        ({"cache_seqlens": torch.tensor([1])}, "cache_seqlens has shape"),
        ({"k": NEW[:, :, :1]}, "k has shape"),
        ({"v": NEW.half()}, "v is torch.float16"),
        ({"rotary_cos": COS, "rotary_sin": COS, "cache_seqlens": 4}, "every new position"),
        ({"rotary_cos": COS, "rotary_sin": COS, "k": None, "v": None}, "needs new k and v"),
        (
            {"block_table": torch.tensor([[0], [1]]), "cache_seqlens": torch.tensor([0, 6])},
            "block_table has room",
        ),
        ({"cache_batch_idx": torch.tensor([0, -1])}, "cache_batch_idx holds -1"),
        ({"cache_batch_idx": torch.tensor([0, 1]), "block_table": torch.tensor([[0], [1]])}, "only one"),
    ],
)
def test_a_bad_append_is_refused_and_writes_nothing(change, message):
    with pytest.raises(ValueError, match=message) as error:
        flash_attn_with_kvcache(Q, CACHE, CACHE, **{"k": NEW, "v": NEW, "cache_seqlens": 2} | change)
    assert isinstance(error.value, RuntimeError)  # as flash-attn's is
    assert not CACHE.any()
