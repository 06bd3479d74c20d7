"""A table's model as an ONNX graph, with the encoding inside, so that it takes the raw columns."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from fedjax_ssp.data.encoding import Encoding
from fedjax_ssp.data.rules import Rules
from fedjax_ssp.data.tables.cells import BOOLEANS
from fedjax_ssp.data.tables.formats.table import MAX_NAME_LENGTH
from fedjax_ssp.data.tables.missing import codes_for
from fedjax_ssp.data.tables.schema.column import Column
from fedjax_ssp.data.tables.spelling import MISSING, MISSING_IN_TEXT, tidied
from fedjax_ssp.data.tables.translation import Translation
from fedjax_ssp.errors import InputError, missing_extra
from fedjax_ssp.inputs.text import number_or_nan
from fedjax_ssp.models import onnx_patterns as patterns
from fedjax_ssp.models import zoo
from fedjax_ssp.models.families import Family
from fedjax_ssp.models.formula import LAYER, FormulaModel

try:
    from onnx import TensorProto, helper, numpy_helper
except ImportError as error:
    raise missing_extra("--format onnx", "onnx") from error

_OPSET, _IR_VERSION = 20, 9  # the first with RegexFullMatch
_NUMBER = r" *[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d\d?)? *"


class _Graph:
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


def _outputs(graph: _Graph, features: str, module: Any, params: dict[str, Any]) -> str:
    """Add the module's layers, and return the name of their output."""
    if isinstance(module, FormulaModel):
        return graph("Gemm", module.products.values(graph, features), params[LAYER]["kernel"], params[LAYER]["bias"])
    x = features
    for number in range(sum(name.startswith("Dense_") for name in params)):
        layer = params[f"Dense_{number}"]
        weights = [layer[name] for name in ("kernel", "bias") if name in layer]
        x = graph("Gemm", graph("Relu", x) if number else x, *weights)
    if not isinstance(module, zoo.TableModel):
        return x
    weighted = graph("Gemm", features, params[module.LINEAR]["kernel"], x)
    return graph("Add", graph("Div", weighted, np.float32(module.SCALE)), module.SCALE * params["bias"])


def table_model(
    module: Any, params: dict[str, Any], encoding: Encoding, family: Family, translation: Translation
) -> bytes:
    """Return the ONNX file of a built-in model of a table. It has one input for each column."""
    if not encoding.tabular.columns or not isinstance(module, zoo.Linear | zoo.MLP | zoo.TableModel | FormulaModel):
        raise InputError("--format onnx: is for a linear, mlp or table model that was trained on a table")
    output = "probabilities" if encoding.classes else "prediction"
    names = translation.at_site(column.name for column in encoding.tabular.columns)
    if output in names:
        raise InputError(f"--format onnx: the column {output} has the name of the graph's output")
    graph, constants = _Graph(), dict(encoding.arrays.constants)
    features, inputs, unreadable = [], [], []
    for at, (name, column, scaling) in enumerate(
        zip(names, encoding.tabular.columns, encoding.scaling_of_columns, strict=True)
    ):
        codes, unit = translation.codes.get(column.name, {}), translation.units.get(column.name)
        missing = codes_for(encoding.tabular.missing, column.name)
        is_text = bool(column.categories) or not np.isfinite([*map(number_or_nan, codes)]).all()
        kind = TensorProto.STRING if is_text else TensorProto.DOUBLE
        inputs.append(helper.make_tensor_value_info(name, kind, ["rows"], "" if unit else column.unit))
        cells = graph("Unsqueeze", name, [1])
        if column.categories and unit:
            raise InputError(f"--format onnx: cannot convert the unit of {name}, which holds categories")
        if column.categories:
            cells = _recoded(graph, cells, codes, str.casefold)
            cells = _recoded(graph, cells, encoding.tabular.value_labels.get(column.name, {}), str)
            features += _categories(graph, cells, column, missing, encoding.rules, constants.get(at))
        else:
            values = _converted(graph, cells, is_text, codes, unit or (1.0,), missing) if codes or unit else cells
            unreadable.append(_is_unreadable(graph, values))
            features += _numbers(graph, values, column, missing, scaling, constants.get(at))
    x = graph("Concat", *features, axis=1)
    x = _outputs(graph, x, module, jax.tree.map(lambda leaf: np.asarray(leaf, np.float32), params))
    for is_unreadable in unreadable:  # `predict` refuses such a row, which a graph cannot do
        x = graph("Where", is_unreadable, np.float32("nan"), x)
    if encoding.classes:
        weights = encoding.class_weight_correction
        x = graph("Sub", x, np.log(weights or [1.0]).astype(np.float32))
    else:
        x = graph("Mul", graph("Reshape", x, [-1]), np.asarray(encoding.labels.deviation, np.float32))
        x = graph("Add", x, np.asarray(encoding.labels.mean, np.float32))
    graph.nodes.append(helper.make_node(family.onnx_inverse_link, [x], [output]))

    shape: list[str | int] = ["rows", encoding.outputs] if encoding.classes else ["rows"]
    outputs = [helper.make_tensor_value_info(output, TensorProto.FLOAT, shape)]
    whole = helper.make_graph(graph.nodes, "table model", inputs, outputs, graph.constants)
    model = helper.make_model(
        whole, producer_name="fedjax-ssp", ir_version=_IR_VERSION, opset_imports=[helper.make_opsetid("", _OPSET)]
    )
    helper.set_model_props(model, {"classes": json.dumps(encoding.classes)} if encoding.classes else {})
    return bytes(model.SerializeToString())


def _matches(graph: _Graph, cells: str, alternatives: Iterable[str]) -> str:
    """Return whether each cell matches one of the patterns."""
    return graph("RegexFullMatch", cells, pattern=patterns.whole_cell(alternatives))


def _has_code(graph: _Graph, cells: str, code: str, fold: patterns.Fold) -> str:
    return _matches(graph, cells, [patterns.category(fold(tidied(code)), fold)])


def _recoded(graph: _Graph, cells: str, codes: Mapping[str, str], fold: patterns.Fold) -> str:
    """Return the cells with each code replaced by the category for which it stands."""
    recoded = cells
    for code, category in codes.items():
        recoded = graph("Where", _has_code(graph, cells, code, fold), np.array(category, object), recoded)
    return recoded


def _converted(
    graph: _Graph, cells: str, is_text: bool, codes: Mapping[str, str], unit: Sequence[float], missing: Sequence[str]
) -> str:
    """Return the study's numbers for a site's own codes and units. Text that cannot be read becomes infinity."""
    values = cells
    if is_text:
        numbers = graph("Where", graph("RegexFullMatch", cells, pattern=_NUMBER), cells, np.array("inf", object))
        values = graph("Cast", numbers, to=TensorProto.DOUBLE)
    converted = graph("Add", graph("Mul", values, float(unit[0])), float(sum(unit[1:])))
    converted = graph("Where", _is_missing(graph, values, missing), np.nan, converted)
    if is_text:
        for word, number in BOOLEANS.items():
            converted = graph("Where", _has_code(graph, cells, word, str.lower), number, converted)
        converted = graph("Where", _is_missing_text(graph, cells, MISSING, missing), np.nan, converted)
    for code, meaning in codes.items():
        has_code = _has_code(graph, cells, code, str.casefold) if is_text else graph("Equal", values, float(code))
        converted = graph("Where", has_code, BOOLEANS.get(meaning.lower(), number_or_nan(tidied(meaning))), converted)
    return converted


def _is_unreadable(graph: _Graph, values: str) -> str:
    """Return whether each number is too large for float32."""
    return graph("Greater", graph("Abs", values), float(np.finfo(np.float32).max))


def _is_missing(graph: _Graph, values: str, missing: Sequence[str]) -> str:
    """Return whether each number is NaN, or a code of `data.missing`."""
    is_missing = graph("IsNaN", values)
    for code in filter(np.isfinite, map(number_or_nan, missing)):
        is_missing = graph("Or", is_missing, graph("Equal", values, code))
    return is_missing


def _is_missing_text(graph: _Graph, cells: str, words: Iterable[str], missing: Sequence[str]) -> str:
    """Return whether each cell is one of the usual words for a missing value, or a code of `data.missing`."""
    usual = [patterns.category(word, str.lower) for word in sorted(words)]
    return _matches(graph, cells, [*usual, *map(patterns.missing_code, missing)])


def _numbers(
    graph: _Graph,
    values: str,
    column: Column,
    missing: Sequence[str],
    scaling: tuple[float, float],
    constant: float | None,
) -> list[str]:
    """Return the features of a column of numbers. They are scaled in float64, as in `compact_rows`."""
    (mean, deviation), is_missing = map(float, scaling), _is_missing(graph, values, missing)
    values = graph("Where", is_missing, mean, values if constant is None else constant)
    if column.knots:
        values = graph("Div", graph("Sub", values, column.knots[:-1]), np.diff(column.knots))
        scaled = graph("Clip", graph.as_features(values), np.float32(0), np.float32(1))
    else:
        scaled = graph.as_features(graph("Div", graph("Sub", values, mean), deviation))
    return [scaled, graph.as_features(is_missing)] if column.has_gaps else [scaled]


def _categories(
    graph: _Graph, cells: str, column: Column, missing: Sequence[str], rules: Rules, constant: float | None
) -> list[str]:
    """Return a feature for each level. A cell that training did not see counts as none of them."""
    levels = column.categories or []
    if any(len(level) >= MAX_NAME_LENGTH - 1 for level in levels):
        raise InputError(f"--format onnx: {column.name} has a category of {MAX_NAME_LENGTH - 1} characters or more")
    case_sensitive = {level.lower() for level in levels if level != level.lower()}
    is_missing = _is_missing_text(graph, cells, MISSING_IN_TEXT, missing)
    is_given = graph("Not", is_missing)
    features = []
    for place, level in enumerate(levels):
        if constant is not None:  # any cell is read as the only level that training saw
            is_read = is_given if column.has_gaps else graph("Or", is_given, is_missing)
            features.append(graph("And", is_read, np.array(place == constant)))
            continue
        if rules.reads_literally:
            pattern = patterns.literal_category(level)
        else:
            pattern = patterns.category(level, str if level.lower() in case_sensitive else str.lower)
        features.append(graph("And", is_given, _matches(graph, cells, [pattern])))
    if column.has_gaps:
        features.append(is_missing)
    return [graph.as_features(feature) for feature in features]
