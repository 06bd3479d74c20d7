"""The moving average of the global model, which is evaluated and saved in its place. Training does not see it."""

import math

from fedjax_ssp.schedule.events import NANOSECONDS

SLOWEST_JOBS = 2  # the span under `method.average = "auto"`


class Averaging:
    """The host works out the weights, since float32 cannot tell the times of a long run apart."""

    def __init__(self, seconds: float) -> None:
        self.seconds, self.last_change = seconds, 0

    def weight(self, time: int) -> float:
        """How far the average moves towards a model that changes now. A young run forgets its start quickly."""
        elapsed, self.last_change = time - self.last_change, time
        span = min(self.seconds * NANOSECONDS, time / 4)
        return -math.expm1(-elapsed / span) if span else 1.0
