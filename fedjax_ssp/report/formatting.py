"""Figures as people read them, in the terminal and in reports."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from fedjax_ssp.config.sections.running import StopConfig

_MAX_NAMES = 10
CALIBRATION_SCORES = ("calibration_slope", "calibration_intercept", "oe_ratio")
THRESHOLD_SCORES = ("sensitivity", "specificity", "ppv", "npv")
# The reasons to stop that leave no sound result, and all that are no key of `[stop]`, in words.
FAILURES = {
    "diverged": "divergence",
    "deserted": "every device leaving for good",
    "too_few": "too few devices being left for a sum",
    "secure_range": "values beyond privacy.secure_range",
}
_STOPS = FAILURES | {
    "callback": "the callback",
    "patience": "the validation loss no longer improving",
    "running": "nothing yet: it is running",
    "privacy": "the privacy budget",
}


def number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"


def score_name(score: str) -> str:
    names = {"auc": "AUC", "pr_auc": "PR-AUC", "brier": "Brier score", "c_index": "C-index", "f1": "F1"}
    names |= {"calibration_intercept": "calibration-in-the-large", "oe_ratio": "O/E", "ppv": "PPV", "npv": "NPV"}
    return (names | {"r2": "R\N{SUPERSCRIPT TWO}"}).get(score, score.replace("_", " "))


def score_title(score: str) -> str:
    return score_name(score)[0].upper() + score_name(score)[1:]


def shown(score: str) -> Callable[[float | None], str]:
    """Return the function that formats a score's values."""
    if score in ("auc", "pr_auc", "brier", "c_index", "f1", "r2", "calibration_slope", "oe_ratio"):
        return lambda value: "-" if value is None else f"{value:.3f}"
    if score == "calibration_intercept":  # in log-odds, or in the unit of a quantity
        return lambda value: "-" if value is None else number(value) if abs(value) >= 10 else f"{value:z.3f}"
    return percent if score in ("accuracy", "balanced_accuracy", "precision", "recall", *THRESHOLD_SCORES) else number


def size(count: float) -> str:
    """Format a number of bytes."""
    for unit, factor in (("GB", 1e9), ("MB", 1e6)):
        if count >= factor:
            return f"{count / factor:,.1f} {unit}"
    return f"{count / 1e3:,.1f} kB"


def stop_reason(stopped_by: str) -> str:
    is_key = stopped_by in StopConfig.model_fields
    return _STOPS.get(stopped_by, f"stop.{stopped_by}" if is_key else f"{stopped_by}, in stop.metrics")


def score_text(scores: Mapping[str, Any], name: str) -> str:
    value, low, high = (shown(name)(scores.get(name + end)) for end in ("", "_low", "_high"))
    has_interval = name in ("auc", *CALIBRATION_SCORES, *THRESHOLD_SCORES) and scores.get(f"{name}_low") is not None
    return f"{value} (95%: {low} to {high})" if has_interval else value


def score_rows(scores: Mapping[str, Any], names: Iterable[str]) -> list[tuple[str, str]]:
    return [(score_title(name), score_text(scores, name)) for name in names]


def score_notes(scores: Mapping[str, Any]) -> list[str]:
    """Return what a reader must know about the rows behind some scores."""
    notes = []
    if left_out := scores.get("rows_left_out"):
        notes.append(f"Of {scores['rows_read']:,} rows, these were left out: {_counted(left_out)}.")
    if filled_in := scores.get("values_filled_in"):
        notes.append(f"Values that the model read as the mean, or as none of its categories: {_counted(filled_in)}.")
    if sites := scores.get("sites_without_scores"):
        rows = scores["scored_examples"]
        others = f"The other scores are of {rows:,} rows at the other sites." if rows else "There are no other scores."
        notes.append(
            f"Too few people, or too few with one outcome, at {', '.join(sites[:_MAX_NAMES])}. Only the loss can "
            f"include them, and it may be approximate. {others}"
        )
    if scores.get("counts_rounded"):
        notes.append("A site has a count of a few people, so its counts are rounded.")
    if scores.get("auc_estimated"):
        notes.append("The pooled AUC, PR-AUC and curves are estimates, since the sites send their risks in groups.")
    if scores.get("calibration_estimated"):
        notes.append("The pooled calibration is an estimate, since not every site has sent exact sums for it.")
    if scores.get("threshold_estimated"):
        notes.append("The scores at the threshold are estimates, from the sites' groups of risks.")
    if rows := scores.get("rows_in_no_subgroup"):
        notes.append(f"About {rows:,} rows are in no subgroup, since their sites protect a few people or outcomes.")
    if scores.get("outlier_capped"):
        notes.append("A site has capped one person's extreme outcome and its error, so the scores are approximate.")
    return notes


def _counted(counts: Mapping[str, int]) -> str:
    return "; ".join(f"{name}, {count:,}" for name, count in counts.items())


def interval_texts(figures: Iterable[float], digits: int = 4) -> list[str]:
    """Return an estimate and its interval with enough digits to tell them apart, as for an odds ratio a dollar."""
    estimate, low, high = figures
    width = high - low
    if 0 < width < abs(estimate) < math.inf:
        digits = min(max(digits, math.ceil(math.log10(abs(estimate) / width)) + 2), 15)
    return [f"{value:#.{digits}g}".removesuffix(".") for value in (estimate, low, high)]


def site_rows(summary: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Return the rows that say which sites were absent, withheld scores or rounded their counts."""
    named = {
        "Sites that took no part": summary.get("absent_sites"),
        "Sites that withheld scores": summary.get("sites_without_scores"),
    }
    rows = [(title, ", ".join(sites[:_MAX_NAMES])) for title, sites in named.items() if sites]
    if summary.get("counts_rounded"):
        rows.append(("Counts of rows", "rounded, since a site has a count of a few people"))
    return rows


def summary_rows(summary: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Return a training run's summary as pairs of a title and a text."""
    rows = [("Method", summary["method"]), ("Stopped by", stop_reason(summary["stopped_by"]))]
    if summary.get("failing_devices"):
        rows.append(("Trainers that keep failing", failing_trainers(summary)))
    if "kept_updates" in summary:
        when = f"after {summary['kept_updates']:,} updates, at {number(summary['kept_time'])} s"
        which = "the best on validation data" if "validation_loss" in summary else "the last before it diverged"
        rows.append(("Model kept", f"{which}, {when}"))
    rows += _quality_rows(summary) + _work_rows(summary) + _protection_rows(summary)
    for title, key in (("Positive class", "positive_class"), ("People", "group_column")):
        if summary.get(key) is not None:
            rows.append((title, str(summary[key])))
    return rows + site_rows(summary) + _left_out_rows(summary)


def failing_trainers(summary: Mapping[str, Any]) -> str:
    failing = summary["failing_devices"]
    return f"{_first_names(failing)}, with {summary['failing_share']:.0%} of the training examples"


def _first_names(names: list[Any]) -> str:
    more = f" and {len(names) - _MAX_NAMES:,} more" if len(names) > _MAX_NAMES else ""
    return ", ".join(map(str, names[:_MAX_NAMES])) + more


def _quality_rows(summary: Mapping[str, Any]) -> list[tuple[str, str]]:
    rows = [] if "c_index" in summary else [("Accuracy", percent(summary["accuracy"]))]
    closing_scores = [name for name in ("pr_auc", "brier") if name in summary]
    rows += score_rows(summary, dict.fromkeys([*summary.get("scores", ()), *closing_scores]))
    rows.append(("Loss", number(summary["loss"])))
    if summary.get("train_loss") is not None:
        rows.append(("Training loss", number(summary["train_loss"])))
    if summary.get("learning_rate") is not None:
        rows.append(("Learning rate", _steered_rate(summary)))
    elif summary["method"] == "nowait_plus" and (key := _steering_gives_way_to(summary)):
        rows.append(("Learning rate", f"fixed, since method.steer gives way to {key}"))
    return rows


def _steering_gives_way_to(summary: Mapping[str, Any]) -> str | None:
    return "privacy.level" if "epsilon" in summary else "privacy.secure_sum" if "secure_sum" in summary else None


def _steered_rate(summary: Mapping[str, Any]) -> str:
    unit = " times the trainer's own" if summary.get("own_trainers") else ""
    text = f"{summary['learning_rate']:.3g}{unit} at the end"
    overshot = summary.get("overshot_updates")
    return f"{text}; jobs that overshot: {overshot:,}" if overshot else text


def _work_rows(summary: Mapping[str, Any]) -> list[tuple[str, str]]:
    kept, compared = summary["replacements"], summary["comparisons"]
    return [
        ("Real time" if "step_seconds" in summary else "Virtual time", f"{number(summary['time'])} s"),
        ("Updates", f"{summary['updates']:,}"),
        ("Utilisation", percent(summary["utilisation"])),
        ("Replacements kept", f"{kept:,} of {compared:,}" if compared else f"{kept:,}"),
        ("Traffic up, down", f"{size(summary['bytes_up'])}, {size(summary['bytes_down'])}"),
        ("Test examples", f"{summary['test_examples']:,}, {summary['test_data']}"),
        ("Wall time", f"{summary['wall_seconds']:.1f} s"),
    ]


def _protection_rows(summary: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Return the rows of secure aggregation, differential privacy, faulty devices and clipping, where they are on."""
    rows = []
    if "secure_sum" in summary:
        sums = f"sums of {summary['secure_sum']} devices or more; {summary['values_cut']:,} values cut"
        rows.append(("Secure aggregation", sums))
    if "epsilon" in summary:
        spent = f"{summary['epsilon']:.4g} at delta {summary['delta']:g}, for each {summary['privacy_level']}"
        rows.append(("Epsilon spent", spent))
    if faulty := summary.get("faulty_devices"):
        rows.append(("Faulty devices", _first_names(faulty)))
    if clipped := summary.get("clipped_updates"):
        rows.append(("Clipped updates", f"{clipped:,}"))
    return rows


def _left_out_rows(summary: Mapping[str, Any]) -> list[tuple[str, str]]:
    counts = {"Rows read": summary["rows_read"]} if summary.get("rows_left_out") else {}
    left_out = summary.get("rows_left_out", {"no label": summary.get("unlabelled_rows")})
    counts |= {f"Rows left out: {reason}": count for reason, count in left_out.items()}
    counts["Refused updates"] = summary["refused_updates"]
    counts["Steps in lost jobs"] = summary.get("lost_steps")
    return [(title, f"{count:,}") for title, count in counts.items() if count]
