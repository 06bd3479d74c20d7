"""The command `report`."""

from argparse import Namespace

from fedjax_ssp.errors import as_input_error
from fedjax_ssp.report.writing import write_run_report
from fedjax_ssp.storage.folder import RunFolder
from fedjax_ssp.studies import page, standings


def report(options: Namespace) -> None:
    if (options.folder / standings.MANIFEST).is_file():
        with as_input_error(f"{options.folder}: its logs are damaged"):
            page.write_report(standings.Standings.read(options.folder))
    else:
        write_run_report(RunFolder(options.folder))
    print(f"Wrote {options.folder / 'report.html'}")
