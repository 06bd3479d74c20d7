"""Finds out whether a new study, taken with the earlier ones, would single out 1 to K - 1 people.

A mean over everybody and a mean over all but one person give that person's value. So a site keeps, under its own key,
hashes of the rows behind each answer. They stay at the site.
"""

import hashlib
import hmac
import io
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fedjax_ssp.config import Config
from fedjax_ssp.data.dataset import Dataset
from fedjax_ssp.data.hashing import hashes_of, occurrence_numbers, scrambled, value_hashes
from fedjax_ssp.data.tables.row_identity import number_bits
from fedjax_ssp.errors import InputError
from fedjax_ssp.inputs.text import column_name, printable
from fedjax_ssp.net.trust.certificates import private_folder, write_private
from fedjax_ssp.storage.folder import writing

_BUCKETS = 4096
_MAX_CHOICES = 20_000  # of small cells that are tried together
_ALMOST_ONE = 1 - 1e-6
_Sets = dict[bytes, np.ndarray]  # masks of rows, by their hashes


class DamagedHistory(InputError):
    """A site's history cannot be read, so the site cannot tell what a new study would reveal."""


class Footprint(NamedTuple):
    """The rows behind the answers of one study."""

    rows: np.ndarray  # a keyed hash of each
    people: np.ndarray  # a keyed hash of each row's person
    groups: np.ndarray  # for each set of rows that is summed over, whether each row is in it
    columns: np.ndarray  # the names of those that are summed
    has_value: np.ndarray  # for each column, whether each row has a value
    # For each column, how many of its values fall into each bucket of a keyed hash. This shows a few changed values
    # even where no row can be recognised, as when a column has been added to the table.
    buckets: np.ndarray
    # The same for each value hashed with its row. This shows a column that is another one but for a few people.
    row_buckets: np.ndarray = np.zeros((0, _BUCKETS), int)
    derived: np.ndarray = np.array([], str)  # the columns that an expression has computed
    is_filtered: np.ndarray = np.array(False)
    drops_rows: np.ndarray = np.array(False)  # whether the first set is only summarised, and the second is fitted

    @property
    def name(self) -> str:
        """A hash of the content. Later fields count only with expressions, so that stored names still match."""
        has_expressions = self.is_filtered or len(self.derived)
        return _digest(self if has_expressions else self[: self._fields.index("row_buckets")])

    @property
    def name_of_rows(self) -> str:
        """A hash of the first set of rows, in any order. With the config, it settles the other sets."""
        return _digest([np.sort(self.rows[self.groups[0]])])


def footprint_of(data: Dataset, groups: Sequence[np.ndarray], config: Config, secret: bytes) -> Footprint:
    """Return the footprint of a study that sums each column over each of the `groups`, which are places of rows."""
    assert data.tabular.row_identities is not None
    key = int.from_bytes(hmac.digest(secret, b"differencing", "sha256")[:8])
    rows = scrambled(key, data.tabular.row_identities, occurrence_numbers(data.tabular.row_identities))
    people = rows if data.train.group is None else scrambled(key, data.train.group)

    hashes, has_value = {}, {}
    for name, values in zip(data.tabular.names or (), data.train.x.T, strict=True):
        has_value[name] = ~np.isnan(values)
        given = values[has_value[name]]
        if name in data.tabular.categories:
            hashes[name] = hashes_of(level.encode() for level in data.tabular.categories[name])[given.astype(int)]
        else:
            hashes[name] = number_bits(given)
    if (label := column_name(config.data.label_column)) not in hashes:
        y = data.train.y
        has_value[label] = np.ones(len(y), bool)
        hashes[label] = value_hashes(y) if y.dtype.kind == "U" else number_bits(y.astype(float))

    in_group = np.zeros((len(groups), len(rows)), bool)
    for members, places in zip(in_group, groups, strict=True):
        members[places] = True
    return Footprint(
        rows,
        people,
        in_group,
        columns=np.array([*hashes]),
        has_value=np.array([*has_value.values()]),
        buckets=np.array([_bucket_counts(scrambled(key, cells)) for cells in hashes.values()]),
        row_buckets=np.array([_bucket_counts(scrambled(rows[has_value[name]], hashes[name])) for name in hashes]),
        derived=np.array([name for name in config.expressions.variables if name in hashes], str),
        is_filtered=np.array(bool(config.data.where or config.data.test_where)),
    )


def differences(
    new: Footprint, earlier: Sequence[Footprint], min_cell_size: int, studies: str = "This study and earlier ones"
) -> list[str]:
    """Return sentences for the officer, if a new study and the earlier ones would single out a few people."""
    if any(study.name == new.name for study in earlier):
        return []
    few = f"1 to {min_cell_size - 1} people or rows"
    sentences = []
    if earlier:
        places = _Rows([*earlier, new])
        exposed = [
            column for column in new.columns.tolist() if _is_exposed(column, new, earlier, places, min_cell_size)
        ]
        has_filter = any(study.is_filtered for study in (*earlier, new))
        causes = "a filter leaves them out, or the table has changed" if has_filter else "the table has changed"
        causes += ", or because rows with a missing value are left out"
        why = f"{studies} differ by {few}, for example because {causes}."
        if exposed:
            revealed = printable(", ".join(exposed))
            sentences.append(f"{why} Subtracting one answer from another could reveal their values of {revealed}.")
        elif has_filter and places.singles_out(earlier, new, None, min_cell_size):
            sentences.append(f"{why} Subtracting one count from another could reveal that they meet the filter.")
    for column, other in _near_copies(new, earlier, min_cell_size):
        sentences.append(
            f"The variables {printable(column)} and {printable(other)} are the same but for {few}. Subtracting one "
            "answer from another could reveal their values."
        )
    return sentences


class History:
    """The footprints of the studies that a site has answered, a file each."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def add(self, footprint: Footprint) -> None:
        """Store a study's footprint, unless an equal one is stored already."""
        if (path := self._path(footprint)).exists():
            return
        content = io.BytesIO()
        np.savez_compressed(content, **footprint._asdict())
        private_folder(self._folder)
        with writing(path):
            write_private(path, content.getvalue())

    def concerns(self, new: Footprint, min_cell_size: int) -> list[str]:
        """Return sentences for the officer, if this study and the earlier ones would single out a few people."""
        return [] if self._path(new).exists() else differences(new, self.footprints(), min_cell_size)

    def names(self) -> list[str]:
        return sorted(path.stem for path in self._folder.glob("*.npz"))

    def footprints(self) -> list[Footprint]:
        return [_read(self._folder / f"{name}.npz") for name in self.names()]

    def _path(self, footprint: Footprint) -> Path:
        return self._folder / f"{footprint.name}.npz"


class _Rows:
    """All the rows of some studies, each once."""

    def __init__(self, studies: Sequence[Footprint]) -> None:
        rows, firsts = np.unique(np.concatenate([study.rows for study in studies]), return_index=True)
        people = np.concatenate([study.people for study in studies])[firsts]
        self._person = np.unique(people, return_inverse=True)[1]
        self._places = {id(study): np.searchsorted(rows, study.rows) for study in studies}
        self._found: dict[bytes, bool] = {}  # most columns have the same sets of rows

    def singles_out(self, earlier: Sequence[Footprint], new: Footprint, column: str | None, min_cell_size: int) -> bool:
        """Return whether the new study's sums of a column, or else its counts, give a sum over a few people."""
        # A fit's summary has rounded means of the rows that it drops too. That must not excuse exact sums over them.
        return any(
            self._adds_exposure(self._sets(earlier, column, skip), self._sets([new], column, skip), min_cell_size)
            for skip in (False, True)
        )

    def _adds_exposure(self, before: _Sets, new: _Sets, min_cell_size: int) -> bool:
        after = before | new
        if len(after) == len(before):
            return False
        name = b"".join([*before, b"and", *after])
        if name not in self._found:
            exposed_before = self._exposure([*before.values()], min_cell_size)
            self._found[name] = self._exposure([*after.values()], min_cell_size) > exposed_before
        return self._found[name]

    def _sets(self, studies: Sequence[Footprint], column: str | None, skips_summaries: bool) -> _Sets:
        """Return the different sets of rows over which the studies sum a column."""
        sets = {}
        for study in studies:
            has_value = True if column is None else study.has_value[study.columns.tolist().index(column)]
            for members in study.groups[int(skips_summaries and study.drops_rows) :] & has_value:
                mask = np.zeros(len(self._person), bool)
                mask[self._places[id(study)]] = members
                sets[hashlib.sha256(mask.data).digest()] = mask
        return sets

    def _exposure(self, sets: list[np.ndarray], min_cell_size: int) -> int:
        """Return how many independent sums over small cells follow from sums over these sets, or 0 if none can.

        Rows that are in just the same sets form a cell. If the small cells raise the rank of the table of cells and
        sets, some combination of the sums has only small cells in it. That counts only if it can be about fewer than K
        people, which rules out the chance overlaps of random test splits.
        """
        signatures = np.zeros(len(self._person), np.uint64)
        for number, members in enumerate(sets):
            signatures += scrambled(number) * members
        _, firsts, cell, rows = np.unique(signatures, return_index=True, return_inverse=True, return_counts=True)
        table = np.column_stack([members[firsts] for members in sets]).astype(float)
        cell_of_pair, person_of_pair = np.divmod(np.unique(cell * len(cell) + self._person), len(cell))
        is_large = np.bincount(cell_of_pair) >= min_cell_size
        rank_of_large = np.linalg.matrix_rank(table[is_large]) if is_large.any() else 0
        if not (exposure := int(np.linalg.matrix_rank(table) - rank_of_large)):
            return 0

        # A combination lies within some cells just if their block of the hat matrix has the eigenvalue 1.
        inverse = np.linalg.pinv((table.T * rows) @ table, 1e-10, hermitian=True)
        leverages = ((table @ inverse) * table).sum(axis=1) * ~is_large
        of_each_person = np.bincount(self._person, leverages[cell])
        if np.sort(of_each_person)[::-1][: min_cell_size - 1].sum() < _ALMOST_ONE:  # which bounds that eigenvalue
            return 0
        people = {
            small: frozenset(person_of_pair[cell_of_pair == small].tolist())
            for small in np.flatnonzero(~is_large).tolist()
        }
        weighted = table * np.sqrt(rows)[:, None]
        for tried, cells in enumerate(_choices(list(people.items()), min_cell_size)):
            block = weighted[cells] @ inverse @ weighted[cells].T
            if tried >= _MAX_CHOICES or np.linalg.eigvalsh(block)[-1] >= _ALMOST_ONE:  # in doubt, the officer decides
                return exposure
        return 0


def _choices(
    cells: list[tuple[int, frozenset[int]]], min_cell_size: int, chosen: frozenset[int] = frozenset()
) -> Iterator[list[int]]:
    """Yield each choice of cells that, with the people already `chosen`, has fewer than K people."""
    for place, (cell, people) in enumerate(cells):
        if len(together := chosen | people) < min_cell_size:
            yield [cell]
            yield from ([cell, *more] for more in _choices(cells[place + 1 :], min_cell_size, together))


def _is_exposed(column: str, new: Footprint, earlier: Sequence[Footprint], places: _Rows, min_cell_size: int) -> bool:
    """Return whether a few people's values of a column follow from the studies that sum it."""
    with_column = [study for study in earlier if column in study.columns]
    for study in with_column:
        before, after = (each.buckets[each.columns.tolist().index(column)] for each in (study, new))
        if _differ_by_a_few(before, after, min_cell_size):
            return True
    return bool(with_column) and places.singles_out(with_column, new, column, min_cell_size)


def _near_copies(new: Footprint, earlier: Sequence[Footprint], min_cell_size: int) -> list[tuple[str, str]]:
    """Return the pairs of columns, at least one of them derived, that differ in the values of 1 to K - 1 rows."""
    pairs: dict[frozenset[str], tuple[str, str]] = {}
    for study in (*earlier, new):
        others = study.columns[: len(study.row_buckets)]  # which the footprints of earlier releases lack
        is_derived = np.isin(others, study.derived)
        for column, counts in zip(new.columns.tolist(), new.row_buckets, strict=True):
            compared = (others != column) & (is_derived | (column in new.derived))
            is_near = _differ_by_a_few(study.row_buckets[compared], counts, min_cell_size)
            for other in others[compared][is_near].tolist():
                pairs.setdefault(frozenset([column, other]), (column, other))
    return list(pairs.values())


def _differ_by_a_few(before: np.ndarray, after: np.ndarray, min_cell_size: int) -> np.ndarray:
    """Return whether 1 to K - 1 values have been added, removed or changed between counts by bucket."""
    changed = np.maximum((after - before).clip(min=0).sum(axis=-1), (before - after).clip(min=0).sum(axis=-1))
    return (changed > 0) & (changed < min_cell_size)


def _bucket_counts(hashes: np.ndarray) -> np.ndarray:
    return np.bincount((hashes % _BUCKETS).astype(int), minlength=_BUCKETS)


def _digest(arrays: Sequence[np.ndarray]) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(np.ascontiguousarray(array).tobytes())
    return digest.hexdigest()[:32]


def _read(path: Path) -> Footprint:
    try:
        with np.load(path) as saved:
            return Footprint(**saved)
    except (OSError, EOFError, ValueError, TypeError, zipfile.BadZipFile, zlib.error) as error:
        raise DamagedHistory(f"{path}: damaged. Restore it, or delete it to forget that study.") from error
