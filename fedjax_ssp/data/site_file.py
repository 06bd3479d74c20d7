"""The file of a site, which does not trust the coordinator."""

import hmac
from typing import Any

import numpy as np

from fedjax_ssp.config import Config
from fedjax_ssp.data.columns import TableSummary, people_with_each
from fedjax_ssp.data.consent import FEWEST_PEOPLE, Consent
from fedjax_ssp.data.dataset import Examples
from fedjax_ssp.data.declared import listed_in
from fedjax_ssp.data.encoding import Encoding
from fedjax_ssp.data.own_file import Encoded, OwnFile
from fedjax_ssp.data.spelling import is_among
from fedjax_ssp.data.summaries import Summary
from fedjax_ssp.errors import InputError
from fedjax_ssp.text import column_name


class SiteFile(OwnFile):
    def __init__(
        self, config: Config, path: str, place: int, secret: bytes, consent: Consent, earlier: Encoding | None = None
    ) -> None:
        self._secret, self._consent = secret, consent
        self._rarest = max(FEWEST_PEOPLE, config.privacy.smallest_cell)
        super().__init__(config, path, place, bool(config.model.loss), earlier, self._rarest, consent)
        # An older run goes on reading by its own rules, but what is told follows today's.
        self._today = SiteFile(config, path, place, secret, consent) if self._data.reads_literally else None

    def _summarise(self) -> Summary:
        return self._today.summary()._replace(digest=self.digest()) if self._today else super()._summarise()

    def digest(self) -> str:
        """A plain hash would let a guess at the table be checked."""
        return hmac.new(self._secret, super().digest().encode(), "sha256").hexdigest()

    def _table(self) -> TableSummary:
        table, listed = super()._table(), listed_in(self._config)
        told = {
            name: [one for one in own if name not in listed or is_among(one, listed[name])]
            for name, own in table.categories.items()
        }
        return table._replace(categories=told)

    def _labels(self) -> list[Any] | None:
        """No row is dropped for its label, so each must be told, unless `data.positive` makes it a negative one."""
        labels, keys = super()._labels(), self._keys
        parts = [part for part in (self._data.train, self._data.test) if part]
        if labels is None or keys.task == "next_token":
            return labels
        y = np.concatenate([part.y for part in parts]).reshape(sum(len(part.y) for part in parts), -1)
        people = np.arange(len(y), dtype=np.uint64)
        if (group := self._data.train.group) is not None:
            people[: len(group)] = group
        counts = people_with_each(np.searchsorted(labels, y.ravel()), np.repeat(people, y.shape[1]))
        label_column = column_name(keys.label_column)
        listed = [*listed_in(self._config).get(label_column, ()), *self._consent.classes, *keys.positive]
        may_be_told = [
            count >= self._rarest or is_among(one, listed) for one, count in zip(labels, counts, strict=True)
        ]
        told = [label for label, may in zip(labels, may_be_told, strict=True) if may]
        if len(told) < len(labels) and not (keys.positive and told):
            rare = labels[may_be_told.index(False)]
            raise InputError(
                f"{keys.source}: fewer than {self._rarest} people have the label {rare!r}, so it may not be told. "
                f"Have the coordinator list the classes, as privacy.public = {{ {label_column} = [0, 1] }}, or list "
                "them here with --classes. If the labels are quantities, the coordinator must set data.task to "
                "regression."
            )
        return told

    def encoded(self, agreed: Encoding) -> Encoded:
        if self._today:  # whose rows with an untold label have never trained
            self._drop_unknown_labels(agreed)
        return super().encoded(agreed)

    def _drop_unknown_labels(self, agreed: Encoding) -> None:
        self._rows = self._rows[self._have_known_labels(self._data.train.take(self._rows), agreed)]
        self._evaluated = self._evaluated.take(self._have_known_labels(self._evaluated, agreed))
        if self._validation:
            self._validation = self._validation.take(self._have_known_labels(self._validation, agreed))

    @staticmethod
    def _have_known_labels(part: Examples, agreed: Encoding) -> np.ndarray:
        unknown = [label for label in np.unique(part.y).tolist() if not agreed.knows(label)] if agreed.classes else []
        return ~np.isin(part.y, unknown).any(axis=tuple(range(1, part.y.ndim)), keepdims=True).ravel()
