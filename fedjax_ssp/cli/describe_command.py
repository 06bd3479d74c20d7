"""The command `describe`, on local files or at the invited sites."""

from argparse import Namespace

from rich.cells import cell_len, set_cell_size

from fedjax_ssp.analysis import folders, local_description
from fedjax_ssp.analysis.describe import NO_CURVE
from fedjax_ssp.analysis.paper_table import PaperTable
from fedjax_ssp.cli.out_folder import run_folder
from fedjax_ssp.cli.server_address import server_address
from fedjax_ssp.inputs.text import for_terminal, printable
from fedjax_ssp.storage.in_buckets import output_folder

_MAX_FINDINGS = 40
_MAX_ROWS = 80


def describe(options: Namespace) -> None:
    server = server_address(options)
    with run_folder(options.out) as out, output_folder(out) as folder:
        if server:
            from fedjax_ssp.sites.coordinator import analyses

            described = analyses.describe(options.config, server, folder)
        else:
            described = local_description.describe(options.config, None, folder)
    _print_table_one(described.for_paper)
    for note in described.survival_notes:
        if note != NO_CURVE:  # which was logged
            print(printable(note))
    for finding in described.findings[:_MAX_FINDINGS]:
        print(for_terminal(f"{finding.site}: {finding.column} {finding.how}."))
    print(f"Wrote {out / folders.TABLE_ONE}, {out / folders.PAPER_TABLE} and {out / 'report.html'}")


def _print_table_one(table: PaperTable) -> None:
    """Print the table in columns that are never folded, so that it can be copied."""
    rows = [[*map(printable, row)] for row in (table.header, *table.rows[:_MAX_ROWS])]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(set_cell_size, row, widths)).rstrip())
    if len(table.rows) > _MAX_ROWS:
        print(f"... and {len(table.rows) - _MAX_ROWS:,} more rows in {folders.PAPER_TABLE}")
    print("", *map(printable, table.notes), sep="\n")
