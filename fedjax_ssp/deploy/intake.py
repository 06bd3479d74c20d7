"""How the coordinator takes updates in. This one takes them as they come."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from fedjax_ssp.core.messages import MALFORMED, Report, Upload
from fedjax_ssp.core.method import Receipt
from fedjax_ssp.net import wire

Answer = dict[str, Any]


class FollowUp(NamedTuple):
    """What may be done about a job that a device has finished."""

    arrived: Callable[[Answer], None]
    fail: Callable[[str], None]
    ask: Callable[..., None]  # (kind, then, **order)
    weigh: Callable[[], Receipt]  # which stands from then on


class Intake:
    def fetch(self, answer: Answer, follow_up: FollowUp) -> None:
        follow_up.arrived(answer)

    def upload(self, device: int, sent: Any, blank: Upload) -> Upload:
        """A device's word on its own update is not trusted."""
        try:
            upload = wire.tree_like(blank._replace(state=None), sent)
        except ValueError:
            return blank._replace(report=np.array(Report(MALFORMED)[:-1], np.float32))
        if all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(upload[:2])):
            return upload
        return upload._replace(report=np.array([0, *upload.report[1:]], np.float32))

    def received(self, device: int) -> None:
        pass

    def defers(self, time: int) -> bool:
        """Whether the commit of this time is put off, for the intake to make later."""
        return False

    def state(self) -> tuple[dict[str, Any], dict[str, Any]]:
        return {}, {}

    def restore(self, arrays: Mapping[str, np.ndarray], document: dict[str, Any]) -> None:
        pass
