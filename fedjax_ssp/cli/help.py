"""Help that fits a screen and begins with examples. `--help-keys` lists the config keys."""

import argparse
import functools
import shutil
import textwrap
from typing import Any

from fedjax_ssp.config.reference import sections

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
