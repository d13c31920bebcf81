"""A saved program fixes its operators' inputs, so later options have operators of their own."""

import runpy
from pathlib import Path

import numpy as np
import paddle

import heedful.numpy
import heedful.paddle

SAVER = runpy.run_path(str(Path(__file__).parents[1] / "python/release_0_1/save.py"))


def assert_close(tensors, arrays):
    for tensor, array in zip(tensors, arrays, strict=True):
        np.testing.assert_allclose(tensor.numpy(), array, rtol=1e-5, atol=1e-5)


def test_a_program_of_the_first_release_runs():
    arrays = SAVER["inputs"]()
    tensors = [paddle.to_tensor(array) for array in arrays]
    heedful.paddle.attention(*tensors[:3])  # registers the operators
    program = paddle.jit.load(str(SAVER["FOLDER"] / "paddle"))
    assert_close(program(*tensors), SAVER["layer"](heedful.numpy, *arrays))


def test_a_later_tensor_reaches_both_passes():
    q, k, v, _, _ = SAVER["inputs"]()
    lists = np.array([[[[0, 2], [1, -1], [2, 1]]]], np.int32)
    options = {"index_block": (2, 3), "precise_gradients": True}
    expected, vjp = heedful.numpy.attention_vjp(q, k, v, kv_indices=lists, **options)

    def layer(q, k, v, lists):
        given = {"kv_indices": lists, **options}
        return heedful.paddle.attention(q, k, v, **given), heedful.paddle.scores(q, k, **given)

    for function in (layer, paddle.jit.to_static(layer, full_graph=True)):
        inputs = [paddle.to_tensor(array, stop_gradient=False) for array in (q, k, v)]
        out, weights = function(*inputs, paddle.to_tensor(lists))
        out.sum().backward()
        assert_close([out, *(x.grad for x in inputs)], [expected, *vjp(np.ones_like(expected))])
        assert_close([weights], [heedful.numpy.scores(q, k, kv_indices=lists, **options)])


def test_lookback_is_a_window():
    q, k, v, _, _ = SAVER["inputs"]()
    inputs = [paddle.to_tensor(array) for array in (q, k, v)]
    out = heedful.paddle.attention(*inputs, causal=True, lookback=paddle.to_tensor([1] * len(q)))
    assert_close([out], [heedful.numpy.attention(q, k, v, window=(1, 0))])
