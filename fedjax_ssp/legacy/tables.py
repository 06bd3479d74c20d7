"""Reads tables as earlier releases did, so that their runs continue on the same examples."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from fedjax_ssp.data.checks.codings import ValueLabels
from fedjax_ssp.data.checks.findings import Check, Finding
from fedjax_ssp.data.encoding import Encoding
from fedjax_ssp.data.tables import features, groups
from fedjax_ssp.data.tables.cells import read_column, texts_in
from fedjax_ssp.data.tables.features import ColumnCandidate
from fedjax_ssp.data.tables.formats import Table
from fedjax_ssp.data.tables.label_column import NO_LABELS, Labels
from fedjax_ssp.data.tables.new_rows import raw_rows
from fedjax_ssp.data.tables.parsed import Inputs, Parsed, feature_inputs, text_model
from fedjax_ssp.data.tables.plan import TableSet
from fedjax_ssp.data.tables.reader import TableReader
from fedjax_ssp.data.tables.schema.column import FREE_TEXT
from fedjax_ssp.data.tokens import next_tokens, tokenise
from fedjax_ssp.legacy import cells

_CHECKS_SINCE_FORMAT_3: set[Check] = {"units", "outlying code", "censoring flag"}
_LONG_NUMBER = 1e10


class Format3Reader(TableReader):
    """Format 3 had fewer checks, and knew no value labels or declared orders.

    A site looks for its identifier columns by today's rules, whichever format the coordinator claims.
    """

    unknown_outcomes = frozenset(("unknown", "unk", "not known", "not recorded", "missing"))

    @staticmethod
    def read_new_rows(table: Table, encoding: Encoding) -> np.ndarray:
        return raw_rows(table, encoding)

    def enforce(self, findings: Iterable[Finding]) -> None:
        super().enforce(finding for finding in findings if finding.check not in _CHECKS_SINCE_FORMAT_3)

    def decode(self, tables: TableSet) -> tuple[TableSet, ValueLabels]:
        return tables.replaced([replace(table, levels={}) for table in tables.all]), {}

    def candidate_names(self) -> list[str]:
        return [name for name in super().candidate_names() if name != self.plan.device]

    def by_values(self, tables: Sequence[Table], name: str) -> ColumnCandidate:
        if self.plan.consent:
            return super().by_values(tables, name)
        missing = self.plan.missing_codes(name)
        candidate = features.detected(tables, name, missing)
        if candidate.left_out and self._is_feature_of_long_numbers(tables, name):
            return ColumnCandidate(read_column(tables, name, missing))
        return candidate

    def _is_feature_of_long_numbers(self, tables: Sequence[Table], name: str) -> bool:
        """Return whether the model uses a column such as 202001311200. Format 3 missed such dates in a CSV file."""
        numbers = (table.plain_numbers(name) for table in tables)
        is_feature = name in (self.plan.how.model.tabular.names or ())
        return is_feature and all(values is not None and (values >= _LONG_NUMBER).any() for values in numbers)

    def identifier_reason(self, tables: Sequence[Table], name: str) -> str | None:
        if self.plan.consent or self.plan.public:
            return super().identifier_reason(tables, name)
        return features.detected_identifier(tables, name)

    def set_aside(self, reasons: Mapping[str, str]) -> set[str]:
        return set()


class Format2Reader(Format3Reader):
    """Formats 1 and 2 took each cell literally. They left out no row, and looked for no people or data-entry errors."""

    @staticmethod
    def read_new_rows(table: Table, encoding: Encoding) -> np.ndarray:
        return cells.raw_rows(table, encoding.tabular.columns or [])

    @staticmethod
    def categorical_columns(frame: Table, names: Iterable[str]) -> list[str]:
        return list(names)

    def read(self, tables: TableSet) -> Parsed:
        plan = self.plan
        names = self.candidate_names()
        features.require_in_every_table(tables.all, names)
        labels = NO_LABELS
        if plan.label:
            y = np.concatenate([table.text(plan.label) for table in tables.all])
            labels = Labels(y, np.concatenate([cells.parse_numbers(table, plan.label) for table in tables.all]))
        if plan.text:
            texts = [text for table in tables.all for text in texts_in(table, plan.text)]
            tokens = tokenise(text_model(plan), texts, plan.keys.max_tokens, plan.how.rules)
            inputs = Inputs(list(tokens.T))
            if not plan.label:
                labels = labels._replace(y=next_tokens(tokens))
        else:
            inputs = feature_inputs(plan, {name: self._literal_column(tables.all, name) for name in names}, None)
        return Parsed(tables, inputs, labels, groups.row_devices(plan, tables.train))

    def _literal_column(self, tables: Sequence[Table], name: str) -> ColumnCandidate:
        read = cells.read_column(tables, name, name in self.plan.categories)
        return ColumnCandidate(read, FREE_TEXT if read.values is None else None)
