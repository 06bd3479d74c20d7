"""Says in words what a site would tell about its table."""

from fedjax_ssp.config import Config, code_references
from fedjax_ssp.data.columns import TableSummary
from fedjax_ssp.data.consent import FEWEST_PEOPLE
from fedjax_ssp.data.summaries import Summary
from fedjax_ssp.deploy.sites.safeguard import Wording
from fedjax_ssp.deploy.sites.safeguards import SAFEGUARDS


def disclosure(config: Config, summary: Summary) -> str:
    smallest_cell = max(FEWEST_PEOPLE, config.privacy.smallest_cell)
    wording = _wording(config)
    lines = [
        "This site would tell the coordinator, once:",
        *(f"  {line.format(summary=summary)}" for line in wording.counts),
        *(_columns(summary.table) if summary.table else [f"  the shape of an example: {summary.input_shape}"]),
    ]
    facts = {
        f"the labels in {config.data.label_column}": summary.labels and ", ".join(map(str, summary.labels)),
        "the examples of each": summary.label_counts,
        "the target's mean and variance": summary.target_mean_and_variance,
        "each feature's mean, and its variance": summary.mean_and_variance,
        "the name of the column that shows its people": summary.group_column,
        "how many had the event, and how many were censored, by some round times": summary.life_table
        and summary.life_table[1:3],
        "the characters": summary.alphabet and repr(summary.alphabet),
        "the number of codes": summary.tokens,
        "the name of the text's column": summary.text_column,
    }
    lines += [f"  {name}: {value}" for name, value in facts.items() if value]
    lines += [
        f"A category or a mean that fewer than {smallest_cell} people have is not told.",
        "Which rows are held out depends on the site's place in the run, so these figures may differ a little.",
        *wording.while_training,
        *(f"It would run {name}, for {key}." for key, name in code_references(config)),
        "Nothing about the table has been sent.",
    ]
    return "\n".join(lines)


def study_in_words(kind: str, config: Config, asker: str, columns: str) -> str:
    """For whoever approves it."""
    keys, cell = config.data, config.privacy.smallest_cell
    outcome = keys.label_column + f", at the time in {keys.time_column}" * bool(keys.time_column)
    model = config.model.pretrained or config.model.name
    purposes = {
        "describe": "to describe the table, as Table 1 of a paper does",
        "newton": f"to fit a regression of {outcome}",
        "train": f"to train the model {model} with {config.method.name}"
        + f", to predict {outcome}" * (keys.task != "next_token"),
        "evaluate": f"to score a finished model ({model}) that predicts {outcome}",
    }
    wording = _wording(config, describes=kind == "describe")
    if kind == "evaluate":
        leaves = [
            f"Once it would send its number of rows and of each class, or its target's mean and variance; "
            "the model's scores; "
            f"and the mean risks of groups of {cell} people or more."
        ]
    else:
        leaves = [*wording.once, *(wording.while_training if kind != "describe" else ())]
    leaves += [f"It would run {name}, for {key}." for key, name in code_references(config)]
    return "\n".join(
        [
            f"  Who asks: {asker}",
            f"  What for: {purposes[kind]}",
            f"  Columns: {columns}",
            "  What will leave this site:",
            *(f"    {line}" for line in leaves),
        ]
    )


def _columns(table: TableSummary) -> list[str]:
    def told(at: int, name: str) -> str:
        count, mean, variance = table.moments[at] if table.moments else (0, 0, 0)
        lacking = f"; {table.rows - table.given[at]:,} missing" * (table.given[at] < table.rows)
        if name in table.categories:
            return f"the categories {', '.join(table.categories[name]) or '(none)'}{lacking}"
        non_zero = f", {table.non_zero[at]:,} not zero" if table.non_zero and table.non_zero[at] else ""
        unit = f"; the unit {table.units[name]}" if table.units and name in table.units else ""
        cells = len(table.histograms[name].counts) if table.histograms and name in table.histograms else 0
        unit += f"; a histogram of {cells} cells" * bool(cells)
        return (f"mean {mean:.4g}, variance {variance:.4g}{non_zero}" if count else "its name") + lacking + unit

    lines = [f"  column {name}: {told(at, name)}" for at, name in enumerate(table.columns)]
    return lines + [f"  column {name}: that it is left out, since {reason}" for name, reason in table.left_out.items()]


def _wording(config: Config, describes: bool = False) -> Wording:
    """As the study's safeguards leave it."""
    keys, cell = config.data, config.privacy.smallest_cell
    summary = "each column's name, number of missing values, mean and variance, or categories"
    summary += ", and a histogram" * (describes or bool(keys.bins)) + "; the counts of categories" * describes
    summary += "; events and censorings on a coarse grid of times" * bool(keys.time_column)
    once = [
        f"Once it would send its number of rows; {summary}.",
        f"That has no cell of under {cell} people, and no minimum or maximum but as one of a few common codes.",
    ]
    counts = [
        "examples: {summary.examples:,}, of which {summary.training_examples:,} for training",
        "a keyed hash of the table, by which a later start shows that it is the same",
    ]
    wording = Wording(once, counts, *(_in_a_fit(config) if config.method.name == "newton" else _in_training(config)))
    for safeguard in SAFEGUARDS:
        wording = safeguard.worded(config, wording)
    return wording._replace(while_training=[line.format(update=wording.update) for line in wording.while_training])


def _in_a_fit(config: Config) -> tuple[str, list[str]]:
    return "its exact numbers of rows, people and events, and its loss, gradient and Hessian", [
        f"In each of about {'thirty' if config.model.ridge else 'ten'} exchanges it would send {{update}}.",
        "Gradients and Hessians can reveal small cells, such as how many have both of two rare categories.",
        *["It would send the model's scores on its held-out rows, and the mean risks of small groups of them."]
        * bool(config.data.test_share),
    ]


def _in_training(config: Config) -> tuple[str, list[str]]:
    return "its update of the model", [
        "With each job it would send {update}; its training loss, and the losses that it compared; and its timings.",
        "Updates can reveal rows.",
        "With each evaluation it would send sums, counts and histograms over its held-out rows, small cells included.",
        *["For some models it would send the sum of their losses over its validation rows."]
        * (config.eval.keep != "last"),
    ]
