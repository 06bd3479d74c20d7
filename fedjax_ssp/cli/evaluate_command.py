"""The command `evaluate`, on local files or at the invited sites."""

import json
from argparse import Namespace

from fedjax_ssp.analysis import local_evaluation, settings
from fedjax_ssp.cli.accelerators import set_up_jax
from fedjax_ssp.cli.server_address import server_address
from fedjax_ssp.errors import InputError
from fedjax_ssp.storage.folder import finite_or_none
from fedjax_ssp.storage.in_buckets import model_folder, optional_output_folder
from fedjax_ssp.storage.saved_model import load_from


def evaluate(options: Namespace) -> None:
    if (options.file is None) == ((server := server_address(options)) is None):
        raise InputError("evaluate: give either FILE, or --keys and --listen")
    set_up_jax(cpu_devices=1, shares_host=True)
    with model_folder(options.folder) as folder, optional_output_folder(options.out) as out:
        model = load_from(folder, None, options.trust_code, options.device)
        if server:
            from fedjax_ssp.sites.coordinator import analyses

            config = settings.for_validation(model, options.given)
            scores = analyses.evaluate(model, config, analyses.trained_at(folder), server, out)
        else:
            scores = local_evaluation.evaluate_file(model, options.file.resolve(), options.given, out)
    print(json.dumps({key: finite_or_none(value) for key, value in scores.items()}, indent=2))
