"""Attention for Paddle, in dynamic mode and under to_static. docs/paddle.md is its manual."""

from heedful.paddle._attention import attention, explain, merge, scores
from heedful.paddle._drop_ins import (
    cudnn_flash_attention,
    fused_dot_product_attention,
    scaled_dot_product_attention,
)
from heedful.paddle._fusion import fuse_attention, fuse_in_to_static

__all__ = [
    "attention",
    "cudnn_flash_attention",
    "explain",
    "fuse_attention",
    "fuse_in_to_static",
    "fused_dot_product_attention",
    "merge",
    "scaled_dot_product_attention",
    "scores",
]
