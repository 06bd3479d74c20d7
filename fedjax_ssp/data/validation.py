"""Whether examples are held out for validation. That can depend on the data, which a site alone may have seen."""

from fedjax_ssp.config import Config, with_keys
from fedjax_ssp.errors import InputError

DEFAULT_SHARE, SHARE_TO_CHOOSE_ON = 0.05, 0.1


def with_validation_share(config: Config, is_table: bool | None, is_needed: bool = False) -> Config:
    """The part of `setup/validation.py` that depends on `is_table`, and waits while that is unknown."""
    keep, share = config.eval.keep, config.data.validation_share
    if keep == "auto" and is_table is not None:
        keep = "best" if is_table else "last"
    is_needed = is_needed or keep == "best" or config.eval.split == "validation"
    if share is None and keep != "auto":
        share = SHARE_TO_CHOOSE_ON if keep == "best" else DEFAULT_SHARE if is_needed else 0.0
    if is_needed and not share:
        raise InputError(
            "data.validation_share: must be above 0 to keep the best model, to judge on the server, or to evaluate on "
            "validation data"
        )
    return with_keys(config, {"eval.keep": keep, "data.validation_share": share})
