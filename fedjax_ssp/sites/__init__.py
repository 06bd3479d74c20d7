"""Training among parties that do not trust each other: what `serve` and `join` do."""

import fedjax_ssp.net.trust  # noqa: F401  # says how to install the extra, if it is missing
