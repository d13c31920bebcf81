"""install(): each program runs with and without it, and must give the same results in the same layout."""

import functools
import io
import pickle
import threading

import pytest
import torch
import torch.nn.functional as F
from routing import Attention, assert_unchanged, causal, inputs, is_installed, penalty, trained
from torch import nn
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as imported_before
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import heedful.torch

SOME = range(1, 1000)
PROGRAMS = []


def program(calls, warns=None, cases=((),)):
    """`calls` is how many forward passes heedful must run, and `warns` is part of its one warning."""

    def add(function):
        for case in cases:
            name = "-".join([function.__name__, *map(str, case)])
            PROGRAMS.append(pytest.param(functools.partial(function, *case), calls, warns, id=name))
        return function

    return add


def each(*values):
    return [(value,) for value in values]


def operators(graph):
    return [str(node.target) for node in graph.nodes if node.op == "call_function"]


@program(1, cases=[(rank, dtype) for rank in (2, 3, 4, 5) for dtype in (torch.float32, torch.bfloat16)])
def ranks_and_dtypes(rank, dtype, device):
    leaves = inputs(device, (2, 3, 4, 9, 16)[-rank:], dtype)
    return trained(causal(*leaves), leaves)


@program(1, cases=each("bool", "float", "trained", "expanded", "inference"))
def masks(kind, device):
    leaves = inputs(device)
    with torch.inference_mode(kind == "inference"):
        mask = torch.randn(2, 1, 9, 9, device=device, requires_grad=kind == "trained")
        if kind not in ("float", "trained"):
            mask = (mask > 0).expand(2, 4, 9, 9) if kind == "expanded" else mask > 0
    return trained(F.scaled_dot_product_attention(*leaves, mask), leaves + [mask] * mask.requires_grad)


@program(1)
def groups_with_keywords_and_tensors_for_numbers(device):
    q, k, v = inputs(device)
    numbers = {"scale": torch.tensor(0.3), "dropout_p": False}
    out = F.scaled_dot_product_attention(query=q, key=k[:, :2], value=v[:, :2], enable_gqa=True, **numbers)
    return trained(out, (q, k, v))


@program(1, cases=[(order, size) for order in ((0, 1, 2, 3), (0, 2, 1, 3), (2, 0, 1, 3)) for size in (16, 8)])
def strides_of_the_result(order, value_size, device):
    q = torch.empty_permuted((2, 4, 9, 16), order, device=device).normal_()
    out = causal(q, q, q[..., :value_size])
    return out, out.stride()


@program(1)
def a_mask_is_written_before_backward(device):
    leaves, mask = inputs(device), torch.rand(9, 9, device=device) < 0.7
    out = F.scaled_dot_product_attention(*leaves, mask)
    mask.fill_(True)
    return trained(out, leaves)


@program(1)
def the_math_back_ends_tensors_are_written_before_backward(device):
    leaves = inputs(device, (4, 9, 16))
    q, k, v = (x * 1 for x in leaves)
    out = causal(q, k, v)
    out += q
    k.zero_()
    return trained(out, leaves)


@program(3)
def references_taken_before(device):
    leaves = inputs(device)
    kept = imported_before, KEPT, pickle.loads(pickle.dumps(F.scaled_dot_product_attention))
    return [function(*leaves) for function in kept], F.scaled_dot_product_attention is imported_before


KEPT = functools.partial(F.scaled_dot_product_attention, is_causal=True)


@program(1)
def another_thread(device):
    leaves, results = inputs(device), []
    thread = threading.Thread(target=lambda: results.append(causal(*leaves)))
    thread.start()
    thread.join()
    return results


@program(2)
def inference_mode_and_no_grad(device):
    with torch.inference_mode():
        first = causal(*inputs(device))
    with torch.no_grad():
        second = causal(*inputs(device))
    return first, second, first.is_inference(), second.requires_grad


@program(1)
def autocast(device):
    q, k, v = inputs(device)
    with torch.autocast(device.type, torch.bfloat16):
        out = F.scaled_dot_product_attention(q, k.bfloat16(), v, torch.randn(9, 9, device=device))
    return out, [gradient.bfloat16() for gradient in trained(out, (q, k, v))[1]]


@program(2, cases=each(True, False))
def checkpointed(reentrant, device):
    leaves = inputs(device)
    checkpoint(causal, *leaves, use_reentrant=reentrant).sin().sum().backward()
    return [x.grad for x in leaves]


@program(1)
def selectively_checkpointed(device):
    leaves = inputs(device)
    out = checkpoint(causal, *leaves, use_reentrant=False, context_fn=heedful.torch.checkpoint_contexts)
    return trained(out, leaves)


@program(2)
def a_counter_sees_half_of_a_checkpoint(device):
    leaves = inputs(device)
    with FlopCounterMode(display=False):
        out = checkpoint(causal, *leaves, use_reentrant=False)
    return trained(out, leaves)


@program(1, cases=[("causal_upper_left", 4), ("causal_lower_right", 3), ("causal_lower_right", 4)])
def causal_bias(name, rank, device):
    from torch.nn.attention import bias

    q, k, v = inputs(device, (2, 4, 9, 16)[-rank:])
    out = imported_before(q[..., :5, :], k, v, getattr(bias, name)(5, 9), scale=0.3)
    return trained(out, (q, k, v)), out.stride()


@program(SOME)
def a_causal_bias_that_broadcasts(device):
    from torch.nn.attention.bias import causal_lower_right

    return imported_before(*inputs("cpu"), causal_lower_right(9, 1))


@program(1, cases=[(training, mask) for training in (True, False) for mask in (None, "padding", "both")])
def multi_head_attention(training, masked, device):
    layer = nn.MultiheadAttention(32, 4, batch_first=True, device=device).train(training)
    x, padding = torch.randn(2, 9, 32, device=device), torch.arange(9) >= torch.tensor([[9], [4]])
    options = {"key_padding_mask": padding.to(device)} if masked else {}
    if masked == "both":
        options["attn_mask"] = torch.ones(9, 9, dtype=torch.bool, device=device).triu(1)
    with torch.set_grad_enabled(training):
        out, _ = layer(x, x, x, need_weights=False, **options)
    return trained(out, list(layer.parameters())) if training else out


@program(3, cases=each(True, False))
def transformer(training, device):
    model = nn.Transformer(32, 4, 1, 1, 32, dropout=0, batch_first=True, device=device).train(training)
    source, target = torch.randn(2, 2, 9, 32, device=device)
    with torch.set_grad_enabled(training):
        out = model(source, target, tgt_mask=model.generate_square_subsequent_mask(9, device))
    return trained(out, list(model.parameters())) if training else out


@program(0, "set_fastpath_enabled")
@torch.no_grad()
def an_encoder_that_nests_its_padded_input(device):
    layer = nn.TransformerEncoderLayer(32, 4, 32, batch_first=True, device=device)
    padding = (torch.arange(9) >= torch.tensor([[9], [4]])).to(device)
    return nn.TransformerEncoder(layer, 2).eval()(torch.randn(2, 9, 32, device=device), None, padding)


@program(SOME, cases=each("script", "trace"))
def torchscript(way, device):
    leaves, saved = inputs(device), io.BytesIO()
    module = torch.jit.script(Attention()) if way == "script" else torch.jit.trace(Attention(), leaves)
    torch.jit.save(module, saved)
    loaded = torch.jit.load(io.BytesIO(saved.getvalue()))
    longer = inputs(device, (3, 2, 11, 8))
    return trained(loaded(*longer), longer), loaded.code


@program(1)
def symbolic_trace(device):
    traced = torch.fx.symbolic_trace(Attention())
    return traced(*inputs(device)), traced.code


@program(0, cases=each("real", "symbolic"))
def make_fx(mode, device):
    from torch.fx.experimental.proxy_tensor import make_fx

    return operators(make_fx(causal, tracing_mode=mode)(*inputs(device)).graph)


@program(1, cases=each(False, True))
def export(strict, device):
    leaves = tuple(x.detach() for x in inputs(device))
    exported = torch.export.export(Attention(), leaves, strict=strict)
    decomposed = [] if strict else operators(exported.run_decompositions().graph)
    return exported.module()(*leaves), operators(exported.graph), decomposed


@program(0, cases=[(shape, where) for shape in ((2, 4, 9, 16), (4, 9, 16)) for where in (None, "meta")])
def flop_counter(shape, where, device):
    leaves = inputs(where or device, shape)
    with FlopCounterMode(display=False) as counter:
        causal(*leaves).sum().backward()
    return counter.get_total_flops()


@program(0)
def fake_and_meta_tensors(device):
    meta = causal(*inputs("meta"))
    with torch._subclasses.FakeTensorMode():
        fake = causal(*inputs(device))
    return meta.shape, meta.stride(), fake.shape, fake.stride()


@program(1, cases=each("vmap", "grad", "per-sample", "jacrev", "functionalize"))
def transforms(name, device):
    # Not all of PyTorch's fused GPU kernels can be mapped, so there a sample has three axes.
    shape = (2, 2, 3, 8) if device.type == "cuda" else (2, 1, 2, 3, 8)
    q, k, v = (x.detach() for x in inputs(device, shape))
    func, gradient = torch.func, torch.func.grad(lambda *tensors: causal(*tensors).sin().sum())
    if name in ("vmap", "per-sample"):
        return func.vmap(causal if name == "vmap" else gradient, (0, 0, None))(q, k, v[0])
    transformed = gradient if name == "grad" else getattr(func, name)(causal)
    return transformed(q[0], k[0], v[0])


@program(1)
def vmap_under_autocast(device):
    with torch.autocast(device.type, torch.bfloat16):
        out = torch.vmap(causal)(*inputs(device))
    return out.bfloat16(), out.dtype


def tangent(leaves):
    primals = tuple(x.detach() for x in leaves)
    return torch.func.jvp(causal, primals, primals[::-1])


@program(0, cases=each("alone", "first"))
def the_math_back_end_is_asked_for(how, device):
    backends = [SDPBackend.MATH] + [SDPBackend.FLASH_ATTENTION] * (how == "first")
    with sdpa_kernel(backends, set_priority=True):
        leaves = inputs(device, (2, 4, 9, 16)[how == "first" :])  # the CPU follows no order of priority
        return tangent(leaves), penalty(leaves)


@program(1)
def the_flash_back_end_is_asked_for(device):
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        return causal(*inputs(device, dtype=torch.bfloat16))


@program(1, cases=each(2, 4))
def higher_derivatives_where_pytorch_falls_to_math(order, device):
    q, k, v = inputs(device, (4, 9, 16))
    bias = torch.randn(9, 9, device=device)
    bias[0], bias[:, 3] = -torch.inf, -torch.inf
    return penalty([q, k[:2], v[:2, :, :5], bias.requires_grad_()], order)


@program(1)
def reverse_over_reverse(device):
    q = inputs(device, (1, 3, 4))[0].detach()
    return torch.func.jacrev(torch.func.jacrev(lambda q: causal(q, q, q).sin().sum()))(q)


@program(1)
def a_vectorized_hessian(device):
    q = inputs(device, (1, 3, 4))[0]
    return torch.autograd.functional.hessian(lambda q: causal(q, q, q).sin().sum(), q, vectorize=True)


@program(3)
def forward_mode_where_pytorch_falls_to_math(device):
    q, k, v = (x.detach() for x in inputs(device, (1, 3, 4)))
    with forward_ad.dual_level():
        dual = forward_ad.unpack_dual(causal(forward_ad.make_dual(q, k), k, v))
    return tuple(dual), tangent((q, k, v)), torch.func.hessian(lambda q: causal(q, k, v).sin().sum())(q)


@program(2, cases=each("now", "before"))
def a_mode_knows_the_function(when, device):
    class Doubling(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            known = F.scaled_dot_product_attention if when == "now" else imported_before
            return func(*args, **kwargs or {}) * 2 if func is known else func(*args, **kwargs or {})

    with Doubling():
        return causal(*inputs(device)), imported_before(*inputs(device))


@program(1)
def a_dispatch_mode_watches(device):
    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            return func(*args, **kwargs or {})

    leaves = inputs(device)
    with Watching():
        return trained(causal(*leaves), leaves)


@program(1)
def a_subclass_keeps_its_type(device):
    class Tagged(torch.Tensor):
        pass

    out = causal(*(x.as_subclass(Tagged) for x in inputs(device)))
    return out.as_subclass(torch.Tensor), type(out).__name__


@program(0, "TwoTensor")
def a_subclass_has_its_own_kernels(device):
    from torch.testing._internal.two_tensor import TwoTensor

    pairs = zip(inputs(device, (4, 9, 16)), inputs(device, (4, 9, 16)), strict=True)
    out = causal(*(TwoTensor(a.detach(), b.detach()) for a, b in pairs))
    return out.a, out.b


@program(1)
def another_library_patches_the_name(device):
    original = F.scaled_dot_product_attention
    setattr(F, original.__name__, lambda *arguments, **options: original(*arguments, **options) + 1)
    try:
        return causal(*inputs(device))
    finally:
        setattr(F, original.__name__, original)


@program(0, "head size")
def a_head_too_large(device):
    return [causal(*inputs(device, (1, 2, 3, 600))) for _ in range(2)]


@program(0)
def a_mistake_raises_pytorchs_error(device):
    q, k, v = inputs(device)
    messages = []
    for arguments in ((q, k[..., :8], v), (q, k.double(), v), (q, k, v, q), (q, k[:, :3], v[:, :3])):
        with pytest.raises(RuntimeError) as error:
            F.scaled_dot_product_attention(*arguments)
        messages.append(str(error.value))
    return messages


@program(range(4))
def empty_tensors(device):
    q, k, v = inputs(device)
    return causal(q[:0], k[:0], v[:0]), causal(q[:, :, :0], k, v), causal(q, k[:, :, :0], v[:, :, :0])


@program(0)
def empty_tensors_that_broadcast(device):
    q, k, v = inputs(device)
    no_keys = k[:, :, :0], v[:, :, :0]
    return causal(q[:1], *no_keys), imported_before(q, *no_keys, q.new_zeros(0))


@program(SOME, cases=each("matrices", "checkpointed", "compiled"))
def a_frozen_result_is_written_in_training(kind, device):
    def adapted(x, weight):
        with torch.no_grad():
            out = causal(x, x, x)
        out += weight
        return out

    x, weight, _ = inputs(device, (9, 16) if kind == "matrices" else (2, 4, 9, 16))
    run = {
        "checkpointed": functools.partial(checkpoint, adapted, use_reentrant=False),
        "compiled": torch.compile(adapted, backend="aot_eager", fullgraph=True),
    }.get(kind, adapted)
    return trained(run(x, weight), weight)


@program(SOME, cases=[(kind, rank) for kind in ("vmap", "jvp") for rank in (2, 3)] + [("vmap", 4)])
def a_transform_writes_before_backward(kind, rank, device):
    def layer(x):
        q = x / 2
        out = causal(q, x, x)
        if rank < 4:  # the math back end's
            q += 1
        return out.add_(x)

    shape = (2, 4, 9, 16)[-rank:]
    x = inputs(device if rank < 4 else "cpu", (2, *shape) if kind == "vmap" else shape)[0]
    return trained(torch.vmap(layer)(x) if kind == "vmap" else torch.func.jvp(layer, (x,), (x,))[1], x)


@program(SOME, cases=each(2, 6))
def a_result_is_detached_in_place(rank, device):
    x = inputs(device, (2, 2, 2, 4, 9, 16)[-rank:])[0].detach()
    return causal(x, x, x).detach_()


@program(0)
def an_empty_result_is_written(device):
    if device.type == "cuda" or torch.__version__ < "2.13":
        pytest.skip("PyTorch's own refuses the write in 2.11, and on a GPU no later one has been tried")
    q, k, v = inputs(device, (0, 4, 9, 16))
    return trained(causal(q, k, v).mul_(2), q)


def jagged(values, offsets):
    return torch.nested.nested_tensor_from_jagged(values, offsets, min_seqlen=1, max_seqlen=7).transpose(1, 2)


@program(1, cases=each("self", "cross", "compiled"))
def jagged_tensors(kind, device):
    leaves = inputs(device, (12, 4, 16))
    own = torch.tensor([0, 5, 6, 12], device=device)
    other = torch.tensor([0, 2, 9, 12], device=device) if kind == "cross" else own
    q, k, v = jagged(leaves[0], own), jagged(leaves[1], other), jagged(leaves[2], other)
    function = F.scaled_dot_product_attention
    if kind == "compiled" and (device.type == "cuda" or is_installed()):  # else PyTorch's cannot be
        function = torch.compile(lambda *x: imported_before(*x), backend="aot_eager", fullgraph=True)
    return trained((function(q, k, v) + q).values(), leaves)


@program(0, "not jagged")
def strided_nested_tensors(device):
    x = torch.nested.nested_tensor([torch.randn(4, rows, 16) for rows in (3, 5)], device=device)
    return F.scaled_dot_product_attention(x, x, x).unbind()


@program(2, cases=each("training", "inference"))
def compiled(purpose, device):
    function = torch.compile(causal, backend="aot_eager", fullgraph=True, dynamic=True)
    with torch.inference_mode(purpose == "inference"):
        calls = [inputs(device, (2, 4, rows, 16)) for rows in (9, 12)]
        return [trained(function(*x), x) if purpose == "training" else function(*x) for x in calls]


@pytest.mark.parametrize(("run", "calls", "warns"), PROGRAMS)
def test_a_program_gives_the_same_results(device, run, calls, warns):
    assert_unchanged(functools.partial(run, device), calls, warns)
