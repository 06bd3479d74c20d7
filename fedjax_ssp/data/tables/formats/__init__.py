"""Parses a file into a `Table`, for data, fleets and availability alike.

table.py        `Table`, which every format gives, and `Wanted`, by which its header is recognised
delimited.py    CSV files; `header.py` finds their header line and separator
typed.py        Parquet, JSON lines, Excel workbooks and data frames
statistical.py  Stata, SPSS and SAS files
text_arrays.py  quick tests on a column of text
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fedjax_ssp.data.tables.formats.delimited import read_delimited
from fedjax_ssp.data.tables.formats.statistical import read_statistical
from fedjax_ssp.data.tables.formats.table import Table, Wanted
from fedjax_ssp.data.tables.formats.typed import read_excel, read_json_lines, read_parquet
from fedjax_ssp.inputs.paths import suffix_of

__all__ = ["Table", "read_table"]

_READERS = {".parquet": read_parquet, ".xlsx": read_excel, ".jsonl": read_json_lines}
_READERS |= dict.fromkeys((".dta", ".sav", ".zsav", ".sas7bdat", ".xpt"), read_statistical)


def read_table(
    path: Path,
    required: Sequence[str],
    hints: Mapping[str, str] | None = None,
    headers: Sequence[Sequence[str]] = (),
    **options: Any,
) -> Table:
    """Read the table whose header is the first line that names every `required` column.

    A file with no such line takes the first of `headers` that is as wide as its rows. `options` are `Wanted`'s.
    """
    read = _READERS.get(suffix_of(path), read_delimited)
    return read(path, Wanted(required, hints or {}, headers, **options))
