"""Attention on PyTorch tensors, on the CPU or a CUDA device."""

from heedful.torch._attention import attention, explain, merge, scores

__all__ = ["attention", "explain", "merge", "scores"]
