"""Fits the data's encoding to a model that exists already: a saved one to start from, or the user's own module."""

from collections.abc import Callable
from decimal import Decimal
from typing import Any, TypeVar

import jax
import numpy as np

from fedjax_ssp.config import Config, read_toml
from fedjax_ssp.data.encoding import Encoding, TableEncoding
from fedjax_ssp.data.federated import FederatedData
from fedjax_ssp.data.tables.spelling import is_among, meaning
from fedjax_ssp.errors import InputError, as_input_error
from fedjax_ssp.models.factory import build_network
from fedjax_ssp.models.families import family_of
from fedjax_ssp.setup.user_code import UserCode
from fedjax_ssp.storage.in_buckets import model_folder

T = TypeVar("T")
# The `run.json` of the run that is being continued, or None.
Earlier = dict[str, Any] | None
_MAX_INDEX = 10**6
# What a saved model's weights depend on, by stored name.
_INHERITED = {"classes", "table", "columns", "input_shape", "pixels", "tokens", "alphabet"}
_INHERITED |= {"mean", "deviation", "target_mean", "target_deviation"}


def legacy_encoding(earlier: Earlier) -> Encoding | None:
    """Return the encoding of the run that is being continued, if an earlier release began that run."""
    return earlier["encoding"] if earlier and not earlier["encoding"].rules.is_current else None


def fitted(
    build: Callable[[dict[str, Any]], tuple[T, FederatedData]], config: Config, own: UserCode, kept: dict[str, Any]
) -> tuple[T, FederatedData]:
    """Return what `build` makes, with an encoding that fits the model.

    `build` takes the fields that the encoding must have, by their stored names. If some are `kept`, nothing is left to
    fit.
    """
    built = build(kept)
    if kept:
        return built
    encoding = built[1].encoding
    if config.model.start_from and own.params is None:
        with model_folder(config.model.start_from, with_weights=False) as folder:
            saved = folder.read_manifest()["encoding"]
            _refuse_other_family(saved, read_toml(folder.config, warn=False).get("model.family"))
        return build(_inherited(saved, encoding))
    fields = _labels_as_indices(config, encoding, own)
    return build(fields) if fields else built


def _refuse_other_family(saved: Encoding, name: str | None) -> None:
    """Refuse a regression whose weights are on another scale than training takes for its kind of label."""
    if family_of(saved, name) != family_of(saved, None):
        raise InputError(f"model.start_from: it is a {name} regression, and training has no such loss")


def _inherited(saved: Encoding, new: Encoding) -> dict[str, Any]:
    """Return the fields that the new encoding takes over, since the saved weights mean something only with them."""
    if problem := _misfit(saved, new):
        raise InputError(f"model.start_from: {problem}. From Python, params= takes its weights all the same.")
    fields = {name: value for name, value in saved.fields().items() if name in _INHERITED}
    if not saved.tabular.columns:  # a convolution takes images of any size
        fields |= {"input_shape": new.input_shape, "table": new.tabular.columns, "columns": new.tabular.names}
    names = saved.tabular.names or range(10**9)
    still_constant = {(new.tabular.names or names)[index] for index, _ in new.arrays.constants}
    return fields | {
        "constants": [(index, value) for index, value in saved.arrays.constants if names[index] in still_constant]
    }


def _misfit(saved: Encoding, new: Encoding) -> str | None:
    """Return why the saved model cannot be trained on the new data, or None if it can."""
    if bool(saved.classes) != bool(new.classes):
        return "one of its model and this data has classes, and the other quantities"
    if bool(saved.text.alphabet) != bool(new.text.alphabet):
        return "one of its model and this data has characters, and the other not. See data.tokenizer"
    if strange := sorted({*(new.text.alphabet or "")} - {*(saved.text.alphabet or "")}):
        return f"its model lacks the characters {''.join(strange[:20])!r}. Take them out of the text"
    alike = set(saved.classes or ())  # a vocabulary is too large to look for each class's other spellings
    for label in new.classes or ():
        if label not in alike and not _is_class(label, saved):
            return f"its model has no class {label!r}, only {', '.join(map(str, (saved.classes or [])[:12]))}"
    if (
        new.labels.positive
        and (saved.classes or [])[:2] != [0, 1]
        and not is_among((saved.classes or [])[-1], new.labels.positive)
    ):
        return f"its model's positive class is {(saved.classes or [])[-1]!r}, which data.positive does not name"
    if different := [name for name in ("pool", "x_layout") if saved.fields()[name] != new.fields()[name]]:
        return f"its inputs differ from this data's in their {different[0].removeprefix('x_')}"
    if (saved.images.pixels and new.images.fractions) or (saved.images.fractions and new.images.pixels):
        return "one of its model and this data has pixels up to 255, and the other up to 1"
    return _misfit_of_columns(saved.tabular, new.tabular)


def _misfit_of_columns(saved: TableEncoding, new: TableEncoding) -> str | None:
    if not saved.columns:
        if saved.names and new.names and saved.names != new.names:
            return f"its model takes the columns {', '.join(saved.names[:12])}, in that order"
        return None
    unmatched = {column.name: column for column in new.columns or ()}
    for column in saved.columns:
        match = unmatched.pop(column.name, None)
        if match is None:
            return f"its model needs the column {column.name}, which is no feature of this data"
        has_other_unit = column.unit and match.unit and column.unit != match.unit
        if (match.categories is None) != (column.categories is None) or has_other_unit:
            return f"its model reads the column {column.name} as another kind, or in another unit. See data.categories"
    if unmatched:
        return f"its model has no place for the column {min(unmatched)}. Put that in data.ignore_columns"
    return None


def _is_class(label: Any, encoding: Encoding) -> bool:
    return encoding.knows(label) and is_among(label, map(str, encoding.classes or ()))


def _labels_as_indices(config: Config, encoding: Encoding, own: UserCode) -> dict[str, Any]:
    """Return the fields that keep whole-number labels as they are, if the user's own module has outputs for them."""
    classes = encoding.classes or []
    if (own.model is None and ":" not in config.model.name) or config.model.pretrained or encoding.labels.positive:
        return {}
    numbers = [meaning(label) for label in classes]
    if not all(isinstance(number, int | float | Decimal) and number == int(number) for number in numbers):
        return {}
    if (indices := [*map(int, numbers)]) == [*range(len(classes))]:
        return {}

    network, x = build_network(config, encoding, own.model), np.zeros((1, *encoding.input_shape), np.uint8)
    with as_input_error(f"model: does not take examples of shape {encoding.input_shape}"):
        outputs = jax.eval_shape(lambda: network.apply(network.start, encoding.finish(encoding.store(x)), None)[0])
    scores_classes = jax.eval_shape(encoding.class_indices, outputs) is not None
    are_indices = 0 <= min(indices) <= max(indices) < _MAX_INDEX
    if scores_classes and not (are_indices and max(indices) < outputs.shape[-1] and outputs.ndim > 1):
        return {}
    if not are_indices:  # and a loss of the user's own reads them
        return {"classes": None}
    kind, written = type(classes[0]), dict(zip(indices, classes, strict=True))
    return {"classes": [written.get(index, kind(index)) for index in range(max(indices) + 1)]}
