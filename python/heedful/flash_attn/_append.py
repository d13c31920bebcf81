"""heedful_append for PyTorch: the rotary embedding and the write into a cache, in one launch."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual
from torch.autograd.graph import increment_version

from heedful import _native
from heedful.torch._eager import plain_tensors
from heedful.torch._kernels import context
from heedful.torch._private import is_observed, may_have_tangents


class AppendInputs(NamedTuple):
    """The inputs of heedful_append_problem, in the native module's order."""

    q: Tensor
    k_cache: Tensor
    v_cache: Tensor
    k: Tensor
    v: Tensor
    kv_lengths: Tensor
    page_table: Tensor | None
    q_offsets: Tensor | None
    kv_offsets: Tensor | None
    rotary_cos: Tensor | None
    rotary_sin: Tensor | None
    rotary_starts: Tensor | None
    k_scale: Tensor | None = None
    v_scale: Tensor | None = None


# The operator takes its two flags here, before the scales, since saved programs have no scales.
_FLAGS = AppendInputs._fields.index("k_scale")


def _inputs_among(arguments: tuple[Any, ...]) -> AppendInputs:
    return AppendInputs(*arguments[:_FLAGS], *arguments[_FLAGS + 2 :])


def _new_results(inputs: AppendInputs) -> tuple[Tensor, Tensor]:
    compact = torch.contiguous_format
    return (
        torch.empty_like(inputs.q, memory_format=compact),
        torch.empty_like(inputs.kv_lengths, dtype=torch.int32, memory_format=compact),
    )


def _run(inputs: AppendInputs, interleaved: bool, holds_queries: bool) -> tuple[Tensor, Tensor]:
    results = _new_results(inputs)
    _native.append(results + inputs, interleaved, holds_queries, context(inputs.q))
    return results


torch.library.define(
    "heedful::append",
    "(Tensor q, Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor k, Tensor v, Tensor kv_lengths,"
    " Tensor? page_table, Tensor? q_offsets, Tensor? kv_offsets, Tensor? rotary_cos, Tensor? rotary_sin,"
    " Tensor? rotary_starts, bool interleaved, bool holds_queries, Tensor? k_scale=None,"
    " Tensor? v_scale=None) -> (Tensor rotated_q, Tensor new_lengths)",
    tags=[torch.Tag.pt2_compliant_tag],
)
torch.library.impl(
    "heedful::append", "default", lambda *given: _run(_inputs_among(given), *given[_FLAGS : _FLAGS + 2])
)
torch.library.register_fake("heedful::append", lambda *given: _new_results(_inputs_among(given)))


def _refuse_tangents(inputs: AppendInputs) -> None:
    for name, tensor in inputs._asdict().items():
        if tensor is not None and unpack_dual(tensor).tangent is not None:
            raise ValueError(f"{name} has a tangent, but an append to a cache has no derivative")


def append(inputs: AppendInputs, interleaved: bool, holds_queries: bool) -> tuple[Tensor, Tensor]:
    """Returns the rotated q, and how many keys each sequence now has."""
    # Only the dispatcher applies a lazy negation, such as that of rotations.conj().imag.
    if (
        is_observed()
        or (given := plain_tensors(inputs)) is None
        or inputs.q.is_meta
        or any(map(Tensor.is_neg, given))
    ):
        if may_have_tangents() and not torch.compiler.is_compiling():
            _refuse_tangents(inputs)
        with torch.no_grad():
            results: tuple[Tensor, Tensor] = torch.ops.heedful.append(
                *inputs[:_FLAGS], interleaved, holds_queries, *inputs[_FLAGS:]
            )
    else:
        results = _run(inputs, interleaved, holds_queries)
    if not torch.compiler.is_compiling():
        increment_version((inputs.k_cache, inputs.v_cache))
    return results
