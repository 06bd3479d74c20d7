"""`method.orthogonalise`, with `method.quorum` and `method.whiten`."""

from collections.abc import Iterator, Mapping
from typing import Any

from fedjax_ssp.config import Config
from fedjax_ssp.core.method import Transform
from fedjax_ssp.features.feature import Feature, Setting
from fedjax_ssp.schedule.pace import Pace
from fedjax_ssp.transforms.orthogonalisation import orthogonalise


class Orthogonalisation(Feature):
    name = "orthogonalisation"
    rates = ("orthogonalise", "quorum", "whiten")
    switches = ("orthogonalise", "whiten")
    off = {"method.orthogonalise": 0.0, "method.whiten": 1.0}

    def transforms(self, config: Config, pace: Pace, setting: Setting) -> Iterator[Transform]:
        given, keys = config.method, setting.keys
        if given.orthogonalise:
            yield orthogonalise(keys.orthogonalise, keys.quorum, keys.whiten if given.whiten > 1 else None)

    def unread_keys(self, config: Config, pace: Pace) -> Mapping[str, tuple[Any, str]]:
        unread = not config.method.orthogonalise, "it is for method.orthogonalise"
        at_once = True, "a round or a buffer is orthogonalised at once"
        return {"method.whiten": unread, "method.quorum": at_once if pace.rounds or pace.buffer else unread}
