"""Former names."""

from fedjax_ssp.data.tables.translation import require_mapped_columns, translated

__all__ = ["require_mapped_columns", "translated"]
