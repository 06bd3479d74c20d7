"""Locks a run's folder, restores its newest checkpoint, and saves new ones while the run goes on."""

import logging
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import Any, Protocol

from fedjax_ssp.buckets.mirror import mirror_of
from fedjax_ssp.config import Config
from fedjax_ssp.errors import Interrupted, RunError, as_input_error
from fedjax_ssp.legacy.checkpoints import upgrade_checkpoint
from fedjax_ssp.schedule.events import NANOSECONDS
from fedjax_ssp.simulate.hosts import SaveTimer, highest_of_all_hosts, is_first_host
from fedjax_ssp.storage import identity, tensorboard
from fedjax_ssp.storage.checkpoints import Checkpointer
from fedjax_ssp.storage.event_log import EventLog, check_lengths
from fedjax_ssp.storage.folder import RunFolder, locked, write_atomically, write_json, writing
from fedjax_ssp.storage.hosts import refusing_together
from fedjax_ssp.storage.in_buckets import discard_unsealed, publish_or_warn

_log = logging.getLogger(__name__)


class Saveable(Protocol):
    config: Config
    event_log: EventLog
    time: int

    def state(self) -> tuple[dict[str, Any], dict[str, Any]]: ...

    def restore(self, arrays: dict[str, Any], document: dict[str, Any]) -> None: ...

    def try_saving(self, folder: RunFolder) -> None: ...


class RunWriter:
    def __init__(self, run: Saveable, folder: RunFolder) -> None:
        self._run = run
        self.folder = folder
        self._started = time.monotonic()
        self._timer = SaveTimer(run.config.checkpoint.every)
        self._saved_time: int | None = None
        self._tensorboard: tensorboard.TensorBoardWriter | None = None
        self._mirror = mirror_of(folder.path)
        self._upload: Future[bool] | None = None

    @contextmanager
    def open(self, manifest: dict[str, Any], config_text: str) -> Iterator[None]:
        """Continue from the newest checkpoint. Nothing is changed until every check has passed."""
        folder = self.folder
        if self._run.config.eval.tensorboard:
            tensorboard.require_library()
        identity.refuse_changes(folder, manifest)
        with writing(folder.path), ExitStack() as stack:
            self._lock(stack, manifest)
            self._checkpointer = Checkpointer(folder.checkpoints)
            stack.callback(self._checkpointer.close)
            if self._mirror:
                self._uploader = stack.enter_context(ThreadPoolExecutor(1))
                discard_unsealed(folder.checkpoints)
            if (document := self._restore()) is None:
                self._run.try_saving(folder)
            highest_of_all_hosts(0)  # every host has read the folder before the first one writes
            if is_first_host():
                if (folder.earlier_run() or {}).get("devices") != manifest["devices"]:
                    write_json(folder.manifest, manifest)
                write_atomically(folder.config, config_text)
                folder.summary.unlink(missing_ok=True)
                folder.report.unlink(missing_ok=True)
                stack.callback(self._run.event_log.close)
                self._run.event_log.open(folder, document and document["journal"])
                if self._run.config.eval.tensorboard:
                    first_new_step = document["ledger"]["updates"] + 1 if document else 0
                    self._tensorboard = tensorboard.TensorBoardWriter(folder.path / "tensorboard", first_new_step)
                    stack.callback(self._tensorboard.close)
                if self._mirror:  # before any checkpoint, so that none mixes with the remains of one of its number
                    self._run.event_log.flush()
                    self._mirror.publish()
            stack.enter_context(self._timer.catching_signals())
            yield

    def _lock(self, stack: ExitStack, manifest: dict[str, Any]) -> None:
        """Let the first host lock the folder. If it cannot, all hosts fail together."""
        with refusing_together(f"{self.folder.path}: refused by the first host"):
            if is_first_host():
                stack.enter_context(locked(self.folder.path))
                identity.refuse_changes(self.folder, manifest)

    def _restore(self) -> dict[str, Any] | None:
        with refusing_together(f"{self.folder.checkpoints}: cannot be read by another host"):
            found = self._checkpointer.newest(lambda document: check_lengths(self.folder, document["journal"]))
        if found is None:
            return None
        with as_input_error(f"{self.folder.checkpoints}: the newest checkpoint does not fit this run"):
            arrays, document = upgrade_checkpoint(*found)
            self._run.restore(arrays, document)
        self._started -= document["wall_seconds"]
        self._saved_time = self._run.time
        _log.info("Continuing from %g seconds.", self._run.time / NANOSECONDS)
        return document

    def wall_seconds(self) -> float:
        return time.monotonic() - self._started

    def show(self, row: dict[str, Any]) -> None:
        if self._tensorboard:
            self._tensorboard.show(row)

    def save_if_due(self) -> None:
        """Start a checkpoint if one is due. After a signal, save and raise `Interrupted`."""
        due, signal_number = self._timer.check()
        if signal_number:
            is_saved = self.save(wait=True)
            self.upload()
            if not is_saved:
                raise RunError(f"Interrupted, and the checkpoint could not be saved in {self.folder.path}.")
            raise Interrupted(signal_number)
        if due and not self._is_uploading():  # training never waits for a slow upload
            self.save(wait=False)
            self._timer.saved()

    def _is_uploading(self) -> bool:
        """Return whether a checkpoint is on its way to the bucket. Raise if the bucket is now another writer's."""
        if not self._mirror:
            return False
        is_busy, is_lost = highest_of_all_hosts(bool(self._upload and not self._upload.done()), self._mirror.is_lost)
        if is_lost:
            raise RunError(f"{self.folder.path}: another process has taken it over")
        return bool(is_busy)

    def upload(self) -> None:
        """Publish a run that is in a bucket, while the other hosts wait. One that left could end the whole job.

        If that fails, the first host tries once more when it closes the folder, and raises then.
        """
        if self._mirror:
            has_failed = is_first_host() and not publish_or_warn(self.folder.path)
            if highest_of_all_hosts(has_failed)[0] and not has_failed:
                raise RunError(f"{self.folder.path}: the first host could not upload the run")

    def save_or_stop(self) -> None:
        if not self.save(wait=True, again=True):
            raise RunError(f"The run cannot go on without a checkpoint in {self.folder.path}.")

    def save(self, wait: bool, again: bool = False) -> bool:
        """Save a checkpoint, and return whether that worked. With `again`, save even if no time has passed."""
        if self._saved_time == self._run.time and not again:
            return True
        arrays, document = self._run.state()
        document["wall_seconds"] = self.wall_seconds()
        if self._upload:  # a save deletes older files, which may be on their way
            self._upload.result()
        if not self._checkpointer.save(arrays, document):
            return False
        if self._mirror and is_first_host() and not wait:
            self._upload = self._uploader.submit(self._publish_once_saved)
        return not wait or self._checkpointer.wait()

    def _publish_once_saved(self) -> bool:
        return self._checkpointer.wait() and publish_or_warn(self.folder.path)
