"""Rules for ops on single elements."""

import math
from collections.abc import Callable
from typing import Any

import torch

from cleave import nn
from cleave._core import Error, Variable
from cleave.torch._program.registry import RULES, Call, Rule, rule, var
from cleave.torch._program.values import Value, finite, value_of


def _of_floats(function: Callable[..., Variable]) -> Rule:
    def apply(c: Call, x: Any, *more: Any, **options: Any) -> Variable:
        return nn.cast(function(c.operand(x, "float32"), *more, **options), c.out.kind)

    return apply


def _floor(x: Variable) -> Variable:
    whole = nn.cast(nn.cast(x, "int64"), "float32")
    return whole - (whole > x)


def _gelu(x: Variable, approximate: str = "none") -> Variable:
    if approximate == "none":
        return nn.gelu(x)
    return x * nn.sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3))


def _elu(x: Variable, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Variable:
    above = nn.relu(x)
    return (above + (nn.exp((x - above) * input_scale) - 1) * alpha) * scale


_OF_FLOATS: dict[str, Callable[..., Variable]] = {
    **{
        name: getattr(nn, name)
        for name in ("relu", "sigmoid", "tanh", "exp", "log", "log1p", "sqrt", "abs", "silu")
    },
    "leaky_relu": nn.leaky_relu,
    "gelu": _gelu,
    "elu": _elu,
    "softplus": lambda x, beta=1, threshold=20: nn.softplus(x * beta) / beta,
    "expm1": lambda x: nn.exp(x) - 1,
    "erf": lambda x: nn.gelu(y := (x + nn.equal(x, 0) * 1e-12) * math.sqrt(2)) / y * 2 - 1,
    "log2": lambda x: nn.log(x) / math.log(2),
    "log10": lambda x: nn.log(x) / math.log(10),
    "rsqrt": lambda x: 1 / nn.sqrt(x),
    "reciprocal": lambda x: 1 / x,
    "sign": lambda x: (x > 0) - (x < 0),
    "floor": _floor,
    "ceil": lambda x: -_floor(-x),
    "isnan": lambda x: nn.not_equal(x, x),
    "pow.Tensor_Scalar": nn.power,
}
RULES.update({name: _of_floats(function) for name, function in _OF_FLOATS.items()})


def _kind_of(*operands: Any) -> str:
    def is_whole(x: Any) -> bool:
        return isinstance(x, int) or (not isinstance(x, float) and _kind(x) == "int64")

    def _kind(x: Any) -> str:
        if isinstance(x, torch.Tensor):
            return "float32" if x.is_floating_point() else "int64"
        return value_of(x).layout.kind

    return "int64" if all(map(is_whole, operands)) else "float32"


def _comparison(function: Callable[[Any, Any], Variable]) -> Rule:
    def apply(c: Call, a: Any, b: Any) -> Variable:
        return function(c.operand(a, _kind_of(a, b)), c.operand(b, _kind_of(a, b)))

    return apply


def _truth(x: Any) -> Any:
    return nn.not_equal(x, 0) if isinstance(x, Variable) else float(x != 0)


_COMPARISONS: dict[str, Callable[[Any, Any], Variable]] = {
    "eq": nn.equal,
    "ne": nn.not_equal,
    "gt": nn.greater,
    "lt": nn.less,
    "ge": lambda a, b: a >= b,
    "le": lambda a, b: a <= b,
    "logical_and": lambda a, b: _truth(a) * _truth(b),
    "logical_or": lambda a, b: nn.maximum(_truth(a), _truth(b)),
    "logical_xor": lambda a, b: nn.not_equal(_truth(a), _truth(b)),
}
RULES.update({name: _comparison(function) for name, function in _COMPARISONS.items()})
RULES["logical_not"] = lambda c, x: nn.equal(var(x), 0)


def _of_booleans(logical: str) -> Rule:
    def apply(c: Call, *operands: Any) -> Any:
        if c.out.dtype != torch.bool:
            raise Error("it works on the bits of integers")
        return RULES[logical](c, *operands)

    return apply


RULES.update({f"bitwise_{x}": _of_booleans(f"logical_{x}") for x in ("and", "or", "xor", "not")})


@rule("add")
def _add(c: Call, a: Any, b: Any, alpha: float = 1) -> Variable:
    total = nn.add(c.operand(a), c.operand(b) if alpha == 1 else c.operand(b) * alpha)
    return _truth(total) if c.out.dtype == torch.bool else total


@rule("sub")
def _subtract(c: Call, a: Any, b: Any, alpha: float = 1) -> Variable:
    return nn.subtract(c.operand(a), c.operand(b) if alpha == 1 else c.operand(b) * alpha)


RULES["mul"] = lambda c, a, b: nn.multiply(c.operand(a), c.operand(b))
RULES["div.Tensor"] = RULES["div.Scalar"] = lambda c, a, b: nn.divide(c.operand(a), c.operand(b))
RULES["neg"] = lambda c, x: -var(x)


@rule("pow")
def _power(c: Call, a: Any, b: Any) -> Variable:
    """A negative base takes whole exponents, and otherwise gives NaN."""
    if c.out.kind != "float32":
        raise Error("powers of integers are covered only with a number as the exponent")
    base, exponent = c.whole(a), c.whole(b)
    is_zero = nn.equal(base, 0)
    size = nn.exp(exponent * nn.log(nn.abs(base) + is_zero))
    parity = nn.stop_gradient(exponent - _floor(exponent / 2) * 2)
    sign = nn.where(nn.equal(parity, 0), 1, nn.where(nn.equal(parity, 1), -1, math.nan))
    at_zero = nn.equal(exponent, 0) + base * nn.equal(exponent, 1)
    return nn.where(is_zero * (exponent >= 0), at_zero, size * nn.where(base < 0, sign, 1))


def _extreme(c: Call, a: Any, b: Any, *, greater: bool) -> Variable:
    if c.out.kind == "float32":
        return (nn.maximum if greater else nn.minimum)(a, b)
    return nn.where(nn.less(a, b) if greater else nn.greater(a, b), b, a)


def _of_two(*, greater: bool) -> Rule:
    def apply(c: Call, a: Any, b: Any) -> Variable:
        a, b = c.operand(a), c.operand(b)
        if c.out.kind == "int64":
            return _extreme(c, a, b, greater=greater)
        # PyTorch halves the gradient of a tie.
        return (_extreme(c, a, b, greater=greater) * 0.5) + _extreme(c, b, a, greater=greater) * 0.5

    return apply


RULES["maximum"], RULES["minimum"] = _of_two(greater=True), _of_two(greater=False)


@rule("clamp")
def _clamp(c: Call, x: Any, min: Any = None, max: Any = None) -> Any:
    x = c.operand(x)
    if min is not None and min != -math.inf:
        x = _extreme(c, x, c.operand(min), greater=True)
    return x if max is None or max == math.inf else _extreme(c, x, c.operand(max), greater=False)


RULES["hardtanh"] = lambda c, x, min_val=-1.0, max_val=1.0: nn.clip(var(x), min_val, max_val)


@rule("where")
def _where(c: Call, condition: Any, a: Any, b: Any) -> Variable:
    holds = c.operand(condition, "float32")
    if not isinstance(holds, Variable):
        return c.whole(a if holds else b)
    a, b = c.operand(a), c.operand(b)
    if c.out.kind == "int64" and not isinstance(a, Variable):
        a = value_of(a).var
    return nn.where(holds, a, b)


@rule("index_put")
def _put_where(c: Call, x: Any, indices: Any, values: Any, accumulate: bool = False) -> Variable:
    mask = value_of(indices[0]) if len(indices) == 1 else None
    if not mask or mask.layout.dtype != torch.bool or accumulate or value_of(values).layout.rank:
        raise Error("only `x[mask] = number` is covered")
    ones = (1,) * (c.out.rank - mask.layout.rank)
    return _where(c, mask.viewed(mask.layout.shape + ones, mask.layout.axis), values, x)  # type: ignore[no-any-return]


@rule("_to_copy")
def _convert(c: Call, x: Any, **_: Any) -> Any:
    if not isinstance(x, Value):
        return x
    is_truth = c.out.dtype == torch.bool and x.layout.dtype != torch.bool
    return nn.not_equal(x.data, 0) if is_truth else nn.cast(x.data, c.out.kind)


RULES["clone"] = RULES["alias"] = RULES["lift_fresh_copy"] = lambda c, x, **_: x
RULES["detach"] = lambda c, x: nn.stop_gradient(value_of(x).data)
RULES["copy"] = lambda c, _, x, non_blocking=False: c.whole(x)
RULES["expand"] = lambda c, x, *_, **__: c.whole(x)
RULES["full"] = RULES["full_like"] = lambda c, _, number, **__: c.whole(finite(number))
RULES["empty"] = RULES["empty_strided"] = RULES["empty_permuted"] = lambda c, *_, **__: c.whole(0)
RULES["scalar_tensor"] = lambda c, number, **_: c.whole(number)


@rule("native_dropout")
def _dropout(c: Call, x: Any, p: float, train: bool | None) -> list[Any]:
    return [nn.dropout(var(x), p) if p and train is not False else x, None]


@rule("prelu")
def _prelu(c: Call, x: Value, weight: Any) -> Variable:
    slopes = value_of(weight)
    shape = slopes.layout.shape + (1,) * max(c.out.rank - 2, 0)
    above = nn.relu(x.var)
    return above + (x.var - above) * c.operand(slopes.viewed(shape, None))  # type: ignore[no-any-return]
