"""A table's model as an ONNX graph, with the encoding inside, so that it takes the raw columns."""

import json
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from fedjax_ssp.data.cells import BOOLEANS
from fedjax_ssp.data.columns import Column
from fedjax_ssp.data.encoding import Encoding
from fedjax_ssp.data.spelling import MISSING_IN_TEXT, tidied
from fedjax_ssp.data.translation import Translation
from fedjax_ssp.errors import InputError, missing_extra
from fedjax_ssp.models import zoo
from fedjax_ssp.text import number_or_nan

try:
    from onnx import TensorProto, helper, numpy_helper
except ImportError as error:
    raise missing_extra("--format onnx", "onnx") from error

_OPSET, _IR_VERSION = 20, 9  # the first with RegexFullMatch
_SPACE, _NUMBER = r"[\s\p{Z}]", r" *[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d\d?)? *"


class _Graph:
    def __init__(self) -> None:
        self.nodes: list[Any] = []
        self.constants: list[Any] = []

    def __call__(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        """An input is a name or a constant. No column's name has a space."""
        names = [one if isinstance(one, str) else self._constant(one) for one in inputs]
        self.nodes.append(helper.make_node(operator, names, [output := f"node {len(self.nodes)}"], **attributes))
        return output

    def _constant(self, value: Any) -> str:
        self.constants.append(numpy_helper.from_array(np.asarray(value), name := f"constant {len(self.constants)}"))
        return name

    def as_features(self, values: str) -> str:
        return self("Cast", values, to=TensorProto.FLOAT)


def table_model(module: Any, params: dict[str, Any], encoding: Encoding, translation: Translation) -> bytes:
    if not encoding.table or not isinstance(module, zoo.Linear | zoo.MLP):
        raise InputError("--format onnx: is for a linear model or an mlp that was trained on a table")
    output = "probabilities" if encoding.classes else "prediction"
    names = translation.at_site(column.name for column in encoding.table)
    if output in names:
        raise InputError(f"--format onnx: the column {output} has the name of the graph's output")
    graph, constants, features, inputs = _Graph(), dict(encoding.constants), [], []
    for at, (name, column, scaling) in enumerate(zip(names, encoding.table, encoding.scaling_of_columns, strict=True)):
        codes, unit = translation.codes.get(column.name, {}), translation.units.get(column.name)
        is_text = bool(column.categories) or not np.isfinite([*map(number_or_nan, codes)]).all()
        kind = TensorProto.STRING if is_text else TensorProto.DOUBLE
        inputs.append(helper.make_tensor_value_info(name, kind, ["rows"], "" if unit else column.unit))
        cells = graph("Unsqueeze", name, [1])
        if column.categories and unit:
            raise InputError(f"--format onnx: cannot convert the unit of {name}, which holds categories")
        if column.categories:
            features += _categories(graph, _recoded(graph, cells, codes), column, encoding, at in constants)
        else:
            values = _converted(graph, cells, is_text, codes, unit or (1.0,), encoding) if codes or unit else cells
            features += _numbers(graph, values, column, encoding, scaling, constants.get(at))
    x = graph("Concat", *features, axis=1)
    for number in range(len(params)):
        layer = {name: np.asarray(values, np.float32) for name, values in params[f"Dense_{number}"].items()}
        x = graph("Gemm", graph("Relu", x) if number else x, layer["kernel"], layer["bias"])
    if encoding.classes:
        weights = encoding.weights_to_take_out
        x = graph("Softmax", graph("Sub", x, np.log(weights or [1.0]).astype(np.float32)), axis=1)
    else:
        x = graph("Mul", graph("Reshape", x, [-1]), np.asarray(encoding.target_deviation, np.float32))
        x = graph("Add", x, np.asarray(encoding.target_mean, np.float32))
    graph.nodes.append(helper.make_node("Identity", [x], [output]))

    outputs = [
        helper.make_tensor_value_info(output, TensorProto.FLOAT, ["rows", *[encoding.outputs] * bool(encoding.classes)])
    ]
    whole = helper.make_graph(graph.nodes, "table model", inputs, outputs, graph.constants)
    model = helper.make_model(
        whole, producer_name="fedjax-ssp", ir_version=_IR_VERSION, opset_imports=[helper.make_opsetid("", _OPSET)]
    )
    helper.set_model_props(model, {"classes": json.dumps(encoding.classes)} if encoding.classes else {})
    return bytes(model.SerializeToString())


def _matches(graph: _Graph, cells: str, code: str) -> str:
    return graph("RegexFullMatch", cells, pattern=_pattern([tidied(code)], False))


def _recoded(graph: _Graph, cells: str, codes: Mapping[str, str]) -> str:
    """From a site's own categories to the study's."""
    recoded = cells
    for own, theirs in codes.items():
        recoded = graph("Where", _matches(graph, cells, own), np.array(theirs, object), recoded)
    return recoded


def _converted(
    graph: _Graph, cells: str, is_text: bool, codes: Mapping[str, str], unit: Sequence[float], encoding: Encoding
) -> str:
    """From a site's own codes and units to the study's numbers. Text that is no code or number is missing."""
    values = cells
    if is_text:
        is_number = graph("RegexFullMatch", cells, pattern=_NUMBER)
        values = graph("Cast", graph("Where", is_number, cells, np.array("NaN", object)), to=TensorProto.DOUBLE)
    converted = graph("Add", graph("Mul", values, float(unit[0])), float(sum(unit[1:])))
    converted = graph("Where", _is_missing(graph, values, encoding), np.nan, converted)
    for own, theirs in codes.items():
        is_it = _matches(graph, cells, own) if is_text else graph("Equal", values, float(own))
        converted = graph("Where", is_it, BOOLEANS.get(theirs.lower(), number_or_nan(theirs)), converted)
    return converted


def _is_missing(graph: _Graph, values: str, encoding: Encoding) -> str:
    is_missing = graph("IsNaN", values)
    for code in filter(np.isfinite, map(number_or_nan, encoding.missing)):
        is_missing = graph("Or", is_missing, graph("Equal", values, code))
    return is_missing


def _numbers(
    graph: _Graph, values: str, column: Column, encoding: Encoding, scaling: tuple[float, float], constant: float | None
) -> list[str]:
    """In float64, as `compact_rows` does."""
    (mean, deviation), is_missing = map(float, scaling), _is_missing(graph, values, encoding)
    values = graph("Where", is_missing, mean, values if constant is None else constant)
    if column.knots:
        values = graph("Div", graph("Sub", values, column.knots[:-1]), np.diff(column.knots))
        scaled = graph("Clip", graph.as_features(values), np.float32(0), np.float32(1))
    else:
        scaled = graph.as_features(graph("Div", graph("Sub", values, mean), deviation))
    return [scaled, *([graph.as_features(is_missing)] if column.has_gaps else [])]


def _categories(graph: _Graph, cells: str, column: Column, encoding: Encoding, is_constant: bool) -> list[str]:
    """A cell that matches none, as one that training did not see, counts as none of them."""
    levels = column.categories or []
    told_apart = {level.lower() for level in levels if level != level.lower()}
    patterns = [".*" if is_constant else _pattern([level], level.lower() in told_apart) for level in levels]
    patterns += [_pattern([*sorted(MISSING_IN_TEXT), *map(tidied, encoding.missing)], False)] * column.has_gaps
    return [graph.as_features(graph("RegexFullMatch", cells, pattern=pattern)) for pattern in patterns]


def _pattern(words: Iterable[str], case_counts: bool) -> str:
    """For RE2: each word however it is spaced or composed, and a whole number with or without `.0`."""

    def spelled(word: str) -> str:
        if re.fullmatch(r"-?(0|[1-9][0-9]*)", word):
            return rf"\+?{word}([.,]0*)?"
        special = {" ": f"{_SPACE}+"} | ({".": "[.,]"} if np.isfinite(number_or_nan(word)) else {})
        return "".join(
            special.get(one, one if one.isascii() and one.isalnum() else rf"\x{{{ord(one):x}}}") for one in word
        )

    forms = dict.fromkeys(spelled(unicodedata.normalize(form, word)) for word in words for form in ("NFC", "NFD"))
    return f"{'' if case_counts else '(?i)'}{_SPACE}*({'|'.join(forms)}){_SPACE}*"
