"""What a site finds out about a study from its own table, before it answers anything."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from fedjax_ssp.config import Config
from fedjax_ssp.data.dataset import Dataset
from fedjax_ssp.disclosure.differencing import Footprint, History, footprint_of
from fedjax_ssp.disclosure.exclusions import excludes_few, remaining_rows
from fedjax_ssp.disclosure.groups import followed_in, has_small_count, summed_rows
from fedjax_ssp.disclosure.regression import rare_levels, rare_levels_concern
from fedjax_ssp.disclosure.site_file import SiteFile
from fedjax_ssp.disclosure.survival import log_rank_concern
from fedjax_ssp.disclosure.tables import SiteTable


class Review(NamedTuple):
    """What a site has found out about a study."""

    footprint: Footprint | None = None
    differences: tuple[str, ...] = ()  # how this study and earlier ones would single people out
    rare_levels: tuple[str, ...] = ()  # under a regression: of categories, and of numeric codes
    small_cells: str | None = None  # how its exact sums could expose a few people
    row_counts: tuple[int, ...] = ()  # after each step from the rows that are read to those that are used
    rounds_counts: Callable[[], bool] = bool  # only a protocol asks, and finding out takes a pass over the table

    def concerns(self, allow_small_cells: bool) -> list[str]:
        """Return why the study cannot be approved automatically."""
        if self.small_cells and not allow_small_cells:
            return [*self.differences, f"{self.small_cells} --allow-small-cells lets such studies through."]
        return list(self.differences)


def review_description(table: SiteTable, config: Config, history: History, secret: bytes) -> Review:
    """Review a description, which sums over all the rows and over each group of `data.by`."""
    groups, is_summed = summed_rows(table)
    footprint = footprint_of(table.data, groups, config, secret)
    footprint.has_value[: len(is_summed)] &= is_summed
    small_cells = log_rank_concern(followed_in(table), table.people.min_cell_size)
    review = _review(table.data, footprint, config, history)
    return review._replace(small_cells=small_cells, rounds_counts=lambda: has_small_count(table))


def review_evaluation(
    data: Dataset, subgroups: Iterable[np.ndarray], config: Config, history: History, secret: bytes
) -> Review:
    """Review an evaluation, which sums over all the rows and over each subgroup."""
    footprint = footprint_of(data, [np.arange(len(data.train.y)), *subgroups], config, secret)
    review = _review(data, footprint, config, history)
    return review._replace(rounds_counts=lambda: excludes_few(data, config.privacy.smallest_cell))


def review_file(file: SiteFile, config: Config, history: History, secret: bytes) -> Review:
    """Review a regression or a training run."""
    data = file.table.data
    groups = [*file.groups(), *_by_treatment(data, file.fitted_rows, config)]
    footprint = footprint_of(data, groups, config, secret)._replace(drops_rows=np.array(file.drops_rows))
    review = _review(data, footprint, config, history)._replace(rounds_counts=lambda: file.rounding > 1)
    if not config.is_exact_fit:
        return review
    # A rare numeric code is mostly rare at all the sites, and the fit is then refused before any derivative is asked
    # for. So it stops only the derivatives, and nobody waits for an approval that would lead nowhere.
    of_categories = rare_levels_concern(rare_levels(file.table, only_text=True), config)
    return review._replace(
        rare_levels=tuple(rare_levels(file.table)),
        small_cells=of_categories,
        row_counts=(*review.row_counts, len(file.table.rows), len(file.fitted_rows)),
    )


def review_fit(data: Dataset, rows: np.ndarray, config: Config, history: History, secret: bytes) -> Review:
    """Review the rows that a regression uses, where the agreed terms make them others than were expected."""
    groups = [rows, *_by_treatment(data, rows, config)]
    return _review(data, footprint_of(data, groups, config, secret), config, history)


def _by_treatment(data: Dataset, rows: np.ndarray, config: Config) -> list[np.ndarray]:
    """Return the fitted rows with each treatment, over which the balance of a propensity model is summed."""
    columns = data.tabular.names or []
    if not (propensity := config.expressions.propensity) or propensity.outcome.name not in columns:
        return []
    treatment = data.train.x[rows, columns.index(propensity.outcome.name)]
    return [rows[treatment == value] for value in np.unique(treatment)[:2]]


def _review(data: Dataset, footprint: Footprint, config: Config, history: History) -> Review:
    """Compare the sets of rows that a study sums over with those of the site's earlier studies."""
    differences = tuple(history.concerns(footprint, config.privacy.smallest_cell))
    return Review(footprint, differences, row_counts=remaining_rows(data, len(data.train.y)))
