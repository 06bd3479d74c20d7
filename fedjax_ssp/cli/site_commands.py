"""`serve` and `join`: the two sides of a study among parties that do not trust each other."""

import inspect
import shlex
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path

from fedjax_ssp.cli import display
from fedjax_ssp.cli.accelerators import set_up_jax
from fedjax_ssp.cli.out_folder import run_folder
from fedjax_ssp.config import load_config
from fedjax_ssp.deploy.trainer_worker import OwnTrainer
from fedjax_ssp.errors import InputError
from fedjax_ssp.inputs import plugins
from fedjax_ssp.inputs.text import for_terminal
from fedjax_ssp.report.formatting import score_rows
from fedjax_ssp.sites.coordinator import serve as coordinator
from fedjax_ssp.sites.site import join as site
from fedjax_ssp.sites.site.data import SiteData
from fedjax_ssp.sites.site.policy import Policy
from fedjax_ssp.sites.site.policy_file import entries_in
from fedjax_ssp.storage.folder import RunFolder
from fedjax_ssp.trainers.driver import make_trainer


def serve(options: Namespace) -> None:
    set_up_jax(cpu_devices=1, shares_host=True)
    with run_folder(options.out) as out, display.progress_bar(options.config.method.name) as progress:
        result = coordinator.serve(options.config, options.keys, options.listen, out, progress, options.helper)
    display.print_result(result)
    print(f"Saved in {out}")


def join(options: Namespace) -> None:
    if not (options.data or options.trainer):
        raise InputError("--data: is required, unless --trainer names this site's own training code")
    set_up_jax(cpu_devices=options.accelerators or 1, shares_host=True)
    own = load_config(options.own_config) if options.own_config else None
    plugins.search_folder(options.own_config and options.own_config.parent)
    flags = {
        "allowed": options.allow,
        "allowed_columns": options.allow_column,
        "allow_small_cells": options.allow_small_cells,
        "group_column": options.group_column,
        "classes": options.classes,
        "max_epsilon": options.max_epsilon,
        "max_delta": options.max_delta,
        "account": options.account and str(options.account.resolve()),
        "secure_sum": options.secure_sum,
    }
    policy = Policy(**(entries_in(own) if own else {}) | {name: value for name, value in flags.items() if value})
    joining = site.Joining(
        options.invitation,
        options.keys,
        site.NO_DATA if options.trainer else options.data.resolve(),
        policy,
        options.url,
        options.helper,
        options.accelerators,
        options.stay,
        _trainer_maker(options) if options.trainer else None,
    )
    if options.dry_run:
        print(for_terminal(site.dry_run(joining, own)))
        return
    scores = site.join(joining)
    model = shlex.quote(str(options.keys / "model"))
    if scores is None:
        return
    if scores:
        print("The final model, on this site's own test split:")
        display.print_table(None, score_rows(scores, [name for name in scores if name not in ("auc_low", "auc_high")]))
    if options.trainer:
        print(f"Saved in {shlex.quote(str(RunFolder(options.keys / 'model').weights))}")
        return
    use = f"generate {model} PROMPT" if "perplexity" in scores else f"predict {model} FILE"
    print(f"Saved in {model}. To use it: fedjax-ssp {use}")


def _trainer_maker(options: Namespace) -> Callable[[str], OwnTrainer]:
    """Load `--trainer`, and refuse the flags that are about a table or a Flax model."""
    for name in ("own_config", "allow_column", "allow_small_cells", "group_column", "classes", "accelerators"):
        if getattr(options, name):
            flag = name.removeprefix("own_").replace("_", "-")
            raise InputError(
                f"--{flag}: would have no effect, since --trainer reads its data and takes its steps itself"
            )
    plugins.search_folder(Path.cwd())
    factory = plugins.load(options.trainer, "--trainer")
    if not callable(factory):
        raise InputError(f"--trainer: expected a function that makes a trainer, but got {type(factory).__name__}")
    if options.data and "data" not in inspect.signature(factory).parameters:
        raise InputError("--data: would have no effect, since the factory of --trainer has no parameter called data")
    offered = {"data": options.data.resolve()} if options.data else {}
    origin = f"{options.trainer} on {offered['data']}" if options.data else options.trainer
    version = SiteData(offered["data"], b"").version() if options.data else ""
    return lambda name: OwnTrainer(lambda: make_trainer(factory, "--trainer", name, **offered), origin, version)
