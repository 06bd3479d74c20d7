"""Settles the keys that depend on whether the data is a table: the model, which state of it is kept, and its split."""

from fedjax_ssp.config import Config, with_keys
from fedjax_ssp.data.validation import with_validation_share
from fedjax_ssp.setup.default_model import with_model_for_data


def for_kind_of_data(config: Config, is_table: bool | None, needs_validation: bool = False) -> Config:
    """Settle the model and the validation split. A site and its coordinator must come to the same config."""
    return with_validation(with_model_for_data(config, is_table), is_table, needs_validation)


def with_validation(config: Config, is_table: bool | None, is_needed: bool = False) -> Config:
    """Settle `eval.keep` and `data.validation_share`. While `is_table` is unknown, what depends on it stays open."""
    if config.eval.keep == "auto" and not _can_keep_best(config):
        config = with_keys(config, {"eval.keep": "last"})
    return with_validation_share(config, is_table, is_needed)


def _can_keep_best(config: Config) -> bool:
    return not (
        config.privacy.level  # choosing by the devices' losses would cost privacy
        or config.model.trainer  # which has no validation split
        or config.model.personal  # devices keep only their last personal weights
        or config.data.validation_share == 0
        or config.stop.goals()  # the run saves the model that met the goal
        or config.eval.split == "validation"  # scores on the split that chose a model would flatter it
    )
