"""The keys of `[fleet]` and `[faults]`, which describe the devices."""

from typing import Annotated, Literal

from pydantic import Field

from fedjax_ssp.config.key import Key, Section
from fedjax_ssp.config.values import NOT_BOOLEAN, Count, CountOrIds, Devices, Mbps, NonNegative, Seconds, Share

_FILE = Key(simulated=True, holds="path", sent=False, fixed_on_resume=False)
_SYNTHETIC = Key(simulated=True, replaced_by="fleet.table")


class FleetConfig(Section):
    """The devices' speeds, network links and hours online (system heterogeneity)."""

    # These keys decide who works when, and nothing of what a job computes.
    every_key = Key(in_approval=False, binds_device_state=False, compiled="never", accepted_by=("newton", "describe"))

    table: Annotated[str | None, _FILE] = None
    """A CSV file of measured devices. Without it, the keys below describe a synthetic fleet."""
    availability: Annotated[str | None, _FILE] = None
    """A CSV file of the intervals in which each device is online."""
    distribution: Annotated[Literal["geometric", "lognormal", "two_tier"], _SYNTHETIC] = "geometric"
    """How a synthetic fleet's step times are distributed between the fastest and the slowest."""
    spread: Annotated[float, Field(ge=1, le=1e6), NOT_BOOLEAN, _SYNTHETIC] = 20.0
    """The slowest device's step time divided by the fastest device's."""
    slowest_step_seconds: Annotated[Seconds, _SYNTHETIC] = 0.2
    """The seconds that the slowest device takes for one training step."""
    slow_share: Annotated[Share, Field(gt=0), _SYNTHETIC] = 0.2
    """The share of slow devices (stragglers) in a two_tier fleet."""
    download_mbps: Annotated[Mbps | None, _SYNTHETIC] = None
    """Each device's download speed in a synthetic fleet, in 10^6 bit/s. Default: downloads take no time."""
    upload_mbps: Annotated[Mbps | None, _SYNTHETIC] = None
    """Each device's upload speed in a synthetic fleet, in 10^6 bit/s. Default: uploads take no time."""
    latency_seconds: Annotated[NonNegative, Field(le=1e12), _SYNTHETIC] = 0.0
    """The seconds that are added to each transfer in a synthetic fleet."""
    server_mbps: Annotated[Mbps | None, Key(simulated=True)] = None
    """The speed of the server's own link, each way, in 10^6 bit/s. Transfers queue for it. Default: no limit."""
    jitter: Annotated[NonNegative, Field(le=5), Key(simulated=True)] = 0.0
    """Random variation in speed: each job's step time is multiplied by a log-normal factor with this sigma."""
    concurrency: Devices | None = None
    """The number of devices that work at the same time. Default: all."""
    turn: Annotated[Count | None, Key(per_method=True)] = None
    """The iterations that a device does before it gives its place to another. Default: 10 for the methods with a gate
    (see method.threshold), and otherwise 1."""


class FaultsConfig(Section):
    """Byzantine devices, which misbehave on purpose, to test how robust a method is."""

    devices: Annotated[CountOrIds, Key(compiled="never", federated_only=True)] = 0
    """The faulty devices: a number of them to draw with the seed, or a list of their ids, such as [0,3]."""
    kind: Literal["labels", "flip", "noise", "alarm", "calm"] = "flip"
    """What a faulty device does. labels changes each label to the next class. flip sends -4 times its update. noise
    sends noise with 10 times its update's norm. Under method.steer, alarm says that every job has overshot, and calm
    that none has."""
