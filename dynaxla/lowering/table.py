"""The table from ATen ops to the rules that lower them.

A rule is ``rule(op, *arguments)``. It gets the schema's positional arguments with defaults
filled in, and those keyword arguments that it names. Tensors arrive as `hlo.Value`; integers may
be symbolic sizes, and a Python number that changes between calls is a scalar `hlo.Value`.
Results are converted to the traced dtype afterwards, so a rule may return float32 for bfloat16.
To decline a call, a rule uses `errors.require`. A target's own rule may instead return
`NotImplemented`, before it has emitted a check, to leave the call to the portable rule.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from dynaxla import hlo
from dynaxla.compat.operators import Operator, operator_of, overloads
from dynaxla.errors import Unsupported, require
from dynaxla.ir import sizes
from dynaxla.ir.sizes import Dim, Shape
from dynaxla.lowering import half_precision, numerics, promotion

# What these ask for is already in the traced type of the result.
IMPLIED = ("dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking", "implicit")

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True, eq=False)
class Traced:
    """A tensor as torch traced it."""

    dtype: hlo.DType
    shape: Shape
    strides: Shape | None
    offset: Dim
    device: str


@dataclass(frozen=True, eq=False)
class Op:
    """The call being lowered. `dtype` and `shape` are those of its first result."""

    operator: Operator
    results: Sequence[Traced | None]
    operands: Sequence[Traced | None]
    """One for each positional argument; None where that is not a tensor."""
    seed: hlo.Value | None

    @property
    def result(self) -> Traced:
        return next(result for result in self.results if result is not None)

    @property
    def dtype(self) -> hlo.DType:
        return self.result.dtype

    @property
    def shape(self) -> Shape:
        return self.result.shape

    def lower_as(
        self, other: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Traced | None
    ) -> hlo.Value:
        """Compute `result` with the rule of the overload `other`."""
        operator = operator_of(other)
        assert result is not None
        if any(sizes.same(dim, 0) for dim in result.shape):
            return hlo.full(result.shape, 0, result.dtype)
        return apply_rule(Op(operator, [result], (), self.seed), args, kwargs)


@dataclass(frozen=True)
class Rule:
    function: Callable[..., Any]
    keywords: frozenset[str]
    random: bool
    fingerprint: str = ""
    """For a rule from outside the package, a text that changes whenever its code does."""

    def __call__(self, op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if not op.operator.parameters:
            return self.function(op, *args, **kwargs)
        bound = op.operator.bind(args, kwargs)
        positional, keywords = [], {}
        for parameter in op.operator.parameters:
            name, value = parameter.name, bound[parameter.name]
            if not parameter.keyword_only:
                positional.append(value)
            elif name in self.keywords:
                keywords[name] = value
            elif name not in IMPLIED:
                require(value == parameter.default, f"its rule does not take {name}")
        return self.function(op, *positional, **keywords)


PORTABLE = "portable"
RULES: dict[str, Rule] = {}
"""The portable rules, by op."""
USER_RULES: dict[str, Rule] = {}
"""Those from `register_lowering`, which come before any other on every target."""
EVER_REPLACED: set[str] = set()
"""The ops that have had such a rule at any time. One is added before its rule is."""
TABLE: dict[str, dict[str, Rule]] = {PORTABLE: RULES, "user": USER_RULES}
"""All rules, by target and op."""


def rules_for(name: str, target: str) -> list[Rule]:
    """The user's rule, the target's own and the portable one, as far as they exist."""
    tables = [TABLE.get(key, {}) for key in dict.fromkeys(["user", target, PORTABLE])]
    return [table[name] for table in tables if name in table]


def ops_with_rules(target: str) -> set[str]:
    return {*RULES, *USER_RULES, *TABLE.get(target, ())}


def fingerprints() -> dict[tuple[str, str], str]:
    """Those of the rules from outside the package, by op and target."""
    return {
        (name, target): found.fingerprint
        for target, table in TABLE.items()
        for name, found in table.items()
        if found.fingerprint
    }


def apply_rule(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    for found in rules_for(op.operator.name, hlo.builder().target):
        if (result := found(op, args, kwargs)) is not NotImplemented:
            return result
    raise Unsupported(f"{op.operator.name} has no rule for such operands")


def _register(ops: Sequence[Any], new: Rule, target: str) -> None:
    table = TABLE.setdefault(target, {})
    for overload in (overload for op in ops for overload in overloads(op)):
        name = overload if isinstance(overload, str) else operator_of(overload).name
        if name in table:
            raise ValueError(f"{name} has two {target} rules")
        table[name] = new


def _keywords(function: Callable[..., Any]) -> frozenset[str]:
    return frozenset(inspect.getfullargspec(function).kwonlyargs)


def rule(
    *ops: Any, random: bool = False, target: str = PORTABLE, fingerprint: str = ""
) -> Callable[[Function], Function]:
    """Lower `ops`: overloads, names, or packets, which stand for their functional overloads.

    A `random` rule finds a fresh int64 scalar in ``op.seed`` on each call. The cache key covers
    this package's source; a rule from anywhere else must bring a `fingerprint`.
    """

    def register(function: Function) -> Function:
        module = getattr(function, "func", function).__module__
        if not fingerprint and module.partition(".")[0] != "dynaxla":
            raise ValueError(f"a rule from {module} needs a fingerprint for the cache key")
        _register(ops, Rule(function, _keywords(function), random, fingerprint), target)
        return function

    return register


def _to_compute(op: Op, parameter: str, x: hlo.Operand) -> hlo.Value:
    name, is_tensor = op.operator.packet, isinstance(x, hlo.Value) and not x.weak
    has_axes = isinstance(x, hlo.Value) and x.ndim
    if has_axes or half_precision.rounds_number(name, parameter, op.result.device, is_tensor):
        return promotion.rounded(x, op.dtype)
    return promotion.cast(x, op.dtype.widened)


def pointwise(
    *ops: Any,
    computes_in: Literal["result", "operands", "bool"] = "result",
    floats_only: bool = False,
    target: str = PORTABLE,
) -> Callable[[Function], Function]:
    """Lower `ops` with a function of the arguments alone, all tensors and Scalars in one dtype.

    That is the result's dtype, with float32 for the narrow floats; or the operands' common
    dtype, as for a comparison; or bool. With `floats_only`, other results are left to ATen.
    Where eager rounds a step to half precision, the function takes the keyword `rounded` to do so.
    """

    def register(function: Function) -> Function:
        # `alpha` is a keyword of some overloads, and positional in others.
        names = _keywords(function).union(inspect.getfullargspec(function).args)

        @functools.wraps(function)
        def promoted(op: Op, *args: Any, **kwargs: Any) -> hlo.Value:
            require(op.dtype.is_float or not floats_only, "its operands are not real floats")
            is_operand = {p.name: p.is_operand for p in op.operator.parameters}
            given = dict(zip(is_operand, args, strict=False)) | kwargs
            operands = {k: v for k, v in given.items() if is_operand[k] and v is not None}
            if computes_in == "result":
                for parameter in op.operator.parameters:
                    if parameter.is_range_checked and parameter.name in operands:
                        promotion.require_in_range(operands[parameter.name], op.dtype)
                given |= {k: _to_compute(op, k, v) for k, v in operands.items()}
            else:
                dtype = hlo.pred if computes_in == "bool" else promotion.common(*operands.values())
                given |= {k: promotion.cast(v, dtype) for k, v in operands.items()}
            positional = list(given.values())[: len(args)]
            keywords = {name: given[name] for name in kwargs}
            if "rounded" in names:
                keywords["rounded"] = functools.partial(promotion.rounded, dtype=op.dtype)
            result = function(*positional, **keywords)
            if result is NotImplemented:
                return result
            return hlo.broadcast_to(numerics.opaque(result), op.shape)

        _register(ops, Rule(promoted, names, random=False), target)
        return function

    return register
