"""`describe` and `evaluate`, on local files or at the invited sites. The docstrings are their help."""

import json
from argparse import Namespace
from typing import TYPE_CHECKING

from fedjax_ssp.cli.accelerators import set_up_jax
from fedjax_ssp.cli.commands import run_folder
from fedjax_ssp.errors import InputError
from fedjax_ssp.inputs.text import for_terminal
from fedjax_ssp.storage.folder import RunFolder, finite_or_none
from fedjax_ssp.storage.saved_model import load_model

if TYPE_CHECKING:
    from fedjax_ssp.sites.coordinator.session import ServerAddress

_MAX_FINDINGS = 40


def describe(options: Namespace) -> None:
    """Write Table 1 for each site and for all, and a page of plots. With --keys and --listen, ask the invited sites."""
    from fedjax_ssp.analysis import local

    with run_folder(options.out) as out:
        if server := _server_address(options):
            from fedjax_ssp.sites.coordinator import analyses

            described = analyses.describe(options.config, server, out)
        else:
            described = local.describe(options.config, None, out)
    for finding in described.findings[:_MAX_FINDINGS]:
        print(for_terminal(f"{finding.site}: {finding.column} {finding.how}."))
    print(f"Wrote {out / 'table1.csv'} and {out / 'report.html'}")


def evaluate(options: Namespace) -> None:
    """Print a model's scores on labelled rows, as JSON. With --keys and --listen, ask the invited sites."""
    from fedjax_ssp.analysis import local, settings

    if (options.file is None) == ((server := _server_address(options)) is None):
        raise InputError("evaluate: give either FILE, or --keys and --listen")
    set_up_jax(cpu_devices=1, shares_host=True)
    model = load_model(options.folder, trust_code=options.trust_code, device=options.device)
    config = settings.for_validation(model, options.given, None if server else options.file.resolve())
    if server:
        from fedjax_ssp.sites.coordinator import analyses

        scores = analyses.evaluate(
            model, config, analyses.trained_at(RunFolder(options.folder).or_model_inside()), server, options.out
        )
    else:
        scores = local.evaluate(model, config, None, options.out)
    print(json.dumps({key: finite_or_none(value) for key, value in scores.items()}, indent=2))


def _server_address(options: Namespace) -> "ServerAddress | None":
    """Return where the coordinator listens, or None if the command is for local files."""
    if bool(options.keys) != bool(options.listen):
        raise InputError("--keys, --listen: give both, to ask the invited sites")
    if not options.keys:
        return None
    from fedjax_ssp.sites.coordinator.session import ServerAddress

    return ServerAddress(options.keys, options.listen)
