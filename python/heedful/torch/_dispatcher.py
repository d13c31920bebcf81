"""Standing in for PyTorch's own kernels. The private names that this takes are all here.

They are looked up when used, so that a release which lacks one still imports, and runs the native functions.
"""

import contextlib
import importlib
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import torch
import torch.compiler.config
from torch import Tensor
from torch.nn.attention import SDPBackend

from heedful.torch._private import hidden_from_dynamo

Kernel: TypeAlias = Callable[..., Any]

_PACKAGE = __name__.rpartition(".")[0]


@contextlib.contextmanager
def replaced_kernels(kernels: dict[tuple[str, str], Kernel]) -> Iterator[None]:
    """Replaces kernels of aten operators, given by name and dispatch key, in all threads."""
    library = torch.library.Library("aten", "IMPL")
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            for (name, key), kernel in kernels.items():
                library.impl(name, hidden_from_dynamo(kernel), key, allow_override=True)
        yield
    finally:
        library._destroy()


def current_kernel(name: str, key: str) -> Kernel:
    """An aten operator's kernel, which stays callable while another stands in for it."""
    kernel = torch.library.get_kernel(f"aten::{name}", key)
    keys = torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, key))
    return lambda *arguments, **options: kernel.call_boxed(keys, *arguments, **options)


@contextlib.contextmanager
def replaced_jagged_attention(wrap: Callable[[Kernel], Kernel]) -> Iterator[None]:
    """Jagged tensors take the function apart in Python, so the dispatcher never sees their calls."""
    from torch.nested._internal import ops

    original = ops.jagged_scaled_dot_product_attention
    ops.jagged_scaled_dot_product_attention = hidden_from_dynamo(wrap(original))
    try:
        yield
    finally:
        ops.jagged_scaled_dot_product_attention = original


@contextlib.contextmanager
def replaced_causal_bias(wrap: Callable[[Kernel], Kernel]) -> Iterator[None]:
    """On a GPU a CausalBias calls PyTorch's back ends itself. Its module takes seconds to import."""
    if not torch.cuda.device_count() and "torch.nn.attention.bias" not in sys.modules:
        yield
        return
    bias: Any = importlib.import_module("torch.nn.attention.bias").CausalBias
    original = bias._dispatch
    bias._dispatch = staticmethod(wrap(original))
    try:
        yield
    finally:
        bias._dispatch = staticmethod(original)


def jagged_like(jagged: Any, values: Tensor) -> Tensor:
    """The same sequences over other values. The public constructor refuses to run inside the compiler."""
    from torch.nested._internal.nested_tensor import nested_view_from_values_offsets_lengths

    bounds = {"min_seqlen": jagged._maybe_min_seqlen, "max_seqlen": jagged._maybe_max_seqlen}
    nested: Tensor = nested_view_from_values_offsets_lengths(
        values, jagged.offsets(), jagged.lengths(), **bounds
    )
    return nested


def _forget_compiled_code() -> None:
    if "torch._dynamo" in sys.modules:
        torch._dynamo.reset_code_caches()


@contextlib.contextmanager
def compiled_apart(tag: str) -> Iterator[None]:
    """Code compiled inside and outside never mixes. The compiler's caches would not notice a new kernel."""
    config: Any = torch.compiler.config
    entry = config._config["cache_key_tag"]  # assigning to the setting would reach one thread only
    forced, entry.env_value_force = entry.env_value_force, config.cache_key_tag + tag
    _forget_compiled_code()
    try:
        yield
    finally:
        entry.env_value_force = forced
        _forget_compiled_code()


def is_studied(tensor: Tensor) -> bool:
    """Whether a tool is recording or counting a call, and expects PyTorch's own operators.

    torch.compile is no such tool. Nor is a counter around a checkpoint, whose second run it may not see.
    """
    is_fake = isinstance(tensor, torch._subclasses.FakeTensor)
    if not is_fake and not torch._C._len_torch_dispatch_stack():
        return False
    if torch._guards.CompileContext.current_compile_id() is not None and not torch.compiler.is_exporting():
        return False
    modes = torch.utils._python_dispatch._get_current_dispatch_mode_stack()
    if is_fake or any(mode.is_infra_mode() for mode in modes):
        return True
    is_counted = any(type(mode).__name__ == "_FlopCounterMode" for mode in modes)
    return is_counted and not torch._C._autograd._top_saved_tensors_default_hooks(False)


def is_traced(tensor: Tensor) -> bool:
    kinds = torch._subclasses
    return isinstance(tensor, (kinds.FakeTensor, kinds.functional_tensor.FunctionalTensor))


def has_own_kernels(tensor: Tensor) -> bool:
    """Whether it is of a subclass that computes in its own way, as a quantized tensor does."""
    return bool(torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python)) and not is_traced(tensor)


def in_context_parallel(dtensor: Any) -> bool:
    flash = torch.ops.aten._scaled_dot_product_flash_attention.default
    return flash in dtensor._op_dispatcher._custom_op_handlers


def eager_choice(*arguments: Any, **options: Any) -> int:
    """pytorch_choice() for plain tensors that no mode watches."""
    try:
        return torch._fused_sdp_choice(*arguments, **options)
    except RuntimeError:
        return int(SDPBackend.ERROR.value)


def pytorch_choice(query: Tensor, *arguments: Any, **options: Any) -> int:
    """The value of the SDPBackend that PyTorch would run. No mode sees the question."""
    key = torch._C.DispatchKey.CUDA if query.is_cuda else torch._C.DispatchKey.CPU
    try:
        return int(torch.ops.aten._fused_sdp_choice.default._op_dk(key, query, *arguments, **options))
    except RuntimeError:  # none of those that are enabled can serve
        return int(SDPBackend.ERROR.value)


def math_is_asked_for(on_gpu: bool) -> bool:
    """Whether the program has put the math back end before all fused ones of a device."""
    switches = torch.backends.cuda
    enabled = {
        SDPBackend.MATH.value: switches.math_sdp_enabled(),
        SDPBackend.FLASH_ATTENTION.value: switches.flash_sdp_enabled(),
        SDPBackend.EFFICIENT_ATTENTION.value: on_gpu and switches.mem_efficient_sdp_enabled(),
        SDPBackend.CUDNN_ATTENTION.value: on_gpu and switches.cudnn_sdp_enabled(),
    }
    first = next((backend for backend in torch._C._get_sdp_priority_order() if enabled.get(backend)), None)
    return bool(first == SDPBackend.MATH.value)


class Notices:
    """Warns once for each reason, at the line of the program that called attention."""

    def __init__(self) -> None:
        self._given: set[str] = set()

    def left_to_pytorch(self, reason: str) -> None:
        if reason in self._given:
            return
        self._given.add(reason)
        level, frame = 1, sys._getframe()
        while frame.f_back and frame.f_globals.get("__name__", "").startswith((_PACKAGE, "torch.")):
            level, frame = level + 1, frame.f_back
        warnings.warn(f"heedful leaves this attention to PyTorch: {reason}", stacklevel=level)
