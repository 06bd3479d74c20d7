"""A site's side: it holds its update back, and then weighs, rounds and masks it, once."""

import secrets
from functools import cached_property
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
from pydantic import Field, validate_call

from fedjax_ssp.config import Config
from fedjax_ssp.core.messages import Upload
from fedjax_ssp.core.method import Receipt
from fedjax_ssp.core.server import ServerProgram
from fedjax_ssp.deploy.masking.masks import Masker
from fedjax_ssp.deploy.worker import Answer, Pacing, Whole, Worker, whole_upload
from fedjax_ssp.errors import Declined
from fedjax_ssp.features.privacy.secure_aggregation import fixed_point

Share = Annotated[float, Field(ge=0, le=1)]


def masker_for(config: Config, masker: Masker | None) -> Masker | None:
    """None if the study masks nothing."""
    if config.privacy.secure_sum and not masker:
        raise Declined("privacy.secure_sum: needs an invitation from the helper, as --helper FILE")
    return masker if config.privacy.secure_sum else None


class Masking:
    """Without secure aggregation, an update leaves as it is."""

    worker: Worker

    def __init__(self, config: Config, masker: Masker | None, run: str) -> None:
        self._fewest, self._masker, self._run = config.privacy.secure_sum, masker_for(config, masker), run
        self._unmasked: Upload | None = None

    def outgoing(self, upload: Upload) -> Any:
        if not self._fewest:
            return whole_upload(upload)
        self._unmasked = upload
        return None

    @validate_call
    def mask(self, ticket: int, receipt: tuple[Share, Share, Whole, Whole, Whole, Whole], pacing: Pacing) -> Answer:
        def compute() -> Answer:
            upload, self._unmasked = self._unmasked, None
            if upload is None or self._masker is None:
                raise ValueError("there is no update to mask")
            integers = np.asarray(self._integers(upload, Receipt(*receipt), secrets.randbits(31)))
            masked, seal = self._masker.mask(integers, self._run, self._fewest)
            return {"masked": masked, "seal": seal.model_dump_json(), "report": upload.report}

        return self.worker.once(ticket, compute)

    @cached_property
    def _integers(self) -> Any:
        task = self.worker.task
        fixed = fixed_point(self.worker.config, task.pace, task.start.params, task.objective.encoding.rules)

        def weighed_and_rounded(upload: Upload, receipt: Receipt, seed: Any) -> jax.Array:
            assert fixed
            server = ServerProgram(task, task.constants())
            arrival, *_ = server.receive(upload, server.open(upload), None, upload.state, receipt)
            integers = fixed.encode(arrival.total, jax.random.key(seed))
            return jnp.concatenate([leaf.ravel() for leaf in jax.tree.leaves(integers)])

        return jax.jit(weighed_and_rounded)
