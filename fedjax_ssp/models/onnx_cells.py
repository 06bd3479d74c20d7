"""Reads a table's raw columns inside an ONNX graph, and derives a model's variables from them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from fedjax_ssp.config import Config
from fedjax_ssp.data.encoding import Encoding
from fedjax_ssp.data.tables.cells import BOOLEANS
from fedjax_ssp.data.tables.expression_cells import rules_of_model
from fedjax_ssp.data.tables.missing import codes_for
from fedjax_ssp.data.tables.schema.column import Column
from fedjax_ssp.data.tables.spelling import MISSING, MISSING_IN_TEXT, is_among, tidied
from fedjax_ssp.data.tables.translation import Translation
from fedjax_ssp.errors import InputError, missing_extra
from fedjax_ssp.expressions.evaluation import Evaluator
from fedjax_ssp.inputs.text import number_or_nan
from fedjax_ssp.models import onnx_patterns as patterns

try:
    from onnx import TensorProto, helper, numpy_helper
except ImportError as error:
    raise missing_extra("--format onnx", "onnx") from error

_NUMBER = r" *[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d\d?)? *"
_UNSEEN = "a level that training did not see"


class Graph:
    """Collects the nodes and constants of an ONNX graph."""

    def __init__(self) -> None:
        self.nodes: list[Any] = []
        self.constants: list[Any] = []

    def __call__(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        """Add a node, and return the name of its output. An input is a name or a constant.

        The names made here contain a space, so they cannot clash with a column's name.
        """
        names = [value if isinstance(value, str) else self._constant(value) for value in inputs]
        self.nodes.append(helper.make_node(operator, names, [output := f"node {len(self.nodes)}"], **attributes))
        return output

    def _constant(self, value: Any) -> str:
        self.constants.append(numpy_helper.from_array(np.asarray(value), name := f"constant {len(self.constants)}"))
        return name

    def as_features(self, values: str) -> str:
        return self("Cast", values, to=TensorProto.FLOAT)


class GraphCells:
    """The graph's inputs, as the `Cells` of expressions and as the model's columns, each of the shape (rows, 1)."""

    def __init__(self, graph: Graph, encoding: Encoding, config: Config, translation: Translation) -> None:
        self._graph, self._translation = graph, translation
        self._rules = rules_of_model(encoding, config)
        features = {column.name: column for column in encoding.tabular.columns or ()}
        self._variables = variables = config.expressions.variables.used_by(features)
        self._evaluator = Evaluator(self, variables, graph)
        self._raw = variables.raw_columns(features)
        if not self._raw:
            raise InputError("--format onnx: the model reads no column, so its graph would have no input")
        self._features = {variables.original(name): column for name, column in features.items()} | features
        tests = variables.raw_tests(variables.values())
        self._words = {name for _, name, constant in tests if constant.kind == "text"}

    @property
    def inputs(self) -> list[Any]:
        inputs = []
        for name, at_site in zip(self._raw, self._translation.at_site(self._raw), strict=True):
            kind = TensorProto.STRING if self._is_text(name) else TensorProto.DOUBLE
            has_unit = name in self._features and name not in self._translation.units
            inputs.append(
                helper.make_tensor_value_info(at_site, kind, ["rows"], self._features[name].unit if has_unit else "")
            )
        return inputs

    def missing_codes(self, name: str) -> list[str]:
        name = self._variables.original(name)
        return [] if name in self._variables else codes_for(self._rules.missing, name)

    def quantity(self, name: str) -> str:
        """Return the numbers of a model's column. One that is unreadable or undefined is infinite."""
        values = self._evaluator.variable(name)
        if self._variables.raw_columns([name]):
            return str(values)
        return self._graph("Expand", values, self._graph("Shape", self._input(self._raw[0])))

    def category(self, column: Column) -> tuple[str, str | None]:
        """Return the cells of a model's column of categories and, if it is computed, the numbers behind them."""
        graph, name = self._graph, self._variables.original(column.name)
        if name not in self._variables:
            return self._texts(name), None
        values = self.quantity(name)
        if levels := self._variables.levels(name):
            codes = {float(place): level for place, level in enumerate(levels)}
        else:
            codes = {number_or_nan(level): level for level in column.categories or ()}
        cells = graph("Where", graph("IsNaN", values), np.array("", object), np.array(_UNSEEN, object))
        for code, level in codes.items():
            cells = graph("Where", graph("Equal", values, code), np.array(level, object), cells)
        return cells, values

    def numbers(self, column: str) -> str:
        graph, missing = self._graph, self.missing_codes(column)
        codes, unit = self._translation.codes.get(column, {}), self._translation.units.get(column)
        values, is_text = self._input(column), self._is_text(column)
        if codes or unit or is_text:
            labels = {label: code for code, label in self._rules.value_labels.get(column, {}).items()}
            values = _converted(
                graph, values, is_text, {**labels, **codes} if is_text else codes, unit or (1.0,), missing
            )
        return graph("Where", is_missing_number(graph, values, missing), np.nan, values) if missing else values

    def equals(self, column: str, value: str | float) -> str:
        graph = self._graph
        text = tidied(value if isinstance(value, str) else repr(value))
        labels = self._rules.value_labels.get(column, {})
        if self._is_text(column):
            cells, text = self._texts(column), labels.get(text, text)
            is_exact = sum(level.lower() == text.lower() for level in self._rules.categories.get(column, ())) > 1
            is_equal = _has_code(graph, cells, text, str if is_exact else str.lower)
            if column not in self._rules.categories:  # yes, true and 1 are one value
                number = BOOLEANS.get(text.lower(), number_or_nan(text))
                is_equal = graph("Or", is_equal, graph("Equal", self.numbers(column), number))
        else:
            text = next((code for code, label in labels.items() if is_among(label, [text])), text)
            if np.isnan(number := BOOLEANS.get(text.lower(), number_or_nan(text))):
                raise InputError(f"--format onnx: {column} holds numbers, but an expression compares it with {text!r}")
            is_equal = graph("Equal", self.numbers(column), number)
        return graph("Where", self.is_missing(column), np.nan, graph("Where", is_equal, 1.0, 0.0))

    def is_missing(self, column: str) -> str:
        if self._holds_words(column):
            return is_missing_text(self._graph, self._texts(column), MISSING_IN_TEXT, self.missing_codes(column))
        return self._graph("IsNaN", self.numbers(column))

    def _holds_words(self, name: str) -> bool:
        if name in self._features:
            return bool(self._features[name].categories)
        return name in self._words or name in self._rules.categories

    def _is_text(self, name: str) -> bool:
        codes = self._translation.codes.get(name, {})
        return self._holds_words(name) or not np.isfinite([*map(number_or_nan, codes)]).all()

    def _input(self, name: str) -> str:
        return self._graph("Unsqueeze", self._translation.at_site([name])[0], [1])

    def _texts(self, name: str) -> str:
        if name in self._translation.units:
            (at_site,) = self._translation.at_site([name])
            raise InputError(f"--format onnx: cannot convert the unit of {at_site}, which holds categories")
        cells = _recoded(self._graph, self._input(name), self._translation.codes.get(name, {}), str.casefold)
        return _recoded(self._graph, cells, self._rules.value_labels.get(name, {}), str)


def matches(graph: Graph, cells: str, alternatives: Iterable[str]) -> str:
    """Return whether each cell matches one of the patterns."""
    return graph("RegexFullMatch", cells, pattern=patterns.whole_cell(alternatives))


def _has_code(graph: Graph, cells: str, code: str, fold: patterns.Fold) -> str:
    return matches(graph, cells, [patterns.category(fold(tidied(code)), fold)])


def _recoded(graph: Graph, cells: str, codes: Mapping[str, str], fold: patterns.Fold) -> str:
    """Return the cells with each code replaced by the category for which it stands."""
    recoded = cells
    for code, category in codes.items():
        recoded = graph("Where", _has_code(graph, cells, code, fold), np.array(category, object), recoded)
    return recoded


def _converted(
    graph: Graph, cells: str, is_text: bool, codes: Mapping[str, str], unit: Sequence[float], missing: Sequence[str]
) -> str:
    """Return the study's numbers for a site's own codes and units. Text that cannot be read becomes infinity."""
    values = cells
    if is_text:
        numbers = graph("Where", graph("RegexFullMatch", cells, pattern=_NUMBER), cells, np.array("inf", object))
        values = graph("Cast", numbers, to=TensorProto.DOUBLE)
    converted = graph("Add", graph("Mul", values, float(unit[0])), float(sum(unit[1:])))
    converted = graph("Where", is_missing_number(graph, values, missing), np.nan, converted)
    if is_text:
        for word, number in BOOLEANS.items():
            converted = graph("Where", _has_code(graph, cells, word, str.lower), number, converted)
        converted = graph("Where", is_missing_text(graph, cells, MISSING, missing), np.nan, converted)
    for code, meaning in codes.items():
        has_code = _has_code(graph, cells, code, str.casefold) if is_text else graph("Equal", values, float(code))
        converted = graph("Where", has_code, BOOLEANS.get(meaning.lower(), number_or_nan(tidied(meaning))), converted)
    return converted


def is_missing_number(graph: Graph, values: str, missing: Sequence[str]) -> str:
    """Return whether each number is NaN, or a code of `data.missing`."""
    is_missing = graph("IsNaN", values)
    for code in filter(np.isfinite, map(number_or_nan, missing)):
        is_missing = graph("Or", is_missing, graph("Equal", values, code))
    return is_missing


def is_missing_text(graph: Graph, cells: str, words: Iterable[str], missing: Sequence[str]) -> str:
    """Return whether each cell is one of the usual words for a missing value, or a code of `data.missing`."""
    usual = [patterns.category(word, str.lower) for word in sorted(words)]
    return matches(graph, cells, [*usual, *map(patterns.missing_code, missing)])
