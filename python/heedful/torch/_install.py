"""Runs torch.nn.functional.scaled_dot_product_attention on heedful, so that no program can tell.

The kernel behind the operator is replaced, and the function left alone. Modes, subclasses, scripts, exporters
and other libraries' patches know it by its identity, and any other function would slip past them.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, current_flash_attention_impl
from torch.nn.functional import linear

from heedful import __version__
from heedful._installation import Installation
from heedful._options import Arrays
from heedful.torch import _dispatcher, _flex, _subgraphs
from heedful.torch._attention import autocast
from heedful.torch._dispatcher import Kernel
from heedful.torch._dtensor import is_dtensor
from heedful.torch._flash_registry import flash_kernels
from heedful.torch._private import is_observed, may_be_transformed
from heedful.torch._refusals import NOT_JAGGED, SHARDED_SEQUENCE, gpu_refusal, refusal
from heedful.torch._sdpa import has_ragged_rows, scaled_dot_product_attention

_SDPA, _MULTI_HEAD = "scaled_dot_product_attention", "_native_multi_head_attention"
_MATH, _EFFICIENT = SDPBackend.MATH.value, SDPBackend.EFFICIENT_ATTENTION.value
_FLASH, _CUDNN = SDPBackend.FLASH_ATTENTION.value, SDPBackend.CUDNN_ATTENTION.value


def _may_get_gradient(tensor: Tensor) -> bool:
    """The wrappers of vmap and jvp do not show whether the tensor inside requires one."""
    return tensor.requires_grad or (may_be_transformed() and tensor.is_floating_point())


def _copy(tensor: Tensor) -> Tensor:
    """Axes that repeat one slice stay that way, unless each slice gets a gradient."""
    if _may_get_gradient(tensor) or 0 not in tensor.stride():
        return tensor.clone()
    once = tuple(slice(1 if stride == 0 else None) for stride in tensor.stride())
    return tensor[once].clone().expand(tensor.shape)


def _is_empty(tensor: Tensor) -> bool:
    """PyTorch then gives zeros, with a shape and a graph of their own. A symbolic size is not asked."""
    return not tensor.is_nested and any(type(size) is int and size == 0 for size in tensor.shape)


def _attend_as(
    choice: int, tensors: list[Any], *arguments: Any, causal_bias: Any = None, **options: Any
) -> Tensor:
    """Allows what PyTorch's back end `choice` would: views of the result, and writes before backward().

    That saves no bool mask, and its math back end saves neither its inputs nor its result. Under vmap it may
    stack the results of a loop.
    """
    query, key, value, mask = tensors
    is_saved = (
        torch.is_grad_enabled()
        and any(tensor is not None and _may_get_gradient(tensor) for tensor in tensors)
        and not _dispatcher.is_traced(query)
    )
    if is_saved and choice == _MATH:
        query, key, value = _copy(query), _copy(key), _copy(value)
    if is_saved and mask is not None and (choice == _MATH or mask.dtype is torch.bool):
        mask = _copy(mask)
    mask = mask if causal_bias is None else causal_bias
    device = query.device.type  # autocast has had its turn, or under vmap gets none
    with (
        torch.autocast(device, enabled=False)
        if torch.is_autocast_enabled(device)
        else contextlib.nullcontext()
    ):
        out = scaled_dot_product_attention(query, key, value, mask, *arguments, **options)
    if choice == _EFFICIENT:
        out = out.transpose(1, 2).contiguous().transpose(1, 2)
    # A view cannot be detached in place, nor written in training if it is from no_grad().
    if out._is_view() and not (torch.is_grad_enabled() and (is_saved or is_observed())):
        out = torch.ops.aten._unsafe_view(out, out.shape)
    if choice == _MATH:
        return out.clone(memory_format=torch.contiguous_format) if is_saved else out.contiguous()
    if is_saved and may_be_transformed():
        out = out.clone()
    # A DTensor's result does not follow its query's layout by itself.
    return out.contiguous() if choice != _EFFICIENT and is_dtensor(query) and query.is_contiguous() else out


def _needs_cpu_ring(tensors: list[Any], *arguments: Any, **options: Any) -> bool:
    """PyTorch's context parallelism has a ring for the GPU's flash operator, but none for the CPU's."""
    return (
        tensors[0].is_cpu
        and tensors[3] is None
        and _dispatcher.in_context_parallel(tensors[0])
        and _dispatcher.pytorch_choice(*tensors, *arguments, **options) == _FLASH
    )


def _routed(pytorch: Kernel, notices: _dispatcher.Notices) -> Kernel:
    def attention(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        *arguments: Any,
        **options: Any,
    ) -> Any:
        tensors: list[Any] = [query, key, value, attn_mask]
        # A fast path for the commonest calls, for which PyTorch's choice of a fused back end vouches.
        if (
            type(query) is type(key) is type(value) is Tensor
            and (attn_mask is None or (type(attn_mask) is Tensor and not torch.is_grad_enabled()))
            and not is_observed()
            and query.numel()
        ):
            try:
                if _dispatcher.eager_choice(*tensors, *arguments, **options) in (_FLASH, _CUDNN) and (
                    query.is_cpu or (query.is_cuda and not gpu_refusal(query.get_device(), query.dtype))
                ):
                    return scaled_dot_product_attention(*tensors, *arguments, **options)
            except (ValueError, IndexError):
                pass  # the general way finds the reason
        if query.is_meta or _dispatcher.is_studied(query) or _is_empty(query) or _is_empty(value):
            return pytorch(*tensors, *arguments, **options)
        reason = refusal(*tensors)
        choice = _MATH if reason else _dispatcher.pytorch_choice(*tensors, *arguments, **options)
        if choice == _MATH and _dispatcher.math_is_asked_for(query.is_cuda):
            return pytorch(*tensors, *arguments, **options)
        if reason is SHARDED_SEQUENCE and _needs_cpu_ring(tensors, *arguments, **options):
            flash = torch.ops.aten._scaled_dot_product_flash_attention
            return flash(query, key, value, *arguments, scale=options.get("scale"))[0]
        if reason is SHARDED_SEQUENCE and current_flash_attention_impl() == "heedful":
            return pytorch(*tensors, *arguments, **options)
        if reason is None:
            try:
                return _attend_as(choice, tensors, *arguments, **options)
            except ValueError as error:
                reason = str(error)
        out = pytorch(*tensors, *arguments, **options)  # if the call is at fault, this says so
        notices.left_to_pytorch(reason)
        return out

    return attention


def _routed_jagged(pytorch: Kernel, notices: _dispatcher.Notices) -> Kernel:
    def attention(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        **options: Any,
    ) -> Any:
        call = query, key, value, attn_mask, dropout_p, is_causal
        # With a ragged batch axis, PyTorch passes the values on to the operator.
        is_packed = all(map(has_ragged_rows, call[:3]))
        if (
            not is_packed
            or query.is_meta
            or _dispatcher.is_studied(query)
            or _dispatcher.math_is_asked_for(query.is_cuda)
        ):
            return pytorch(*call, **options)
        reason = refusal(query, key, value, attn_mask)
        if is_causal and query.is_cuda and query.shape[-2] != key.shape[-2]:
            reason = "its back ends differ on how is_causal aligns jagged queries with other keys"
        if reason is None:
            try:
                return scaled_dot_product_attention(*call, **options)
            except ValueError as error:
                reason = str(error)
        out = pytorch(*call, **options)
        notices.left_to_pytorch(reason)
        return out

    return attention


def _routed_causal_bias(pytorch: Kernel, notices: _dispatcher.Notices) -> Kernel:
    def attention(
        query: Tensor, key: Tensor, value: Tensor, attn_mask: Any, *rest: Any, **options: Any
    ) -> Any:
        tensors: list[Any] = [query, key, value, None]
        # PyTorch turns any other into is_causal, which reaches the operator.
        is_shifted = attn_mask.variant.name == "LOWER_RIGHT" and attn_mask.seq_len_q != attn_mask.seq_len_kv
        if (
            not is_shifted
            or torch.compiler.is_compiling()
            or torch.jit.is_tracing()
            or any(type(tensor) is not Tensor for tensor in tensors[:3])
            or (*query.shape[-2:-1], *key.shape[-2:-1]) != (attn_mask.seq_len_q, attn_mask.seq_len_kv)
            or query.is_meta
            or _dispatcher.is_studied(query)
            or _dispatcher.math_is_asked_for(query.is_cuda)
        ):
            return pytorch(query, key, value, attn_mask, *rest, **options)
        tensors[:3] = autocast(Arrays(query, key, value))[:3]
        if reason := refusal(*tensors):
            notices.left_to_pytorch(reason)
        else:
            choice = _dispatcher.pytorch_choice(*tensors, *rest, **options)
            with contextlib.suppress(ValueError):  # PyTorch says what is wrong
                return _attend_as(choice, tensors, *rest, causal_bias=attn_mask, **options)
        return pytorch(query, key, value, attn_mask, *rest, **options)

    return attention


def _routed_multi_head(pytorch: Kernel, notices: _dispatcher.Notices) -> Kernel:
    """nn.MultiheadAttention's fused inference path, which does not go through the operator."""

    def multi_head_attention(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        features: int,
        heads: int,
        in_weight: Tensor,
        in_bias: Tensor,
        out_weight: Tensor,
        out_bias: Tensor,
        mask: Tensor | None = None,
        need_weights: bool = True,
        average_weights: bool = True,
        mask_type: int | None = None,
    ) -> Any:
        is_dense = query is key is value and not query.is_nested
        if need_weights or not is_dense or (mask is not None and mask_type not in (1, 2)):
            if not need_weights:
                fused = "it is fused; torch.backends.mha.set_fastpath_enabled(False) prevents that"
                notices.left_to_pytorch(NOT_JAGGED if query.is_nested else fused)
            layers = features, heads, in_weight, in_bias, out_weight, out_bias
            return pytorch(query, key, value, *layers, mask, need_weights, average_weights, mask_type)
        q, k, v = linear(query, in_weight, in_bias).unflatten(-1, (3, heads, -1)).permute(2, 0, 3, 1, 4)
        if mask is not None:  # anything but 0 hides; type 1 is (B, S), and type 2 is (B, H, T, S)
            mask = (mask[:, None, None] if mask_type == 1 else mask).logical_not()
        out = torch.ops.aten.scaled_dot_product_attention(q, k, v, mask)
        return linear(out.transpose(1, 2).flatten(2), out_weight, out_bias), None

    return multi_head_attention


@contextlib.contextmanager
def _routing() -> Iterator[None]:
    notices = _dispatcher.Notices()
    attention = _routed(_dispatcher.current_kernel(_SDPA, "Meta"), notices)
    kernels = {(_SDPA, key): attention for key in ("CompositeImplicitAutograd", "FuncTorchVmapMode")}
    kernels |= {(name, "CPU"): kernel for name, kernel in flash_kernels().items()}
    for key in ("CPU", "CUDA") if torch.backends.cuda.is_built() else ("CPU",):
        for layout in (key, f"NestedTensor{key}"):
            pytorch = _dispatcher.current_kernel(_MULTI_HEAD, layout)
            kernels[_MULTI_HEAD, layout] = _routed_multi_head(pytorch, notices)
    with (
        _dispatcher.replaced_kernels(kernels),
        _dispatcher.replaced_jagged_attention(lambda pytorch: _routed_jagged(pytorch, notices)),
        _dispatcher.replaced_causal_bias(lambda pytorch: _routed_causal_bias(pytorch, notices)),
        _subgraphs.replaced_flex_attention(lambda pytorch: _flex.routed(pytorch, notices)),
        _dispatcher.compiled_apart(f"+heedful{__version__}"),
    ):
        yield


def install() -> Installation:
    """Makes PyTorch's scaled_dot_product_attention and flex_attention run on heedful, in all threads.

    A program that ran before runs after, with the same results: what heedful cannot serve goes to PyTorch,
    with one warning. The handle has remove(), and is a context manager too. See docs/install.md.
    """
    return Installation(_routing)
