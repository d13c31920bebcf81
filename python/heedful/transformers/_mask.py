"""The mask that a model makes once for a forward pass, and hands to each layer."""

from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

from heedful.torch._private import make_subclass, may_be_transformed, without_subclasses
from heedful.transformers import _quirks
from heedful.transformers._patterns import MaskFunction, Pattern

_METADATA = {"__get__", "dim", "size", "numel", "is_floating_point", "is_complex", "is_contiguous", "__len__"}
# torch.compile asks these of an input, and then checks the answers against the tensor's own memory.
_LAYOUT = {"stride", "storage_offset", "untyped_storage", "_is_view", "is_conj", "is_neg", "is_inference"}
_REAL_NAN = torch.full((), torch.nan, device="cpu")


class Visibility(Tensor):
    """Options of heedful.torch.attention, posing as the additive (B, 1, T, S) mask of eager attention.

    Some models and hooks compute with their mask, or write to it. The first such use builds its values. From
    then on they are the mask, since a write through a view of them would go unseen.
    """

    options: dict[str, Any]
    extent: tuple[int, int]  # T and S, without the cost of __torch_function__
    chunked: bool  # as in Pattern
    outline: Tensor  # has the mask's shape, dtype and device, and one element
    dense: Tensor | None

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.__name__, kwargs or {}
        with without_subclasses():
            mask = args[0] if args else None
            if isinstance(mask, Visibility) and name in _LAYOUT:
                return func(mask.outline, *args[1:], **kwargs)
            if isinstance(mask, Visibility) and mask.dense is None:
                if name in ("contiguous", "detach"):
                    return mask
                if name == "__set__" and args[1] is False:  # requires_grad, by reentrant checkpointing
                    return None
                if name in _METADATA:
                    result = func(mask.outline, *args[1:], **kwargs)
                    if not isinstance(result, Tensor):
                        return result
                if name == "to":
                    empty = mask.outline.new_empty(0)
                    like = func(empty, *_real(args[1:]), **kwargs)
                    if like is empty:
                        return mask
                    if like.is_floating_point():
                        options = {
                            n: x.to(like.device) if isinstance(x, Tensor) else x
                            for n, x in mask.options.items()
                        }
                        return _visibility(options, mask.outline.shape, like.dtype, like.device, mask.chunked)
            return func(*_real(args), **{key: _real(value) for key, value in kwargs.items()})


def _visibility(
    options: dict[str, Any], shape: Any, dtype: torch.dtype, device: Any, chunked: bool = False
) -> Visibility:
    # NaN, so that code which reads the memory behind PyTorch's back cannot pass for right.
    outline = torch.full((), torch.nan, dtype=dtype, device=device).expand(shape).detach()
    if torch.compiler.is_dynamo_compiling() or type(outline) is Tensor:
        mask = outline.as_subclass(Visibility)
    else:  # a fake tensor, as in torch.export, cannot change its class
        mask = make_subclass(Visibility, _REAL_NAN)
    mask.options, mask.extent, mask.chunked = options, (shape[2], shape[3]), chunked
    mask.outline, mask.dense = outline, None
    return mask


def dense_values(mask: Visibility) -> Tensor:
    if mask.dense is None:
        like = mask.outline
        visible = _visible(mask.options, *mask.extent, like.device).expand(like.shape)
        mask.dense = torch.where(visible, like.new_zeros(()), torch.finfo(like.dtype).min)
    return mask.dense


def _real(value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)([_real(item) for item in value])
    return dense_values(value) if isinstance(value, Visibility) else value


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


def _as_mask(used: Tensor) -> dict[str, Tensor]:
    """A copy, since eager attention lets the caller reuse its buffer before backward()."""
    return {"mask": used[:, None, None].clone()}


def _padding_options(used: Tensor, keep_form: bool) -> dict[str, Tensor]:
    """`used` is (B, S). Finding that each row is one run waits for the device, once for a forward pass."""
    if is_tracing(used) or used.numel() == 0 or used.is_meta or may_be_transformed():
        return _as_mask(used)
    counts = used.sum(1)
    starts = used.view(torch.uint8).argmax(1)
    first_from_end = used.flip(1).view(torch.uint8).argmax(1)
    start_list, end_list, count_list = torch.stack([starts, first_from_end, counts]).tolist()
    keys = used.shape[1]
    if any(0 < n < keys - a - b for a, b, n in zip(start_list, end_list, count_list, strict=True)):
        return _as_mask(used)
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
) -> Tensor | None:
    """Query i stands at q_offset + i, key j at kv_offset + j; `attention_mask` marks the real tokens."""
    shape = (batch_size, 1, q_length, kv_length)
    pattern = Pattern(kv_offset + kv_length, device)
    as_bool = _quirks.has(others.get("config"), _quirks.NEED_A_BOOL_MASK)
    if as_bool or not pattern.add(mask_function):
        sizes = batch_size, q_length, kv_length, q_offset, kv_offset
        dense = masking_utils.sdpa_mask(
            *sizes, mask_function, attention_mask, allow_is_causal_skip=False, device=device, **others
        )
        return dense if as_bool else _visibility({"mask": dense}, shape, dtype, device)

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
    mask = _visibility(options, shape, dtype, device, pattern.chunked)
    if used is not None and q_length > 1 and _quirks.has(others.get("config"), _quirks.READ_THEIR_PADDING):
        left_padded = is_tracing(used) or not used[:, 0].all()
        return dense_values(mask) if left_padded else mask
    return mask
