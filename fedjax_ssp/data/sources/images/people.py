"""Which images must stay on one side of a split: copies of a file, and the files of one person."""

import logging
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fedjax_ssp.config import Config
from fedjax_ssp.data.sources.images.names import people_in_names, stated_person
from fedjax_ssp.data.tables.consent import Consent
from fedjax_ssp.data.tables.schema.public import declared_in
from fedjax_ssp.errors import InputError

FILE_NAMES = "the ids in the file names"  # reported in place of a group column
_IF_INDEPENDENT = 'set data.group_column = "none" (at a site, --group-column none)'
_MAX_PEOPLE_WITH_A_COPY = 2
_log = logging.getLogger(__name__)


class ImageFiles(NamedTuple):
    """The training or the test split of a folder of images."""

    paths: list[Path]  # CLASS/NAME or DEVICE/CLASS/NAME
    digests: list[str]
    root: Path


def find_people(
    train: ImageFiles, test: ImageFiles | None, config: Config, consent: Consent | None
) -> tuple[np.ndarray | None, str | None]:
    """Return each training file's group, and what to report as the group column. Refuse a person in both splits."""
    # At a site, its own --group-column settles this, and not the coordinator's key.
    are_independent = (consent or config.data).group_column == "none"
    if test and not are_independent:
        refuse_copies_in_both(train, test)
        refuse_people_in_both(train, test)
    if declared_in(config):
        return private_groups(train, reads_names=not are_independent), None
    if are_independent:
        return None, None
    people = named_people(train)
    return groups(train, people), FILE_NAMES if people else None


def named_people(files: ImageFiles) -> list[str | None] | None:
    """Return each file's person, or None if the names show nobody with several files."""
    people = _people_by_device(files.paths)
    counts = Counter(person for person in people if person)
    if max(counts.values(), default=0) < 2:
        return None
    person = counts.most_common(1)[0][0]
    first, second, *_ = (path for path, owner in zip(files.paths, people, strict=True) if owner == person)
    _log.warning(
        "%s: files such as %s and %s seem to be one person's, so they stay together. If they are independent, %s.",
        *(files.root, first, second, _IF_INDEPENDENT),
    )
    return people


def groups(files: ImageFiles, people: Sequence[str | None] | None) -> np.ndarray | None:
    """Return each file's group, which joins copies and the files of one person. None if each file is alone."""
    if people is None:
        return np.array(files.digests) if len(set(files.digests)) < len(files.digests) else None
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    names, owners = np.unique(
        [person or digest for person, digest in zip(people, files.digests, strict=True)], return_inverse=True
    )
    owners_of_copies = defaultdict(set)
    for digest, owner in zip(files.digests, owners.tolist(), strict=True):
        owners_of_copies[digest].add(owner)
    # An image that many people share, such as a blank slice, does not make them one person.
    links = [(min(ids), max(ids)) for ids in owners_of_copies.values() if len(ids) <= _MAX_PEOPLE_WITH_A_COPY]
    starts, ends = np.array(links, int).reshape(-1, 2).T
    _, components = connected_components(coo_array((np.ones(len(links)), (starts, ends)), (len(names),) * 2), False)
    _, firsts = np.unique(components, return_index=True)
    return names[firsts][components[owners]]


def private_groups(files: ImageFiles, reads_names: bool) -> np.ndarray:
    """Return each file's person under DP-SGD, where it must not depend on any other file."""
    if not reads_names:
        return np.array([str(path) for path in files.paths])
    guessed = _people_by_device([path for path in files.paths if not stated_person(path)])
    if not _all_differ(guessed):
        raise InputError(
            f"{files.root}: the files' names seem to start with people's ids, but privacy.level = example takes no "
            f"guess. Put the word patient before each id, as in patient12_3.png. If each file is another person's, "
            f"{_IF_INDEPENDENT}."
        )
    people = []
    for path in files.paths:
        person = stated_person(path)
        people.append(f"{_device(path)}/{person}" if person else str(path))
    return np.array(people)


def refuse_copies_in_both(train: ImageFiles, test: ImageFiles) -> None:
    if copies := set(train.digests) & set(test.digests):
        copy = next(path for path, digest in zip(test.paths, test.digests, strict=True) if digest in copies)
        raise InputError(
            f"{test.root / copy}: is also among the training images, as {len(copies):,} are in all. Remove them, or "
            f"{_IF_INDEPENDENT}."
        )


def refuse_people_in_both(train: ImageFiles, test: ImageFiles) -> None:
    paths = [*train.paths, *test.paths]
    has_same_layout = len(train.paths[0].parts) == len(test.paths[0].parts)
    people = _people_by_device(paths) if has_same_layout else people_in_names(paths)
    # Where no id repeats within a part, the ids may only number each part's files.
    if all(_all_differ(part) for part in (people[: len(train.paths)], people[len(train.paths) :])):
        return
    trained_on = {person: path for person, path in zip(people, train.paths, strict=False) if person}
    for person, path in zip(people[len(train.paths) :], test.paths, strict=True):
        if person in trained_on:
            raise InputError(
                f"{test.root / path}: seems to be of the same person as {train.root / trained_on[person]}. Keep each "
                f"person's files in one of the two parts. If they are different people, {_IF_INDEPENDENT}."
            )


def _all_differ(people: Sequence[str | None]) -> bool:
    known = [person for person in people if person]
    return len(set(known)) == len(known)


def _people_by_device(paths: Sequence[Path]) -> list[str | None]:
    """Return each file's person. Each device's names are read apart from the others', as a site reads its own."""
    by_device = defaultdict(list)
    for index, path in enumerate(paths):
        by_device[_device(path)].append(index)
    people: list[str | None] = [None] * len(paths)
    for device, indices in by_device.items():
        for index, person in zip(indices, people_in_names([paths[index] for index in indices]), strict=True):
            people[index] = person and f"{device}/{person}"
    return people


def _device(path: Path) -> str:
    return path.parts[0] if len(path.parts) == 3 else ""
