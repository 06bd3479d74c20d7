"""Each feature's side on the host, a file each. The rest of the package asks them all, and names none."""

from collections.abc import Mapping
from typing import Any

from fedjax_ssp.config import Config
from fedjax_ssp.core.method import Transform
from fedjax_ssp.features.averaging import Averaging
from fedjax_ssp.features.clipping import Clipping
from fedjax_ssp.features.compression import Compression
from fedjax_ssp.features.extra_work import Allowance, ExtraWork
from fedjax_ssp.features.faults import Faults
from fedjax_ssp.features.feature import Feature, Plan, Setting, Use
from fedjax_ssp.features.lasting_state import LastingState
from fedjax_ssp.features.medians import Medians
from fedjax_ssp.features.orthogonalisation import Orthogonalisation
from fedjax_ssp.features.privacy.differential import DifferentialPrivacy
from fedjax_ssp.features.privacy.secure_aggregation import SecureAggregation
from fedjax_ssp.schedule.pace import Pace

# In the order in which their transforms are chained.
FEATURES: tuple[Feature, ...] = (
    ExtraWork(),
    Medians(),
    Compression(),
    SecureAggregation(),
    DifferentialPrivacy(),
    Faults(),
    Allowance(),
    Clipping(),
    Orthogonalisation(),
    Averaging(),
    LastingState(),
)
Plans = Mapping[str, Plan]  # by the feature's name

RATES = [key for one in FEATURES for key in one.rates]
SWITCHES = [key for one in FEATURES for key in one.switches]
TABLED_KEYS = [key for one in FEATURES for key in one.tabled_keys]
EXACT_KEYS = [key for one in FEATURES for key in one.exact_keys]
OFF: dict[str, Any] = {key: value for one in FEATURES for key, value in one.off.items()}
SPANS = {key: jobs for one in FEATURES for key, jobs in one.spans.items()}
UNSENT_KEYS = [key for one in FEATURES for key in one.unsent_keys]


def transforms_of(config: Config, pace: Pace, setting: Setting) -> list[Transform]:
    overrides = {key: value for one in FEATURES for key, value in one.overrides(config).items()}
    setting = setting._replace(keys=setting.keys.model_copy(update=overrides))
    return [transform for one in FEATURES for transform in one.transforms(config, pace, setting)]


def refuse_use(config: Config, use: Use) -> None:
    for one in FEATURES:
        one.refuse_use(config, use)


def for_any_method(config: Config) -> dict[str, Any]:
    return {key: value for one in FEATURES for key, value in one.for_any_method(config).items()}


def refuse(config: Config, pace: Pace, setting: Setting) -> None:
    for one in FEATURES:
        one.refuse(config, pace, setting)


def unread_keys(config: Config, pace: Pace) -> dict[str, str]:
    """Return the features' keys that would have no effect under this config, each with the reason."""
    every = [item for feature in FEATURES for item in feature.unread_keys(config, pace).items()]
    return {key: reason for key, (is_unread, reason) in every if is_unread}


def charges_steps(config: Config) -> bool:
    return any(one.charges_steps(config) for one in FEATURES)
