"""The steps from the cells of some tables to examples, in their order. Each step's rules are in a file of its own."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from fedjax_ssp.data.checks import entry_errors, guesses, identifiers, outcomes
from fedjax_ssp.data.checks.codings import ValueLabels
from fedjax_ssp.data.checks.findings import Finding, enforce
from fedjax_ssp.data.encoding import Encoding
from fedjax_ssp.data.survival import times_and_events
from fedjax_ssp.data.tables import features, groups, label_column, site_rules
from fedjax_ssp.data.tables.cells import joined, texts_in
from fedjax_ssp.data.tables.features import ColumnCandidate
from fedjax_ssp.data.tables.formats import Table
from fedjax_ssp.data.tables.formats.table import by_table
from fedjax_ssp.data.tables.label_column import Labels
from fedjax_ssp.data.tables.levels import refuse_unlisted, with_listed_levels
from fedjax_ssp.data.tables.mixed_codings import require_event_as_named, require_matching_files
from fedjax_ssp.data.tables.new_rows import raw_rows, with_models_value_labels
from fedjax_ssp.data.tables.parsed import Inputs, Parsed, feature_inputs, text_model
from fedjax_ssp.data.tables.plan import ReadingPlan, TableSet
from fedjax_ssp.data.tables.spelling import UNKNOWN_OUTCOMES
from fedjax_ssp.data.tables.subgroups import read_subgroups
from fedjax_ssp.data.tables.value_labels import Use, use_by_keys, use_by_model, with_value_labels
from fedjax_ssp.data.tokens import tokenise, with_next_tokens


class TableReader:
    """Reads tables by today's rules. `legacy/tables.py` overrides the steps that earlier releases did otherwise."""

    unknown_outcomes: Collection[str] = UNKNOWN_OUTCOMES

    def __init__(self, plan: ReadingPlan) -> None:
        self.plan = plan

    def read(self, tables: TableSet) -> Parsed:
        """Return the inputs, labels, devices and people of the rows that have a label."""
        plan = self.plan
        if plan.label:
            self.enforce(outcomes.censoring_flag(plan.label, plan.keys))
        tables, value_labels = self.decode(tables)
        tables = tables.replaced([self._labelled_rows(self._declared(table, value_labels)) for table in tables.all])
        groups.require_one_device_a_file(plan, tables.train)
        groups.require_one_device_a_file(plan, tables.test)
        devices = groups.row_devices(plan, tables.train)

        candidates = self._candidates(tables)
        left_out = {name: candidate.left_out for name, candidate in candidates.items() if candidate.left_out}
        self.enforce(guesses.many_levels(plan, tables, left_out))
        reasons = {name: reason for name, reason in left_out.items() if candidates[name].is_identifier}
        group = groups.find_group(plan, tables, devices, reasons, self.set_aside(reasons))
        features.require_listed_features(plan, candidates, group.column)

        self._check_totals(tables.all, candidates)
        labels = self._labels(tables)
        site_rules.require_released_values(plan, tables.all, candidates, labels.y, group)
        if plan.text:
            inputs, labels = self._tokens(tables.all, labels)
        else:
            inputs = feature_inputs(plan, candidates, group.column)
        people = groups.find_people(plan, tables, group.column, inputs.columns, inputs.info, labels.y)

        subgroups, by = read_subgroups(plan, tables.all, value_labels, group.is_trusted) if plan.by else (None, None)

        used = (plan.label, *inputs.info.categories)
        info = replace(
            inputs.info,
            value_labels={name: levels for name, levels in value_labels.items() if name in used},
            guessed=guesses.first_guess(plan, inputs.info.left_out, people.column),
            subgroups=subgroups,
            unread_ids=list(group.unread_ids),
            has_decimal_commas=not plan.public and any(table.decimal_marks == {","} for table in tables.all),
        )
        return Parsed(tables, Inputs(inputs.columns, info), labels, devices, people, by)

    @staticmethod
    def read_new_rows(table: Table, encoding: Encoding) -> np.ndarray:
        """Return the raw rows to predict from, read as a model's training rows were."""
        return raw_rows(with_models_value_labels(table, encoding), encoding)

    @staticmethod
    def categorical_columns(frame: Table, names: Iterable[str]) -> list[str]:
        """Return those of a data frame's Categoricals that are features. A frame often stores its ids that way too."""
        plain = replace(frame, levels={})
        return [name for name in names if not features.detected_identifier([plain], name)]

    def enforce(self, findings: Iterable[Finding]) -> None:
        enforce(findings)

    def decode(self, tables: TableSet) -> tuple[TableSet, ValueLabels]:
        """Return the tables with each column that has value labels as numbers or as levels."""
        plan = self.plan
        model = plan.how.model

        def use_of(name: str) -> Use | None:
            if name in plan.ignored:
                return None
            use = use_by_keys(plan.config, name, plan.categories)
            return use_by_model(model, name, use) if model else use

        require_matching_files(plan, tables.all, use_of)
        decoded, value_labels = with_value_labels(tables.all, use_of, model.tabular.value_labels if model else ())
        return tables.replaced(decoded), value_labels

    def candidate_names(self) -> list[str]:
        """Return the columns that have no other role. The device's column is one only if `data.features` has it."""
        plan = self.plan
        if plan.text:
            return []
        others = {plan.group, *plan.ignored}
        if not plan.how.describes:
            others |= {plan.label, plan.time}
        if plan.device not in (*plan.features, plan.how.describes and plan.by) or plan.forbids(plan.device):
            others.add(plan.device)
        return [name for name in plan.names if name not in others]

    def by_values(self, tables: Sequence[Table], name: str) -> ColumnCandidate:
        return features.by_values(self.plan, tables, name)

    def identifier_reason(self, tables: Sequence[Table], name: str) -> str | None:
        return features.identifier_reason(self.plan, tables, name)

    def set_aside(self, reasons: Mapping[str, str]) -> set[str]:
        """Return the identifier columns that cannot be the group: those that are ignored, and not named like people."""
        if self.plan.consent or self.plan.public:  # the coordinator's keys must not hide a site's people from the site
            return set()
        return {name for name in reasons if name in self.plan.ignored and not identifiers.names_a_person(name)}

    def _declared(self, table: Table, value_labels: ValueLabels) -> Table:
        """Return the table with the levels that the config lists, and with its columns of text marked as such."""
        plan = self.plan
        if not plan.text:
            self.enforce(entry_errors.units_row(table))
        table = with_listed_levels(table, plan.levels, value_labels)
        for name in plan.levels:
            if name in table.cells and name not in plan.ignored:
                refuse_unlisted(table, name, table.levels[name].names, plan.missing_codes(name))
        return replace(table, unmarked=table.unmarked | plan.no_numbers)

    def _labelled_rows(self, table: Table) -> Table:
        """Return the rows that have a label and, for survival, a time. A description keeps every row."""
        plan = self.plan
        if not plan.label:
            return table
        self.enforce(entry_errors.repeated_header(table, plan.label))
        if plan.how.describes:
            return table
        self.enforce(outcomes.unknown_outcomes(table, plan.label, plan.keys, self.unknown_outcomes))
        table = label_column.labelled_rows(table, plan.label, plan.keys)
        return label_column.labelled_rows(table, plan.time, plan.keys) if plan.time else table

    def _candidates(self, tables: TableSet) -> dict[str, ColumnCandidate]:
        """Return the columns that may be features, and the identifiers among the other columns."""
        plan = self.plan
        candidates = features.read_each(tables, self.candidate_names(), lambda name: self._candidate(tables.all, name))
        exempt = {plan.label, plan.time, plan.text}
        if not plan.consent:  # what the coordinator calls the device's column may be a site's patients
            exempt.add(plan.device)
        for name in plan.names:
            if name not in candidates and name not in exempt and (reason := self.identifier_reason(tables.all, name)):
                candidates[name] = ColumnCandidate(left_out=reason)
        return candidates

    def _candidate(self, tables: Sequence[Table], name: str) -> ColumnCandidate:
        site_rules.require_released_category(self.plan, tables, name)
        if candidate := features.by_role(self.plan, tables, name):
            return candidate
        candidate = self.by_values(tables, name)
        if (numbers := candidate.read.numbers) is not None:
            self.enforce(entry_errors.missing_codes(tables, name, numbers, self.plan.keys.missing))
        return candidate

    def _check_totals(self, tables: Sequence[Table], candidates: Mapping[str, ColumnCandidate]) -> None:
        if not self.plan.label or self.plan.public:
            return
        numeric = [by_table(tables, read.numbers) for read, _ in candidates.values() if read.numbers is not None]
        for at, table in enumerate(tables):
            labels = table.parse_numbers(self.plan.label).values
            self.enforce(entry_errors.totals_row(table, [*(parts[at] for parts in numeric), labels]))

    def _labels(self, tables: TableSet) -> Labels:
        plan = self.plan
        if not plan.label:
            return label_column.NO_LABELS
        if plan.time:
            for table in tables.all if plan.consent or plan.how.is_one_site or len(tables.all) > 1 else ():
                require_event_as_named(plan, table, plan.label)
            y = joined([self._times(table, plan.label, plan.time) for table in tables.all])
            # A description keeps the rows that lack a time or an event, and marks the others in a second column.
            return Labels(np.column_stack([np.nan_to_num(y), np.isfinite(y)]) if plan.how.describes else y, y)
        if plan.how.describes:
            return Labels(np.zeros(tables.rows), np.zeros(tables.rows))
        labels = label_column.read_labels(plan, tables.all, plan.label)
        if labels.y.dtype.kind == "f" and plan.compares_labels:
            self.enforce(entry_errors.missing_codes(tables.all, plan.label, labels.y, plan.keys.missing))
        return labels

    def _times(self, table: Table, label: str, time: str) -> np.ndarray:
        times, y = label_column.read_times(table, label, time, self.plan.keys)
        has_event = np.isfinite(y) & times_and_events(y)[1]
        self.enforce(entry_errors.missing_times(table, time, times, has_event, self.plan.keys.missing))
        return y

    def _tokens(self, tables: Sequence[Table], labels: Labels) -> tuple[Inputs, Labels]:
        """Return the text column's tokens. Without a label column, the labels are the tokens that follow."""
        plan = self.plan
        model = text_model(plan)
        texts = [text for table in tables for text in texts_in(table, plan.text or "")]
        if plan.label:
            return Inputs(list(tokenise(model, texts, plan.keys.max_tokens, plan.how.rules).T)), labels
        tokens, following = with_next_tokens(model, texts, plan.keys.max_tokens, plan.how.rules)
        return Inputs(list(tokens.T)), labels._replace(y=following)
