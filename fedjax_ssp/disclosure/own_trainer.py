"""The rules for a site's own trainer. Only its counts can be checked: its weights and metrics may hold anything."""

from fedjax_ssp.errors import Declined
from fedjax_ssp.trainers.description import Description, Scores


def released_description(description: Description, smallest_cell: int) -> Description:
    """Return what a site may say of its trainer on joining."""
    if description.examples < smallest_cell:
        raise Declined(f"privacy.smallest_cell: is {smallest_cell}, and this site's trainer has fewer examples")
    return description if description.test_examples >= smallest_cell else description._replace(test_examples=0)


def released_scores(scores: Scores | None, description: Description, smallest_cell: int) -> Scores | None:
    """Return the metrics whose names the site has disclosed, unless they are of only a few examples."""
    if scores is None or scores.examples < smallest_cell:
        return None
    return scores._replace(
        metrics={name: scores.metrics[name] for name in description.metrics if name in scores.metrics}
    )
