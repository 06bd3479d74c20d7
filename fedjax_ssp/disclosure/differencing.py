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

from fedjax_ssp.data.dataset import Dataset
from fedjax_ssp.data.hashing import hashes_of, occurrence_numbers, scrambled, value_hashes
from fedjax_ssp.data.tables.row_identity import number_bits
from fedjax_ssp.errors import InputError
from fedjax_ssp.inputs.text import printable
from fedjax_ssp.net.trust.certificates import private_folder, write_private
from fedjax_ssp.storage.folder import writing

_BUCKETS = 4096
_MAX_CHOICES = 20_000  # of small cells that are tried together
_ALMOST_ONE = 1 - 1e-6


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


def footprint_of(data: Dataset, groups: Sequence[np.ndarray], label: str, secret: bytes) -> Footprint:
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
    if label not in hashes:
        y = data.train.y
        has_value[label] = np.ones(len(y), bool)
        hashes[label] = value_hashes(y) if y.dtype.kind == "U" else number_bits(y.astype(float))

    in_group = np.zeros((len(groups), len(rows)), bool)
    for members, places in zip(in_group, groups, strict=True):
        members[places] = True
    buckets = [
        np.bincount((scrambled(key, cells) % _BUCKETS).astype(int), minlength=_BUCKETS) for cells in hashes.values()
    ]
    return Footprint(rows, people, in_group, np.array([*hashes]), np.array([*has_value.values()]), np.array(buckets))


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
        """Return a sentence for the officer, if this study and the earlier ones would single out a few people."""
        earlier = [] if self._path(new).exists() else [*map(_read, sorted(self._folder.glob("*.npz")))]
        if not earlier:
            return []
        places = _Rows([*earlier, new])
        exposed = []
        for column in new.columns.tolist():
            with_column = [study for study in earlier if column in study.columns]
            has_changed = any(_differs_by_a_few(study, new, column, min_cell_size) for study in with_column)
            if has_changed or (with_column and places.singles_out(with_column, new, column, min_cell_size)):
                exposed.append(column)
        if not exposed:
            return []
        return [
            f"This study and earlier ones differ by 1 to {min_cell_size - 1} people or rows, for example because the "
            "table has changed, or because rows with a missing value are left out. Subtracting one answer from another "
            f"could reveal their values of {printable(', '.join(exposed))}."
        ]

    def _path(self, footprint: Footprint) -> Path:
        """Return the file for a footprint, which is named by its content."""
        digest = hashlib.sha256()
        for array in footprint:
            digest.update(np.ascontiguousarray(array).tobytes())
        return self._folder / f"{digest.hexdigest()[:32]}.npz"


class _Rows:
    """All the rows of some studies, each once."""

    def __init__(self, studies: Sequence[Footprint]) -> None:
        rows, firsts = np.unique(np.concatenate([study.rows for study in studies]), return_index=True)
        people = np.concatenate([study.people for study in studies])[firsts]
        self._person = np.unique(people, return_inverse=True)[1]
        self._places = {id(study): np.searchsorted(rows, study.rows) for study in studies}
        self._found: dict[bytes, bool] = {}  # most columns have the same sets of rows

    def singles_out(self, earlier: Sequence[Footprint], new: Footprint, column: str, min_cell_size: int) -> bool:
        """Return whether the new study's sums of a column let a sum over a few people be worked out."""
        before = self._sets(earlier, column)
        after = before | self._sets([new], column)
        if len(after) == len(before):
            return False
        name = b"".join([*before, b"and", *after])
        if name not in self._found:
            exposed_before = self._exposure([*before.values()], min_cell_size)
            self._found[name] = self._exposure([*after.values()], min_cell_size) > exposed_before
        return self._found[name]

    def _sets(self, studies: Sequence[Footprint], column: str) -> dict[bytes, np.ndarray]:
        """Return the different sets of rows over which the studies sum a column."""
        sets = {}
        for study in studies:
            for members in study.groups & study.has_value[study.columns.tolist().index(column)]:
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


def _differs_by_a_few(earlier: Footprint, new: Footprint, column: str, min_cell_size: int) -> bool:
    """Return whether 1 to K - 1 of a column's values have been added, removed or changed between two studies."""
    before, after = (study.buckets[study.columns.tolist().index(column)] for study in (earlier, new))
    added, removed = (after - before).clip(min=0).sum(), (before - after).clip(min=0).sum()
    return bool(0 < max(added, removed) < min_cell_size)


def _read(path: Path) -> Footprint:
    try:
        with np.load(path) as saved:
            return Footprint(**saved)
    except (OSError, EOFError, ValueError, TypeError, zipfile.BadZipFile, zlib.error) as error:
        raise DamagedHistory(f"{path}: damaged. Restore it, or delete it to forget that study.") from error
