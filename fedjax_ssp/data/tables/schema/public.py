"""Under example-level privacy, a table's encoding comes from `privacy.public`, and not from its rows."""

import logging
from collections.abc import Collection
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from fedjax_ssp.config import Config
from fedjax_ssp.data.dataset import Dataset
from fedjax_ssp.data.tables.schema.column import Column
from fedjax_ssp.data.tables.schema.merging import Agreement
from fedjax_ssp.data.tables.spelling import category_names, tidied
from fedjax_ssp.errors import Declined, InputError, suggest
from fedjax_ssp.inputs.text import column_name, column_names

_log = logging.getLogger(__name__)


class PublicSchema(NamedTuple):
    """The ranges, categories and labels that `privacy.public` declares."""

    ranges: dict[str, tuple[float, float]]
    categories: dict[str, list[str]]
    labels: list[Any]  # the classes, or the target's range
    derived: Collection[str] = ()  # which need not be features

    def require_for(self, data: Dataset, standardise: bool) -> None:
        """Refuse data that does not have the declared columns, or whose scaling would need secret means."""
        if standardise and not data.is_table:
            raise Declined("data.standardise: under privacy.level = example, the examples' means are secret")
        columns, left_out = (data.tabular.names or []) if data.is_table else [], data.tabular.left_out
        if unknown := [
            name for name in (*self.ranges, *self.categories) if name not in [*columns, *left_out, *self.derived]
        ]:
            raise Declined(f"privacy.public: there is no feature column {unknown[0]}.{suggest(unknown[0], columns)}")

    @property
    def has_quantities(self) -> bool:
        """Whether the label's entry can only be a range."""
        return _is_range(self.labels) and any(value % 1 for value in self.labels)

    def agreement(self, columns: list[str], left_out: dict[str, str], standardise: bool) -> Agreement:
        """Return the columns. None has a missing-value indicator, since one row could decide whether there is one."""
        table = [Column(name, self.categories.get(name)) for name in columns]
        if not standardise:
            return Agreement(table, left_out, None)
        if unscaled := [name for name in columns if name not in self.ranges and name not in self.categories]:
            _log.warning("privacy.public gives no range for %s, so they are not scaled.", ", ".join(unscaled[:12]))
        moments = [_moments(self.ranges.get(column.name)) for column in table for _ in range(column.width)]
        return Agreement(table, left_out, (np.array(moments)[:, 0], np.array(moments)[:, 1]))

    def target_moments(self) -> tuple[float, float]:
        return _moments((self.labels[0], self.labels[1]) if _is_range(self.labels) else None)


def listed_in(config: Config) -> dict[str, list[str]]:
    """Return the categories and classes in `privacy.public`, at any privacy level. Two numbers are a range instead.

    The texts of a derived variable are as public, since the config spells them out.
    """
    keys = config.data
    coded = column_names([*keys.categories, None if keys.task == "regression" else keys.label_column])
    variables = config.expressions.variables
    listed = {name: [*map(tidied, variables.levels(name))] for name in variables if variables.levels(name)}
    for name, values in _public(config).items():
        if any(isinstance(value, list | dict) or not str(value).strip() for value in values):
            raise InputError(f"privacy.public: each category of {name} must be a number or some text")
        if name in coded or not _is_range(values):
            listed[name] = list(dict.fromkeys(tidied(str(value)) for value in values))
    return listed


def declared_in(config: Config) -> PublicSchema | None:
    """Return the public schema, or None unless `privacy.level` is "example"."""
    if config.privacy.level != "example":
        return None
    public = _public(config)
    listed = listed_in(config)
    label = column_name(config.data.label_column)
    ranges = {name: (values[0], values[1]) for name, values in public.items() if name not in (*listed, label)}
    if wrong := [name for name, (low, high) in ranges.items() if not -1e38 < low < high < 1e38]:
        raise InputError(f"privacy.public: the range of {wrong[0]} must go from a lower number to a higher one")
    categories = {
        name: sorted({*category_names([values]).values()}) for name, values in listed.items() if name != label
    }
    return PublicSchema(ranges, categories, public.get(label, []), listed.keys() - public.keys())


def refuse_histograms(config: Config) -> None:
    for key in ("bins", "time_column"):
        if getattr(config.data, key) and config.privacy.level:
            raise Declined(f"data.{key}: needs histograms that are not noised, so privacy.level refuses it")


def refuse_chosen_rows(config: Config) -> None:
    """Refuse the expressions that choose rows. Whether a study can start on those rows is not noised."""
    if config.privacy.level != "example":
        return
    keys = config.data
    chooses_rows = {
        "data.where": keys.where,
        "data.test_where": keys.test_where,
        "data.label_column": column_name(keys.label_column) in config.expressions.variables,
    }
    for key, is_given in chooses_rows.items():
        if is_given:
            raise Declined(
                f"{key}: an expression that chooses rows or gives the label could single out a person, and a site's "
                "refusal is not noised. So privacy.level = example refuses it; only features may be derived. Have "
                "each site prepare its table."
            )
    _refuse_derived_categories(config)


def _refuse_derived_categories(config: Config) -> None:
    """Refuse the keys by which one row's derived value could stop a site: an unlisted level, or one level too many."""
    variables = config.expressions.variables
    categories = {*column_names(config.data.categories), *listed_in(config)}
    for name in variables:
        is_number = variables.original(name) in variables and not variables.levels(name)
        if name in column_names(config.data.levels) or (is_number and name in categories):
            raise Declined(
                f"data.derive.{name}: a site's refusal of one row's category is not noised. So under privacy.level = "
                "example, derive categories as texts, with if_else, and leave them out of data.levels."
            )


def refuse_windows(config: Config) -> None:
    if config.privacy.level == "example":
        raise Declined(
            "privacy.level: example protects people, but windows of packed text are none. Use chats, a table with "
            "data.text_column, or the level device."
        )


def _public(config: Config) -> dict[str, list[Any]]:
    ignored = column_names(config.data.ignore_columns)
    public = {column_name(name): values for name, values in config.privacy.public.items()}
    return {name: values for name, values in public.items() if name not in ignored}


def _is_range(values: list[Any]) -> bool:
    return len(values) == 2 and all(isinstance(value, Real) for value in values)


def _moments(bounds: tuple[float, float] | None) -> tuple[float, float]:
    """Return the mean and variance of the uniform distribution over a range."""
    return (0.0, 1.0) if bounds is None else ((bounds[0] + bounds[1]) / 2, (bounds[1] - bounds[0]) ** 2 / 12)
