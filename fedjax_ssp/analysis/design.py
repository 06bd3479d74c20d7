"""A regression's terms, and their values in a device's rows."""

from typing import Literal, NamedTuple

import numpy as np

from fedjax_ssp.config import Config
from fedjax_ssp.data.columns import UNSEEN, Column, compact_rows, features_of, recoding, require_room
from fedjax_ssp.data.copies import COPIES
from fedjax_ssp.data.dataset import natural_order
from fedjax_ssp.data.encoding import Encoding
from fedjax_ssp.data.spelling import tidied
from fedjax_ssp.data.table_question import OwnRows
from fedjax_ssp.errors import Declined, suggest
from fedjax_ssp.text import column_name

Family = Literal["linear", "logistic", "cox"]
MAX_TERMS = 2000


class Term(NamedTuple):
    name: str
    kind: Literal["intercept", "number", "ramp", "level", "gap"]
    feature: int = -1  # its place among the model's
    centre: float = 0.0
    unit: float = 1.0  # the feature is `(value - centre) / unit`


class Sample(NamedTuple):
    x: np.ndarray  # a column a term
    y: np.ndarray
    people: np.ndarray | None


class Design(NamedTuple):
    family: Family
    encoding: Encoding
    terms: list[Term]
    references: dict[str, str]
    drops_rows: bool  # that lack a value

    @staticmethod
    def of(encoding: Encoding, config: Config) -> "Design":
        if len(encoding.classes or ()) > 2:
            raise Declined(
                f"method.name: newton takes two classes, but the label has {len(encoding.classes or ())}. "
                "Name the positive ones in data.positive, or set data.task to regression."
            )
        family: Family = "cox" if encoding.time_column else "logistic" if encoding.classes else "linear"
        table, drops_rows = encoding.table or [], config.model.missing_values == "drop"
        references = _references(table, config.model.reference)
        name = "(intercept)" if "intercept" in (encoding.columns or ()) else "intercept"
        terms, start = [Term(name, "intercept")] * (family != "cox"), 0
        for column, (mean, deviation) in zip(table, encoding.scaling_of_columns, strict=True):
            if column.categories:
                levels = [level for level in natural_order(column.categories) if level != references[column.name]]
                terms += [Term(f"{column.name}={one}", "level", start + column.categories.index(one)) for one in levels]
            elif column.knots:
                ends = enumerate(zip(column.knots, column.knots[1:], strict=False))
                terms += [
                    Term(f"{column.name} from {a:.12g} to {b:.12g}", "ramp", start + at, 0, b - a)
                    for at, (a, b) in ends
                ]
            else:
                terms.append(Term(column.name, "number", start, mean, deviation))
            start += column.width
            terms += [Term(f"{column.name} is missing", "gap", start - 1)] * (column.has_gaps and not drops_rows)
        if not 0 < len(terms) <= MAX_TERMS:
            raise Declined(
                f"method.name: newton takes 1 to {MAX_TERMS:,} terms, not {len(terms):,}. See data.features."
            )
        return Design(family, encoding, terms, references, drops_rows)

    def sample(self, own: OwnRows) -> Sample:
        """A category that no site may tell is a missing value, since it must not pass for the reference."""
        data, encoding, (x, y, _, group) = own.data, self.encoding, own.examples
        table = encoding.table or []
        require_room(data.origin, len(x), {column.name: column.width for column in table})
        x = recoding(data.columns or [], data.spellings, table)(x)
        x[(x == UNSEEN) & np.array([bool(column.categories) for column in table])] = np.nan
        x = np.where(np.isnan(x), np.nan, encoding.with_constants(x))
        is_marked = np.array([column.has_gaps and not self.drops_rows for column in table])
        is_used = ~(np.isnan(x) & ~is_marked).any(axis=1)
        features = features_of(table, compact_rows(table, x[is_used], encoding.scaling_of_columns, np.float64))
        values = features[:, [term.feature for term in self.terms]]
        values[:, [term.kind == "intercept" for term in self.terms]] = 1
        if self.family == "logistic":
            y = encoding.encode_labels(y, {})
        else:
            y = np.array([data.label_numbers[label] for label in y] if y.dtype.kind == "U" else y, float)
            y = (y - encoding.target_mean) / encoding.target_deviation if self.family == "linear" else y
        # Rows that only look alike are nobody's repeated visits.
        people = None if group is None or data.group_column == COPIES else group[is_used]
        return Sample(values, y[is_used].astype(float), people)

    def to_own_units(self) -> tuple[np.ndarray, np.ndarray]:
        """The matrix and the shift that turn the fitted coefficients into those of the columns as they are written."""
        matrix, shift = np.diag([1 / term.unit for term in self.terms]), np.zeros(len(self.terms))
        if self.family != "cox":
            matrix[0] -= [term.centre / term.unit for term in self.terms]
            shift[0] = self.encoding.target_mean
        return matrix * self.encoding.target_deviation, shift


def _references(table: list[Column], wanted: dict[str, str]) -> dict[str, str]:
    levels = {column.name: natural_order(column.categories) for column in table if column.categories}
    found = {name: own[0] for name, own in levels.items()}
    for name, level in ((column_name(name), tidied(level)) for name, level in wanted.items()):
        if name not in levels:
            raise Declined(
                f"model.reference: {name} is no column of categories.{suggest(name, levels)} See data.categories."
            )
        if not (same := [one for one in (level, level.lower()) if one in levels[name]]):
            raise Declined(f"model.reference: {name} has no level {level!r} among {', '.join(levels[name][:12])}")
        found[name] = same[0]
    return found
