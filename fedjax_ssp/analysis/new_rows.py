"""Reads labelled rows for a model that exists already."""

import logging
from dataclasses import replace

import numpy as np

from fedjax_ssp.config import Config
from fedjax_ssp.data.checks.codings import are_of_two_kinds
from fedjax_ssp.data.checks.differences import is_in_another_unit
from fedjax_ssp.data.dataset import Dataset, Reading, TableInfo
from fedjax_ssp.data.encoding import Encoding
from fedjax_ssp.data.flow import by_criterion, total_ineligible
from fedjax_ssp.data.sources.frames import Frames
from fedjax_ssp.data.sources.load import for_model, read_data
from fedjax_ssp.data.tables.config_lines import config_line
from fedjax_ssp.data.tables.consent import Consent
from fedjax_ssp.data.tables.schema.column import Column
from fedjax_ssp.data.tables.spelling import is_among
from fedjax_ssp.errors import Declined, InputError
from fedjax_ssp.inputs.text import column_names
from fedjax_ssp.models.trained import TrainedModel

_log = logging.getLogger(__name__)


def read_for(
    model: TrainedModel, given: Dataset | Frames | None, config: Config, consent: Consent | None = None
) -> tuple[Dataset, dict[str, int]]:
    """Return the rows to score, and the number of the others by reason. Of data with a test part, that is scored."""
    encoding = model._encoding
    translation = consent.translation if consent else model._translation
    how = Reading(consent, encoding.rules.reads_literally and not consent, translation, model=encoding)
    data = for_model(read_data(given, config, how), config)
    left_out = by_criterion(config.data.where, total_ineligible(data.excluded)) | {
        encoding.lack_of_label: data.unlabelled,
        "not in the test part": 0 if data.test is None else len(data.train.y),
    }
    left_out |= data.text.lines_left_out
    data = data if data.test is None else replace(data, train=data.test, test=None)
    if bool(encoding.tabular.columns) != data.is_table:
        raise InputError(f"{data.origin}: the model takes {'a table' if encoding.tabular.columns else 'no table'}")
    if encoding.tabular.columns:
        _require_columns(data, encoding)
        accepted = column_names([*config.data.accept_differences, *model._config.data.accept_differences])
        _require_same_units(data, encoding, accepted)
    elif not data.reader and not encoding.text.column:
        data = replace(
            data, train=data.train._replace(x=data.train.x if encoding.arrays.layout else model._raw(data.train.x))
        )
    if encoding.classes:
        _require_labels(data, encoding)
    return data, {reason: rows for reason, rows in left_out.items() if rows}


def _require_columns(data: Dataset, encoding: Encoding) -> None:
    """Refuse a table that lacks one of the model's columns, or that has it in another form."""
    table = data.tabular
    places = {name: place for place, name in enumerate(table.names or ())}
    for name, unit in encoding.tabular.raw_units.items():
        if table.units.get(name, unit) != unit:
            raise InputError(f"{data.origin}: the column {name} is in {table.units[name]}, but in training in {unit}")
    for column in encoding.tabular.columns or ():
        name = column.name
        if name not in places:
            reason = table.left_out.get(name, "it is left out")
            raise InputError(f"{data.origin}: the model needs the column {name}, but {reason}")
        if name in table.categories and not column.categories:
            raise InputError(f"{data.origin}: the column {name} must hold numbers, as in training")
        if table.units.get(name, column.unit) != column.unit:
            raise InputError(
                f"{data.origin}: the column {name} is in {table.units[name]}, which it was not in training"
            )
        if np.isnan(data.train.x[:, places[name]]).all():
            _log.warning("%s: the column %s is empty in every row.", data.origin, name)
        _require_known_coding(column, table, encoding)
        known = {level.lower() for level in column.categories or ()}
        if unseen := [level for level in table.categories.get(name, ()) if level.lower() not in known]:
            _log.warning(
                "%s: %s has categories that training did not see, such as %r.", data.origin, name, unseen[0][:80]
            )


def _require_known_coding(column: Column, table: TableInfo, encoding: Encoding) -> None:
    """Refuse a column that is coded in a way that the model cannot match. Every row would count as no category."""
    name, trained, levels = column.name, column.categories or [], table.categories.get(column.name, [])
    if not (trained and levels) or any(is_among(level, trained) for level in levels):
        return
    if len(levels) > 1 and (are_of_two_kinds(levels, trained) or name in encoding.tabular.value_labels):
        raise Declined(  # the coordinator sees this message, so it quotes no value
            f"the column {name} has none of the model's categories ({', '.join(column.levels[:6])}), and no value "
            f"label says which is which. Write it as in training, at a site with fedjax-ssp policy --recode {name}."
        )


def _require_same_units(data: Dataset, encoding: Encoding, accepted: list[str]) -> None:
    """Refuse a column that seems to be in another unit than in training, by the test that compares sites."""
    if encoding.arrays.mean is None:
        return
    constants = {place for place, _ in encoding.arrays.constants}
    for place, (column, trained) in enumerate(
        zip(encoding.tabular.columns or (), encoding.scaling_of_columns, strict=True)
    ):
        if column.categories or column.name in accepted or place in constants or trained == (0, 1):
            continue
        values = data.train.x[:, (data.tabular.names or []).index(column.name)]
        if is_in_another_unit(values[~np.isnan(values)], *trained):
            line = config_line("data.accept_differences", [column.name])
            # The coordinator sees this message, so it quotes no value.
            raise Declined(
                f"the values of {column.name} are over five times larger or smaller than in training, in both mean and "
                f"standard deviation. Give them in the same unit or, if the difference is real, set {line}"
            )


def _require_labels(data: Dataset, encoding: Encoding) -> None:
    """Refuse a label that the model lacks. Under `data.positive`, a misspelt one would count as negative."""
    classes, positive = [*map(str, encoding.classes or ())], encoding.labels.positive or []
    for label in np.unique(data.train.y).tolist():
        is_one_of_two = not positive or encoding.classes == [0, 1] or is_among(label, [*classes, *positive])
        if not (encoding.knows(label) and is_one_of_two):
            raise InputError(f"{data.origin}: has the label {label!r}, but the model's are {', '.join(classes[:12])}")
