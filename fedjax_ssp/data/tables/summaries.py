"""Former names."""

from fedjax_ssp.data.checks.mismatches import kind_mismatches as odd_kinds
from fedjax_ssp.data.checks.mismatches import layout_mismatches as misfits
from fedjax_ssp.data.checks.mismatches import mismatch_with as misfit_with
from fedjax_ssp.data.checks.mismatches import value_mismatches as odd_values
from fedjax_ssp.data.tables.schema.agreement import agree, require_event_codes
from fedjax_ssp.data.tables.schema.file_summary import Summary, event_codes_in, read_summary
from fedjax_ssp.data.tables.schema.table_summary import is_sound

__all__ = [
    "Summary",
    "agree",
    "event_codes_in",
    "is_sound",
    "misfit_with",
    "misfits",
    "odd_kinds",
    "odd_values",
    "read_summary",
    "require_event_codes",
]
