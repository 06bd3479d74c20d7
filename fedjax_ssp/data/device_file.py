"""A device's own file: the summary that it discloses, and its examples in the encoding that all have agreed on."""

from typing import Any, NamedTuple

import numpy as np

from fedjax_ssp.config import Config
from fedjax_ssp.data.checks.mismatches import mismatch_with
from fedjax_ssp.data.dataset import Examples
from fedjax_ssp.data.encoding import Encoding, mean_and_variance, target_mean_and_variance
from fedjax_ssp.data.federated import encoding_for, in_alphabet, stored
from fedjax_ssp.data.flow import total_ineligible
from fedjax_ssp.data.labels import IGNORED, has_an_order
from fedjax_ssp.data.sources.load import find_data
from fedjax_ssp.data.splits import Split, split_rows
from fedjax_ssp.data.survival import LifeTable, life_table
from fedjax_ssp.data.tables.consent import Consent
from fedjax_ssp.data.tables.schema.file_summary import Summary, event_codes_in
from fedjax_ssp.data.tables.schema.question import COLUMNS, OwnRows
from fedjax_ssp.data.tables.schema.shared_labels import data_in
from fedjax_ssp.data.tables.schema.table_summary import TableSummary
from fedjax_ssp.data.validation import with_validation_share
from fedjax_ssp.errors import Declined, InputError
from fedjax_ssp.question import Holder

# The mean and variance of fewer people would nearly reveal their values.
FEWEST_TO_SUMMARISE = 4


class EncodedSplits(NamedTuple):
    """A device's splits. `evaluated` is the split that `eval.split` names."""

    training: Examples
    evaluated: Examples | None
    validation: Examples | None


class DeviceFile:
    """The file of a device that trusts the coordinator. `disclosure/` has the stricter subclasses for sites.

    `earlier` is the encoding of an older release's run that is being continued. A summary needs at least `fewest`
    people.
    """

    _summary: Summary | None = None

    def __init__(
        self,
        config: Config,
        path: str,
        device: int,
        own_loss: bool,
        earlier: Encoding | None = None,
        fewest: int = FEWEST_TO_SUMMARISE,
        consent: Consent | None = None,
    ) -> None:
        self._own_loss = own_loss
        self._fewest = fewest
        self._earlier = earlier
        keys = config.data.model_copy(update={"source": path, "devices": 1})
        self._data = data = find_data(
            None, config.model_copy(update={"data": keys}), earlier, consent, is_one_site=True
        )
        self.is_table = data.is_table
        self.reader = data.reader
        self._config = config = with_validation_share(config, data.is_table)
        self._keys = keys = config.data.model_copy(update={"source": path})
        self._standardise = data.is_table if keys.standardise is None else keys.standardise
        self._encoding = self._own_encoding()
        try:
            self._rows, test, validation = self._split(device)
        except InputError as error:
            raise InputError(f"{path}: too few examples to hold some out ({error})") from error
        held = validation if config.eval.split == "validation" else test
        self._held = self._rows[:0] if held is None else held
        self._evaluated = data.test if held is None and data.test else data.train.take(self._held)
        self._validation_rows = self._rows[:0] if validation is None else validation
        self._validation = None if validation is None else data.train.take(validation)

    def _own_encoding(self) -> Encoding:
        """Return this file's encoding. It may lack a class, so the classes that keys name are checked later."""
        keys = self._keys
        task = "classification" if keys.task == "auto" and (keys.positive or keys.class_weights) else keys.task
        alone = keys.model_copy(update={"positive": [], "class_weights": None, "task": task})
        kept = self._earlier.fields() if self._earlier and self._data.reads_literally else {}
        return encoding_for(self._data, alone, self._own_loss, kept)

    def _split(self, device: int) -> Split:
        owner = np.full(len(self._data.train.x), device)
        has_classes = bool(self._encoding.classes)
        return split_rows(owner, self._data, self._keys, self._config.seed, has_classes, may_be_none=self._fewest == 1)

    @property
    def disclosed_size(self) -> int:
        """The number of training examples, as the coordinator learns it."""
        return len(self._rows) * self._data.stride

    def summary(self) -> Summary:
        """Return all that the coordinator learns about the file before training."""
        self._summary = self._summary or self._summarise()
        return self._summary

    def _summarise(self) -> Summary:
        data, encoding, labels = self._data, self._encoding, self._labels()
        training = data.train.take(self._rows)
        people = len(training.y) if training.group is None else len(np.unique(training.group))
        if self._standardise and people < self._fewest:
            raise InputError(
                f"{self._keys.source}: under {self._fewest} people to train on; their mean would reveal them"
            )
        targets = encoding.encode_labels(training.y, data.labels.numbers) if not encoding.classes else training.y
        is_scaled_whole = self._standardise and not data.is_table
        label_counts = None
        if labels and self._discloses_label_counts(labels):
            label_counts = [int((training.y == label).sum()) for label in labels]
        return Summary(
            digest=self.digest(),
            examples=len(data.train.y) * data.stride + (len(data.test.y) if data.test else 0),
            training_examples=self.disclosed_size,
            evaluated_examples=len(self._evaluated.x),
            test_is_held_out=data.holds_out,
            columns=data.tabular.names,
            alphabet=self._alphabet(),
            input_shape=data.inputs.shape[1:],
            label_shape=encoding.label_shape,
            pixels=encoding.images.pixels,
            tokens=None if data.text.alphabet else encoding.text.tokens,
            labels=labels,
            label_numbers={label: data.labels.numbers[label] for label in labels or () if data.labels.numbers},
            mean_and_variance=self._input_moments(training.x) if is_scaled_whole else None,
            target_mean_and_variance=self._target_moments(targets) if self._standardise else None,
            table=self._table() if data.is_table else None,
            label_counts=label_counts,
            text_column=data.text.column,
            vocabulary=data.text.vocabulary,
            group_column=data.group_column,
            form=data.form,
            life_table=self._life_table(training.y) if encoding.labels.time_column else None,
            unlabelled=data.unlabelled,
            lines_left_out=data.text.lines_left_out,
            value_labels=data.tabular.value_labels,
            event_codes=event_codes_in(data, self._keys),
            ineligible=total_ineligible(data.excluded),
            validation_examples=len(self._validation_rows) if data.is_read_from_tables and self._validation else None,
        )

    def digest(self) -> str:
        return self._data.digest()

    def _alphabet(self) -> str | None:
        return self._data.text.alphabet

    def _input_moments(self, x: np.ndarray) -> list[list[float]]:
        return np.array(mean_and_variance(self._encoding, x)).tolist()

    def _target_moments(self, targets: np.ndarray) -> Any:
        return target_mean_and_variance(self._encoding, targets, self._own_loss)

    def _life_table(self, y: np.ndarray) -> LifeTable | None:
        return life_table(y)

    def own_rows(self) -> OwnRows:
        return OwnRows(self._data, self._rows, self._fewest if self._standardise else None, self._keys.bins)

    def held_out_rows(self) -> OwnRows:
        return self.own_rows()._replace(rows=self._held)

    def _table(self) -> TableSummary:
        return COLUMNS.ask(Holder(training=self.own_rows()), None)

    def _labels(self) -> list[Any] | None:
        """Return the distinct labels, or None for a regression."""
        if self._keys.task == "next_token":  # the tokens of a device's texts must not be disclosed as labels
            return [0, IGNORED]
        if not self._encoding.classes:
            return None
        return np.unique(np.concatenate([part.y for part in (self._data.train, self._data.test) if part])).tolist()

    def _discloses_label_counts(self, labels: list[Any] | None) -> bool:
        """Return whether label counts are needed, for balanced weights or to find the rarer of two classes."""
        if not labels:
            return False
        is_undecided = len(labels) <= 2 and not (has_an_order(labels) or self._keys.positive)
        return is_undecided or self._keys.class_weights == "balanced"

    def require_fit(self, agreed: Encoding) -> None:
        """Decline the run if this file does not fit the agreed encoding. Its bare codes take the agreed labels."""
        if problem := mismatch_with(agreed, self.summary()):
            raise Declined(f"--data: does not fit the run: {problem}")
        if not (self.is_table and agreed.rules.obeys_declarations):
            return
        before, self._data = self._data, data_in(agreed, self._data, self._config, self._rows, self._fewest)
        if (data := self._data) is not before:
            self._evaluated = data.test if data.test and self._evaluated is before.test else data.train.take(self._held)
            self._validation = self._validation and data.train.take(self._validation_rows)

    def encoded(self, agreed: Encoding) -> EncodedSplits:
        """Return the file's splits in the agreed encoding."""
        self.require_fit(agreed)
        return EncodedSplits(
            self._encode(self._data.train.take(self._rows), agreed),
            self._encode(self._evaluated, agreed),
            self._validation and self._encode(self._validation, agreed),
        )

    def first_rows(self, agreed: Encoding, count: int) -> Examples:
        """Return the file's first examples in the agreed encoding, for probing the model."""
        return self._encode(self._data.train.take(np.arange(len(self._data.train.y))[:count]), agreed)

    def _encode(self, part: Examples, agreed: Encoding) -> Examples:
        if not len(part.x):
            return self.first_rows(agreed, 1).take(np.arange(0))._replace(group=None)
        data = self._data
        part = in_alphabet(data, part, agreed.text.alphabet)
        return Examples(
            stored(data, part.x, agreed), agreed.encode_labels(part.y, data.labels.numbers), group=part.group
        )
