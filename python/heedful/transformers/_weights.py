"""The attention weights that output_attentions=True asks for."""

import inspect
import weakref
from typing import Any

import torch
from torch import Tensor
from transformers.utils.output_capturing import _active_collector

from heedful.torch._private import backward_pass_id

_recorded_layers: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()


def is_recomputing() -> bool:
    """Gradient checkpointing runs a layer again in the backward pass, when its model has long returned."""
    return bool(backward_pass_id() != -1)


class Request:
    """Shared by the layers of a model that gathers their weights by hand, as Falcon does."""

    wanted = False

    def __init__(self, forward: Any) -> None:
        self.parameters = tuple(inspect.signature(forward).parameters)

    def note(self, model: Any, args: Any, kwargs: dict[str, Any]) -> None:
        """A hook on the model."""
        asked = (dict(zip(self.parameters, args, strict=False)) | kwargs).get("output_attentions")
        if self.wanted != bool(model.config.output_attentions if asked is None else asked):
            self.wanted = not self.wanted


def records_by_hooks(forward: Any) -> bool:
    while forward is not None:
        if "_active_collector" in getattr(getattr(forward, "__code__", None), "co_names", ()):
            return True
        forward = getattr(forward, "__wrapped__", None)
    return False


def are_wanted(module: torch.nn.Module) -> bool:
    """Many models keep output_attentions from their layers. Most, as GPT-2 does, record weights by hooks."""
    if getattr(module, "heedful_request", Request).wanted:
        return True
    if torch.compiler.is_dynamo_compiling():
        return any(name.endswith("attentions") for name in _active_collector.global_var or ())
    if is_recomputing():
        return module in _recorded_layers
    if any(name.endswith("attentions") for name in _active_collector.get() or ()):
        _recorded_layers.add(module)
        return True
    if module in _recorded_layers:
        _recorded_layers.remove(module)
    return False


def differentiated_through(weights: Tensor | None, v: Tensor, out: Tensor) -> Tensor:
    """`out`, with the gradients of weights times values, so that the weights get theirs too."""
    if weights is None or not weights.requires_grad:
        return out
    by_group = weights.unflatten(1, (v.shape[2], -1))
    product = torch.einsum("bkgts,bskd->btkgd", by_group, v.to(weights.dtype)).flatten(2, 3)
    return out.detach() + (product - product.detach())
