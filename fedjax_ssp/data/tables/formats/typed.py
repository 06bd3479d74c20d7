"""Tables whose cells have types: Parquet, JSON lines, workbooks and frames. Each is read as its CSV would be."""

import json
import zipfile
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa

from fedjax_ssp.data.tables.formats.table import (
    TITLE_LINES,
    Levels,
    Table,
    Wanted,
    refuse_repeated,
    refuse_too_wide,
    tidy_table,
)
from fedjax_ssp.data.tables.formats.text_arrays import TEXT
from fedjax_ssp.data.threads import in_threads
from fedjax_ssp.errors import InputError, as_input_error
from fedjax_ssp.inputs.text import MAX_TEXT_BYTES, column_name, read_text

_MAX_PARQUET_CELLS = 2 * 10**9
_EMPTY = pa.scalar("", pa.large_string())


def read_parquet(path: Path, wanted: Wanted) -> Table:
    import pyarrow.parquet as pq

    with as_input_error(f"{path}: cannot be read as Parquet; is it cut short?"), pq.ParquetFile(path) as file:
        refuse_too_wide(file.metadata.num_columns, path)
        if file.metadata.num_rows * file.metadata.num_columns > _MAX_PARQUET_CELLS:
            raise InputError(f"{path}: has more cells than the limit of {_MAX_PARQUET_CELLS:,}")
        frame = file.read().to_pandas(types_mapper=pd.ArrowDtype, ignore_metadata=True)
    frame = frame.loc[:, ~frame.columns.str.startswith("__index_level_")]
    return frame_table(path, frame.set_axis(pd.RangeIndex(1, len(frame) + 1)), wanted)


def read_json_lines(path: Path, wanted: Wanted) -> Table:
    records = {}
    for number, line in enumerate(read_text(path).split("\n"), 1):
        try:
            if line.strip():
                records[number] = {**json.loads(line)}
        except (ValueError, TypeError, RecursionError) as error:
            raise InputError(f"{path}, line {number}: not one whole JSON object") from error
    return frame_table(path, pd.DataFrame(list(records.values()), list(records), dtype=object), wanted)


def read_excel(path: Path, wanted: Wanted) -> Table:
    """Read a workbook, of which exactly one sheet must hold the table."""
    import openpyxl

    with as_input_error(f"{path}: cannot be read as a workbook; is it cut short?"):
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_TEXT_BYTES:
                raise InputError(f"{path}: unpacks to more than the limit of {MAX_TEXT_BYTES // 2**30} GiB")
        book = openpyxl.load_workbook(path, data_only=True, keep_links=False)
        typed = pd.read_excel(book, sheet_name=None, header=None, dtype=object, na_filter=False, engine="openpyxl")
    sheets = {
        title: cells_as_text(sheet).set_axis(sheet.index + 1) for title, sheet in typed.items() if not sheet.empty
    }
    tops = {title: cells[:TITLE_LINES].to_numpy().tolist() for title, cells in sheets.items()}
    found = {}
    for title, rows in tops.items():
        if header := _header_of_sheet(rows, wanted):
            found[title] = header
    if len(found) > 1:
        raise InputError(f"{path}: the sheets {', '.join(found)} each hold such a table. Save each as a file.")
    if not found:
        raise wanted.not_found(path, [row for rows in tops.values() for row in rows])
    ((title, (header_row, written)),) = found.items()
    names = [*map(column_name, written)]
    refuse_repeated(names, f"{path}, row {header_row}")
    cells = sheets[title].iloc[header_row:].copy()
    for merged in book[title].merged_cells.ranges:
        if merged.min_row in cells.index and (place := merged.min_col - 1) in cells.columns:
            cells.loc[merged.min_row : merged.max_row, place] = cells.loc[merged.min_row, place]
    stored = _stored_as_numbers(zip(names, _columns_of(typed[title].iloc[header_row:]), strict=True))
    return replace(tidy_table(path, cells, written, wanted), unmarked=stored)


def _header_of_sheet(rows: list[list[str]], wanted: Wanted) -> tuple[int, list[str]] | None:
    """Return the header's row and names. The row is 0 if the sheet has no header and takes one that `wanted` gives."""
    for number, row in enumerate(rows, 1):
        if names := wanted.header_in(row):
            return number, names
    given = wanted.given_header(len(rows[0]))
    return (0, given) if given else None


def frame_table(origin: Path | str, frame: pd.DataFrame, wanted: Wanted) -> Table:
    """Return a data frame as a `Table`."""
    refuse_too_wide(frame.shape[1], origin)
    headers = [str(header) for header in frame.columns]
    if not (written := wanted.header_in(headers) or wanted.given_header(len(headers))):
        raise wanted.not_found(origin, [headers])
    names = [*map(column_name, written)]
    refuse_repeated(names, origin)
    if frame.empty:
        raise InputError(f"{origin}: has no rows")
    named = {name: column for name, column in zip(names, _columns_of(frame), strict=True) if name}
    levels = {name: found for name, column in named.items() if (found := _levels_of(column))}
    table = Table(origin, _text_frame(named, frame.index), unmarked=_stored_as_numbers(named.items()), levels=levels)
    return replace(table, headers=dict(zip(names, written, strict=True)))


def _columns_of(frame: pd.DataFrame) -> list[pd.Series]:
    return [column for _, column in frame.items()]


def _levels_of(column: pd.Series) -> Levels | None:
    """Return the levels of a pandas Categorical or an Arrow dictionary."""
    kind = column.dtype
    if isinstance(kind, pd.ArrowDtype) and pa.types.is_dictionary(kind.pyarrow_dtype):
        kind = pa.chunked_array(pa.array(column)).to_pandas().dtype
    if not isinstance(kind, pd.CategoricalDtype):
        return None
    return Levels([_written(level) for level in kind.categories], bool(kind.ordered))


def _stored_as_numbers(columns: Iterable[tuple[str, pd.Series]]) -> frozenset[str]:
    """Return the columns with any cell that is not stored as text. Their decimal mark says nothing of the file."""
    return frozenset(name for name, column in columns if not _is_text(column))


def _is_text(column: pd.Series) -> bool:
    return pd.api.types.infer_dtype(column, skipna=True) == "string"


def cells_as_text(frame: pd.DataFrame) -> pd.DataFrame:
    """Return a frame of text with numbered columns, and with empty cells for the missing values."""
    return _text_frame(dict(enumerate(_columns_of(frame))), frame.index)


def _text_frame(columns: Mapping[Any, pd.Series], index: pd.Index) -> pd.DataFrame:
    texts = in_threads(lambda column: _as_text(column).fill_null(_EMPTY), list(columns.values()), len(index))
    arrays = map(pd.arrays.ArrowStringArray, texts)
    return pd.DataFrame(dict(zip(columns, arrays, strict=True)), index, copy=False)


def _as_text(column: pd.Series) -> pa.Array | pa.ChunkedArray:
    """Return a column as text, with nulls. Arrow converts numbers and text far faster than Python does."""
    if column.dtype.kind in "iufU" or _is_text(column):
        return pa.array(column, from_pandas=True).cast(pa.large_string())
    if column.dtype.kind in "bM" or isinstance(column.dtype, pd.CategoricalDtype):  # these have few values
        places, values = column.factorize()
        return pa.array(map(_written, values.astype(object)), pa.large_string()).take(pa.array(places, mask=places < 0))
    return pa.array(column.astype(object).map(_written, na_action="ignore").astype(TEXT))


def _written(value: object) -> str:
    """Return a value as Arrow writes it: `3`, and not `3.0`."""
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)
