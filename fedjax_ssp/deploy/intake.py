"""How the coordinator takes updates in: plainly, here, or masked, in `sites/secure_aggregation/sums.py`."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

import jax
import numpy as np

from fedjax_ssp.core.messages import MALFORMED, Report, Upload
from fedjax_ssp.core.method import Receipt
from fedjax_ssp.deploy.messages import A, Order, Worked
from fedjax_ssp.net import wire


class FinishedJob(Protocol):
    """What an intake may do about a job that a device has finished."""

    def arrive(self, answer: Worked) -> None:
        """Count the job's update as arrived."""

    def fail(self, cause: str) -> None:
        """Drop the job, and count it as a failure of its device."""

    def ask(self, order_with_ticket: Callable[[int], Order[A]], then: Callable[[A], None]) -> None:
        """Give the device a further order, and call `then` with its answer."""

    def weigh(self) -> Receipt:
        """Fix the update's weight, and return it."""


class Intake:
    """Takes each update as it comes."""

    def fetch(self, answer: Worked, job: FinishedJob) -> None:
        """Get the update of a finished job. Here it has come with the answer."""
        job.arrive(answer)

    def upload(self, device: int, sent: Any, blank: Upload) -> Upload:
        """Return the update that a device has sent. If it is malformed or not finite, its report says so."""
        try:
            upload = wire.tree_like(blank._replace(state=None), sent)
        except ValueError:
            return blank._replace(report=np.array(Report(MALFORMED)[:-1], np.float32))
        if all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(upload[:2])):
            return upload
        return upload._replace(report=np.array([0, *upload.report[1:]], np.float32))

    def received(self, device: int) -> None:
        """Called once the server has added the device's update to its group."""

    def defers(self, time: int) -> bool:
        """Return whether the commit of this time is put off, for the intake to make later."""
        return False

    def state(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the arrays and the JSON for a checkpoint."""
        return {}, {}

    def restore(self, arrays: Mapping[str, np.ndarray], document: dict[str, Any]) -> None:
        pass
