"""The files of Stata, SPSS and SAS. The cells show value labels, and `Table.coded` keeps the codes behind them."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyreadstat

from fedjax_ssp.data.tables.formats.table import Coded, Table, Wanted
from fedjax_ssp.data.tables.formats.typed import cells_as_text, frame_table
from fedjax_ssp.errors import InputError, as_input_error

_READERS: dict[str, Callable[..., Any]] = {
    ".dta": pyreadstat.read_dta,
    ".sav": pyreadstat.read_sav,
    ".zsav": pyreadstat.read_sav,
    ".sas7bdat": pyreadstat.read_sas7bdat,
    ".xpt": pyreadstat.read_xport,
}


def read_statistical(path: Path, wanted: Wanted) -> Table:
    with as_input_error(f"{path}: cannot be read as a {path.suffix.lower()} file; is it cut short?"):
        try:
            stored, meta = _read(path, None)
        except UnicodeDecodeError as error:
            if path.suffix.lower() != ".xpt":
                raise InputError(f"{path}: its text is not in the encoding that it names. Save it as UTF-8.") from error
            stored, meta = _read(path, "windows-1252")  # which SAS writes by default; the format names no encoding
        stored = stored.set_axis(pd.RangeIndex(1, len(stored) + 1))
        shown = pyreadstat.set_value_labels(stored, meta)
    table = frame_table(path, shown, wanted)
    coded = {}
    for name, variable in zip(table.columns, stored.columns, strict=True):
        labels = meta.value_labels.get(meta.variable_to_label.get(variable), {})
        is_single = meta.readstat_variable_types[variable] == "float" and stored[variable].dtype.kind == "f"
        if is_single:  # in double precision, its 99.9 would be 99.90000152587891
            coded[name] = _coded(stored[variable].astype(np.float32), labels)
        elif labels:
            coded[name] = _coded(stored[variable], labels)
    return replace(table, levels={}, coded=coded)


def _read(path: Path, encoding: str | None) -> tuple[pd.DataFrame, Any]:
    """Return the stored values, with NaN for those that the file marks as missing, and the file's metadata."""
    suffix = path.suffix.lower()
    frame, meta = _READERS[suffix](path, encoding=encoding)
    if suffix == ".sas7bdat" and (catalogue := path.with_suffix(".sas7bcat")).exists():
        meta.value_labels = pyreadstat.read_sas7bcat(catalogue)[1].value_labels
    return frame, meta


def _coded(values: pd.Series, labels: dict[Any, str]) -> Coded:
    # Beside numbers, a code that is text is one of Stata's or SAS's missing values, such as `.a`.
    has_text = pd.api.types.infer_dtype(values) == "string"
    codes = sorted(code for code in labels if isinstance(code, str) == has_text and not pd.isna(code))
    written = cells_as_text(pd.DataFrame({0: pd.Series(codes, dtype=object)}))[0].tolist()
    cells = cells_as_text(values.to_frame())[0]
    return Coded(cells, {text: labels[code] for text, code in zip(written, codes, strict=True)})
