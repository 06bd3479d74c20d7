"""The optimiser defaults that depend on the model.

Plain SGD hardly trains a transformer, and a learning rate of 0.1 ruins a pretrained one.
"""

from typing import Any

from fedjax_ssp.config import Config
from fedjax_ssp.inputs import hub

_RATE = 1e-3
_RATE_FOR_ALL_WEIGHTS = 2e-5


def model_defaults(config: Config, module: Any) -> dict[str, Any]:
    """Return the keys' defaults for this model. `module` is the user's own module, or None."""
    keys = config.model
    kind = hub.family(keys.pretrained) or keys.name
    if module is not None or kind not in ("transformer", *hub.DECODERS, *hub.VISION):  # the built-in `vit` too
        return {}
    rate = _RATE_FOR_ALL_WEIGHTS if keys.pretrained and keys.tuning == "full" else _RATE
    return {"local.optimizer": "adamw", "local.learning_rate": rate, "local.keep_state": True}
