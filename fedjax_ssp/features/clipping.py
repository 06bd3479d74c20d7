"""`method.clip`."""

from collections.abc import Iterator

from fedjax_ssp.config import Config
from fedjax_ssp.core.method import Transform
from fedjax_ssp.features.feature import Feature, Rows, Setting, Summary
from fedjax_ssp.schedule.pace import Pace
from fedjax_ssp.transforms.clipping import clip_to_median


class Clipping(Feature):
    name = "clipping"
    rates = switches = ("clip",)
    off = {"method.clip": 0.0}

    def transforms(self, config: Config, pace: Pace, setting: Setting) -> Iterator[Transform]:
        if config.method.clip:
            yield clip_to_median(setting.keys.clip)

    def summary_rows(self, summary: Summary) -> Rows:
        if count := summary.get("clipped_updates"):
            yield "Clipped updates", f"{count:,}"
