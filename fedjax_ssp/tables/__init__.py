"""The one reader of tables, for data, fleets and availability alike."""

from fedjax_ssp.tables.delimited import read_table
from fedjax_ssp.tables.table import Table

__all__ = ["Table", "read_table"]
