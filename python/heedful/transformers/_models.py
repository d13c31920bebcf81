"""Prepares each model that asks for heedful, and warns of the layers that will not use it.

transformers lets any model name any registered implementation, and offers no hook for this, so three methods
of PreTrainedModel are wrapped. For other implementations they do what they did.
"""

import functools
import inspect
import sys
import traceback
import warnings
from typing import Any

from transformers import PreTrainedModel

from heedful.transformers._latents import MASK_BUILDER, keep_latents
from heedful.transformers._selection import pass_token_counts
from heedful.transformers._weights import Request, records_by_hooks

NAME = "heedful"
_INTERFACE = {"ALL_ATTENTION_FUNCTIONS", "get_interface"}
_PRODUCTS = {"matmul", "bmm", "baddbmm", "einsum"}


@functools.cache
def _names_used(kind: Any) -> frozenset[str]:
    """The globals and attributes that the methods of a class name. Its source may not be at hand."""
    bases = [base for base in kind.__mro__ if base not in PreTrainedModel.__mro__]
    methods = [inspect.unwrap(x) for base in bases for x in vars(base).values() if inspect.isfunction(x)]
    return frozenset(name for x in methods if inspect.isfunction(x) for name in x.__code__.co_names)


def _uses_interface(module: Any) -> bool:
    return bool(_names_used(module.__class__) & _INTERFACE)


def _attends_by_itself(module: Any) -> bool:
    names = _names_used(module.__class__)
    if "Attention" not in type(module).__name__ or _uses_interface(module):
        return False
    return "scaled_dot_product_attention" in names or (
        any("softmax" in name.lower() for name in names) and bool(names & _PRODUCTS or "transpose" in names)
    )


def _why_not(model: Any) -> str | None:
    modules = list(model.modules())
    own = ", ".join(sorted({type(module).__name__ for module in modules if _attends_by_itself(module)}))
    name = type(model).__name__
    if any(map(_uses_interface, modules)):
        reason = f"{name} does not use heedful in {own}: those layers compute attention by themselves"
        return reason if own else None
    if own:
        return f"{name} does not use heedful: it computes attention by itself, in {own}"
    return f"{name} does not use heedful: none of its layers calls transformers' attention interface"


def _asks_for_heedful(config: Any) -> bool:
    parts = (getattr(config, name, None) for name in getattr(config, "sub_configs", ()))
    return getattr(config, "_attn_implementation", None) == NAME or any(map(_asks_for_heedful, parts))


def models_running(method: str) -> list[Any]:
    """Those whose method of that name has called us, however indirectly."""
    frames = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name == method)
    owners = (frame.f_locals.get("self") for frame in frames)
    return [owner for owner in owners if isinstance(owner, PreTrainedModel)]


def _add_hooks(module: Any, model: Any) -> None:
    """They bring us what a model keeps from its layers. `model` is the innermost one round `module`."""
    if isinstance(module, PreTrainedModel):
        model = module
    if _uses_interface(module):
        takes_blocks = hasattr(getattr(module, "indexer", None), "block_size")
        if takes_blocks and pass_token_counts not in module._forward_pre_hooks.values():
            module.register_forward_pre_hook(pass_token_counts, with_kwargs=True)
        kind: Any = type(module)
        is_stock = kind.__module__.startswith("transformers.")
        if is_stock and "expand_kv" in vars(kind) and MASK_BUILDER in _names_used(kind):
            keep_latents(kind, NAME)
        if not records_by_hooks(type(model).forward):
            if not hasattr(model, "heedful_request"):
                model.heedful_request = Request(model.forward)
                model.register_forward_pre_hook(model.heedful_request.note, with_kwargs=True)
            module.heedful_request = model.heedful_request
    for child in module.children():
        _add_hooks(child, model)


def _prepare(model: Any) -> None:
    if not _asks_for_heedful(model.config) or any(x is not model for x in models_running("__init__")):
        return  # a part is prepared with the whole
    _add_hooks(model, model)
    if reason := _why_not(model):
        warnings.warn(f"{reason}. The results are those of eager attention.", stacklevel=3)


def _add_to_layer_tables(kind: type) -> None:
    """Some older models, such as GPT-Neo, look up the class of their layers by the implementation's name."""
    for base in kind.__mro__:
        for name, table in getattr(sys.modules.get(base.__module__), "__dict__", {}).items():
            if name.endswith("ATTENTION_CLASSES") and isinstance(table, dict) and "eager" in table:
                table.setdefault(NAME, table["eager"])


def _then_prepare(method: Any) -> Any:
    @functools.wraps(method)
    def wrapper(model: Any, *args: Any, **kwargs: Any) -> None:
        method(model, *args, **kwargs)
        _prepare(model)

    return wrapper


def watch_models() -> None:
    choose = PreTrainedModel.get_correct_attn_implementation

    @functools.wraps(choose)
    def choose_and_add(model: Any, *args: Any, **kwargs: Any) -> Any:
        if _asks_for_heedful(model.config):
            _add_to_layer_tables(type(model))
        return choose(model, *args, **kwargs)

    PreTrainedModel.get_correct_attn_implementation = choose_and_add
    PreTrainedModel.post_init = _then_prepare(PreTrainedModel.post_init)
    PreTrainedModel.set_attn_implementation = _then_prepare(PreTrainedModel.set_attn_implementation)
