"""The coordinator's side: it adds up masked integers, and has the helper open each group."""

import logging
import time
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from fedjax_ssp.core.messages import Upload
from fedjax_ssp.deploy.executor import RemoteExecutor
from fedjax_ssp.deploy.intake import Answer, FollowUp, Intake
from fedjax_ssp.errors import RunError
from fedjax_ssp.features.privacy.secure_aggregation import fixed_point
from fedjax_ssp.features.run_part import RunPart
from fedjax_ssp.net import wire
from fedjax_ssp.net.trust.client import Unreachable
from fedjax_ssp.net.trust.protocol import Refusal
from fedjax_ssp.setup.experiment import Experiment
from fedjax_ssp.sites.secure_aggregation.helper_client import HelperClient
from fedjax_ssp.sites.secure_aggregation.masks import Seal
from fedjax_ssp.storage.writer import RunWriter
from fedjax_ssp.transforms.secure_aggregation import integer_sum_in, with_integers

_HELPER_TIMEOUTS, _HELPER_PAUSE_SECONDS, _MAX_DROPPED = 10, 0.5, 10
_log = logging.getLogger(__name__)


class MaskedIntake(Intake):
    """A commit only closes the group, which `Unmasking` then applies."""

    def __init__(self, experiment: Experiment, run_id: str) -> None:
        config, task, shapes = experiment.config, experiment.task, experiment.shapes.stores
        fixed = fixed_point(config, task.pace, task.start.params, task.objective.encoding.rules)
        assert fixed
        self._scale = fixed.scale(fixed.limit)
        self._integers, self._report = integer_sum_in(shapes.inbox.total).integers, shapes.upload.report
        self.total = np.zeros(sum(leaf.size for leaf in jax.tree.leaves(self._integers)), np.uint32)
        self._expected = run_id, len(self.total), config.privacy.secure_sum
        self._delivered: dict[int, tuple[np.ndarray, Seal]] = {}
        self.seals: list[Seal] = []
        self.closed_at: int | None = None
        self.dropped_groups = 0

    def fetch(self, answer: Answer, follow_up: FollowUp) -> None:
        """The update stays at the site until that is told its weight."""

        def masked(sent: Answer) -> None:
            try:
                upload = self._checked(sent)
            except ValueError:  # it would count towards a group that it then spoils
                return follow_up.fail("its masked update is not one for this run")
            follow_up.arrived(answer | {"upload": upload, "in_all": answer["in_all"] + sent["in_all"]})

        follow_up.ask("mask", masked, receipt=list(follow_up.weigh()))

    def _checked(self, sent: Answer) -> tuple[np.ndarray, Seal, np.ndarray]:
        masked, report = wire.tree_like((self.total, self._report), {"0": sent.get("masked"), "1": sent.get("report")})
        seal = Seal.model_validate_json(sent.get("seal", ""))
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
        """With no masks, the group is dropped."""
        shapes, structure = jax.tree.flatten(self._integers)
        whole = (self.total - (self.total if masks is None else masks)).view(np.int32)
        parts = np.split(whole, np.cumsum([shape.size for shape in shapes])[:-1])
        integers = jax.tree.unflatten(
            structure, [part.reshape(like.shape) for part, like in zip(parts, shapes, strict=True)]
        )
        total = with_integers(executor.aggregator_state(), integers)
        executor.commit_deferred(total, None if masks is None else self.closed_at)
        self.dropped_groups += masks is None
        self.total, self.seals, self.closed_at = np.zeros_like(self.total), [], None

    def state(self) -> tuple[dict[str, Any], dict[str, Any]]:
        return {"masked": self.total}, {
            "seals": [seal.model_dump_json() for seal in self.seals],
            "closed_at": self.closed_at,
            "scale": self._scale,
            "dropped": self.dropped_groups,
        }

    def restore(self, arrays: Mapping[str, np.ndarray], document: dict[str, Any]) -> None:
        self.total, self.seals = arrays["masked"], [*map(Seal.model_validate_json, document["seals"])]
        self.closed_at, self.dropped_groups = document["closed_at"], document["dropped"]
        if self.seals and document["scale"] != self._scale:
            _log.warning("With more sites, updates are rounded differently, so the open group is dropped.")
            self.total, self.seals = np.zeros_like(self.total), []


class Unmasking(RunPart):
    def __init__(self, group: MaskedIntake, executor: RemoteExecutor, helper: HelperClient, timeout: float) -> None:
        self._group, self._executor, self._helper, self._timeout = group, executor, helper, timeout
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
        group, patience = self._group, time.monotonic() + _HELPER_TIMEOUTS * self._timeout
        while True:
            try:
                return self._helper.sum_of_masks(group.seals, len(group.total))
            except Refusal as refusal:
                if refusal.status != 422:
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
