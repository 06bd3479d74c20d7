"""The rule that keeps the coordinator's propensity model from putting nearly all weight on a few people."""

import numpy as np

from fedjax_ssp.disclosure.cells import People, person_numbers

MAX_SHARE_OF_ONE = 0.75
MAX_SHARE_OF_FEW = 0.9  # of the K - 1 heaviest people, in a group of at least 2 K
CONCENTRATION_REFUSAL = (
    "model.propensity: a few people would have nearly all the weight of a site's treated or untreated, so its "
    "weighted sums would be about them. Their treatment is very unlikely under the model, which means a lack of "
    "overlap. Narrow the cohort with data.where, or use fewer terms."
)


def is_concentrated(weights: np.ndarray, is_treated: np.ndarray, people: People) -> bool:
    """Return whether a few people have nearly all the weight of a site, of its treated, or of its untreated.

    The two groups count apart, because the treatment is a term, so that each group's sums can be read off.
    """
    groups = (slice(None), is_treated, ~is_treated)
    return any(_rests_on_few(weights[group], people.take(group)) for group in groups)


def _rests_on_few(weights: np.ndarray, people: People) -> bool:
    if people.ids is not None:
        weights = np.bincount(person_numbers(people.ids), weights)
        weights = weights[weights > 0]
    few = people.min_cell_size - 1
    if not 0 < few < len(weights):  # a smaller group is a rare level, which needs the site's consent
        return False
    heaviest = np.partition(weights, -few)[-few:] / weights.sum()
    is_large = len(weights) >= 2 * people.min_cell_size
    return bool(heaviest.max() > MAX_SHARE_OF_ONE or (is_large and heaviest.sum() > MAX_SHARE_OF_FEW))
