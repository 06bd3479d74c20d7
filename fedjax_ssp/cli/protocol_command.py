"""The command `protocol`, on local files or at the invited sites."""

from argparse import Namespace

from fedjax_ssp.cli.accelerators import set_up_jax
from fedjax_ssp.cli.out_folder import run_folder
from fedjax_ssp.cli.server_address import server_address
from fedjax_ssp.errors import InputError
from fedjax_ssp.protocols.running import run_protocol


def protocol(options: Namespace) -> None:
    server = server_address(options)
    if options.helper and not server:
        raise InputError("--helper: is for secure aggregation at the invited sites. Add --keys and --listen.")
    set_up_jax(cpu_devices=1, shares_host=True)
    with run_folder(options.out) as out:
        run_protocol(options.plan, out, server and server._replace(helper=options.helper))
    print(f"Wrote {out / 'report.html'}, and a folder for each analysis")
