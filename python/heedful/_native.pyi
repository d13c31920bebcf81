from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from heedful._abi import Context, Layout
from heedful._options import Arrays, Settings

_Results: TypeAlias = tuple[Layout | None, ...]  # out, lse, lse_residual
_Gradients: TypeAlias = tuple[Layout | None, ...]  # d_out, d_lse, d_q, d_k, d_v, d_bias, d_sinks

# Every pass returns the size of its workspace; forward returns the back end that ran, too.
class Problem:
    def __init__(self, arrays: Arrays, settings: Settings, describe: Callable[[str, Any], Layout], /) -> None:
        """Keeps addresses only: the caller keeps the arrays alive."""
    def validate(self) -> None: ...
    def forward(self, results: _Results, for_backward: bool, context: Context, /) -> tuple[int, int]: ...
    def backward(
        self, results: _Results, gradients: _Gradients, backend: int, context: Context, /
    ) -> int: ...
    def scores(self, weights: Layout, context: Context, /) -> int: ...
    def scores_backward(self, gradients: _Gradients, context: Context, /) -> int: ...
    def explain(self, results: _Results, gradients: _Gradients | None, /) -> tuple[str | None, str]: ...

def merge(outs: Sequence[Layout], lses: Sequence[Layout], merged: _Results, context: Context, /) -> int: ...
def merge_backward(
    outs: Sequence[Layout],
    lses: Sequence[Layout],
    d_out: Layout,
    d_lse: Layout | None,
    d_outs: Sequence[Layout],
    d_lses: Sequence[Layout],
    context: Context,
    /,
) -> int: ...
def info() -> str: ...
def version() -> int: ...
