"""The approval text, `--dry-run` and the manual's table, all made from the declarations in `outputs.py`."""

import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

from fedjax_ssp.config import Config, code_references
from fedjax_ssp.disclosure import allowance
from fedjax_ssp.disclosure.outputs import OUTPUTS, Output, outputs_of
from fedjax_ssp.text import printable

_WIDTH, _MAX_SHOWN = 100, 600
_SUMS_RISK = (
    "A dishonest coordinator could still use these sums to work out individual values; secure aggregation prevents "
    "that."
)
_UPDATES_RISK = (
    "A dishonest coordinator could use the updates to reconstruct individual rows. Only DP-SGD or secure aggregation "
    "prevents that."
)


def approval_text(kind: str, config: Config, asker: str, columns: str, rare_levels: Sequence[str] = ()) -> str:
    """Return a study in words, for the person who decides on it."""
    lines = [f"  Who asks: {printable(asker)}", f"  What for: {printable(_purpose(kind, config))}"]
    lines += [f"  Columns: {printable(columns)}", "  What will leave this site:"]
    for output in outputs_of(kind, config):
        lines += _paragraph(f"{output.title}. {_text_of(output, config)}")
    if rare_levels:
        lines.append("  Rare at this site:")
        lines += _paragraph(_about_rare_levels(rare_levels, config))
    if code := code_references(config):
        lines.append("  Code that this site will run, which can put anything into the updates and scores:")
        lines += [f"    {printable(name)}, for {key}" for key, name in code]
    return "\n".join(lines)


def dry_run_text(kind: str, config: Config, fields: Mapping[str, Any]) -> str:
    """Return the values that would leave at the start of a study, given them as `gate.fields_in` names them."""
    lines = ["  The values that it would send at the start:"]
    for output in outputs_of(kind, config):
        if names := [name for name in output.fields if name in fields]:
            lines.append(f"    {output.title}")
            lines += [f"      {name.partition('.')[2]}: {_shown(name, fields)}" for name in names]
    return "\n".join(lines)


def manual_table() -> str:
    """Return the declarations as a Markdown table, at the default smallest cell."""
    blanks = _blanks(Config()) | {"epsilon": "`privacy.epsilon`", "delta": "`privacy.delta`"}
    blanks["iterations"] = f"{allowance.ITERATIONS} ({allowance.RIDGE_ITERATIONS} with a ridge)"
    lines = ["| Output | In | What leaves | Rule | Fields |", "|---|---|---|---|---|"]
    for output in OUTPUTS:
        fields = ", ".join(dict.fromkeys(f"`{name.rpartition('.')[2]}`" for name in output.fields))
        cells = [output.title, output.when.words, output.what.format(**blanks), output.rule.format(**blanks), fields]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def _purpose(kind: str, config: Config) -> str:
    keys = config.data
    outcome = f"{keys.label_column}, at the time in {keys.time_column}" if keys.time_column else keys.label_column
    model = config.model.pretrained or config.model.name
    if kind == "describe":
        return "to describe the table, as Table 1 of a paper does"
    if kind == "newton":
        return f"to fit a regression of {outcome}"
    if kind == "evaluate":
        return f"to score a finished model ({model}) that predicts {outcome}"
    training = f"to train the model {model} with {config.method.name}"
    return training if keys.task == "next_token" else f"{training}, to predict {outcome}"


def _text_of(output: Output, config: Config) -> str:
    return f"{output.what} {output.rule}".format(**_blanks(config)).strip()


def _blanks(config: Config) -> dict[str, Any]:
    privacy = config.privacy
    masked = (
        f"Secure aggregation is on: they are masked, so that the coordinator can read only their total over "
        f"{privacy.secure_sum} sites or more, unless the helper colludes with it."
    )
    return {
        "K": privacy.smallest_cell,
        "K_less_1": privacy.smallest_cell - 1,
        "iterations": allowance.limits(config)["derivatives"],
        "sums_risk": masked if privacy.secure_sum else _SUMS_RISK,
        "updates_risk": masked.replace("they are", "the changes are") if privacy.secure_sum else _UPDATES_RISK,
        "epsilon": f"{privacy.epsilon or 0:g}",
        "delta": f"{privacy.delta:g}",
    }


def _about_rare_levels(levels: Sequence[str], config: Config) -> str:
    text = f"Fewer than {config.privacy.smallest_cell} of your people have {'; '.join(levels)}. Their rows are used."
    if config.privacy.secure_sum:
        return f"{text} Secure aggregation keeps this site's sums, and so those people, from the coordinator."
    return f"{text} The sums that fit the model could expose those people, since secure aggregation is off."


def _paragraph(text: str) -> list[str]:
    return textwrap.wrap(text, _WIDTH, initial_indent="    - ", subsequent_indent="      ", break_on_hyphens=False)


def _shown(name: str, fields: Mapping[str, Any]) -> str:
    value = fields[name]
    if name == "table.moments":
        value = [f"mean {mean:.6g}, SD {variance**0.5:.6g}" if rows else "-" for rows, mean, variance in value]
    if name in ("table.moments", "table.given", "table.non_zero", "describe.missing"):
        value = "; ".join(f"{column} {one}" for column, one in zip(fields["table.columns"], value, strict=True))
    text = printable(str(value))
    return text if len(text) <= _MAX_SHOWN else f"{text[:_MAX_SHOWN]} and so on"
