"""What a site's own settings release of its table. Nothing from the coordinator widens that."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from fedjax_ssp.data.tables.translation import Translation
from fedjax_ssp.errors import Declined, InputError

# A site tells no name, and no mean, that fewer of its people have.
FEWEST_PEOPLE = 5
# With no group, a column with more values could hold the ids of a small site's patients.
_MAX_VALUES = 10


class Consent(NamedTuple):
    columns: Collection[str] = ()  # whose values may leave, whatever they look like
    group_column: str | None = None
    classes: Collection[str] = ()  # that may be told, however rare
    ignored: Collection[str] = ()
    names_columns: bool = False  # whether `data.columns` is the site's own, and not the coordinator's
    forbidden: Collection[str] = ()
    only: Collection[str] = ()  # if any, all other columns are forbidden
    translation: Translation = Translation()

    def forbids(self, name: str) -> bool:
        return name in self.forbidden or bool(self.only and name not in self.only)

    def require_released(self, name: str, key: str, reason: str | None) -> None:
        """`reason` is why the site would hold back a column that the coordinator's `key` asks for."""
        if reason and name not in self.columns:
            raise Declined(
                f"{key}: the coordinator asks for the column {name}, which this site holds back since {reason}. "
                f"If its values may leave, add --allow-column {name}."
            )

    def could_be_ids(self, name: str, codes: np.ndarray) -> bool:
        """For a site with no group. `codes` has each row's place among the column's values, or NaN."""
        rows = np.unique(codes[~np.isnan(codes)], return_counts=True)[1]
        has_many = len(rows) > _MAX_VALUES and (rows.max() >= FEWEST_PEOPLE or np.median(rows) > 1)
        return bool(has_many) and name not in self.columns

    def require_few_values(self, origin: str, name: str, codes: np.ndarray) -> None:
        if self.could_be_ids(name, codes):
            values = len(np.unique(codes[~np.isnan(codes)]))
            raise InputError(
                f"{origin}: the column {name} has {values} different values, which could be people's ids. If they "
                f"are, add --group-column {name}. If they may leave this site, add --allow-column {name}, or have the "
                "coordinator list them in privacy.public. Nothing about the table has been sent."
            )
