"""Partitions a data set among the devices, splits it, and encodes it for the model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from fedjax_ssp.config import DataConfig
from fedjax_ssp.data.checks.differences import blocking_differences, log_differences
from fedjax_ssp.data.dataset import MAX_SITES, Dataset, Examples, Reader
from fedjax_ssp.data.device_flows import flows_in
from fedjax_ssp.data.encoding import (
    ArrayEncoding,
    Encoding,
    ImageEncoding,
    LabelEncoding,
    TableEncoding,
    TextEncoding,
    by_parts,
    mean_and_variance,
    target_mean_and_variance,
    with_columns,
    with_scaling,
    with_target_scaling,
)
from fedjax_ssp.data.flow import Flow
from fedjax_ssp.data.labels import IGNORED, class_weights, find_classes, has_ignored_labels, negative_labels
from fedjax_ssp.data.partition import partition
from fedjax_ssp.data.pixels import are_bytes, are_fractions, are_pixels
from fedjax_ssp.data.rules import Rules
from fedjax_ssp.data.sources.text.tokenizer import HubTokenizer, character_codes
from fedjax_ssp.data.splits import split_rows
from fedjax_ssp.data.survival import LifeTable, life_table
from fedjax_ssp.data.tables.schema.column import recoding
from fedjax_ssp.data.tables.schema.feature_rows import require_room
from fedjax_ssp.data.tables.schema.public import PublicSchema
from fedjax_ssp.data.tables.schema.question import COLUMNS, KnownColumns, OwnRows
from fedjax_ssp.data.tables.schema.table_summary import TableSummary
from fedjax_ssp.disclosure.cells import People
from fedjax_ssp.errors import InputError
from fedjax_ssp.inputs.text import column_name
from fedjax_ssp.question import Holder

PROBE_EXAMPLES = 4
_MIN_TEST_EXAMPLES = 10  # below this, a test split with one class may be chance
_PROBED_ROWS = 1000
_TABLE_ROWS_AT_ONCE = 16_400  # at a power of two, the columns would evict each other from the cache


@dataclass(frozen=True)
class FederatedData:
    """Encoded examples, sorted by device.

    In `test` and `validation`, `device` is an index into the fleet, -1 for a device outside it, or None.
    """

    x: np.ndarray
    y: np.ndarray
    rows: np.ndarray  # the indices of the training examples, one device after another
    sizes: np.ndarray  # each device's number of training examples
    test: Examples
    validation: Examples | None
    encoding: Encoding
    test_is_held_out: bool
    examples: int  # training, validation and test together
    test_examples: int
    all_labels: np.ndarray | None = None  # in the order of `rows`, if `y` holds only some devices'
    people: np.ndarray | None = None  # under DP-SGD, a hash of each example's person, in the order of `rows`
    headcounts: np.ndarray | None = None  # under DP-SGD, the number of people on each device, in all splits
    disclosed_sizes: np.ndarray | None = None  # the noised or rounded sizes that devices disclose in place of `sizes`
    unlabelled: int = 0
    reader: Reader | None = None  # if `x` holds only the examples' places on the disk
    life_tables: Sequence[LifeTable] = ()  # of the training rows, for survival
    rounding: int = 1  # the multiple to which sites have rounded their counts
    flows: Mapping[str, Flow] = field(default_factory=dict)  # of a table's rows, by site

    @property
    def offsets(self) -> np.ndarray:
        """Where each device's examples start in `rows`."""
        return np.cumsum(self.sizes) - self.sizes

    @property
    def public_sizes(self) -> np.ndarray:
        """The devices' sizes as the server knows them. They weight the updates."""
        if self.disclosed_sizes is not None:
            return self.disclosed_sizes
        return self.sizes * self.reader.stride if self.reader else self.sizes

    def shares(self) -> list[float]:
        return (self.public_sizes / self.public_sizes.sum()).tolist()

    def examples_of(self, device: int) -> Examples:
        places = self._places(np.array([device]))
        rows = self.rows[places]
        return Examples(self.x[rows], self.y[rows], group=None if self.people is None else self.people[places])

    def rows_of(self, devices: np.ndarray) -> np.ndarray:
        return self.rows[self._places(devices)]

    def labels_of(self, devices: np.ndarray) -> np.ndarray:
        return self.y[self.rows_of(devices)] if self.all_labels is None else self.all_labels[self._places(devices)]

    def only(self, devices: np.ndarray) -> "FederatedData":
        """Return the data without the other devices' training inputs. The first few stay, for probing the model."""
        kept = np.union1d(self.rows_of(devices), np.arange(min(PROBE_EXAMPLES, len(self.x))))
        rows = np.where(np.isin(self.rows, kept), np.searchsorted(kept, self.rows), len(kept))
        return replace(self, x=self.x[kept], y=self.y[kept], rows=rows, all_labels=self.y[self.rows])

    def _places(self, devices: np.ndarray) -> np.ndarray:
        """Return where these devices' examples are in `rows`."""
        sizes = self.sizes[devices]
        return np.repeat(self.offsets[devices] - (np.cumsum(sizes) - sizes), sizes) + np.arange(sizes.sum())


def federate(
    data: Dataset,
    config: DataConfig,
    step_seconds: np.ndarray,
    seed: int,
    own_loss: bool,
    kept: Mapping[str, Any],
    declared: PublicSchema | None = None,
) -> FederatedData:
    """Partition, split and encode the data.

    `kept` are fields that the encoding must have, by their stored names. `declared` is the public schema under DP-SGD.
    """
    encoding = encoding_for(data, config, own_loss, kept)
    if data.text.alphabet != encoding.text.alphabet:
        test = data.test and in_alphabet(data, data.test, encoding.text.alphabet)
        data = replace(data, train=in_alphabet(data, data.train, encoding.text.alphabet), test=test)
    y = _training_labels(data, encoding)
    index = {name: device for device, name in enumerate(data.device_names() or ())}
    owner = _owners(data.train, index)
    group = data.train.group
    if owner is None:
        owner = _partitioned(config, y, group, step_seconds, seed)
    rows, test_rows, validation_rows = split = split_rows(owner, data, config, seed, bool(encoding.classes))
    if declared and group is not None:  # DP-SGD needs a person's rows side by side
        rows = rows[np.lexsort((group[rows], owner[rows]))]
    sizes = np.bincount(owner[rows], minlength=len(index))
    if (data.is_read_from_tables or data.form == "images") and not data.reads_literally:
        _require_two_classes(data, encoding, y, test_rows)

    if encoding.labels.time_column and np.signbit(y[rows]).all():
        raise InputError(f"{data.origin}: no row to train on has the event. data.positive names its codes.")
    if "mean" not in kept:
        encoding = _with_inputs(encoding, data, config, rows, sizes, declared)
    if config.standardise and (targets := target_mean_and_variance(encoding, y[rows], own_loss)):
        encoding = with_target_scaling(encoding, *(declared.target_moments() if declared else targets))
    if config.class_weights:
        class_counts = np.bincount(y[rows], minlength=encoding.outputs)
        encoding = encoding.with_fields(
            class_weights=class_weights(config.class_weights, encoding.classes, class_counts)
        )
    encoding = encoding.with_fields(**kept)

    whole = Examples(stored(data, data.train.x, encoding), y, owner)
    if data.test is None:
        test = whole.take(rows[:0] if test_rows is None else test_rows)
    else:
        test_y = encoding.encode_labels(data.test.y, data.labels.numbers)
        test = Examples(stored(data, data.test.x, encoding), test_y, _owners(data.test, index))
    return FederatedData(
        whole.x,
        y,
        rows,
        sizes,
        test,
        None if validation_rows is None else whole.take(validation_rows),
        encoding,
        test_is_held_out=data.holds_out,
        examples=len(y) * data.stride + (0 if data.test is None else len(test.x)),
        test_examples=len(test.x),
        people=group[rows] if declared and group is not None else None,
        headcounts=People(group, 1).count_each(owner) if declared else None,
        unlabelled=data.unlabelled,
        reader=data.reader,
        life_tables=[life_table(y[rows])] if encoding.labels.time_column else (),
        flows=flows_in(data, owner, split, config, encoding.lack_of_label),
    )


def _training_labels(data: Dataset, encoding: Encoding) -> np.ndarray:
    if data.train.y.dtype.kind != "U" or encoding.label_shape:
        return encoding.encode_labels(data.train.y, data.labels.numbers)
    labels, places, _ = data.distinct_labels
    return encoding.encode_labels(labels, data.labels.numbers).take(places)


def in_alphabet(data: Dataset, part: Examples, alphabet: str | None) -> Examples:
    """Return some of the data's examples with their characters recoded for another alphabet."""
    if not (data.text.alphabet and alphabet):
        return part
    codes = np.append(0, character_codes(data.text.alphabet, alphabet))
    y = np.where(part.y == IGNORED, IGNORED, codes[part.y.clip(min=0)]) if data.form == "text" else part.y
    return part._replace(x=codes[part.x], y=y)


def stored(data: Dataset, x: np.ndarray, encoding: Encoding) -> np.ndarray:
    """Return some of the data's inputs in the form that an accelerator keeps."""
    table, columns = encoding.tabular.columns, data.tabular.names
    if data.reader:
        return x
    if not (table and columns):
        return encoding.store(x)
    require_room(data.origin, len(x), {column.name: column.stored_width for column in table})
    recoded = recoding(columns, data.tabular.spellings, table)
    return by_parts(lambda part: encoding.store(recoded(part)), x, _TABLE_ROWS_AT_ONCE)


def _partitioned(
    config: DataConfig, y: np.ndarray, group: np.ndarray | None, step_seconds: np.ndarray, seed: int
) -> np.ndarray:
    """Return each example's device. A person's examples stay on one device."""
    rng = np.random.default_rng([seed, 1])
    if group is None:
        return partition(config, y, step_seconds, rng)
    _, firsts, places = np.unique(group, return_index=True, return_inverse=True)
    return partition(config, y[firsts], step_seconds, rng)[places]


def _require_two_classes(data: Dataset, encoding: Encoding, y: np.ndarray, test_rows: np.ndarray | None) -> None:
    """Refuse data with one class, and a binary test split that lacks a class."""
    if not encoding.classes or y.ndim > 1:
        return
    if len(encoding.classes) == 1:
        raise InputError(
            f"{data.origin}: every row has the label {encoding.classes[0]!r}, so there is nothing to learn"
        )
    test_y = y[:0] if test_rows is None else y[test_rows]
    if len(encoding.classes) == 2 and len(test_y) >= _MIN_TEST_EXAMPLES and test_y.min() == test_y.max():
        raise InputError(
            f"{data.origin}: too few people have the label {encoding.classes[1 - test_y[0]]!r} both to train and to "
            "test on it, and scores without it would mislead. Give data.test, or more rows."
        )


def _with_inputs(
    encoding: Encoding,
    data: Dataset,
    config: DataConfig,
    rows: np.ndarray,
    sizes: np.ndarray,
    declared: PublicSchema | None,
) -> Encoding:
    """Return the encoding with the columns and the scaling that the training rows call for."""
    standardise = bool(config.standardise)
    if declared:
        declared.require_for(data, standardise)
        agreed = (
            declared.agreement(data.tabular.names or [], data.tabular.left_out, standardise) if data.is_table else None
        )
        return with_columns(encoding, agreed) if agreed else encoding
    if data.is_table:
        # The reader has judged the columns already, on more rows.
        agreed = COLUMNS.combine(
            _summaries(data, config, encoding, rows, sizes), KnownColumns(data.tabular.spellings, config.bins)
        )
        return with_columns(encoding, agreed if standardise else agreed._replace(mean_and_variance=None))
    x = data.train.x
    are_tokens = data.text.alphabet or data.text.vocabulary or (encoding.classes and encoding.label_shape)
    if x.ndim == 2 and not (encoding.images.pixels or data.arrays.x_layout or are_tokens or data.form):
        likely = np.flatnonzero((x[rows[:_PROBED_ROWS]] == x[rows[0]]).all(axis=0))
        constant = likely[(x[np.ix_(rows, likely)] == x[rows[0], likely]).all(axis=0)]
        encoding = encoding.with_fields(constants=[(column, float(x[rows[0], column])) for column in constant.tolist()])
    return with_scaling(encoding, *mean_and_variance(encoding, x[rows])) if standardise else encoding


def _summaries(
    data: Dataset, config: DataConfig, encoding: Encoding, rows: np.ndarray, sizes: np.ndarray
) -> dict[str, TableSummary]:
    """Summarise the table's training rows. Named devices are summarised apart and compared, as sites are."""
    names = data.device_names()
    if not names or len(names) > MAX_SITES:
        return {"all": COLUMNS.ask(Holder(OwnRows(data, np.sort(rows), bins=config.bins)), None)}
    sites = {name: part for name, part in zip(names, np.split(rows, np.cumsum(sizes)[:-1]), strict=True) if len(part)}
    summaries = {name: COLUMNS.ask(Holder(OwnRows(data, part, bins=config.bins)), None) for name, part in sites.items()}
    numbers = data.labels.numbers if encoding.classes else {}
    labels = {name: [numbers[label] for label in np.unique(data.train.y[sites[name]])] for name in sites if numbers}
    if found := blocking_differences(summaries, labels, config):
        raise InputError("\n".join(f"{data.origin}: the site {site!r} differs: {how}" for site, how in found.items()))
    log_differences(summaries, config)
    return summaries


def _owners(examples: Examples, index: dict[str, int]) -> np.ndarray | None:
    """Return each example's device index, or None if the examples name no devices."""
    if examples.device is None:
        return None
    names, places = np.unique(examples.device, return_inverse=True)
    return np.array([index.get(name, -1) for name in names.tolist()])[places]


def encoding_for(data: Dataset, config: DataConfig, own_loss: bool, kept: Mapping[str, Any]) -> Encoding:
    """Return the data's encoding, with the `kept` fields in place of those that the data would give."""
    if kept.get("rules", Rules()).reads_literally:  # formats 1 and 2 are spared the checks in `find_encoding`
        return Encoding.from_fields(kept)
    return find_encoding(data, config, own_loss).with_fields(**kept)


def find_encoding(data: Dataset, config: DataConfig, own_loss: bool) -> Encoding:
    """Return the encoding that follows from the data and the keys. It has no scaling or table columns yet."""
    x, y = data.inputs, data.train.y
    predicts_tokens = config.task == "next_token"
    if config.pool > 1 and (x.ndim < 3 or config.pool > min(x.shape[1:3])):
        raise InputError(f"data.pool: needs images of at least {config.pool} pixels a side, not {x.shape[1:]}")
    if (data.arrays.x_layout or data.text.vocabulary or predicts_tokens) and (config.standardise or config.pool > 1):
        raise InputError("data.standardise, data.pool: need inputs that are one array of numbers")
    classes = find_classes(data, config, own_loss)
    are_numbers = not (
        data.is_table or data.arrays.x_layout or data.text.alphabet or data.text.vocabulary or predicts_tokens
    )
    if config.pixels and not (are_numbers and are_bytes(x)):
        raise InputError("data.pixels: needs inputs that are one array of whole numbers from 0 to 255")
    pixels = are_numbers and are_pixels(x, may_be_flat=y[0].size == 1) if config.pixels is None else config.pixels
    pixels = pixels or data.form == "images"
    if predicts_tokens:
        tokens: int | None = len(classes or ())
        label_shape = x.shape[1:]
    else:
        tokens = data.text.vocabulary
        label_shape = () if classes and y[0].size == 1 else y.shape[1:]
    if data.text.alphabet is not None:
        tokens = len(data.text.alphabet) + 1
    elif not (tokens or pixels or data.arrays.x_layout) and config.pool == 1:
        tokens = _number_of_codes([x] if data.test is None else [x, data.test.x]) or tokens
    if config.class_weights and (not classes or label_shape):
        raise InputError("data.class_weights: needs one class label an example")
    has_ignored = predicts_tokens or any(has_ignored_labels(part.y) for part in (data.train, data.test) if part)
    return Encoding(
        classes,
        x.shape[1:],
        label_shape,
        data.form,
        ArrayEncoding(layout=data.arrays.x_layout),
        ImageEncoding(bool(pixels), fractions=are_numbers and x.ndim > 2 and bool(are_fractions(x)), pool=config.pool),
        TextEncoding(
            tokens,
            data.text.alphabet,
            data.text.column,
            tokenizer=config.tokenizer and HubTokenizer(config.tokenizer, "data.tokenizer").digest(),
        ),
        TableEncoding(
            data.tabular.names,
            header=data.tabular.header,
            missing=config.missing or [],
            value_labels=data.tabular.value_labels,
            raw_units=data.tabular.raw_units,
            has_decimal_commas=data.tabular.has_decimal_commas,
            group_column=data.group_column,
        ),
        LabelEncoding(
            positive=config.positive or None,
            negative=negative_labels(data, config.positive),
            some_are_ignored=bool(classes) and has_ignored,
            layout=data.arrays.y_layout,
            time_column=config.time_column and column_name(config.time_column),
        ),
        data.rules,
    )


def _number_of_codes(inputs: list[np.ndarray]) -> int | None:
    """Return one more than the highest input, if all inputs are whole numbers that could index an embedding."""
    if all(x.dtype.kind in "iu" and x.min() >= 0 and x.max() < 2**31 - 1 for x in inputs):
        return max(int(x.max()) for x in inputs) + 1
    return None
