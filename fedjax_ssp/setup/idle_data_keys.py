"""Finds the keys of `[data]` that a kind of data does not read. Each function maps such keys to the reason."""

from fedjax_ssp.config import Config, flatten, keys_where
from fedjax_ssp.data.dataset import Dataset
from fedjax_ssp.data.sources.registry import IMAGE_FOLDERS, JSON_LINES, TABLES, TOKEN_FILES

Reasons = dict[str, str]

NOT_FOR_OWN_FILES = {
    "data.test": "devices that keep their own files are scored on rows that they hold out",
    "data.device_column": "each file is one site; a column that is not a feature goes in data.ignore_columns",
    "data.input_feature": "it is for a TFDS set, and these devices have files",
}
# The keys that only some data obeys, each with the reason to give for other data.
_IF_UNUSED = {
    "input_feature": "it is for a TFDS set",
    "categories": "it is for a table's features",
    "levels": "it is for a table's features",
    "accept_differences": "it is for a table's features",
    "columns": "it is for table files",
    "missing": "it is for a table",
    "ignore_columns": "it is for a table",
    "label_column": "it is for a table or a TFDS set",
    "device_column": "the data has no columns or fields",
    "text_column": "the data has no columns or fields",
    "max_tokens": "the data is not text that we tokenise",
    "tokenizer": "the data is not text that we tokenise",
    "max_test_windows": "it is for packed text",
    "token_type": "it is for .bin files",
    "image_size": "it is for image files",
    "pixels": "it is for arrays",
}
_COLUMN_KEYS = ("label_column", "device_column", "text_column", "missing", "ignore_columns")
_TOKENIZER_KEYS = ("max_tokens", "tokenizer")
_SOURCE_OF_FORM = {"text": JSON_LINES, "chat": JSON_LINES, "tokens": TOKEN_FILES, "images": IMAGE_FOLDERS}


def because(reason: str, *keys: str) -> Reasons:
    """Return the same reason for each of the keys."""
    return dict.fromkeys(keys, reason)


def idle_data_keys(config: Config, data: Dataset) -> Reasons:
    """Return the keys that would have no effect on how this data is read, and partitioned among the devices."""
    return unread_keys(config, data) | _partition_keys(config, data)


def unread_keys(config: Config, data: Dataset) -> Reasons:
    """Return the keys that would have no effect on how this data is read."""
    used = {*_keys_of_kind(data), *_keys_of_source(data)}
    reasons = {f"data.{key}": reason for key, reason in _IF_UNUSED.items() if key not in used}
    if config.data.task == "next_token":
        reasons |= because("next_token has no labels", "data.label_column", "data.positive")
    if data.form == "images" and config.model.pretrained:
        reasons["data.image_size"] = "model.pretrained has its own size"
    if not _has_columns(data) and data.form is None and data.train.group is not None:
        reasons["data.group_column"] = "the data's array group names the people"
    return reasons | _too_late(config, data)


def _has_columns(data: Dataset) -> bool:
    return data.is_table or (bool(data.text.column) and data.form not in ("text", "chat"))


def _keys_of_kind(data: Dataset) -> tuple[str, ...]:
    """Return the keys that this kind of data obeys, whichever source it came from."""
    if data.is_table:
        return (*_COLUMN_KEYS, "categories", "levels", "accept_differences")
    if _has_columns(data):
        return (*_COLUMN_KEYS, *_TOKENIZER_KEYS)
    if data.form in ("text", "tokens"):
        return (*_TOKENIZER_KEYS, "max_test_windows")
    if data.form == "chat":
        return _TOKENIZER_KEYS
    return () if data.form else ("pixels",)


def _keys_of_source(data: Dataset) -> tuple[str, ...]:
    """Return `Source.keys`. Devices that keep their own files disclose only the form of their data."""
    if not data.files.stand_in_for:
        return data.files.source_keys
    if data.form:
        return _SOURCE_OF_FORM[data.form].keys
    return TABLES.keys if _has_columns(data) else ()


def _too_late(config: Config, data: Dataset) -> Reasons:
    """Return the keys that take effect while files are read, and have changed since `load_data` read them."""
    if data.files.read_with is None:
        return {}
    read_with = config.model_copy(update={"data": data.files.read_with})
    now, then = flatten(config), flatten(read_with)
    changed = [key for key in keys_where(lambda key: key.read_with_files) if now[key] != then[key]]
    return because("load_data has already read the data with another value", *changed)


def _partition_keys(config: Config, data: Dataset) -> Reasons:
    reasons: Reasons = {}
    if config.data.partition != "dirichlet":
        reasons["data.alpha"] = "it is for data.partition = dirichlet"
    if config.data.partition != "labels":
        reasons["data.labels_per_device"] = "it is for data.partition = labels"
    if data.train.device is not None or data.files.stand_in_for:
        reasons |= because("the data names its devices", "data.partition", "data.alpha", "data.labels_per_device")
    if not data.holds_out and config.data.test_share:
        reasons["data.test_share"] = "the data has a test part"
    return reasons
