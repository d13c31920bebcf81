"""What the tests of heedful.jax share. Import it before jax is first used: it asks for four host devices."""

import os
import re
from typing import NamedTuple

import numpy as np
import pytest

# PyTorch's tests use the same GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
jax = pytest.importorskip("jax")
jax.config.update("jax_num_cpu_devices", 4)
jnp = jax.numpy


class Place(NamedTuple):
    """A device, with the dtype that it is tested in."""

    name: str
    dtype: object
    tolerance: float

    def device(self):
        try:
            return jax.devices(self.name)[0]
        except RuntimeError:
            pytest.skip("JAX has no GPU")

    def normal(self, seed, *shape):
        values = np.random.default_rng(seed).standard_normal(shape).astype(self.dtype)
        return jax.device_put(values, self.device())

    def qkv(self, batch=(2,), rows=24, keys=24, heads=4, key_heads=2, size=64):
        shapes = (rows, heads), (keys, key_heads), (keys, key_heads)
        return tuple(self.normal(seed, *batch, *shape, size) for seed, shape in enumerate(shapes))

    def assert_close(self, actual, expected):
        assert jax.tree.structure(actual) == jax.tree.structure(expected)
        for index, pair in enumerate(zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True)):
            ours, theirs = (np.asarray(array).astype(np.float64) for array in pair)
            assert ours.shape == theirs.shape
            largest = np.abs(theirs[np.isfinite(theirs)]).max(initial=1)
            np.testing.assert_allclose(
                ours,
                theirs,
                rtol=0,
                atol=self.tolerance * largest,
                equal_nan=False,
                err_msg=f"result {index}",
            )


CPU = Place("cpu", np.float32, 1e-5)
GPU = Place("cuda", jnp.bfloat16, 2 * float(jnp.finfo(jnp.bfloat16).eps))
everywhere = pytest.mark.parametrize("place", [CPU, GPU], ids=lambda place: place.name)


def cotangent(result):
    """The same uneven values for every result of a shape, exact in any dtype."""
    return (np.random.default_rng(9).integers(-8, 9, result.shape) / 8).astype(result.dtype)


def with_gradients(function):
    """A compiled function that gives `function`'s results, and its arguments' gradients under cotangent()."""

    def both(*arguments):
        results, pull_back = jax.vjp(function, *arguments)
        weights = jax.tree.map(lambda result: jnp.zeros_like(result) + cotangent(result), results)
        return results, pull_back(weights)

    return jax.jit(both)


def in_fp32_on_the_cpu(arrays):
    return jax.tree.map(lambda x: jax.device_put(np.asarray(x).astype(np.float32), CPU.device()), arrays)


def custom_calls(function, *arguments):
    """The names of heedful's calls in the compiled program."""
    text = function.lower(*arguments).compile().as_text()
    return sorted(re.findall(r'custom_call_target="heedful_(\w+)"', text))
