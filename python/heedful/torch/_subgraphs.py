"""Functions under torch.compile, and PyTorch's FlexAttention operator.

Dynamo makes a graph of each function of that operator, with guards, and passes what it captures as arguments.
Such a graph is then traced as the function would have been.
"""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter, Node

from heedful._symbol_math import narrowed
from heedful._symbols import Symbol
from heedful.torch import _private
from heedful.torch._dispatcher import Kernel

_NARROW_INTEGERS = torch.uint8, torch.int8, torch.int16
_MAY_OVERFLOW = re.compile("add|sub|mul|neg|abs|pow|square|shift|invert|not")


def _calls(graph: GraphModule) -> set[str]:
    return {str(node.target).removesuffix(".default") for node in graph.graph.nodes}


class _Runner(Interpreter):
    def __init__(self, graph: GraphModule, in_forward: bool = False) -> None:
        super().__init__(graph, garbage_collect_values=False)
        self.extra_traceback, self._in_forward = False, in_forward

    def call_function(self, target: Any, arguments: Any, options: Any) -> Any:
        name = getattr(target, "__name__", "")
        if name == "_set_grad_enabled" and self._in_forward:
            return None
        if name != "autograd_function_apply":
            return target(*arguments, **options)
        forward, backward, *operands = arguments
        # Indexing a trained tensor is such a function here, and so is attention-gym's tanh.
        if "flex_lib.zeros_and_scatter" not in _calls(backward) and "approx.tanh" not in _calls(forward):
            raise ValueError(
                "score_mod applies an autograd.Function, whose backward cannot be traced; write it with"
                " detach(), as in x + (y - x).detach()"
            )
        context = [None] * (len(forward.graph.find_nodes(op="placeholder")) - len(operands))
        return _Runner(forward, in_forward=True).run(*context, *operands)[0]


class _WrappingRunner(_Runner):
    """Narrow integers overflow as PyTorch's do. Symbols have 64 bits, but the graph knows each dtype."""

    def run_node(self, node: Node) -> Any:
        value: Any = super().run_node(node)
        dtype: Any = getattr(node.meta.get("example_value"), "dtype", None)
        if isinstance(value, Symbol) and dtype in _NARROW_INTEGERS and _MAY_OVERFLOW.search(str(node.target)):
            return narrowed(value, 8 * dtype.itemsize, dtype.is_signed)
        return value


class Subgraph:
    """Dynamo never changes a graph that it has made, so a trace of it stays true."""

    def __init__(self, graph: GraphModule, wraps: bool) -> None:
        self._graph, self._runner = graph, _WrappingRunner if wraps else _Runner

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Subgraph) and other._graph is self._graph

    def __hash__(self) -> int:
        return id(self._graph)

    def __call__(self, captured: Sequence[Any], *arguments: Any) -> Any:
        had_gradients = torch.is_grad_enabled()
        try:
            return self._runner(self._graph).run(*arguments, *captured)
        finally:
            if torch.is_grad_enabled() != had_gradients:  # a refusal came inside a no_grad
                torch.set_grad_enabled(had_gradients)


def function_of(graph: GraphModule, captured: Sequence[Any], wraps: bool = False) -> Callable[..., Any]:
    return functools.partial(Subgraph(graph, wraps), tuple(captured))


def is_dynamos(graph: Any) -> bool:
    """Later stages of the compiler trace it anew, for a call that is PyTorch's by then."""
    return isinstance(graph, GraphModule) and "example_value" in next(iter(graph.graph.nodes)).meta


class _Lifting(_private.HigherOrderOperator):  # type: ignore[misc]
    """In Dynamo's graph it stands for a call; the next stage finds only the operators of that call."""

    def __init__(self) -> None:
        if _private.HigherOrderOperator is not object:  # or else __call__ runs, and breaks the graph
            super().__init__("heedful_functions")
        # Dynamo chooses by this name how to treat the arguments, and the graph's code finds it here.
        self.__name__, self.__module__ = "flex_attention", __name__

    def __call__(self, like: Tensor, key: None, value: None, score_mod: Any, rest: Any, *more: Any) -> Any:
        """The arguments are those of PyTorch's operator. `rest` is in the place of its block mask."""
        _, options, *captured = more
        target = TARGETS[options["target"]]
        if not captured:  # Dynamo could make no graph of a function, and has left the call to Python
            return torch.compiler.disable(target)(score_mod, rest[-1], *rest[:-1])
        return target(function_of(score_mod, captured[0]), function_of(rest[-1], captured[1]), *rest[:-1])


flex_attention = _Lifting()
TARGETS: dict[str, Callable[..., Any]] = {}


def _unchanged(score: Tensor, *indices: Tensor) -> Tensor:
    return score


def _everything(b: Tensor, *indices: Tensor) -> Tensor:
    return b.new_ones((), dtype=torch.bool)


def call_with_graphs(target: str, like: Tensor, score_mod: Any, mask_mod: Any, *arguments: Any) -> Any:
    """Under Dynamo, calls TARGETS[target](score_mod, mask_mod, *arguments). A score is like `like`."""
    score_mod = _unchanged if score_mod is None else score_mod
    rest = (*arguments, _everything if mask_mod is None else mask_mod)
    return flex_attention(like, None, None, score_mod, rest, 1.0, {"target": target})


@contextlib.contextmanager
def replaced_flex_attention(wrap: Callable[[Kernel], Kernel]) -> Iterator[None]:
    """Stands in for the operator behind PyTorch's flex_attention, compiled or not."""
    with _private.flex_operator() as operator:
        if operator is None:
            yield
            return
        kind: Any = type(operator)
        original = kind.__call__
        routed = wrap(functools.partial(original, operator))
        kind.__call__ = lambda self, *arguments, **options: routed(*arguments, **options)
        try:
            yield
        finally:
            kind.__call__ = original
