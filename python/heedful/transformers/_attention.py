"""The attention function that each layer of a transformers model calls."""

import inspect
import sys
import warnings
from typing import Any

import torch
from torch import Tensor

from heedful.torch import attention, scores
from heedful.transformers import _documents, _latents, _models, _quirks, _selection, _weights
from heedful.transformers._mask import Visibility, dense_values


def _is_within_a_stock_model() -> bool:
    """Those make a mask wherever eager attention needs one. Others may count on sdpa's guess."""
    return any(
        type(model).__module__.startswith("transformers.") for model in _models.models_running("forward")
    )


def _unmasked_options(
    module: torch.nn.Module, queries: int, is_causal: bool | None, sliding_window: int | None
) -> dict[str, Any]:
    """Without a mask eager attention hides nothing, so many a layer's own is_causal is wrong or missing."""
    layer_says = getattr(module, "is_causal", None)
    if is_causal and layer_says is not False:
        reach = None if sliding_window is None else sliding_window - 1
        # As for sdpa: several queries start at the first key, and a single one comes after the last.
        return {"causal": True, "window": (reach, None), "diagonal": 0 if queries > 1 else None}
    in_doubt = layer_says and is_causal is None and not torch.compiler.is_compiling() and queries > 1
    if in_doubt and not _weights.is_recomputing() and not _is_within_a_stock_model():
        warnings.warn(
            f"{type(module).__name__} calls itself causal, but got no mask. As in eager attention, each "
            "query sees every key; pass a mask, or is_causal=True or False.",
            stacklevel=3,
        )
    return {"causal": False, "window": (None, None)}


def _mask_options(mask: Tensor, q: Tensor, k: Tensor) -> dict[str, Any]:
    """A mask says all that is hidden."""
    if isinstance(mask, Visibility):
        if mask.dense is None and mask.extent == (q.shape[1], k.shape[1]):
            options = dict(mask.options)
            for name, value in mask.options.items():
                if isinstance(value, Tensor):
                    options[name] = value.to(q.device)
            return options
        mask = dense_values(mask)
    mask = mask[(None,) * (4 - mask.ndim)]
    return {"mask": mask} if mask.dtype == torch.bool else {"bias": mask}


_unknown_by_module: dict[str, tuple[str, ...]] = {}


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _unknown_keywords(module_name: str) -> tuple[str, ...]:
    """Those that a model's own eager attention takes, after the five that all do, and ours does not."""
    if module_name not in _unknown_by_module:
        eager = getattr(sys.modules.get(module_name), "eager_attention_forward", None)
        theirs = list(inspect.signature(eager).parameters)[5:] if eager else []
        ours = inspect.signature(attention_forward).parameters
        _unknown_by_module[module_name] = tuple(name for name in theirs if name not in ours)
    return _unknown_by_module[module_name]


def refuse_unknown_keywords(module: torch.nn.Module, keywords: dict[str, Any]) -> None:
    for name in _unknown_keywords(type(module).__module__):
        if keywords.get(name) is not None:
            raise ValueError(
                f"{type(module).__name__} passes {name}, which its eager attention takes and heedful does "
                "not; use eager"
            )


def in_score_dtype(term: Tensor | None, q: Tensor) -> Tensor | None:
    return term if term is None or term.dtype in (q.dtype, torch.float32) else term.float()


def attention_forward(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor | _latents.Latent,
    value: Tensor,
    attention_mask: Tensor | _latents.ChosenKeys | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    max_length_q: int | None = None,
    max_length_k: int | None = None,
    deterministic: bool | None = None,
    output_attentions: bool | None = None,
    sinks: Tensor | None = None,
    indices: Tensor | None = None,
    block_indices: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, Tensor | None]:
    """Takes (B, H, T, D), with keys and values unrepeated. Gives (B, T, H, Dv), and the weights if asked."""
    refuse_unknown_keywords(module, others)
    if isinstance(attention_mask, _latents.ChosenKeys):
        indices = attention_mask.indices
    to_values = None
    if isinstance(key, _latents.Latent):
        scaling = query.shape[3] ** -0.5 if scaling is None else scaling
        query, key, value, to_values = _latents.operands(module, query, key, indices)
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    if q.shape[0] != k.shape[0]:  # such as learned queries, shared by the batch
        batch = max(q.shape[0], k.shape[0])
        q, k, v = (x.expand(batch, -1, -1, -1) for x in (q, k, v))
    if not q.dtype == k.dtype == v.dtype:  # such as after a rotary embedding in fp32
        q, k = q.to(v.dtype), k.to(v.dtype)

    if isinstance(attention_mask, _latents.ChosenKeys):
        options: dict[str, Any] = {}  # the indexer has left out all that is hidden
    elif attention_mask is not None:
        options = _mask_options(attention_mask, q, k)
    elif "token_counts" in others:
        options = _selection.options_from_counts(others["token_counts"], q.shape[1], k.shape[1])
    else:
        options = _unmasked_options(module, q.shape[1], is_causal, sliding_window)
    if position_bias is not None:
        bias = position_bias[(None,) * (4 - position_bias.ndim)]
        options["bias"] = bias + options["bias"] if "bias" in options else bias
    if indices is not None:
        options = _selection.select(options, indices, 1, q, k, v)
    if block_indices is not None:
        options = _selection.select(options, block_indices, _selection.keys_per_block(module), q, k, v)
    with_weights, sinks_after = bool(output_attentions or _weights.are_wanted(module)), False
    config = getattr(module, "config", None)
    if with_weights and s_aux is not None and _quirks.has(config, _quirks.WEIGHTS_WITHOUT_SINKS):
        sinks, sinks_after = s_aux.view(1, -1, 1, 1), True
        s_aux = None

    rows = q.shape[:2]
    if cu_seq_lens_q is not None and cu_seq_lens_k is not None and _documents.reads_text(config):
        sure = _documents.surely_packed(options, q, k, others.get("position_ids"))
        chunked = "q_segments" in options and getattr(attention_mask, "chunked", False)
        if not sure or chunked or with_weights or sinks is not None or _documents.needs_rows(options):
            chunks = options if chunked else {}
            options.update(_documents.as_segments(q, k, cu_seq_lens_q, cu_seq_lens_k, chunks, sure))
        else:
            q, k, v = q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1)
            options = {"causal": options["causal"], "window": options["window"]}
            options.update(q_offsets=cu_seq_lens_q, max_q_len=_hint(max_length_q))
            options.update(kv_offsets=cu_seq_lens_k, max_kv_len=_hint(max_length_k))

    options.update(scale=scaling, softcap=softcap, dropout=dropout, deterministic=deterministic or None)
    options.update(bias=in_score_dtype(options.get("bias"), q), sinks=in_score_dtype(s_aux, q))
    out, weights = _attend(q, k, v, options, sinks, with_weights, sinks_after)
    if to_values is not None:
        out = torch.einsum("...hr,hvr->...hv", out, to_values)
    return out if out.ndim == 4 else out.unflatten(0, rows), weights


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    options: dict[str, Any],
    query_sinks: Tensor | None,
    with_weights: bool,
    sinks_after: bool,
) -> tuple[Tensor, Tensor | None]:
    """`query_sinks` is (B, H, T, 1). With `sinks_after` they scale the output, but not the weights."""
    weights = None
    if with_weights:
        if options["dropout"] > 0:
            options["seed"] = torch.randint(2**63 - 1, (), device=q.device)
        weights = scores(q, k, **options)
    if query_sinks is None:
        return _weights.differentiated_through(weights, v, attention(q, k, v, **options)), weights
    out, lse = attention(q, k, v, return_lse=True, **options)
    share_of_keys = torch.sigmoid(lse[..., None] - query_sinks)
    if sinks_after:
        out = _weights.differentiated_through(weights, v, out)
    out = (out * share_of_keys.transpose(1, 2)).to(out.dtype)
    if weights is not None and not sinks_after:
        weights = (weights * share_of_keys).to(weights.dtype)
        out = _weights.differentiated_through(weights, v, out)
    return out, weights


def _hint(length: int | Tensor | None) -> int | None:
    """Reading a tensor would stall the device, for what is only a hint."""
    return None if isinstance(length, Tensor) else length
