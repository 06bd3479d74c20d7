"""Former names."""

from fedjax_ssp.data.tables.schema.question import COLUMNS, OwnRows
from fedjax_ssp.data.tables.schema.question import KnownColumns as Known

__all__ = ["COLUMNS", "Known", "OwnRows"]
