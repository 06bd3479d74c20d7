"""Decides whether there is a validation split. That can depend on the data, which perhaps only a site has seen."""

from fedjax_ssp.config import Config, with_keys
from fedjax_ssp.errors import InputError

DEFAULT_SHARE = 0.05
SHARE_TO_CHOOSE_ON = 0.1  # if the best model is kept


def with_validation_share(config: Config, is_table: bool | None, is_needed: bool = False) -> Config:
    """Fill in `eval.keep` and `data.validation_share`. They stay open while `is_table` is None, for unknown."""
    keep = config.eval.keep
    share = config.data.validation_share
    if keep == "auto" and is_table is not None:
        keep = "best" if is_table else "last"
    is_needed = is_needed or keep == "best" or config.eval.split == "validation"
    if share is None and keep != "auto":
        share = DEFAULT_SHARE if is_needed else 0.0
        if keep == "best":
            share = SHARE_TO_CHOOSE_ON
    if is_needed and not share:
        raise InputError(
            "data.validation_share: must be above 0 to keep the best model, to judge on the server, or to evaluate on "
            "validation data"
        )
    return with_keys(config, {"eval.keep": keep, "data.validation_share": share})
