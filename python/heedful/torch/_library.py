"""Registers an operator with its fake kernel, vmap rule and derivative.

torch.library.register_autograd is not used: torch.func.grad refuses what it registers, and forward-mode
autodiff would silently get a zero tangent.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad

_LIBRARY = torch.library.Library("heedful", "DEF")


class Derivative(NamedTuple):
    save: Callable[[Any, Sequence[Any], Any], None]
    """save(ctx, arguments, results)"""
    backward: Callable[..., Sequence[Any]]
    """backward(ctx, *gradients) gives the gradients of the first arguments, with lists spliced in."""
    prepare: Callable[[Sequence[Any]], Sequence[Any]] = tuple
    """Gives the arguments of a call that will be differentiated."""


def _refuse_second_derivative(ctx: Any, *gradients: Any) -> Sequence[Any]:
    raise NotImplementedError("heedful has no second derivative: its backward pass cannot be differentiated")


NO_DERIVATIVE = Derivative(lambda ctx, arguments, results: None, _refuse_second_derivative)


def _spliced(values: Sequence[Any]) -> list[Any]:
    return [item for value in values for item in (value if isinstance(value, list) else [value])]


@contextlib.contextmanager
def _recording_outer_transforms() -> Iterator[None]:
    """autograd.Function turns autodiff off in forward(), but the torch.func levels around ours need it."""
    with torch.enable_grad(), forward_ad._set_fwd_grad_enabled(True):
        yield


def _autograd_kernel(operator: Any, name: str, derivative: Derivative) -> Callable[..., Any]:
    def below_autograd(keys: Any, arguments: Sequence[Any]) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return operator.redispatch(keys & torch._C._after_autograd_keyset, *arguments)

    # Autograd tracks only the tensors that are arguments themselves, so lists go in spliced as well.
    def forward(ctx: Any, *spliced: Any) -> Any:
        keys, arguments = spliced[-1]
        transformed = torch._C._are_functorch_transforms_active()
        with _recording_outer_transforms() if transformed else contextlib.nullcontext():
            results = below_autograd(keys, arguments)
        ctx.set_materialize_grads(False)
        derivative.save(ctx, arguments, results)
        return tuple(results) if isinstance(results, list) else results

    def backward(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
        results = derivative.backward(ctx, *gradients)
        return (*results, *[None] * (len(ctx.needs_input_grad) - len(results)))

    def jvp(ctx: Any, *tangents: Any) -> None:
        raise NotImplementedError("heedful has no forward-mode derivative; use reverse mode")

    methods = {method.__name__: staticmethod(method) for method in (forward, backward, jvp)}
    function: Any = type(f"heedful_{name}", (torch.autograd.function._SingleLevelFunction,), methods)

    def kernel(keys: Any, *arguments: Any) -> Any:
        tracked = torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments)
        if not tracked and forward_ad._current_level < 0:
            return below_autograd(keys, arguments)
        with enable_single_level_autograd_function():
            return function.apply(*_spliced(arguments), (keys, derivative.prepare(arguments)))

    return kernel


def _on_one_device(fake: Callable[..., Any]) -> Callable[..., Any]:
    """One meta tensor selects the fake kernel, which must not hand back real memory unwritten."""

    def checked(*arguments: Any) -> Any:
        devices = {str(value.device) for value in _spliced(arguments) if isinstance(value, torch.Tensor)}
        if len(devices) > 1:
            raise ValueError(f"the tensors are on {' and '.join(sorted(devices))}, but must be on one device")
        return fake(*arguments)

    return checked


def define(
    schema: str,
    *,
    kernel: Callable[..., Any],
    fake: Callable[..., Any],
    vmap: Callable[..., Any],
    derivative: Derivative,
) -> Any:
    """`vmap` takes the operator, the mapped size, each argument's mapped axis, and the arguments."""
    name = _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides))
    operator = getattr(torch.ops.heedful, name).default
    _LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
    _LIBRARY.impl(name, _autograd_kernel(operator, name, derivative), "Autograd", with_keyset=True)
    torch.library.register_fake(operator, _on_one_device(fake), lib=_LIBRARY)

    def batched(info: Any, axes: Sequence[Any], *arguments: Any) -> tuple[Any, Any]:
        results = vmap(operator, info.batch_size, axes, arguments)
        return results, torch.utils._pytree.tree_map(lambda result: None if result is None else 0, results)

    torch.library.register_vmap(operator, batched, lib=_LIBRARY)
    return operator
