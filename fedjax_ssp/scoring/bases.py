"""The examples that the slowest devices can be scored on, as a run's summary names them."""

OWN_ROWS = "their own held-out examples"
REWEIGHTED = "the common test set, reweighted to their mix of labels"
