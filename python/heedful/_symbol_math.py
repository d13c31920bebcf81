"""The functions of NumPy and PyTorch on symbols, by name. At least one operand of each is a symbol."""

from __future__ import annotations

import copy
import functools
import math
import operator
from collections.abc import Callable
from typing import Any

from heedful._function import Op
from heedful._symbols import BOOL, INTEGER, REAL, Symbol, Trace, apply, cast, lifted, power

_Function = Callable[..., Any]


def _primitive(op: Op) -> _Function:
    return functools.partial(apply, op)


exp, expm1, log, log1p = map(_primitive, (Op.EXP, Op.EXPM1, Op.LOG, Op.LOG1P))
tanh, sqrt, floor, detach = map(_primitive, (Op.TANH, Op.SQRT, Op.FLOOR, Op.STOP_GRADIENT))


def where(condition: Any, input: Any, other: Any) -> Symbol:
    return apply(Op.WHERE, condition, input, other)


def _clamp(x: Any, min: Any = None, max: Any = None) -> Any:
    """A real at its bound keeps its whole gradient, which MAXIMUM would halve."""
    x = lifted(*(value for value in (x, min, max) if value is not None))[0]
    if min is not None:
        x = where(x < min, min, x) if x.kind == REAL else apply(Op.MAXIMUM, x, min)
    if max is not None:
        x = where(x > max, max, x) if x.kind == REAL else apply(Op.MINIMUM, x, max)
    return copy.copy(x)


def _ceil(x: Symbol) -> Any:
    return -floor(-x) if x.kind == REAL else copy.copy(x)


def _trunc(x: Symbol) -> Symbol:
    return where(x < 0, _ceil(x), floor(x))


def _sign(x: Symbol) -> Symbol:
    return cast(cast(x > 0, INTEGER) - (x < 0), x.kind)


def _divide(a: Any, b: Any, *, rounding_mode: str | None = None) -> Any:
    a, b = lifted(a, b)
    if rounding_mode is None:
        return a / b
    if rounding_mode == "floor":
        return a // b
    if rounding_mode != "trunc":
        raise a.trace.unknown(f"the rounding mode {rounding_mode!r}")
    if REAL in (a.kind, b.kind):
        return _trunc(a / b)
    return where((a < 0) != (b < 0), -(abs(a) // abs(b)), abs(a) // abs(b))


def _fmod(a: Any, b: Any) -> Symbol:
    """For reals, the product would make NaN of an infinite divisor."""
    quotient = _divide(a, b, rounding_mode="trunc")
    remainder: Symbol = a - b * quotient
    return where(quotient == 0, a, remainder) if quotient.kind == REAL else remainder


def _sigmoid(x: Symbol) -> Any:
    """Neither the value nor its derivative overflows on either side."""
    small = exp(where(x < 0, x, -x))
    return where(x < 0, small, 1.0) / (1 + small)


def _softplus(x: Symbol, beta: float = 1.0, threshold: float = 20.0) -> Any:
    return where(x * beta > threshold, x, log1p(exp(_clamp(x * beta, max=threshold))) / beta)


def _log_add_exp(a: Any, b: Any) -> Any:
    return apply(Op.MAXIMUM, a, b) + log1p(exp(where(a == b, 0.0, -abs(a - b))))


def _gelu(x: Symbol, approximate: str = "none") -> Any:
    if approximate == "tanh":
        return 0.5 * x * (1 + tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    return 0.5 * x * (1 + apply(Op.ERF, x * math.sqrt(0.5)))


def _logical(op: Op) -> _Function:
    return lambda *operands: apply(op, *(cast(x, BOOL) for x in lifted(*operands)))


def _reduction(op: Op, least: int = BOOL, most: int = REAL) -> _Function:
    def reduce(x: Symbol, dim: int | None = None, axis: int | None = None) -> Symbol:
        return cast(x, min(max(x.kind, least), most)).reduced(op, axis if dim is None else dim)

    return reduce


def _extreme(op: Op) -> _Function:
    """PyTorch's min and max: of two values, or of all of one array."""
    return lambda x, other=None: x.reduced(op, None) if other is None else apply(op, x, other)


def _unsqueeze(x: Symbol, dim: int) -> Any:
    return x[(slice(None),) * (dim % (x.ndim + 1)) + (None,)]


def _activation(function: _Function) -> _Function:
    def activate(x: Symbol, *arguments: Any, inplace: bool = False, **options: Any) -> Any:
        if inplace:
            raise x.trace.refusal("gives an activation inplace=True", "leave that out")
        return function(x, *arguments, **options)

    return activate


_BY_NAMES: dict[str, _Function] = {
    "add": lambda a, other, *, alpha=None: apply(Op.ADD, a, other if alpha is None else other * alpha),
    "sub subtract": lambda a, other, *, alpha=None: a - (other if alpha is None else other * alpha),
    "mul multiply": _primitive(Op.MULTIPLY),
    "div divide true_divide truediv": _divide,
    "floor_divide floordiv": _primitive(Op.FLOOR_DIVIDE),
    "remainder mod": _primitive(Op.REMAINDER),
    "fmod": _fmod,
    "pow power": power,
    "neg negative": operator.neg,
    "abs absolute": abs,
    "positive clone copy contiguous": copy.copy,
    "detach": detach,
    "sign sgn": _sign,
    "floor": floor,
    "ceil": _ceil,
    "trunc fix": _trunc,
    "round rint": _primitive(Op.ROUND),
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1 / x,
    "sqrt": sqrt,
    "rsqrt": lambda x: 1 / sqrt(x),
    "exp": exp,
    "exp2": _primitive(Op.EXP2),
    "expm1": expm1,
    "log": log,
    "log2": _primitive(Op.LOG2),
    "log10": _primitive(Op.LOG10),
    "log1p": log1p,
    "logaddexp": _log_add_exp,
    "sin": _primitive(Op.SIN),
    "cos": _primitive(Op.COS),
    "tan": lambda x: apply(Op.SIN, x) / apply(Op.COS, x),
    "atan arctan": _primitive(Op.ATAN),
    "sinh": lambda x: 0.5 * (expm1(x) - expm1(-x)),
    "cosh": lambda x: 0.5 * (exp(x) + exp(-x)),
    "tanh": tanh,
    "erf special_erf": _primitive(Op.ERF),
    "sigmoid expit special_expit": _sigmoid,
    "log_sigmoid": lambda x: -_softplus(-x, threshold=40.0),
    "softplus": _softplus,
    "gelu": _gelu,
    "silu": _activation(lambda x: x * _sigmoid(x)),
    "relu": _activation(lambda x: where(x <= 0, 0, x)),
    "leaky_relu": _activation(lambda x, negative_slope=0.01: where(x > 0, x, x * negative_slope)),
    "elu": _activation(lambda x, alpha=1.0: where(x > 0, x, alpha * expm1(_clamp(x, max=0)))),
    "minimum": _primitive(Op.MINIMUM),
    "maximum": _primitive(Op.MAXIMUM),
    "min": _extreme(Op.MINIMUM),
    "max": _extreme(Op.MAXIMUM),
    "clamp clip": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda x, max: _clamp(x, max=max),
    "where": where,
    "masked_fill": lambda x, mask, value: cast(where(mask, value, x), lifted(x, mask, value)[0].kind),
    "lerp": lambda a, end, weight: a + weight * (end - a),
    "eq equal": operator.eq,
    "ne not_equal": operator.ne,
    "lt less": operator.lt,
    "le less_equal": operator.le,
    "gt greater": operator.gt,
    "ge greater_equal": operator.ge,
    "isnan": lambda x: x != x,
    "isinf": lambda x: abs(x) == math.inf,
    "isneginf": lambda x: x == -math.inf,
    "isfinite": lambda x: abs(x) < math.inf,
    "and bitwise_and": _primitive(Op.AND),
    "or bitwise_or": _primitive(Op.OR),
    "xor bitwise_xor": _primitive(Op.XOR),
    "invert bitwise_not": _primitive(Op.NOT),
    "lshift left_shift bitwise_left_shift": _primitive(Op.SHIFT_LEFT),
    "rshift right_shift bitwise_right_shift": _primitive(Op.SHIFT_RIGHT),
    "logical_and": _logical(Op.AND),
    "logical_or": _logical(Op.OR),
    "logical_xor": _logical(Op.XOR),
    "logical_not": _logical(Op.NOT),
    "sum": _reduction(Op.ADD, least=INTEGER),
    "any": _reduction(Op.OR, most=BOOL),
    "all": _reduction(Op.AND, most=BOOL),
    "amin": _reduction(Op.MINIMUM),
    "amax": _reduction(Op.MAXIMUM),
    "dot matmul": lambda a, b: operator.matmul(*lifted(a, b)),
    "unsqueeze expand_dims": _unsqueeze,
    "getitem": operator.getitem,
}
FUNCTIONS = {name: function for names, function in _BY_NAMES.items() for name in names.split()}


def call(trace: Trace, table: dict[str, _Function], name: str, /, *arguments: Any, **options: Any) -> Any:
    if name not in table:
        raise trace.unknown(name)
    try:
        return table[name](*arguments, **options)
    except TypeError as error:
        shown = f"{name} with {', '.join(options)}" if options else f"{name} with these arguments"
        raise trace.unknown(shown) from error


def narrowed(x: Symbol, bits: int, signed: bool) -> Any:
    """A cast to an integer. One of 32 bits is kept in 64, as the indices are."""
    x = cast(x, INTEGER)
    if bits > 32 or (bits == 32 and signed):
        return x
    half = 2 ** (bits - 1) if signed else 0
    return ((x + half) & (2**bits - 1)) - half
