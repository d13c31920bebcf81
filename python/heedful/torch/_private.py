"""The names that PyTorch keeps private, each with what stands in if a release lacks it.

A stand-in is slower, or refuses the one feature that needs the name. Those that install() needs, to replace
PyTorch's kernels, are in _dispatcher.py.
"""

import contextlib
import importlib
import pkgutil
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.compiler import is_compiling

_SLOWER = "heedful's calls may cost the host more, and torch.func may refuse them"


def _lack(name: str, effect: str) -> str:
    return f"PyTorch {torch.__version__} has no {name}, so {effect}; update heedful"


def _find(name: str, stand_in: Any, effect: str = _SLOWER) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        warnings.warn(_lack(name, effect), stacklevel=2)
        return stand_in


def _needed(name: str, purpose: str) -> Any:
    """A function that nothing can stand in for. Its lack shows only when it is called."""

    def refuse(*arguments: Any) -> None:
        raise RuntimeError(_lack(name, f"heedful cannot {purpose}"))

    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return refuse


def _maybe(*arguments: Any) -> bool:
    return True


def _requires_grad(*values: Any) -> bool:
    return any(
        _requires_grad(*x) if isinstance(x, list) else getattr(x, "requires_grad", False) for x in values
    )


any_requires_grad = _find("torch._C:_any_requires_grad", _requires_grad)
is_deterministic = _find("torch._C:_get_deterministic_algorithms", torch.are_deterministic_algorithms_enabled)
has_storage = _find("torch._C:_has_storage", lambda tensor: False)
may_autocast = _find("torch._C:_is_any_autocast_enabled", _maybe)
may_be_transformed = _find("torch._C:_are_functorch_transforms_active", _maybe)
_has_dispatch_mode = _find("torch._C:_len_torch_dispatch_stack", _maybe)
_has_function_mode = _find("torch._C:_is_torch_function_mode_enabled", _maybe)
_is_tracing = _find("torch._C:_is_tracing", torch.jit.is_tracing)
_has_saved_tensor_hooks = _find("torch._C:_autograd._top_saved_tensors_default_hooks", _maybe)
_will_execute = _find("torch._C:_will_engine_execute_node", _maybe)
autograd_nodes = _find("torch._C:_autograd._get_sequence_nr", lambda: 0)
_raw_stream = getattr(torch._C, "_cuda_getCurrentRawStream", torch.cuda.current_stream)  # none without CUDA
_knows_dual_level = _find("torch.autograd.forward_ad:_current_level", None) is not None
_compiler_config = _find("torch._functorch.config", None)
_FrameStrategy = _find("torch._C:_dynamo.eval_frame._FrameExecStrategy", None)
_SKIP_FRAME = _find("torch._C:_dynamo.eval_frame._FrameAction.SKIP", None)
_set_strategy = _find("torch._C:_dynamo.eval_frame.set_code_exec_strategy", None)
torch_functions = _find("torch._C:_VariableFunctions", None, "a score_mod may be traced anew in each call")
HigherOrderOperator = _find(
    "torch._ops:HigherOrderOperator", object, "a score_mod or a mask_mod breaks the graph of torch.compile"
)
backward_pass_id = _find(
    "torch._C:_current_graph_task_id", lambda: -1, "output_attentions may fail under gradient checkpointing"
)
without_subclasses = _needed("torch._C:DisableTorchFunctionSubclass", "mask a model of transformers")
make_subclass = _needed("torch:Tensor._make_subclass", "export a model of transformers")
without_modes = _needed("torch.utils._python_dispatch:_disable_current_modes", "plan a sparse model's calls")
assert_async = _needed("torch:_assert_async", "check torchtitan's load balancer")
group_named = _needed("torch.distributed.distributed_c10d:_resolve_process_group", "run a ring")


def hidden_from_dynamo(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """After a graph break it would compile the kernel's frames. Its own disable() takes seconds to import."""
    if None in (_FrameStrategy, _SKIP_FRAME, _set_strategy):
        return torch.compiler.disable(kernel)  # type: ignore[no-any-return]
    _set_strategy(kernel.__code__, _FrameStrategy(_SKIP_FRAME, _SKIP_FRAME))
    return kernel


def may_have_tangents() -> bool:
    """A compiled torch.func.jvp enters its level without telling Python."""
    return not _knows_dual_level or forward_ad._current_level >= 0 or may_be_transformed()


def has_dual_level_of_its_own() -> bool:
    """One that torch.func did not enter."""
    return _knows_dual_level and forward_ad._current_level >= 0 and not may_be_transformed()


def will_reach(node: Any) -> bool:
    """Whether the backward pass that is running needs a gradient at this node of its graph."""
    try:
        return node is not None and _will_execute(node)
    except RuntimeError:  # for a leaf whose gradient autograd.grad() returns
        return True


def is_observed() -> bool:
    """Whether a compiler, a mode, a transform or a hook on saved tensors may be watching.

    A checkpoint is such a hook. Both its runs must save the same tensors, even if a mode watches only one.
    """
    return bool(
        is_compiling()
        or _has_dispatch_mode()
        or _has_function_mode()
        or may_be_transformed()
        or _is_tracing()
        or not _knows_dual_level
        or forward_ad._current_level >= 0
        or _has_saved_tensor_hooks(False)
    )


def eager_state(tensors: Sequence[Any]) -> list[Any] | None:
    """While it stays equal, a result computed from these tensors can be used again. None if that is unknown.

    The first is a tensor, and the others may be None.
    """
    state: list[Any] = [torch.is_inference_mode_enabled()]
    if tensors[0].is_cuda:
        if torch.cuda.is_current_stream_capturing():
            return None
        state.append(_raw_stream(tensors[0].get_device()))
    try:
        return state + [(id(x), x._version) for x in tensors if x is not None]
    except (RuntimeError, AttributeError):  # one that was made in inference mode counts no writes
        return None


def compiler_may_recompute_anything() -> bool:
    return bool(getattr(_compiler_config, "activation_memory_budget", 0) < 1)


@contextlib.contextmanager
def flex_operator() -> Iterator[Any]:
    """The operator behind PyTorch's flex_attention, or None. Meanwhile that function may train on the CPU."""
    path, effect = "torch.nn.attention.flex_attention", "install() leaves flex_attention to PyTorch"
    names = f"{path}:_validate_device", f"{path}:_WARNINGS_SHOWN", "torch:ops.higher_order.flex_attention"
    validate, shown, operator = found = [_find(name, None, effect) for name in names]
    if None in found:
        yield None
        return
    module: Any = importlib.import_module(path)
    module._validate_device = lambda query, key, value: None if query.is_cpu else validate(query, key, value)
    untrue = {"flex_attention_performance"} - shown  # that uncompiled calls are unfused
    shown |= untrue
    try:
        yield operator
    finally:
        module._validate_device = validate
        shown -= untrue


SingleLevelFunction = _find("torch.autograd.function:_SingleLevelFunction", None)
allow_single_level = _find("torch._functorch.utils:enable_single_level_autograd_function", None)
enable_forward_mode = _find("torch.autograd.forward_ad:_set_fwd_grad_enabled", None)
_skip_autograd = _find("torch._C:_AutoDispatchBelowAutograd", None)
_AFTER_AUTOGRAD = _find("torch._C:_after_autograd_keyset", None)
HAS_AUTOGRAD_KERNELS = all(
    found is not None
    for found in (
        SingleLevelFunction,
        allow_single_level,
        enable_forward_mode,
        _skip_autograd,
        _AFTER_AUTOGRAD,
    )
)
"""Whether an operator can have an autograd kernel of our own, which needs the two functions below."""


def below_autograd(operator: Any, keys: Any, arguments: Sequence[Any]) -> Any:
    with _skip_autograd():
        return operator.redispatch(keys & _AFTER_AUTOGRAD, *arguments)


def below_our_level(operator: Any, keys: Any, arguments: Sequence[Any]) -> Any:
    """autograd.Function turns autodiff off in forward(), but the torch.func levels around ours need it."""
    with contextlib.ExitStack() as recording:
        if may_be_transformed():
            recording.enter_context(torch.enable_grad())
            recording.enter_context(enable_forward_mode(True))
        return below_autograd(operator, keys, arguments)
