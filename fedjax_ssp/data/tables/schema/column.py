"""The agreed description of a table's column, and the codes of its categories."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedjax_ssp.data.dataset import natural_order
from fedjax_ssp.errors import InputError

MAX_CATEGORIES = 1000
MAX_DECLARED_CATEGORIES = 10_000
UNSEEN = -1  # the code of a category that training did not have
FREE_TEXT = "it looks like free text, with too many different values"
TOO_RARE = "each of its values is too rare at every site to be disclosed"
_FEW_CATEGORIES = 20


@dataclass(frozen=True)
class Column:
    """How one column becomes features. The fields' names are stored in `run.json`.

    In raw rows, a category is its index in `categories` and a missing value is NaN.
    """

    name: str
    categories: list[str] | None = None  # None for numbers
    has_gaps: bool = False  # whether training had missing values; an indicator feature then marks them
    unit: str = ""  # or currency, with which all its numbers were written
    gap_share: float = 0.5  # the highest share of missing values on any device, rounded up to a tenth
    knots: list[float] | None = None  # of a linear spline (`data.bins`); a feature rises from 0 to 1 between each two
    order: list[str] | None = None  # of the categories, if the config or the file declares one

    @property
    def levels(self) -> list[str]:
        """The categories in the order in which they are shown. The first is the default reference."""
        return self.order or natural_order(self.categories or ())

    @property
    def width(self) -> int:
        """The number of features."""
        numbers = len(self.knots) - 1 if self.knots else 1
        return (numbers if self.categories is None else len(self.categories)) + self.has_gaps

    @property
    def is_coded(self) -> bool:
        """Whether one code is stored in place of its features."""
        return self.categories is not None and self.width > 1

    @property
    def stored_width(self) -> int:
        """The number of values that a row stores for this column."""
        return 1 if self.is_coded else self.width


def is_free_text(different: int, given: int) -> bool:
    """Return whether text with so many `different` values among `given` cells has too many to be categories."""
    return different > min(MAX_CATEGORIES, max(_FEW_CATEGORIES, given / 2))


def is_constant(mean: Any, variance: Any) -> np.ndarray:
    return np.sqrt(variance) <= 1e-14 * np.abs(mean)


def refuse_two_kinds(name: str, is_text: Mapping[str, bool]) -> None:
    """Refuse a column that holds text in one table and numbers in another."""
    if len(set(is_text.values())) > 1:
        with_text, with_numbers = (next(who for who in is_text if is_text[who] == kind) for kind in (True, False))
        raise InputError(
            f"{with_text}: the column {name} holds text, but in {with_numbers} it holds numbers. "
            "Code it alike, or put it in data.categories or data.ignore_columns."
        )


def no_features(origin: str, left_out: Mapping[str, str]) -> InputError:
    """Return the error for a table whose columns are all left out."""
    reasons = "".join(f" {name} is left out: {reason}." for name, reason in list(left_out.items())[:5])
    advice = " Text is read by model.pretrained, from data.text_column." if left_out else ""
    return InputError(f"{origin}: no feature columns beside the label.{reasons}{advice}")


def recoding(
    columns: list[str], categories: Mapping[str, list[str]], table: Sequence[Column]
) -> Callable[[np.ndarray], np.ndarray]:
    """Return a function that brings raw rows from a reader's columns and codes to the agreed ones.

    A column that the reader lacks is missing in every row.
    """
    place = {name: at for at, name in enumerate(columns)}
    sources = [place.get(column.name, 0) for column in table]
    absent = [at for at, column in enumerate(table) if column.name not in place]
    codes = {
        at: _new_codes(column.categories or [], categories[column.name])
        for at, column in enumerate(table)
        if column.name in categories
    }

    def recoded(x: np.ndarray) -> np.ndarray:
        x = x[:, sources]
        x[:, absent] = np.nan
        for at, new in codes.items():
            x[:, at] = new[np.fmax(x[:, at], -1).astype(int)]
        return x

    return recoded


def codes_in(wanted: Sequence[str], known: Sequence[str], codes: np.ndarray) -> np.ndarray:
    """Return `codes`, which index `known`, as indices into `wanted`."""
    return _new_codes(wanted, known)[np.fmax(codes, -1).astype(int)]


def _new_codes(wanted: Sequence[str], known: Sequence[str]) -> np.ndarray:
    """Return the index in `wanted` of each known category, and then NaN for a missing value.

    Case counts only where `wanted` has two spellings that differ by it.
    """
    place = {category: at for at, category in enumerate(wanted)}
    case_sensitive = {category.lower() for category in wanted if category != category.lower()}
    names = (name if name.lower() in case_sensitive else name.lower() for name in known)
    return np.array([*(place.get(name, UNSEEN) for name in names), np.nan])
