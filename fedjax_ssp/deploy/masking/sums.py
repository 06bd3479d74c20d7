"""The coordinator's side of sums that must be released once only: those that are masked, and those that get noise."""

import logging
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from fedjax_ssp.core.device import Job
from fedjax_ssp.core.method import Receipt
from fedjax_ssp.deploy.dispatcher import Dispatcher
from fedjax_ssp.deploy.executor import RemoteExecutor
from fedjax_ssp.deploy.masking.masks import Seal
from fedjax_ssp.net import wire
from fedjax_ssp.schedule import events as ev
from fedjax_ssp.setup.experiment import Experiment
from fedjax_ssp.transforms.secure_aggregation import integer_sum_in, with_integers

_log = logging.getLogger(__name__)


class PrivateDispatcher(Dispatcher):
    """It sends nothing after a private sum until the run has had the chance to save it."""

    def _must_pause(self) -> bool:
        privacy = self._config.privacy
        is_guarded = privacy.secure_sum or privacy.level == "device"
        return bool(is_guarded) and any(isinstance(event, ev.Commit) for event in self._events)

    def interrupt(self, device: int) -> None:
        """Nobody will hear how far a hold got, so all its steps count. The site's own account has the truth."""
        spare = (
            self.budget.steps_left(device, compares=False) - self._most_extra_steps(device)
            if device in self._holds
            else None
        )
        super().interrupt(device)
        if spare is not None and self._config.privacy.level == "example":
            self.budget.caps[device] = self.budget.spent[device] + spare


class MaskedDispatcher(PrivateDispatcher):
    executor: "MaskedExecutor"

    def _make_executor(self, experiment: Experiment) -> "MaskedExecutor":
        return MaskedExecutor(experiment.task, experiment.shapes.stores, None, self._order)

    def _worked(self, job: Job, arrived: Callable[[dict[str, Any]], None], answer: dict[str, Any]) -> None:
        """The update stays at the site until that is told its weight."""

        def masked(sent: dict[str, Any]) -> None:
            try:
                upload = self.executor.checked(sent)
            except ValueError:  # it would count towards a group that it then spoils
                return self._fail(job.device, "its masked update is not one for this run")
            arrived(answer | {"upload": upload, "in_all": answer["in_all"] + sent["in_all"]})

        sizes, staleness = self._work.sizes, self.coordinator.weigh(job.device)
        receipt = Receipt(job.share, sizes[job.device] / sum(sizes), staleness, self.coordinator.version, len(sizes))
        self._await(job.device, "mask", 0, masked, ticket=next(self._tickets), receipt=list(receipt), pacing=[0, 0, 0])


class MaskedExecutor(RemoteExecutor):
    """It adds up masked integers. A commit only closes the group, which `unmask` then applies."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._integers = integer_sum_in(self._shapes.inbox.total).integers
        self._total = np.zeros(sum(leaf.size for leaf in jax.tree.leaves(self._integers)), np.uint32)
        self._delivered: dict[int, tuple[np.ndarray, Seal]] = {}
        self.seals: list[Seal] = []
        self.closed_at: int | None = None
        self.dropped_groups, self.dropped_in_a_row, self.run_id = 0, 0, ""

    @property
    def length(self) -> int:
        return len(self._total)

    def checked(self, sent: dict[str, Any]) -> tuple[np.ndarray, Seal, np.ndarray]:
        parts = {"0": sent.get("masked"), "1": sent.get("report")}
        masked, report = wire.tree_like((self._total, self._shapes.upload.report), parts)
        seal = Seal.model_validate_json(sent.get("seal", ""))
        if (seal.run, seal.length, seal.fewest) != (self.run_id, self.length, self._task.config.privacy.secure_sum):
            raise ValueError("not for this run")
        return masked, seal, report

    def deliver(self, device: int, ticket: int, sent: Any) -> None:
        masked, seal, report = sent
        self._delivered[device] = masked, seal
        self._stores["upload"][device] = self._blank.upload._replace(report=report, channels=self._channels.pop(device))
        self._tickets[device] = ticket

    def receive(self, device: int, receipt: Receipt) -> None:
        super().receive(device, receipt)
        masked, seal = self._delivered.pop(device)
        self._total = self._total + masked
        self.seals.append(seal)

    def commit(self, time: int) -> None:
        self.closed_at = time

    def unmask(self, masks: np.ndarray | None) -> None:
        """With no masks, the group is dropped."""
        shapes, structure = jax.tree.flatten(self._integers)
        whole = (self._total - (self._total if masks is None else masks)).view(np.int32)
        parts = np.split(whole, np.cumsum([shape.size for shape in shapes])[:-1])
        integers = jax.tree.unflatten(
            structure, [part.reshape(like.shape) for part, like in zip(parts, shapes, strict=True)]
        )
        self._inbox = self._inbox._replace(total=with_integers(self._inbox.total, integers))
        self.dropped_in_a_row = self.dropped_in_a_row + 1 if masks is None else 0
        if masks is None:
            self.dropped_groups += 1
        else:
            super().commit(self.closed_at or 0)
        self._total, self.seals, self.closed_at = np.zeros_like(self._total), [], None

    def _scale(self) -> float:
        fixed = self._task.fixed_point()
        assert fixed
        return fixed.scale(fixed.limit)

    def state(self) -> tuple[dict[str, Any], dict[str, Any]]:
        arrays, document = super().state()
        group = {"seals": [seal.model_dump_json() for seal in self.seals], "closed_at": self.closed_at}
        return arrays | {"masked": self._total}, document | group | {
            "scale": self._scale(),
            "dropped": self.dropped_groups,
        }

    def restore(self, arrays: Mapping[str, np.ndarray], document: dict[str, Any]) -> None:
        super().restore(arrays, document)
        self._total, self.seals = arrays["masked"], [*map(Seal.model_validate_json, document["seals"])]
        self.closed_at, self.dropped_groups = document["closed_at"], document["dropped"]
        if self.seals and document["scale"] != self._scale():
            _log.warning("With more sites, updates are rounded differently, so the open group is dropped.")
            self._total, self.seals = np.zeros_like(self._total), []
