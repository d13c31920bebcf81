"""The shapes of results. Sizes may be symbolic; a wrong rank raises nothing, so that the core can name it."""

from collections.abc import Sequence
from typing import Any

from heedful._options import Arrays, Settings


def out_shape(q_shape: Sequence[int], v_shape: Sequence[int]) -> tuple[int, ...]:
    return (*q_shape[:-1], *v_shape[-1:])


def lse_shape(q_shape: Sequence[int]) -> tuple[int, ...]:
    return (*q_shape[:-3], *q_shape[-2:-1], *q_shape[-3:-2])


def _longest(offsets: Any) -> int:
    sizes = offsets[..., 1:] - offsets[..., :-1]
    return max(int(sizes.max()), 0) if all(sizes.shape) else 0


def with_packed_sizes(arrays: Arrays, settings: Settings) -> Settings:
    """Sets the maxima that size the weights of packed sequences; a missing one is read from the offsets."""
    if settings.max_q_len is None and arrays.q_offsets is not None and arrays.q_offsets.ndim > 0:
        settings = settings._replace(max_q_len=_longest(arrays.q_offsets))
    if settings.max_kv_len is None and arrays.kv_offsets is not None and arrays.kv_offsets.ndim > 0:
        settings = settings._replace(max_kv_len=_longest(arrays.kv_offsets))
    return settings


def weights_shape(arrays: Arrays, settings: Settings) -> tuple[int, ...]:
    """The shape of scores(), after with_packed_sizes."""
    q, k = arrays.q.shape, arrays.k.shape
    batch, queries, keys = q[:-3], q[-3:-2], k[-3:-2]
    if arrays.q_offsets is not None and settings.max_q_len is not None:
        batch = (*batch, *(max(size - 1, 0) for size in arrays.q_offsets.shape[-1:]))
        queries = (max(settings.max_q_len, 0),)
    if arrays.kv_offsets is not None and settings.max_kv_len is not None:
        keys = (max(settings.max_kv_len, 0),)
    if arrays.page_table is not None:
        keys = [pages * page_size for pages in arrays.page_table.shape[-1:] for page_size in k[-3:-2]]
    return (*batch, *q[-2:-1], *queries, *keys)
