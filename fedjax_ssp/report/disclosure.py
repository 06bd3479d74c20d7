"""Says in words what a site would tell about its table."""

from fedjax_ssp.config import Config, code_references
from fedjax_ssp.data.columns import TableSummary
from fedjax_ssp.data.consent import FEWEST_PEOPLE
from fedjax_ssp.data.summaries import Summary


def disclosure(config: Config, summary: Summary) -> str:
    lines = [
        "This site would tell the coordinator, once:",
        *_counts(config, summary),
        *(_columns(summary.table) if summary.table else [f"  the shape of an example: {summary.input_shape}"]),
    ]
    facts = {
        f"the labels in {config.data.label_column}": summary.labels and ", ".join(map(str, summary.labels)),
        "the examples of each": summary.label_counts,
        "the target's mean and variance": summary.target_mean_and_variance,
        "each feature's mean, and its variance": summary.mean_and_variance,
        "the name of the column that shows its people": summary.group_column,
        "the characters": summary.alphabet and repr(summary.alphabet),
        "the number of codes": summary.tokens,
        "the name of the text's column": summary.text_column,
    }
    lines += [f"  {name}: {value}" for name, value in facts.items() if value]
    lines += [
        f"A category or a mean that fewer than {FEWEST_PEOPLE} people have is not told.",
        "Which rows are held out depends on the site's place in the run, so these figures may differ a little.",
        *_while_training(config),
        *(f"It would run {name}, for {key}." for key, name in code_references(config)),
        "Nothing about the table has been sent.",
    ]
    return "\n".join(lines)


def _counts(config: Config, summary: Summary) -> list[str]:
    if config.privacy.level == "example":
        return [f"  its number of people, {summary.examples:,}, with noise added"]
    return [
        f"  examples: {summary.examples:,}, of which {summary.training_examples:,} for training",
        "  a keyed hash of the table, by which a later start shows that it is the same",
    ]


def _columns(table: TableSummary) -> list[str]:
    def told(at: int, name: str) -> str:
        count, mean, variance = table.moments[at] if table.moments else (0, 0, 0)
        lacking = f"; {table.rows - table.given[at]:,} missing" * (table.given[at] < table.rows)
        if name in table.categories:
            return f"the categories {', '.join(table.categories[name]) or '(none)'}{lacking}"
        non_zero = f", {table.non_zero[at]:,} not zero" if table.non_zero and table.non_zero[at] else ""
        unit = f"; the unit {table.units[name]}" if table.units and name in table.units else ""
        return (f"mean {mean:.4g}, variance {variance:.4g}{non_zero}" if count else "its name") + lacking + unit

    lines = [f"  column {name}: {told(at, name)}" for at, name in enumerate(table.columns)]
    return lines + [f"  column {name}: that it is left out, since {reason}" for name, reason in table.left_out.items()]


def _while_training(config: Config) -> list[str]:
    privacy, update = config.privacy, "its update of the model"
    if privacy.secure_sum:
        update += f", masked so that only a sum over {privacy.secure_sum} sites or more can be read"
    if privacy.level == "example":
        return [
            f"With each job it would send {update}; a noisy difference of two losses; and its timings.",
            f"Each person would be protected at epsilon {privacy.epsilon:g} and delta {privacy.delta:g}.",
            "No score would be sent.",
        ]
    return [
        f"With each job it would send {update}; its training loss, and the losses that it compared; and its timings.",
        "With each evaluation it would send sums, counts and histograms over its held-out rows.",
        *["For some models it would send the sum of their losses over its validation rows."]
        * (config.eval.keep != "last"),
    ]
