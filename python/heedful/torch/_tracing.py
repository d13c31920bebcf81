"""Traces score_mod and mask_mod that are written in PyTorch, and remembers the traces.

What a function computes from captured tensors alone, such as `slopes.exp()`, runs in PyTorch, where autograd
sees it. Those calls are kept on a tape, which a repeated call plays in place of the function.
"""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.overrides import TorchFunctionMode

from heedful import _guards
from heedful._function import NO_FUNCTIONS, Functions, Op, Steps
from heedful._options import Settings
from heedful._symbol_math import FUNCTIONS, call, detach, narrowed
from heedful._symbols import BOOL, INTEGER, MOST_CAPTURED, REAL, Symbol, Trace, cast
from heedful.torch import _dispatcher, _private, _varying
from heedful.torch._library import refuse_lost_tangents
from heedful.torch._subgraphs import Subgraph

_READABLE = torch.bool, torch.int32, torch.int64, torch.float16, torch.bfloat16, torch.float32, torch.float64
_SYMBOLIC = {
    torch.SymBool: (torch.bool, bool),
    torch.SymInt: (torch.int64, int),
    torch.SymFloat: (torch.float64, float),
}
_PYTHON_TYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}
_CONSTANT_TYPES = {torch.dtype, torch.device, torch.Size, Subgraph}
_PURE_MODULES = {"torch.nn.functional", "torch._C._nn", "torch._C._special"}
_IN_A_SNAPSHOT = {"shape", "size", "dim", "ndim", "numel", "len", "dtype", "device", "is_floating_point"}
_PLACEMENT = {"device", "layout", "memory_format", "non_blocking", "copy", "pin_memory", "requires_grad"}


class Extras(NamedTuple):
    """What a call has beside the options of the table."""

    score_mod: Callable[..., Any] | None
    mask_mod: Callable[..., Any] | None
    with_max: bool = False


def _kind(dtype: torch.dtype) -> int:
    return BOOL if dtype is torch.bool else REAL if dtype.is_floating_point else INTEGER


def _to(x: Any, *targets: Any, dtype: Any = None) -> Any:
    """Only a value's kind changes: reals stay as wide as lse."""
    for target in (*targets, dtype):
        target = _PYTHON_TYPES.get(target) if isinstance(target, type) else getattr(target, "dtype", target)
        if isinstance(target, torch.dtype):
            if target.is_complex:
                raise x.trace.unknown(f"a cast to {target}")
            if _kind(target) == INTEGER:
                return narrowed(x, 8 * target.itemsize, target.is_signed)
            return cast(x, _kind(target))
    return cast(x, x.kind)


def _full_like(x: Any, fill_value: Any, dtype: Any = None) -> Any:
    return _to(x.trace.lift(fill_value), dtype or x.dtype)


def _new_full(x: Any, size: Sequence[int], fill_value: Any, dtype: Any = None) -> Any:
    if any(length != 1 for length in size):
        raise x.trace.unknown(f"a new tensor of shape {tuple(size)}")
    return _full_like(x, fill_value, dtype)


_FUNCTIONS: dict[str, Callable[..., Any]] = FUNCTIONS | {
    **dict.fromkeys(["to", "type", "type_as", "as_tensor"], _to),
    **{
        name: functools.partial(_to, dtype=getattr(torch, name))
        for name in ("bool", "short", "int", "long", "half", "bfloat16", "float", "double")
    },
    "tensor": lambda x, dtype=None: detach(_to(x, dtype)),
    "full_like": _full_like,
    "new_tensor": _full_like,
    "zeros_like": lambda x, dtype=None: _full_like(x, 0, dtype),
    "ones_like": lambda x, dtype=None: _full_like(x, 1, dtype),
    "new_full": _new_full,
    "new_zeros": lambda x, size, dtype=None: _new_full(x, size, 0, dtype),
    "new_ones": lambda x, size, dtype=None: _new_full(x, size, 1, dtype),
    "index": lambda x, indices: x[tuple(slice(None) if index is None else index for index in indices)],
    "where_self": lambda x, condition, other: FUNCTIONS["where"](condition, x, other),
    "min": lambda x, other=None: _of_two("min", x, other),
    "max": lambda x, other=None: _of_two("max", x, other),
    "dim": lambda x: x.ndim,
    "size": lambda x, dim=slice(None): x.shape[dim],
    "is_floating_point": lambda x: x.kind == REAL,
}


def _of_two(name: str, x: Symbol, other: Any) -> Any:
    if isinstance(other, int):
        raise x.trace.refusal(f"uses {name} along an axis", f"write a{name} for that, or clamp for a bound")
    return FUNCTIONS[name](x, other)


def _method(name: str) -> Callable[..., Any]:
    return lambda self, *arguments: self.trace.operate(name, (self, *arguments), {})


class _Symbol(Symbol):
    trace: _Trace
    __array_ufunc__ = None  # so that NumPy's numbers leave their operators to ours

    @property
    def dtype(self) -> torch.dtype:
        return (torch.bool, torch.int64, self.trace.tape.real)[self.kind]

    @property
    def device(self) -> torch.device:
        return self.trace.tape.device

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        """PyTorch asks only for this method to exist: while a function is traced, _Tape comes first."""
        raise ValueError("a score or an index was kept, and used after its function had returned")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        name = "where_self" if name == "where" else name
        if name.removesuffix("_") not in _FUNCTIONS:
            raise self.trace.unknown(name)
        return lambda *arguments, **options: self.trace.operate(name, (self, *arguments), options)

    __iadd__, __isub__, __imul__, __itruediv__ = map(_method, ("add_", "sub_", "mul_", "div_"))
    __ifloordiv__, __imod__, __ipow__ = map(_method, ("floordiv_", "mod_", "pow_"))
    __iand__, __ior__, __ixor__ = map(_method, ("and_", "or_", "xor_"))
    __ilshift__, __irshift__ = map(_method, ("lshift_", "rshift_"))


class _Trace(Trace):
    symbol, host = _Symbol, "torch"

    def __init__(self, name: str, captured: list[Any], tape: _Tape) -> None:
        super().__init__(name, captured)
        self.tape, self._had_gradients = tape, torch.is_grad_enabled()
        tape.trace = self

    def capture(self, value: Any) -> Symbol:
        with self.tape.paused():
            return self._capture(value)

    def _capture(self, value: Any) -> Symbol:
        tape = self.tape
        if type(value) in _SYMBOLIC:
            value = tape.holding(value)
            if not isinstance(value, Tensor):
                return self.lift(value)
        if type(value).__module__ == "numpy" and getattr(value, "shape", None) == ():
            return self.lift(value.item())
        if not isinstance(value, Tensor) or value.is_complex() or value.layout is not torch.strided:
            raise self.refusal(
                f"computes with a {type(value).__name__}", "use numbers and dense real tensors"
            )
        if type(value) not in (Tensor, Parameter) and _dispatcher.has_own_kernels(value):
            raise self.refusal(f"captures a {type(value).__name__}", "give it a plain tensor")
        if value.device != tape.device and not (value.is_cpu and value.ndim == 0):
            raise self.refusal(
                f"captures a tensor on {value.device}", f"move it to {tape.device}, where q is"
            )
        if value.device != tape.device or value.dtype not in _READABLE:
            value = tape.once(_readable, value, tape.device)
        tape.read.append(value)
        return self.array(value, _kind(value.dtype))

    def is_in_no_grad(self) -> bool:
        return self._had_gradients and not torch.is_grad_enabled()

    def _detached(self, x: Symbol) -> Symbol:
        if x.shape:
            return self.symbol(self, REAL, x.shape, lambda index: self._detached(x.pick(index)))
        return self.scalar(REAL, Op.STOP_GRADIENT, x.step)

    def lift(self, value: Any) -> Symbol:
        x = super().lift(value)
        return self._detached(x) if x.kind == REAL and x.constant is None and self.is_in_no_grad() else x

    def operate(self, name: str, arguments: Sequence[Any], options: dict[str, Any]) -> Any:
        in_place, name = name.endswith("_"), name.removesuffix("_")
        options = {key: value for key, value in options.items() if key not in _PLACEMENT}
        if not arguments and "input" in options and name != "where":
            arguments = [options.pop("input")]
        if "other" in options and len(arguments) == 1 and name != "where":
            arguments = [*arguments, options.pop("other")]
        if in_place and not isinstance(arguments[0], Symbol):
            raise self.refusal(f"changes a captured tensor with {name}_", "write x = x + y for x += y")
        if in_place and self.is_in_no_grad():
            raise self.refusal(f"uses {name}_ in place under no_grad", "write x = x + y.detach()")
        lifted = [self.lift(x) if isinstance(x, (Tensor, Symbol)) else x for x in arguments]
        result = call(self, _FUNCTIONS, name, *lifted, **options)
        if not in_place:
            return result
        vars(arguments[0]).update(vars(result))
        return arguments[0]


def _readable(tensor: Tensor, device: torch.device) -> Tensor:
    dtype = tensor.dtype
    if dtype not in _READABLE:
        dtype = (
            torch.float32 if dtype.is_floating_point else torch.int32 if dtype.itemsize < 4 else torch.int64
        )
    if tensor.device != device and not tensor.requires_grad and type(tensor) is Tensor:
        return torch.full((), tensor.item(), dtype=dtype, device=device)  # a copy would wait for the GPU
    return tensor.to(device, dtype)


class _Place(NamedTuple):
    """Of a tensor: among a snapshot's, and then the tape's results."""

    number: int


def _mapped(function: Callable[[Any], Any], value: Any) -> Any:
    if type(value) is slice:
        return slice(*map(function, (value.start, value.stop, value.step)))
    if type(value) is dict:
        return {key: _mapped(function, item) for key, item in value.items()}
    return (
        type(value)(_mapped(function, x) for x in value) if type(value) in (tuple, list) else function(value)
    )


def _has_tensor_bound(index: Any) -> bool:
    if type(index) is slice:
        return any(isinstance(x, Tensor) for x in (index.start, index.stop, index.step))
    return type(index) is tuple and any(map(_has_tensor_bound, index))


def _name_of(function: Any) -> str:
    if function is Tensor.where:
        return "where_self"
    name: str = getattr(function, "__name__", str(function))
    if name == "__get__":
        name = function.__self__.__name__
    if hasattr(function, "overloadpacket") or hasattr(function, "overloads"):  # one of torch.ops
        qualified = str(function).split(".")[:2]
        return qualified[1] if qualified[0] == "aten" else ".".join(qualified)
    return name.strip("_") if name.endswith("__") else name


def _number(name: str, arguments: Sequence[Any]) -> Any:
    """The value of a new tensor with no axis, which is better a constant."""
    if name in ("tensor", "as_tensor", "scalar_tensor") and len(arguments) == 1:
        return arguments[0]
    if name in ("zeros", "ones", "full") and arguments and arguments[0] in ((), []):
        return {"zeros": 0.0, "ones": 1.0}.get(name, arguments[-1])
    return None


class _Tape(TorchFunctionMode):
    """Hands calls with a symbol to the trace, and records the others."""

    trace: _Trace

    def __init__(self, q: Tensor, tensors: list[Tensor] | None) -> None:
        self.device, self.real = q.device, torch.float64 if q.dtype is torch.float64 else torch.float32
        self.is_complete = tensors is not None
        self.tensors = list(tensors or ())
        self.calls: list[tuple[Any, ...]] = []  # function, arguments, options and the result's shape
        self.read: list[Tensor] = []  # by the kernel, which comes after the whole function
        self.nodes = 0  # of autograd, that are accounted for
        self._done: dict[int, tuple[Tensor, Tensor]] = {}
        self._numbers: dict[str, Tensor] = {}
        self._is_paused = False

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """For the tracer's own use of PyTorch."""
        was_paused, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = was_paused

    def place_of(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        place = next((place for place, known in enumerate(self.tensors) if known is value), -1)
        self.is_complete &= place >= 0
        return _Place(place)

    def run(self, function: Any, *arguments: Any, **options: Any) -> Any:
        before = _private.autograd_nodes()
        with self.paused():
            result = function(*arguments, **options)
            shape = result.shape if isinstance(result, Tensor) else None
        self.nodes += _private.autograd_nodes() - before
        if shape is not None and not self.trace.is_in_no_grad():
            self.calls.append((function, *_mapped(self.place_of, (arguments, options)), shape))
            self.tensors.append(result)
        elif _name_of(function) not in _IN_A_SNAPSHOT:
            self.is_complete = False
        return result

    def once(self, function: Any, tensor: Tensor, *arguments: Any) -> Tensor:
        if id(tensor) not in self._done:
            self._done[id(tensor)] = tensor, self.run(function, tensor, *arguments)
        return self._done[id(tensor)][1]

    def holding(self, number: Any) -> Any:
        """A tensor for one of the compiler's dynamic numbers. Past a few, the number is made static."""
        name, (dtype, static) = str(number), _SYMBOLIC[type(number)]
        if name not in self._numbers:
            if len(self._numbers) >= MOST_CAPTURED // 2:
                return static(number)
            self._numbers[name] = torch.scalar_tensor(number, dtype=dtype, device=self.device)
        return self._numbers[name]

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        if self._is_paused:
            return function(*arguments, **options or {})
        name, options, trace = _name_of(function), options or {}, self.trace
        symbols: list[bool] = []
        _mapped(lambda value: symbols.append(isinstance(value, Symbol)), (tuple(arguments), options))
        if not any(symbols):
            if isinstance(number := _number(name, arguments), (int, float)):
                return _to(trace.lift(number), options.get("dtype"))
            changed = arguments[0] if name.endswith("_") or name == "setitem" else options.get("out")
            if any(changed is tensor for tensor in self.read):
                raise trace.refusal(
                    "changes a tensor in place after reading it", "write x = x + y for x += y"
                )
            return self.run(function, *arguments, **options)
        if name == "getitem" and _has_tensor_bound(arguments[1]):
            self.is_complete = False  # its value is read where this mode cannot see it
        if name == "approx.tanh":  # attention-gym's, inside an autograd.Function that has tanh's derivative
            self.nodes += 1
            return trace.scalar(REAL, Op.TANH, arguments[0].step)
        return trace.operate(name, arguments, options)


def _steps(name: str, function: Any, captured: list[Any], tape: _Tape) -> Steps:
    if function is None:
        return ()
    trace, before = _Trace(name, captured, tape), _private.autograd_nodes() - tape.nodes
    with tape:
        steps = trace.steps(function)
    # An autograd.Function takes a symbol for a constant, and shows only by the node that it makes.
    if name == "score_mod" and torch.is_grad_enabled() and _private.autograd_nodes() - tape.nodes > before:
        raise trace.refusal(
            "applies an autograd.Function, whose backward cannot be traced",
            "write it with detach(), as in x + (y - x).detach()",
        )
    return steps


def _is_constant(value: Any) -> bool:
    if type(value) in _CONSTANT_TYPES:
        return True
    module = getattr(value, "__module__", None)
    if module == "torch":
        return (
            value is Tensor
            or value is torch.finfo
            or hasattr(_private.torch_functions, getattr(value, "__name__", "."))
        )
    return module in _PURE_MODULES


_RULES = _guards.Rules.of_host(
    (Tensor, Parameter), operator.attrgetter("dtype", "shape", "device"), _is_constant
)
_traces: dict[Any, tuple[Steps, Steps, list[int], list[Any]]] = {}


def _replayed(calls: list[Any], tensors: list[Tensor]) -> bool:
    """Whether the results, which are added to `tensors`, have the shapes that the trace saw."""
    for function, arguments, options, shape in calls:
        arguments, options = _mapped(
            lambda value: tensors[value.number] if type(value) is _Place else value, (arguments, options)
        )
        tensors.append(function(*arguments, **options))
        if tensors[-1].shape != shape:
            return False
    return True


def traced(extras: Extras, q: Tensor, settings: Settings, places: Sequence[int]) -> Functions:
    """`places` are those of the call's other arrays in an Arrays."""
    functions = _traced(extras, q, settings, places)
    if not _private.HAS_AUTOGRAD_KERNELS:
        refuse_lost_tangents([x for n, x in enumerate(functions.captured) if functions.has_gradient(n)])
    return functions


def _traced(extras: Extras, q: Tensor, settings: Settings, given: Sequence[int]) -> Functions:
    score_mod, mask_mod, _ = extras
    if score_mod is None and mask_mod is None:
        return NO_FUNCTIONS
    key: Any = None
    tensors = None
    if type(q) in (Tensor, Parameter) and (found := _guards.snapshot(_RULES, score_mod, mask_mod)):
        key, tensors = (found[0], q.device, q.dtype, torch.is_grad_enabled()), found[1]
        if known := _traces.get(key):
            score, mask, places, calls = known
            if not calls or _replayed(calls, tensors := tensors.copy()):
                return Functions(score, mask, tuple([tensors[place] for place in places]))
            tensors = found[1]
    tape, captured = _Tape(q, tensors), list[Tensor]()
    score = _steps("score_mod", score_mod, captured, tape)
    mask = _steps("mask_mod", mask_mod, captured, tape)
    if not score and not mask:
        captured.clear()
    if type(q) in (Tensor, Parameter) and _varying.compiles_kernels(q):

        def capture(value: float) -> int | None:
            if len(captured) == MOST_CAPTURED:
                return None
            fits = isinstance(value, int) and -(2**31) <= value < 2**31
            dtype = torch.int32 if fits else torch.int64 if isinstance(value, int) else tape.real
            captured.append(tape.run(torch.full, (), value, dtype=dtype, device=tape.device))
            return len(captured) - 1

        score = _varying.without_changing_constants(score, capture)
        if not _varying.becomes_window(mask, settings, given):
            mask = _varying.without_changing_constants(mask, capture)
    places = [tape.place_of(tensor).number for tensor in captured]
    if tape.is_complete:
        _guards.remember(_traces, key, (score, mask, places, tape.calls))
    return Functions(score, mask, tuple(captured))
