"""From the cells of some tables to examples: labels, features, people and devices."""

import logging
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa

from fedjax_ssp.config import Config
from fedjax_ssp.data import people
from fedjax_ssp.data.checks import entry_errors, identifiers
from fedjax_ssp.data.checks.copies import COPIES, has_copies, may_have_copies, refuse_copied_files
from fedjax_ssp.data.checks.grouping import Guesses
from fedjax_ssp.data.dataset import Dataset, Examples, Reading
from fedjax_ssp.data.hashing import hashes_by_columns, row_hashes, scrambled, value_hashes
from fedjax_ssp.data.site_selection import select_rows
from fedjax_ssp.data.tables import features, label_column, literal_cells, site_header
from fedjax_ssp.data.tables.cells import read_categories, read_column, texts_in
from fedjax_ssp.data.tables.config_lines import config_line
from fedjax_ssp.data.tables.features import Feature
from fedjax_ssp.data.tables.formats import Table
from fedjax_ssp.data.tables.levels import listed_levels, refuse_unlisted, with_listed_levels
from fedjax_ssp.data.tables.missing import codes_for, columns_named, says_real
from fedjax_ssp.data.tables.ordering import Unsorted, in_one_order, sorted_with_order
from fedjax_ssp.data.tables.row_identity import row_identities
from fedjax_ssp.data.tables.schema.column import FREE_TEXT, is_free_text, no_features
from fedjax_ssp.data.tables.schema.public import declared_in, listed_in
from fedjax_ssp.data.tables.spelling import PLAINLY_UNKNOWN, UNKNOWN
from fedjax_ssp.data.tables.value_labels import Use, use_by_keys, use_by_model, with_value_labels
from fedjax_ssp.data.tokens import next_tokens, tokenise, with_next_tokens
from fedjax_ssp.errors import InputError, MissingColumn, suggest
from fedjax_ssp.inputs.text import column_name, column_names

# Tables by the device that each belongs to. The one table of all devices is under None.
Tables = dict[str | None, Table]
_NO_EXAMPLES = Examples(np.zeros((0, 0)), np.zeros(0))
_UNNAMED = "a site's own ids"  # in place of the name of a group column that is forbidden
_GROUP_ADVICE = (
    'Name the column whose equal values are one person in data.group_column, or set that to "none" if the rows are '
    "independent. A column that is a feature goes in data.categories."
)
_SITES_GROUP_ADVICE = (
    "At a site, data.group_column and data.categories are settled by its own flags: --group-column NAME names the "
    "column whose equal values are one person, --group-column none says that the rows are independent, and "
    "--allow-column NAME makes a column a feature."
)
_log = logging.getLogger(__name__)


def from_tables(origin: str, train: Tables, test: Tables, config: Config, how: Reading) -> Dataset:
    train = select_rows(train, config, origin)
    data, rows, test_rows = _Reader(origin, train, test, config, how).read()
    del train, test  # the cells take more room than the examples, which can now have it
    pa.default_memory_pool().release_unused()
    examples, order = sorted_with_order(rows, data.tabular.names)
    return replace(
        data,
        train=examples,
        test=test_rows and in_one_order(test_rows, data.tabular.names),
        row_identities=None if data.tabular.row_identities is None else data.row_identities[order],
    )


class _Reader:
    def __init__(self, origin: str, train: Tables, test: Tables, config: Config, how: Reading) -> None:
        self._origin, self._config, self._keys, self._consent = origin, config, config.data, how.consent
        self._reads_literally, self._declared = how.reads_literally, declared_in(config)
        self._detects = not (self._declared or self._reads_literally)
        keys = config.data
        self._label = None if keys.task == "next_token" else column_name(keys.label_column)
        self._text = keys.text_column and column_name(keys.text_column)
        self._device = column_name(keys.device_column or "device")
        self._time, self._describes = keys.time_column and column_name(keys.time_column), how.describes
        self._obeys_declarations, self._levels = how.obeys_declarations, listed_levels(keys)
        self._categories = [*column_names(keys.categories), *self._levels]
        self._categories += self._declared.categories if self._declared else ()
        self._rules = how.rules
        self._model, self._features = how.model, set(column_names(keys.features))
        # The device's column is a feature only on request. Its values are names, unless a model took them for numbers.
        self._has_site_term = self._obeys_declarations and self._device in self._features
        if self._has_site_term and not how.model:
            self._categories.append(self._device)
        self._guesses = None
        if config.method.name == "newton" and self._obeys_declarations and not (how.describes or how.model):
            self._guesses = Guesses(origin, keys, is_site=how.consent is not None)
        self._names = dict.fromkeys(name for table in train.values() for name in table.columns).keys()
        self._ignored = [*column_names(keys.ignore_columns), *filter(self._is_unwanted, self._names)]
        self._has_foreign_names = bool(self._consent and keys.columns and not self._consent.names_columns)
        for table in train.values() if self._consent else ():
            self._check_header(table)
        self._require_named_columns()

        if self._label and self._obeys_declarations:
            label_column.refuse_censoring_flag(self._label, keys)

        every = [*train.values(), *test.values()]
        self._unread_ids: list[str] = []
        self._value_labels: dict[str, dict[str, str]] = {}
        if self._obeys_declarations:
            every, self._value_labels = with_value_labels(every, self._use, how.model.value_labels if how.model else ())
        every = [self._prepared(table) for table in every]
        self._unlabelled = sum(len(table.cells) for table in (*train.values(), *test.values()))
        self._unlabelled -= sum(len(table.cells) for table in every)
        self._train, self._test = (
            dict(zip(train, every, strict=False)),
            dict(zip(test, every[len(train) :], strict=True)),
        )
        self._every, self._ends = every, np.cumsum([len(table.cells) for table in every])
        self._split = int(self._ends[len(train) - 1])
        self._row_identities = None
        if self._consent:  # of the cells as they are in the file, which no key changes
            pairs = zip(train.values(), every, strict=False)
            kept = [table.take(table.cells.index.isin(prepared.cells.index)) for table, prepared in pairs]
            self._row_identities = row_identities(kept)

    def read(self) -> tuple[Dataset, Unsorted, Unsorted | None]:
        """A data set that lacks only its examples; those to train on; and those to test on."""
        devices = self._devices(self._train), self._devices(self._test) if self._test else None
        found = self._columns()
        if self._guesses:
            self._refuse_many_levels(found, self._guesses)
        group = None if self._reads_literally else self._group(found, devices[0])
        if self._obeys_declarations:
            self._refuse_unused_features(found, group)
        if self._label and self._detects:
            self._refuse_totals(found)
        y, numbers = self._labels(self._label) if self._label else (np.zeros(0), np.array([np.nan]))
        if self._consent and not self._reads_literally:
            self._require_consent(found, y, group)
        if self._text:
            tokens, following = self._texts()
            y = y if self._label else following
            columns, data = list(tokens.T), Dataset(_NO_EXAMPLES, origin=self._origin, text_column=self._text)
        else:
            columns, data = self._raw_columns(found, group)
        ids, group = self._people(columns, y, data, group)
        labels = numbers if np.isfinite(numbers).all() else y

        def unsorted(rows: slice, device: np.ndarray | None) -> Unsorted:
            people = None if ids is None else ids[rows]
            return Unsorted([column[rows] for column in columns], y[rows], device, people, labels[rows])

        data = replace(
            data,
            label_numbers=_of_each_label(y, numbers),
            group_column=_UNNAMED if self._is_forbidden(group) and group != COPIES else group,
            unlabelled=self._unlabelled,
            value_labels={
                name: labels
                for name, labels in self._value_labels.items()
                if name in (self._label, *data.tabular.categories)
            },
            guessed=self._guessed(data, group),
            unread_ids=self._unread_ids,
            event_labels=self._event_labels(),
            row_identities=self._row_identities,
            has_decimal_commas=self._detects and any(table.decimal_marks == {","} for table in self._every),
        )
        test = unsorted(slice(self._split, None), devices[1]) if self._test else None
        return data, unsorted(slice(self._split), devices[0]), test

    def _is_unwanted(self, name: str) -> bool:
        if name in (self._label, self._time, self._text, self._device):
            return False
        is_left_over = self._features and name not in self._features
        return bool(is_left_over or self._is_forbidden(name))

    def _is_forbidden(self, name: str | None) -> bool:
        return bool(name and self._consent and self._consent.forbids(name))

    def _check_header(self, table: Table) -> None:
        """A site's rules go by the columns' names, so the coordinator may not choose those freely."""
        assert self._consent
        if self._has_foreign_names:
            site_header.refuse_renaming(table, self._consent)
        elif self._label and self._label not in ("label", *self._consent.columns) and not self._keys.columns:
            site_header.refuse_row_as_header(table, self._label, self._ignored)

    def _require_named_columns(self) -> None:
        keys = self._keys
        group = [keys.group_column] if keys.group_column not in (None, "none") else []
        named = {"data.ignore_columns": keys.ignore_columns, "data.categories": keys.categories}
        named |= {"data.group_column": group, "data.accept_differences": keys.accept_differences}
        named |= {"data.features": keys.features, "data.time_column": column_names([keys.time_column])}
        named |= {"data.levels": list(self._levels), "data.missing": [] if self._model else columns_named(keys.missing)}
        if self._consent:
            named = {
                key: [name for name in column_names(names) if not self._is_forbidden(name)]
                for key, names in named.items()
            }
            named["policy.toml"] = [*self._consent.forbidden, *self._consent.only]
        if self._consent and self._consent.group_column:
            named["--group-column"] = [self._consent.group_column] * (self._consent.group_column != "none")
            del named["data.group_column"]
        for key, names in named.items():
            if absent := [name for name in column_names(names) if name not in self._names]:
                message = f"{key}: {self._origin} has no column {absent[0]}.{suggest(absent[0], self._names)}"
                if key in ("policy.toml", "--group-column"):  # a site's own rules are not the coordinator's business
                    raise InputError(message)
                raise MissingColumn(message, absent[0], key)
        if column_names(group) == [self._label]:
            raise InputError("data.group_column: is the label's column")
        if self._time and self._time == self._label:
            raise InputError("data.time_column: is the label's column, which must hold the event")
        if self._time in self._categories:
            raise InputError("data.time_column: holds times, and cannot be among the categories")

    def _use(self, name: str) -> Use | None:
        if name in self._ignored:
            return None
        use = use_by_keys(self._config, name, self._categories)
        return use_by_model(self._model, name, use) if self._model else use

    def _prepared(self, table: Table) -> Table:
        if not self._obeys_declarations:
            table = replace(table, levels={})
        if self._reads_literally:
            return table
        if self._obeys_declarations and not self._text:
            entry_errors.refuse_units(table)
        table = with_listed_levels(table, self._levels, self._value_labels)
        for name in self._levels:
            if name in table.cells and name not in self._ignored:
                refuse_unlisted(table, name, table.levels[name].names, codes_for(self._keys.missing, name))
        no_numbers = {*self._ignored, *self._categories, self._device, *filter(identifiers.reason_by_name, self._names)}
        if self._text:
            no_numbers = set(table.columns) - {self._label}
        table = replace(table, unmarked=table.unmarked | no_numbers)
        if self._label is None:
            return table
        label_column.refuse_repeated_header(table, self._label)
        unknown_words = UNKNOWN if self._obeys_declarations else PLAINLY_UNKNOWN
        for name in column_names([self._label, self._time]) if not self._describes else ():
            table = label_column.labelled_rows(table, name, self._keys, unknown_words)
        return table

    def _columns(self) -> dict[str, Feature]:
        """The features, and any other columns that are held back."""
        outcomes = [] if self._describes else [self._label, self._time]
        others = {*outcomes, self._text, *self._ignored, *column_names([self._named_group()])}
        if not self._has_site_term or self._is_forbidden(self._device):
            others.add(self._device)
        names = [] if self._text else [name for name in self._names if name not in others]
        self._require_in_every_table(names)
        found = features.each_column(names, self._ends[-1], self._feature)
        # What the coordinator calls the device's column may be a site's patients.
        exempt = (self._label, self._time, self._text, None if self._consent else self._device)
        for name in (
            name for name in self._names if name not in found and name not in exempt and not self._reads_literally
        ):
            if reason := self._reason_to_hold_back(name):
                found[name] = Feature(left_out=reason)
        return found

    def _named_group(self) -> str | None:
        named = (self._consent and self._consent.group_column) or self._keys.group_column
        return None if named == "none" else named

    def _require_in_every_table(self, names: list[str]) -> None:
        needed = [name for name in names if self._reads_literally or not identifiers.reason_by_name(name)]
        if lacking := [(table, name) for table in self._every for name in needed if name not in table.cells]:
            has = {name: next(table.path for table in self._every if name in table.cells) for _, name in lacking}
            lines = [f"{table.path}: no column {name}, which {has[name]} has." for table, name in lacking]
            advice = "Give every table the same columns, or put that one in data.ignore_columns."
            raise InputError("\n".join([*lines[:10], advice]))
        for table in (table for table in self._every if table.cut_short):
            for name in names:
                table.require_cells(name)

    def _feature(self, name: str) -> Feature:
        tables, missing, consent = self._every, codes_for(self._keys.missing, name), self._consent
        is_declared = name in self._categories
        if self._reads_literally:
            read = literal_cells.read_column(tables, name, is_declared)
            return Feature(read, FREE_TEXT if read.values is None else None)
        if is_declared and consent:
            key = "data.categories" if name in column_names(self._keys.categories) else "privacy.public"
            key = "data.levels" if name in self._levels else "data.features" if name == self._device else key
            consent.require_released(name, key, self._reason_to_hold_back(name))
        if is_declared and any(name not in table.cells for table in tables):
            raise InputError(f"data.categories: some tables have no column {name}")
        if self._declared:
            return features.as_declared(tables, name, missing, self._categories)
        if is_declared:
            return features.as_categories(tables, name, missing)
        if name in (self._label, self._time):
            return (
                Feature(read_column(tables, name, missing))
                if name == self._time
                else features.as_label(tables, name, missing)
            )
        is_released = name in consent.columns if consent else name in self._features or not self._obeys_declarations
        if not is_released and (reason := identifiers.reason_by_name_and_numbers(tables, name)):
            return Feature(left_out=reason)
        feature = features.detected(tables, name, missing)
        is_wanted = name in self._features and self._obeys_declarations and not consent
        if is_wanted and feature.left_out == identifiers.MANY_VALUES:
            read = read_categories(tables, name, missing)
            if read.values is not None and not is_free_text(len(read.categories or ()), len(read.values)):
                return Feature(read)
        if feature.left_out and consent and name in consent.columns:
            return features.as_categories(tables, name, missing)
        if (
            feature.read.values is not None
            and feature.read.categories is None
            and not says_real(self._keys.missing, name)
        ):
            entry_errors.refuse_missing_codes(
                tables, name, feature.read.values, self._keys.missing, self._obeys_declarations
            )
        return feature

    def _reason_to_hold_back(self, name: str) -> str | None:
        if self._declared:
            return identifiers.reason_by_name(name)
        tables = [table for table in self._every if name in table.cells]
        is_checked = self._obeys_declarations or self._consent
        by_numbers = identifiers.reason_by_name_and_numbers(tables, name) if is_checked else None
        return by_numbers or features.reason_to_hold_back(tables, name)

    def _refuse_many_levels(self, found: dict[str, Feature], guesses: Guesses) -> None:
        """A regression must not lose a confounder because its values look like ids."""
        unread = {self._device, *self._ignored, *column_names([self._named_group()])}
        for name, feature in found.items():
            is_guessed = feature.left_out in (identifiers.MANY_VALUES, FREE_TEXT) and name not in unread
            if is_guessed and people.has_repeats(people.person_ids(self._every, name)):
                raise guesses.many_levels(name)

    def _refuse_unused_features(self, found: dict[str, Feature], group: str | None) -> None:
        """Each column in `data.features` is used or refused. With a model, the caller names any that it lacks."""
        if self._model or self._text:
            return
        for name in column_names(self._keys.features):
            reason = "it names people" if name == group else found.get(name, Feature()).left_out
            if not reason or name in self._ignored:
                continue
            if self._consent and name != group:
                self._consent.require_released(name, "data.features", reason)
            line = config_line("data.categories", [*self._keys.categories, name])
            advice = "." if name in column_names([self._named_group()]) else f", or make it a category: {line}"
            raise InputError(f"data.features: {name} is no feature, since {reason}. Take it out{advice}")

    def _guessed(self, data: Dataset, group: str | None) -> str | None:
        if self._guesses:  # which has refused any guess that matters
            return None
        if group and not self._named_group() and not identifiers.names_a_person(group):
            return group
        by_values = (identifiers.MANY_VALUES, FREE_TEXT)
        return next(
            (name for name, reason in data.tabular.left_out.items() if reason in by_values and name != group), None
        )

    def _event_labels(self) -> list[str]:
        if not (self._time and self._label):
            return []
        return sorted({cell for table in self._every for cell in table.distinct(self._label)[1].tolist()})

    def _group(self, found: dict[str, Feature], devices: np.ndarray | None) -> str | None:
        """Only a site's own settings can overrule what its table shows."""
        consent, named = self._consent, next(iter(column_names([self._named_group()])), None)
        self._has_own_group = bool(consent and consent.group_column and named)
        if (consent.group_column if consent else self._keys.group_column) is not None:
            return named
        owners = np.zeros(self._ends[-1], int)
        owners[self._split :] = -1
        if devices is not None and not consent:
            owners[: self._split] = pd.factorize(devices)[0]
        reasons = {name: one.left_out or "" for name, one in found.items() if one.is_held_back}
        ignored, advice = (consent.ignored, _SITES_GROUP_ADVICE) if consent else (self._ignored, _GROUP_ADVICE)
        search = people.Search(self._every, reasons, ignored, owners, advice)
        # The coordinator's keys must not hide a site's people from it, so a site looks at every column.
        if self._obeys_declarations and not (consent or self._declared):
            search = self._without_ignored(search)
        group = search.by_names(named) if self._declared else search.by_values(named)
        if self._guesses and group and group != named and not identifiers.names_a_person(group):
            raise self._guesses.group(group, group in self._ignored)
        self._has_own_group = group is not None and not (self._has_foreign_names or identifiers.names_a_visit(group))
        return group or named

    def _without_ignored(self, search: people.Search) -> people.Search:
        """A column that the user has set aside is the group only if it is named like a person's id."""
        aside = {name for name in search.held_back if name in self._ignored and not identifiers.names_a_person(name)}
        others = {name: reason for name, reason in search.held_back.items() if name not in aside}
        if aside and not any(map(identifiers.names_a_person, others)):
            for name in aside.intersection(search.likely()):
                self._unread_ids.append(name)
                _log.warning(
                    "The column %s has repeats, and is not read. If it names people, add %s.",
                    name,
                    config_line("data.group_column", name),
                )
        return search._replace(held_back=others)

    def _raw_columns(self, found: dict[str, Feature], group: str | None) -> tuple[list[np.ndarray], Dataset]:
        """Return those of all the tables, and a data set that lacks only its examples."""
        reads = {name: one.read for name, one in found.items() if not one.left_out and name != group}
        unsaid = (self._device, *self._ignored)
        left_out = {name: one.left_out for name, one in found.items() if one.left_out and name not in unsaid}
        if not reads:
            raise no_features(self._origin, left_out)
        return [read.values for read in reads.values() if read.values is not None], Dataset(
            _NO_EXAMPLES,
            origin=self._origin,
            columns=list(reads),
            categories={name: read.categories for name, read in reads.items() if read.categories is not None},
            spellings={name: read.spellings for name, read in reads.items() if read.spellings is not None},
            levels={name: read.levels for name, read in reads.items() if read.levels},
            units={name: read.unit for name, read in reads.items() if read.unit},
            left_out=left_out,
        )

    def _texts(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the tokens, and those that follow them."""
        model, length = self._config.model.pretrained, self._keys.max_tokens
        if not model:
            raise InputError(
                "data.text_column: in a table, needs model.pretrained. Any other model takes .txt or .jsonl."
            )
        texts = [text for table in self._every for text in texts_in(table, self._text or "")]
        if self._label or self._reads_literally:
            x = tokenise(model, texts, length, self._rules)
            return x, next_tokens(x)
        return with_next_tokens(model, texts, length, self._rules)

    def _refuse_totals(self, found: dict[str, Feature]) -> None:
        reads = {name: one.read for name, one in found.items() if one.read.categories is None}
        for table, end in zip(self._every, self._ends, strict=True):
            rows = slice(end - len(table.cells), end)
            numbers = {name: read.values[rows] for name, read in reads.items() if read.values is not None}
            entry_errors.refuse_totals(table, numbers | {"": table.parse_numbers(self._label or "").values})

    def _labels(self, label: str) -> tuple[np.ndarray, np.ndarray]:
        if self._reads_literally:
            numbers = [literal_cells.parse_numbers(table, label) for table in self._every]
            return np.concatenate([table.text(label) for table in self._every]), np.concatenate(numbers)
        if self._time:
            y = np.concatenate(
                [
                    label_column.read_times(table, label, self._time, self._keys, self._obeys_declarations)
                    for table in self._every
                ]
            )
            return (np.column_stack([np.nan_to_num(y), np.isfinite(y)]) if self._describes else y), y
        if self._describes:
            return np.zeros(self._ends[-1]), np.zeros(self._ends[-1])
        is_declared = bool(self._declared and self._consent)
        return label_column.read_labels(self._every, label, self._keys, not is_declared, self._obeys_declarations)

    def _require_consent(self, found: dict[str, Feature], y: np.ndarray, group: str | None) -> None:
        assert self._consent
        consent, label = self._consent, self._label
        plain = [] if self._has_foreign_names else ["label"]  # which the site itself has called so
        named = {"data.label_column": label, "data.time_column": self._time, "data.text_column": self._text}
        for key, name in named.items():
            if name and name not in plain:
                reason = "it names the site's people" if name == group else self._reason_to_hold_back(name)
                consent.require_released(name, key, reason)
        if self._declared or self._has_own_group:
            return
        listed = {} if self._describes else listed_in(self._config)  # a description tells the unlisted too
        for name, (read, _) in found.items():
            if read.values is not None and read.categories is not None and name not in listed:
                consent.require_few_values(self._origin, name, read.values)
        if y.dtype.kind == "U" and label and label not in (*plain, *listed) and not consent.classes:
            consent.require_few_values(self._origin, label, pd.factorize(y)[0].astype(float))

    def _people(
        self, columns: list[np.ndarray], y: np.ndarray, data: Dataset, group: str | None
    ) -> tuple[np.ndarray | None, str | None]:
        """Each row's person, and what shows that."""
        are_independent = (self._consent.group_column if self._consent else self._keys.group_column) == "none"
        if self._reads_literally or are_independent or (self._declared and not group):
            return None, None
        named = dict(zip(data.tabular.names or (), columns, strict=False))
        if len(self._every) == 1 and not group and not (named and may_have_copies(named, data.tabular.categories)):
            return None, None
        inputs = (
            hashes_by_columns(named, data.tabular.categories) if named else row_hashes(np.stack(columns, 1), None, {})
        )
        if len(self._every) > 1:
            rows = inputs if y.ndim > 1 else scrambled(inputs, value_hashes(y))
            refuse_copied_files([table.path for table in self._every], np.split(rows, self._ends[:-1]))
        if group:
            ids = people.person_ids(self._every, group)
            if self._test:
                people.refuse_people_in_both(self._every, group, ids, self._split)
            return np.where(ids == people.NOBODY, inputs, ids), group
        if named and has_copies(columns, inputs[: self._split]):
            is_settled = self._keys.group_column == "none"
            if self._guesses and not (is_settled or people.each_row_is_a_person(self._every, self._names)):
                whole = scrambled(inputs, value_hashes(y))[: self._split]  # a copy has the same outcome too
                if has_copies(columns, whole):
                    raise self._guesses.copies(self._split - len(np.unique(whole)))
            return inputs, COPIES
        return None, None

    def _devices(self, tables: Tables) -> np.ndarray | None:
        """A file's name is its device's, unless `data.device_column` says otherwise."""
        column = self._device
        if None in tables or self._keys.device_column:
            has_all = all(column in table.cells for table in tables.values())
            return np.concatenate([table.text(column) for table in tables.values()]) if has_all else None
        for table in tables.values() if not self._reads_literally and column not in self._ignored else ():
            if column in table.cells and table.cells[column].nunique() > 1:
                raise InputError(
                    f"{table.path}: its column {column} has several values, but the file is one device. Rename it if "
                    "it is a feature, set data.device_column if it names the devices, or put it in data.ignore_columns."
                )
        return np.repeat(np.array(list(tables), str), [len(table.cells) for table in tables.values()])


def _of_each_label(y: np.ndarray, numbers: np.ndarray) -> dict[str, float]:
    """For labels that are written as text, and all are numbers."""
    if y.dtype.kind != "U" or not np.isfinite(numbers).all():
        return {}
    labels, firsts = np.unique(y, return_index=True)
    return dict(zip(labels.tolist(), numbers[firsts].tolist(), strict=True))
