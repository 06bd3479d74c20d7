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
from fedjax_ssp.deploy.worker import Answer, Pacing, Whole, Worker
from fedjax_ssp.errors import Declined
from fedjax_ssp.features.privacy.secure_aggregation import fixed_point
from fedjax_ssp.sites.safeguard import Guard
from fedjax_ssp.sites.secure_aggregation.masks import Masker
from fedjax_ssp.sites.secure_aggregation.wide import to_digits

Share = Annotated[float, Field(ge=0, le=1)]


class Masking(Guard):
    _worker: Worker

    def __init__(self, masker: Masker, fewest: int, run: str) -> None:
        self._masker, self._fewest, self._run = masker, fewest, run
        self._unmasked: Upload | None = None
        self.orders = {"mask": self.mask}

    @staticmethod
    def if_needed(masker: Masker | None, config: Config, run: str) -> "Masking | None":
        if not config.privacy.secure_sum:
            return None
        if not masker:
            raise Declined("privacy.secure_sum: needs an invitation from the helper, as --helper FILE")
        return Masking(masker, config.privacy.secure_sum, run)

    def prepared(self, worker: Worker) -> Answer:
        self._worker = worker
        return {}

    def holds_back(self, upload: Upload) -> bool:
        self._unmasked = upload
        return True

    def summand(self, totals: np.ndarray) -> Answer:
        return self._masked(to_digits(totals))

    def _masked(self, integers: np.ndarray) -> Answer:
        masked, seal = self._masker.mask(integers, self._run, self._fewest)
        return {"masked": masked, "seal": seal.model_dump_json()}

    @validate_call
    def mask(self, ticket: int, receipt: tuple[Share, Share, Whole, Whole, Whole, Whole], pacing: Pacing) -> Answer:
        def compute() -> Answer:
            upload, self._unmasked = self._unmasked, None
            if upload is None:
                raise ValueError("there is no update to mask")
            integers = np.asarray(self._integers(upload, Receipt(*receipt), secrets.randbits(31)))
            return self._masked(integers) | {"report": upload.report}

        return self._worker.once(ticket, compute)

    @cached_property
    def _integers(self) -> Any:
        task = self._worker.task
        fixed = fixed_point(self._worker.config, task.pace, task.start.params, task.objective.encoding.rules)

        def weighed_and_rounded(upload: Upload, receipt: Receipt, seed: Any) -> jax.Array:
            assert fixed
            server = ServerProgram(task, task.constants())
            arrival, *_ = server.receive(upload, server.open(upload), None, upload.state, receipt)
            integers = fixed.encode(arrival.total, jax.random.key(seed))
            return jnp.concatenate([leaf.ravel() for leaf in jax.tree.leaves(integers)])

        return jax.jit(weighed_and_rounded)
