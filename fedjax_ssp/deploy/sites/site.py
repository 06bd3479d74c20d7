"""A site's worker: it takes nothing from the coordinator that its terms do not allow."""

import dataclasses
import hashlib
import itertools
import json
import logging
import secrets
import shutil
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
import psutil
from pydantic import Field, validate_call

from fedjax_ssp.config import Config, to_toml
from fedjax_ssp.core.messages import Upload
from fedjax_ssp.core.method import Receipt
from fedjax_ssp.core.server import Server
from fedjax_ssp.core.trees import nbytes
from fedjax_ssp.data.encoding import read_encoding
from fedjax_ssp.deploy.masking.masks import Masker
from fedjax_ssp.deploy.pool import LAST_TICKET
from fedjax_ssp.deploy.sites.account import Account
from fedjax_ssp.deploy.sites.terms import Terms, study_of
from fedjax_ssp.deploy.worker import Answer, Pacing, Whole, Worker
from fedjax_ssp.errors import Declined, InputError, RunError
from fedjax_ssp.models.network import Variables
from fedjax_ssp.net import wire
from fedjax_ssp.paths import file_digest
from fedjax_ssp.report.columns import log_columns
from fedjax_ssp.report.formatting import score_name, shown
from fedjax_ssp.schedule.workload import job_steps
from fedjax_ssp.scoring.tally import Row, binned, figures
from fedjax_ssp.setup.privacy import spent_at_start
from fedjax_ssp.setup.user_code import UserCode
from fedjax_ssp.storage.folder import FORMAT_VERSION, RunFolder, write_atomically, write_json, writing
from fedjax_ssp.storage.saved_model import write_model
from fedjax_ssp.transforms.privacy.accounting import mechanism_for

Share = Annotated[float, Field(ge=0, le=1)]
_PROGRESS_SECONDS = 10
_log = logging.getLogger(__name__)


@dataclass
class Home:
    """What a site keeps from one session to the next."""

    name: str
    folder: Path
    data: Path
    terms: Terms
    secret: bytes
    account: Account
    masker: Masker | None = None
    study: str | None = None  # the first that this process has met
    jobs: int = 0
    scores: Row = field(default_factory=dict)  # on its own held-out rows
    shown_at: float = 0.0

    def show_progress(self, doing: str) -> None:
        if time.monotonic() - self.shown_at > _PROGRESS_SECONDS:
            self.shown_at = time.monotonic()
            scores = [f"{score_name(name)} {shown(name)(value)}" for name, value in self.scores.items()]
            _log.info(
                "%s. Jobs done: %d.%s", doing, self.jobs, f" On its held-out rows: {', '.join(scores)}." * bool(scores)
            )


class Site(Worker):
    # No `offer`: only a judging server asks for one, and it would not be masked.
    kinds = ("open", "prepare", "evaluate", "interrupt", "work", "mask", "hold", "finish")

    def __init__(self, home: Home) -> None:
        super().__init__(Config(), UserCode(), 0)
        self._home, self._starting = home, threading.Lock()
        self.longest_order, self.has_finished = wire.MAX_JSON_BYTES, False
        self._next: tuple[str, ...] = ("open",)
        self._unmasked: Upload | None = None

    def answer(self, message: bytes) -> tuple[str, bytes]:
        try:
            order = wire.decode(message)
            with self._starting:
                if (kind := order["kind"]) not in (*self._next, "interrupt"):
                    raise ValueError("it comes out of turn")
                self._next = () if kind in ("open", "prepare") else self._next
            answer = self.follow(order)
            if account := self._account():
                account.save()
                answer = answer | {"epsilon": account.epsilon(self._config.privacy.delta)}
            return kind, wire.encode({"call": order["call"], "answer": answer})
        except InputError:
            raise
        except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
            detail = str(error).partition("\n")[0][:200]
            raise RunError(f"An order of the coordinator cannot be followed: {detail}") from error

    def close(self) -> None:
        self.interrupt(LAST_TICKET)

    def _account(self) -> Account | None:
        return self._home.account if self._config.privacy.level == "example" else None

    @validate_call
    def open(self, config: str, place: Whole, run: Annotated[str, Field(max_length=64)], earlier: str | None) -> Answer:  # type: ignore[override]
        home, self._device, self._run = self._home, place, run
        self._config = accepted = home.terms.accept(config)
        privacy, study = accepted.privacy, study_of(accepted)
        if home.study not in (None, study):  # or the coordinator could ask about the table in ever new ways
            raise Declined("the coordinator has changed the study. To take part in the new one, run join again.")
        home.study = study
        if privacy.secure_sum and not home.masker:
            raise Declined("privacy.secure_sum: needs an invitation from the helper, as --helper FILE")

        def noised(people: int) -> int:
            files = sorted(path for path in (home.data, *home.data.glob("**/*")) if path.is_file())
            subject = "".join([study, str(home.terms.consent()), *map(file_digest, files)])
            return home.account.noised_count(hashlib.sha256(subject.encode()).hexdigest(), privacy, people)

        saved = read_encoding(json.loads(earlier)) if earlier else None
        self._file = home.terms.own_file(accepted, home.data, place, home.secret, noised, saved)
        summary = self._file.summary()
        if account := self._account():
            local, size = accepted.local, summary.training_examples
            mechanism = mechanism_for(privacy, local.batch_size, size, spent_at_start(accepted, is_format_2=False))
            account.join(run, mechanism, privacy, job_steps(local, size))
        _log.info("Read %s. Waiting for the run to start.", home.data)
        self.longest_order, self._next = psutil.virtual_memory().total // 4, ("prepare",)
        return {"summary": json.dumps(summary)}

    def _accept(self, config: str) -> Config:
        resolved = self._home.terms.accept(config)
        if any(getattr(resolved, part) != getattr(self._config, part) for part in ("data", "seed", "privacy")):
            raise Declined("the coordinator has changed its config since this site read its table")
        plain = UserCode()
        plain.pace(resolved)
        plain.refuse_conflicts(resolved)
        return resolved

    def prepare(self, **order: Any) -> Answer:  # type: ignore[override]
        answer = super().prepare(**order)
        log_columns(self._task.objective.encoding)
        self.longest_order = wire.MAX_JSON_BYTES + nbytes((self._shapes.download, self._shapes.stores.memory))
        self.longest_order += nbytes(self._task.start[:2])
        self._next = tuple(kind for kind in self.kinds if kind not in ("open", "prepare"))
        if self._task.fixed_point():
            self._integers = jax.jit(self._weighed_and_rounded)
        if account := self._account():
            privacy, (mechanism,) = self._config.privacy, self._task.mechanisms
            answer["steps_left"] = left = account.steps_left(mechanism, privacy)
            said = "Epsilon %.4g of %g is spent. The rest pays for %s steps, at noise %.4g."
            _log.info(said, account.epsilon(privacy.delta), privacy.epsilon, f"{left:,}", mechanism.noise)
        return answer

    def _spend(self, steps: int) -> None:
        if account := self._account():
            account.spend(self._task.mechanisms[0], steps, self._config.privacy)

    def _to_send(self, upload: Upload) -> Any:
        if not self._config.privacy.secure_sum:
            return super()._to_send(upload)
        self._unmasked = upload
        return None

    @validate_call
    def mask(self, ticket: int, receipt: tuple[Share, Share, Whole, Whole, Whole], pacing: Pacing) -> Answer:
        """Weigh, round and mask the last update, once."""

        def compute() -> Answer:
            upload, self._unmasked, masker = self._unmasked, None, self._home.masker
            if upload is None or masker is None:
                raise ValueError("there is no update to mask")
            integers = np.asarray(self._integers(upload, Receipt(*receipt), secrets.randbits(31)))
            masked, seal = masker.mask(integers, self._run, self._config.privacy.secure_sum)
            return {"masked": masked, "seal": seal.model_dump_json(), "report": upload.report}

        return self._once(ticket, compute)

    def _weighed_and_rounded(self, upload: Upload, receipt: Receipt, seed: Any) -> jax.Array:
        server, fixed = Server(self._task, self._task.constants()), self._task.fixed_point()
        assert fixed
        arrival, *_ = server.receive(upload, server.open(upload), None, upload.channels, receipt)
        return jnp.concatenate(
            [leaf.ravel() for leaf in jax.tree.leaves(fixed.encode(arrival.total, jax.random.key(seed)))]
        )

    def work(self, **order: Any) -> Answer:  # type: ignore[override]
        answer = super().work(**order)
        self._home.jobs += 1
        self._home.show_progress("Training")
        return answer

    def evaluate(self, model: Any) -> Answer:
        tally = self._tally(self._variables(model))
        self._home.scores = figures(self._task.objective, tally)
        self._home.show_progress("Training" if self._home.jobs else "Started")
        return {"tally": None if self._config.privacy.level == "example" else binned(tally)._asdict()}

    def finish(self, model: Any) -> Answer:
        self.close()
        variables = self._variables(model)
        self._home.scores = figures(self._task.objective, self._tally(variables))
        if account := self._account():
            self._home.scores["epsilon"] = account.epsilon(self._config.privacy.delta)
        self._keep(variables, self._home.folder / "model")
        self.has_finished = True
        return {}

    def _keep(self, variables: Variables, path: Path) -> None:
        """An earlier study's model is moved aside, and only once the new one is whole."""
        partial = path.with_name(f".{path.name}.partial")
        with writing(path):
            shutil.rmtree(partial, ignore_errors=True)
            self._save(variables, RunFolder(partial))
            if path.exists():
                stamp = f"{path.name}-until-{time.strftime('%Y%m%d-%H%M%S')}"
                names = itertools.chain([stamp], (f"{stamp}-{number}" for number in itertools.count(2)))
                path.rename(next(one for one in map(path.with_name, names) if not one.exists()))
            partial.rename(path)

    def _save(self, variables: Variables, folder: RunFolder) -> None:
        """As much of a run folder as `predict` and `load_model` need."""
        config, encoding, pretrained = self._task.config, self._task.objective.encoding, self._network.pretrained
        folder.path.mkdir()
        write_model(folder.model, variables.collections(), encoding)
        write_atomically(folder.config, to_toml(config))
        write_json(folder.path / "scores.json", {"format_version": FORMAT_VERSION, **self._home.scores})
        manifest = {"format_version": FORMAT_VERSION, "own_model": False, "encoding": dataclasses.asdict(encoding)}
        manifest |= {"contents": {"model.pretrained": pretrained and pretrained.digest}, "keys": {}, "behaviour": {}}
        write_json(folder.manifest, manifest | {"devices": [self._home.name], "step_seconds": []})
