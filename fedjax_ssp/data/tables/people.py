"""Compares columns of ids, to find the one whose equal values are one person."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from fedjax_ssp.data.checks import identifiers
from fedjax_ssp.data.tables.formats import Table
from fedjax_ssp.data.tables.spelling import MISSING
from fedjax_ssp.errors import InputError

NOBODY = 0  # in place of an id's hash, for an empty cell
_MIN_PEOPLE = 20
_MAX_ROWS_EACH = 50
_VAGUE = ("id", "pid", "eid")  # these may number rows


class GroupSearch(NamedTuple):
    """The search among the identifier columns for the group column."""

    tables: Sequence[Table]
    reasons: Mapping[str, str]  # the identifier columns, with why each is one
    ignored: Collection[str]  # by the user, who need not be asked about these again
    devices: np.ndarray  # each row's, as a number; -1 in a test table
    advice: str  # how the user settles a doubt

    def by_values(self, proposed: str | None = None) -> str | None:
        """Return the column whose repeats look like people, and refuse tables that leave a doubt.

        A `proposed` column is taken only if it joins all the rows that the tables' own choice would.
        """
        repeated = self._with_repeats()
        fit = [name for name, ids in repeated.items() if name == proposed or _may_be_people(ids)]
        group = max(fit, key=lambda name: self._rank(name, repeated), default=None)
        for name, ids in repeated.items():
            is_flag = len(np.unique(ids[ids != NOBODY])) <= 2  # such as `person`, for a crime against one
            is_settled = name in self.ignored and (is_flag or not identifiers.names_a_person(name))
            if is_settled or self.reasons[name] == identifiers.NAMED_LIKE_A_ROW_NUMBER:
                continue
            if group is None:
                raise self._refusal(
                    f"the column {name} has repeats, and is no feature since {self.reasons[name]}. "
                    "It has too few values, or too many rows for each, to be taken for people"
                )
            if identifiers.names_a_person(name) and name not in fit and _lies_within(repeated[group], ids):
                raise self._refusal(f"the column {name} seems to name people, but has too few values to be sure")
            if not (_lies_within(repeated[group], ids) or _lies_within(ids, repeated[group])):
                raise self._refusal(f"either of the columns {group} and {name} could name people, and they cross")
        if group and proposed and _lies_within(repeated[group], person_ids(self.tables, proposed)):
            return proposed
        return group

    def likely(self) -> list[str]:
        """Return the columns whose repeats look like those of people's ids."""
        return [name for name, ids in self._with_repeats().items() if _may_be_people(ids)]

    def by_names(self, proposed: str | None = None) -> str | None:
        """Return the column that is named like a person's id, where nothing may be detected from the values."""
        ids = [name for name, reason in self.reasons.items() if reason == identifiers.NAMED_LIKE_AN_ID]
        people = [name for name in ids if identifiers.names_a_person(name) and name != "id"]
        unsure = people or [name for name in ids if name == "id" or name not in self.ignored]
        if len(people) == 1 or unsure in ([], ["id"]) or unsure == [proposed]:
            return next(iter(unsure), None)
        raise self._refusal(f"no value may be looked at, so only names can show whether {unsure[0]} names people")

    def _with_repeats(self) -> dict[str, np.ndarray]:
        """Return the ids in each identifier column that repeats within a device."""
        repeated = {}
        for name, reason in self.reasons.items():
            if reason == identifiers.DATES or self._has_no_repeats(name):
                continue
            ids = person_ids(self.tables, name)
            if has_repeats(ids) and not self._is_constant(ids):
                repeated[name] = ids
        named = (name for name in self.reasons if identifiers.names_a_person(name) and name not in _VAGUE)
        if any(name not in repeated and self._has_no_repeats(name) for name in named):  # each row is someone else's
            return {name: ids for name, ids in repeated.items() if self.reasons[name] != identifiers.MANY_VALUES}
        return repeated

    def _has_no_repeats(self, name: str) -> bool:
        """Return whether each row has an id of its own. Each file may number its own rows from the start."""
        tables = [table for table in self.tables if name in table.cells]
        if any(table.has_repeats(name) for table in tables):
            return False
        if len(tables) == 1 or self.reasons[name] == identifiers.NAMED_LIKE_A_ROW_NUMBER:
            return True
        numbers = [pd.to_numeric(table.cells[name].str.extract(r"(\d+)\s*$")[0]) for table in tables]
        return all(part.notna().all() and part.max() - part.min() + 1 == len(part) for part in numbers)

    def _is_constant(self, ids: np.ndarray) -> bool:
        """Return whether the ids are constant on each device, as a hospital's id is."""
        return _lies_within(self.devices + 1, ids)

    def _rank(self, name: str, repeated: Mapping[str, np.ndarray]) -> tuple[bool, bool, int, bool, str]:
        """Return a sort key by which the finest grouping wins, though a patient's visits are not several people."""
        is_row_number = self.reasons[name] == identifiers.NAMED_LIKE_A_ROW_NUMBER
        people = len(pd.unique(repeated[name]))
        return not is_row_number, not identifiers.names_a_visit(name), people, identifiers.names_a_person(name), name

    def _refusal(self, problem: str) -> InputError:
        return InputError(f"{self.tables[0].path}: {problem}. {self.advice}")


def person_ids(tables: Sequence[Table], name: str) -> np.ndarray:
    """Return a hash of each row's id. `P-7` and `p-7` are one person, and so are `7` and `7.0`."""

    def hashes(table: Table) -> np.ndarray:
        if name not in table.cells:
            return np.full(len(table.cells), NOBODY, np.uint64)
        places, cells = table.distinct(name)
        words = cells.str.lower().str.removesuffix(".0")
        hashed = pd.util.hash_array(words.to_numpy(object), categorize=False)
        return np.where(words.isin(MISSING), np.uint64(NOBODY), hashed)[places]

    return np.concatenate([hashes(table) for table in tables])


def each_row_is_a_person(tables: Sequence[Table], names: Collection[str]) -> bool:
    """Return whether one of these columns is named like a person's id, and has another value in every row."""
    named = (name for name in names if identifiers.names_a_person(name) and name not in _VAGUE)
    return any(len(np.unique(ids)) == len(ids) for ids in (person_ids(tables, name) for name in named))


def has_repeats(ids: np.ndarray) -> bool:
    return bool(pd.Series(ids[ids != NOBODY]).duplicated().any())


def _may_be_people(ids: np.ndarray) -> bool:
    rows = pd.Series(ids[ids != NOBODY]).value_counts()
    return len(rows) >= _MIN_PEOPLE and rows.median() <= _MAX_ROWS_EACH


def _lies_within(fine: np.ndarray, coarse: np.ndarray) -> bool:
    """Return whether rows that share a `fine` id always share a `coarse` one."""
    given = (fine != NOBODY) & (coarse != NOBODY)
    return not pd.DataFrame({"fine": fine[given], "coarse": coarse[given]}).drop_duplicates().fine.duplicated().any()
