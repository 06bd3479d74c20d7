"""How devices with files of their own agree on columns, labels and scaling, without showing an example."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from fedjax_ssp.config import Config, DataConfig
from fedjax_ssp.data.columns import TableSummary, agree_on_columns, summarise
from fedjax_ssp.data.dataset import Dataset, Examples
from fedjax_ssp.data.encoding import (
    Encoding,
    mean_and_variance,
    pooled,
    target_mean_and_variance,
    with_columns,
    with_scaling,
    with_target_scaling,
)
from fedjax_ssp.data.federated import FederatedData, find_encoding, split_rows, stored
from fedjax_ssp.data.labels import IGNORED, class_weights
from fedjax_ssp.data.sources import load_data
from fedjax_ssp.errors import InputError
from fedjax_ssp.text import column_name

# The mean and variance of fewer would come close to giving them away.
_FEWEST_TO_SUMMARISE = 4


class Summary(NamedTuple):
    """All that leaves a device about its file."""

    digest: str
    examples: int
    training_examples: int
    evaluated_examples: int
    test_is_held_out: bool
    columns: list[str] | None
    alphabet: str | None
    input_shape: tuple[int, ...]
    label_shape: tuple[int, ...]
    pixels: bool
    tokens: int | None
    labels: list[Any] | None  # each once, sorted; None for a regression
    label_numbers: dict[str, float]
    mean_and_variance: list[list[float]] | None
    target_mean_and_variance: tuple[float, float] | None
    table: TableSummary | None
    label_counts: list[int] | None  # of `labels` in training, for balanced class weights alone
    text_column: str | None
    vocabulary: int | None


class OwnFile:
    """Lives on the device."""

    def __init__(self, config: Config, path: str, device: int, own_loss: bool) -> None:
        self._config = keys = config.data.model_copy(update={"source": path})
        self._data = data = load_data(config.model_copy(update={"data": keys}))
        # One device may lack a class, so those that the keys name are checked when all are known.
        task = "classification" if keys.task == "auto" and (keys.positive or keys.class_weights) else keys.task
        alone: dict[str, Any] = {"positive": [], "class_weights": None, "task": task}
        self._encoding = find_encoding(data, keys.model_copy(update=alone), own_loss)
        try:
            self._rows, test, validation = split_rows(np.full(len(data.train.x), device), data, keys, config.seed)
        except InputError as error:
            raise InputError(f"{path}: too few examples to hold some out ({error})") from error
        held = validation if config.eval.split == "validation" else test
        self._evaluated = data.test if held is None else data.train.take(held)
        self._standardise = data.is_table if keys.standardise is None else keys.standardise
        if self._standardise and len(self._rows) < _FEWEST_TO_SUMMARISE:
            raise InputError(f"{path}: under {_FEWEST_TO_SUMMARISE} training examples; their mean would reveal them")
        self._targets: tuple[float, float] | None = None
        if self._standardise:
            y = self._encoding.encode_labels(data.train.y[self._rows], data.label_numbers)
            self._targets = target_mean_and_variance(self._encoding, y, own_loss)

    def summary(self) -> Summary:
        data, encoding = self._data, self._encoding
        assert self._evaluated is not None
        every_label = np.concatenate([part.y for part in (data.train, data.test) if part])
        x, y, _ = data.train.take(self._rows)
        labels = np.unique(every_label) if encoding.classes else None
        fewest = _FEWEST_TO_SUMMARISE if self._standardise else None
        is_balanced = labels is not None and self._config.class_weights == "balanced"
        return Summary(
            digest=data.digest(),
            examples=len(every_label),
            training_examples=len(self._rows),
            evaluated_examples=len(self._evaluated.x),
            test_is_held_out=data.test is None,
            columns=data.columns,
            alphabet=data.alphabet,
            input_shape=encoding.input_shape,
            label_shape=encoding.label_shape,
            pixels=encoding.pixels,
            tokens=encoding.tokens,
            # The tokens of a device's texts are no labels to tell.
            labels=[0, IGNORED] if self._config.task == "next_token" else None if labels is None else labels.tolist(),
            label_numbers=data.label_numbers if encoding.classes else {},
            mean_and_variance=np.array(mean_and_variance(encoding, x)).tolist()
            if self._standardise and not data.is_table
            else None,
            target_mean_and_variance=self._targets,
            table=summarise(x, data.columns, data.categories, data.left_out, fewest) if data.columns else None,
            label_counts=[int((y == label).sum()) for label in np.unique(every_label)] if is_balanced else None,
            text_column=data.text_column,
            vocabulary=data.vocabulary,
        )

    def encoded(self, agreed: Encoding) -> tuple[Examples, Examples]:
        """The training examples, and those to evaluate on."""
        data = self._data

        def encode(part: Examples) -> Examples:
            x = part.x
            if data.alphabet and agreed.alphabet:
                x = np.array([0, *(agreed.alphabet.index(letter) + 1 for letter in data.alphabet)])[x]
            return Examples(stored(data, x, agreed), agreed.encode_labels(part.y, data.label_numbers))

        assert self._evaluated is not None
        return encode(data.train.take(self._rows)), encode(self._evaluated)


def agree(summaries: Mapping[str, Summary], config: DataConfig) -> tuple[Dataset, FederatedData]:
    """Return stand-ins with the devices' shapes, sizes and encoding. `summaries` is keyed by how to name each file."""
    _refuse_misfits(summaries)
    every = list(summaries.values())
    first, is_regression = every[0], any(summary.labels is None for summary in every)
    labels = np.zeros(1) if is_regression else np.unique(np.concatenate([np.asarray(one.labels) for one in every]))
    y = np.resize(labels, (max(len(labels), 4), *first.label_shape))
    tokens = [summary.tokens or 0 for summary in every]
    value = np.uint8(0) if first.pixels else np.int32(max(tokens) - 1) if all(tokens) else np.float32(0)
    numbers = {label: number for summary in every for label, number in summary.label_numbers.items()}
    stand_in = Dataset(
        Examples(np.full((len(y), *first.input_shape), value), y),
        origin="the devices' files",
        columns=first.columns,
        alphabet=first.alphabet and "".join(sorted(set().union(*(summary.alphabet or "" for summary in every)))),
        label_numbers=numbers if all(summary.label_numbers for summary in every) else {},
        digests=[summary.digest for summary in every],
        header=[column_name(name) for name in config.columns] or None,
        text_column=first.text_column,
        vocabulary=first.vocabulary,
    )
    task = "regression" if is_regression else "next_token" if config.task == "next_token" else "classification"
    encoding = find_encoding(stand_in, config.model_copy(update={"task": task}), own_loss=False)
    sizes = np.array([summary.training_examples for summary in every])
    if tables := {name: summary.table for name, summary in summaries.items() if summary.table}:
        encoding = with_columns(encoding, agree_on_columns(tables, [column_name(name) for name in config.categories]))
    elif first.mean_and_variance is not None:
        encoding = with_scaling(encoding, *pooled(np.array([one.mean_and_variance for one in every]), sizes))
    if config.class_weights:
        examples = np.zeros(encoding.outputs)
        for one in every:
            np.add.at(examples, encoding.encode_labels(np.asarray(one.labels), {}), one.label_counts or 0)
        encoding = replace(encoding, class_weights=class_weights(config.class_weights, encoding.classes, examples))
    if any(one.target_mean_and_variance for one in every):
        encoding = with_target_scaling(encoding, *pooled(np.array([_target_moments(one) for one in every]), sizes))
    blank = Examples(encoding.store(np.full((len(y), *encoding.input_shape), value)), encoding.encode_labels(y, {}))
    counts = sum(summary.examples for summary in every), sum(summary.evaluated_examples for summary in every)
    data = FederatedData(*blank[:2], np.arange(0), sizes, blank, None, encoding, first.test_is_held_out, *counts)
    return stand_in, data


def _target_moments(summary: Summary) -> tuple[float, float]:
    """A device whose targets are all whole numbers took them for classes, and told those instead."""
    if summary.target_mean_and_variance:
        return summary.target_mean_and_variance
    targets = np.array([summary.label_numbers.get(label, label) for label in summary.labels or ()], float)
    return targets.mean(), targets.var()


def _refuse_misfits(summaries: Mapping[str, Summary]) -> None:
    def traits(summary: Summary) -> dict[str, Any]:
        inputs = "text" if summary.alphabet else "uint8 pixels" if summary.pixels else "numbers"
        labels = summary.labels
        text_labels = labels is not None and isinstance(labels[0], str)
        return {
            "columns": summary.table and sorted([*summary.table.columns, *summary.table.left_out]),
            "inputs": "a table" if summary.table else f"{inputs} of shape {summary.input_shape}",
            "labels": "text" if text_labels and not summary.label_numbers else "numbers",
            "label shapes": () if np.prod(summary.label_shape) == 1 else summary.label_shape,
        }

    found = {name: traits(summary) for name, summary in summaries.items()}
    everyone = list(found.values())
    usual = max(everyone, key=everyone.count)
    problems = []
    for name, own in found.items():
        ours, theirs = (set(one["columns"] or ()) for one in (own, usual))
        if ours and theirs and ours != theirs:
            lacks = theirs - ours
            problem = (
                f"no column {min(lacks)}, which other files have"
                if lacks
                else f"other files lack its column {min(ours - theirs)}"
            )
            problems.append(f"{name}: {problem}. Give every table the same columns, or see data.ignore_columns.")
        elif trait := next((trait for trait in own if own[trait] != usual[trait]), None):
            problems.append(f"{name}: its {trait} are {own[trait]}, but those of other files are {usual[trait]}")
    if problems:
        raise InputError("\n".join(problems))
