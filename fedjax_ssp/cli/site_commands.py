"""The commands for parties that do not trust each other. The docstrings are their help."""

import shlex
from argparse import Namespace

from fedjax_ssp.cli import display
from fedjax_ssp.cli.accelerators import set_up_jax
from fedjax_ssp.cli.commands import run_folder
from fedjax_ssp.config import load_config
from fedjax_ssp.inputs import plugins
from fedjax_ssp.inputs.text import for_terminal
from fedjax_ssp.report.formatting import score_rows


def invite(options: Namespace) -> None:
    """Write a single-use invitation for a site. The first call makes the authority in --keys."""
    from fedjax_ssp.net.trust.authority import Authority

    invitation = Authority(options.keys).invite(options.name, options.url, 86400 * options.days, options.out)
    print(
        for_terminal(
            f"Wrote {options.out}. Hand it to {invitation.name} privately; it works once, for {options.days:g} days."
        )
    )
    print(f"The authority's fingerprint is {invitation.fingerprint}")


def revoke(options: Namespace) -> None:
    """Shut a site out, also of a run that is going on."""
    from fedjax_ssp.net.trust.authority import Authority

    Authority(options.keys).revoke(options.name)
    print(for_terminal(f"Revoked {options.name}."))


def serve(options: Namespace) -> None:
    """Coordinate the invited sites, or continue the run in --out. It needs no data."""
    from fedjax_ssp.sites.coordinator.serve import serve

    set_up_jax(cpu_devices=1, shares_host=True)
    with run_folder(options.out) as out, display.progress_bar(options.config.method.name) as progress:
        result = serve(options.config, options.keys, options.listen, out, progress, options.helper)
    display.print_result(result)
    print(f"Saved in {out}")


def join(options: Namespace) -> None:
    """Take part in a study with this site's own data, within the policy that is kept in --keys."""
    from fedjax_ssp.sites.site import join as site
    from fedjax_ssp.sites.site.policy import Policy
    from fedjax_ssp.sites.site.policy_file import entries_in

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
        "account": options.account,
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
