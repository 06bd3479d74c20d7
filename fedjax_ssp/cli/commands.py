"""The commands for training and simulation."""

import io
import shlex
import sys
from argparse import Namespace

import jax

from fedjax_ssp import api
from fedjax_ssp.cli import display
from fedjax_ssp.cli.accelerators import set_up_jax
from fedjax_ssp.cli.out_folder import run_folder
from fedjax_ssp.errors import InputError
from fedjax_ssp.inputs.paths import Url
from fedjax_ssp.inputs.text import for_terminal
from fedjax_ssp.net import ray_cluster
from fedjax_ssp.setup.experiment import prepare
from fedjax_ssp.setup.idle_keys import refuse_idle_keys
from fedjax_ssp.setup.user_code import UserCode
from fedjax_ssp.simulate.hosts import is_first_host
from fedjax_ssp.storage.in_buckets import model_folder, output_folder, results_folder
from fedjax_ssp.storage.saved_model import load_from, load_model
from fedjax_ssp.studies import planning
from fedjax_ssp.studies.measuring import measure_step_seconds
from fedjax_ssp.studies.replay import largest_difference
from fedjax_ssp.studies.verdict import verdict

_MAX_SITES_SHOWN = 40


def train(options: Namespace) -> None:
    fewest = options.config.runtime.accelerators_per_device
    set_up_jax(options.distributed, shares_host=bool(options.config.model.trainer), fewest=fewest)
    if options.out is None and jax.process_count() > 1:
        raise InputError("--out: several hosts need a folder that they share, or a bucket's URL")
    with (
        run_folder(options.out) as out,
        display.progress_bar(options.config.method.name, shown=is_first_host()) as progress,
    ):
        result = api.launch(options.config, None, UserCode(), out, api.Watchers(progress))
    if is_first_host():
        display.print_result(result)
        print(f"Saved in {out}")


def compare(options: Namespace) -> None:
    from fedjax_ssp.studies import comparison

    set_up_jax(shares_host=bool(options.config.model.trainer), fewest=options.config.runtime.accelerators_per_device)
    config = comparison.with_tuning(options.config, options.tune)
    with (
        run_folder(options.out) as out,
        output_folder(out, config) as folder,
        display.progress_bar("compare") as progress,
    ):
        standings = comparison.compare(config, None, UserCode(), options.methods, options.seeds, folder, progress)
        has_winner = (folder / comparison.BEST).exists()
    print(standings.caption())
    display.print_table(*standings.table())
    if sites := standings.site_table():
        header, rows = sites
        print(standings.site_caption())
        display.print_table(header, rows[:_MAX_SITES_SHOWN])
    for line in verdict(standings):
        print(for_terminal(line))
    best = out / comparison.BEST
    if has_winner and isinstance(best, Url):
        print(f"To run the winner, download {best}, and then: fedjax-ssp train {comparison.BEST}")
    elif has_winner:
        print(f"To run the winner: fedjax-ssp train {shlex.quote(str(best))}")
    print(f"Saved in {out}")


def plan(options: Namespace) -> None:
    set_up_jax(fewest=options.config.runtime.accelerators_per_device)
    experiment = prepare(options.config, None, UserCode(), weightless=True)
    refuse_idle_keys(experiment)
    if budgets := planning.budget_rows(experiment):
        display.print_budgets(budgets, experiment.config.privacy)
    display.print_plan(planning.plan(experiment, options.thresholds))
    if experiment.config.runtime.engine == "simulator" and not experiment.trainers:
        display.print_memory(planning.memory(experiment))


def predict(options: Namespace) -> None:
    from fedjax_ssp.cli.predictions import predict_file, write_predictions

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # like every table that we read, whatever the locale
    with model_folder(options.folder) as folder:
        model = load_from(folder, None, options.trust_code, options.device)
        encoding = folder.read_manifest()["encoding"]
        keys = folder.read_config(False, keys=[]).data
    write_predictions(
        predict_file(model, encoding, keys, options.file, options.probabilities, options.keep, options.explain),
        sys.stdout,
    )


def generate(options: Namespace) -> None:
    set_up_jax(cpu_devices=1)
    model = load_model(options.folder, trust_code=options.trust_code, device=options.device)
    prompt = options.prompt
    if options.chat or options.system:
        prompt = [{"role": "user", "content": options.prompt}]
        if options.system:
            prompt.insert(0, {"role": "system", "content": options.system})
    print(for_terminal(model.generate(prompt, options.max_tokens, options.temperature, options.seed)))


def export(options: Namespace) -> None:
    load_model(options.folder, trust_code=options.trust_code, device=options.device).export(options.out, options.format)
    print(f"Wrote {options.out}")


def measure(options: Namespace) -> None:
    if options.config.model.trainer:
        raise InputError("model.trainer: measure times the step of a Flax model. Time your own trainer's train.")
    set_up_jax(fewest=options.config.runtime.accelerators_per_device)
    experiment = prepare(options.config, None, UserCode())
    refuse_idle_keys(experiment)
    seconds = measure_step_seconds(experiment)
    print(f"step_seconds = {seconds:.4g}")
    print(f"# On one {jax.local_devices()[0].device_kind} accelerator. If it is the fleet's fastest device:")
    print(f"# --fleet.slowest_step_seconds {seconds * options.config.fleet.spread:.4g}")


def replay(options: Namespace) -> None:
    set_up_jax()
    with results_folder(options.folder, with_model=True) as folder:
        print(f"largest_difference = {largest_difference(folder, options.data, options.trust_code):.3g}")


def node(options: Namespace) -> None:
    ray_cluster.serve_node(options.name, options.head or options.join, bool(options.head), options.ray_options)
