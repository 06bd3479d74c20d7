"""Finds the keys of `[data]` that a kind of data does not read. Each function maps such keys to the reason."""

from pathlib import Path

from fedjax_ssp.config import Config
from fedjax_ssp.data.dataset import FROM_FRAME, TOKEN_FORMS, Dataset
from fedjax_ssp.inputs.paths import suffix_of

Reasons = dict[str, str]

NOT_FOR_OWN_FILES = {
    "data.test": "devices that keep their own files are scored on rows that they hold out",
    "data.device_column": "each file is one site; a column that is not a feature goes in data.ignore_columns",
    "data.input_feature": "it is for a TFDS set, and these devices have files",
}
# These take effect while the files are read, and so cannot change what `load_data` has returned.
_READ_WITH_THE_FILES = (
    *("test", "label_column", "device_column", "group_column", "time_column", "text_column", "input_feature"),
    *("missing", "levels", "features", "ignore_columns", "columns", "categories"),
    *("max_tokens", "max_test_windows", "tokenizer", "token_type", "image_size"),
)


def because(reason: str, *keys: str) -> Reasons:
    """Return the same reason for each of the keys."""
    return dict.fromkeys(keys, reason)


def idle_data_keys(config: Config, data: Dataset) -> Reasons:
    """Return the keys that would have no effect on how this data is read, and dealt out to the devices."""
    return unread_keys(config, data) | _dealing_keys(config, data)


def unread_keys(config: Config, data: Dataset) -> Reasons:
    """Return the keys that would have no effect on how this data is read."""
    return _column_keys(config, data) | _text_keys(config, data) | _image_keys(config, data) | _too_late(config, data)


def _column_keys(config: Config, data: Dataset) -> Reasons:
    is_tfds, is_corpus = data.origin.startswith("tfds:"), data.form in ("text", "chat")
    has_columns = data.is_table or (bool(data.text.column) and not is_corpus)
    reasons: Reasons = {}
    if not is_tfds:
        reasons["data.input_feature"] = "it is for a TFDS set"
    if not data.is_table:
        reasons |= because("it is for a table's features", "data.categories", "data.levels", "data.accept_differences")
    if is_tfds or data.origin == FROM_FRAME or not has_columns:
        reasons["data.columns"] = "it is for table files"
    if not has_columns:
        reasons |= because("it is for a table", "data.missing", "data.ignore_columns")
    if not has_columns and not is_tfds:
        reasons["data.label_column"] = "it is for a table or a TFDS set"
    if config.data.task == "next_token":
        reasons |= because("next_token has no labels", "data.label_column", "data.positive")
    if not (has_columns or is_tfds or is_corpus) or _is_plain_text(data):
        reasons |= because("the data has no columns or fields", "data.device_column", "data.text_column")
    if not has_columns and data.form is None and data.train.group is not None:
        reasons["data.group_column"] = "the data's array group names the people"
    return reasons


def _is_plain_text(data: Dataset) -> bool:
    """Return whether the source is made of .txt files alone, whose documents have no fields."""
    if data.form != "text" or data.files.stand_in_for:
        return False
    source = Path(data.origin)
    files = source.iterdir() if source.is_dir() else [source]
    return all(suffix_of(file) != ".jsonl" for file in files)


def _text_keys(config: Config, data: Dataset) -> Reasons:
    reasons: Reasons = {}
    if not (data.text.column or data.form in TOKEN_FORMS):
        reasons |= because("the data is not text that we tokenise", "data.max_tokens", "data.tokenizer")
    if data.form not in ("text", "tokens"):
        reasons["data.max_test_windows"] = "it is for packed text"
    if data.form != "tokens":
        reasons["data.token_type"] = "it is for .bin files"
    return reasons


def _image_keys(config: Config, data: Dataset) -> Reasons:
    reasons: Reasons = {}
    if data.form != "images":
        reasons["data.image_size"] = "it is for image files"
    elif config.model.pretrained:
        reasons["data.image_size"] = "model.pretrained has its own size"
    if data.is_table or data.text.column or data.form:
        reasons["data.pixels"] = "it is for arrays"
    return reasons


def _too_late(config: Config, data: Dataset) -> Reasons:
    if data.files.read_with is None:
        return {}
    given, read_with = config.data.model_dump(), data.files.read_with.model_dump()
    changed = [f"data.{key}" for key in _READ_WITH_THE_FILES if given[key] != read_with[key]]
    return because("load_data has already read the data with another value", *changed)


def _dealing_keys(config: Config, data: Dataset) -> Reasons:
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
