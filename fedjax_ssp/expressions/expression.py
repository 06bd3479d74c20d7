"""A checked expression: its functions are known, and its numbers, texts and conditions are where they belong."""

import functools
from collections.abc import Iterator
from typing import Literal, NamedTuple

from fedjax_ssp.errors import suggest
from fedjax_ssp.expressions.syntax import Node, Source, read, ungrouped
from fedjax_ssp.inputs.text import column_name

# A "column" is read as whatever its place needs. A condition also counts as the number 0 or 1.
Type = Literal["number", "condition", "text", "column"]

_MANY = 50
# The fewest and the most arguments.
FUNCTIONS = {
    **dict.fromkeys(("log", "log2", "log10", "exp", "sqrt", "abs", "floor", "missing"), (1, 1)),
    **dict.fromkeys(("min", "max", "coalesce"), (2, _MANY)),
    "if_else": (3, 3),
    "blank": (0, 0),
}
_OTHER_NAMES = {"is.na": "missing", "isna": "missing", "isnull": "missing", "ln": "log", "cond": "if_else"}


class Expression(NamedTuple):
    """A parsed expression."""

    source: Source
    root: Node
    type: Type

    @property
    def text(self) -> str:
        """As it was written."""
        return self.source.written(self.root)

    @property
    def name(self) -> str:
        """The name of the column with its values, if nobody has given it one. For a plain column, that is its own."""
        if self.type == "column":
            return str(ungrouped(self.root).value)
        return column_name(self.text.replace("-", "\N{MINUS SIGN}"))  # or else a - b would be a_b

    @property
    def columns(self) -> list[str]:
        """The columns and derived variables that it reads."""
        return list(dict.fromkeys(node.value for node in nodes_of(self.root) if node.kind == "column"))

    @property
    def levels(self) -> list[str]:
        """The texts that it can give, in the order in which they are written."""
        return levels_of(self.root)


@functools.lru_cache(maxsize=1024)
def parse(key: str, text: str) -> Expression:
    """Return the expression in a config key, or raise an `InputError` with the place of its first mistake."""
    return checked(*read(key, text, "expression"))


def parse_condition(key: str, text: str) -> Expression:
    """Return an expression that is true or false in each row."""
    expression = parse(key, text)
    _require_condition(expression.source, expression.root)
    return expression


def checked(source: Source, node: Node) -> Expression:
    return Expression(source, node, _type_of(source, node))


def nodes_of(node: Node) -> Iterator[Node]:
    yield node
    for part in node.parts:
        yield from nodes_of(part)


def results_of(node: Node) -> Iterator[Node]:
    """Yield the parts of which one becomes the value, such as both branches of `if_else`."""
    node = ungrouped(node)
    if node.kind == "call" and node.value in ("if_else", "coalesce"):
        for part in node.parts[node.value == "if_else" :]:
            yield from results_of(part)
    elif not _is_blank(node):
        yield node


def _is_blank(node: Node) -> bool:
    return node.kind == "call" and node.value == "blank" and not node.parts


def levels_of(node: Node) -> list[str]:
    return list(dict.fromkeys(result.value for result in results_of(node) if result.kind == "text"))


def column_and_constant(left: Node, operator: str, right: Node) -> tuple[Node, Node] | None:
    """Return the two sides of a test whether a column has some value. Such a column need not hold numbers."""
    column, constant = sorted(map(ungrouped, (left, right)), key=lambda side: side.kind != "column")
    is_such = operator in ("==", "!=") and column.kind == "column" and constant.kind in ("number", "text")
    return (column, constant) if is_such else None


def _type_of(source: Source, node: Node) -> Type:
    match node.kind:
        case "number":
            return "number"
        case "text":
            return "text"
        case "column":
            return "column"
        case "group":
            return _type_of(source, node.parts[0])
        case "call":
            return _type_of_call(source, node)
        case "either" | "both" | "denial":
            for part in node.parts:
                _require_condition(source, part)
        case "comparison":
            for left, operator, right in zip(node.parts, node.value, node.parts[1:], strict=False):
                if not column_and_constant(left, operator, right):
                    _require_numbers(source, left, right)
        case "membership":
            subject, choices = node.parts
            for choice in choices.parts:
                if choice.kind not in ("number", "text"):
                    raise source.mistake(choice.start, "a list holds only numbers and 'texts'.")
            if ungrouped(subject).kind != "column":
                _require_numbers(source, subject, *choices.parts)
        case "interaction":
            raise source.mistake(node.parts[0].end, "a colon is for the terms of a formula. To multiply, write *.")
        case _:
            _require_numbers(source, *node.parts)
            return "number"
    return "condition"


def _type_of_call(source: Source, node: Node) -> Type:
    name, arguments = node.value, node.parts
    if name not in FUNCTIONS:
        hint = suggest(_OTHER_NAMES.get(name, name), FUNCTIONS) or f" There are {', '.join(FUNCTIONS)}."
        raise source.mistake(node.start, f"{name[:40]} is no function of an expression.{hint}")
    fewest, most = FUNCTIONS[name]
    if not fewest <= len(arguments) <= most:
        wanted = f"{fewest} to {most} arguments" if most > fewest else f"{most} argument{'s' * (most != 1)}"
        raise source.mistake(node.start, f"{name} takes {wanted}, and has {len(arguments)}.")
    if name == "missing":
        _type_of(source, arguments[0])
        return "condition"
    if name not in ("if_else", "coalesce"):
        _require_numbers(source, *arguments)
        return "number"
    if name == "if_else":
        _require_condition(source, arguments[0])
    given = [part for part in map(ungrouped, arguments[name == "if_else" :]) if not _is_blank(part)]
    types = {_type_of(source, argument) for argument in given}
    if "text" not in types:
        return "condition" if "condition" in types and types <= {"condition", "column"} else "number"
    for result in results_of(node):
        if result.kind != "text":
            raise source.mistake(result.start, f"{name} gives a text elsewhere, so this must be a 'text' or blank().")
    return "text"


def _require_numbers(source: Source, *nodes: Node) -> None:
    for node in nodes:
        if _type_of(source, node) == "text":
            raise source.mistake(node.start, "a number is needed here. A text is compared with a column, by == or in.")


def _require_condition(source: Source, node: Node) -> None:
    if _type_of(source, node) not in ("condition", "column"):
        raise source.mistake(node.start, "something true or false is needed here, such as age >= 18.")
