"""Which rows are one person's."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from fedjax_ssp.data.checks import identifiers
from fedjax_ssp.data.tables.formats import Table
from fedjax_ssp.data.tables.formats.table import require_in_all
from fedjax_ssp.data.tables.spelling import MISSING
from fedjax_ssp.errors import InputError

NOBODY = 0  # in place of an id's hash, for an empty cell
_FEWEST_PEOPLE, _MOST_ROWS_EACH = 20, 50
_VAGUE = ("id", "pid", "eid")  # these may number rows


class Search(NamedTuple):
    """For the column that names people."""

    tables: Sequence[Table]
    held_back: Mapping[str, str]  # with the reason
    ignored: Collection[str]  # by the user, who need not be asked about these again
    devices: np.ndarray  # each row's, as a number; -1 in a test table
    advice: str

    def by_values(self, proposed: str | None = None) -> str | None:
        """A `proposed` column is taken only if it joins all the rows that the tables' own choice would."""
        repeated = self._with_repeats()
        fit = [name for name, ids in repeated.items() if name == proposed or _may_be_people(ids)]
        group = max(fit, key=lambda name: self._rank(name, repeated), default=None)
        for name, ids in repeated.items():
            is_flag = len(np.unique(ids[ids != NOBODY])) <= 2  # such as `person`, for a crime against one
            is_settled = name in self.ignored and (is_flag or not identifiers.names_a_person(name))
            if is_settled or self.held_back[name] == identifiers.NAMED_LIKE_A_ROW_NUMBER:
                continue
            if group is None:
                raise self._refusal(
                    f"the column {name} has repeats, and is no feature since {self.held_back[name]}. "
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
        """For where nothing may be read from the values."""
        ids = [name for name, reason in self.held_back.items() if reason == identifiers.NAMED_LIKE_AN_ID]
        people = [name for name in ids if identifiers.names_a_person(name) and name != "id"]
        unsure = people or [name for name in ids if name == "id" or name not in self.ignored]
        if len(people) == 1 or unsure in ([], ["id"]) or unsure == [proposed]:
            return next(iter(unsure), None)
        raise self._refusal(f"no value may be looked at, so only names can show whether {unsure[0]} names people")

    def _with_repeats(self) -> dict[str, np.ndarray]:
        repeated = {}
        for name in (name for name, reason in self.held_back.items() if reason != identifiers.DATES):
            if self._has_no_repeats(name):
                continue
            ids = person_ids(self.tables, name)
            if has_repeats(ids) and not self._is_constant(ids):
                repeated[name] = ids
        named = (name for name in self.held_back if identifiers.names_a_person(name) and name not in _VAGUE)
        if any(name not in repeated and self._has_no_repeats(name) for name in named):  # each row is someone else's
            return {name: ids for name, ids in repeated.items() if self.held_back[name] != identifiers.MANY_VALUES}
        return repeated

    def _has_no_repeats(self, name: str) -> bool:
        """Each file may number its own rows."""
        tables = [table for table in self.tables if name in table.cells]
        if any(table.has_repeats(name) for table in tables):
            return False
        if len(tables) == 1 or self.held_back[name] == identifiers.NAMED_LIKE_A_ROW_NUMBER:
            return True
        numbers = [pd.to_numeric(table.cells[name].str.extract(r"(\d+)\s*$")[0]) for table in tables]
        return all(one.notna().all() and one.max() - one.min() + 1 == len(one) for one in numbers)

    def _is_constant(self, ids: np.ndarray) -> bool:
        """On each device, as a hospital's id is."""
        return _lies_within(self.devices + 1, ids)

    def _rank(self, name: str, repeated: Mapping[str, np.ndarray]) -> tuple[bool, bool, int, bool, str]:
        """The finest wins, but a patient's visits do not make several people."""
        is_row_number = self.held_back[name] == identifiers.NAMED_LIKE_A_ROW_NUMBER
        people = len(pd.unique(repeated[name]))
        return not is_row_number, not identifiers.names_a_visit(name), people, identifiers.names_a_person(name), name

    def _refusal(self, problem: str) -> InputError:
        return InputError(f"{self.tables[0].path}: {problem}. {self.advice}")


def person_ids(tables: Sequence[Table], name: str) -> np.ndarray:
    """A hash for each row. `P-7` and `p-7` are one person, and so are `7` and `7.0`."""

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


def refuse_people_in_both(tables: Sequence[Table], name: str, ids: np.ndarray, training_rows: int) -> None:
    is_shared = np.isin(ids, ids[:training_rows]) & (ids != NOBODY) & (np.arange(len(ids)) >= training_rows)
    advice = (
        ". Keep each person's rows in one of the two. If equal ids are different people there, number them apart, "
        'or set data.group_column to "none".'
    )
    require_in_all(tables, ~is_shared, name, "must name nobody who is in the training data", advice)


def _may_be_people(ids: np.ndarray) -> bool:
    rows = pd.Series(ids[ids != NOBODY]).value_counts()
    return len(rows) >= _FEWEST_PEOPLE and rows.median() <= _MOST_ROWS_EACH


def _lies_within(fine: np.ndarray, coarse: np.ndarray) -> bool:
    """Whether rows that share a `fine` id always share a `coarse` one."""
    given = (fine != NOBODY) & (coarse != NOBODY)
    return not pd.DataFrame({"fine": fine[given], "coarse": coarse[given]}).drop_duplicates().fine.duplicated().any()
