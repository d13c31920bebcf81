"""Reads the mask of a BlockMask as heedful's options.

torchtitan builds its masks from a few functions, which are recognised by name. What they hold on the device
is found by calling them, in time linear in the length and with no wait for the device, so that CUDA graphs
and the compiler still work.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from heedful.torch._private import assert_async

_CAUSAL = "get_causal_mask_mod.<locals>._causal_mask"
_WINDOW = "get_sliding_window_mask_mod.<locals>.sliding_window_mod"
_CAUSAL_DOCUMENTS = "get_efficient_causal_mask_mod_for_packed_document.<locals>.packed_document_mask"
# Each of these cuts the sequence into runs that see only themselves.
_DOCUMENTS = (
    _CAUSAL_DOCUMENTS,
    "get_document_mask_mod.<locals>.document_mask",
    "get_fixed_block_mask_mod.<locals>.blocked_mask_mod",
    "get_vision_block_mask_mod.<locals>.mask_mod",
    "create_block_diagonal_mask.<locals>.mask_mod",
)
# Context parallelism wraps a mask. The names of what it holds: from a row of the shard to one of the gathered
# keys, from there to its position, and the permutation behind that.
_SHARDED = {
    "AllGatherKVFlex.prepare_cp_metadata.<locals>._local_mask_mod": (
        "_local_q_idx_to_global_q_idx",
        "_unpermute_idx",
        "permutation",
    ),
    "_create_cp_block_mask.<locals>._rewrite_mask_mod.<locals>.<lambda>": (
        "local_q_idx_to_q_idx",
        "qkv_idx_restore",
        "qkv_rearrange_indices",
    ),
}


class Pattern(NamedTuple):
    runs: list[dict[str, Any]]  # the options for each of the equal parts of the queries
    key_order: Tensor | None  # what puts gathered keys in the sequence's order


def _name(function: Any) -> str:
    code = getattr(function, "__code__", None)
    return type(function).__name__ if code is None else str(code.co_qualname)


def _captured(function: Any, name: str) -> Any:
    return function.__closure__[function.__code__.co_freevars.index(name)].cell_contents


def _terms(mask_mod: Any) -> list[Any]:
    if _name(mask_mod) != "and_masks.<locals>.and_mask":
        return [mask_mod]
    return [term for part in _captured(mask_mod, "mask_mods") for term in _terms(part)]


def _segments(terms: list[Any], batch: Tensor, rows: Tensor) -> Tensor:
    """A document starts where a token cannot see the one before it. Padding cannot see itself."""
    head, before = batch.new_zeros(()), (rows - 1).clamp(min=0)
    joined = used = torch.ones_like(batch + rows, dtype=torch.bool)
    for term in terms:
        joined, used = joined & term(batch, head, rows, before), used & term(batch, head, rows, rows)
    return torch.where(used, (~joined).cumsum(1), -1)


def pattern_of(mask_mod: Any, q: Tensor, k: Tensor) -> Pattern | str:
    """Or why there is none. q and k are (B, T, H, D)."""
    sharded = _SHARDED.get(_name(mask_mod))
    terms = _terms(_captured(mask_mod, "mask_mod") if sharded else mask_mod)
    names = [_name(term) for term in terms]
    causal = _CAUSAL in names or _WINDOW in names
    for name in names:
        if name not in (_CAUSAL, _WINDOW, *_DOCUMENTS) or (name == _CAUSAL_DOCUMENTS and not causal):
            return f"its mask has the function {name}"
    if not sharded and q.shape[1] != k.shape[1]:
        return "its queries and keys differ in number"

    windows = [_captured(term, "window_size") for term in terms if _name(term) == _WINDOW]
    options: dict[str, Any] = {"causal": causal, "window": (min(windows) - 1, 0) if windows else None}
    batch, rows = (
        torch.arange(q.shape[0], device=q.device)[:, None],
        torch.arange(k.shape[1], device=q.device),
    )
    documents = [term for term in terms if _name(term) in _DOCUMENTS]
    ids = options["kv_segments"] = _segments(documents, batch, rows) if documents else None
    if not sharded:
        return Pattern([options | {"q_segments": ids}], None)

    to_gathered, to_position = _captured(mask_mod, sharded[0]), _captured(mask_mod, sharded[1])
    positions, chunks, key_order = rows, 1, None
    if (orders := _captured(to_position, sharded[2])) is not None:
        positions, chunks, key_order = orders[0], 2, orders[0].argsort()
        adjacent = (positions.view(-1, q.shape[1] // 2).diff() == 1).all() & (orders == positions).all()
        assert_async(adjacent, "heedful.torchtitan does not serve the load balancer ptrr; use headtail")
    runs = [
        options | {"diagonal": own[0], "q_segments": None if ids is None else ids[:, own]}
        for own in positions[to_gathered(rows[: q.shape[1]])].chunk(chunks)
    ]
    return Pattern(runs, key_order)
