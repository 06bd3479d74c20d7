"""How devices with files of their own agree on columns, labels and scaling, without showing an example."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fedjax_ssp.config import DataConfig
from fedjax_ssp.data.checks.codings import shared_value_labels
from fedjax_ssp.data.checks.differences import log_differences
from fedjax_ssp.data.checks.mismatches import kind_mismatches, layout_mismatches, value_mismatches
from fedjax_ssp.data.dataset import Dataset, Examples, FileInfo, LabelInfo, TableInfo, TextInfo
from fedjax_ssp.data.device_flows import SummaryFlows
from fedjax_ssp.data.encoding import Encoding, pooled, with_columns, with_scaling, with_target_scaling
from fedjax_ssp.data.federated import FederatedData, find_encoding
from fedjax_ssp.data.labels import class_weights, has_an_order
from fedjax_ssp.data.rules import Rules
from fedjax_ssp.data.tables.config_lines import config_line
from fedjax_ssp.data.tables.schema.column import is_constant
from fedjax_ssp.data.tables.schema.file_summary import Summary
from fedjax_ssp.data.tables.schema.public import PublicSchema
from fedjax_ssp.data.tables.schema.question import COLUMNS, KnownColumns
from fedjax_ssp.data.tables.schema.shared_labels import in_shared_labels, require_matching_levels
from fedjax_ssp.errors import InputError
from fedjax_ssp.inputs.text import column_names


def agree(
    summaries: Mapping[str, Summary],
    config: DataConfig,
    declared: PublicSchema | None = None,
    kept: Mapping[str, Any] | None = None,
    needs_means: bool = True,
) -> tuple[Dataset, FederatedData]:
    """Return stand-ins for the devices' data, with its shapes, sizes and encoding but with blank examples.

    `summaries` is keyed by how messages name each file, and `kept` are fields that the encoding must have.
    """
    kept = kept or {}
    if kept.get("rules", Rules()).obeys_declarations:
        require_matching_levels(summaries, config)
        summaries = in_shared_labels(summaries)
    files = list(summaries.values())
    stand_in = _stand_in(files, config, kept.get("rules", Rules()))
    if stand_in.rules.obeys_declarations:
        require_event_codes([file.event_codes for file in files], config)
    if stand_in.rules.reads_literally:
        encoding = Encoding.from_fields(kept)
    elif problems := layout_mismatches(summaries) or kind_mismatches(summaries) or value_mismatches(summaries, config):
        raise InputError("\n".join(f"{name}: {problem}" for name, problem in problems.items()))
    else:
        encoding = _with_classes(files, stand_in, config, declared, kept)
        encoding = _with_inputs(encoding, summaries, config, declared, needs_means)
        encoding = _with_label_scaling(encoding, files, config, declared).with_fields(**kept)

    x = np.resize(stand_in.train.x, (len(stand_in.train.y), *encoding.input_shape))
    blank = Examples(encoding.store(x), encoding.encode_labels(stand_in.train.y, {}))
    examples = sum(file.examples for file in files)
    evaluated = sum(file.evaluated_examples for file in files)
    is_held_out = files[0].test_is_held_out
    data = FederatedData(
        *blank[:2], np.arange(0), _sizes(files), blank, None, encoding, is_held_out, examples, evaluated
    )
    return stand_in, replace(
        data,
        life_tables=[file.life_table for file in files if file.life_table],
        unlabelled=sum(file.unlabelled for file in files),
        flows=SummaryFlows(lambda: summaries, config, encoding.lack_of_label),
        rounding=max(file.rounding for file in files),
    )


def require_event_codes(found: Sequence[list[str] | None], config: DataConfig) -> None:
    """Refuse a code that no device has, since the rows that were meant would count as censored."""
    present = {code for codes in found for code in codes or ()}
    absent = [code for code in config.positive if code not in present]
    if absent and None not in found:
        raise InputError(f"data.positive: no row of any site has the label {absent[0]!r}")


def _sizes(files: list[Summary]) -> np.ndarray:
    return np.array([file.training_examples for file in files])


def _stand_in(files: list[Summary], config: DataConfig, rules: Rules) -> Dataset:
    """Return a few blank examples, which have each of the devices' labels."""
    first = files[0]
    if any(file.labels is None for file in files):
        labels = np.zeros(1)
    else:
        labels = np.unique(np.concatenate([np.asarray(file.labels) for file in files]))
    y = np.resize(labels, (max(len(labels), 4), *first.label_shape))
    numbers = {label: number for file in files for label, number in file.label_numbers.items()}
    label_rows = Counter[Any]()
    for file in files:
        # Declared classes have no counts, and the later one is positive.
        label_rows.update(dict(zip(file.labels or (), file.label_counts or range(len(labels), 0, -1), strict=False)))
    return Dataset(
        Examples(np.full((len(y), *first.input_shape), _blank_input(files)), y),
        origin="the devices' files",
        form=first.form,
        group_column=", ".join(sorted({file.group_column for file in files if file.group_column})) or None,
        tabular=TableInfo(
            names=first.columns,
            header=column_names(config.columns) or None,
            value_labels=shared_value_labels([file.value_labels or {} for file in files]),
            units={name: unit for file in files if file.table for name, unit in (file.table.units or {}).items()},
        ),
        text=TextInfo(
            column=first.text_column,
            alphabet=first.alphabet and "".join(sorted(set().union(*(file.alphabet or "" for file in files)))),
            vocabulary=first.vocabulary,
            lines_left_out=dict(sum((Counter(file.lines_left_out) for file in files), Counter[str]())),
        ),
        labels=LabelInfo(numbers=numbers if all(file.label_numbers for file in files) else {}, rows=dict(label_rows)),
        files=FileInfo(stand_in_for=[file.digest for file in files]),
        rules=rules,
    )


def _blank_input(files: list[Summary]) -> np.generic:
    """Return a value of the inputs' type. For tokens it is the highest code, from which their number follows."""
    tokens = [file.tokens or 0 for file in files]
    if files[0].pixels:
        return np.uint8(0)
    if all(tokens) or files[0].alphabet:
        return np.int32(max(*tokens, 1) - 1)
    return np.float32(0)


def _refuse_undecided_positive(files: list[Summary], stand_in: Dataset) -> None:
    """Refuse two classes whose rounded counts do not show which is the rarer, and so the positive one."""
    rows = stand_in.labels.rows
    if len(rows) != 2 or has_an_order(list(rows)) or stand_in.labels.numbers:
        return
    doubt = sum(2 * (file.rounding // 2) for file in files)
    if doubt and max(rows.values()) - min(rows.values()) <= doubt:
        line = config_line("data.positive", [str(min(rows, key=rows.__getitem__))])
        raise InputError(
            f"data.positive: the two classes are about equally common. Name the positive one, as in {line}"
        )


def _with_classes(
    files: list[Summary], stand_in: Dataset, config: DataConfig, declared: PublicSchema | None, kept: Mapping[str, Any]
) -> Encoding:
    """Return an encoding that has the task and its classes, and no scaling yet."""
    if any(file.labels is None for file in files):
        task = "regression"
    else:
        task = "next_token" if config.task == "next_token" else "classification"
    if task == "classification" and not config.positive and not declared and "classes" not in kept:
        _refuse_undecided_positive(files, stand_in)
    keys = config.model_copy(update={"task": task, "pixels": files[0].pixels})
    encoding = find_encoding(stand_in, keys, own_loss=False)
    if task == "classification" and len(labels := np.unique(stand_in.train.y).tolist()) == 1:
        raise InputError(f"{stand_in.origin}: every row has the label {labels[0]!r}, so there is nothing to learn")
    return replace(encoding, classes=kept.get("classes", encoding.classes))


def _with_inputs(
    encoding: Encoding,
    summaries: Mapping[str, Summary],
    config: DataConfig,
    declared: PublicSchema | None,
    needs_means: bool,
) -> Encoding:
    """Add a table's columns, or the scaling of any other inputs."""
    files = list(summaries.values())
    first = files[0]
    tables = {name: summary.table for name, summary in summaries.items() if summary.table}
    if declared and first.table:
        left_out = {name: reason for table in tables.values() for name, reason in table.left_out.items()}
        return with_columns(
            encoding, declared.agreement(first.table.columns, left_out, config.standardise is not False)
        )
    if tables:
        categories = dict.fromkeys(column_names([*config.categories, *config.levels]), ())
        agreed = COLUMNS.combine(tables, KnownColumns(categories, config.bins, needs_means))
        log_differences(tables, config)
        return with_columns(encoding, agreed)
    if first.mean_and_variance is None:
        return encoding
    mean, variance = pooled(np.array([file.mean_and_variance for file in files]), _sizes(files))
    is_flat = len(first.input_shape) == 1 and not first.pixels
    constants = [(at, float(mean[at])) for at in np.flatnonzero(is_constant(mean, variance) & is_flat).tolist()]
    return with_scaling(encoding, mean, variance).with_fields(constants=constants)


def _with_label_scaling(
    encoding: Encoding, files: list[Summary], config: DataConfig, declared: PublicSchema | None
) -> Encoding:
    """Add the classes' weights, or the scaling of a regression's targets."""
    if config.class_weights:
        examples = np.zeros(encoding.outputs)
        for file in files:
            np.add.at(examples, encoding.encode_labels(np.asarray(file.labels), {}), file.label_counts or 0)
        encoding = encoding.with_fields(class_weights=class_weights(config.class_weights, encoding.classes, examples))
    if not any(file.target_mean_and_variance for file in files):
        return encoding
    if declared:
        return with_target_scaling(encoding, *declared.target_moments())
    moments = np.broadcast_arrays(*(np.transpose(_target_moments(file)) for file in files))
    return with_target_scaling(encoding, *pooled(np.array([part.T for part in moments]), _sizes(files)))


def _target_moments(summary: Summary) -> tuple[Any, Any]:
    """Return the targets' mean and variance. A device with only whole numbers has disclosed them as classes instead."""
    if summary.target_mean_and_variance:
        return summary.target_mean_and_variance
    targets = np.array([summary.label_numbers.get(label, label) for label in summary.labels or [0]], float)
    return targets.mean(), targets.var()
