"""What the coordinator knows of the privacy that the sites spend."""

from typing import Any

from fedjax_ssp.deploy.dispatcher import Dispatcher
from fedjax_ssp.features.run_part import RunPart
from fedjax_ssp.sites.coordinator.pool import SitePool
from fedjax_ssp.sites.differential_privacy.account import OUT_OF_BUDGET
from fedjax_ssp.sites.safeguard import ServerPlugin
from fedjax_ssp.storage.writer import RunWriter


class _UnderBudgets(ServerPlugin, RunPart):
    def watch(self, pool: SitePool) -> None:
        pool.awaits_all_invited = False  # or a run whose budgets are spent would wait for a site that has never come


class NoisySums(_UnderBudgets):
    """Each is saved before it is used, or a restart would release these updates again, with other noise."""

    def run_parts(self, clock: Dispatcher) -> list[RunPart]:
        self._coordinator, self._saved_version = clock.coordinator, 0
        clock.pauses_after_commits = True
        return [self]

    def settle(self, writer: RunWriter | None) -> None:
        if writer and self._coordinator.version != self._saved_version:
            writer.save_or_stop()
            self._saved_version = self._coordinator.version


class SitesAccounts(_UnderBudgets):
    """The most that each site has said it has spent, and what it has left."""

    def watch(self, pool: SitePool) -> None:
        super().watch(pool)
        self._pool = pool
        self._epsilons: dict[int, float] = {}
        pool.compares_digests = False  # the sites tell none
        pool.final_refusals.append(OUT_OF_BUDGET)
        pool.calls.on_answer = lambda device, answer: self._note(device, answer.get("epsilon", 0.0))

    def run_parts(self, clock: Dispatcher) -> list[RunPart]:
        self._budget = clock.budget
        self._pool.watch_arrivals(self._admit)
        return [self]

    def _note(self, device: int, epsilon: float) -> None:
        self._epsilons[device] = max(self._epsilons.get(device, 0.0), epsilon)

    def _admit(self, device: int, prepared: dict[str, Any]) -> None:
        self._budget.caps[device] = self._budget.spent[device] + prepared.get("steps_left", 0)

    def by_device(self, time: int) -> dict[str, list[Any]]:
        return {"epsilon": [self._epsilons.get(device, 0.0) for device in range(len(self._budget.caps))]}

    def summary(self, time: int) -> dict[str, Any]:
        return {"epsilon": max(self.by_device(time)["epsilon"])}

    def state(self) -> dict[str, Any]:
        return {"epsilons": list(self._epsilons.items())}

    def restore(self, document: dict[str, Any]) -> None:
        for device, epsilon in document["epsilons"]:
            self._note(device, epsilon)
        for device in self._pool.present():
            self._admit(device, self._pool.prepared[device])
