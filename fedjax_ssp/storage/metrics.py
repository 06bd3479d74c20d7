"""Reads `metrics.csv`, which `event_log.py` writes."""

import csv
import io
from pathlib import Path
from typing import Any

from fedjax_ssp.errors import as_input_error


def read_metrics(path: Path) -> list[dict[str, Any]]:
    """Return the rows of `metrics.csv`, with None for an empty cell."""

    def number(column: str, cell: str) -> float | None:
        if not cell:
            return None
        return int(cell) if column in ("updates", "bytes_up", "bytes_down", "steps") else float(cell)

    with as_input_error(f"{path}: damaged"):
        text = path.read_text(encoding="utf-8")
        if not text.endswith("\n"):
            raise ValueError("it is empty or cut short")
        header, *rows = csv.reader(io.StringIO(text))
        return [{column: number(column, cell) for column, cell in zip(header, row, strict=True)} for row in rows]
