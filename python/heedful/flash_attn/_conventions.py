"""What the functions of flash-attn 2 and 3 have in common, in the terms of heedful.torch."""

import math
from typing import Any

from torch import Tensor

from heedful.torch import attention


def shared_options(
    softmax_scale: float | None,
    causal: bool,
    window_size: tuple[int, int],
    softcap: float,
    deterministic: bool = False,
) -> dict[str, Any]:
    if (
        not isinstance(window_size, (tuple, list))
        or len(window_size) != 2
        or any(side is None for side in window_size)
    ):
        raise ValueError(f"window_size is {window_size!r}, but must be (left, right), with -1 for no bound")
    if softcap is None:
        raise ValueError("softcap is None, but must be a number, with 0 for no cap")
    left, right = window_size
    return {
        "scale": softmax_scale,
        "causal": causal,
        "window": (None if left < 0 else left, None if right < 0 else right),
        "softcap": None if softcap <= 0 else softcap,
        # False is flash-attn's default, so it must not override torch.use_deterministic_algorithms.
        "deterministic": deterministic or None,
    }


def refuse_fp8(**tensors: Tensor) -> None:
    for name, tensor in tensors.items():
        if isinstance(tensor, Tensor) and tensor.dtype.itemsize == 1 and tensor.dtype.is_floating_point:
            raise ValueError(f"{name} is {tensor.dtype}, but heedful does not offer fp8")


def run(q: Tensor, k: Tensor, v: Tensor, with_lse: bool, **options: Any) -> tuple[Tensor, Any]:
    """(out, lse), where lse has no gradient, and is None unless asked for."""
    refuse_fp8(q=q, k=k, v=v)
    if not with_lse:
        return attention(q, k, v, **options), None
    out, lse = attention(q, k, v, return_lse=True, **options)
    return out, lse.detach()


def version_2_lse(lse: Tensor) -> Tensor:
    """flash-attn 2 marks a row that sees no key with +inf."""
    return lse.masked_fill(lse == -math.inf, math.inf)
