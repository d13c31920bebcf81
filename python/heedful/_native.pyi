from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from heedful._abi import Context, Layout
from heedful._guards import Rules
from heedful._table import Settings

_Array: TypeAlias = Any  # a Layout, or an array whose type has __dlpack_c_exchange_api__
# out, lse, lse_residual and perhaps max_logits; or out, and the next two stacked
_Results: TypeAlias = tuple[_Array | None, ...]
# d_out, d_lse, d_q, d_k, d_v, d_bias, d_sinks, and perhaps one for each captured array
_Gradients: TypeAlias = tuple[_Array | None, ...]
_Tangents: TypeAlias = tuple[_Array | None, ...]  # of q, k, v, bias, sinks, out and lse

class Unreadable(ValueError):
    """The library cannot use an array's memory, device or dtype."""

# Every pass returns the size of its workspace; forward returns the back end that ran, too.
class Problem:
    def __init__(
        self,
        arrays: tuple[Any, ...],
        settings: Settings,
        describe: Callable[[str, Any], Layout] | None,
        places: tuple[int, ...] | None = None,
        transposed: bool = False,
        /,
    ) -> None:
        """`arrays` is like an Arrays, or is q, k, v and then options that have `places` in an Arrays.

        Only addresses are kept: the caller keeps the arrays alive. With `transposed`, q, k and v are
        (B, H, T, D), and so are out and their gradients in forward() and backward().
        """
    def set_functions(
        self,
        score_mod: Sequence[int],
        mask_mod: Sequence[int],
        captured: Sequence[Any],
        describe: Callable[[str, Any], Layout] | None,
        /,
    ) -> None:
        """The first three are a heedful._function.Functions."""
    def validate(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Returns the shapes of out, or without v the weights, and of lse."""
    def out_can_lie_as_q(self) -> bool: ...
    def statistics_shape(self) -> tuple[int, ...]:
        """That of lse and its residual, stacked: one allocation, where only the backward pass reads them."""
    def forward(self, results: _Results, for_backward: bool, context: Context, /) -> tuple[int, int]: ...
    def backward(
        self, results: _Results, gradients: _Gradients, backend: int, context: Context, /
    ) -> int: ...
    def jvp(self, results: _Results, tangents: _Tangents, context: Context, /) -> int: ...
    def second_jvp(
        self,
        results: _Results,
        first: _Tangents,
        second: _Tangents,
        derivative: _Results,
        context: Context,
        /,
    ) -> int: ...
    def hvp(
        self, results: _Results, tangents: _Tangents, gradients: _Gradients, context: Context, /
    ) -> int: ...
    def scores(self, weights: _Array, context: Context, /) -> int: ...
    def scores_backward(self, gradients: _Gradients, context: Context, /) -> int: ...
    def explain(self, results: _Results, gradients: _Gradients | None, /) -> tuple[str | None, str]: ...

def split_options(
    reader: tuple[tuple[type, ...], dict[str, int], Callable[..., Settings]],
    q: object,
    k: object,
    v: object,
    options: dict[str, Any],
    /,
) -> tuple[tuple[Any, ...], tuple[int, ...], Settings] | None:
    """What read_options gives, as a Problem's `arrays` and `places`, and the settings.

    `reader` is the arrays' exact types, each keyword's place in an Arrays, and a cached function from the
    other keywords to Settings. None if a value cannot be a key of that cache.
    """

def snapshot(rules: Rules, score_mod: object, mask_mod: object, /) -> tuple[tuple[Any, ...], list[Any]]:
    """What heedful._guards.snapshot gives. It raises where that gives None."""

def merge(outs: Sequence[_Array], lses: Sequence[_Array], merged: _Results, context: Context, /) -> int: ...
def merge_backward(
    outs: Sequence[_Array],
    lses: Sequence[_Array],
    d_out: _Array,
    d_lse: _Array | None,
    d_outs: Sequence[_Array],
    d_lses: Sequence[_Array],
    context: Context,
    /,
) -> int: ...
def append(
    arrays: tuple[_Array | None, ...], interleaved: bool, holds_queries: bool, context: Context, /
) -> None:
    """`arrays` is in the order of bindings/python/append.h."""

def info() -> str: ...
def fields() -> list[tuple[str, str, str, str, bool, int]]: ...
def call_counts() -> dict[str, int]: ...
def version() -> int: ...
