"""A regression's terms, and their values in a device's rows."""

from typing import Any, Literal, NamedTuple

import numpy as np
from scipy import sparse

from fedjax_ssp.config import Config
from fedjax_ssp.data.checks.copies import COPIES
from fedjax_ssp.data.encoding import Encoding
from fedjax_ssp.data.tables.columns import UNSEEN, compact_rows, recoding, require_room
from fedjax_ssp.data.tables.question import OwnRows
from fedjax_ssp.data.tables.spelling import tidied
from fedjax_ssp.disclosure.cells import People
from fedjax_ssp.disclosure.regression import unnamed_level_refusal
from fedjax_ssp.errors import Declined, suggest
from fedjax_ssp.inputs.text import column_name

Family = Literal["linear", "logistic", "cox"]
MAX_TERMS = 2000
# With so many terms for each stored number, nearly all are levels, and the rows are kept as a sparse matrix.
_SPARSE_FROM = 8


class Term(NamedTuple):
    name: str
    kind: Literal["intercept", "number", "ramp", "level", "gap"]
    feature: int = -1  # its place among the model's
    centre: float = 0.0
    unit: float = 1.0  # the feature is `(value - centre) / unit`
    column: str = ""


class Sample(NamedTuple):
    """A site's rows that are fitted."""

    family: Family
    x: Any  # a column a term, as an array or a sparse matrix
    y: np.ndarray
    people: np.ndarray | None  # the clusters for robust errors
    protected: People = People(None, 1)  # for disclosure control, to which equal rows may be one person
    in_reference: np.ndarray = np.zeros((0, 0), bool)  # for each column of categories, whether a row has that level
    incomplete: int = 0  # the rows that are left out for a missing value
    is_crosstab: bool = False  # as in `Design`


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
        references = _references(encoding, config.model.reference)
        name = "(intercept)" if "intercept" in (encoding.columns or ()) else "intercept"
        terms, start = [Term(name, "intercept")] * (family != "cox"), 0
        for column, (mean, deviation) in zip(table, encoding.scaling_of_columns, strict=True):
            if column.categories:
                terms += [
                    Term(f"{column.name}={level}", "level", start + column.categories.index(level), column=column.name)
                    for level in column.levels
                    if level != references[column.name]
                ]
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

    @property
    def is_crosstab(self) -> bool:
        """Whether it is a logistic regression on one column alone, which may have only levels."""
        is_plain = all(term.kind in ("intercept", "number", "level") for term in self.terms)
        return self.family == "logistic" and len(self.encoding.table or ()) == 1 and is_plain

    def sample(self, own: OwnRows, smallest_cell: int = 1) -> Sample:
        """Return the rows as terms. Only a missing value leaves a row out."""
        data, encoding, examples = own.data, self.encoding, own.examples
        table = encoding.table or []
        x = recoding(data.columns or [], data.spellings, table)(examples.x)
        for column, values in zip(table, x.T, strict=True):
            if column.name not in (data.columns or ()):
                raise Declined(f"this site holds back the column {column.name}. See --allow-column and data.features.")
            if column.categories and (values == UNSEEN).any():
                raise Declined(unnamed_level_refusal(column.name))
        x = np.where(np.isnan(x), np.nan, encoding.with_constants(x))
        is_marked = np.array([column.has_gaps and not self.drops_rows for column in table])
        is_used = ~(np.isnan(x) & ~is_marked).any(axis=1)
        x = x[is_used]
        in_reference = [
            values == column.categories.index(self.references[column.name])
            for column, values in zip(table, x.T, strict=True)
            if column.categories
        ]

        y = examples.y
        if self.family == "logistic":
            y = encoding.encode_labels(y, {})
        else:
            y = np.array([data.label_numbers[label] for label in y] if y.dtype.kind == "U" else y, float)
            y = (y - encoding.target_mean) / encoding.target_deviation if self.family == "linear" else y
        ids = None if examples.group is None else examples.group[is_used]
        return Sample(
            self.family,
            self._values(x, data.origin, is_dense=self.family == "cox" and ids is not None),
            y[is_used].astype(float),
            None if data.group_column == COPIES else ids,  # rows that only look alike are nobody's repeated visits
            People(ids, smallest_cell),
            np.array(in_reference, bool).reshape(len(in_reference), len(x)),
            int(np.sum(~is_used)),
            self.is_crosstab,
        )

    def _values(self, x: np.ndarray, origin: str, is_dense: bool) -> Any:
        """Return each term's value in each of the recoded rows."""
        table = self.encoding.table or []
        stored_width = sum(column.stored_width for column in table)
        is_dense = is_dense or len(self.terms) < _SPARSE_FROM * stored_width
        require_room(origin, len(x), {one.name: one.width if is_dense else one.stored_width for one in table})
        stored = compact_rows(table, x, self.encoding.scaling_of_columns, np.float64)

        features: list[Any] = []
        start = 0
        for column in table:
            own = stored[:, start : start + column.stored_width]
            start += column.stored_width
            if column.is_coded:
                has_code = np.flatnonzero(own[:, 0] < column.width)
                places = (has_code, own[has_code, 0].astype(int))
                own = sparse.csc_array((np.ones(len(has_code)), places), (len(x), column.width))
            features.append(own)
        features.append(np.ones((len(x), 1)))  # the intercept's, whose place is -1
        chosen = [term.feature for term in self.terms]
        if is_dense:
            return np.hstack([own.toarray() if sparse.issparse(own) else own for own in features])[:, chosen]
        return sparse.csr_array(sparse.hstack([sparse.csc_array(own) for own in features], "csc")[:, chosen])

    def to_own_units(self) -> tuple[np.ndarray, np.ndarray]:
        """The matrix and the shift that turn the fitted coefficients into those of the columns as they are written."""
        matrix, shift = np.diag([1 / term.unit for term in self.terms]), np.zeros(len(self.terms))
        if self.family != "cox":
            matrix[0] -= [term.centre / term.unit for term in self.terms]
            shift[0] = self.encoding.target_mean
        return matrix * self.encoding.target_deviation, shift


def _references(encoding: Encoding, wanted: dict[str, str]) -> dict[str, str]:
    levels = {column.name: column.levels for column in encoding.table or () if column.categories}
    found = {name: own[0] for name, own in levels.items()}
    for name, level in ((column_name(name), tidied(level)) for name, level in wanted.items()):
        if name not in levels:
            raise Declined(
                f"model.reference: {name} is no column of categories.{suggest(name, levels)} See data.categories."
            )
        labelled = encoding.value_labels.get(name, {}).get(level, level)
        if not (same := [one for one in (level, level.lower(), labelled, labelled.lower()) if one in levels[name]]):
            raise Declined(f"model.reference: {name} has no level {level!r} among {', '.join(levels[name][:12])}")
        found[name] = same[0]
    return found
