"""The coordinator's side: it adds up masked integers, and has the helper open each group."""

import logging
import time
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from fedjax_ssp.core.messages import Upload
from fedjax_ssp.deploy.executor import RemoteExecutor
from fedjax_ssp.deploy.intake import FinishedJob, Intake
from fedjax_ssp.deploy.messages import Pacing, Worked
from fedjax_ssp.errors import RunError
from fedjax_ssp.net import wire
from fedjax_ssp.net.trust.client import Unreachable
from fedjax_ssp.net.trust.protocol import Refusal, Status
from fedjax_ssp.privacy.secure_aggregation import fixed_point
from fedjax_ssp.run.part import RunPart
from fedjax_ssp.setup.experiment import Experiment
from fedjax_ssp.sites.messages import Mask, Masked
from fedjax_ssp.sites.secure_aggregation.helper_client import HelperClient
from fedjax_ssp.sites.secure_aggregation.masks import Seal
from fedjax_ssp.storage.writer import RunWriter
from fedjax_ssp.transforms.secure_aggregation import integer_sum_in, with_integers

_HELPER_TIMEOUTS = 10
_HELPER_PAUSE_SECONDS = 0.5
_MAX_DROPPED = 10
_log = logging.getLogger(__name__)


class MaskedIntake(Intake):
    """Adds up masked updates. A commit only closes the group, which `Unmasking` then applies."""

    def __init__(self, experiment: Experiment, run_id: str) -> None:
        config = experiment.config
        task = experiment.task
        shapes = experiment.shapes.stores
        fixed = fixed_point(config, task.pace, task.start.params, task.objective.encoding.rules)
        assert fixed
        self._scale = fixed.scale(fixed.limit)
        self._integers = integer_sum_in(shapes.inbox.total).integers
        self._report = shapes.upload.report
        self.total = np.zeros(sum(leaf.size for leaf in jax.tree.leaves(self._integers)), np.uint32)
        self._expected = run_id, len(self.total), config.privacy.secure_sum
        self._delivered: dict[int, tuple[np.ndarray, Seal]] = {}
        self.seals: list[Seal] = []
        self.closed_at: int | None = None
        self.dropped_groups = 0

    def fetch(self, answer: Worked, job: FinishedJob) -> None:
        """Tell the site its update's weight, and get the masked update."""

        def take(sent: Masked) -> None:
            try:
                upload = self._checked(sent)
            except ValueError:  # it would count towards a group that it then spoils
                job.fail("its masked update is not one for this run")
                return
            job.arrive(answer.model_copy(update={"upload": upload, "in_all": answer.in_all + sent.in_all}))

        receipt = job.weigh()
        job.ask(lambda ticket: Mask(ticket, receipt, Pacing()), take)

    def _checked(self, sent: Masked) -> tuple[np.ndarray, Seal, np.ndarray]:
        masked, report = wire.tree_like((self.total, self._report), {"0": sent.masked, "1": sent.report})
        seal = Seal.model_validate_json(sent.seal)
        if (seal.run, seal.length, seal.fewest) != self._expected:
            raise ValueError("not for this run")
        return masked, seal, report

    def upload(self, device: int, sent: Any, blank: Upload) -> Upload:
        masked, seal, report = sent
        self._delivered[device] = masked, seal
        return blank._replace(report=report)

    def received(self, device: int) -> None:
        masked, seal = self._delivered.pop(device)
        self.total = self.total + masked
        self.seals.append(seal)

    def defers(self, time: int) -> bool:
        self.closed_at = time
        return True

    def unmask(self, masks: np.ndarray | None, executor: RemoteExecutor) -> None:
        """Take the masks off the closed group, and apply it. With no masks, the group is dropped."""
        shapes, structure = jax.tree.flatten(self._integers)
        whole = (self.total - (self.total if masks is None else masks)).view(np.int32)
        parts = np.split(whole, np.cumsum([shape.size for shape in shapes])[:-1])
        integers = jax.tree.unflatten(
            structure, [part.reshape(like.shape) for part, like in zip(parts, shapes, strict=True)]
        )
        total = with_integers(executor.aggregator_state(), integers)
        executor.commit_deferred(total, None if masks is None else self.closed_at)
        if masks is None:
            self.dropped_groups += 1
        self.closed_at = None
        self._empty()

    def _empty(self) -> None:
        self.total = np.zeros_like(self.total)
        self.seals = []

    def state(self) -> tuple[dict[str, Any], dict[str, Any]]:
        return {"masked": self.total}, {
            "seals": [seal.model_dump_json() for seal in self.seals],
            "closed_at": self.closed_at,
            "scale": self._scale,
            "dropped": self.dropped_groups,
        }

    def restore(self, arrays: Mapping[str, np.ndarray], document: dict[str, Any]) -> None:
        self.total = arrays["masked"]
        self.seals = [Seal.model_validate_json(seal) for seal in document["seals"]]
        self.closed_at = document["closed_at"]
        self.dropped_groups = document["dropped"]
        if self.seals and document["scale"] != self._scale:
            _log.warning("With more sites, updates are rounded differently, so the open group is dropped.")
            self._empty()


class Unmasking(RunPart):
    """Has the helper open each closed group."""

    def __init__(self, group: MaskedIntake, executor: RemoteExecutor, helper: HelperClient, timeout: float) -> None:
        self._group = group
        self._executor = executor
        self._helper = helper
        self._timeout = timeout
        self._dropped_in_a_row = 0

    def settle(self, writer: RunWriter | None) -> None:
        if self._group.closed_at is None:
            return
        assert writer
        writer.save_or_stop()  # so that a restart asks for this very set, which the helper answers again
        masks = self._masks(writer)
        self._group.unmask(masks, self._executor)
        self._dropped_in_a_row = self._dropped_in_a_row + 1 if masks is None else 0
        if self._dropped_in_a_row >= _MAX_DROPPED:
            writer.save_or_stop()
            raise RunError(f"The helper has refused {_MAX_DROPPED} groups in a row. Revoke the site that it names.")

    def _masks(self, writer: RunWriter) -> np.ndarray | None:
        """Return the sum of the group's masks, or None if the helper refuses the group."""
        group = self._group
        patience = time.monotonic() + _HELPER_TIMEOUTS * self._timeout
        while True:
            try:
                return self._helper.sum_of_masks(group.seals, len(group.total))
            except Refusal as refusal:
                if refusal.status != Status.SUM_REFUSED:
                    raise RunError(f"No sum can be opened: {refusal}") from refusal
                _log.warning("A group of %d updates is dropped, since %s", len(group.seals), refusal)
                return None
            except Unreachable as trouble:
                if time.monotonic() > patience:
                    message = f"The helper cannot be reached: {trouble}. The same command continues the run."
                    raise RunError(message) from trouble
                self._helper.complain(trouble)
            writer.save_if_due()  # which also heeds Ctrl-C
            time.sleep(_HELPER_PAUSE_SECONDS)

    def summary(self, time: int) -> dict[str, Any]:
        return {"dropped_groups": self._group.dropped_groups}
