"""The command `describe`, on local files or at the invited sites."""

from argparse import Namespace

from fedjax_ssp.analysis import local_description
from fedjax_ssp.cli.out_folder import run_folder
from fedjax_ssp.cli.server_address import server_address
from fedjax_ssp.inputs.text import for_terminal
from fedjax_ssp.storage.in_buckets import output_folder

_MAX_FINDINGS = 40


def describe(options: Namespace) -> None:
    server = server_address(options)
    with run_folder(options.out) as out, output_folder(out) as folder:
        if server:
            from fedjax_ssp.sites.coordinator import analyses

            described = analyses.describe(options.config, server, folder)
        else:
            described = local_description.describe(options.config, None, folder)
    for finding in described.findings[:_MAX_FINDINGS]:
        print(for_terminal(f"{finding.site}: {finding.column} {finding.how}."))
    print(f"Wrote {out / 'table1.csv'} and {out / 'report.html'}")
