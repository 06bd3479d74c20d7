"""The command `report`."""

from argparse import Namespace

from fedjax_ssp.errors import as_input_error
from fedjax_ssp.protocols import record
from fedjax_ssp.report.writing import write_run_report
from fedjax_ssp.storage.folder import RunFolder
from fedjax_ssp.storage.in_buckets import output_folder
from fedjax_ssp.studies import page, standings


def report(options: Namespace) -> None:
    with output_folder(options.folder) as folder:
        if (folder / standings.MANIFEST).is_file():
            with as_input_error(f"{folder}: its logs are damaged"):
                page.write_report(standings.Standings.read(folder))
        elif (folder / record.FILE).is_file():
            from fedjax_ssp.protocols.page import write_protocol_report  # it imports pandas

            write_protocol_report(folder)
        else:
            write_run_report(RunFolder(folder))
    print(f"Wrote {options.folder / 'report.html'}")
