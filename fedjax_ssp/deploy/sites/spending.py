"""What the coordinator knows of the privacy that the sites spend."""

from typing import Any

from fedjax_ssp.config import Config
from fedjax_ssp.deploy.dispatcher import Dispatcher
from fedjax_ssp.deploy.sites.pool import SitePool
from fedjax_ssp.run_part import RunPart
from fedjax_ssp.storage.writer import RunWriter


class Told:
    """The most that each site has said it has spent. It listens from before the run is set up."""

    def __init__(self, pool: SitePool) -> None:
        self.epsilons: dict[int, float] = {}
        pool.calls.on_answer = lambda device, answer: self.note(device, answer.get("epsilon", 0.0))

    def note(self, device: int, epsilon: float) -> None:
        self.epsilons[device] = max(self.epsilons.get(device, 0.0), epsilon)


def run_parts(config: Config, clock: Dispatcher, pool: SitePool, told: Told) -> list[RunPart]:
    if config.privacy.level == "device":
        return [_NoisySums(clock)]
    return [_Accounts(clock, pool, told)] if config.privacy.level else []


class _NoisySums(RunPart):
    """Each is saved before it is used, or a restart would release these updates again, with other noise."""

    def __init__(self, clock: Dispatcher) -> None:
        self._coordinator, self._saved_version = clock.coordinator, 0
        clock.pauses_after_commits = True

    def settle(self, writer: RunWriter | None) -> None:
        if writer and self._coordinator.version != self._saved_version:
            writer.save_or_stop()
            self._saved_version = self._coordinator.version


class _Accounts(RunPart):
    def __init__(self, clock: Dispatcher, pool: SitePool, told: Told) -> None:
        self._budget, self._pool, self._told = clock.budget, pool, told
        pool.watch_arrivals(self._admit)

    def _admit(self, device: int, prepared: dict[str, Any]) -> None:
        self._budget.caps[device] = self._budget.spent[device] + prepared.get("steps_left", 0)

    def by_device(self, time: int) -> dict[str, list[Any]]:
        return {"epsilon": [self._told.epsilons.get(device, 0.0) for device in range(len(self._budget.caps))]}

    def summary(self, time: int) -> dict[str, Any]:
        return {"epsilon": max(self.by_device(time)["epsilon"])}

    def state(self) -> dict[str, Any]:
        return {"epsilons": list(self._told.epsilons.items())}

    def restore(self, document: dict[str, Any]) -> None:
        for device, epsilon in document["epsilons"]:
            self._told.note(device, epsilon)
        for device in self._pool.present():
            self._admit(device, self._pool.prepared[device])
