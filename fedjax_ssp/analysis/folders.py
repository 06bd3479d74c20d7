"""The files that `describe` and `evaluate` write."""

from pathlib import Path

from fedjax_ssp.errors import InputError
from fedjax_ssp.storage.folder import RunFolder, refuse_links

DESCRIPTION = "description.json"
TABLE_ONE = "table1.csv"
PAPER_TABLE = "table1_paper.csv"
CURVES = "kaplan_meier.csv"
TESTS = "tests.csv"
VALIDATION = "validation.json"


def require_free(out: Path | None, summary_file: str) -> None:
    """Refuse a folder that holds other work. An earlier result of the same kind has `summary_file`, and is replaced."""
    if out is None:
        return
    if not (out / summary_file).is_file():
        RunFolder(out).refuse_other_files()
        for name in (TABLE_ONE, PAPER_TABLE, CURVES, TESTS, "run.json"):
            if (out / name).exists():
                raise InputError(f"{out}: holds {name} already; choose another --out")
    refuse_links([out / "figures"])
