"""Fills in `[stop]`. Its default depends on the data, which perhaps only a site has seen."""

from typing import Any

from fedjax_ssp.config import Config, with_keys
from fedjax_ssp.errors import InputError

DEFAULT_UPDATES = 1000
# In updates from each device at work, since a large fleet needs more updates to move the model as far.
_PATIENCE, _LONGEST = 20, 200
_LEAST_PATIENCE, _MOST_UPDATES = 100, 10_000


def with_default_stop(config: Config, is_table: bool | None) -> Config:
    """Return the config with a stop. `eval.keep` must be as settled as it can be, and the stop stays open with it."""
    stop = config.stop
    if config.eval.keep == "auto" or (is_table is None and config.eval.keep == "best"):
        return config
    has_validation_loss = config.eval.keep == "best"
    if stop.patience and not has_validation_loss:
        raise InputError('stop.patience: follows the validation loss, which a run takes only under eval.keep = "best"')
    if stop.time or stop.updates or stop.goals():
        return config
    at_work = config.fleet.concurrency or 1
    patience = stop.patience
    if patience is None and is_table and has_validation_loss:
        patience = max(_PATIENCE * at_work, _LEAST_PATIENCE)
    updates = min(max(_LONGEST * at_work, DEFAULT_UPDATES), _MOST_UPDATES) if patience else DEFAULT_UPDATES
    return with_keys(config, {"stop.patience": patience, "stop.updates": updates})


def with_earlier_stop(config: Config, earlier: dict[str, Any] | None) -> Config:
    """Give a continued run the default stop of the release that began it."""
    if earlier and not earlier.get("knows_patience") and not config.stop.model_dump(exclude_defaults=True):
        return with_keys(config, {"stop.updates": DEFAULT_UPDATES})
    return config
