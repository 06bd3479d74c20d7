"""Which model a run keeps, and whether it holds out examples to choose that by."""

from fedjax_ssp.config import Config, with_keys
from fedjax_ssp.data.validation import with_validation_share
from fedjax_ssp.features import FEATURES


def with_validation(config: Config, is_table: bool | None, is_needed: bool = False) -> Config:
    """Settle `eval.keep` and `data.validation_share`. While `is_table` is unknown, what depends on it stays open."""
    if config.eval.keep == "auto" and _has_no_use_for_best(config):
        config = with_keys(config, {"eval.keep": "last"})
    return with_validation_share(config, is_table, is_needed)


def _has_no_use_for_best(config: Config) -> bool:
    """A run with a goal saves the model that met it. Scores on the data that chose a model would flatter it."""
    is_ruled_out = any("choice" in claim.rules_out for one in FEATURES for claim in one.claims(config))
    return bool(
        is_ruled_out or config.data.validation_share == 0 or config.stop.goals() or config.eval.split == "validation"
    )
