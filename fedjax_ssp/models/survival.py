"""Cox's partial likelihood as a network's loss (DeepSurv). The output is the log of a relative hazard."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_ssp.core.trees import widen
from fedjax_ssp.core.variables import Batch, Variables
from fedjax_ssp.data.survival import times_and_events
from fedjax_ssp.models.objective import Measured, Objective


def cox_losses(risks: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return each example's part of the negative log partial likelihood, with Breslow's method for ties."""
    (times, has_event), risks = times_and_events(y), risks.astype(float)
    order = np.argsort(times)
    with np.errstate(invalid="ignore"):
        of_the_later = np.logaddexp.accumulate(risks[order][::-1])[::-1]
        return np.where(has_event, of_the_later[np.searchsorted(times[order], times)] - risks, 0)


@dataclass(frozen=True)
class SurvivalObjective(Objective):
    """Cox's loss for a network. In training, a risk set is the batch's examples, so it never crosses a device."""

    def measure(self, variables: Variables, x: jax.Array, y: jax.Array) -> Measured:
        measured = super().measure(variables, x, y)
        return measured._replace(guesses=self.outputs(variables, x).reshape(len(x)))

    def completed(self, measured: Measured, y: np.ndarray) -> Measured:
        return measured._replace(values=measured.values | {"loss": cox_losses(measured.guesses, y)})

    def _mean_loss(self, outputs: Any, batch: Batch) -> jax.Array:
        risks, times = widen(outputs).reshape(len(batch.y)), jnp.abs(batch.y)
        is_at_risk = ((times >= times[:, None]) & batch.counts) | jnp.eye(len(times), dtype=bool)
        losses = jax.nn.logsumexp(jnp.where(is_at_risk, risks, -jnp.inf), axis=1) - risks
        return jnp.mean(jnp.where(jnp.signbit(batch.y), 0, losses), where=batch.counts)
