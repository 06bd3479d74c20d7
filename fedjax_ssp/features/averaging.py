"""`method.average`."""

from collections.abc import Iterator

from fedjax_ssp.config import Config
from fedjax_ssp.core.method import Transform
from fedjax_ssp.features.feature import Feature, Setting
from fedjax_ssp.schedule.pace import Pace
from fedjax_ssp.transforms.averaging import moving_average


class Averaging(Feature):
    name = "averaging"
    rates = switches = ("average",)
    spans = {"method.average": 4}
    unsent_keys = ("method.average",)

    def transforms(self, config: Config, pace: Pace, setting: Setting) -> Iterator[Transform]:
        if config.method.average:
            yield moving_average(setting.keys.average)
