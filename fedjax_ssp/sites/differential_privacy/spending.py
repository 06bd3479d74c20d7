"""The coordinator's part in differential privacy."""

from typing import Any

from fedjax_ssp.deploy.dispatcher import Dispatcher
from fedjax_ssp.deploy.messages import Prepared
from fedjax_ssp.run.part import RunPart
from fedjax_ssp.sites.coordinator.training_pool import SiteTrainingPool
from fedjax_ssp.storage.writer import RunWriter


class NoisySums(RunPart):
    """Under device-level privacy, saves each noisy sum before it is used.

    Otherwise a restart would release the same updates again, with other noise.
    """

    def __init__(self, clock: Dispatcher) -> None:
        self._scheduler = clock.scheduler
        self._saved_version = 0

    def settle(self, writer: RunWriter | None) -> None:
        if writer and self._scheduler.version != self._saved_version:
            writer.save_or_stop()
            self._saved_version = self._scheduler.version


class SitesAccounts:
    """Under example-level privacy, notes what each site has spent, and orders no more steps than it has left."""

    def __init__(self, clock: Dispatcher, pool: SiteTrainingPool) -> None:
        self._budget = clock.budget
        self._pool = pool
        self._earlier_epsilons: dict[int, float] = {}  # from the checkpoint
        pool.watch_arrivals(self._admit)

    def _admit(self, device: int, prepared: Prepared) -> None:
        self._budget.allow(device, prepared.steps_left)

    def epsilons(self) -> list[float]:
        records = self._pool.records[: len(self._budget.caps)]
        return [max(record.epsilon, self._earlier_epsilons.get(device, 0.0)) for device, record in enumerate(records)]

    def state(self) -> dict[str, Any]:
        return {"epsilons": list(enumerate(self.epsilons()))}

    def restore(self, document: dict[str, Any]) -> None:
        self._earlier_epsilons = dict(document["epsilons"])
        for device, prepared in self._pool.prepared().items():
            self._admit(device, prepared)
