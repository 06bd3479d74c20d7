"""Former names."""

from fedjax_ssp.data.tables.schema.column import (
    FREE_TEXT,
    MAX_CATEGORIES,
    MAX_DECLARED_CATEGORIES,
    TOO_RARE,
    UNSEEN,
    Column,
    codes_in,
    is_constant,
    is_free_text,
    no_features,
    recoding,
    refuse_two_kinds,
)
from fedjax_ssp.data.tables.schema.feature_rows import compact_rows, features_of, require_room
from fedjax_ssp.data.tables.schema.merging import Agreement, agree_on_columns, merged_order
from fedjax_ssp.data.tables.schema.table_summary import TableSummary, declared_orders, summarise

__all__ = [
    "FREE_TEXT",
    "MAX_CATEGORIES",
    "MAX_DECLARED_CATEGORIES",
    "TOO_RARE",
    "UNSEEN",
    "Agreement",
    "Column",
    "TableSummary",
    "agree_on_columns",
    "codes_in",
    "compact_rows",
    "declared_orders",
    "features_of",
    "is_constant",
    "is_free_text",
    "merged_order",
    "no_features",
    "recoding",
    "refuse_two_kinds",
    "require_room",
    "summarise",
]
