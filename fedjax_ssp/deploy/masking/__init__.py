"""Secure aggregation on real sites: their masks, the helper, and the coordinator's sum."""

import fedjax_ssp.net.trust  # noqa: F401  # says how to install the extra, if it is missing
