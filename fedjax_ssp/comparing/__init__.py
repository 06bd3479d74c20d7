"""Several methods on one fleet, data set and evaluation grid."""
