"""What a site finds out about a study from its own table, before it answers anything."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from fedjax_ssp.config import Config
from fedjax_ssp.data.dataset import Dataset
from fedjax_ssp.disclosure.differencing import Footprint, History, footprint_of
from fedjax_ssp.disclosure.groups import summed_rows
from fedjax_ssp.disclosure.regression import rare_levels, rare_levels_concern
from fedjax_ssp.disclosure.site_file import SiteFile
from fedjax_ssp.disclosure.tables import SiteTable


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


def review_description(table: SiteTable, config: Config, history: History, secret: bytes) -> Review:
    """Review a description, which sums over all the rows and over each group of `data.by`."""
    groups, is_summed = summed_rows(table)
    footprint = footprint_of(table.data, groups, config, secret)
    footprint.has_value[: len(is_summed)] &= is_summed
    return _review(footprint, config, history)


def review_evaluation(
    data: Dataset, subgroups: Iterable[np.ndarray], config: Config, history: History, secret: bytes
) -> Review:
    """Review an evaluation, which sums over all the rows and over each subgroup."""
    return _review(footprint_of(data, [np.arange(len(data.train.y)), *subgroups], config, secret), config, history)


def review_file(file: SiteFile, config: Config, history: History, secret: bytes) -> Review:
    """Review a regression or a training run."""
    groups = [*file.groups(), *_by_treatment(file.table, config)]
    review = _review(footprint_of(file.table.data, groups, config, secret), config, history)
    if not config.is_exact_fit:
        return review
    # A rare numeric code is mostly rare at all the sites, and the fit is then refused before any derivative is asked
    # for. So it stops only the derivatives, and nobody waits for an approval that would lead nowhere.
    of_categories = rare_levels_concern(rare_levels(file.table, only_text=True), config)
    return review._replace(rare_levels=tuple(rare_levels(file.table)), rare_categories=of_categories)


def _by_treatment(table: SiteTable, config: Config) -> list[np.ndarray]:
    """Return the fitted rows with each treatment, over which the balance of a propensity model is summed."""
    if not (propensity := config.expressions.propensity) or propensity.outcome.name not in table.columns:
        return []
    treatment = table.values(propensity.outcome.name)
    is_fitted = table.is_complete() if config.model.missing_values == "drop" else ~np.isnan(treatment)
    return [table.rows[is_fitted & (treatment == value)] for value in np.unique(treatment[is_fitted])[:2]]


def _review(footprint: Footprint, config: Config, history: History) -> Review:
    """Compare the sets of rows that a study sums over with those of the site's earlier studies."""
    return Review(footprint, tuple(history.concerns(footprint, config.privacy.smallest_cell)))
