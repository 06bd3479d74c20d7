"""Tables whose cells have types: Parquet files, workbooks and data frames. They are read as their CSV would be."""

import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pandas as pd
import pyarrow as pa

from fedjax_ssp.errors import InputError, blaming
from fedjax_ssp.tables.table import TEXT, TITLE_LINES, Table, Wanted, refuse_repeated, tidy_table
from fedjax_ssp.text import MAX_TEXT_BYTES

_MAX_PARQUET_CELLS = 2 * 10**9


def read_parquet(path: Path, wanted: Wanted) -> Table:
    import pyarrow.parquet as pq

    with blaming(f"{path}: cannot be read as Parquet; is it cut short?"), pq.ParquetFile(path) as file:
        if file.metadata.num_rows * file.metadata.num_columns > _MAX_PARQUET_CELLS:
            raise InputError(f"{path}: has more cells than the limit of {_MAX_PARQUET_CELLS:,}")
        frame = file.read().to_pandas(types_mapper=pd.ArrowDtype, ignore_metadata=True)
    frame = frame.loc[:, ~frame.columns.str.startswith("__index_level_")]
    return frame_table(path, frame.set_axis(pd.RangeIndex(1, len(frame) + 1)), wanted)


def read_excel(path: Path, wanted: Wanted) -> Table:
    """Of the sheets, exactly one must hold the table."""
    with blaming(f"{path}: cannot be read as a workbook; is it cut short?"):
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_TEXT_BYTES:
                raise InputError(f"{path}: unpacks to more than the limit of {MAX_TEXT_BYTES // 2**30} GiB")
        typed = pd.read_excel(path, sheet_name=None, header=None, dtype=object, na_filter=False, engine="openpyxl")
    sheets = {title: _as_text(sheet).set_axis(sheet.index + 1) for title, sheet in typed.items() if not sheet.empty}
    tops = {title: cells[:TITLE_LINES].to_numpy().tolist() for title, cells in sheets.items()}
    found = {}
    for title, rows in tops.items():
        named = ((number, names) for number, row in enumerate(rows, 1) if (names := wanted.header_in(row)))
        if (header := next(named, (0, wanted.given_header(len(rows[0])))))[1]:
            found[title] = header
    if len(found) > 1:
        raise InputError(f"{path}: the sheets {', '.join(found)} each hold such a table. Save each as a file.")
    if not found:
        raise wanted.not_found(path, [row for rows in tops.values() for row in rows])
    ((title, (header_row, names)),) = found.items()
    refuse_repeated(names or [], f"{path}, row {header_row}")
    return tidy_table(path, sheets[title].iloc[header_row:], names or [])


def frame_table(origin: Path | str, frame: pd.DataFrame, wanted: Wanted) -> Table:
    headers = [str(header) for header in frame.columns]
    if not (names := wanted.header_in(headers) or wanted.given_header(len(headers))):
        raise wanted.not_found(origin, [headers])
    refuse_repeated(names, origin)
    if frame.empty:
        raise InputError(f"{origin}: has no rows")
    named = {place: name for place, name in enumerate(names) if name}
    return Table(origin, _as_text(frame)[list(named)].rename(columns=named))


def _as_text(frame: pd.DataFrame) -> pd.DataFrame:
    """With numbered columns, and empty cells for the gaps."""

    def text(column: pd.Series) -> pd.Series:
        if column.dtype.kind in "iufU":  # Arrow converts numbers and its own text far faster than Python does
            column = pd.Series(pd.array(pa.array(column, from_pandas=True).cast(pa.string()), TEXT))
        elif column.dtype != TEXT:
            column = column.astype(object).map(str, na_action="ignore").astype(TEXT)
        return column.fillna("").reset_index(drop=True)

    with ThreadPoolExecutor(pa.cpu_count()) as pool:
        columns = pool.map(text, [column for _, column in frame.items()])
    return pd.DataFrame(dict(enumerate(columns))).set_axis(frame.index)
