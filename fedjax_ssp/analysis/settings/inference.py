"""The keys of a regression that ask for more than its coefficients."""

from fedjax_ssp.config import Config
from fedjax_ssp.disclosure.studies.regression import is_survival
from fedjax_ssp.errors import Declined


def refuse_for_inference(config: Config) -> None:
    """Refuse `model.site_estimates` and `model.risk_at` where they cannot be obeyed."""
    keys = config.model
    if keys.site_estimates and config.privacy.secure_sum:
        raise Declined(
            "model.site_estimates: privacy.secure_sum hides what any one site contributes. Drop one of them."
        )
    if keys.site_estimates and keys.ridge:
        raise Declined("model.site_estimates: model.ridge would shrink a small site's estimates most. Set it to 0.")
    if keys.risk_at and not is_survival(config):
        raise Declined("model.risk_at: is for Cox's model, which needs data.time_column or Surv(time, event).")
