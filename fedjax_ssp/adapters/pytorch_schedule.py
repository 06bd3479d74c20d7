"""Steps a PyTorch scheduler at a site, which may take many more steps than the schedule was made for."""

import logging
import math
from typing import Any

_SPENT = 0.01  # of the highest rate
_log = logging.getLogger(__name__)


class Schedule:
    """Keeps the last rate of a schedule that has ended, and warns once the rate is too low for jobs to count."""

    def __init__(self, scheduler: Any, optimizer: Any, examples: int) -> None:
        self._scheduler, self._optimizer, self._examples = scheduler, optimizer, examples
        self._highest = max(float(group.get("initial_lr", group["lr"])) for group in optimizer.param_groups)
        self._has_warned = False

    def step(self) -> None:
        groups = self._optimizer.param_groups
        before = [group["lr"] for group in groups]
        if not (has_ended := _has_ended(self._scheduler)):
            self._scheduler.step()
            # Past its end, a formula such as (1 - step / steps) ** power is negative or complex.
            if has_ended := any(isinstance(group["lr"], complex) or not group["lr"] >= 0 for group in groups):
                for group, rate in zip(groups, before, strict=True):
                    group["lr"] = rate
        rate = max(float(group["lr"]) for group in groups)
        self._highest = max(self._highest, rate)
        is_spent = rate < _SPENT * self._highest and (has_ended or rate < max(before))  # a warm-up is low too
        if is_spent and not self._has_warned:
            self._has_warned = True
            _log.warning(
                "The scheduler of the trainer with %s examples has lowered its rate from %.2g to %.2g, so its jobs now "
                "add little to the model. It counts this trainer's own steps. Unless the run is near its end, give it "
                "a longer schedule, or none.",
                f"{self._examples:,}",
                self._highest,
                rate,
            )


def _has_ended(scheduler: Any) -> bool:
    """Return whether another step would raise, as under `OneCycleLR`, or climb again, as under `CosineAnnealingLR`."""
    if parts := getattr(scheduler, "_schedulers", None):  # in sequence, or chained
        return _has_ended(parts[-1]) if hasattr(scheduler, "_milestones") else any(map(_has_ended, parts))
    last = min(getattr(scheduler, "total_steps", math.inf) - 1, getattr(scheduler, "T_max", math.inf))
    return getattr(scheduler, "last_epoch", 0) >= last
