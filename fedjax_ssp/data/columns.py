"""How a table's columns become features. It is settled from the devices' summaries, and never from their rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fedjax_ssp.errors import InputError

MAX_CATEGORIES, MAX_DECLARED_CATEGORIES = 1000, 10_000
UNSEEN = -1
_FEW_CATEGORIES = 20


@dataclass(frozen=True)
class Column:
    """In raw rows, a category is its place in `categories` and a gap is NaN."""

    name: str
    categories: list[str] | None = None  # None for numbers
    has_gaps: bool = False  # in training; a feature then says where

    @property
    def width(self) -> int:
        return (1 if self.categories is None else len(self.categories)) + self.has_gaps


class TableSummary(NamedTuple):
    """Of one device's training rows."""

    columns: list[str]
    rows: int
    given: list[int]  # the cells of each column that are no gap
    categories: dict[str, list[str]]
    moments: list[list[float]] | None  # for each column: of how many numbers, their mean and their variance
    left_out: dict[str, str]  # with the reason


class Agreement(NamedTuple):
    table: list[Column]
    left_out: dict[str, str]
    mean_and_variance: tuple[np.ndarray, np.ndarray] | None  # of each feature


def reason_to_leave_out(different: int, given: int) -> str | None:
    """Of a column of text."""
    if different > min(MAX_CATEGORIES, max(_FEW_CATEGORIES, given / 2)) or different == given >= 10:
        return f"it looks like an id or free text, with {different:,} different values in {given:,} rows"
    return None


def summarise(
    x: np.ndarray,
    columns: list[str],
    categories: Mapping[str, list[str]],
    left_out: dict[str, str],
    fewest: int | None,
    rarest: int = 1,
) -> TableSummary:
    """The mean and variance of a column are told if it has `fewest` numbers or more, and never for None.

    A category is told if it has `rarest` rows or more.
    """
    is_given = ~np.isnan(x)
    given, moments = is_given.sum(axis=0), None
    seen = {
        name: [
            categories[name][code] for code in np.flatnonzero(np.bincount(x[is_given[:, at], at].astype(int)) >= rarest)
        ]
        for at, name in enumerate(columns)
        if name in categories
    }
    if fewest is not None:
        mean = np.nansum(x, axis=0) / np.maximum(given, 1)
        variance = np.nansum((x - mean) ** 2, axis=0) / np.maximum(given, 1)
        told = (given >= fewest) & [name not in categories for name in columns]
        moments = (np.stack([given, mean, variance]) * told).T.tolist()
    return TableSummary(columns, len(x), given.tolist(), seen, moments, left_out)


def agree_on_columns(summaries: Mapping[str, TableSummary], declared: Sequence[str]) -> Agreement:
    """`summaries` is keyed by how to name each device, and `declared` are the columns in `data.categories`."""
    every = list(summaries.values())
    left_out = {name: reason for summary in every for name, reason in summary.left_out.items()}
    names = [name for name in every[0].columns if name not in left_out]
    places = [[{name: at for at, name in enumerate(one.columns)}[name] for name in names] for one in every]
    given = np.array([np.array(one.given, int)[at] for one, at in zip(every, places, strict=True)])
    rows, table, kept = sum(summary.rows for summary in every), [], []
    for at, name in enumerate(names):
        is_text = {
            who: name in one.categories for (who, one), n in zip(summaries.items(), given[:, at], strict=True) if n
        }
        refuse_two_kinds(name, is_text)
        categories = sorted({one for summary in every for one in summary.categories.get(name, ())})
        total = int(given[:, at].sum())
        if not total:
            left_out[name] = "it is empty in every training row"
        elif any(is_text.values()) and not categories:
            left_out[name] = "each of its values is too rare at every site to be told"
        elif name not in declared and (reason := reason_to_leave_out(len(categories), total)):
            left_out[name] = reason
        else:
            table.append(Column(name, categories or None, total < rows))
            kept.append(at)
    if not table:
        raise no_features("data.source", left_out)
    if every[0].moments is None:
        return Agreement(table, left_out, None)
    moments = np.array([np.array(one.moments)[at][kept] for one, at in zip(every, places, strict=True)])
    return Agreement(table, left_out, _of_each_feature(table, *moments.transpose(2, 0, 1)))


def refuse_two_kinds(name: str, is_text: Mapping[str, bool]) -> None:
    if len(set(is_text.values())) > 1:
        with_text, with_numbers = (next(who for who in is_text if is_text[who] == kind) for kind in (True, False))
        raise InputError(
            f"{with_text}: the column {name} holds text, but in {with_numbers} it holds numbers. "
            "Code it alike, or put it in data.categories or data.ignore_columns."
        )


def no_features(origin: str, left_out: Mapping[str, str]) -> InputError:
    reasons = "".join(f" {name} is left out: {reason}." for name, reason in list(left_out.items())[:5])
    advice = " Text is read by model.pretrained, from data.text_column." if left_out else ""
    return InputError(f"{origin}: no feature columns beside the label.{reasons}{advice}")


def _of_each_feature(
    table: Sequence[Column], counts: np.ndarray, means: np.ndarray, variances: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """A feature that is 0 or 1 stays so: scaled, a rare one would be huge."""
    shares = counts / np.maximum(counts.sum(axis=0), 1)
    # Taken from one device's, so that a constant column comes out exactly constant.
    anchor = np.take_along_axis(means, counts.argmax(axis=0)[None], 0)[0]
    mean = anchor + (shares * (means - anchor)).sum(axis=0)
    variance = (shares * (variances + (means - mean) ** 2)).sum(axis=0)
    widths = np.array([column.width for column in table])
    features = np.zeros((2, widths.sum()))
    features[:, np.cumsum(widths) - widths] = mean, variance
    return features[0], features[1]


def recoded(
    x: np.ndarray, columns: list[str], categories: Mapping[str, list[str]], table: Sequence[Column]
) -> np.ndarray:
    """Raw rows with one reader's columns and codes, in those that were agreed."""
    if not categories and columns == [column.name for column in table]:
        return x
    place = {name: at for at, name in enumerate(columns)}
    x = x[:, [place[column.name] for column in table]]
    for at, column in enumerate(table):
        if column.name in categories:
            x[:, at] = codes_in(column.categories or [], categories[column.name], x[:, at])
    return x


def codes_in(wanted: Sequence[str], known: Sequence[str], codes: np.ndarray) -> np.ndarray:
    place = {category: at for at, category in enumerate(wanted)}
    new = np.array([*(place.get(category, UNSEEN) for category in known), np.nan])
    return new[np.nan_to_num(codes, nan=-1).astype(int)]


def expanded(table: Sequence[Column], x: np.ndarray) -> np.ndarray:
    """A feature for each number, category and kind of gap. A missing number is still NaN."""
    if not any(column.categories or column.has_gaps for column in table):
        return x
    parts = []
    for column, values in zip(table, x.T[:, :, None], strict=True):
        parts.append(values if column.categories is None else values == np.arange(len(column.categories)))
        parts += [np.isnan(values)] * column.has_gaps
    return np.concatenate(parts, axis=1, dtype=float)
