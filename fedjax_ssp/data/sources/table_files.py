"""Finds and opens the tables that a source names: one, or a folder with one for each device."""

import logging
from dataclasses import replace
from pathlib import Path

from fedjax_ssp.config import Config
from fedjax_ssp.data.dataset import Dataset, Reading, natural_order
from fedjax_ssp.data.sources.parts import held_out_parts, is_note, name_of, training_parts
from fedjax_ssp.data.tables.examples import from_tables
from fedjax_ssp.data.tables.formats import read_table
from fedjax_ssp.data.tables.formats.table import refuse_repeated
from fedjax_ssp.data.tables.plan import Tables
from fedjax_ssp.data.tables.translation import require_mapped_columns, translated
from fedjax_ssp.errors import InputError, MissingColumn
from fedjax_ssp.inputs.paths import TABLE_SUFFIXES, file_digest, suffix_of
from fedjax_ssp.inputs.text import column_name, column_names

# Such a file is surely some device's data, which must not be left out.
_OTHER_DATA = (".xls", ".xlsm", ".xlsb", ".ods", ".numbers", ".tab", ".dat", ".feather", ".rds", ".rdata", ".npz")
_log = logging.getLogger(__name__)


def read(files: dict[str | None, Path], test_files: dict[str | None, Path], config: Config, how: Reading) -> Dataset:
    """Return the data set in the training and test files that `table_files` has found."""
    keys = config.data
    header = column_names(keys.columns)
    refuse_repeated(header, "data.columns")
    label = [] if keys.task == "next_token" else [column_name(keys.label_column)]
    variables = config.expressions.variables
    required = variables.raw_columns(label + column_names([keys.text_column, keys.time_column]))
    hints = dict.fromkeys(label, " data.label_column names the label's column, and data.columns all, if no line does.")
    for expression in variables.used_by(label + column_names([keys.time_column])).values():
        hints |= dict.fromkeys(expression.columns, f" {expression.source.key} reads it.")
    if header and (absent := [name for name in required if name not in header]):
        raise InputError(f"data.columns: has no {absent[0]}. data.label_column names the label's column.")

    translation = how.translation

    def tables(paths: dict[str | None, Path], more: list[str]) -> Tables:
        headers = [header] if header else []
        wanted = translation.at_site(required + more)
        try:
            found = {name: read_table(path, wanted, hints, headers) for name, path in paths.items()}
        except MissingColumn as error:
            error.column = translation.in_study(error.column)
            raise
        if how.consent:
            for table in found.values():
                require_mapped_columns(translation, table)
        return {name: translated(translation, table, keys.missing) for name, table in found.items()}

    # A site's own table need not name its device, though it may.
    device = [] if config.is_served else column_names([keys.device_column])
    data = from_tables(keys.source, tables(files, device), tables(test_files, []), config, how)
    digests = [] if None in files else [*map(file_digest, files.values())]
    return replace(
        data, tabular=replace(data.tabular, header=header or None), files=replace(data.files, digests=digests)
    )


def table_files(path: Path, reads_literally: bool = False) -> dict[str | None, Path]:
    """Return a folder's tables by their devices' names, or a single file under None."""
    if not path.is_dir():
        return {None: path}
    found: dict[str, Path] = {}
    others = []
    suffixes = ", ".join(TABLE_SUFFIXES)
    for file in sorted(file for file in path.iterdir() if not file.name.startswith((".", "~$"))):
        name = name_of(file)
        if suffix_of(file) in _OTHER_DATA:
            raise InputError(f"{file}: cannot be read as a device's table. Save it as one of {suffixes}, or move it.")
        if suffix_of(file) not in TABLE_SUFFIXES or file.is_dir() or is_note(file):
            others.append(file)
        elif (other := found.setdefault(name, file)) != file:
            raise InputError(f"{file}: its device already has the table {other.name}")
    if (training := training_parts(found)) and (held := held_out_parts(found)) and not reads_literally:
        raise InputError(
            f"{path}: each table in a folder is a device. Give {training[0]} as data.source, and {held[0][0]} as "
            "data.test."
        )
    if not found:
        raise InputError(
            f"{path}: holds neither tables ({suffixes}) nor LEAF's train/*.json. Tables and texts must lie in the "
            "folder itself, and images in a folder for each class."
        )
    for file in others:
        _log.warning("%s is not read: only the folder's %s files are devices.", file, suffixes)
    return {name: found[name] for name in natural_order(found)}
