"""The keys of `[privacy]`.

Keep them in this order, since a site's privacy account stores hashes of their JSON form.
"""
# ruff: noqa: RUF012 (pydantic copies a mutable default)

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from fedjax_ssp.config.key import Key, Section
from fedjax_ssp.config.values import (
    MAX_DEVICES,
    NOT_BOOLEAN,
    Count,
    Natural,
    Positive,
    PrivateClip,
    PublicValues,
    Share,
)

_BUDGET = Key(compiled="never")  # the programs are given each device's noise in a table
_FEDERATED = Key(federated_only=True)
_DISCLOSURE = Key(accepted_by=("newton", "describe", "evaluate"))


class PrivacyConfig(Section):
    """Differential privacy, secure aggregation and disclosure control."""

    level: Annotated[Literal["example", "device"] | None, _FEDERATED] = None
    """What differential privacy protects. example (DP-SGD) protects each person against everybody, the server included.
    device protects each device's data as a whole, and trusts the server."""
    epsilon: Annotated[Annotated[Positive, Field(le=1e9)] | None, _BUDGET, _FEDERATED] = None
    """Each device's privacy budget. A device leaves the run when its budget is spent."""
    delta: Annotated[Share, Field(ge=1e-300), _BUDGET] = 1e-5
    """The delta of differential privacy: the chance that the bound of privacy.epsilon may fail."""
    noise: Annotated[Annotated[float, Field(ge=1e-3, le=1e6), NOT_BOOLEAN] | None, _BUDGET, _FEDERATED] = None
    """The noise multiplier: the noise's standard deviation, as a multiple of privacy.clip."""
    steps: Annotated[Count | None, _BUDGET, _FEDERATED] = None
    """In place of privacy.noise, choose the noise so that the budget lasts this many steps, or at level device this
    many updates. Default: 1,000 steps, or 100 updates."""
    clip: PrivateClip = 1.0
    """The clipping norm: the largest norm of one example's gradient, or at level device of one device's update."""
    loss_clip: PrivateClip = 0.05
    """When a device compares the losses of two models under DP-SGD, one example's difference is clipped to this."""
    public: Annotated[PublicValues, _DISCLOSURE, Key(holds="columns")] = {}
    """The ranges, categories and classes that are known without looking at the data, such as age = [0, 110] or
    sex = ["f", "m"]."""
    secure_sum: Annotated[Natural, Field(le=MAX_DEVICES), _FEDERATED, Key(accepted_by=("newton",))] = 0
    """Secure aggregation: the server sees only sums over at least this many devices. 0 is off."""
    secure_range: Annotated[Positive, Field(ge=1e-9, le=1e6)] = 8.0
    """Under secure aggregation, each value of a weighted update is clipped to plus or minus this."""
    smallest_cell: Annotated[Count, _DISCLOSURE] = 5
    """The minimum cell size: no category, mean or cell of a table is disclosed if it describes fewer people. A site
    refuses a value below its own minimum."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.level is None and (self.epsilon or self.noise or self.steps):
            raise ValueError("nothing is protected unless privacy.level is example or device")
        if self.level and self.epsilon is None:
            raise ValueError("privacy.level needs a budget, in privacy.epsilon")
        if self.noise and self.steps:
            raise ValueError("give privacy.noise or privacy.steps, not both")
        if self.secure_sum == 1:
            raise ValueError("privacy.secure_sum must be 2 or more, since the sum of one update is that update")
        return self
