"""What a site finds out about a study from its own table, before it answers anything."""

from typing import NamedTuple

import numpy as np

from fedjax_ssp.config import Config
from fedjax_ssp.data.dataset import Dataset
from fedjax_ssp.disclosure.differencing import Footprint, History, footprint_of
from fedjax_ssp.disclosure.regression import rare_levels, rare_levels_concern
from fedjax_ssp.disclosure.site_file import SiteFile


class Review(NamedTuple):
    """What a site has found out about a study."""

    footprint: Footprint | None = None
    differences: tuple[str, ...] = ()  # how this study and earlier ones would single people out
    rare_levels: tuple[str, ...] = ()  # under a regression: of categories, and of numeric codes
    rare_categories: str | None = None  # why those of categories keep it from being approved automatically

    def concerns(self, allow_small_cells: bool) -> list[str]:
        """Return why the study cannot be approved automatically."""
        if self.rare_categories and not allow_small_cells:
            return [*self.differences, f"{self.rare_categories} --allow-small-cells lets such studies through."]
        return list(self.differences)


def review_whole_table(data: Dataset, config: Config, history: History, secret: bytes) -> Review:
    """Review a description or an evaluation, which covers every row that it reads."""
    return _review(data, [np.arange(len(data.train.y))], config, history, secret)


def review_file(file: SiteFile, config: Config, history: History, secret: bytes) -> Review:
    """Review a regression or a training run."""
    review = _review(file.table.data, file.groups(), config, history, secret)
    if not config.is_exact_fit:
        return review
    # A rare numeric code is mostly rare at all the sites, and the fit is then refused before any derivative is asked
    # for. So it stops only the derivatives, and nobody waits for an approval that would lead nowhere.
    of_categories = rare_levels_concern(rare_levels(file.table, only_text=True), config)
    return review._replace(rare_levels=tuple(rare_levels(file.table)), rare_categories=of_categories)


def _review(data: Dataset, groups: list[np.ndarray], config: Config, history: History, secret: bytes) -> Review:
    """Compare the sets of rows that a study sums over with those of the site's earlier studies."""
    footprint = footprint_of(data, groups, config, secret)
    return Review(footprint, tuple(history.concerns(footprint, config.privacy.smallest_cell)))
