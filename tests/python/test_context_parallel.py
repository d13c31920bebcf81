"""Context parallelism on gloo processes. Run as a script, this file starts the ranks and checks them."""

import functools
import os
from unittest import mock

import formula
import gloo_ranks
import pytest
import torch
import torch.distributed as dist
from formula import assert_accurate, assert_same, qkv, randn, with_gradients
from pages import run_examples
from recording import recorded_passes
from torch.utils.checkpoint import checkpoint

import heedful.torch
from heedful import _ring_plan
from heedful._table import FIELDS
from heedful.torch import context_parallel
from heedful.torch.context_parallel import Layout, _stages


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_split_attention_equals_the_whole(run_python, tmp_path, ranks):
    gloo_ranks.assert_ranks_pass(run_python, __file__, tmp_path, ranks)


def test_two_processes_on_one_gpu(run_python, tmp_path, cuda):
    gloo_ranks.assert_ranks_pass(run_python, __file__, tmp_path, 2, "cuda")


def test_every_rank_has_the_same_causal_work_at_every_step():
    split, band = _ring_plan.Split(160, 8), _ring_plan.Band(-160, 0)
    for rank in range(8):
        stages = _stages.plan_of(rank, split, split, band, 1).stages
        assert [sum(stage.runs[run].keys.size for _, run in stage.blocks) for stage in stages] == [30] + [
            20
        ] * 7


def test_short_shards_share_their_kernel_calls():
    split, band = _ring_plan.Split(8 * 2048, 8), _ring_plan.Band(-8 * 2048, 0)
    for rank in range(8):
        stages = _stages.plan_of(rank, split, split, band, _stages.shards_per_stage(split)).stages
        assert [len(stage.blocks) for stage in stages] == [0, 2]


def test_a_ring_refuses_no_option_but_pages_fp8_and_batch_invariance():
    """A new option is refused by name until the planner knows it: teach it, or list it here."""
    refused = {field.keyword for field in FIELDS if field.name not in _ring_plan._SERVED} - {""}
    assert refused == {"page_table", "batch_invariant", "q_scale", "k_scale", "v_scale"}


def summed(results, group=None):
    """Each rank has a part of the gradient of a whole tensor."""
    results = {name: value.contiguous() for name, value in results.items()}
    for name, value in results.items():
        if name.startswith("d_"):
            dist.all_reduce(value, group=group)
    return results


class Split:
    """context_parallel.attention with whole tensors in and out, whose padding is NaN."""

    def __init__(self, group=None):
        self.group = group

    def __call__(self, q, k, v, through=lambda function: function, **options):
        layout, kv_layout = Layout(q.shape[-3], self.group), Layout(k.shape[-3], self.group)
        shards = [
            own.shard(x, -3, fill=torch.nan) for own, x in ((layout, q), (kv_layout, k), (kv_layout, v))
        ]

        def attend(*shards):
            return context_parallel.attention(
                *shards, layout=layout, kv_layout=kv_layout, return_lse=True, **options
            )

        out, lse = through(attend)(*shards)
        padding = ~layout.shard(torch.ones(layout.length, dtype=torch.bool, device=q.device), 0)
        assert not out[..., padding, :, :].any() and lse[..., padding].isneginf().all()
        return layout.unshard(out, -3), layout.unshard(lse, -1)

    def with_gradients(self, problem, **more):
        torch.manual_seed(1)
        return summed(with_gradients(functools.partial(self, **more), problem), self.group)

    def check(self, problem, **more):
        got = self.with_gradients(problem, **more)
        torch.manual_seed(1)
        assert_same(got, with_gradients(functools.partial(heedful.torch.attention, return_lse=True), problem))


def problems(device):
    """In fp64 on the CPU, so that any difference is a fault."""

    def sized(queries, keys=None, batch=(2,)):
        dim, dtype = (8, torch.float64) if device == "cpu" else (64, None)
        return qkv(device, batch=batch, queries=queries, keys=keys, dim=dim, dtype=dtype)

    def ints(*values):
        return torch.tensor(values, device=device)

    def wide(*shape):
        return randn(*shape, device=device, dtype=torch.float64 if device == "cpu" else torch.float32)

    lengths, documents = ints(37, 11), ints(1, 4, 4, 31, 33, 44)
    ids = torch.stack([torch.arange(45) // 13, torch.arange(45) // 20 - 1]).to(device)
    packed = sized(45, batch=()) | {"q_offsets": documents, "kv_offsets": documents, "causal": True}
    yield "causal", sized(698 if device == "cpu" else 1398, batch=(1,)) | {"causal": True}
    yield "7 tokens", sized(7) | {"causal": True}
    yield "window and sinks", sized(50) | {"window": (5, 0), "sinks": wide(4)}
    yield "packed with dropout", packed | {"dropout": 0.25, "seed": 3}
    precise = {"causal": True, "precise_gradients": True}
    yield "precise", sized(50) | precise | {"sinks": wide(4)}
    if device == "cuda":  # each further set of options would compile its own kernels
        return
    for length in (0, 1, 48):
        yield f"{length} tokens", sized(length)
    yield "two batch axes", sized(21, batch=(2, 3)) | {"causal": True, "dropout": 0.5}
    yield "no batch axis", sized(21, batch=()) | {"window": (None, 4), "scale": 0.2, "softcap": 1.5}
    yield "more keys", sized(13, 41) | {"causal": True, "alibi": torch.rand(4)}
    yield "more queries", sized(41, 13) | {"window": (3, 2), "sinks": wide(2, 4)}
    yield "no keys", sized(9, 0) | {"sinks": wide(4)}
    yield "diagonal", sized(30, 22) | {"causal": True, "diagonal": -4}
    yield "device diagonal", sized(30) | {"window": (6, 1), "diagonal": ints(-9, 12)}
    yield "same lengths", sized(45) | {"causal": True, "q_lengths": lengths, "kv_lengths": lengths}
    ragged = {"q_lengths": ints(20, 45), "kv_lengths": lengths, "kv_starts": ints(14, 2), "sinks": wide(4)}
    yield "lengths", sized(45) | ragged | {"causal": True, "alibi": torch.rand(2, 4)}
    yield "segments", sized(45) | {"q_segments": ids, "kv_segments": ids, "causal": True, "dropout": 0.3}
    yield "bias", sized(26, 35) | {"bias": wide(1, 4, 26, 35), "mask": torch.rand(2, 1, 1, 35) > 0.3}
    yield "row bias", sized(26) | {"bias": wide(2, 1, 26, 1), "mask": torch.rand(1, 4, 26, 26) > 0.5}
    yield "block mask", sized(47) | {"mask": torch.rand(2, 4, 12, 10) > 0.5, "mask_block": (4, 5)}
    yield "lookback", sized(45) | ragged | {"lookback": torch.tensor([7, -1])}
    yield "packed lookback", packed | {"causal": True, "lookback": torch.tensor([4, 0, -1, 2, 9])}
    yield "packed window", packed | {"window": (4, 0), "sinks": wide(4), "alibi": torch.rand(5, 4)}
    yield "packed diagonal", packed | {"diagonal": 2, "q_lengths": ints(3, 0, 20, 1, 11)}
    across = {"q_offsets": ints(0, 20, 23, 45), "kv_offsets": ints(2, 5, 28, 30), "kv_starts": ints(1, 9, 0)}
    across |= {"kv_lengths": ints(3, 20, 2), "dropout": 0.4, "sinks": wide(4), "window": (12, 3)}
    yield "packed across", sized(45, 30, batch=()) | across
    rows = torch.stack([documents, ints(0, 9, 9, 12, 40, 45)])
    yield "rows of packed", sized(45) | {"q_offsets": rows, "kv_offsets": rows, "dropout": 0.3}
    yield "precise packed", packed | precise | {"dropout": 0.25}
    yield "precise bias", sized(26) | precise | {"bias": wide(2, 4, 26, 1), "q_lengths": ints(3, 26)}
    lists = torch.rand(2, 2, 47, 50).argsort(-1)[..., :9] - 2
    yield "lists", sized(47) | {"kv_indices": lists, "causal": True}
    blocks = torch.rand(2, 1, 12, 13).argsort(-1)[..., :4] - 2
    yield "lists of blocks", sized(47) | {"kv_indices": blocks, "index_block": (4, 5)}
    yield "group bias", sized(26) | {"bias": wide(2, 2, 26, 26)}


def sharing_stages(shards):
    return mock.patch.object(_stages, "shards_per_stage", lambda keys: shards)


def bytes_sent(function):
    with (
        mock.patch.object(dist, "batch_isend_irecv", wraps=dist.batch_isend_irecv) as batch,
        mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as collective,
    ):
        function()
    total = 0
    for _, sent, _, sizes, _ in (call.args for call in collective.call_args_list):
        total += sent.nbytes - sizes[dist.get_rank()] * sent.itemsize
    operations = [operation for call in batch.call_args_list for operation in call.args[0]]
    return total + sum(operation.tensor.nbytes for operation in operations if operation.op is dist.isend)


def check_traffic(ranks):
    layout = Layout(32 * ranks)
    q, k, v = qkv(queries=32, heads=8, kv_heads=2, dim=8).values()
    attend = functools.partial(context_parallel.attention, q, k, v, layout=layout)
    shard = k.nbytes + v.nbytes
    assert bytes_sent(attend) == (ranks - 1) * shard
    # Ranks that lie later see only our early chunk.
    assert bytes_sent(lambda: attend(causal=True)) == (ranks - 1 + dist.get_rank()) * shard // 2
    assert 0 < bytes_sent(lambda: attend(window=(3, 0))) <= 2 * 3 * shard // 32

    q.requires_grad_()
    saving = checkpoint(attend, use_reentrant=False, context_fn=heedful.torch.checkpoint_contexts)
    assert bytes_sent(saving.sum().backward) == (ranks - 1) * shard


@sharing_stages(1)
def check_precision():
    """Partial results are not rounded to 16 bits, and a huge bias costs no accuracy."""
    problem = qkv(queries=64, dim=16, dtype=torch.bfloat16)
    whole = with_gradients(heedful.torch.attention, problem)
    exact = with_gradients(formula.attention, problem, torch.float64)
    layout = Layout(64)

    def split(q, k, v):
        return layout.unshard(context_parallel.attention(*map(layout.shard, (q, k, v)), layout=layout))

    for name, value in summed(with_gradients(split, problem)).items():
        assert (value - exact[name]).norm() <= 1.1 * (whole[name] - exact[name]).norm(), name

    problem = qkv(queries=11, dim=8) | {"bias": torch.full((1, 1, 1, 11), torch.finfo().min)}
    Split().check(problem)

    problem = qkv(queries=26, dim=16, dtype=torch.bfloat16) | {"bias": randn(2, 4, 26, 1), "causal": True}
    assert_accurate(
        Split().with_gradients(problem), functools.partial(formula.attention, return_lse=True), problem
    )


@sharing_stages(1)
def check_precise_gradients():
    """Keys and values with a large mean, where delta from a rounded output spoils q's gradient."""
    problem = qkv(batch=(1,), queries=96, dtype=torch.float32) | {"causal": True}
    means = {name: problem[name] + 16 * randn(64).sign() for name in "kv"}
    problem |= {name: x.bfloat16() for name, x in ({"q": problem["q"]} | means).items()}
    exact = with_gradients(formula.attention, problem, torch.float64)["d_q"]

    def error(gradients):
        return (gradients["d_q"] - exact).norm()

    def split(**options):
        return summed(with_gradients(lambda **arguments: Split()(**arguments, **options)[0], problem))

    bound = 3 * error(with_gradients(formula.attention, problem))
    assert error(split(precise_gradients=True)) < bound < error(split())
    with mock.patch.dict(os.environ, HEEDFUL_PRECISE_GRADIENTS="1"):
        by_default = split()
        assert error(by_default) < bound and by_default["result 0"].dtype == torch.bfloat16
        assert error(split(precise_gradients=False)) > bound


@sharing_stages(1)
def check_bias_without_a_gradient_of_lse():
    """Within one block, these biases are the same for all keys."""
    sinks = {"sinks": randn(4)}
    for length, keys, more in [(3, 3, {}), (13, 13, {}), (26, 1, sinks)]:
        problem = qkv(queries=length, dim=8) | {"bias": randn(1, 4, length, keys)} | more
        got = summed(with_gradients(lambda **arguments: Split()(**arguments)[0], problem))
        assert_accurate(got, formula.attention, problem)


def check_refusals():
    layout = Layout(24)
    q, k, v = qkv(queries=layout.shard_length, dim=8).values()
    cuts = torch.tensor([0, 24])
    for options, message in [
        ({"kv_layout": Layout(100)}, "k has shape .* must be a shard"),
        ({"bias": randn(1, 1, layout.shard_length, 24)}, "bias"),
        ({"kv_lengths": torch.tensor([3, 25])}, r"kv_lengths\[1\] is 25"),
        ({"window": (-1, 0)}, "window_left is -1"),
        ({"page_table": cuts}, "page_table"),
        ({"batch_invariant": True}, "batch_invariant is set"),
        ({"q_offsets": cuts}, "both q_offsets and kv_offsets"),
        ({"q_offsets": cuts, "kv_offsets": cuts, "mask": q > 0}, "as segments"),
    ]:
        with pytest.raises(ValueError, match=message):
            context_parallel.attention(q, k, v, layout=layout, **options)
    with pytest.raises(ValueError, match="a ring takes 16 bits or more"):
        context_parallel.attention(q.bfloat16(), *(x.to(torch.float8_e4m3fn) for x in (k, v)), layout=layout)
    with pytest.raises(ValueError, match="24 rows on axis 1"):
        layout.shard(q)
    with pytest.raises(ValueError, match="length is -1"):
        Layout(-1)


def scaled_dot_product_attention(q, k, v, is_causal):
    """PyTorch wraps the function by its name."""
    return torch.ops.aten._scaled_dot_product_flash_attention(q, k, v, is_causal=is_causal)[0]


def check_pytorchs_own(ranks):
    """PyTorch's ring, with heedful as its flash implementation. On a GPU, gloo crashes in its all-gather."""
    from torch.distributed.tensor import experimental, init_device_mesh

    mesh, layout = init_device_mesh("cpu", (ranks,)), Layout(32 * ranks)
    rows = torch.arange(layout.length)  # which it shards in place
    whole = qkv(queries=layout.length, kv_heads=4)

    def theirs(q, k, v):
        shards = [layout.shard(x).transpose(1, 2).contiguous() for x in (q, k, v)]
        out = torch.nn.functional.scaled_dot_product_attention(*shards, is_causal=True)
        return layout.unshard(out.transpose(1, 2))

    torch.nn.attention.activate_flash_attention_impl("heedful")
    with (
        # On the CPU, SDPA would choose an operator that PyTorch's ring does not know.
        mock.patch.object(torch.nn.functional, "scaled_dot_product_attention", scaled_dot_product_attention),
        recorded_passes() as passes,
        torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.FLASH_ATTENTION),
        experimental.context_parallel(mesh, buffers=[rows], buffer_seq_dims=[0]),
    ):
        assert torch.equal(rows, layout.shard(torch.arange(layout.length), 0))
        got = with_gradients(theirs, whole)
    assert [one.name for one in passes] == ["forward"] * ranks + ["backward"] * ranks
    assert_accurate(summed(got), functools.partial(formula.attention, causal=True), whole)


def check_the_docs_example():
    names = run_examples("docs/context-parallel.md")
    q, k, v, out = (names["layout"].unshard(names[name]) for name in ("q", "k", "v", "out"))
    segments = dict.fromkeys(("q_segments", "kv_segments"), names["documents"])
    assert_same(out, heedful.torch.attention(q, k, v, causal=True, **segments))


def check_rank(device, ranks):
    torch.manual_seed(0)
    split = Split()
    for index, (name, problem) in enumerate(list(problems(device))):
        print(f"rank {dist.get_rank()}: {name}", flush=True)
        # Over the three sizes of group, each problem has one shard in a stage, some, and all.
        with sharing_stages([1, max(ranks - 1, 1), ranks][(index + ranks) % 3]):
            split.check(problem)
    if device == "cpu":
        problem = qkv(queries=29, dim=8) | {"causal": True, "dropout": 0.25}
        for options in ({}, {"context_fn": heedful.torch.checkpoint_contexts}):
            wrap = functools.partial(checkpoint, use_reentrant=False, **options)
            split.check(problem, through=lambda function, wrap=wrap: functools.partial(wrap, function))
        if ranks == 2:
            split.check(
                problem, through=functools.partial(torch.compile, fullgraph=True, backend="aot_eager")
            )
        if ranks == 3:
            Split(dist.new_subgroups_by_enumeration([[0, 2], [1]])[0]).check(problem)
        for shards in (1, ranks):
            with sharing_stages(shards):
                check_traffic(ranks)
        check_precision()
        check_precise_gradients()
        check_bias_without_a_gradient_of_lse()
        check_refusals()
        check_the_docs_example()
        check_pytorchs_own(ranks)


if __name__ == "__main__":
    gloo_ranks.start(check_rank)
