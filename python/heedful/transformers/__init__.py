"""Importing this lets transformers models take attn_implementation="heedful"; see docs/transformers.md."""

from transformers import AttentionInterface, AttentionMaskInterface

from heedful.transformers._attention import attention_forward as _attention_forward
from heedful.transformers._mask import make_mask as _make_mask

__all__: list[str] = []

AttentionInterface.register("heedful", _attention_forward)
AttentionMaskInterface.register("heedful", _make_mask)
