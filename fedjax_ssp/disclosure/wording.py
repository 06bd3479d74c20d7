"""The approval text, `--dry-run` and the manual's table, all made from the declarations in `studies/`."""

import hashlib
import json
import textwrap
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from fedjax_ssp.config import Config, code_references
from fedjax_ssp.disclosure import limits
from fedjax_ssp.disclosure.studies import OUTPUTS, STUDIES, outputs_of
from fedjax_ssp.disclosure.studies.declarations import Output
from fedjax_ssp.disclosure.study_names import PROTOCOL
from fedjax_ssp.inputs.text import printable

_WIDTH = 100
_MAX_SHOWN = 600  # characters of one line of --dry-run
_SUMS_RISK = "Secure aggregation is off, so a dishonest coordinator could use these sums to work out individual values."
_UPDATES_RISK = (
    "DP-SGD and secure aggregation are off, so a dishonest coordinator could use the updates to reconstruct individual "
    "rows."
)
_ALL_ROUND = (
    "Some count at this site, or the difference between two, is only a few people. So every analysis rounds its "
    "counts. The exact numbers of rows in a regression can still be worked out, even from its published files."
)
_EACH_ROUNDS = (
    "No small count has been found so far. If scoring a model brings one up, only that analysis rounds its counts, "
    "and the exact counts of the others can narrow it down."
)
# For --dry-run. A field that is in none of these three is shown by its own name.
_OF_THE_TABLE = {
    "summary.examples": "rows with an outcome",
    "summary.training_examples": "rows for training",
    "summary.evaluated_examples": "rows for testing",
    "summary.unlabelled": "rows with no outcome",
    "summary.rounding": "counts are multiples of",
    "summary.digest": "hash of the table",
    "summary.labels": "classes of the outcome",
    "summary.label_counts": "rows in each class",
    "summary.group_column": "column that identifies people",
    "table.rows": "rows in the figures below",
    "table.left_out": "columns that are left out",
    "table.with_missing": "columns with a missing value",
    "describe.is_rounded": "counts are rounded",
    "describe.capped": "columns with a value that is capped or left out",
    "describe.groups": "figures of each group",
    "describe.log_rank": "log-rank sums",
    "describe.ineligible": "rows excluded by each criterion",
}
_OF_A_COLUMN: dict[str, Callable[[Any], str]] = {
    "table.given": lambda count: f"{count:,} values",
    "table.non_zero": lambda count: f"about {count:,} not zero",
    "describe.missing": lambda count: f"{count:,} missing",
    "describe.levels": lambda rows: "rows by level: " + ", ".join(f"{level} {count}" for level, count in rows.items()),
    "describe.unnamed": lambda count: f"{count:,} in rare levels",
    "describe.headers": lambda header: f"spelt {header}",
    "describe.answers": lambda words: f"the words {_shown(words)}",
    "describe.bars": lambda bars: f"{len(bars[1])} bars for its quartiles",
    "table.categories": lambda names: f"the categories {_shown(names)}",
    "table.orders": lambda names: f"in the order {_shown(names)}",
    "table.units": lambda unit: f"the unit {unit}",
    "table.moments": lambda moments: f"mean {moments[1]:.6g}, SD {moments[2] ** 0.5:.6g}" if moments[0] else "",
    "table.histograms": lambda histogram: f"a histogram of {len(histogram[1])} bars",
}
_COLUMN_NAMES = ("table.columns", "summary.columns")


class ShownStudy(NamedTuple):
    """What an approval says of one study."""

    kind: str
    config: Config
    columns: str
    rare_levels: Sequence[str] = ()
    model_of: str | None = None  # the earlier analysis of a protocol whose model it scores


def approval_text(kind: str, config: Config, asker: str, columns: str, rare_levels: Sequence[str] = ()) -> str:
    """Return a study in words, for the person who decides on it."""
    lines = [f"  Who asks: {printable(asker)}", f"  What for: {printable(STUDIES[kind].purpose(config))}"]
    lines.append(f"  Columns: {printable(columns)}")
    if expressions := config.expressions.shown:
        lines.append("  Filters, derived variables and formulas:")
        lines += [f"    {printable(expression)}" for expression in expressions]
        lines += _about_products([config])
    if rare_levels:
        lines.append("  Rare at this site:")
        lines += _paragraph(_about_rare_levels(rare_levels, config))
    lines.append("  What will leave this site:")
    for output in outputs_of(kind, config):
        lines += _paragraph(f"{output.title}. {_text_of(output, config)}")
    if code := code_references(config):
        lines.append("  Code that this site will run, which can put anything into the updates and scores:")
        lines += [f"    {printable(name)}, for {key}" for key, name in code]
    return "\n".join(lines)


def protocol_text(heading: Mapping[str, str], analyses: Mapping[str, ShownStudy], asker: str, rounds: bool) -> str:
    """Return a protocol in words, with what its analyses have in common said once. `rounds` if they all round."""
    lines = [
        f"  Protocol: {heading['title']}",
        f"  Who asks: {heading['investigator']}, through {asker}",
        f"  What for: {' '.join(heading['purpose'].split())}",
        f"  Until: the end of {heading['expires']}, by this site's clock",
    ]
    expressions = {name: study.config.expressions.shown for name, study in analyses.items()}
    shared = [text for text, names in _analyses_by_text(expressions).items() if len(names) == len(analyses)]
    if shared:
        lines += ["  Filters, derived variables and formulas of every analysis:", *(f"    {text}" for text in shared)]
    lines.append("  The analyses:")
    for number, (name, study) in enumerate(analyses.items(), 1):
        purpose = f"to score the model of {study.model_of}" if study.model_of else None
        lines.append(f"    {number}. {name}: {purpose or STUDIES[study.kind].purpose(study.config)}")
        lines += [f"       {text}" for text in expressions[name] if text not in shared]
        lines.append(f"       Columns: {study.columns}")
    lines = [*map(printable, lines), *_about_products(study.config for study in analyses.values())]

    def paragraphs(texts: Mapping[str, Sequence[str]]) -> list[str]:
        said = [
            text if len(names) == len(analyses) else f"{text} (In {', '.join(names)}.)"
            for text, names in _analyses_by_text(texts).items()
        ]
        return [line for text in said for line in _paragraph(text)]

    rare = {name: [_about_rare_levels(s.rare_levels, s.config)] for name, s in analyses.items() if s.rare_levels}
    if rare:
        lines += ["  Rare at this site:", *paragraphs(rare)]
    if len(analyses) > 1:
        lines += ["  Counts:", *_paragraph(_ALL_ROUND if rounds else _EACH_ROUNDS)]
    leaving = {
        name: [
            f"{output.title}. {_text_of(output, study.config)}"
            for output in (*outputs_of(PROTOCOL, study.config), *outputs_of(study.kind, study.config))
        ]
        for name, study in analyses.items()
    }
    return "\n".join([*lines, "  What will leave this site. Each limit holds for each analysis:", *paragraphs(leaving)])


def output_hashes(kind: str, config: Config, analysis: str = "") -> list[str]:
    """Return a hash of the words and the fields of each output. An approval covers only those that it has stored."""
    described = ([analysis, each.title, _text_of(each, config), each.fields] for each in outputs_of(kind, config))
    return [hashlib.sha256(json.dumps(output).encode()).hexdigest()[:16] for output in described]


def _analyses_by_text(texts: Mapping[str, Sequence[str]]) -> dict[str, list[str]]:
    """Return the analyses that have each text, given the texts of each analysis."""
    analyses: dict[str, list[str]] = {}
    for name, own in texts.items():
        for text in dict.fromkeys(own):
            analyses.setdefault(text, []).append(name)
    return analyses


def dry_run_text(kind: str, config: Config, fields: Mapping[str, Any]) -> str:
    """Return the values that would leave at the start of a study, given them as `gate.fields_in` names them."""
    declared = dict.fromkeys(name for output in outputs_of(kind, config) for name in output.fields if name in fields)
    lines = [
        f"{_OF_THE_TABLE.get(name, name.partition('.')[2].replace('_', ' '))}: {_shown(fields[name])}"
        for name in declared
        if name not in _OF_A_COLUMN and name not in _COLUMN_NAMES
    ]
    for place, column in enumerate(fields.get("table.columns", ())):
        facts = []
        for name in filter(_OF_A_COLUMN.get, declared):
            value = fields[name].get(column) if isinstance(fields[name], dict) else fields[name][place]
            facts.append(value and _OF_A_COLUMN[name](value))
        lines.append(f"column {column}: {'; '.join(filter(None, facts)) or 'its name'}")
    return "\n".join(["  The values that it would send at the start:", *(f"    {_cut(line)}" for line in lines)])


def manual_table() -> str:
    """Return the declarations as a Markdown table, at the default minimum cell size."""
    blanks = _blanks(Config()) | {"epsilon": "`privacy.epsilon`", "delta": "`privacy.delta`"}
    blanks["iterations"] = f"{limits.ITERATIONS} ({limits.RIDGE_ITERATIONS} with a ridge)"
    masks = "Without secure aggregation, a dishonest coordinator could"
    blanks["sums_risk"] = f"{masks} use these sums to work out individual values."
    blanks["updates_risk"] = f"{masks} use the updates to reconstruct individual rows."
    lines = ["| Output | In | What leaves | Rule | Fields |", "|---|---|---|---|---|"]
    for output in OUTPUTS:
        fields = ", ".join(dict.fromkeys(f"`{name.rpartition('.')[2]}`" for name in output.fields))
        cells = [output.title, _when(output), output.what.format(**blanks), output.rule.format(**blanks), fields]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def _when(output: Output) -> str:
    """Return the kinds of study that disclose an output, and under which conditions."""
    kinds = ", ".join(f"`{study.name}`" for study in STUDIES.values() if output in study.outputs) or f"`{PROTOCOL}`"
    return "; ".join([kinds, *(condition.words for condition in output.conditions)])


def _text_of(output: Output, config: Config) -> str:
    return f"{output.what} {output.rule}".format(**_blanks(config)).strip()


def _blanks(config: Config) -> dict[str, Any]:
    """Return the words for each blank in the texts of `studies/`."""
    privacy = config.privacy
    masked = (
        f"Secure aggregation is on: they are masked, so that the coordinator can read only their total over "
        f"{privacy.secure_sum} sites or more, unless the helper colludes with it. "
        "Totals over different sets of sites can be subtracted."
    )
    return {
        "K": privacy.smallest_cell,
        "K_less_1": privacy.smallest_cell - 1,
        "iterations": limits.iterations(config),
        "sums_risk": masked if privacy.secure_sum else _SUMS_RISK,
        "updates_risk": masked.replace("they are", "the changes are") if privacy.secure_sum else _UPDATES_RISK,
        "epsilon": f"{privacy.epsilon or 0:g}",
        "delta": f"{privacy.delta:g}",
    }


def _about_products(configs: Iterable[Config]) -> list[str]:
    """Return the warning about a formula's interactions and splines, if an unmasked regression has any."""
    for config in configs:
        formulas = filter(None, [config.expressions.formula, config.expressions.propensity])
        has_cells = any(len(term) > 1 or term[0].knots for formula in formulas for term in formula.terms)
        if has_cells and config.is_exact_fit and not config.privacy.secure_sum:
            return [
                "  An interaction (a * b) or a piece of a spline can rest on a few of your people, even if each column",
                "  is common. The sums that fit the model could then expose them.",
            ]
    return []


def _about_rare_levels(levels: Sequence[str], config: Config) -> str:
    """Return the approval's warning about the levels that few of the site's people have."""
    text = f"Fewer than {config.privacy.smallest_cell} of your people have {'; '.join(levels)}. Their rows are used."
    if config.privacy.secure_sum:
        return (
            f"{text} Secure aggregation hides this site's sums among the others'. A second fit without this "
            "site could still expose those people, by subtraction."
        )
    return f"{text} The sums that fit the model could expose those people, since secure aggregation is off."


def _paragraph(text: str) -> list[str]:
    return textwrap.wrap(text, _WIDTH, initial_indent="    - ", subsequent_indent="      ", break_on_hyphens=False)


def _shown(value: Any) -> str:
    if isinstance(value, dict):
        return "; ".join(f"{key}: {_shown(item)}" for key, item in value.items())
    if isinstance(value, list | tuple):
        return ", ".join(f"({_shown(item)})" if isinstance(item, list | tuple) else _shown(item) for item in value)
    return "yes" if value is True else str(value)


def _cut(line: str) -> str:
    return printable(line if len(line) <= _MAX_SHOWN else f"{line[:_MAX_SHOWN]} and so on")
