"""Models whose indexers choose keys for each query."""

from unittest import mock

import pytest
import torch
from test_transformers import (
    assert_agree,
    assert_same_text,
    batch,
    generated,
    has_no_dense_mask,
    kernel_calls,
    logits_and_gradients,
    transformers,
)
from tiny_models import tiny_model

from heedful.transformers import _latents, _selection

MODELS = {"deepseek_v32": "DeepseekV32ForCausalLM", "minimax_m3_vl_text": "MiniMaxM3VLForCausalLM"}
LATENT_MODELS = {"deepseek_v32": "DeepseekV32ForCausalLM", "glm_moe_dsa": "GlmMoeDsaForCausalLM"}
needs_latents = pytest.mark.skipif(
    not hasattr(transformers.masking_utils, _latents.MASK_BUILDER),
    reason="this transformers builds the mask within the layer",
)


def sparse(kind, implementation, device="cpu"):
    """Each query chooses 4 keys, or 2 blocks of 2."""
    return tiny_model(kind, implementation, class_name=MODELS[kind]).to(device)


def reference(kind):
    """In 5.17 MiniMax's indexer scores the padding too, where eager attention and sdpa themselves differ."""
    return (
        "sdpa" if kind == "minimax_m3_vl_text" and transformers.__version__.startswith("5.17.") else "eager"
    )


@pytest.fixture(params=["lists", "mask"])
def way(request):
    """The mask is for back ends that decline lists, or are faster without."""
    if request.param == "lists":
        yield "lists"
    else:
        with mock.patch.object(_selection, "_prefers_lists", return_value=False):
            yield "mask"


@pytest.mark.parametrize("padding", ["none", "left", "right", "holes"])
@pytest.mark.parametrize("kind", MODELS)
def test_logits_and_gradients(kind, padding, way):
    inputs = batch(padding)
    if padding == "left":
        inputs["attention_mask"][0, 6] = 0  # so that a block holds both padding and text
    with kernel_calls() as calls:
        got = logits_and_gradients(sparse(kind, "heedful"), inputs)
    assert_agree(got, logits_and_gradients(sparse(kind, reference(kind)), inputs))
    assert len(calls) == 2 and ("kv_indices" in calls[-1]) == (way == "lists")


@pytest.fixture
def absorbed():
    """A tiny model's contexts are too short for that to pay."""
    with mock.patch.object(_latents, "_is_cheaper_absorbed", lambda *_: True):
        yield


def latent_model(kind, implementation):
    return tiny_model(kind, implementation, class_name=LATENT_MODELS[kind])


@needs_latents
@pytest.mark.parametrize("padding", ["none", "left"])
@pytest.mark.parametrize("kind", LATENT_MODELS)
def test_lists_of_tokens_read_the_latent(absorbed, kind, padding):
    with kernel_calls() as calls:
        got = logits_and_gradients(latent_model(kind, "heedful"), batch(padding))
    assert_agree(got, logits_and_gradients(latent_model(kind, "eager"), batch(padding)))
    assert has_no_dense_mask(calls) and all(call["k"].shape[2] == 1 for call in calls)


@needs_latents
def test_decoding_reads_the_latent_where_a_short_prefill_expands_it():
    inputs = batch("holes") | {"eos_token_id": -1}
    with kernel_calls() as calls:
        got = generated(sparse("deepseek_v32", "heedful"), inputs)
    assert_same_text(got, generated(sparse("deepseek_v32", "eager"), inputs))
    assert [call["k"].shape[2] for call in calls] == [2, 2] + [1] * 10


@needs_latents
def test_a_projection_with_a_hook_is_called(absorbed):
    models = [sparse("deepseek_v32", implementation) for implementation in ("heedful", "eager")]
    for model in models:
        model.model.layers[0].self_attn.kv_b_proj.register_forward_hook(lambda _, x, out: out.tanh())
    inputs = batch("none")
    with kernel_calls() as calls:
        assert_agree(*(logits_and_gradients(model, inputs) for model in models))
    assert [call["k"].shape[2] for call in calls] == [2, 1]


@needs_latents
def test_the_latent_under_autocast_and_with_weights(absorbed):
    ours, eager = (sparse("deepseek_v32", implementation) for implementation in ("heedful", "eager"))
    inputs = batch("none")
    got, expected = (model(**inputs, output_attentions=True) for model in (ours, eager))
    torch.testing.assert_close(got.attentions, expected.attentions)
    with torch.autocast("cpu"), kernel_calls() as calls:
        ours(**inputs).logits.sum().backward()
    assert {(call["q"].dtype, call["k"].shape[2]) for call in calls} == {(torch.bfloat16, 1)}


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("kind", MODELS)
def test_generation(device, kind, cache):
    inputs = batch("holes", device) | {
        "cache_implementation": cache,
        "disable_compile": True,
        "eos_token_id": -1,
    }
    with kernel_calls() as calls:
        got = generated(sparse(kind, "heedful", device), inputs)
    assert_same_text(got, generated(sparse(kind, reference(kind), device), inputs))
    assert len(calls) == 2 * 6


def test_a_key_named_twice_counts_once(way):
    q, k, v = torch.randn(3, 1, 2, 3, 8)
    indices = torch.tensor([[[0, 0, -1], [2, 1, 2], [-1, 1, -1]]])
    visible = torch.tensor([[1, 0, 0], [0, 1, 1], [0, 1, 0]]).bool()
    out, _ = transformers.AttentionInterface()["heedful"](torch.nn.Module(), q, k, v, None, indices=indices)
    torch.testing.assert_close(
        out.transpose(1, 2), torch.nn.functional.scaled_dot_product_attention(q, k, v, visible)
    )


@pytest.mark.parametrize("queries", [1, 1024])
def test_few_blocks_of_a_padded_context_stay_lists(device, queries):
    torch.manual_seed(0)
    q = torch.randn(1, 16, queries, 64, device=device).bfloat16().requires_grad_()
    k, v = (torch.randn(1, 1, 1024, 64, device=device).bfloat16().requires_grad_() for _ in "kv")
    blocks = torch.randint(16, (1, 1, queries, 2), device=device)
    real = torch.rand(1, 1024, device=device) < 0.8
    layer = torch.nn.Module()
    layer.indexer = mock.Mock(block_size=64)
    counts = torch.nn.functional.pad(real.cumsum(1), (1, 0))
    with kernel_calls() as calls:
        out, _ = transformers.AttentionInterface()["heedful"](
            layer, q, k, v, None, block_indices=blocks, token_counts=counts
        )
    assert "kv_indices" in calls[-1]

    keys = torch.arange(1024, device=device)
    visible = (keys // 64 == blocks[..., None]).any(3) & real & (keys <= keys[-queries:, None])
    expected = torch.nn.functional.scaled_dot_product_attention(
        q.float(), k.float(), v.float(), visible, enable_gqa=True
    ).transpose(1, 2)
    d_out = torch.randn_like(out)
    got, wanted = ((x, *torch.autograd.grad(x, (q, k, v), d_out.to(x.dtype))) for x in (out, expected))
    for x, y in zip(got, wanted, strict=True):
        assert (x.float() - y.float()).norm() <= 0.01 * y.float().norm()


def test_the_cpu_answers_that_it_serves_lists():
    assert _selection._backend_of(torch.device("cpu"), torch.float32, (4, 24, 16), 2, 1) == "cpu"


def test_blocks_of_an_unknown_size_are_refused():
    with pytest.raises(
        ValueError, match=r"LlamaAttention passes block_indices, but has no indexer.block_size"
    ):
        tiny_model("llama", "heedful")(**batch("none"), block_indices=torch.zeros(2, 1, 14, 1))
