"""A device's own file: what it tells of it, and its examples in the encoding that all have agreed."""

import hmac
import logging
import math
from typing import Any

import numpy as np

from fedjax_ssp.config import Config
from fedjax_ssp.data.columns import TableSummary, summarise
from fedjax_ssp.data.dataset import Examples
from fedjax_ssp.data.declared import declared_in
from fedjax_ssp.data.encoding import Encoding, mean_and_variance, target_mean_and_variance
from fedjax_ssp.data.federated import find_encoding, require_declared, split_rows, stored
from fedjax_ssp.data.labels import IGNORED
from fedjax_ssp.data.sources import load_data
from fedjax_ssp.data.summaries import Summary, misfit_with
from fedjax_ssp.errors import Declined, InputError
from fedjax_ssp.text import column_name, number_or_nan

# The mean and variance of fewer would come close to giving them away.
_FEWEST_TO_SUMMARISE = 4
# A site tells no name, and no mean, that fewer of its rows have.
FEWEST_AT_A_SITE = 5
_log = logging.getLogger(__name__)


class OwnFile:
    """With a `secret`, it is a site's, which does not trust the coordinator."""

    def __init__(
        self,
        config: Config,
        path: str,
        device: int,
        own_loss: bool,
        secret: bytes | None = None,
        is_pinned: bool = False,
        tells_all: bool = False,
    ) -> None:
        """`is_pinned` says that the site has named the label's column itself. A host of a simulation `tells_all`."""
        self._config = keys = config.data.model_copy(update={"source": path})
        self._data = data = load_data(config.model_copy(update={"data": keys}))

        self._secret, self._rarest = secret, FEWEST_AT_A_SITE if secret else 1
        self._fewest = 1 if tells_all else max(_FEWEST_TO_SUMMARISE, self._rarest)
        # One device may lack a class, so those that the keys name are checked when all are known.
        task = "classification" if keys.task == "auto" and (keys.positive or keys.class_weights) else keys.task
        alone: dict[str, Any] = {"positive": [], "class_weights": None, "task": task}
        self._encoding = find_encoding(data, keys.model_copy(update=alone), own_loss)
        self._declared = declared_in(config)
        try:
            owner = np.full(len(data.train.x), device)
            self._rows, test, validation = (
                self._split_by_lot()
                if self._declared
                else split_rows(owner, data, keys, config.seed, may_be_none=tells_all)
            )
        except InputError as error:
            raise InputError(f"{path}: too few examples to hold some out ({error})") from error
        held = validation if config.eval.split == "validation" else test
        evaluated = data.test if held is None else data.train.take(held)
        assert evaluated is not None
        self._evaluated = evaluated
        self._standardise = data.is_table if keys.standardise is None else keys.standardise
        if self._standardise and len(self._rows) < self._fewest:
            raise InputError(f"{path}: under {self._fewest} training examples; their mean would reveal them")
        self._targets: tuple[float, float] | None = None
        if self._standardise:
            y = self._encoding.encode_labels(data.train.y[self._rows], data.label_numbers)
            self._targets = target_mean_and_variance(self._encoding, y, own_loss)
        if secret and not is_pinned:
            self._refuse_row_as_header()
        if self._declared:
            require_declared(data, self._declared, self._standardise)
            if self._encoding.tokens and not data.vocabulary:
                raise Declined(
                    "privacy.level: the codes or characters in these examples would have to be read from them"
                )
            self._targets = self._targets and self._declared.target_moments()

    def _refuse_row_as_header(self) -> None:
        """The header is the line that names the label. A coordinator who names a cell would be told its whole row."""
        data, label = self._data, column_name(self._config.label_column)
        if not data.is_table or label == "label" or label in (data.header or ()):
            return
        values = data.categories | {label: np.unique(data.train.y).tolist()}
        for name in (*(data.columns or ()), label):
            if math.isfinite(number_or_nan(name)) or name in map(column_name, values.get(name, ())):
                raise InputError(
                    f"{data.origin}: the line that names the label {label} looks like a row, with the cell {name!r}. "
                    "If it is the header, say so with a --config that sets data.label_column."
                )

    def _split_by_lot(self) -> tuple[np.ndarray, np.ndarray | None, np.ndarray | None]:
        """Each row by itself, in secret. Under a rule that looks at the order, one more row would move many."""
        keys, data = self._config, self._data
        lots = np.random.default_rng([*hmac.digest(self._secret or b"", b"held out", "sha256")]).random(
            len(data.train.x)
        )
        test_share = keys.test_share if data.test is None else 0
        parts = np.digitize(lots, [test_share, test_share + (1 - test_share) * (keys.validation_share or 0)])
        test, validation, rows = (np.flatnonzero(parts == part) for part in range(3))
        if not len(rows) or (test_share and not len(test)) or (keys.validation_share and not len(validation)):
            raise InputError("the lots left a part empty")
        return rows, test if test_share else None, validation if keys.validation_share else None

    def summary(self) -> Summary:
        data, encoding = self._data, self._encoding
        (x, y, _), labels = data.train.take(self._rows), self._declared_labels() or self._labels(self._rarest)
        if labels == []:
            raise Declined(
                f"data.label_column: no label is in {self._rarest} rows, so none may be told. "
                "If the labels are quantities, the coordinator must set data.task to regression."
            )
        is_balanced = self._config.class_weights == "balanced"
        return Summary(
            # A plain hash would let a guess at the table be checked.
            digest=hmac.new(self._secret, data.digest().encode(), "sha256").hexdigest()
            if self._secret
            else data.digest(),
            examples=sum(len(part.y) for part in (data.train, data.test) if part),
            training_examples=len(self._rows),
            evaluated_examples=len(self._evaluated.x),
            test_is_held_out=data.test is None,
            columns=data.columns,
            alphabet=data.alphabet,
            input_shape=encoding.input_shape,
            label_shape=encoding.label_shape,
            pixels=encoding.pixels,
            tokens=encoding.tokens,
            labels=labels,
            label_numbers=self._numbers_of(labels or []),
            mean_and_variance=np.array(mean_and_variance(encoding, x)).tolist()
            if self._standardise and not data.is_table
            else None,
            target_mean_and_variance=self._targets,
            table=self._table(x) if data.is_table else None,
            label_counts=[int((y == label).sum()) for label in labels] if labels and is_balanced else None,
            text_column=data.text_column,
            vocabulary=data.vocabulary,
        )

    def _table(self, x: np.ndarray) -> TableSummary:
        data, columns, fewest = self._data, self._data.columns or [], self._fewest if self._standardise else None
        if self._declared:
            return TableSummary(columns, len(x), [len(x)] * len(columns), self._declared.categories, None, {})
        return summarise(x, columns, data.categories, data.left_out, fewest, self._rarest)

    def _labels(self, rarest: int) -> list[Any] | None:
        if self._config.task == "next_token":  # the tokens of a device's texts are no labels to tell
            return [0, IGNORED]
        if not self._encoding.classes:
            return None
        every = np.concatenate([part.y for part in (self._data.train, self._data.test) if part])
        labels, rows = np.unique(every, return_counts=True)
        return labels[rows >= rarest].tolist()

    def _declared_labels(self) -> list[Any] | None:
        """All of them, whether this site has them or not."""
        if (
            not (self._declared and self._declared.labels and self._encoding.classes)
            or self._config.task == "next_token"
        ):
            return None
        return sorted(
            {*map(str, self._declared.labels)} if self._data.train.y.dtype.kind == "U" else {*self._declared.labels}
        )

    def _numbers_of(self, labels: list[Any]) -> dict[str, float]:
        if not self._declared_labels():
            return {label: self._data.label_numbers[label] for label in labels if self._data.label_numbers}
        numbers = {label: number_or_nan(label) for label in labels if isinstance(label, str)}
        return numbers if all(map(math.isfinite, numbers.values())) else {}

    def encoded(self, agreed: Encoding) -> tuple[Examples, Examples]:
        """The training examples, and those to evaluate on."""
        if problem := misfit_with(agreed, self.summary()):
            raise Declined(f"--data: does not fit the run: {problem}")
        parts = {"training": self._data.train.take(self._rows), "held-out": self._evaluated}
        if unknown := [label for label in self._labels(1) or () if not agreed.knows(label)]:
            parts = {use: self._with_known_labels(part, unknown, agreed, use) for use, part in parts.items()}
        return self._encode(parts["training"], agreed), self._encode(parts["held-out"], agreed)

    def first_rows(self, agreed: Encoding, count: int) -> Examples:
        return self._encode(self._data.train.take(np.arange(len(self._data.train.y))[:count]), agreed)

    def _encode(self, part: Examples, agreed: Encoding) -> Examples:
        data, x = self._data, part.x
        if not len(x):
            return Examples(*(array[:0] for array in self.first_rows(agreed, 1)[:2]))
        if data.alphabet and agreed.alphabet:
            x = np.array([0, *(agreed.alphabet.index(letter) + 1 for letter in data.alphabet)])[x]
        return Examples(stored(data, x, agreed), agreed.encode_labels(part.y, data.label_numbers))

    def _with_known_labels(self, part: Examples, unknown: list[Any], agreed: Encoding, use: str) -> Examples:
        is_unknown, shown = np.isin(part.y, unknown), ", ".join(map(repr, unknown[:5]))
        if not (rows := is_unknown.reshape(len(part.y), -1).any(axis=1)).any():
            return part
        if rows.mean() > 0.5:
            raise InputError(
                f"{self._config.source}: most {use} rows have labels that the run has not, such as {shown}"
            )
        why = f"the run has no class {shown}, since no site may tell it"
        if self._declared:  # with fewer rows, the account would show how many they are
            _log.warning("%d %s rows count as %r: %s.", rows.sum(), use, first := (agreed.classes or [])[0], why)
            return part._replace(y=np.where(is_unknown, str(first) if part.y.dtype.kind == "U" else first, part.y))
        _log.warning("%d %s rows are left out: %s.", rows.sum(), use, why)
        return part.take(np.flatnonzero(~rows))
