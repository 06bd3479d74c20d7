"""What a site's own settings release of its table. Nothing from the coordinator widens that."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from fedjax_ssp.data.tables.translation import Translation
from fedjax_ssp.errors import Declined, InputError

# By default, a site discloses no category and no mean that rests on fewer of its people.
MIN_CELL_SIZE = 5
# With no group, a column with more values could hold the ids of a small site's patients.
_MAX_VALUES = 10


class Consent(NamedTuple):
    """What a site's command line and policy say about its table."""

    columns: Collection[str] = ()  # whose values may leave, whatever they look like
    group_column: str | None = None
    classes: Collection[str] = ()  # that may be disclosed, however rare
    ignored: Collection[str] = ()
    names_columns: bool = False  # whether `data.columns` is the site's own, and not the coordinator's
    forbidden: Collection[str] = ()
    only: Collection[str] = ()  # if any, all other columns are forbidden
    translation: Translation = Translation()
    site: str = ""  # its name in the study

    def forbids(self, name: str) -> bool:
        return name in self.forbidden or bool(self.only and name not in self.only)

    def require_released(self, name: str, key: str, reason: str | None) -> None:
        """Refuse an identifier column that the coordinator's `key` asks for. `reason` is why it counts as one."""
        if reason and name not in self.columns:
            raise Declined(
                f"{key}: the coordinator asks for the column {name}, which this site does not disclose "
                f"since {reason}. If its values may leave, add --allow-column {name}."
            )

    def could_be_ids(self, name: str, codes: np.ndarray) -> bool:
        """Return whether a column could name people, at a site with no group column. `codes` are its rows' levels."""
        rows = np.unique(codes[~np.isnan(codes)], return_counts=True)[1]
        has_many = len(rows) > _MAX_VALUES and (rows.max() >= MIN_CELL_SIZE or np.median(rows) > 1)
        return bool(has_many) and name not in self.columns

    def require_few_values(self, origin: str, name: str, codes: np.ndarray) -> None:
        """Refuse a categorical column that could name people."""
        if self.could_be_ids(name, codes):
            values = len(np.unique(codes[~np.isnan(codes)]))
            raise InputError(
                f"{origin}: the column {name} has {values} different values, which could be people's ids. If they "
                f"are, add --group-column {name}. If they may leave this site, add --allow-column {name}, or have the "
                "coordinator list them in privacy.public. Nothing about the table has been sent."
            )
