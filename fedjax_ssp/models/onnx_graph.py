"""A table's model as an ONNX graph, with the encoding inside, so that it takes the raw columns."""

import json
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from fedjax_ssp.config import Config
from fedjax_ssp.data.encoding import Encoding
from fedjax_ssp.data.rules import Rules
from fedjax_ssp.data.tables.formats.table import MAX_NAME_LENGTH
from fedjax_ssp.data.tables.schema.column import Column
from fedjax_ssp.data.tables.spelling import MISSING_IN_TEXT
from fedjax_ssp.data.tables.translation import Translation
from fedjax_ssp.errors import InputError, missing_extra
from fedjax_ssp.models import onnx_patterns as patterns
from fedjax_ssp.models import zoo
from fedjax_ssp.models.families import Family
from fedjax_ssp.models.formula import LAYER, FormulaModel
from fedjax_ssp.models.onnx_cells import Graph, GraphCells, is_missing_text, matches

try:
    from onnx import TensorProto, helper
except ImportError as error:
    raise missing_extra("--format onnx", "onnx") from error

_OPSET, _IR_VERSION = 20, 9  # the first with RegexFullMatch


def _outputs(graph: Graph, features: str, module: Any, params: dict[str, Any]) -> str:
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
    module: Any, params: dict[str, Any], encoding: Encoding, family: Family, translation: Translation, config: Config
) -> bytes:
    """Return the ONNX file of a built-in model of a table. It has one input for each raw column."""
    if not encoding.tabular.columns or not isinstance(module, zoo.Linear | zoo.MLP | zoo.TableModel | FormulaModel):
        raise InputError("--format onnx: is for a linear, mlp or table model that was trained on a table")
    output = "probabilities" if encoding.classes else "prediction"
    graph, constants = Graph(), dict(encoding.arrays.constants)
    cells = GraphCells(graph, encoding, config, translation)
    inputs = cells.inputs
    if not inputs:
        raise InputError("--format onnx: this model takes no column, and predicts the same for every row")
    if any(column.name == output for column in inputs):
        raise InputError(f"--format onnx: the column {output} has the name of the graph's output")
    features, unreadable = [], []
    for at, (column, scaling) in enumerate(zip(encoding.tabular.columns, encoding.scaling_of_columns, strict=True)):
        if column.categories:
            texts, values = cells.category(column)
            missing = cells.missing_codes(column.name)
            features += _categories(graph, texts, column, missing, encoding.rules, constants.get(at))
        else:
            values = cells.quantity(column.name)
            features += _numbers(graph, values, column, scaling, constants.get(at))
        if values:
            unreadable.append(_is_unreadable(graph, values))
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


def _is_unreadable(graph: Graph, values: str) -> str:
    """Return whether each number is too large for float32."""
    return graph("Greater", graph("Abs", values), float(np.finfo(np.float32).max))


def _numbers(
    graph: Graph, values: str, column: Column, scaling: tuple[float, float], constant: float | None
) -> list[str]:
    """Return the features of a column of numbers. They are scaled in float64, as in `compact_rows`."""
    (mean, deviation), is_missing = map(float, scaling), graph("IsNaN", values)
    values = graph("Where", is_missing, mean, values if constant is None else constant)
    if column.knots:
        values = graph("Div", graph("Sub", values, column.knots[:-1]), np.diff(column.knots))
        scaled = graph("Clip", graph.as_features(values), np.float32(0), np.float32(1))
    else:
        scaled = graph.as_features(graph("Div", graph("Sub", values, mean), deviation))
    return [scaled, graph.as_features(is_missing)] if column.has_gaps else [scaled]


def _categories(
    graph: Graph, cells: str, column: Column, missing: Sequence[str], rules: Rules, constant: float | None
) -> list[str]:
    """Return a feature for each level. A cell that training did not see counts as none of them."""
    levels = column.categories or []
    if any(len(level) >= MAX_NAME_LENGTH - 1 for level in levels):
        raise InputError(f"--format onnx: {column.name} has a category of {MAX_NAME_LENGTH - 1} characters or more")
    case_sensitive = {level.lower() for level in levels if level != level.lower()}
    is_missing = is_missing_text(graph, cells, MISSING_IN_TEXT, missing)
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
        features.append(graph("And", is_given, matches(graph, cells, [pattern])))
    if column.has_gaps:
        features.append(is_missing)
    return [graph.as_features(feature) for feature in features]
