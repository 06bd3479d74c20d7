"""Converts a checkpoint of format 1 or 2 to today's format."""

import re
import secrets
from typing import Any

import numpy as np

Document = dict[str, Any]
Arrays = dict[str, np.ndarray]

# The prefixes of arrays' names up to format 2, and since.
_RENAMED = {
    "channels": "state",
    "upload:channels": "upload:state",
    "kept:tilt": "kept:correction",
    "server:sizes": "server:transforms:clipping",
    "server:average": "server:transforms:averaging",
}


def orbax_items(document: Document) -> list[str]:
    """Return the checkpoint's Orbax items that hold arrays. Up to format 2, the devices' rows are among them."""
    return [item for item in ("arrays", "copied_rows") if item in document]


def upgrade_checkpoint(arrays: Arrays, document: Document) -> tuple[Arrays, Document]:
    """Return a checkpoint of any format as today's release would have written it."""
    if document["format_version"] > 2:
        return arrays, document
    if document["format_version"] == 1:
        accuracy = document["accuracy"]
        document = document | {"newest_rows": [] if accuracy is None else [{"accuracy": accuracy}]}
    return _with_device_state(arrays, _with_missing_keys(document))


def _with_missing_keys(document: Document) -> Document:
    """Add the keys of features that the run did not use, which an old checkpoint leaves out."""
    executor = {"last_change": 0, "at_work": [], "channels": [], "saved_rows": {}} | document["executor"]
    if "rows" in executor:
        executor["rows"] = {"channels": executor["rows"]["memory"]} | executor["rows"]
    nothing: Document = {name: [] for name in ("extra_jobs", "with_copy", "idle_since", "retired")}
    schedule = nothing | {"round_ends": 0, "server_links": [[], []]} | document["schedule"]
    return document | {"executor": executor, "schedule": schedule}


def _with_device_state(arrays: Arrays, document: Document) -> tuple[Arrays, Document]:
    def renamed(name: str) -> str:
        return re.sub(f"^({'|'.join(_RENAMED)})(?=:|$)", lambda found: _RENAMED[found[1]], name)

    def with_new_names(table: Document) -> Document:
        return {renamed(name): value for name, value in table.items()}

    arrays, executor = with_new_names(arrays), with_new_names(document["executor"])
    if "upload:report" in arrays:  # the training loss of a job in flight is unknown
        arrays["upload:report"] = np.pad(arrays["upload:report"], [(0, 0), (0, 1)], constant_values=np.nan)
    if "rows" in executor:
        executor["rows"] = with_new_names(executor["rows"])
    executor |= {"run": secrets.token_hex(16), "delivered": [], "arrived": []}
    event_log = document["journal"] | {"training": [0.0, 0.0], "train_loss": None}
    return arrays, document | {"executor": executor, "journal": event_log}
