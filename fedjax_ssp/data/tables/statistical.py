"""The files of Stata, SPSS and SAS. A value with a label is read as that label, and a missing code as missing."""

from dataclasses import replace
from pathlib import Path

import pandas as pd
import pyreadstat

from fedjax_ssp.data.tables.table import Table, Wanted
from fedjax_ssp.data.tables.typed import frame_table
from fedjax_ssp.errors import blaming


def read_statistical(path: Path, wanted: Wanted) -> Table:
    suffix, catalogue = path.suffix.lower(), path.with_suffix(".sas7bcat")
    with blaming(f"{path}: cannot be read as a {suffix} file; is it cut short?"):
        if suffix == ".xpt":
            frame, _ = pyreadstat.read_xport(path)
        elif suffix == ".sas7bdat":
            frame, _ = pyreadstat.read_sas7bdat(path, catalog_file=catalogue if catalogue.exists() else None)
        else:
            read = pyreadstat.read_dta if suffix == ".dta" else pyreadstat.read_sav
            frame, _ = read(path, apply_value_formats=True)
    return replace(frame_table(path, frame.set_axis(pd.RangeIndex(1, len(frame) + 1)), wanted), levels={})
