"""Figures as people read them, in the terminal and in reports."""

from collections.abc import Callable, Mapping
from typing import Any

_MAX_NAMES = 10
FAILURES = {"diverged": "every update being refused", "deserted": "every device leaving for good"}
FAILURES |= {"too_few": "too few devices being left for a sum", "secure_range": "values beyond privacy.secure_range"}


def number(value: float | None) -> str:
    return "-" if value is None else f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"


def score_name(score: str) -> str:
    return {"auc": "AUC", "f1": "F1", "r2": "R\N{SUPERSCRIPT TWO}"}.get(score, score.replace("_", " "))


def score_title(score: str) -> str:
    return score_name(score)[0].upper() + score_name(score)[1:]


def shown(score: str) -> Callable[[float | None], str]:
    if score in ("auc", "f1", "r2"):
        return lambda value: "-" if value is None else f"{value:.3f}"
    return percent if score in ("accuracy", "balanced_accuracy", "precision", "recall") else number


def size(count: float) -> str:
    unit, factor = next(pair for pair in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)) if count >= pair[1] or pair[0] == "kB")
    return f"{count / factor:,.1f} {unit}"


def stop_reason(stopped_by: str) -> str:
    others = {"callback": "the callback", "running": "nothing yet: it is running", "privacy": "the privacy budget"}
    return (others | FAILURES).get(stopped_by, f"stop.{stopped_by}")


def summary_rows(summary: Mapping[str, Any]) -> list[tuple[str, str]]:
    kept, compared = summary["replacements"], summary["comparisons"]
    rows = [
        ("Method", summary["method"]),
        ("Stopped by", stop_reason(summary["stopped_by"])),
        ("Accuracy", percent(summary["accuracy"])),
        *((score_title(score), shown(score)(summary[score])) for score in summary.get("scores", ())),
        ("Loss", number(summary["loss"])),
        *[("Training loss", number(summary.get("train_loss")))] * (summary.get("train_loss") is not None),
        ("Real time" if "step_seconds" in summary else "Virtual time", f"{number(summary['time'])} s"),
        ("Updates", f"{summary['updates']:,}"),
        ("Utilisation", percent(summary["utilisation"])),
        ("Replacements kept", f"{kept:,} of {compared:,}" if compared else f"{kept:,}"),
        ("Traffic up, down", f"{size(summary['bytes_up'])}, {size(summary['bytes_down'])}"),
        ("Test examples", f"{summary['test_examples']:,}, {summary['test_data']}"),
        ("Wall time", f"{summary['wall_seconds']:.1f} s"),
    ]
    if "kept_updates" in summary:
        when = f"after {summary['kept_updates']:,} updates, at {number(summary['kept_time'])} s"
        rows.insert(2, ("Model kept", f"the best on validation data, {when}"))
    if "epsilon" in summary:
        rows.append(
            (
                "Epsilon spent",
                f"{summary['epsilon']:.4g} at delta {summary['delta']:g}, for each {summary['privacy_level']}",
            )
        )
    if "secure_sum" in summary:
        rows.append(
            (
                "Secure aggregation",
                f"sums of {summary['secure_sum']} devices or more; {summary['values_cut']:,} values cut",
            )
        )
    named = {"Positive class": summary.get("positive_class"), "People": summary.get("group_column")}
    named |= {"Sites that took no part": ", ".join(summary.get("absent_sites", ())[:_MAX_NAMES]) or None}
    rows += [(title, str(name)) for title, name in named.items() if name is not None]
    counts = {"Rows with no label": summary.get("unlabelled_rows")}
    counts |= {"Clipped updates": summary.get("clipped_updates"), "Refused updates": summary["refused_updates"]}
    rows += [(title, f"{count:,}") for title, count in counts.items() if count]
    if faulty := summary.get("faulty_devices"):
        more = f" and {len(faulty) - _MAX_NAMES:,} more" if len(faulty) > _MAX_NAMES else ""
        rows.append(("Faulty devices", ", ".join(map(str, faulty[:_MAX_NAMES])) + more))
    return rows
