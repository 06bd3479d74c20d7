"""Checks a rehearsal's analyses against its tables, before the first of them runs."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager

from fedjax_ssp.analysis import local
from fedjax_ssp.config import Config, with_keys
from fedjax_ssp.data.dataset import Reading
from fedjax_ssp.data.sources.load import device_tables, read_data
from fedjax_ssp.disclosure.studies import DESCRIBE, REGRESSION
from fedjax_ssp.errors import InputError, MissingColumn, suggest
from fedjax_ssp.logs import only_errors
from fedjax_ssp.protocols.plan import PlannedAnalysis, naming


def require_columns_and_terms(analyses: Sequence[PlannedAnalysis]) -> None:
    """Refuse a column that a table lacks, and a term that a model would lack. Nothing is fitted or written."""
    derived = {name for analysis in analyses for name in analysis.config.expressions.variables}
    with only_errors("fedjax_ssp"):  # each analysis gives its notes in its turn
        for analysis in analyses:
            with naming(f"analysis {analysis.name}"), _suggesting(derived):
                if analysis.kind == REGRESSION.name:
                    local.require_terms(analysis.config)
                elif analysis.kind == DESCRIBE.name:
                    _read_each_table(analysis.config)
                elif analysis.source:
                    _require_scored_columns(analysis.config, analysis.source)


def _require_scored_columns(config: Config, source: str) -> None:
    """Refuse a misspelt `data.by` or criterion. Only the model, which may not exist yet, can judge the other cells."""
    try:
        _read_each_table(with_keys(config, {"data.source": source}))
    except InputError as error:
        if isinstance(error, MissingColumn) and error.key in ("data.by", "data.where"):
            raise


def _read_each_table(config: Config) -> None:
    files = None if config.data.device_column else device_tables(config)
    for keys in [{"data.source": str(path), "runtime.sites": []} for path in files.values()] if files else [{}]:
        read_data(None, with_keys(config, keys), Reading(describes=True, is_one_site=bool(files)))


@contextmanager
def _suggesting(derived: Collection[str]) -> Iterator[None]:
    """Suggest a shared variable for a misspelt one. The analysis itself has only those that it names rightly."""
    try:
        yield
    except MissingColumn as error:
        hint = suggest(error.column, derived)
        first, *others = str(error).split("\n")
        raise InputError("\n".join([first if hint in first else first + hint, *others])) from error
