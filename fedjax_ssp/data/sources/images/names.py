"""What the names of image files and their folders show: which files are one person's, and which are masks."""

import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

from fedjax_ssp.errors import InputError

_PERSON = re.compile(
    r"(?<![a-z])(?:patient|pat|pt|subject|subj|sub|person|participant|case)[\W_]?(?:id|no)?[\W_]?([a-z]*\d+)"
)
_SLICE = re.compile(r"(?<![a-z])(slice|frame|tile|patch)[\W_]?\d+")
_NUMBERED_WORD = re.compile(r"[a-z]+\d+")
_MIN_PEOPLE = 5

_MASK_WORDS = "masks?|labels?|annotations?|segmentations?|seg|gt|ground[\\W_]?truth"
_MASK = re.compile(rf"(?<![a-z])({_MASK_WORDS})(?![a-z])")
_MASK_SUFFIX = re.compile(rf"[\W_]+({_MASK_WORDS})([\W_]*\d+)?$")
_IMAGES = re.compile(r"(images?|imgs?|frames|scans|photos)(?![a-z])")
_MASK_ADVICE = "Folders of images are for classification. For segmentation, give images and masks as arrays x and y."


def stated_person(file: Path) -> str | None:
    """Return the id that follows a word such as `patient` in the file's name."""
    found = _PERSON.search(file.stem.lower())
    return found[1] if found else None


def people_in_names(files: Sequence[Path]) -> list[str | None]:
    """Return each file's person, or None where the names show none.

    The person is the id after a word such as `patient`, or else the shortest start of the name that varies as an id.
    """
    people = [stated_person(file) for file in files]
    if len(set(people) - {None}) < _MIN_PEOPLE - 1:  # such as the year in patient_2020_001
        return _by_first_parts(files)
    others = [index for index, person in enumerate(people) if person is None]
    for index, person in zip(others, _by_first_parts([files[index] for index in others]), strict=True):
        people[index] = person
    return people


def _by_first_parts(files: Sequence[Path]) -> list[str | None]:
    parts = [_parts(file.stem) for file in files]
    people: list[str | None] = [None] * len(files)
    for length in range(1, max(map(len, parts), default=0)):
        starts = {
            index: "_".join(name[:length]) + "_"
            for index, name in enumerate(parts)
            if len(name) > length and people[index] is None
        }
        if not _vary_as_ids({files[index]: start for index, start in starts.items()}):
            continue
        counts = Counter(starts.values())
        for index, start in starts.items():
            # A word that many files share is a prefix, and their ids follow it.
            is_prefix = parts[index][length - 1].isalpha() and 3 * counts[start] > len(files)
            if not is_prefix:
                people[index] = start
    return people


def _parts(stem: str) -> list[str]:
    """Split a name at its separators, and `p12s03` into its numbered words. A slice's number is put last."""
    name = stem.lower()
    parts = []
    for part in re.findall(r"[^\W_]+", _SLICE.sub("_", name)):
        words = _NUMBERED_WORD.findall(part)
        parts += words if len(words) <= 3 and "".join(words) == part else [part]
    return parts + _SLICE.findall(name)


def _vary_as_ids(starts: dict[Path, str]) -> bool:
    """Return whether there are enough of them, and they do not merely repeat their folders' names."""
    by_folder = defaultdict(set)
    for file, start in starts.items():
        by_folder[file.parent].add(start)
    return len(set(starts.values())) >= _MIN_PEOPLE and statistics.median(map(len, by_folder.values())) > 1


def refuse_masks(root: Path, files: Sequence[Path]) -> None:
    """Refuse masks that lie beside their images, since they would be taken for examples, a class or a device."""
    names = {(file.parent, file.stem.lower()) for file in files}
    stems_below = defaultdict(set)
    for file in files:
        stem = _MASK_SUFFIX.sub("", file.stem.lower())
        if stem != file.stem.lower() and (file.parent, stem) in names:
            raise InputError(f"{file}: is the mask of the image beside it. {_MASK_ADVICE}")
        for folder in file.relative_to(root).parents[:-1]:
            stems_below[folder].add(stem)
    mask_folders = [folder for folder in stems_below if _MASK.search(folder.name.lower())]
    other_folders = defaultdict(list)
    for folder in sorted(stems_below.keys() - mask_folders):
        other_folders[folder.parent].append(folder)
    for masks in mask_folders:
        for images in other_folders[masks.parent]:
            is_negation = "mask" in images.name.lower()  # as the class nomask is
            if not is_negation and (_IMAGES.search(images.name.lower()) or stems_below[images] == stems_below[masks]):
                raise InputError(
                    f"{root / masks}: holds the masks of {root / images}. {_MASK_ADVICE} If it is a class, rename it."
                )
