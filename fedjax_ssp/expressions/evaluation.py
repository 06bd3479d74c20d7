"""An expression's value in each row. It is written once, in ONNX's operators, which NumPy also carries out.

Every value is a float64. A condition is 0 or 1, and a text is its index among the expression's `levels`. NaN is a
missing value. Infinity is an *undefined* one, as of log(0) or 1 / 0, and whoever uses the row must refuse it.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from fedjax_ssp.expressions.expression import Expression, column_and_constant, levels_of
from fedjax_ssp.expressions.syntax import Node, ungrouped
from fedjax_ssp.expressions.variables import Variables

Values = Any  # an array, or the name of a node of an ONNX graph

_NUMPY: dict[str, Callable[..., np.ndarray]] = {
    **{"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": np.divide, "Pow": np.power, "Neg": np.negative},
    **{"Log": np.log, "Exp": np.exp, "Sqrt": np.sqrt, "Abs": np.abs, "Floor": np.floor},
    **{"Min": np.minimum, "Max": np.maximum, "Where": np.where, "IsNaN": np.isnan, "IsInf": np.isinf},
    **{"Equal": np.equal, "Less": np.less, "LessOrEqual": np.less_equal, "Greater": np.greater},
    **{"GreaterOrEqual": np.greater_equal, "Or": np.logical_or},
}
_ARITHMETIC = {"+": "Add", "-": "Sub", "*": "Mul", "/": "Div"}
_COMPARISONS = {"==": "Equal", "<": "Less", "<=": "LessOrEqual", ">": "Greater", ">=": "GreaterOrEqual"}
_LOGARITHMS = {"log2": math.log(2), "log10": math.log(10)}


class Cells(Protocol):
    """The raw columns, read as an expression needs them."""

    def numbers(self, column: str) -> Values:
        """Return the column's numbers, with NaN for a missing one."""

    def equals(self, column: str, value: str | float) -> Values:
        """Return 1 where the column has this value, 0 where it has another, and NaN where it has none."""

    def is_missing(self, column: str) -> Values:
        """Return booleans."""


def with_numpy(operator: str, *inputs: Values) -> np.ndarray:
    with np.errstate(all="ignore"):
        return _NUMPY[operator](*inputs)


class Evaluator:
    """Computes expressions on some rows. An expression that reads no column gives one number, and no array."""

    def __init__(self, cells: Cells, variables: Variables, apply: Callable[..., Values] = with_numpy) -> None:
        self._cells = cells
        self._variables = variables
        self._apply = apply
        self._known: dict[str, Values] = {}

    def value(self, expression: Expression) -> Values:
        return self._value(expression.root, expression.levels)

    def truth(self, expression: Expression) -> Values:
        """Return a condition's value. A number other than 0 and 1 is undefined."""
        return self._truth(expression.root)

    def variable(self, name: str) -> Values:
        """Return the values of a derived variable, or the numbers in a column."""
        name = self._variables.original(name)
        if name not in self._variables:
            return self._cells.numbers(name)
        if name not in self._known:
            for needed, expression in self._variables.used_by([name]).items():  # in order, so nothing recurses far
                if needed not in self._known and expression.type != "column":
                    self._known[needed] = self.value(expression)
        return self._known[name]

    def _value(self, node: Node, levels: Sequence[str] = ()) -> Values:
        node = ungrouped(node)
        match node.kind:
            case "number":
                return node.value
            case "text":
                return float(levels.index(node.value))
            case "column":
                return self.variable(node.value)
            case "call":
                return self._call(node, levels)
            case "either" | "both":
                return self._joined([self._truth(part) for part in node.parts], float(node.kind == "either"))
            case "denial":
                return self._denied(self._truth(node.parts[0]))
            case "comparison":
                return self._joined(list(map(self._compared, node.parts, node.value, node.parts[1:])), 0.0)
            case "membership":
                subject, choices = node.parts
                is_among = self._joined([self._compared(subject, "==", choice) for choice in choices.parts], 1.0)
                return self._denied(is_among) if node.value else is_among
            case "power":
                return self._arithmetic("Pow", *map(self._value, node.parts))
            case "signed":
                value = self._value(node.parts[0])
                return self._arithmetic("Neg", value) if node.value == ("-",) else value
        total = self._value(node.parts[0])
        for operator, part in zip(node.value, node.parts[1:], strict=True):
            total = self._arithmetic(_ARITHMETIC[operator], total, self._value(part))
        return total

    def _call(self, node: Node, levels: Sequence[str]) -> Values:
        apply, name = self._apply, node.value
        if name == "blank":
            return math.nan
        if name == "missing":
            return self._is_missing(ungrouped(node.parts[0]))
        if name == "if_else":
            condition = self._truth(node.parts[0])
            yes, no = (self._value(part, levels) for part in node.parts[1:])
            return self._unless_unknown(apply("Where", apply("Equal", condition, 1.0), yes, no), condition)
        values = [self._value(part, levels) for part in node.parts]
        if name == "coalesce":
            return functools.reduce(lambda first, other: apply("Where", apply("IsNaN", first), other, first), values)
        if name in ("min", "max"):
            return functools.reduce(functools.partial(self._arithmetic, name.title()), values)
        if name in _LOGARITHMS:
            return apply("Div", self._arithmetic("Log", *values), _LOGARITHMS[name])
        return self._arithmetic(name.title(), *values)

    def _is_missing(self, node: Node) -> Values:
        if node.kind == "column" and (name := self._variables.original(node.value)) not in self._variables:
            return self._number(self._cells.is_missing(name))
        value = self._value(node, levels_of(node))
        return self._apply("Where", self._apply("IsInf", value), math.inf, self._number(self._apply("IsNaN", value)))

    def _compared(self, left: Node, operator: str, right: Node) -> Values:
        if operator == "!=":
            return self._denied(self._compared(left, "==", right))
        if pair := column_and_constant(left, operator, right):
            name, constant = self._variables.original(pair[0].value), pair[1]
            if name not in self._variables:
                return self._cells.equals(name, constant.value)
            sides = [self.variable(name), self._value(constant, self._variables.levels(name))]
        else:
            sides = [self._value(left), self._value(right)]
        return self._unless_unknown(self._number(self._apply(_COMPARISONS[operator], *sides)), *sides)

    def _truth(self, node: Node) -> Values:
        apply, value = self._apply, self._value(node)
        is_truth = apply("Or", apply("Equal", value, 0.0), apply("Equal", value, 1.0))
        return apply("Where", apply("Or", is_truth, apply("IsNaN", value)), value, math.inf)

    def _denied(self, truth: Values) -> Values:
        return self._apply("Abs", self._apply("Sub", 1.0, truth))

    def _joined(self, truths: list[Values], decisive: float) -> Values:
        """Return `or`, which one true part decides, or `and`, which a false one does, whatever the others are."""
        is_decided = self._any([self._apply("Equal", truth, decisive) for truth in truths])
        return self._apply("Where", is_decided, decisive, self._unless_unknown(1 - decisive, *truths))

    def _arithmetic(self, operator: str, *inputs: Values) -> Values:
        apply = self._apply
        result = apply(operator, *inputs)
        is_undefined = apply("Or", apply("IsNaN", result), apply("IsInf", result))
        return self._unless_unknown(apply("Where", is_undefined, math.inf, result), *inputs)

    def _unless_unknown(self, result: Values, *inputs: Values) -> Values:
        """Return `result`, but missing where an input is missing, and otherwise undefined where one is undefined."""
        for test, mark in (("IsInf", math.inf), ("IsNaN", math.nan)):
            result = self._apply("Where", self._any([self._apply(test, value) for value in inputs]), mark, result)
        return result

    def _any(self, booleans: list[Values]) -> Values:
        return functools.reduce(functools.partial(self._apply, "Or"), booleans)

    def _number(self, booleans: Values) -> Values:
        return self._apply("Where", booleans, 1.0, 0.0)
