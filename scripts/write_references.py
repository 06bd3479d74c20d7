"""Writes the generated pages of docs/reference from the code. A test fails if they are out of date."""

import inspect
import re
import textwrap
from pathlib import Path
from typing import Any

import fedjax_ssp as fs
from fedjax_ssp.config.reference import Key, sections
from fedjax_ssp.disclosure.wording import manual_table

DOCS = Path(__file__).parents[1] / "docs/reference"
NOTE = "`scripts/write_references.py` writes this page from the code."
# What the examples of the functions take as given.
PRELUDE = """\
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd

import fedjax_ssp as fs

x = np.random.default_rng(0).normal(size=(200, 3))
y = np.where(x[:, 0] > 0, "yes", "no")
config = fs.Config(data={"devices": 4}, model={"name": "linear"}, stop={"updates": 20})
"""


def keys_page() -> str:
    def row(key: Key) -> str:
        choices = f" Choices: {', '.join(f'`{one}`' for one in key.choices)}." * bool(key.choices)
        return f"| `{key.name}` | {key.default and f'`{key.default}`'} | {key.help.replace('*', '&ast;')}{choices} |"

    parts = [
        f"# Keys\n\nEach goes in a [TOML file](files.md#configuration), in `fs.Config`, or on the command line. {NOTE}"
    ]
    for name, (about, keys) in sections().items():
        parts += [f"## {name}", about, "\n".join(["| Key | Default | Meaning |", "|---|---|---|", *map(row, keys)])]
    return "\n\n".join(filter(None, parts)) + "\n"


def functions_page() -> str:
    parts = [f"# Functions and classes\n\n{NOTE} The tests run its examples, after this:", f"```python\n{PRELUDE}```"]
    for name in sorted(fs.__all__, key=str.lower):
        parts += _entry(name, getattr(fs, name))
    return "\n\n".join(filter(None, parts)) + "\n"


def outputs_page() -> str:
    about = (
        "This is all that can leave a site, in the words that its officer is shown. A site stops any field that is not "
        "listed here for the running study. The numbers are for the default `privacy.smallest_cell` of five. "
        "[Disclosure control](disclosure.md) explains the rules. Under [DP-SGD](privacy.md), only the status, the "
        f"names of columns, the form of the data, the timings and the two outputs with noise leave. {NOTE}"
    )
    return f"# What leaves a site\n\n{about}\n\n{manual_table()}\n"


def _entry(name: str, thing: Any) -> list[str]:
    text, *blocks = re.split(r"^(Args|Raises|Example):\n", inspect.getdoc(thing) or "", flags=re.MULTILINE)
    titled = {title: textwrap.dedent(block).strip() for title, block in zip(blocks[::2], blocks[1::2], strict=True)}
    parts = [f"## fs.{name}", f"`{name}{_signature(thing)}`" if inspect.isfunction(thing) else "", text.strip()]
    for title, heading in (("Args", "Argument"), ("Raises", "Raises")):
        entries = [re.sub(r"\s+", " ", one).partition(": ") for one in re.split(r"\n(?=\S)", titled.get(title, ""))]
        parts += _table(heading, {key: meaning for key, _, meaning in entries if key})
    own = {key: one for key, one in vars(thing).items() if not key.startswith("_")} if inspect.isclass(thing) else {}
    members = {
        key + (_signature(one) if inspect.isfunction(one) else ""): one.__doc__
        for key, one in own.items()
        if (inspect.isfunction(one) or hasattr(one, "fget") or hasattr(one, "func")) and one.__doc__
    }
    return [*parts, *_table("Member", members), f"```pycon\n{titled['Example']}\n```"]


def _signature(function: Any) -> str:
    def plain(parameter: inspect.Parameter) -> inspect.Parameter:
        is_code = inspect.isfunction(parameter.default)
        return parameter.replace(annotation=parameter.empty, default=... if is_code else parameter.default)

    parameters = [plain(one) for one in inspect.signature(function).parameters.values() if one.name != "self"]
    return str(inspect.Signature(parameters)).replace("Ellipsis", "...")


def _table(heading: str, rows: dict[str, str]) -> list[str]:
    lines = [f"| `{key}` | {meaning} |" for key, meaning in rows.items()]
    return ["\n".join([f"| {heading} | |", "|---|---|", *lines])] * bool(rows)


PAGES = {"keys.md": keys_page, "functions.md": functions_page, "outputs.md": outputs_page}

if __name__ == "__main__":
    for page, make in PAGES.items():
        (DOCS / page).write_text(make(), encoding="utf-8")
