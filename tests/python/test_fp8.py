"""fp8 inputs in the front ends of PyTorch and NumPy."""

import math

import formula
import ml_dtypes
import pytest
import torch
from formula import qkv

import heedful.numpy
from heedful.torch import attention, explain

FP8 = torch.float8_e4m3fn


def quantized(device, names):
    """The arguments, and the output that their true values give."""
    problem = qkv(device, dtype=torch.bfloat16)
    true = {name: x.double() for name, x in problem.items()}
    for name, scale in zip(names, (0.5, 2.0, 0.25), strict=False):
        problem[name], problem[f"{name}_scale"] = problem[name].to(FP8), torch.tensor(scale, device=device)
        true[name] = problem[name].double() * scale
    return problem, formula.attention(**true)


def assert_near(out, expected, dtype):
    assert out.dtype == dtype and (out.double() - expected).norm() < 0.04 * expected.norm()


@pytest.mark.parametrize("names", ["kv", "qkv"])
def test_every_way_gives_16_bits(device, names):
    problem, expected = quantized(device, names)
    assert explain(**problem).backend is not None
    assert_near(attention(**problem), expected, torch.bfloat16)
    assert_near(attention(**problem, out_dtype=torch.float32), expected, torch.float32)
    with torch.autocast(device.type, torch.bfloat16):
        assert_near(attention(**problem), expected, torch.bfloat16)
    mapped = torch.vmap(lambda q: attention(**problem | {"q": q}))(problem["q"][None])
    assert_near(mapped[0], expected, torch.bfloat16)
    assert attention(**{name: x.to("meta") for name, x in problem.items()}).dtype == torch.bfloat16
    if "q" in names:
        assert_near(attention(**problem, out_dtype=torch.float16), expected, torch.float16)


def test_numpy():
    problem, expected = quantized("cpu", "qkv")
    arrays = {name: x.float().numpy() for name, x in problem.items()}
    out = heedful.numpy.attention(**arrays | {x: arrays[x].astype(ml_dtypes.float8_e4m3fn) for x in "qkv"})
    assert out.dtype == ml_dtypes.bfloat16
    assert_near(torch.from_numpy(out.astype("float32")), expected, torch.float32)


@pytest.mark.parametrize("where", ["cpu", "meta"])
def test_a_gradient_is_refused(where):
    problem = {name: x.to(where) for name, x in quantized("cpu", "kv")[0].items()}
    problem["q"].requires_grad_()
    with pytest.raises(ValueError, match=r"q requires a gradient.*forward pass only.*no_grad"):
        attention(**problem)
    with torch.no_grad():
        assert attention(**problem).shape == problem["q"].shape


@pytest.mark.parametrize("keys", [1 << 10, 1 << 18])
@pytest.mark.parametrize("rows", ["plain", "values with a mean", "a dominant key"])
def test_the_tensor_cores_error_does_not_grow_with_length(cuda, record_property, keys, rows):
    """docs/fp8.md gives the errors that this records."""
    q, k, v = (torch.randn(length, 128, device=cuda) for length in (256, keys, keys))
    v += rows != "plain"
    if rows == "a dominant key":  # it weighs about as much as all others
        q[:, 0], k[0] = 1, 0
        k[0, 0] = (math.log(keys) + 0.5) * math.sqrt(128)
    q, k, v = (x.to(torch.float8_e4m3fn) for x in (q, k, v))
    exact = (q.double() @ k.double().T / math.sqrt(128)).softmax(-1) @ v.double()
    out = attention(*(x[None, :, None] for x in (q, k, v)))[0, :, 0]
    record_property("error", ((out - exact).norm() / exact.norm()).item())
    assert_near(out, exact, torch.bfloat16)
