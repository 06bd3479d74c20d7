"""`local.keep_state` and `model.personal`. The device's program keeps both itself, so they make no transform."""

from collections.abc import Iterator

from fedjax_ssp.config import Config
from fedjax_ssp.core.conflicts import Claim
from fedjax_ssp.features.feature import Feature


class LastingState(Feature):
    name = "lasting state"

    def claims(self, config: Config) -> Iterator[Claim]:
        if config.local.keep_state:
            yield Claim("local.keep_state", "an optimiser state that lasts", ["device judge"])
        if config.model.personal:
            no_choice = {"choice": "the devices keep only the last of their model.personal weights"}
            yield Claim("model.personal", "a model with personal weights", ["device judge"], no_choice)
