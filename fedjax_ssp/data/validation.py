"""Whether examples are held out for validation. That can depend on the data, which a site alone may have seen."""

from fedjax_ssp.config import Config, with_keys
from fedjax_ssp.errors import InputError

DEFAULT_SHARE, SHARE_TO_CHOOSE_ON = 0.05, 0.1


def with_validation(config: Config, is_table: bool | None, is_needed: bool = False) -> Config:
    """Settle `eval.keep` and `data.validation_share`. While `is_table` is unknown, what depends on it stays open."""
    keep, share = config.eval.keep, config.data.validation_share
    if keep == "auto":
        keep = "last" if is_table is False or _has_no_use_for_best(config) else "best" if is_table else "auto"
    is_needed = is_needed or keep == "best" or config.eval.split == "validation"
    if share is None and keep != "auto":
        share = SHARE_TO_CHOOSE_ON if keep == "best" else DEFAULT_SHARE if is_needed else 0.0
    if is_needed and not share:
        raise InputError(
            "data.validation_share: must be above 0 to keep the best model, to judge on the server, or to evaluate on "
            "validation data"
        )
    return with_keys(config, {"eval.keep": keep, "data.validation_share": share})


def _has_no_use_for_best(config: Config) -> bool:
    """A run with a goal saves the model that met it. Scores on the data that chose a model would flatter it."""
    is_ruled_out = config.privacy.level or config.model.personal or config.data.validation_share == 0
    return bool(is_ruled_out or config.stop.goals() or config.eval.split == "validation")
