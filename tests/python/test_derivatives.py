"""Forward-mode and second derivatives in PyTorch."""

import os
import runpy
from pathlib import Path

import formula
import pytest
import torch
from derivative_cases import Case
from formula import ints, qkv
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.func import grad, hessian, jacfwd, jacrev, jvp, vmap

import heedful.torch as ht
from heedful._options import read_options
from heedful.torch._schema import join

FIRST_SEED = int(os.environ.get("HEEDFUL_TEST_SEED", "0"))
DRAWS = int(os.environ.get("HEEDFUL_TEST_DRAWS", "32"))


@pytest.mark.parametrize("seed", range(FIRST_SEED, FIRST_SEED + DRAWS))
def test_random_calls_have_the_formulas_derivatives(seed, device):
    widest = torch.float64 if device.type == "cpu" else torch.bfloat16
    Case(seed, device, [widest, torch.float32, torch.bfloat16, torch.float16]).check()


@pytest.mark.slow
def test_the_gpu_kernels_in_the_emulator(repository, run_python):
    library = repository / "build/tests/emulator/libheedful_emulator.so"
    if not library.exists():
        pytest.skip("the emulator is not built")
    script = Path(__file__).with_name("emulated_derivatives.py")
    variables = {"HEEDFUL_CUDA_DRIVER": str(library), "HEEDFUL_NVRTC": str(library), "HEEDFUL_CACHE_MB": "0"}
    assert run_python(script, 2, 4, **variables).count("agrees") == 2


@pytest.mark.parametrize("size", [64, 128])
def test_weights_are_rebuilt_from_huge_logits_in_fp32(size, cuda):
    """On Hopper, other kernels than the derivatives' run a forward pass of this size."""
    q, k, v = (torch.randn(2, 2048, 8, size, device=cuda) * gain for gain in (1000, 1000, 1))
    _, tangent = jvp(lambda v: ht.attention(q, k, v), (v,), (torch.ones_like(v),))
    torch.testing.assert_close(tangent, torch.ones_like(v))


def test_the_mean_flow_example_has_the_unfused_losses(repository):
    example = runpy.run_path(str(repository / "examples/mean_flow.py"))
    fused, plain = (example["train"](attention, 30) for attention in (ht.attention, example["unfused"]))
    assert fused == pytest.approx(plain, rel=1e-4)
    assert fused[-1] < fused[0] / 2


def test_results_do_not_depend_on_the_threads():
    case, threads, results = Case(5, "cpu", [torch.float32]), torch.get_num_threads(), []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            results.append(case.derivatives(case.run, case.dtype))
    finally:
        torch.set_num_threads(threads)
    torch.testing.assert_close(*results, rtol=0, atol=0)


def leaves(*shapes):
    return tuple(torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes)


def with_options(attention):
    def function(q, k, v, bias, sinks):
        return attention(q, k, v, bias=bias, sinks=sinks, causal=True, softcap=2.0, return_lse=True)

    return function


SMALL = (2, 3, 2, 2), (2, 4, 1, 2), (2, 4, 1, 3), (1, 2, 3, 4), (2,)


def merged(*parts):
    return ht.merge(parts[:2], parts[2:])


def drop_in(q, k, v, bias):
    return ht.scaled_dot_product_attention(q, k, v, bias)


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (with_options(ht.attention), SMALL),
        (merged, [(2, 3, 2, 2)] * 2 + [(2, 2, 3)] * 2),
        (drop_in, [(2, 2, 3, 2)] * 3 + [(3, 3)]),
    ],
    ids=["attention", "merge", "drop-in"],
)
def test_finite_differences_agree(function, shapes):
    assert gradcheck(function, leaves(*shapes), check_forward_ad=True, fast_mode=True)
    assert gradgradcheck(function, leaves(*shapes), check_fwd_over_rev=True, fast_mode=True)


def test_a_second_derivative_goes_through_lse_and_ignores_padding():
    lengths = torch.tensor([3, 2])
    hidden = torch.where(torch.arange(4) < lengths[:, None], 0, torch.nan)[..., None, None]

    def attend(q, k, v):
        options = {"kv_lengths": lengths, "window": (2, 1), "diagonal": 0, "return_lse": True}
        return ht.attention(q, k + hidden, v + hidden, **options)

    assert gradgradcheck(attend, leaves(*[(2, 4, 2, 3)] * 3), fast_mode=True)


def loss_of(attention):
    return lambda *x: sum(result.sin().sum() for result in with_options(attention)(*x))


@pytest.mark.parametrize("outer", [jacfwd, jacrev])
@pytest.mark.parametrize("inner", [jacfwd, jacrev])
def test_the_hessian_is_the_same_by_each_way(outer, inner):
    x, every = leaves(*SMALL), tuple(range(5))
    expected = hessian(loss_of(formula.attention), every)(*x)
    torch.testing.assert_close(outer(inner(loss_of(ht.attention), every), every)(*x), expected)


def test_the_gradient_of_a_mapped_jvp_reaches_shared_inputs_and_tangents():
    x, t = leaves(*SMALL), leaves(*SMALL[:3], *((3, *shape) for shape in SMALL[3:]))

    def gradients(attention):
        def loss(x, t):
            each = vmap(lambda *t: jvp(loss_of(attention), x, t)[1], (None, None, None, 0, 0))
            return each(*t).square().sum()

        return grad(loss, (0, 1))(x, t)

    torch.testing.assert_close(gradients(ht.attention), gradients(formula.attention))


def test_dual_tensors_train_inside_their_level():
    x, t = leaves(*SMALL), leaves(*SMALL)

    def gradients(attention):
        with forward_ad.dual_level():
            out, _ = with_options(attention)(*map(forward_ad.make_dual, x, t))
            value, tangent = forward_ad.unpack_dual(out)
            return torch.autograd.grad((value * tangent).sum(), x + t)

    def expected():
        (value, _), (tangent, _) = jvp(with_options(formula.attention), x, t)
        return torch.autograd.grad((value * tangent).sum(), x + t)

    torch.testing.assert_close(gradients(ht.attention), expected())


def test_pages_have_a_forward_mode(device):
    x, t = (tuple(qkv(device, dtype=torch.float32).values()) for _ in range(2))
    lengths = {"kv_lengths": ints([48, 30], device)}

    def paged(q, k, v):
        pools = (cache.reshape(6, 16, 2, 64).flip(0) for cache in (k, v))
        return ht.attention(q, *pools, page_table=ints([[5, 4, 3], [2, 1, 0]], device), **lengths)

    expected = jvp(lambda *x: formula.attention(*x, **lengths), x, t)
    torch.testing.assert_close(jvp(paged, x, t), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(("queries", "keys"), [(0, 4), (3, 0)])
def test_empty_sides_give_zeros(queries, keys, device):
    x = tuple(torch.randn(2, rows, 2, 8, device=device) for rows in (queries, keys, keys))
    gradients = grad(lambda x: jvp(ht.attention, x, x)[1].sum())(x)
    assert not any(result.any() for result in (jvp(ht.attention, x, x)[1], *gradients))


def test_the_double_backward_trick_is_no_third_derivative():
    x, t = leaves(*SMALL), leaves(*SMALL)
    got, expected = (
        torch.autograd.functional.hvp(loss_of(f), x, t) for f in (ht.attention, formula.attention)
    )
    torch.testing.assert_close(got, expected)


def test_a_compiled_jvp_keeps_its_tangent():
    x, t = (tuple(qkv().values()) for _ in range(2))
    compiled = torch.compile(lambda x, t: jvp(ht.attention, x, t), backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(x, t), jvp(ht.attention, x, t))

    def with_duals(x, t):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(ht.attention(*map(forward_ad.make_dual, x, t))).tangent

    torch.testing.assert_close(torch.compile(with_duals, backend="eager")(x, t), with_duals(x, t))


def test_a_third_derivative_is_right_or_refused():
    q, k, v = leaves(*SMALL[:3])

    def third(attention, **options):
        return jacfwd(hessian(lambda x: attention(q * x[0], k * x[1], v + x[0], **options).sin().sum()))(
            torch.ones(2, dtype=torch.float64)
        )

    torch.testing.assert_close(third(ht.attention, causal=True), third(formula.attention, causal=True))
    with pytest.raises(NotImplementedError, match="third derivative with softcap"):
        third(ht.attention, softcap=5.0)


def test_what_has_no_derivative_is_refused():
    q, k, v = qkv().values()
    with pytest.raises(ValueError, match="alibi has a tangent"):
        jvp(lambda slopes: ht.attention(q, k, v, alibi=slopes), (torch.ones(4),), (torch.ones(4),))
    with pytest.raises(NotImplementedError, match="forward-mode"):
        jvp(lambda q: ht.scores(q, k), (q,), (q,))
    with pytest.raises(NotImplementedError, match="second derivative of scores"):
        grad(lambda q: grad(lambda q: ht.scores(q, k).square().sum())(q).sum())(q)


def test_a_wrong_tangent_is_named():
    q, k, v = qkv().values()
    out, lse = ht.attention(q, k, v, return_lse=True)
    arrays, settings = read_options(torch.Tensor, q, k, v, {})
    with pytest.raises(
        ValueError, match="among the tangents, k has size 40 on axis -3, but its input has 48"
    ):
        torch.ops.heedful.attention_jvp(
            *join(arrays, settings, out, lse, None, q, k[:, :40], v, *[None] * 4, [])
        )
