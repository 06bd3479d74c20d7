"""Converts the encoding in an old `run.json` to today's format, and back for the digest of a model."""

from typing import Any

Document = dict[str, Any]

_RULES_UP_TO_2 = {
    "reads_literally": True,
    "corrects_for_class_weights": False,
    "freezes_statistics": False,
    "reads_whole_hub_model": False,
    "freezes_lora_inputs": False,
    "upload_rotations": 1,
    "noises_simulated_counts": False,
    "narrows_integer_range": False,
}
_RULES_UP_TO_3 = {"obeys_declarations": False, "obeys_zero_weight_decay": False, "follows_transformers": False}
# The fields that an encoding and its columns have gained since format 3. In an older model they are empty.
_ADDED_TO_ENCODING = ("value_labels", "negative")
_ADDED_TO_COLUMN = ("order",)


def upgrade_encoding(encoding: Document, format_version: int) -> Document:
    """Return the stored encoding with the rules of the release that wrote it."""
    rules = encoding.get("rules", {})
    if format_version <= 2:
        rules = rules | _RULES_UP_TO_2
    if format_version <= 3:
        rules = rules | _RULES_UP_TO_3
    return encoding | {"rules": rules}


def encoding_as_in_format_3(encoding: Document) -> Document:
    """Return an old model's encoding exactly as format 3 wrote it, so that the model keeps its digest.

    A later field stays if it has a value that no old model has. So different encodings still have different digests.
    """
    old = _without_empty(encoding, _ADDED_TO_ENCODING)
    old["rules"] = _rules_as_in_format_3(encoding["rules"])
    if encoding["table"]:
        old["table"] = [_without_empty(column, _ADDED_TO_COLUMN) for column in encoding["table"]]
    return old


def _without_empty(fields: Document, added: tuple[str, ...]) -> Document:
    return {name: value for name, value in fields.items() if value or name not in added}


def _rules_as_in_format_3(rules: Document) -> Document:
    old = {}
    for name, value in rules.items():
        if (name, value) not in _RULES_UP_TO_3.items():
            old[name] = value
        if name == "freezes_statistics":  # format 3 had one more rule here, which always had the same value
            old["refuses_sown_losses"] = value
    return old
