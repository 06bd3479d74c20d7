"""`flow.csv`: a study's rows by site and step, from those read to those used."""

import csv
from pathlib import Path

from fedjax_ssp.data.flow import Rows
from fedjax_ssp.errors import as_input_error
from fedjax_ssp.inputs.text import from_spreadsheet_text
from fedjax_ssp.storage.folder import RunFolder, write_csv


def write_flow(folder: Path, rows: Rows | None) -> None:
    """Write the file, unless the data is no table and so has no flow."""
    if rows:
        write_csv(RunFolder(folder).flow, rows)


def read_flow(folder: Path) -> Rows:
    """Return the rows that `write_flow` has written, or none if the folder has no such file."""
    path = RunFolder(folder).flow
    if not path.exists():
        return []
    with as_input_error(f"{path}: damaged"), path.open(encoding="utf-8", newline="") as file:
        return [
            {name: from_spreadsheet_text(row[name]) for name in ("site", "step")}
            | {name: int(row[name]) for name in ("excluded", "remaining")}
            | {"rounded": row["rounded"] == "True"}
            for row in csv.DictReader(file)
        ]
