"""The command `evaluate`, on local files or at the invited sites."""

import json
from argparse import Namespace

from fedjax_ssp.analysis import local, settings
from fedjax_ssp.cli.accelerators import set_up_jax
from fedjax_ssp.cli.server_address import server_address
from fedjax_ssp.errors import InputError
from fedjax_ssp.storage.folder import RunFolder, finite_or_none
from fedjax_ssp.storage.saved_model import load_model


def evaluate(options: Namespace) -> None:
    if (options.file is None) == ((server := server_address(options)) is None):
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
