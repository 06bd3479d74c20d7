"""Help that fits a screen and begins with examples. `--help-keys` lists the config keys."""

import argparse
import functools
import shutil
import textwrap
from typing import Any

from fedjax_ssp.config.reference import sections

# For each command: what it is for, and examples of its arguments.
COMMANDS = {
    "train": (
        "train one model, or continue a run",
        [
            "",
            "--data.source rows.csv --data.label_column ill --out run",
            "run.toml --method.name fedavg --stop.time 60",
        ],
    ),
    "describe": (
        "summarise the data (Table 1), site by site",
        ["--data.source hospitals/ --data.label_column ill --out table", "run.toml --keys keys --listen 0.0.0.0:8443"],
    ),
    "evaluate": (
        "score a model on labelled rows",
        ["run rows.csv", "run --keys keys --listen 0.0.0.0:8443 --out scores"],
    ),
    "compare": (
        "compare methods on the same fleet, data and seeds",
        ["--methods nowait_plus fedavg --stop.accuracy 0.9"],
    ),
    "report": ("rebuild a report.html", ["run"]),
    "plan": ("show waiting and traffic, without training", ["--fleet.table devices.csv --thresholds 1 2 4"]),
    "predict": ("print a model's predictions for a file", ["run rows.csv --probabilities > risks.csv"]),
    "generate": ("continue a text, or answer a chat", ['run "Once upon a time" --max-tokens 50']),
    "export": (
        "write a model for PEFT, transformers or ONNX",
        ["run --out adapter", "run --format transformers --out model", "run --format onnx --out model.onnx"],
    ),
    "measure": ("time a local step on this machine", ["--model.name lenet --data.source fashion_mnist"]),
    "fedscale": ("turn FedScale's tables into a fleet", ["client_device_capacity client_behave_trace --out fleet"]),
    "node": ("run a node of a Ray cluster", ["north --head 10.0.0.1:6379", "south --join 10.0.0.1:6379"]),
    "replay": ("recompute a run from its event log", ["run"]),
    "invite": ("write an invitation for a site", ["north --keys keys --url https://10.0.0.1:8443 --out north.inv"]),
    "revoke": ("withdraw a site's access", ["north --keys keys"]),
    "serve": ("coordinate the invited sites", ["run.toml --keys keys --listen 0.0.0.0:8443 --out run"]),
    "join": ("take part in a study with this site's data", ["north.inv --keys keys --data rows.csv --dry-run"]),
    "policy": ("set what a site allows, and map its columns", ["--keys keys --forbid-column hiv --rename alter=age"]),
    "approve": ("approve or refuse a study at a site", ["--keys keys", "3f2a91c0 --keys keys --refuse"]),
    "audit": ("verify and summarise a site's audit log", ["--keys keys"]),
    "helper": ("run the second party of secure aggregation", ["--keys keys --listen 0.0.0.0:8444"]),
}
FIRST_EXAMPLES = ["train", "train --data.source rows.csv --data.label_column ill", "COMMAND --help"]


class Parser(argparse.ArgumentParser):
    """An argument parser whose help begins with examples."""

    def __init__(self, prog: str, examples: list[str], **options: Any) -> None:
        super().__init__(
            prog, formatter_class=functools.partial(argparse.HelpFormatter, max_help_position=26), **options
        )
        self._examples = examples

    def format_help(self) -> str:
        lines = [f"  {self.prog} {example}".rstrip() for example in self._examples]
        return "\n".join(["Examples:", *lines, "", super().format_help()])


class KeysHelp(argparse.Action):
    """The action of `--help-keys`: print the config keys of one section or of all, and exit."""

    def __call__(self, parser: argparse.ArgumentParser, options: Any, wanted: Any, flag: str | None = None) -> None:
        width = min(shutil.get_terminal_size().columns, 120)
        for name, (about, keys) in sections().items():
            if wanted in (None, name):
                print(f"\n[{name}] {about}" if about else "")
                for key in keys:
                    print(f"  --{key.name} (default: {key.default})" if key.default else f"  --{key.name}")
                    text = key.help
                    if key.choices:
                        text += f" Choices: {', '.join(key.choices)}."
                    print(textwrap.fill(text, width, initial_indent=" " * 6, subsequent_indent=" " * 6))
        parser.exit()
