"""A site's file, and the summary of it that the site discloses before it trains or fits."""

import hmac
import logging
from functools import cached_property
from typing import Any

import numpy as np

from fedjax_ssp.config import Config
from fedjax_ssp.data.dataset import Examples
from fedjax_ssp.data.device_file import DeviceFile, EncodedSplits
from fedjax_ssp.data.encoding import Encoding
from fedjax_ssp.data.survival import LifeTable
from fedjax_ssp.data.tables.config_lines import config_line
from fedjax_ssp.data.tables.consent import MIN_CELL_SIZE, Consent
from fedjax_ssp.data.tables.schema.file_summary import Summary
from fedjax_ssp.data.tables.schema.public import listed_in
from fedjax_ssp.data.tables.schema.table_summary import TableSummary
from fedjax_ssp.data.tables.spelling import is_among
from fedjax_ssp.disclosure.cells import People, rounded, rounding_step
from fedjax_ssp.disclosure.exclusions import excludes_few, released_ineligible
from fedjax_ssp.disclosure.means import released_mean, rounded_mean_and_sd, shared_value
from fedjax_ssp.disclosure.survival import released_life_table
from fedjax_ssp.disclosure.tables import SiteTable, released_value_labels
from fedjax_ssp.errors import Declined, InputError
from fedjax_ssp.inputs.text import column_name, number_or_nan

_log = logging.getLogger(__name__)


class SiteFile(DeviceFile):
    """A site's data. Unlike the `DeviceFile` of a trusting device, its summary follows the disclosure rules."""

    def __init__(
        self, config: Config, path: str, place: int, secret: bytes, consent: Consent, earlier: Encoding | None = None
    ) -> None:
        self._secret = secret
        self._consent = consent
        self.min_cell_size = max(MIN_CELL_SIZE, config.privacy.smallest_cell)
        super().__init__(config, path, place, bool(config.model.loss), earlier, self.min_cell_size, consent)
        # An older run goes on reading by its own rules, but what is disclosed follows today's.
        self._today = SiteFile(config, path, place, secret, consent) if self._data.reads_literally else None

    @cached_property
    def table(self) -> SiteTable:
        """The training rows."""
        return SiteTable(self._data, self._rows, self._config, self.min_cell_size)

    @cached_property
    def rounding(self) -> int:
        """The multiple to which all the counts of this study are rounded."""
        return rounding_step(self._has_small_cell(), self.min_cell_size)

    def round_counts(self) -> None:
        """Round even without a small cell, as a protocol may demand. Call it before the summary is made."""
        self.rounding = self.min_cell_size

    @property
    def drops_rows(self) -> bool:
        """Whether the study is a fit that leaves out the rows with a missing value."""
        return self._config.is_exact_fit and self._config.model.missing_values == "drop"

    @property
    def fitted_rows(self) -> np.ndarray:
        """The rows that a regression is expected to use."""
        return self._rows[self.table.is_complete()] if self.drops_rows else self._rows

    def groups(self) -> list[np.ndarray]:
        """Return each set of rows over which the study sends sums."""
        if self.drops_rows:
            return [self._rows, self.fitted_rows, self._held]
        return [self._rows, self._held, self._validation_rows]

    @property
    def disclosed_size(self) -> int:
        return rounded(super().disclosed_size, self.rounding)

    def digest(self) -> str:
        """Return a keyed hash. A plain one would let a guess at the table be checked."""
        return hmac.new(self._secret, super().digest().encode(), "sha256").hexdigest()

    def encoded(self, agreed: Encoding) -> EncodedSplits:
        if self._today:  # whose rows with an undisclosed label have never trained
            self._drop_unknown_labels(agreed)
        return super().encoded(agreed)

    def _has_small_cell(self) -> bool:
        """Return whether any count that this study discloses, or that follows from it, is a small cell."""
        everyone = People(self._data.train.group, self.min_cell_size)
        if any(map(everyone.could_be_few, [self._data.unlabelled, *self._data.text.lines_left_out.values()])):
            return True
        if excludes_few(self._data, self.min_cell_size) or (self.is_table and self.table.has_small_cell()):
            return True
        outcomes = _outcome_cells(self._data.train.y, self._encoding, self._config)
        parts = self.groups()
        if self.is_table:
            parts.append(self._rows[~self.table.is_complete()])
        for rows in parts:
            if everyone.is_small(everyone.take(rows).total(len(rows))):
                return True
        # The outcomes of the rows that a fit leaves out follow if those of all the rows are disclosed.
        counted = parts if self._discloses_label_counts(self._labels()) else self.groups()
        return outcomes is not None and any(
            everyone.is_small(everyone.take(rows).count_each(outcomes[rows])).any() for rows in counted if len(rows)
        )

    def _summarise(self) -> Summary:
        """Return the summary with its counts rounded, and with only the names that may leave."""
        if self._today:
            return self._today.summary()._replace(digest=self.digest())
        if self.table.people.total(len(self._rows)) < self.min_cell_size:
            raise Declined(f"this site has fewer than {self.min_cell_size} people to train on")
        summary = super()._summarise()
        rounding = self.rounding
        named = {**(summary.table.categories if summary.table else {})}
        named[column_name(self._keys.label_column)] = [*map(str, summary.labels or ())]
        left_out = {reason: rounded(lines, rounding) for reason, lines in self._data.text.lines_left_out.items()}
        return summary._replace(
            examples=rounded(summary.examples, rounding),
            evaluated_examples=rounded(summary.evaluated_examples, rounding),
            label_counts=summary.label_counts and rounded(summary.label_counts, rounding).tolist(),
            unlabelled=rounded(summary.unlabelled, rounding),
            lines_left_out={reason: lines for reason, lines in left_out.items() if lines},
            ineligible=released_ineligible(self._data, rounding),
            validation_examples=summary.validation_examples and rounded(summary.validation_examples, rounding),
            incomplete=rounded((~self.table.is_complete()).sum(), rounding) if self.drops_rows else None,
            rounding=rounding,
            value_labels=released_value_labels(summary.value_labels or {}, named),
        )

    def _table(self) -> TableSummary:
        return self.table.summary(self.rounding, self._keys.bins, self._standardise)

    def _life_table(self, y: np.ndarray) -> LifeTable | None:
        return released_life_table(y, self.table.people, self.rounding)

    def _input_moments(self, x: np.ndarray) -> list[list[float]]:
        if x.ndim == 2:
            return self._moments_of_columns(self._encoding.scaled(x))
        people = self.table.people.total(len(x))
        exact = zip(*super()._input_moments(x), strict=True)
        channels = [rounded_mean_and_sd(mean, variance**0.5, people) for mean, variance in exact]
        return [[mean for mean, _ in channels], [sd**2 for _, sd in channels]]

    def _target_moments(self, targets: np.ndarray) -> Any:
        if super()._target_moments(targets) is None:
            return None
        means, variances = self._moments_of_columns(targets.reshape(len(targets), -1).astype(float))
        return (means[0], variances[0]) if len(means) == 1 else (means, variances)

    def _moments_of_columns(self, columns: np.ndarray) -> list[list[float]]:
        """Return the means and the variances. A value that K people share, or else 0, replaces a withheld mean."""
        means, variances = [], []
        for values in columns.T:
            released = released_mean(values, self.table.people)
            means.append(released.mean if released else shared_value(values, self.table.people))
            # A variance of 0 would make the column a constant, which has no effect.
            variances.append(released.sd**2 if released else 1.0)
        return [means, variances]

    def _alphabet(self) -> str | None:
        """Return the characters that are in K examples or more."""
        alphabet = self._data.text.alphabet
        if alphabet is None:
            return None
        ordered = np.sort(self._data.train.x, axis=1)
        rows_with = np.bincount(ordered[np.diff(ordered, prepend=-1) > 0], minlength=len(alphabet) + 1)[1:]
        common = "".join(np.array([*alphabet], object)[rows_with >= self.min_cell_size])
        if not common:
            raise InputError(f"{self._keys.source}: too short; no character is in {self.min_cell_size} of its examples")
        return common

    def _labels(self) -> list[Any] | None:
        """Return the labels that may be named, or refuse the study.

        No row is dropped for its label. So each label must be named, unless `data.positive` makes it a negative one.
        """
        labels = super()._labels()
        if labels is None or self._keys.task == "next_token":
            return labels
        y = np.concatenate([part.y for part in (self._data.train, self._data.test) if part])
        ids = np.arange(len(y), dtype=np.uint64)
        if (group := self._data.train.group) is not None:
            ids[: len(group)] = group
        rare = unnameable_labels(y, People(ids, self.min_cell_size), self._config, self._consent)
        if rare and not (self._keys.positive and len(rare) < len(labels)):
            _log.warning("Fewer than %d people have the label %r.", self.min_cell_size, rare[0])
            raise Declined(rare_label_refusal(self._config))
        return [label for label in labels if label not in rare]

    def _drop_unknown_labels(self, agreed: Encoding) -> None:
        """Leave out the rows whose label is not one of the agreed classes."""
        self._rows = self._rows[self._have_known_labels(self._data.train.take(self._rows), agreed)]
        self._evaluated = self._evaluated.take(self._have_known_labels(self._evaluated, agreed))
        if self._validation:
            self._validation = self._validation.take(self._have_known_labels(self._validation, agreed))

    @staticmethod
    def _have_known_labels(part: Examples, agreed: Encoding) -> np.ndarray:
        unknown = [label for label in np.unique(part.y).tolist() if not agreed.knows(label)] if agreed.classes else []
        return ~np.isin(part.y, unknown).any(axis=tuple(range(1, part.y.ndim)), keepdims=True).ravel()


def _outcome_cells(y: np.ndarray, encoding: Encoding, config: Config) -> np.ndarray | None:
    """Return each row's cell of the outcome: its class, or whether it has an event. None if there are no cells."""
    if not encoding.classes:
        from fedjax_ssp.models.families import family_of  # it imports SciPy, which `describe` does not need

        cells_of = family_of(encoding, config.model.family).outcome_cells
        return cells_of(y) if cells_of else None
    if encoding.label_shape:
        return None
    positive = config.data.positive
    labels, places = np.unique(y.ravel(), return_inverse=True)
    is_positive = np.array([is_among(label, positive) for label in labels.tolist()], int)
    # `data.positive` may name another site's value label, for which this site has a bare code, so far unknown.
    return is_positive[places] if positive and not _are_bare(labels, positive) else places


def _are_bare(labels: np.ndarray, positive: list[str]) -> bool:
    """Return whether some label is a number, while some positive label is a word."""
    return any(np.isnan(number_or_nan(name)) for name in positive) and any(
        np.isfinite(number_or_nan(str(label))) for label in labels.tolist()
    )


def unnameable_labels(y: np.ndarray, people: People, config: Config, consent: Consent) -> list[Any]:
    """Return the labels that too few people have, and that neither the config nor the site's policy lists."""
    labels = np.unique(y)
    counts = people.count_each(np.searchsorted(labels, y))
    public = listed_in(config).get(column_name(config.data.label_column), ())
    listed = [*public, *consent.classes, *config.data.positive]
    rare = labels[people.is_small(counts)].tolist()
    return [label for label in rare if not is_among(label, listed)]


def rare_label_refusal(config: Config) -> str:
    """Return why a site refuses a study in which one of its labels cannot be named."""
    classes = config_line("privacy.public", {column_name(config.data.label_column): ["0", "1"]})
    return (
        "a label is too rare at this site to be named. Name the positive label in data.positive, or list all the "
        f"classes as in {classes}. The site can also list them, with --classes. If the labels are quantities, set "
        "data.task to regression."
    )
