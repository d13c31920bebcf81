"""The mask that a model makes once for a forward pass, and hands to each layer."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

from heedful.transformers._patterns import MaskFunction, Pattern

_METADATA = ("__get__", "dim", "size", "stride", "storage_offset", "numel", "is_floating_point", "__len__")


class Visibility(Tensor):
    """Options of heedful.torch.attention, posing as the additive (B, 1, T, S) mask of eager attention.

    Some models compute with their mask, or do attention by themselves. Any such use gets the real values,
    which are built only then.
    """

    options: dict[str, Any]
    extent: tuple[int, int]  # T and S, without the cost of __torch_function__
    chunked: bool  # as in Pattern

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.__name__, kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if name in ("contiguous", "detach"):
                return args[0]
            if name in _METADATA:
                result = func(*args, **kwargs)
                if not isinstance(result, Tensor):
                    return result
            if name == "to" and isinstance(args[0], Visibility):
                like = func(args[0].new_empty(0), *args[1:], **kwargs)
                if like.is_floating_point():
                    options = tree_map_only(Tensor, lambda x: x.to(like.device), args[0].options)
                    return _visibility(options, args[0].shape, like.dtype, like.device, args[0].chunked)
            return func(*_real(args), **{key: _real(value) for key, value in kwargs.items()})


def _visibility(
    options: dict[str, Any], shape: Any, dtype: torch.dtype, device: Any, chunked: bool = False
) -> Visibility:
    # NaN, so that code which reads the memory behind PyTorch's back cannot pass for right.
    mask = torch.full((), torch.nan, dtype=dtype, device=device).expand(shape).as_subclass(Visibility)
    mask.options, mask.extent, mask.chunked = options, (shape[2], shape[3]), chunked
    return mask


def _real(value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)([_real(item) for item in value])
    if not isinstance(value, Visibility):
        return value
    visible = _visible(value.options, *value.extent, value.device).expand(value.shape)
    return torch.where(visible, value.new_zeros(()), torch.finfo(value.dtype).min)


def _visible(options: dict[str, Any], queries: int, keys: int, device: torch.device) -> Tensor:
    if "window" not in options:
        dense: Tensor = options["mask"]
        return dense
    columns = torch.arange(keys, device=device)
    ahead = columns - torch.arange(queries, device=device)[:, None] - options["diagonal"]
    left, right = options["window"]
    visible = ahead <= 0 if options["causal"] else torch.ones_like(ahead, dtype=torch.bool)
    if left is not None:
        visible = visible & (ahead >= -left)
    if right is not None:
        visible = visible & (ahead <= right)
    if "mask" in options:
        visible = visible & options["mask"]
    if "kv_starts" in options:
        used = (columns >= options["kv_starts"][:, None]) & (columns < options["kv_lengths"][:, None])
        visible = visible & used[:, None, None]
    if "q_segments" in options:
        visible = visible & (options["q_segments"][:, None, :, None] == options["kv_segments"][:, None, None])
    return visible


def _padding_options(used: Tensor, keep_form: bool) -> dict[str, Tensor]:
    """`used` is (B, S). Finding that each row is one run waits for the device, once for a forward pass."""
    if is_tracing(used) or used.numel() == 0:
        return {"mask": used[:, None, None]}
    counts = used.sum(1)
    starts = used.view(torch.uint8).argmax(1)
    first_from_end = used.flip(1).view(torch.uint8).argmax(1)
    start_list, end_list, count_list = torch.stack([starts, first_from_end, counts]).tolist()
    keys = used.shape[1]
    if any(0 < n < keys - a - b for a, b, n in zip(start_list, end_list, count_list, strict=True)):
        return {"mask": used[:, None, None]}
    if min(count_list) == keys and not keep_form:
        return {}
    return {"kv_starts": starts, "kv_lengths": starts + counts}


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: Any = 0,
    kv_offset: int = 0,
    mask_function: MaskFunction = masking_utils.causal_mask_function,
    attention_mask: Tensor | None = None,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    allow_is_causal_skip: bool = True,
    allow_is_bidirectional_skip: bool = False,
    **others: Any,
) -> Visibility | None:
    """Query i stands at q_offset + i, key j at kv_offset + j; `attention_mask` marks the real tokens."""
    shape = (batch_size, 1, q_length, kv_length)
    pattern = Pattern(kv_offset + kv_length, device)
    if not pattern.add(mask_function):
        sizes = batch_size, q_length, kv_length, q_offset, kv_offset
        dense = masking_utils.sdpa_mask(
            *sizes, mask_function, attention_mask, allow_is_causal_skip=False, device=device, **others
        )
        return _visibility({"mask": dense}, shape, dtype, device)

    # With a static cache the step is compiled, and a new integer or option would compile it again.
    keep_form = q_length == 1 and pattern.causal and not allow_is_causal_skip
    diagonal = q_offset - kv_offset  # also a copy, which matters: a static cache moves q_offset in place
    if isinstance(diagonal, Tensor):
        diagonal = diagonal.reshape(())
    elif keep_form:
        diagonal = torch.full((), diagonal, device=device)
    options = {"causal": pattern.causal, "window": (pattern.left, pattern.right), "diagonal": diagonal}
    keys = slice(kv_offset, kv_offset + kv_length)
    if pattern.segments is not None:
        rows = torch.arange(q_length, device=device) + q_offset
        options.update(q_segments=pattern.segments[:, rows], kv_segments=pattern.segments[:, keys])
    used = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
    if used is not None:
        options.update(_padding_options(used[:, keys].bool(), keep_form))
    hides_nothing = len(options) == 3 and not pattern.causal and pattern.left is None
    if hides_nothing and allow_is_bidirectional_skip:
        return None
    return _visibility(options, shape, dtype, device, pattern.chunked)
