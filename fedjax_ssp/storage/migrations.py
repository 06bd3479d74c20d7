"""Brings what an earlier release wrote to today's format, as it is read. No file is changed."""

import re
import secrets
from typing import Any

import numpy as np

from fedjax_ssp.data.forwarding import flat

Document = dict[str, Any]
Arrays = dict[str, np.ndarray]

_RULES_UP_TO_3 = {
    "obeys_declarations": False,
    "fails_on_a_moderate_rise": False,
    "obeys_zero_weight_decay": False,
    "checks_image_folders": False,
    "refuses_complex_weights": False,
    "follows_transformers": False,
}
# The fields that an encoding and its columns have gained since format 3. In an older model they are empty.
_ADDED_TO_ENCODING = ("value_labels", "negative")
_ADDED_TO_COLUMN = ("order",)
_RULES_UP_TO_2 = {
    "reads_literally": True,
    "corrects_for_class_weights": False,
    "freezes_statistics": False,
    "refuses_sown_losses": False,
    "reads_whole_hub_model": False,
    "freezes_lora_inputs": False,
    "upload_rotations": 1,
    "noises_simulated_counts": False,
    "narrows_integer_range": False,
}
# The beginnings of arrays' names up to format 2, and since.
_RENAMED = {
    "channels": "state",
    "upload:channels": "upload:state",
    "kept:tilt": "kept:correction",
    "server:sizes": "server:transforms:clipping",
    "server:average": "server:transforms:averaging",
}


def manifest(saved: Document) -> Document:
    """Of `run.json`."""
    if saved["format_version"] <= 2:
        saved = _with_rules(saved, _RULES_UP_TO_2)
    if saved["format_version"] <= 3:
        saved = _with_rules(saved, _RULES_UP_TO_3)
    return saved


def _with_rules(saved: Document, rules: Document) -> Document:
    encoding = flat(saved["encoding"])
    return saved | {"encoding": encoding | {"rules": encoding.get("rules", {}) | rules}}


def encoding_as_in_format_3(encoding: Document) -> Document:
    """Return an encoding without the later fields that say nothing new, so that an old model keeps its digest."""

    def without_empty(fields: Document, added: tuple[str, ...]) -> Document:
        return {name: value for name, value in fields.items() if value or name not in added}

    encoding = flat(encoding)
    old = without_empty(encoding, _ADDED_TO_ENCODING)
    old["rules"] = dict(rule for rule in encoding["rules"].items() if rule not in _RULES_UP_TO_3.items())
    if encoding["table"]:
        old["table"] = [without_empty(column, _ADDED_TO_COLUMN) for column in encoding["table"]]
    return old


def items_in(document: Document) -> list[str]:
    """Those of a checkpoint that Orbax holds arrays in. Up to format 2, the devices' rows are among them."""
    return [item for item in ("arrays", "copied_rows") if item in document]


def checkpoint(arrays: Arrays, document: Document) -> tuple[Arrays, Document]:
    if document["format_version"] > 2:
        return arrays, document
    if document["format_version"] == 1:
        accuracy = document["accuracy"]
        document = document | {"newest_rows": [] if accuracy is None else [{"accuracy": accuracy}]}
    return _with_device_state(arrays, _filled_in(document))


def _filled_in(document: Document) -> Document:
    """Up to format 2, a checkpoint may lack the keys of features that it did not use."""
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
    journal = document["journal"] | {"training": [0.0, 0.0], "train_loss": None}
    return arrays, document | {"executor": executor, "journal": journal}
