"""The operators in torch.ops.heedful, which tracers, dispatch modes and torch.func see.

Those of a problem take the fields of Arrays and of Settings, and then their own arguments.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from heedful._options import DIFFERENTIABLE, Arrays, Settings, split_arguments
from heedful.torch import _kernels, _vmap
from heedful.torch._library import NO_DERIVATIVE, Derivative, define

_SETTING_TYPES = {
    "scale": "float?",
    "softcap": "float?",
    "causal": "bool",
    "dropout": "float",
    "dropout_origin": "SymInt[]?",
    "dropout_steps": "SymInt[]?",
    "deterministic": "bool?",
    "allow_tf32": "bool?",
    "backend": "str?",
}
PROBLEM = ", ".join(
    [f"Tensor{'' if name in ('q', 'k') else '?'} {name}" for name in Arrays._fields]
    + [f"{_SETTING_TYPES.get(name, 'SymInt?')} {name}" for name in Settings._fields]
)
GRADIENTS = ", ".join(f"Tensor d_{name}" for name in DIFFERENTIABLE)


def or_zeros(gradient: Tensor | None, result: Tensor) -> Tensor:
    """A result that the loss does not use has no gradient."""
    return result.new_zeros(()).expand(result.shape) if gradient is None else gradient


def _wanted(ctx: Any) -> list[bool]:
    return list(ctx.needs_input_grad[: len(DIFFERENTIABLE)])


def _fake_attention(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    arrays, _, (wide, like_q, for_backward) = split_arguments(arguments)
    return _kernels.new_results(arrays.q, arrays.v, wide, like_q, for_backward)


def _attention(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    arrays, settings, (wide, like_q, for_backward) = split_arguments(arguments)
    results = _kernels.new_results(arrays.q, arrays.v, wide, like_q, for_backward)
    _kernels.forward(arrays, settings, results, for_backward)
    return results


def _for_backward(arguments: Sequence[Any]) -> Sequence[Any]:
    return (*arguments[:-1], True)


def _save_attention(ctx: Any, arguments: Sequence[Any], results: Sequence[Tensor]) -> None:
    arrays, ctx.settings, _ = split_arguments(arguments)
    ctx.mark_non_differentiable(results[2])
    ctx.save_for_backward(*arrays, *results)


def _attention_derivative(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None, _: None) -> Any:
    *arrays, out, lse, residual = ctx.saved_tensors
    d_out = or_zeros(d_out, out)
    return attention_backward(*arrays, *ctx.settings, out, lse, residual, d_out, d_lse, False, _wanted(ctx))


def _fake_gradients(*arguments: Any) -> tuple[Any, ...]:
    arrays, _, (*_, wide, wanted) = split_arguments(arguments)
    return _kernels.new_gradients(arrays, wanted, wide)


def _attention_backward(*arguments: Any) -> tuple[Any, ...]:
    arrays, settings, (*results, d_out, d_lse, wide, wanted) = split_arguments(arguments)
    gradients = _kernels.new_gradients(arrays, wanted, wide)
    _kernels.backward(arrays, settings, tuple(results), (d_out, d_lse, *gradients))
    return gradients


# lse_residual is None unless for_backward, which autograd sets by itself.
attention = define(
    f"attention({PROBLEM}, bool wide, bool like_q, bool for_backward)"
    " -> (Tensor out, Tensor lse, Tensor lse_residual)",
    kernel=_attention,
    fake=_fake_attention,
    vmap=_vmap.problem_rule,
    derivative=Derivative(_save_attention, _attention_derivative, _for_backward),
)
attention_backward = define(
    f"attention_backward({PROBLEM}, Tensor out, Tensor lse, Tensor? lse_residual, Tensor d_out,"
    f" Tensor? d_lse, bool wide, bool[] wanted) -> ({GRADIENTS})",
    kernel=_attention_backward,
    fake=_fake_gradients,
    vmap=_vmap.gradients_rule,
    derivative=NO_DERIVATIVE,
)


def _fake_scores(*arguments: Any) -> Tensor:
    arrays, settings, (wide,) = split_arguments(arguments)
    return _kernels.new_weights(arrays, settings, wide)


def _scores(*arguments: Any) -> Tensor:
    arrays, settings, (wide,) = split_arguments(arguments)
    weights = _kernels.new_weights(arrays, settings, wide)
    _kernels.scores(arrays, settings, weights)
    return weights


def _save_scores(ctx: Any, arguments: Sequence[Any], weights: Tensor) -> None:
    arrays, ctx.settings, _ = split_arguments(arguments)
    ctx.save_for_backward(*arrays)


def _scores_derivative(ctx: Any, d_weights: Tensor | None) -> Any:
    if d_weights is None:
        return ()
    return scores_backward(*ctx.saved_tensors, *ctx.settings, d_weights, False, _wanted(ctx))


def _scores_backward(*arguments: Any) -> tuple[Any, ...]:
    arrays, settings, (d_weights, wide, wanted) = split_arguments(arguments)
    gradients = _kernels.new_gradients(arrays, wanted, wide)
    _kernels.scores_backward(arrays, settings, d_weights, gradients)
    return gradients


scores = define(
    f"scores({PROBLEM}, bool wide) -> Tensor",
    kernel=_scores,
    fake=_fake_scores,
    vmap=_vmap.problem_rule,
    derivative=Derivative(_save_scores, _scores_derivative),
)
scores_backward = define(
    f"scores_backward({PROBLEM}, Tensor d_weights, bool wide, bool[] wanted) -> ({GRADIENTS})",
    kernel=_scores_backward,
    fake=_fake_gradients,
    vmap=_vmap.gradients_rule,
    derivative=NO_DERIVATIVE,
)


def _fake_merge(outs: list[Tensor], lses: list[Tensor]) -> tuple[Tensor, Tensor]:
    out, lse = _kernels.new_compact([outs[0], lses[0]])
    return out, lse


def _merge(outs: list[Tensor], lses: list[Tensor]) -> tuple[Tensor, Tensor]:
    merged = _fake_merge(outs, lses)
    _kernels.merge(outs, lses, *merged)
    return merged


def _save_merge(ctx: Any, arguments: Sequence[list[Tensor]], merged: Any) -> None:
    ctx.save_for_backward(*arguments[0], *arguments[1])


def _merge_derivative(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> Any:
    parts = ctx.saved_tensors
    count = len(parts) // 2
    return merge_backward(parts[:count], parts[count:], or_zeros(d_out, parts[0]), d_lse)


def _fake_merge_backward(outs: list[Tensor], lses: list[Tensor], *gradients: Any) -> list[Tensor]:
    return _kernels.new_compact([*outs, *lses])


def _merge_backward(outs: list[Tensor], lses: list[Tensor], d_out: Tensor, d_lse: Tensor | None) -> Any:
    d_parts = _fake_merge_backward(outs, lses)
    _kernels.merge_backward((outs, lses), d_out, d_lse, (d_parts[: len(outs)], d_parts[len(outs) :]))
    return d_parts


merge = define(
    "merge(Tensor[] outs, Tensor[] lses) -> (Tensor out, Tensor lse)",
    kernel=_merge,
    fake=_fake_merge,
    vmap=_vmap.merge_rule,
    derivative=Derivative(_save_merge, _merge_derivative),
)
merge_backward = define(
    "merge_backward(Tensor[] outs, Tensor[] lses, Tensor d_out, Tensor? d_lse) -> Tensor[]",
    kernel=_merge_backward,
    fake=_fake_merge_backward,
    vmap=_vmap.merge_rule,
    derivative=NO_DERIVATIVE,
)
