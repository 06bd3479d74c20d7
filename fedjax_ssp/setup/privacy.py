"""Each device's noise and cap, fixed before any training."""

import functools
import logging
from collections.abc import Sequence

from fedjax_ssp.config import Config
from fedjax_ssp.errors import InputError
from fedjax_ssp.privacy.accounting import Mechanism, affordable_steps, epsilon_of, mechanisms_for

_log = logging.getLogger(__name__)


def budgets(config: Config, sizes: Sequence[int]) -> tuple[list[Mechanism], list[int] | None]:
    privacy = config.privacy
    if privacy.level is None:
        return [], None
    if privacy.level == "example" and privacy.delta * max(sizes) >= 1:
        _log.warning("privacy.delta should be well below one over a device's examples, here 1/%d.", max(sizes))
    if privacy.level == "example" and config.is_served:
        return [], [1] * len(sizes)  # each site keeps its own account, and says what is left
    mechanisms = mechanisms_for(privacy, config.local.batch_size, sizes)
    cap_of = functools.cache(lambda mechanism: affordable_steps(mechanism, privacy, {}))
    if not any(caps := [*map(cap_of, mechanisms)]):
        cheapest = epsilon_of({min(mechanisms): 1}, privacy.delta)
        raise InputError(
            f"privacy.epsilon: is {privacy.epsilon:g}, but one step costs {cheapest:.3g}. "
            "Raise privacy.noise, or give privacy.steps in its place."
        )
    if poor := caps.count(0):
        _log.warning("%d devices cannot afford one step at privacy.noise %g, and take no part.", poor, privacy.noise)
    return mechanisms, caps
