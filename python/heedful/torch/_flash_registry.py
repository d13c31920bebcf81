"""heedful as one of PyTorch's flash-attention implementations.

It replaces the kernels of the aten flash operators, on which varlen_attn and PyTorch's context parallelism
stand. Results lie in memory as those operators' meta kernels say, and causal is bottom-right, as in theirs.
"""

import warnings
from typing import Any

import torch
import torch.nn.attention
from torch import Tensor

from heedful import _shapes
from heedful._options import Arrays, Settings, read_options
from heedful.torch import _kernels


def _problem(
    tensors: tuple[Tensor, Tensor, Tensor],
    offsets: tuple[Tensor | None, Tensor | None],
    longest: tuple[int, int],
    dropout: float,
    causal: bool,
    rng_state: Tensor | None,
    *,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
    seqused_k: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    block_table: Tensor | None = None,
    num_splits: int | None = None,  # a hint for speed alone
) -> tuple[Arrays, Settings]:
    options: dict[str, Any] = {"kv_lengths": seqused_k, "alibi": alibi_slopes, "page_table": block_table}
    q, k, v = tensors
    if q.ndim == 3:
        options.update(q_offsets=offsets[0], max_q_len=longest[0], max_kv_len=longest[1])
        options.update(kv_offsets=offsets[1] if block_table is None else None)
    if dropout and rng_state is not None:
        options.update(dropout=dropout, seed=rng_state.view(torch.int64)[0])
    window = [None if side is None or side < 0 else side for side in (window_size_left, window_size_right)]
    return read_options(Tensor, q, k, v, options | {"scale": scale, "causal": causal, "window": window})


def _forward_into(
    out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cum_seq_q: Tensor | None,
    cum_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    dropout: float,
    causal: bool,
    return_debug_mask: bool,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    """Returns lse and the generator's state."""
    if return_debug_mask:
        raise ValueError("return_debug_mask is not offered; heedful.torch.scores gives the weights")
    rng_state = q.new_empty(2, dtype=torch.int64)
    if dropout:
        rng_state.random_()
    problem = _problem(
        (q, k, v), (cum_seq_q, cum_seq_k), (max_q, max_k), dropout, causal, rng_state, **options
    )
    lse = q.new_empty(_shapes.lse_shape(q.shape), dtype=torch.promote_types(q.dtype, torch.float32))
    # The operator cannot pass the residual on; asking for it tells the back end that a backward pass follows.
    trains = q.requires_grad or k.requires_grad or v.requires_grad
    _kernels.forward(*problem, (out, lse, torch.empty_like(lse) if trains else None), trains)
    return lse, rng_state.view(torch.uint64)


def _forward(q: Tensor, k: Tensor, v: Tensor, *arguments: Any, **options: Any) -> tuple[Tensor, ...]:
    out = (
        torch.empty_like(q)
        if q.shape[-1] == v.shape[-1]
        else q.new_empty(_shapes.out_shape(q.shape, v.shape))
    )
    lse, rng_state = _forward_into(out, q, k, v, *arguments, **options)
    return out, lse, rng_state, q.new_empty((), dtype=torch.uint64), q.new_empty(0)


def _forward_in_place(*arguments: Any, **options: Any) -> Tensor:
    return _forward_into(*arguments, **options)[0]


def _backward(
    d_out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    cum_seq_q: Tensor | None,
    cum_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    dropout: float,
    causal: bool,
    rng_state: Tensor,
    unused: Tensor,
    **options: Any,
) -> tuple[Tensor, ...]:
    problem = _problem(
        (q, k, v), (cum_seq_q, cum_seq_k), (max_q, max_k), dropout, causal, rng_state, **options
    )
    gradients = tuple(torch.empty_like(tensor) for tensor in (q, k, v))
    _kernels.backward(*problem, (out, lse, None), (d_out, None, *gradients, None, None))
    return gradients


def _swapped(tensors: tuple[Tensor, ...]) -> list[Any]:
    return [tensor.transpose(1, 2) for tensor in tensors]


def _sdpa_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout: float = 0.0,
    causal: bool = False,
    return_debug_mask: bool = False,
    **options: Any,
) -> tuple[Any, ...]:
    sizes = None, None, q.shape[2], k.shape[2]
    out, lse, *rest = _forward(*_swapped((q, k, v)), *sizes, dropout, causal, return_debug_mask, **options)
    return out.transpose(1, 2), lse, *sizes, *rest


def _sdpa_backward(*arguments: Any, **options: Any) -> tuple[Tensor, ...]:
    return tuple(_swapped(_backward(*_swapped(arguments[:5]), *arguments[5:], **options)))


_KERNELS = {
    "_flash_attention_forward": _forward,
    "_flash_attention_forward_no_dropout_inplace": _forward_in_place,
    "_flash_attention_backward": _backward,
    "_scaled_dot_product_flash_attention": _sdpa_forward,
    "_scaled_dot_product_flash_attention_backward": _sdpa_backward,
}


class Activation:
    """The handle that PyTorch's registry keeps."""

    def __init__(self) -> None:
        self._library = torch.library.Library("aten", "IMPL")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            for name, kernel in _KERNELS.items():
                if hasattr(torch.ops.aten, name):  # PyTorch 2.11 lacks the one that works in place
                    for device in ("CPU", "CUDA"):
                        self._library.impl(name, kernel, device)

    def remove(self) -> None:
        self._library._destroy()


def register() -> None:
    """Only activate_flash_attention_impl("heedful") changes what runs."""
    torch.nn.attention.register_flash_attention_impl("heedful", register_fn=Activation)
