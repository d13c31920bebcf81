"""Routes calls of torch.nn.functional.scaled_dot_product_attention to heedful.

The name is bound anew, and the dispatcher left alone: torch.compile guards on the name, whereas its caches
would not notice another kernel behind the same operator.
"""

import functools
import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from heedful._abi import LARGEST_HEAD
from heedful.torch._dtensor import is_dtensor
from heedful.torch._sdpa import scaled_dot_product_attention

_NAME = "scaled_dot_product_attention"


def _reason_to_leave(query: Any, key: Any, value: Any) -> str | None:
    """Why a call that PyTorch can serve is not for us."""
    if not (isinstance(query, Tensor) and isinstance(key, Tensor) and isinstance(value, Tensor)):
        return "its arguments are not tensors"
    if query.is_nested or key.is_nested or value.is_nested:
        return "it has nested tensors"
    if not (query.is_cuda or query.is_cpu or query.is_meta):
        return "it is neither on the CPU nor on a CUDA device"
    if query.is_cuda and query.dtype == torch.float64:
        return "it is in float64 on a GPU"
    if not (query.ndim and value.ndim):
        return "it has a tensor of no axes"
    if not (0 < query.shape[-1] <= LARGEST_HEAD and 0 < value.shape[-1] <= LARGEST_HEAD):
        return f"its head size is not from 1 to {LARGEST_HEAD}"
    placements = query.placements if is_dtensor(query) else ()  # type: ignore[attr-defined]
    if placements and any(place.is_shard(query.ndim - 2) for place in placements):
        return (
            "its sequence is sharded; torch.nn.attention.activate_flash_attention_impl('heedful') serves that"
        )
    return None


def _rebind(old: Callable[..., Tensor], new: Callable[..., Tensor]) -> None:
    """Also in the modules that have imported the function by name."""
    for name, module in list(sys.modules.items()):
        members = getattr(module, "__dict__", {})
        if members.get(_NAME) is old and not name.startswith(("torch._", "heedful.")):
            members[_NAME] = new


@functools.cache
def _keep_causal_bias_working() -> None:
    """A CausalBias recognises only what the name is bound to now. To PyTorch's own function, which old
    references still call, it would be a mask of uninitialised memory.
    """
    from torch.nn.attention.bias import CausalBias

    original = vars(CausalBias)["__torch_function__"].__func__

    def torch_function(cls: type, func: Any, *args: Any, **kwargs: Any) -> Any:
        if func is torch._C._nn.scaled_dot_product_attention:
            func = torch.nn.functional.scaled_dot_product_attention
        return original(cls, func, *args, **kwargs)

    CausalBias.__torch_function__ = classmethod(torch_function)  # type: ignore[method-assign, assignment]


class Installation:
    """What install() returns. Call remove(), or use it in a `with` statement."""

    def __init__(self) -> None:
        previous = self._previous = torch.nn.functional.scaled_dot_product_attention
        self._active = True

        def routed(query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            if self._active:
                reason = _reason_to_leave(query, key, value)
                if reason is None:
                    return scaled_dot_product_attention(query, key, value, *args, **kwargs)
                if not torch.compiler.is_compiling():
                    warnings.warn(f"heedful leaves this attention to PyTorch: {reason}", stacklevel=2)
            return previous(query, key, value, *args, **kwargs)

        self._routed = routed
        _keep_causal_bias_working()
        _rebind(previous, routed)

    def remove(self) -> None:
        """Undoes install(). References to the function that were taken meanwhile lead to PyTorch again."""
        self._active = False
        _rebind(self._routed, self._previous)

    def __enter__(self) -> "Installation":
        return self

    def __exit__(self, *error: object) -> None:
        self.remove()


def install() -> Installation:
    """Makes torch.nn.functional.scaled_dot_product_attention run on heedful, in all threads.

    The rare calls that heedful cannot serve, such as those on nested tensors, go to PyTorch with a warning.
    """
    return Installation()
