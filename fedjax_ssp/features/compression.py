"""`[compression]`."""

from collections.abc import Iterator, Mapping
from typing import Any

from fedjax_ssp.config import Config
from fedjax_ssp.core.method import Transform
from fedjax_ssp.features.feature import Feature, Setting
from fedjax_ssp.schedule.pace import Pace
from fedjax_ssp.transforms.compression import compressed_downloads, compressed_uploads, eden_channel, top_k


class Compression(Feature):
    name = "compression"
    off = {"compression.upload": "none", "compression.download": "none"}

    def transforms(self, config: Config, pace: Pace, setting: Setting) -> Iterator[Transform]:
        keys = config.compression
        if keys.upload == "topk":
            yield compressed_uploads(top_k(keys.keep), setting.model)
        elif keys.upload == "eden":
            yield compressed_uploads(eden_channel(keys.bits, True, setting.rules.upload_rotations), setting.model)
        if keys.download == "eden":
            yield compressed_downloads(keys.bits, setting.model)

    def unread_keys(self, config: Config, pace: Pace) -> Mapping[str, tuple[Any, str]]:
        keys = config.compression
        return {
            "compression.bits": ("eden" not in (keys.upload, keys.download), "it is for eden"),
            "compression.keep": (keys.upload != "topk", "it is for compression.upload = topk"),
        }
