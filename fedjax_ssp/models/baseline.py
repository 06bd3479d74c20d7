"""The baseline hazard of Cox's model, which turns a relative hazard into an absolute risk."""

from typing import Any, NamedTuple

import numpy as np

from fedjax_ssp.errors import InputError, suggest

ONNX_NOTE = (
    "The ONNX model gives the log hazard, and no absolute risk. The risk by a time is 1 - exp(-H * exp(output)), "
    "where H is that time's cumulative_hazard in baseline_hazard.csv."
)


class Baseline(NamedTuple):
    """Cumulative hazards for a linear predictor of 0. A site has None for a time that its follow-up does not reach."""

    times: list[float]
    hazards: list[float | None]  # those that predictions use: the pooled ones, until a site is chosen
    sites: dict[str, list[float | None]]

    def at_site(self, site: str) -> "Baseline":
        if site not in self.sites:
            raise InputError(f"--device: the model has no baseline hazard of {site!r}.{suggest(site, self.sites)}")
        return self._replace(hazards=self.sites[site])

    def risks(self, log_hazards: np.ndarray) -> np.ndarray:
        """Return each row's risk of the event by each time."""
        with np.errstate(over="ignore", divide="ignore"):
            return -np.expm1(-np.exp(np.reshape(log_hazards, (-1, 1)) + np.log(np.array(self.hazards, float))))

    def columns(self, log_hazards: np.ndarray) -> list[tuple[str, np.ndarray]]:
        """Return the headers and the cells that `predict` adds."""
        return [
            (f"risk_at_{time:.12g}", risks) for time, risks in zip(self.times, self.risks(log_hazards).T, strict=True)
        ]

    def rows(self) -> list[dict[str, Any]]:
        """Return the rows of `baseline_hazard.csv`."""
        return [
            {"site": site, "time": time, "cumulative_hazard": hazard, "risk": -float(np.expm1(-hazard))}
            for site, hazards in [("all", self.hazards), *self.sites.items()]
            for time, hazard in zip(self.times, hazards, strict=True)
            if hazard is not None
        ]
