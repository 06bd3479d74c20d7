"""Holds a run's folder for as long as the run goes on."""

import logging
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

from fedjax_ssp.config import to_toml
from fedjax_ssp.errors import InputError
from fedjax_ssp.executors.hosts import highest_of_all_hosts, is_first_host
from fedjax_ssp.loop import Course
from fedjax_ssp.report.writing import write_run_report
from fedjax_ssp.setup import identity
from fedjax_ssp.storage.checkpoints import Checkpointer
from fedjax_ssp.storage.folder import RunFolder, locked, write_atomically, write_json
from fedjax_ssp.storage.journal import check_lengths
from fedjax_ssp.storage.saved_model import TrainedModel, write_model
from fedjax_ssp.timing.events import NANOSECONDS

_log = logging.getLogger(__name__)


class RunWriter:
    """Entering continues from the newest checkpoint. Nothing is changed until every check has passed."""

    def __init__(self, course: Course, out: Path) -> None:
        self.earlier_seconds = 0.0
        self._experiment, self._course, self._folder = course.experiment, course, RunFolder(out)
        self._checkpoints = Checkpointer(self._folder.checkpoints)
        self._started = time.monotonic()
        self._saved_time: int | None = None
        self._board: Any = None

    def __enter__(self) -> Self:
        folder, manifest = self._folder, identity.describe(self._experiment)
        board = _tensorboard_writer() if self._experiment.config.eval.tensorboard else None
        identity.refuse_changes(folder, manifest)
        with ExitStack() as stack:
            self._lock(stack, manifest)
            document = self._restore()
            highest_of_all_hosts(0)  # every host has read the folder before the first one writes
            stack.callback(self._checkpoints.close)
            if is_first_host():
                if not folder.manifest.exists():
                    write_json(folder.manifest, manifest)
                write_atomically(folder.config, to_toml(self._experiment.config, self._experiment.from_python()))
                folder.summary.unlink(missing_ok=True)
                folder.report.unlink(missing_ok=True)
                stack.callback(self._course.journal.close)
                self._course.journal.open(folder, document and document["journal"])
                if board:
                    first_new_step = self._course.ledger.updates + bool(document)
                    self._board = stack.enter_context(
                        board(str(folder.path / "tensorboard"), purge_step=first_new_step)
                    )
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: Any) -> None:
        self._stack.close()

    def _lock(self, stack: ExitStack, manifest: dict[str, Any]) -> None:
        refusal = InputError(f"{self._folder.path}: refused by the first host")
        try:
            if is_first_host():
                stack.enter_context(locked(self._folder.path))
                identity.refuse_changes(self._folder, manifest)
            refused = False
        except InputError as error:
            refusal, refused = error, True
        if highest_of_all_hosts(refused)[0]:
            raise refusal

    def _restore(self) -> dict[str, Any] | None:
        found = self._checkpoints.newest(lambda document: check_lengths(self._folder, document["journal"]))
        if found is None:
            return None
        arrays, document = found
        self._course.restore(arrays, document)
        self.earlier_seconds, self._saved_time = document["wall_seconds"], self._course.time
        _log.info("Continuing from %g seconds.", self._course.time / NANOSECONDS)
        return document

    def note(self, row: dict[str, Any]) -> None:
        if self._board:
            for name, value in row.items():
                if value is not None and name != "updates":
                    self._board.add_scalar(name, value, row["updates"])

    def save(self, wait: bool) -> bool:
        if self._saved_time == self._course.time:
            return True
        arrays, document = self._course.state()
        document["wall_seconds"] = self.earlier_seconds + time.monotonic() - self._started
        return self._checkpoints.save(arrays, document) and (not wait or self._checkpoints.wait())

    def write_results(self, model: TrainedModel, summary: dict[str, Any], report: bool) -> None:
        self._course.journal.close()
        write_model(self._folder, model)
        if is_first_host():
            for name, text in self._course.extra_files().items():
                write_atomically(self._folder.path / name, text)
            write_json(self._folder.summary, summary)
            if report:
                write_run_report(self._folder)


def _tensorboard_writer() -> Any:
    try:
        from tensorboardX import SummaryWriter
    except ImportError as error:
        raise InputError('eval.tensorboard: needs an extra: pip install ".[tensorboard]"') from error
    return SummaryWriter
