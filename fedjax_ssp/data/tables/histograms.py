"""Former names."""

from fedjax_ssp.data.tables.schema.histograms import FINER, MAX_CELLS, Histogram, even_quantiles, knots

__all__ = ["FINER", "MAX_CELLS", "Histogram", "even_quantiles", "knots"]
