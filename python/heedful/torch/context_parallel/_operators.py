"""Each pass of the ring as one operator, so that a compiler keeps it whole and a checkpoint can save it."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from heedful._options import DIFFERENTIABLE, split_arguments
from heedful.torch import _checkpoint, _kernels
from heedful.torch._library import NO_DERIVATIVE, Derivative, define
from heedful.torch._operators import GRADIENTS, PROBLEM, or_zeros
from heedful.torch.context_parallel._ring import Ring

_RING = "str group, SymInt queries, SymInt keys, SymInt? known_diagonal"


def _refuse_vmap(*arguments: Any) -> None:
    raise NotImplementedError("context parallelism does not offer vmap; give q, k and v a second batch axis")


def _fake_forward(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    arrays, _, (*_, wide) = split_arguments(arguments)
    return _kernels.new_results(arrays.q, arrays.v, wide, False)


def _forward(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    arrays, settings, (*place, _) = split_arguments(arguments)
    ring = Ring(arrays, settings, *place)
    ring.validate()
    results = _fake_forward(*arguments)
    ring.forward(results)
    return results


def _save(ctx: Any, arguments: Sequence[Any], results: Sequence[Tensor]) -> None:
    arrays, ctx.settings, (*ctx.place, _) = split_arguments(arguments)
    ctx.mark_non_differentiable(results[2])
    ctx.save_for_backward(*arrays, *results)


def _derivative(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None, _: None) -> Any:
    *arrays, out, lse, residual = ctx.saved_tensors
    given = out, lse, residual, or_zeros(d_out, out), d_lse
    wanted = list(ctx.needs_input_grad[: len(DIFFERENTIABLE)])
    return ring_attention_backward(*arrays, *ctx.settings, *ctx.place, *given, wanted)


def _fake_backward(*arguments: Any) -> tuple[Any, ...]:
    inputs = zip(arguments, arguments[-1], strict=False)
    return tuple(x.new_empty(x.shape) if want else None for x, want in inputs)


def _backward(*arguments: Any) -> tuple[Any, ...]:
    arrays, settings, rest = split_arguments(arguments)
    place, given, wanted = rest[:4], rest[4:-1], rest[-1]
    gradients = zip(Ring(arrays, settings, *place).backward(given, wanted), arrays, wanted, strict=False)
    return tuple(gradient.to(x.dtype) if want else None for gradient, x, want in gradients)


ring_attention = define(
    f"ring_attention({PROBLEM}, {_RING}, bool wide) -> (Tensor out, Tensor lse, Tensor lse_residual)",
    kernel=_forward,
    fake=_fake_forward,
    vmap=_refuse_vmap,
    derivative=Derivative(_save, _derivative),
)
ring_attention_backward = define(
    f"ring_attention_backward({PROBLEM}, {_RING}, Tensor out, Tensor lse, Tensor lse_residual, Tensor d_out,"
    f" Tensor? d_lse, bool[] wanted) -> ({GRADIENTS})",
    kernel=_backward,
    fake=_fake_backward,
    vmap=_refuse_vmap,
    derivative=NO_DERIVATIVE,
)
_checkpoint.SAVED.append(ring_attention)
