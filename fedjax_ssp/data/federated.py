"""A data set spread over a fleet, encoded for the model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fedjax_ssp.config import DataConfig
from fedjax_ssp.data.checks.differences import differences, remark_on
from fedjax_ssp.data.dataset import MAX_SITES, Dataset, Examples, Reader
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
from fedjax_ssp.data.labels import IGNORED, class_weights, find_classes, has_ignored_labels, negative_labels
from fedjax_ssp.data.partition import partition
from fedjax_ssp.data.pixels import are_bytes, are_fractions, are_pixels
from fedjax_ssp.data.rules import Rules
from fedjax_ssp.data.sources.text.tokenizer import HubTokenizer, character_codes
from fedjax_ssp.data.splits import split_rows
from fedjax_ssp.data.survival import LifeTable, life_table
from fedjax_ssp.data.tables.columns import TableSummary, recoding, require_room
from fedjax_ssp.data.tables.public_schema import Declared
from fedjax_ssp.data.tables.question import COLUMNS, Known, OwnRows
from fedjax_ssp.disclosure.cells import People
from fedjax_ssp.errors import InputError
from fedjax_ssp.inputs.text import column_name
from fedjax_ssp.question import Holder

PROBE_EXAMPLES = 4
_FEWEST_TO_SCORE, _PROBED_ROWS = 10, 1000
_TABLE_ROWS_AT_ONCE = 16_400  # at a power of two, the columns would evict each other from the cache


@dataclass(frozen=True)
class FederatedData:
    """In `test` and `validation`, `device` is an index into the fleet, -1 for one outside it, or None."""

    x: np.ndarray
    y: np.ndarray
    rows: np.ndarray  # the training examples, one device's after another's
    sizes: np.ndarray
    test: Examples
    validation: Examples | None
    encoding: Encoding
    test_is_held_out: bool
    examples: int  # training, validation and test together
    test_examples: int
    all_labels: np.ndarray | None = None  # in the order of `rows`, if `y` holds only some devices'
    people: np.ndarray | None = None  # in the order of `rows`: a hash of each one's person
    headcounts: np.ndarray | None = None  # of each device: its people, held out or not
    told_sizes: np.ndarray | None = None  # what the devices tell in place of `sizes`
    unlabelled: int = 0
    reader: Reader | None = None  # if `x` holds only the examples' places on the disk
    life_tables: Sequence[LifeTable] = ()  # of the training rows, for survival
    rounding: int = 1  # the multiple to which sites have rounded their counts

    @property
    def offsets(self) -> np.ndarray:
        return np.cumsum(self.sizes) - self.sizes

    @property
    def public_sizes(self) -> np.ndarray:
        if self.told_sizes is not None:
            return self.told_sizes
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
        """Without the other devices' training inputs, but for the first few, on which models are probed."""
        kept = np.union1d(self.rows_of(devices), np.arange(min(PROBE_EXAMPLES, len(self.x))))
        rows = np.where(np.isin(self.rows, kept), np.searchsorted(kept, self.rows), len(kept))
        return replace(self, x=self.x[kept], y=self.y[kept], rows=rows, all_labels=self.y[self.rows])

    def _places(self, devices: np.ndarray) -> np.ndarray:
        sizes = self.sizes[devices]
        return np.repeat(self.offsets[devices] - (np.cumsum(sizes) - sizes), sizes) + np.arange(sizes.sum())


def federate(
    data: Dataset,
    config: DataConfig,
    step_seconds: np.ndarray,
    seed: int,
    own_loss: bool,
    kept: Mapping[str, Any],
    declared: Declared | None = None,
) -> FederatedData:
    """`kept` are fields of the encoding that an earlier run has settled."""
    encoding = encoding_for(data, config, own_loss, kept)
    if data.text.alphabet != encoding.text.alphabet:
        test = data.test and in_alphabet(data, data.test, encoding.text.alphabet)
        data = replace(data, train=in_alphabet(data, data.train, encoding.text.alphabet), test=test)
    y = _training_labels(data, encoding)
    index = {name: device for device, name in enumerate(data.device_names() or ())}
    owner, group = _owners(data.train, index), data.train.group
    if owner is None:
        owner = _dealt_out(config, y, group, step_seconds, seed)
    rows, test_rows, validation_rows = split_rows(owner, data, config, seed, bool(encoding.classes))
    if declared and group is not None:  # a private step finds a person's rows side by side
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
        of_class = np.bincount(y[rows], minlength=encoding.outputs)
        encoding = encoding.with_fields(class_weights=class_weights(config.class_weights, encoding.classes, of_class))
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
    )


def _training_labels(data: Dataset, encoding: Encoding) -> np.ndarray:
    if data.train.y.dtype.kind != "U" or encoding.label_shape:
        return encoding.encode_labels(data.train.y, data.labels.numbers)
    labels, places, _ = data.distinct_labels
    return encoding.encode_labels(labels, data.labels.numbers).take(places)


def in_alphabet(data: Dataset, part: Examples, alphabet: str | None) -> Examples:
    """Some of the data's examples, with the codes that their characters have there."""
    if not (data.text.alphabet and alphabet):
        return part
    codes = np.append(0, character_codes(data.text.alphabet, alphabet))
    y = np.where(part.y == IGNORED, IGNORED, codes[part.y.clip(min=0)]) if data.form == "text" else part.y
    return part._replace(x=codes[part.x], y=y)


def stored(data: Dataset, x: np.ndarray, encoding: Encoding) -> np.ndarray:
    """Some of the data's inputs, as an accelerator keeps them."""
    table, columns = encoding.tabular.columns, data.tabular.names
    if data.reader:
        return x
    if not (table and columns):
        return encoding.store(x)
    require_room(data.origin, len(x), {column.name: column.stored_width for column in table})
    recoded = recoding(columns, data.tabular.spellings, table)
    return by_parts(lambda part: encoding.store(recoded(part)), x, _TABLE_ROWS_AT_ONCE)


def _dealt_out(
    config: DataConfig, y: np.ndarray, group: np.ndarray | None, step_seconds: np.ndarray, seed: int
) -> np.ndarray:
    """Each example's device. A person's examples are on one."""
    rng = np.random.default_rng([seed, 1])
    if group is None:
        return partition(config, y, step_seconds, rng)
    _, firsts, places = np.unique(group, return_index=True, return_inverse=True)
    return partition(config, y[firsts], step_seconds, rng)[places]


def _require_two_classes(data: Dataset, encoding: Encoding, y: np.ndarray, test_rows: np.ndarray | None) -> None:
    if not encoding.classes or y.ndim > 1:
        return
    if len(encoding.classes) == 1:
        raise InputError(
            f"{data.origin}: every row has the label {encoding.classes[0]!r}, so there is nothing to learn"
        )
    held = y[:0] if test_rows is None else y[test_rows]
    if len(encoding.classes) == 2 and len(held) >= _FEWEST_TO_SCORE and held.min() == held.max():
        raise InputError(
            f"{data.origin}: too few people have the label {encoding.classes[1 - held[0]]!r} both to train and to test "
            "on it, and scores without it would mislead. Give data.test, or more rows."
        )


def _with_inputs(
    encoding: Encoding,
    data: Dataset,
    config: DataConfig,
    rows: np.ndarray,
    sizes: np.ndarray,
    declared: Declared | None,
) -> Encoding:
    """With the columns and the scaling that the training rows call for."""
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
            _summaries(data, config, encoding, rows, sizes), Known(data.tabular.spellings, config.bins)
        )
        return with_columns(encoding, agreed if standardise else agreed._replace(mean_and_variance=None))
    x = data.train.x
    are_tokens = data.text.alphabet or data.text.vocabulary or (encoding.classes and encoding.label_shape)
    if x.ndim == 2 and not (encoding.images.pixels or data.arrays.x_layout or are_tokens or data.form):
        likely = np.flatnonzero((x[rows[:_PROBED_ROWS]] == x[rows[0]]).all(axis=0))
        constant = likely[(x[np.ix_(rows, likely)] == x[rows[0], likely]).all(axis=0)]
        encoding = encoding.with_fields(constants=[(at, float(x[rows[0], at])) for at in constant.tolist()])
    return with_scaling(encoding, *mean_and_variance(encoding, x[rows])) if standardise else encoding


def _summaries(
    data: Dataset, config: DataConfig, encoding: Encoding, rows: np.ndarray, sizes: np.ndarray
) -> dict[str, TableSummary]:
    """Devices that the data names are checked as sites are. Otherwise one summary does for all."""
    names = data.device_names()
    if not names or len(names) > MAX_SITES:
        return {"all": COLUMNS.ask(Holder(OwnRows(data, np.sort(rows), bins=config.bins)), None)}
    sites = {name: part for name, part in zip(names, np.split(rows, np.cumsum(sizes)[:-1]), strict=True) if len(part)}
    summaries = {name: COLUMNS.ask(Holder(OwnRows(data, part, bins=config.bins)), None) for name, part in sites.items()}
    numbers = data.labels.numbers if encoding.classes else {}
    labels = {name: [numbers[one] for one in np.unique(data.train.y[sites[name]])] for name in sites if numbers}
    if found := differences(summaries, labels, config):
        raise InputError("\n".join(f"{data.origin}: the site {site!r} differs: {how}" for site, how in found.items()))
    remark_on(summaries, config)
    return summaries


def _owners(examples: Examples, index: dict[str, int]) -> np.ndarray | None:
    if examples.device is None:
        return None
    names, places = np.unique(examples.device, return_inverse=True)
    return np.array([index.get(name, -1) for name in names.tolist()])[places]


def encoding_for(data: Dataset, config: DataConfig, own_loss: bool, kept: Mapping[str, Any]) -> Encoding:
    """A run that reads literally keeps its whole encoding, and is spared today's refusals."""
    return (
        Encoding.from_fields(kept)
        if kept.get("rules", Rules()).reads_literally
        else find_encoding(data, config, own_loss).with_fields(**kept)
    )


def find_encoding(data: Dataset, config: DataConfig, own_loss: bool) -> Encoding:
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
    tokens = len(classes or ()) if predicts_tokens else data.text.vocabulary
    if data.text.alphabet is not None:
        tokens = len(data.text.alphabet) + 1
    elif x.dtype.kind in "iu" and not (pixels or data.arrays.x_layout) and config.pool == 1 and not tokens:
        parts = [x] if data.test is None else [x, data.test.x]
        if all(part.dtype.kind in "iu" and part.min() >= 0 and part.max() < 2**31 - 1 for part in parts):
            tokens = max(int(part.max()) for part in parts) + 1
    label_shape = x.shape[1:] if predicts_tokens else () if classes and y[0].size == 1 else y.shape[1:]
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
