"""On the CPU the workspace is a buffer that XLA plans, and exported programs run with or without it."""

import functools
from unittest import mock

import numpy as np
import pytest
from jax_support import CPU, jax, jnp, with_gradients

import heedful.jax as hj


def every_pass(q, k, v):
    out, lse = hj.attention(q, k, v, causal=True, return_lse=True)
    return hj.merge([out, out], [lse, lse]), hj.scores(q, k)


def lowered_calls(function, *arguments):
    """By target: the operands' types, the results' types and the attributes of the calls for the CPU."""
    calls, ffi_call = {}, jax.ffi.ffi_call

    def record(target, results, *operands, **attributes):
        calls[target] = [jax.typeof(x) for x in operands], results, attributes
        return ffi_call(target, results)(*operands, **attributes)

    jax.clear_caches()
    traced = function.trace(*arguments)
    with mock.patch.object(jax.ffi, "ffi_call", lambda *head: functools.partial(record, *head)):
        traced.lower()
    return calls


@pytest.mark.parametrize("mapped", [False, True])
def test_every_pass_works_in_the_buffer_that_xla_plans(mapped):
    """Repeats each call with a marked workspace. One that is too small for this pool would stay untouched."""
    arrays = [x.astype(jnp.bfloat16) for x in CPU.qkv((2, 2), 128, 128)]
    calls = lowered_calls(with_gradients(jax.vmap(every_pass) if mapped else every_pass), *arrays)
    assert len(calls) == 6
    for target, (operands, results, attributes) in calls.items():
        marked = np.full(results[-1].shape, 0xA5, np.uint8)
        call = jax.ffi.ffi_call(target, results, input_output_aliases={0: len(results) - 1})
        inputs = jax.device_put([marked, *(np.ones(x.shape, x.dtype) for x in operands)], CPU.device())
        written = call(*inputs, **attributes | {"tensors": f"workspace {attributes['tensors']}"})
        assert (np.asarray(written[-1]) != marked).any(), target


def test_xla_counts_the_workspace():
    function, arrays = jax.jit(hj.attention), CPU.qkv()
    _, (*_, workspace), _ = lowered_calls(function, *arrays)["heedful_forward"]
    assert function.lower(*arrays).compile().memory_analysis().temp_size_in_bytes >= workspace.size > 0


@pytest.mark.parametrize("workspace", [[], [16]], ids=["none, as in older exports", "too small"])
def test_a_call_without_enough_workspace_still_runs(workspace):
    q = CPU.normal(0, 2, 24, 4, 8)
    results = [q, jax.ShapeDtypeStruct((2, 4, 24), q.dtype)]
    results += [jax.ShapeDtypeStruct((size,), np.uint8) for size in workspace]
    out, lse, *_ = jax.ffi.ffi_call("heedful_forward", results)(
        *[q] * 3,
        settings="causal=1",
        tensors="q k v out lse" + " workspace" * len(workspace),
        views=np.array([2, 24, 4, 8, 768, 32, 8, 1] * 4 + [2, 4, 24, 96, 24, 1], np.int64),
    )
    CPU.assert_close((out, lse), hj.attention(q, q, q, causal=True, return_lse=True))


def test_one_export_serves_both_platforms_and_plans_a_workspace_for_the_cpu_alone():
    def export(**options):
        allowed = [jax.export.DisabledSafetyCheck.custom_call("heedful_forward")]
        function = jax.jit(functools.partial(hj.attention, **options))
        return jax.export.export(function, platforms=("cpu", "cuda"), disabled_checks=allowed)(*CPU.qkv())

    exported = export()
    text = exported.mlir_module()
    assert (text.count("custom_call @heedful_forward"), text.count('lse workspace"')) == (2, 1)
    CPU.assert_close(exported.call(*CPU.qkv()), hj.attention(*CPU.qkv()))
    assert "backend=hopper" in export(backend="hopper").mlir_module()
