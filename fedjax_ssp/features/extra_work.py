"""What a held device does, and how much of that the server takes."""

from collections.abc import Iterator, Mapping
from typing import Any

from fedjax_ssp.config import Config
from fedjax_ssp.core.method import Transform
from fedjax_ssp.features.feature import Feature, Setting
from fedjax_ssp.methods.nowait_ssp import extra_work
from fedjax_ssp.schedule.pace import Pace
from fedjax_ssp.transforms.allowance import extra_allowance


class ExtraWork(Feature):
    name = "extra work"
    rates = ("extra_scale",)
    switches = ("offer_every",)

    def for_any_method(self, config: Config) -> Mapping[str, Any]:
        return {"method.offer_every": 0}

    def transforms(self, config: Config, pace: Pace, setting: Setting) -> Iterator[Transform]:
        keys, every = setting.keys, config.method.offer_every
        steps = 1 if every == "auto" else every  # the programs only ask whether there are any
        yield extra_work(keys.extra_scale, keys.extra_weight, keys.judge_examples, steps, config.local.batch_size)

    def unread_keys(self, config: Config, pace: Pace) -> Mapping[str, tuple[Any, str]]:
        no_extra_work = not pace.max_extra_steps, "held devices take no extra steps"
        return {
            "method.max_extra_steps": (config.method.offer_every, "method.offer_every sets the extra steps"),
            "method.offer_every": no_extra_work,
            "method.extra_scale": no_extra_work,
            "method.extra_weight": no_extra_work,
            "method.judge": no_extra_work,
            "method.judge_examples": (not pace.max_extra_steps or pace.judge == "none", "no extra work is judged"),
        }


class Allowance(Feature):
    name = "allowance"
    rates = switches = ("allowance",)

    def transforms(self, config: Config, pace: Pace, setting: Setting) -> Iterator[Transform]:
        if config.method.allowance and config.method.offer_every:
            yield extra_allowance(setting.keys.allowance)

    def unread_keys(self, config: Config, pace: Pace) -> Mapping[str, tuple[Any, str]]:
        return {"method.allowance": (not config.method.offer_every, "it is for method.offer_every")}
