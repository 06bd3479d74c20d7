"""Former names."""

from fedjax_ssp.data.tables.schema.public import PublicSchema as Declared
from fedjax_ssp.data.tables.schema.public import declared_in, listed_in, refuse_histograms, refuse_windows

__all__ = ["Declared", "declared_in", "listed_in", "refuse_histograms", "refuse_windows"]
