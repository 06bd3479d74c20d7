"""Derived variables, which may use each other."""

import graphlib
from collections.abc import Iterable, Iterator, Mapping

from fedjax_ssp.errors import InputError, suggest
from fedjax_ssp.expressions.expression import Expression, column_and_constant, nodes_of
from fedjax_ssp.expressions.syntax import Node, ungrouped


class Variables(Mapping[str, Expression]):
    """Derived variables by their column names. Each comes after those that it uses."""

    def __init__(self, expressions: Mapping[str, Expression]) -> None:
        uses = {name: [*filter(expressions.__contains__, value.columns)] for name, value in expressions.items()}
        try:
            self._expressions = {name: expressions[name] for name in graphlib.TopologicalSorter(uses).static_order()}
        except graphlib.CycleError as error:
            circle = error.args[1]
            raise InputError(
                f"{expressions[circle[0]].source.key}: is defined by itself ({' <- '.join(reversed(circle))[:200]}). "
                "A derived variable needs a name that no column has."
            ) from None
        for expression in self.values():
            self.check(expression)

    def __getitem__(self, name: str) -> Expression:
        return self._expressions[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._expressions)

    def __len__(self) -> int:
        return len(self._expressions)

    def original(self, name: str) -> str:
        """Return the column or variable for which `name` is only another name, or else `name`."""
        while name in self and self[name].type == "column":
            name = self[name].name
        return name

    def levels(self, name: str) -> list[str]:
        """Return the texts of a derived variable. One that holds numbers has none, and nor has a column."""
        name = self.original(name)
        return self[name].levels if name in self else []

    def used_by(self, names: Iterable[str]) -> "Variables":
        """Return the variables that are among these names, or that those need."""
        needed = set(names)
        for name in reversed(self._expressions):
            if name in needed:
                needed.update(self[name].columns)
        return Variables({name: expression for name, expression in self.items() if name in needed})

    def raw_columns(self, names: Iterable[str]) -> list[str]:
        """Return the columns of the file that stand behind these columns and variables."""
        names = list(names)
        read = (column for expression in self.used_by(names).values() for column in expression.columns)
        return [name for name in dict.fromkeys([*names, *read]) if name not in self]

    def raw_tests(self, expressions: Iterable[Expression]) -> Iterator[tuple[Expression, str, Node]]:
        """Yield each test whether a column of the file has some value: its expression, the column and the constant."""
        for expression in expressions:
            for column, constant in (test for node in nodes_of(expression.root) for test in _tests_in(node)):
                if (name := self.original(column.value)) not in self:
                    yield expression, name, constant

    def check(self, expression: Expression, as_number: bool = False) -> None:
        """Refuse a variable of texts in the place of a number, and a comparison with a value that it never has."""
        if as_number or expression.type != "column":
            self._check(expression, expression.root)

    def _check(self, expression: Expression, node: Node) -> None:
        tests = _tests_in(node)
        for column, constant in tests:
            if self.original(column.value) not in self:
                continue
            levels = self.levels(column.value)
            if constant.value not in levels and (levels or constant.kind == "text"):
                hint = suggest(str(constant.value), levels) or (f" It has {', '.join(levels)}." if levels else "")
                raise expression.source.mistake(constant.start, f"{column.value} never has this value.{hint}")
        if node.kind == "column" and self.levels(node.value):
            raise expression.source.mistake(node.start, f"{node.value} holds texts. Compare it with one, by == or in.")
        is_missing = node.kind == "call" and node.value == "missing"
        for part in map(ungrouped, node.parts):
            takes_texts = is_missing or (len(node.parts) == 2 and any(part is column for column, _ in tests))
            if not (part.kind == "column" and takes_texts):
                self._check(expression, part)


def _tests_in(node: Node) -> list[tuple[Node, Node]]:
    """Return the pairs of a column and a constant that a node tests for equality."""
    if node.kind == "membership":
        pairs = [column_and_constant(node.parts[0], "==", choice) for choice in node.parts[1].parts]
    elif node.kind == "comparison":
        pairs = list(map(column_and_constant, node.parts, node.value, node.parts[1:]))
    else:
        pairs = []
    return [pair for pair in pairs if pair]
