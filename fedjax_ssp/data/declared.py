"""Under example-level privacy, a table's encoding comes from `privacy.public`, and not from its rows."""

import logging
from collections.abc import Collection
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from fedjax_ssp.config import Config
from fedjax_ssp.data.columns import Agreement, Column
from fedjax_ssp.errors import Declined, InputError, suggest
from fedjax_ssp.text import column_name

_log = logging.getLogger(__name__)


class Declared(NamedTuple):
    ranges: dict[str, tuple[float, float]]
    categories: dict[str, list[str]]
    labels: list[Any]  # the classes, or the target's range

    def require_for(self, columns: Collection[str], with_text: Collection[str]) -> None:
        if unknown := [name for name in (*self.ranges, *self.categories) if name not in [*columns, *with_text]]:
            raise Declined(f"privacy.public: there is no feature column {unknown[0]}.{suggest(unknown[0], columns)}")
        if secret := [name for name in with_text if name not in self.categories]:
            raise Declined(
                f"privacy.public: the categories of {', '.join(secret[:12])} would have to be read from the rows. "
                "List them there, or put the columns in data.ignore_columns."
            )

    def agreement(self, columns: list[str], standardise: bool) -> Agreement:
        """No feature marks gaps, since one row decides whether there are any."""
        table = [Column(name, self.categories.get(name)) for name in columns]
        if not standardise:
            return Agreement(table, {}, None)
        if unscaled := [name for name in columns if name not in self.ranges and name not in self.categories]:
            _log.warning("privacy.public gives no range for %s, so they are not scaled.", ", ".join(unscaled[:12]))
        moments = [_moments(self.ranges.get(column.name)) for column in table for _ in range(column.width)]
        return Agreement(table, {}, (np.array(moments)[:, 0], np.array(moments)[:, 1]))

    def target_moments(self) -> tuple[float, float]:
        return _moments((self.labels[0], self.labels[1]) if _is_range(self.labels) else None)


def declared_in(config: Config) -> Declared | None:
    """Two numbers are a range, unless `data.categories` names their column."""
    if config.privacy.level != "example":
        return None
    from fedjax_ssp.data.cells import category_name  # pandas is slow to import

    public = {column_name(name): values for name, values in config.privacy.public.items()}
    labels, coded = public.pop(column_name(config.data.label_column), []), set(map(column_name, config.data.categories))
    for name in map(column_name, config.data.ignore_columns):
        public.pop(name, None)
    ranges = {
        name: (values[0], values[1]) for name, values in public.items() if _is_range(values) and name not in coded
    }
    if wrong := [name for name, (low, high) in ranges.items() if not -1e38 < low < high < 1e38]:
        raise InputError(f"privacy.public: the range of {wrong[0]} must go from a lower number to a higher one")
    texts = {name: [str(value).strip() for value in values] for name, values in public.items() if name not in ranges}
    if wrong := [
        name for name in texts if not all(texts[name]) or any(isinstance(one, list | dict) for one in public[name])
    ]:
        raise InputError(f"privacy.public: each category of {wrong[0]} must be a number or some text")
    return Declared(ranges, {name: sorted(set(map(category_name, values))) for name, values in texts.items()}, labels)


def _is_range(values: list[Any]) -> bool:
    return len(values) == 2 and all(isinstance(value, Real) for value in values)


def _moments(bounds: tuple[float, float] | None) -> tuple[float, float]:
    """Of values spread evenly over the range."""
    return (0.0, 1.0) if bounds is None else ((bounds[0] + bounds[1]) / 2, (bounds[1] - bounds[0]) ** 2 / 12)
