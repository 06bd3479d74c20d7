"""Groups image files as releases up to format 3 did, which found no people in the files' names."""

import numpy as np

from fedjax_ssp.config import Config
from fedjax_ssp.data.sources.images.people import ImageFiles, groups, private_groups, refuse_copies_in_both
from fedjax_ssp.data.tables.schema.public import declared_in


def find_groups(train: ImageFiles, test: ImageFiles | None, config: Config) -> np.ndarray | None:
    """Return each training file's group. Only copies of a file stay together."""
    are_independent = config.data.group_column == "none"
    if test and not are_independent:
        refuse_copies_in_both(train, test)
    if declared_in(config):
        return private_groups(train, reads_names=False)
    return None if are_independent else groups(train, None)
