"""The arguments that the battery's commands share."""

import argparse
from collections.abc import Iterator
from pathlib import Path

from runs import Runs
from tasks import HALVES

from fedjax_ssp.cli.accelerators import set_up_jax


def shared_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--out", type=Path, required=True, help="the folder of results, which processes may share")
    parser.add_argument("--tasks", nargs="+", default=[], help="default: all of the half")
    parser.add_argument(
        "--data", type=Path, default=Path(), help="the folder with tinyshakespeare.txt and adult/adult.data.gz"
    )
    parser.add_argument(
        "--set",
        nargs="+",
        default=[],
        type=lambda pair: pair.partition("=")[::2],
        metavar="KEY=VALUE",
        help="more keys for the steered entrants, such as method.whiten=6",
    )
    return parser


def chosen_runs(arguments: argparse.Namespace, half: str, may_train: bool = True) -> Iterator[Runs]:
    """Yield the runs of each task that was asked for."""
    tasks = {task.name: task for task in HALVES[half]}
    if unknown := [name for name in arguments.tasks if name not in tasks]:
        raise SystemExit(f"--tasks: {unknown[0]} is not in the {half} half, which has {', '.join(tasks)}")
    set_up_jax(cpu_devices=1)  # it also keeps compiled programs on the disk
    for name in arguments.tasks or tasks:
        yield Runs(tasks[name], arguments.data, arguments.out, may_train)
