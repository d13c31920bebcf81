"""The attention function that each layer of a transformers model calls."""

from typing import Any

import torch
from torch import Tensor

from heedful.torch import attention, scores
from heedful.transformers._mask import Visibility

# Keywords that change the result, and that only a few models pass, each to a kernel of its own.
_REFUSED = {
    "indices": "a list of keys for each query",
    "block_indices": "a list of key blocks for each query",
    "sinks": "a sink for each query",
}
_POSITIONAL = ("causal", "window", "diagonal", "q_segments", "kv_segments")


def _mask_options(
    mask: Tensor | None, q: Tensor, k: Tensor, causal: bool, sliding_window: int | None
) -> dict[str, Any]:
    """A mask says all that is hidden. Without one, the layer's own settings do."""
    if mask is None:
        reach = None if sliding_window is None else sliding_window - 1
        # As for sdpa: several queries start at the first key, and a single one comes after the last.
        top_left = q.shape[1] > 1
        return {"causal": causal, "window": (reach, reach), "diagonal": 0 if top_left else None}
    if isinstance(mask, Visibility):
        if mask.extent == (q.shape[1], k.shape[1]):
            options = dict(mask.options)
            for name, value in mask.options.items():
                if isinstance(value, Tensor):
                    options[name] = value.to(q.device)
            return options
        mask = mask.clone()
    mask = mask[(None,) * (4 - mask.ndim)]
    return {"mask": mask} if mask.dtype == torch.bool else {"bias": mask}


def _segments(offsets: Tensor, x: Tensor, chunks: Tensor | None) -> Tensor:
    """An id for each document, or for each of its chunks."""
    rows = torch.arange(x.shape[0] * x.shape[1], dtype=offsets.dtype, device=x.device)
    documents = torch.searchsorted(offsets, rows, right=True).view(x.shape[:2])
    return documents if chunks is None else documents + (offsets.numel() + 1) * chunks


def attention_forward(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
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
    **others: Any,
) -> tuple[Tensor, Tensor | None]:
    """Takes (B, H, T, D), with keys and values unrepeated. Gives (B, T, H, Dv), and the weights if asked."""
    for name, meaning in _REFUSED.items():
        if others.get(name) is not None:
            layer = type(module).__name__
            raise ValueError(
                f"{layer} passes {name}, {meaning}, which heedful does not offer; use sdpa or eager"
            )
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    if q.shape[0] != k.shape[0]:  # such as learned queries, shared by the batch
        batch = max(q.shape[0], k.shape[0])
        q, k, v = (x.expand(batch, -1, -1, -1) for x in (q, k, v))
    causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    options = _mask_options(attention_mask, q, k, causal, sliding_window)
    if position_bias is not None:
        bias = position_bias[(None,) * (4 - position_bias.ndim)]
        options["bias"] = bias + options["bias"] if "bias" in options else bias

    rows = q.shape[:2]
    if cu_seq_lens_q is not None and cu_seq_lens_k is not None:
        chunked = isinstance(attention_mask, Visibility) and attention_mask.chunked
        if output_attentions or chunked or any(name not in _POSITIONAL for name in options):
            # Padding, chunks, masks, biases and weights are indexed by row, so the rows must stay.
            for name, offsets, x in (("q_segments", cu_seq_lens_q, q), ("kv_segments", cu_seq_lens_k, k)):
                options[name] = _segments(offsets, x, options.get(name) if chunked else None)
        else:
            q, k, v = q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1)
            options = {"causal": options["causal"], "window": options["window"]}
            options.update(q_offsets=cu_seq_lens_q, max_q_len=_hint(max_length_q))
            options.update(kv_offsets=cu_seq_lens_k, max_kv_len=_hint(max_length_k))

    options.update(scale=scaling, softcap=softcap, dropout=dropout, sinks=s_aux)
    options["deterministic"] = deterministic or None
    for name in ("bias", "sinks"):
        if options.get(name) is not None and options[name].dtype not in (q.dtype, torch.float32):
            options[name] = options[name].float()
    weights = None
    if output_attentions:
        if dropout > 0:
            options["seed"] = torch.randint(2**63 - 1, (), device=q.device)
        weights = scores(q, k, **options)
    out = attention(q, k, v, **options)
    return out if out.ndim == 4 else out.unflatten(0, rows), weights


def _hint(length: int | Tensor | None) -> int | None:
    """Reading a tensor would stall the device, for what is only a hint."""
    return None if isinstance(length, Tensor) else length
