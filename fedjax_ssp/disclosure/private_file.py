"""The summary that a site sends under DP-SGD (`privacy.level = "example"`), where nothing exact may leave."""

import hmac
import logging
import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from fedjax_ssp.config import Config
from fedjax_ssp.data.dataset import Examples
from fedjax_ssp.data.device_file import DeviceFile, EncodedSplits
from fedjax_ssp.data.encoding import Encoding
from fedjax_ssp.data.federated import find_encoding
from fedjax_ssp.data.pixels import has_an_images_shape
from fedjax_ssp.data.splits import Split, split_independently, training_share
from fedjax_ssp.data.tables.consent import Consent
from fedjax_ssp.data.tables.schema.file_summary import Summary
from fedjax_ssp.data.tables.schema.public import declared_in
from fedjax_ssp.data.tables.schema.table_summary import TableSummary
from fedjax_ssp.data.tables.spelling import tidied
from fedjax_ssp.disclosure.site_file import SiteFile
from fedjax_ssp.errors import Declined, InputError
from fedjax_ssp.inputs.text import column_name, number_or_nan

_MAX_UNLISTED = 0.1  # of a site's rows
_log = logging.getLogger(__name__)


class PrivateSiteFile(SiteFile):
    """A site's file whose summary has only the study's own declarations, the columns' names and one noisy count."""

    def __init__(
        self, config: Config, path: str, secret: bytes, consent: Consent, noised: Callable[[int], int]
    ) -> None:
        declared = declared_in(config)
        assert declared
        self._declared = declared
        if config.data.task == "auto":
            task = "regression" if declared.has_quantities else "classification"
            config = config.model_copy(update={"data": config.data.model_copy(update={"task": task})})
        super().__init__(config, path, 0, secret, consent)
        data = self._data
        declared.require_for(data, self._standardise)
        if data.text.alphabet or (
            data.train.x.dtype.kind in "iu" and not (self._encoding.images.pixels or data.text.vocabulary)
        ):
            raise Declined("privacy.level: the codes or characters in these examples would have to be read from them")
        self._public_labels = self._declared_labels()
        group = data.train.group
        self._people = noised(len(data.train.y) if group is None else len(np.unique(group)))

    def _own_encoding(self) -> Encoding:
        """Return an encoding that depends only on the shapes and types of the data."""
        data, keys = self._data, self._keys
        x = data.inputs[:1]
        pixels = x.dtype == np.uint8 and has_an_images_shape(x.shape[1:]) if keys.pixels is None else keys.pixels
        blank = Examples(np.zeros_like(x), np.zeros(data.train.y[:1].shape, int))
        alone = keys.model_copy(update={"positive": [], "class_weights": None, "pixels": pixels})
        return find_encoding(
            replace(data, train=blank, test=None, labels=replace(data.labels, numbers={})), alone, self._own_loss
        )

    def _split(self, device: int) -> Split:
        """Split by a keyed hash of each person, so that adding one person changes nobody else's part."""
        split = split_independently(self._data, self._keys, hmac.digest(self._secret, b"held out", "sha256"))
        rows, group = split.training, self._data.train.group
        return split if group is None else split._replace(training=rows[np.argsort(group[rows], kind="stable")])

    def _declared_labels(self) -> list[Any] | None:
        """Return all the labels that the study declares, whether or not this site has them."""
        keys, kind = self._keys, self._data.train.y.dtype.kind
        if keys.task != "classification":
            return DeviceFile._labels(self)
        listed = [tidied(str(label)) for label in self._declared.labels or self._consent.classes]
        if not listed and keys.positive:
            are_numbers = all(number_or_nan(label) > 0 for label in keys.positive)
            listed = ["0" if are_numbers else "other", *keys.positive]
        if not listed:
            raise Declined(
                "privacy.public: the classes would have to be read from the rows. List them there, as "
                f"{column_name(keys.label_column)} = [0, 1], or set data.task to regression."
            )
        if kind != "U" and not all(math.isfinite(number_or_nan(label)) for label in listed):
            raise Declined("privacy.public: its classes are text, but this site's labels are numbers")
        typed = listed if kind == "U" else np.array(listed, float).astype(float if kind == "f" else int).tolist()
        return list(dict.fromkeys(typed))

    @cached_property
    def rounding(self) -> int:
        return 1  # whether to round would depend on the rows

    @property
    def disclosed_size(self) -> int:
        return max(1, round(self._people * training_share(self._keys, self._data.test is not None)))

    def _summarise(self) -> Summary:
        """Return a summary in which every count follows from the one noisy number of people."""
        data, encoding, labels = self._data, self._encoding, self._public_labels
        training, columns = self.disclosed_size, data.tabular.names or []
        table = TableSummary(
            columns, training, [training] * len(columns), self._declared.categories, None, data.tabular.left_out
        )
        numbers = {label: number_or_nan(label) for label in labels or () if isinstance(label, str)}
        scales_targets = self._standardise and labels is None and not self._own_loss
        return Summary(
            digest=self.digest(),
            examples=self._people,
            training_examples=training,
            evaluated_examples=self._people - training,
            test_is_held_out=data.test is None,
            columns=data.tabular.names,
            alphabet=None,
            input_shape=encoding.input_shape,
            label_shape=encoding.label_shape,
            pixels=encoding.images.pixels,
            tokens=data.text.vocabulary,
            labels=labels,
            label_numbers=numbers if all(map(math.isfinite, numbers.values())) else {},
            mean_and_variance=None,
            target_mean_and_variance=self._declared.target_moments() if scales_targets else None,
            table=table if data.is_table else None,
            label_counts=None,
            text_column=data.text.column,
            vocabulary=data.text.vocabulary,
            group_column=data.group_column,
            form=data.form,
        )

    def digest(self) -> str:
        """Return no hash, since a hash would depend on the rows."""
        return ""

    def encoded(self, agreed: Encoding) -> EncodedSplits:
        """Encode the rows, leaving out any with an unlisted label. To refuse the table would disclose such a row."""
        is_known = self._have_known_labels(self._data.train, agreed)
        if np.mean(~is_known) > _MAX_UNLISTED:
            raise InputError(
                f"{self._keys.source}: {np.mean(~is_known):.0%} of its rows have labels that privacy.public does not "
                "list. If they are quantities, the coordinator must set data.task to regression."
            )
        if not is_known.all():
            _log.warning("%d rows are left out, since privacy.public does not list their labels.", np.sum(~is_known))
        self._drop_unknown_labels(agreed)
        return super().encoded(agreed)
