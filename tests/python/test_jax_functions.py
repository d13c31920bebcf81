"""score_mod, mask_mod, max_logits and fp8 in JAX, against the formula with the same functions under vmap."""

import functools
import math

import numpy as np
import pytest
from jax_support import CPU, custom_calls, everywhere, in_fp32_on_the_cpu, jax, jnp, with_gradients

import heedful.jax as hj
from heedful.jax._tracing import trace

lax, P, AxisType = jax.lax, jax.sharding.PartitionSpec, jax.sharding.AxisType
RANDOM = np.random.default_rng(0)
DOCUMENTS = np.sort(RANDOM.integers(0, 3, (4, 24), np.int32))


def on_grid(function, shape, *scores):
    """The last batch axis is b."""
    indices = jnp.indices((1, *shape))[-4:, 0]
    return jax.vmap(function)(*(x.ravel() for x in (*scores, *indices))).reshape(shape)


def formula(q, k, v, score_mod=None, mask_mod=None, bias=0):
    """(out, max_logits). Every row must see a key."""
    k, v = (jnp.repeat(x, q.shape[-2] // k.shape[-2], -2) for x in (k, v))
    logits = jnp.einsum("...thd,...shd->...hts", q, k) / math.sqrt(q.shape[-1])
    if score_mod is not None:
        logits = on_grid(score_mod, logits.shape, logits)
    logits += bias
    if mask_mod is not None:
        logits = jnp.where(on_grid(mask_mod, logits.shape), logits, -jnp.inf)
    return jnp.einsum("...hts,...shd->...thd", jax.nn.softmax(logits), v), lax.stop_gradient(logits.max(-1))


fused = functools.partial(hj.attention, return_max_logits=True)


def model(attend, q, k, v, table, gain, documents=DOCUMENTS, **options):
    documents = jnp.asarray(documents)
    return attend(
        q,
        k,
        v,
        score_mod=lambda score, b, h, i, j: gain * score + table[h, jnp.clip(i - j, -4, 4)] * (b + 1),
        mask_mod=lambda b, h, i, j: (documents[b, i] == documents[b, j]) | (j == h),
        **options,
    )


def inputs(place, batch=(2,), size=64):
    return *place.qkv(batch, size=size), place.normal(3, 4, 9), place.normal(4) * 0 + 0.75


def fixed_on_a_gpu(place, gain):
    """Its gradient is a sum over all scores that mostly cancels, so in bf16 it needs precise_gradients."""
    return gain if place.dtype == np.float32 else lax.stop_gradient(gain)


def assert_like_the_formula(place, program, *arrays):
    """`program` takes the attention function and then the arrays."""
    actual = with_gradients(functools.partial(program, fused))(*arrays)
    place.assert_close(
        actual, with_gradients(functools.partial(program, formula))(*in_fp32_on_the_cpu(arrays))
    )


@everywhere
def test_values_and_gradients(place):
    def program(attend, q, k, v, table, gain, bias):
        return model(attend, q, k, v, table, fixed_on_a_gpu(place, gain), bias=bias)

    assert_like_the_formula(place, program, *inputs(place), place.normal(5, 1, 4, 24, 24))


@jax.custom_jvp
def rounded_straight_through(x):
    return jnp.round(x)


rounded_straight_through.defjvps(lambda tangent, _, x: tangent)


def hashed(i, j):
    x = i.astype(jnp.uint32) * jnp.uint32(2654435761) + j.astype(jnp.uint32) * jnp.uint32(40503)
    return (x ^ (x >> 15)) * jnp.uint32(2246822519)


def unpacked(t, i, j):
    x, y = t[i % 4, :2]
    return x * j + jnp.stack([x, y, 1.0])[j % 3] + jnp.concatenate([t[i % 4], t[1, ::2]])[j % 14]


@jax.jit
def remainder(x, y):
    """It has the name of jax.numpy's, and another meaning."""
    return x - 2 * y


# Each gives the terms of a score from the score s, a (4, 9) table t, and the indices of query and key.
TERMS = {
    "integers": lambda s, t, i, j: [
        *((i - j) // 5, (i - j) % -3, lax.div(i - j, 4), lax.rem(i - j, 4), abs(i - j) // 9, jnp.sign(i - j)),
        *((i & j) % 4, (i | j) >> 3, (i ^ ~j) % 3, (j << 2) % 5, 2 ** (j % 3), (j - i) ** 2 % 7),
        *(
            jnp.maximum(i > 9, j > 9),
            (i >= j) ^ (j != 3),
            remainder(j, i) % 3,
            lax.select_n(j % 3, i, j, i + 1) % 4,
        ),
        *(hashed(i, j) % 5, hashed(i, j).astype(jnp.int32) < 0, (i * j).astype(jnp.int8) // 64),
        lax.shift_right_logical(i - j, 30),
    ],
    "reals": lambda s, t, i, j: [
        *(
            jnp.tanh(s),
            jnp.sin(s) * jnp.cos(s),
            jnp.arctan(s),
            jnp.tan(s / 9),
            lax.erf(s),
            jax.nn.sigmoid(40 * s) / 9,
        ),
        *(jnp.exp2(-(s**2)), jnp.expm1(s / 9), jnp.log2(1 + s * s), lax.rsqrt(1.0 + j), (2.0 + j) ** (s / 9)),
        *(
            (i + 2.0) ** -2,
            jnp.ceil(j / 4),
            jnp.round(j / 2) % 2,
            lax.round(j / 2 - 3) / 4,
            (i - j) / 2 % 1.5,
        ),
        *(
            (j / 2) // 4,
            jnp.minimum(s, 0.5),
            lax.stop_gradient(s),
            jnp.isfinite(jnp.log(j * 1.0)),
            jax.nn.gelu(s),
        ),
    ],
    "own derivatives": lambda s, t, i, j: [
        *(jax.nn.softplus(s), rounded_straight_through(t[1, j % 9]), jax.nn.log_sigmoid(s)),
        *(f(t[0, j % 9] - lax.stop_gradient(t[0, j % 9])) for f in (jnp.abs, jax.nn.relu)),
    ],
    "indexing": lambda s, t, i, j: [
        *(
            t[i % 4][-1 - j % 9],
            jnp.exp(t.T)[j % 9, 2] / t.size,
            (t[i % 4] * s)[j % 9],
            t[2, 3] * s,
            t.mean() * j,
        ),
        *(jnp.square(t[:, i % 9] - t[:, j % 9]).sum() / 9, t[:, j % 9].max(), unpacked(t, i, j) / 9),
        *(
            jnp.take(t[0], j - 12, fill_value=0.5),
            jnp.take(t[1], j, mode="clip"),
            (2.0 ** -jnp.arange(24))[j],
        ),
        *(t[jnp.asarray(DOCUMENTS, jnp.uint8)[0, j], 0], lax.dynamic_slice(t[3], (j,), (3,))[i % 3]),
        t[jnp.array([0, 3]), j % 9][i % 2],
    ],
}


@everywhere
@pytest.mark.parametrize("name", TERMS)
def test_operations(place, name):
    def program(attend, q, k, v, table):
        def score_mod(score, b, h, i, j):
            return score + sum(jnp.float32(x) for x in TERMS[name](score, table, i, j)) / 4

        return attend(q, k, v, score_mod=score_mod)

    # In fp32, where the table's own arithmetic is exact enough to compare.
    *arrays, table, _ = inputs(place)
    assert_like_the_formula(place, program, *arrays, table.astype(jnp.float32))


def test_steps_hold_no_size_and_no_captured_value_and_keep_python_division():
    def steps(length, value):
        table, gain = jnp.full(length, value), jnp.float32(value)
        return trace(
            lambda s, b, h, i, j: gain * s + table[j], lambda b, h, i, j: i // 8 == j % 8, table, True
        )[:2]

    assert steps(5, 1.0) == steps(7, 2.0)
    assert len(steps(5, 1.0)[1]) == 4 * 6


def test_a_function_is_traced_anew_at_each_call():
    q, k, v = CPU.qkv(size=8)

    def mask_mod(b, h, i, j):
        return j <= last

    for last in (0, 5):
        expected = hj.attention(q, k[:, : last + 1], v[:, : last + 1])
        CPU.assert_close(hj.attention(q, k, v, mask_mod=mask_mod), expected)


@everywhere
@pytest.mark.parametrize(
    ("batch", "axes"),
    [((2,), (0, 0, 0, None, None, 0)), ((2,), (0, 0, 0, 0, None, None)), ((2, 4), (0, 0, 0, 0, None, 0))],
    ids=["mask", "table", "with a batch"],
)
def test_vmap_over_captured_arrays(place, batch, axes):
    q, k, v, *captured = *inputs(place, batch), DOCUMENTS
    captured = [
        x if axis is None else jnp.stack([x, x[::-1]]) for x, axis in zip(captured, axes[3:], strict=True)
    ]

    def program(attend, *arrays):
        *arrays, gain = arrays
        mapped = jax.vmap(functools.partial(model, attend), axes)
        return mapped(*arrays, fixed_on_a_gpu(place, gain), np.asarray(captured[2]))

    assert_like_the_formula(place, program, q, k, v, *captured[:2])
    if len(batch) == 1:
        assert (
            "while" not in jax.jit(functools.partial(program, fused)).lower(q, k, v, *captured[:2]).as_text()
        )


@pytest.mark.parametrize("batch", [(3,), (2, 3), (2, 1, 2, 3)], ids=str)
def test_each_example_has_its_own_gradient(batch):
    def gradients(attend, *arrays):
        loss = jax.grad(lambda *own: jnp.sin(model(attend, *own)[0]).sum(), (0, 3, 4))
        return jax.jit(jax.vmap(loss, (0, 0, 0, None, None)))(*arrays)

    arrays = inputs(CPU, batch, 8)
    CPU.assert_close(gradients(fused, *arrays), gradients(formula, *arrays))


def test_b_is_the_last_batch_axis_even_if_a_bias_would_fold_it():
    program = functools.partial(model, bias=CPU.normal(5, 2, 1, 1, 1, 24, 24))
    assert_like_the_formula(CPU, program, *inputs(CPU, (2, 2, 3), 8))


def test_scan_and_checkpoint():
    def program(attend, q, k, v, tables, gain):
        @functools.partial(jax.checkpoint, policy=jax.checkpoint_policies.save_only_these_names("context"))
        def layer(x, table):
            return model(attend, x, k, v, table, gain)

        return lax.scan(layer, q, tables)

    q, k, v, table, gain = inputs(CPU, size=8)
    arrays = q, k, v, jnp.stack([table, -table]), gain
    assert_like_the_formula(CPU, program, *arrays)
    assert custom_calls(with_gradients(functools.partial(program, fused)), *arrays) == ["backward", "forward"]


def test_packed_sequences_count_from_their_own_starts():
    q, k, v, *captured = inputs(CPU, size=8)
    offsets = dict.fromkeys(("q_offsets", "kv_offsets"), np.array([0, 24, 48], np.int32))
    packed = model(hj.attention, *(x.reshape(48, -1, 8) for x in (q, k, v)), *captured, **offsets)
    CPU.assert_close(
        packed.reshape(q.shape), jax.jit(functools.partial(model, formula))(q, k, v, *captured)[0]
    )


def test_scores_and_explain():
    def weigh(q, k, v, **functions):
        return jnp.einsum("bhts,bshd->bthd", hj.scores(q, k, **functions), jnp.repeat(v, 2, 2))

    arrays = inputs(CPU, size=8)
    expected = with_gradients(lambda *own: model(formula, *own)[0])(*arrays)
    CPU.assert_close(with_gradients(functools.partial(model, weigh))(*arrays), expected)
    assert model(hj.explain, *arrays, return_max_logits=True).backend == "cpu"


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_sharding_keeps_the_whole_indices(kind):
    arrays, function = inputs(CPU, (4,), 8), with_gradients(functools.partial(model, fused))
    mesh = jax.sharding.Mesh(np.reshape(jax.devices("cpu"), (2, 2)), ("x", "y"), axis_types=(kind,) * 2)
    specs = [P("x", None, "y")] * 3 + [P(), P()]
    sharded = [
        jax.device_put(x, jax.NamedSharding(mesh, spec)) for x, spec in zip(arrays, specs, strict=True)
    ]
    expected = function(*arrays)
    with jax.set_mesh(mesh):
        CPU.assert_close(function(*sharded), expected)
        assert "all-gather" not in function.lower(*sharded).compile().as_text()


def test_inside_shard_map_the_indices_are_the_devices_own():
    def local(q, k, v, table, gain):
        def shifted(function):
            return lambda *x: function(*x[:-4], x[-4] + lax.axis_index("x"), *x[-3:])

        def attend(*qkv, **functions):
            return fused(*qkv, **{name: shifted(function) for name, function in functions.items()})

        return model(attend, q, k, v, table, gain)

    mesh = jax.sharding.Mesh(jax.devices("cpu"), ("x",))
    split = jax.shard_map(local, mesh=mesh, in_specs=(P("x"),) * 3 + (P(), P()), out_specs=P("x"))
    arrays = jax.tree.map(np.asarray, inputs(CPU, (4,), 8))
    CPU.assert_close(
        with_gradients(split)(*arrays), with_gradients(functools.partial(model, formula))(*arrays)
    )


@jax.custom_vjp
def with_own_vjp(x):
    return x


with_own_vjp.defvjp(lambda x: (x, None), lambda _, g: (2 * g,))


@pytest.mark.parametrize(
    ("name", "function", "message"),
    [
        ("mask_mod", lambda b, h, i, j: i > 3 and j > 3, "mask_mod uses a traced value in if, .* jnp.where"),
        ("mask_mod", lambda b, h, i, j: DOCUMENTS[0, i] > 0, r"NumPy .* jnp.asarray\(table\)\[h\]"),
        ("mask_mod", lambda b, h, i, j: i - j, "must give one bool"),
        ("mask_mod", DOCUMENTS, "must be a function"),
        ("score_mod", lambda s, *_: math.exp(s), "Python number"),
        ("score_mod", lambda s, *_: (s, s), "must give one number"),
        ("score_mod", lambda s, *_: lax.lgamma(s), "score_mod uses lgamma, .* look it up"),
        ("score_mod", lambda s, *_: lax.cond(s > 0, jnp.sin, jnp.cos, s), "uses cond, .* jnp.where"),
        ("score_mod", lambda s, *_: with_own_vjp(s), "uses custom_vjp_call, .* jax.custom_jvp"),
        ("score_mod", lambda s, *_: (s * jnp.ones(999)).sum(), "reduces 999 terms"),
        ("score_mod", lambda s, *_: functools.reduce(jnp.add, [s] * 1100), "at most 1024"),
    ],
)
def test_what_cannot_be_traced_is_named(name, function, message):
    with pytest.raises(ValueError, match=message):
        hj.attention(*CPU.qkv(size=8), **{name: function})


def test_functions_have_the_formulas_second_derivatives():
    q, *rest = inputs(CPU, size=8)

    def products(attend):
        def loss(q):
            return jnp.sin(model(attend, q, *rest)[0]).sum()

        def along(function, direction):
            return lambda x: jax.jvp(function, (x,), (direction,))[1]

        def each_way(direction):
            ways = along(jax.grad(loss), direction), jax.grad(lambda x: (jax.grad(loss)(x) * direction).sum())
            return [way(q) for way in (*ways, along(along(loss, direction), direction))]

        return jax.jit(jax.vmap(each_way))(jnp.stack([q, jnp.cos(q)]))

    for got, expected in zip(products(fused), products(formula), strict=True):
        np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-4)


def test_a_custom_jvp_and_a_scan_have_second_derivatives():
    q, k, v = CPU.qkv(size=8)

    def product(attend, gain):
        def score_mod(score, b, h, i, j):
            return jax.nn.softplus(gain * score) + jnp.logaddexp(score, jnp.where(j > 2, 1.0, -jnp.inf))

        def loss(x):
            return lax.scan(lambda x, _: (attend(x, k, v, score_mod=score_mod), None), x, None, 2)[0].sum()

        return jax.grad(lambda x: (jax.grad(loss)(x) * q).sum())(q)

    got, expected = (
        jax.jit(jax.vmap(functools.partial(product, attend)))(jnp.array([1.0, -2.0]))
        for attend in (hj.attention, lambda *x, **options: formula(*x, **options)[0])
    )
    np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-4)


def test_other_derivatives_of_captured_tensors_and_the_ring_are_refused():
    q, *rest = inputs(CPU, size=8)

    def loss(q, gain):
        return jnp.square(model(hj.attention, q, *rest[:-1], gain)).sum()

    def second(inner, outer):
        return jax.grad(lambda *x: jax.grad(loss, inner)(*x).sum(), outer)

    for derivative in (lambda *x: jax.jvp(loss, x, x), second(0, 1), second(1, 0)):
        with pytest.raises(NotImplementedError, match="that score_mod captures"):
            jax.jit(derivative)(q, rest[-1])
    with pytest.raises(ValueError, match="score_mod is given, but ring_attention"):
        model(hj.ring_attention, q, *rest, axis_name="x")


def test_max_logits_follow_lse_and_are_constant_in_forward_mode():
    q, k, v = CPU.qkv(size=8)
    attend = functools.partial(fused, k=k, v=v, return_lse=True, kv_lengths=np.array([24, 0], np.int32))
    (_, lse, maxima), (_, _, tangent) = jax.jvp(attend, (q,), (q,))
    CPU.assert_close(maxima, jax.jit(formula)(q, k, v)[1].at[1].set(-jnp.inf))
    assert (lse[0] > maxima[0]).all()
    assert not tangent.any()


@everywhere
@pytest.mark.parametrize("dtype", [jnp.float8_e4m3fn, jnp.float8_e5m2], ids=lambda dtype: dtype.dtype.name)
def test_fp8_keys_and_values(place, dtype):
    q, k, v = place.qkv((3, 2), rows=1)
    q, k, v = q.astype(jnp.bfloat16), k.astype(dtype), v.astype(dtype)
    scales = {"k_scale": np.array(0.5, np.float32), "v_scale": np.array([[1, 2], [3, 4]], np.float32)}
    out = jax.vmap(functools.partial(hj.attention, **scales))(q, k, v)
    wide = in_fp32_on_the_cpu((q, k, v))
    expected = jax.jit(formula)(wide[0], wide[1] * 0.5, wide[2] * scales["v_scale"][:, None, :, None])[0]
    assert out.dtype == jnp.bfloat16
    place._replace(tolerance=2 * float(jnp.finfo(jnp.bfloat16).eps)).assert_close(out, expected)
    with pytest.raises(ValueError, match="fp8 inputs serve the forward pass only"):
        jax.grad(lambda q: hj.attention(q, k, v).sum())(q)


@everywhere
def test_fp8_queries(place):
    q, k, v = (x.astype(jnp.float8_e4m3fn) for x in place.qkv())
    wide = in_fp32_on_the_cpu((q, k, v))
    expected = np.asarray(jax.jit(formula)(wide[0] * 0.5, *wide[1:])[0])
    for out_dtype in (None, jnp.float16, jnp.float32):
        out = hj.attention(q, k, v, q_scale=np.array(0.5, np.float32), out_dtype=out_dtype)
        assert out.dtype == (out_dtype or jnp.bfloat16)
        assert np.linalg.norm(np.asarray(out, np.float32) - expected) < 0.04 * np.linalg.norm(expected)
