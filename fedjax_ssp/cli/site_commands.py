"""`serve` and `join`: the two sides of a study among parties that do not trust each other."""

import shlex
from argparse import Namespace

from fedjax_ssp.cli import display
from fedjax_ssp.cli.accelerators import set_up_jax
from fedjax_ssp.cli.out_folder import run_folder
from fedjax_ssp.config import load_config
from fedjax_ssp.inputs import plugins
from fedjax_ssp.inputs.text import for_terminal
from fedjax_ssp.report.formatting import score_rows
from fedjax_ssp.sites.coordinator import serve as coordinator
from fedjax_ssp.sites.site import join as site
from fedjax_ssp.sites.site.policy import Policy
from fedjax_ssp.sites.site.policy_file import entries_in


def serve(options: Namespace) -> None:
    set_up_jax(cpu_devices=1, shares_host=True)
    with run_folder(options.out) as out, display.progress_bar(options.config.method.name) as progress:
        result = coordinator.serve(options.config, options.keys, options.listen, out, progress, options.helper)
    display.print_result(result)
    print(f"Saved in {out}")


def join(options: Namespace) -> None:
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
        options.data.resolve(),
        policy,
        options.url,
        options.helper,
        options.accelerators,
        options.stay,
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
    use = f"generate {model} PROMPT" if "perplexity" in scores else f"predict {model} FILE"
    print(f"Saved in {model}. To use it: fedjax-ssp {use}")
