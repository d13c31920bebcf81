from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from heedful._abi import Context, Layout
from heedful._options import Arrays, Settings

_Array: TypeAlias = Any  # a Layout, or an array whose type has __dlpack_c_exchange_api__
_Results: TypeAlias = tuple[_Array | None, ...]  # out, lse, lse_residual; or out, and those two stacked
_Gradients: TypeAlias = tuple[_Array | None, ...]  # d_out, d_lse, d_q, d_k, d_v, d_bias, d_sinks

class Unreadable(ValueError):
    """The library cannot use an array's memory, device or dtype."""

# Every pass returns the size of its workspace; forward returns the back end that ran, too.
# With `transposed`, q, k, v, out and their gradients are (B, H, T, D).
class Problem:
    def __init__(
        self, arrays: tuple[Any, ...], settings: Settings, describe: Callable[[str, Any], Layout] | None, /
    ) -> None:
        """`arrays` is like an Arrays. Only addresses are kept: the caller keeps the arrays alive."""
    def validate(self) -> None: ...
    def forward(
        self, results: _Results, for_backward: bool, context: Context, transposed: bool = False, /
    ) -> tuple[int, int]: ...
    def backward(
        self,
        results: _Results,
        gradients: _Gradients,
        backend: int,
        context: Context,
        transposed: bool = False,
        /,
    ) -> int: ...
    def scores(self, weights: _Array, context: Context, /) -> int: ...
    def scores_backward(self, gradients: _Gradients, context: Context, /) -> int: ...
    def explain(self, results: _Results, gradients: _Gradients | None, /) -> tuple[str | None, str]: ...

class UsualOptions:
    def __init__(
        self,
        array_types: tuple[type, ...],
        no_arrays: Arrays,
        no_settings: Settings,
        places: dict[str, tuple[object, int | None, int | None, type | None]],
        /,
    ) -> None:
        """An option's place is its default, its index in Arrays and in Settings, and its setting's type."""
    def read(
        self, q: object, k: object, v: object, options: dict[str, Any], /
    ) -> tuple[Arrays, Settings, tuple[Any, ...]] | None:
        """What read_options gives, and the arrays that are not None. None if any value has another type."""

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
def philox(key: int, counter: int, /) -> int: ...
def info() -> str: ...
def version() -> int: ...
def multiply_in_registers(dtype: int, rounds: int, /) -> float: ...
def read_in_order(address: int, size: int, /) -> int: ...
