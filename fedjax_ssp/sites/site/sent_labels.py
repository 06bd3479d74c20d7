"""Names each number of a stored answer by its column, term or meaning, for the officer who checks it."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from fedjax_ssp.data.flow import by_criterion
from fedjax_ssp.disclosure.description import Group
from fedjax_ssp.scoring.scored import Scored

# What a site keeps beside an answer: the study's `criteria`, and a regression's `terms`, `cells` and `times`.
Names = Mapping[str, Sequence[str]]
# A name, and the names along each axis of the numbers under it.
Part = tuple[Any, ...]

_BY_COLUMN = ("given", "non_zero", "missing")
_MOMENTS = ("numbers", "mean", "variance")
_RISK_GROUP = ("mean log-odds", "class", "rows", "SD of log-odds")
_LINE = ("intercept", "slope")
_CAPPED = "people, counted up to the smallest cell"


def labelled(question: str, field: str, value: Any, answer: Mapping[str, Any], names: Names) -> Any:
    """Return a field's value with its lists as tables by name. `answer` has all the fields that were sent with it."""
    columns = answer.get("columns") or ()
    readers: dict[str, Callable[[], Any]] = {
        **dict.fromkeys(_BY_COLUMN, lambda: _named(columns, value)),
        "moments": lambda: _named(columns, [_named(_MOMENTS, figures) for figures in value]),
        "label_counts": lambda: _named(answer.get("labels") or (), value),
        "target_mean_and_variance": lambda: _named(_MOMENTS[1:], value),
        "ineligible": lambda: _named(_steps(names.get("criteria", ())), value),
        "histograms": lambda: {column: _histogram(*parts) for column, parts in value.items()},
        "bars": lambda: {column: _bars(*parts) for column, parts in value.items()},
        "life_table": lambda: _life_table(*value),
        "log_rank": lambda: _log_rank(*value),
        "groups": lambda: {name: _record(question, Group, group, answer) for name, group in value.items()},
        "totals": lambda: _cut(value, _parts_of_sum(question.removeprefix("propensity_"), names)),
        "hazards": lambda: _named(names.get("times", ()), value),
    }
    if question in ("score", "held_out"):
        has_classes = "accuracy" in answer.get("scores", ())
        readers = {
            "groups": lambda: {f"group {at}": _named(_RISK_GROUP, group) for at, group in enumerate(value, 1)},
            "weights": lambda: _named(_weights(len(value), has_classes), value),
            "predictions": lambda: _named(("mean", "variance", "covariance with the outcome"), value),
            "subgroups": lambda: {name: _record(question, Scored, scored, None) for name, scored in value},
        }
    elif question == "calibration":
        readers = {
            "gradient": lambda: _named(_LINE, value),
            "hessian": lambda: _named(_LINE, [_named(_LINE, row) for row in value]),
        }
    return readers[field]() if value and field in readers else value


def _named(names: Sequence[Any], values: Any) -> Any:
    """Return the values by their names. A value that has none goes by its place, so that none is hidden."""
    if not isinstance(values, list):
        return values
    keys = [*map(str, names[: len(values)]), *(f"value {at + 1}" for at in range(len(names), len(values)))]
    if len(set(keys)) < len(keys):
        keys = [f"{at}. {key}" for at, key in enumerate(keys, 1)]
    return dict(zip(keys, values, strict=True))


def _record(question: str, kind: Any, values: list[Any], whole: Mapping[str, Any] | None) -> dict[str, Any]:
    fields = _named(kind._fields, values)
    return {name: labelled(question, name, value, whole or fields, {}) for name, value in fields.items()}


def _steps(criteria: Iterable[str]) -> list[str]:
    return [step for criterion in criteria for step in by_criterion([criterion])]


def _weights(count: int, has_classes: bool) -> Sequence[str]:
    if has_classes:
        return ["widening of the AUC's variance by repeated rows"]
    return ["comparable pairs"] if count == 1 else ["mean of the outcome", "variance of the outcome"]


def _histogram(edges: list[float], counts: list[Any]) -> Any:
    ends = ["lowest", *edges, "highest"]
    return _named([f"{low} to {high}" for low, high in itertools.pairwise(ends)], counts)


def _bars(edges: list[float], counts: list[int], shared: list[float | None], unit: float) -> dict[str, Any]:
    return {"rows": _histogram(edges, counts), "value that most share": _histogram(edges, shared), "unit": unit}


def _life_table(rows: int, step: float, events: list, censored: list, rounding: int, ended: list) -> dict[str, Any]:
    times = [f"{step * number:.12g}" for number in range(1, len(events) + 1)]
    return {
        "rows": rows,
        "rounded to": rounding,
        "events up to each time": _named(times, events),
        "left follow-up before the events of the interval that ends at each time": _named(times, censored),
        "events and leavings before each time": _named(times, ended),
    }


def _log_rank(groups: list[str], excess: list[float], covariance: list[list[float]], is_complete: bool) -> Any:
    return {
        "events less those expected": _named(groups, excess),
        "their covariance": _named(groups, [_named(groups, row) for row in covariance]),
        "has all rows": is_complete,
    }


def _parts_of_sum(question: str, names: Names) -> list[Part]:
    """Return the layout of a regression's sum, as `analysis` lays it out. An answer may end before the last part."""
    terms = names.get("terms", ())
    if question == "derivatives":
        counts = ("rows", "people", "rows with the outcome", "sum of weights", "sum of squared weights", "loss")
        return [
            *((name,) for name in (*counts, "sum of squared Pearson residuals")),
            ("gradient of the loss, by standardised term", terms),
            ("its second derivatives or, for robust errors, the products of people's gradients", terms, terms),
        ]
    if question == "terms":
        levels = ["reference", *terms[1:]]
        return [
            ("rows left out for a missing value",),
            (_CAPPED, ("with the outcome", "without the outcome")),
            (f"{_CAPPED}, who differ from a term's usual value", terms),
            ("that value, standardised, if few differ", terms),
            ("its square", terms),
            (f"{_CAPPED}, in each group without a term", names.get("cells", ())),
            (f"{_CAPPED}, by level and outcome", levels, ("without", "with")),
            ("1 if the column is a quantity",),
        ]
    if question == "balance":
        return [
            part
            for arm in ("untreated", "treated")
            for part in [
                (f"{arm} rows",),
                (f"{arm}: weighted sums of the standardised terms", terms),
                (f"{arm}: sums of their products, before weighting", terms, terms),
            ]
        ]
    if question == "proportional_hazards":
        both = [*terms, *(f"{term} by time" for term in terms)]
        return [
            *((name,) for name in ("1 if too few events", "events", "sum of their scaled times", "sum of the squares")),
            ("gradient", terms),
            ("gradient by time", terms),
            ("second derivatives", terms, terms),
            ("second derivatives by time", terms, terms),
            ("products of people's gradients", both, both),
        ]
    if question == "pooled_baseline":
        places = names.get("times", ())
        return [("total weight times the rise in the baseline hazard", places), ("total weight", places)]
    if question == "overlap":
        return [("1 if a few people have nearly all the weight",), ("rows whose treatment is almost certain",)]
    return [("1 if one person has too much influence",)] if question == "leverage" else []


def _cut(values: list[float], parts: Sequence[Part]) -> dict[str, Any]:
    remaining = values[::-1]

    def take(axes: Sequence[Sequence[str]]) -> Any:
        if not axes:
            return remaining.pop()
        return _named(axes[0], [take(axes[1:]) for _ in axes[0] if remaining])

    found = {name: take(axes) for name, *axes in parts if remaining}
    return found | ({"other values": remaining[::-1]} if remaining else {})
