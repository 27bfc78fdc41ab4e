"""The rule for each ATen op."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from cleave._core import Variable
from cleave.torch._program.values import Layout, Value, aligned, spread, value_of


@dataclass(frozen=True)
class Call:
    """What a rule knows besides the op's arguments."""

    outs: list[Layout]
    samples: Variable  # [None] of ones

    @property
    def out(self) -> Layout:
        return self.outs[0]

    def operand(self, x: Any, kind: str | None = None) -> Any:
        return aligned(x, self.out, kind or self.out.kind)

    def whole(self, x: Any, layout: Layout | None = None) -> Variable:
        """`x`, broadcast to that layout or the result's."""
        layout = layout or self.out
        own = aligned(x, layout, layout.kind)
        if not isinstance(own, Variable):
            own = value_of(own).var
        return spread(own, layout, self.samples)


# A rule gives a variable with the elements of the result, a Value, or a list of either.
Rule = Callable[..., Any]
RULES: dict[str, Rule] = {}


def rule(*ops: str) -> Callable[[Rule], Rule]:
    """An op is named without its overload, unless that has a rule of its own."""

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(ops, function))
        return function

    return register


def var(x: Value | Any) -> Variable:
    return value_of(x).var
