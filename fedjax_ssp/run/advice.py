"""What to tell the user after a run that succeeded, but whose model may be far from the best."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from fedjax_ssp.config import Config
from fedjax_ssp.report.formatting import failing_trainers

_MANY_OVERSHOOTS = 0.2  # of the arrivals
_FEW_OVERSHOOTS = 20  # as a wrong first rate causes in a small fleet
_LATE = 0.9  # of the run's updates
_RISE = 0.2  # of the lowest test loss


def warnings_after(config: Config, summary: Mapping[str, Any], arrivals: int) -> Iterator[str]:
    """Yield the warnings for a finished run. `arrivals` counts its regular and extra updates."""
    overshot = summary["overshot_updates"]
    if overshot > max(_MANY_OVERSHOOTS * arrivals, _FEW_OVERSHOOTS) and not config.data.standardise:
        remedy = "standardise them" if config.model.trainer else "set data.standardise = true"
        yield (
            f"{overshot:,} of {arrivals:,} jobs overshot and were discarded. The first rate may have been far too "
            f"high. Or the inputs are large, or differ much in scale: then {remedy}."
        )
    has_hit_limit = config.stop.patience and summary["stopped_by"] == "updates"
    if has_hit_limit and summary.get("kept_updates", 0) >= _LATE * summary["updates"]:
        yield (
            f"The validation loss was still falling at the limit of {summary['updates']:,} updates. Continue with a "
            "higher stop.updates or, if you gave a learning rate, try a higher one."
        )


def warnings_about_trainers(summary: Mapping[str, Any], rows: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    """Yield the warnings for a finished run of the user's own trainers, which keeps its last model."""
    if summary["failing_devices"]:
        outcome = "Do not rely on this model" if summary["failing_share"] > 0.5 else "The model has lost their work"
        yield (
            f"These devices' trainers keep failing: {failing_trainers(summary)}. {outcome}. Each trainer's own "
            "warnings say why; a site shows them on its own screen."
        )
    scored = [row for row in rows if row["loss"] is not None]
    lowest = min(scored, key=lambda row: row["loss"], default=None)
    if lowest and lowest["updates"] and (summary["loss"] or 0) > (1 + _RISE) * lowest["loss"] > 0:
        yield (
            f"The test loss was {lowest['loss']:.4g} after {lowest['updates']:,} updates, and has risen to "
            f"{summary['loss']:.4g}. The last model is the one that is saved, and may have overfitted. "
            "Try a lower stop.updates."
        )
