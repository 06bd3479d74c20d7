"""Writes the metrics for TensorBoard. Each row is written at once, since a queue would lose points at a kill."""

import importlib.util
import time
from pathlib import Path
from typing import Any

from fedjax_ssp.errors import missing_extra


def require_library() -> None:
    if importlib.util.find_spec("tensorboardX") is None:
        raise missing_extra("eval.tensorboard", "tensorboard")


class TensorBoardWriter:
    def __init__(self, folder: Path, first_step: int) -> None:
        """Start a new event file. It hides the points from `first_step` on that a killed run has left."""
        from tensorboardX.event_file_writer import EventsWriter
        from tensorboardX.proto.event_pb2 import SessionLog

        folder.mkdir(exist_ok=True)
        self._writer = EventsWriter(str(folder / "events"), f".{time.time_ns()}")
        self._write(step=first_step, session_log=SessionLog(status=SessionLog.START))

    def show(self, row: dict[str, Any]) -> None:
        from tensorboardX.summary import scalar

        for name, value in row.items():
            if value is not None and name != "updates":
                self._write(step=row["updates"], summary=scalar(name, value))
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()

    def _write(self, **fields: Any) -> None:
        from tensorboardX.proto.event_pb2 import Event

        self._writer.write_event(Event(wall_time=time.time(), **fields))
