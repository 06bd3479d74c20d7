"""A regression's terms, and their values in a site's rows (the design matrix)."""

import itertools
from typing import Any, Literal, NamedTuple

import numpy as np
from scipy import sparse

from fedjax_ssp.config import Config
from fedjax_ssp.data.checks.copies import COPIES
from fedjax_ssp.data.dataset import LabelInfo
from fedjax_ssp.data.encoding import Encoding
from fedjax_ssp.data.tables.schema.column import UNSEEN, Column, recoding
from fedjax_ssp.data.tables.schema.feature_rows import compact_rows, require_room
from fedjax_ssp.data.tables.schema.question import OwnRows
from fedjax_ssp.data.tables.spelling import tidied
from fedjax_ssp.disclosure.cells import People
from fedjax_ssp.disclosure.regression import unnamed_level_refusal
from fedjax_ssp.errors import Declined, suggest
from fedjax_ssp.inputs.text import column_name
from fedjax_ssp.models.factory import build_network
from fedjax_ssp.models.families import FAMILIES, family_of
from fedjax_ssp.models.families.family import Family, dense
from fedjax_ssp.models.kinds import with_values
from fedjax_ssp.models.trained import TrainedModel

MAX_TERMS = 2000
# With so many terms for each stored number, nearly all are levels, and the rows are kept as a sparse matrix.
_SPARSE_FROM = 8


class Term(NamedTuple):
    """One column of the design matrix, which gets one coefficient."""

    name: str
    # As stored in `curves.json`. A "ramp" is a piece of a linear spline, and a "gap" marks a missing value.
    # A "spline" is a piece of a natural cubic spline, and a "product" is of an interaction.
    kind: Literal["intercept", "number", "ramp", "level", "gap", "spline", "product"]
    feature: int = -1  # its index among the model's features
    centre: float = 0.0
    unit: float = 1.0  # the feature is `(value - centre) / unit`
    column: str = ""  # of a level
    group: str = ""  # the column or the formula's term that it is part of, for joint tests; the intercept has none
    levels: tuple[tuple[str, str], ...] = ()  # the columns and levels in it that are compared with their reference


class Sample(NamedTuple):
    """The rows of one site that are fitted."""

    family: Family
    x: Any  # the design matrix, as an array or a sparse matrix
    y: np.ndarray
    clusters: np.ndarray | None  # each row's person, for robust errors
    people: People = People(None, 1)  # for disclosure control, which may also take equal rows for one person
    in_reference: np.ndarray = np.zeros((0, 0), bool)  # the rows in each of `Design.reference_cells`
    incomplete: int = 0  # the rows that are left out for a missing value
    is_crosstab: bool = False  # as in `Design`
    offset: np.ndarray | None = None  # the linear predictor is `x @ coefficients + offset`
    weights: np.ndarray | None = None  # those of `model.weights`, all above 0
    propensity: "Sample | None" = None  # the same rows, with the treatment as their label


class Design(NamedTuple):
    """A regression's family and terms, which are the same at every site."""

    family: Family
    encoding: Encoding
    terms: list[Term]
    references: dict[str, str]  # the reference level of each column of categories
    drops_rows: bool  # whether a row that lacks a value is left out
    propensity: "Design | None" = None  # of the treatment, which is fitted first

    @staticmethod
    def of(encoding: Encoding, config: Config) -> "Design":
        """Return the design for the columns that the sites have agreed."""
        family = family_of(encoding, config.model.family)
        if (classes := len(encoding.classes or ())) > 2:
            subject = f"model.family: {family.name}" if config.model.family else "method.name: newton"
            for_numbers = " or ".join(name for name, other in FAMILIES.items() if other.task == "regression")
            raise Declined(
                f"{subject} takes two classes, but the label has {classes}. Name the positive ones in data.positive. "
                f"If the labels are numbers, set model.family to {for_numbers}."
            )
        if not family.is_least_squares:
            encoding = encoding.with_fields(target_mean=0.0, target_deviation=1.0)
        drops_rows = config.model.missing_values == "drop"
        references = _references(encoding, config.model.reference)
        terms = []
        if not family.is_stratified:
            is_taken = "intercept" in (encoding.tabular.names or ())
            terms.append(Term("(intercept)" if is_taken else "intercept", "intercept"))
        start = 0
        for column, scaling in zip(encoding.tabular.columns or (), encoding.scaling_of_columns, strict=True):
            terms += _terms_of(column, start, scaling, references.get(column.name))
            start += column.width
            if column.has_gaps and not drops_rows:
                terms.append(Term(f"{column.name} is missing", "gap", start - 1, group=column.name))
        if not 0 < len(terms) <= MAX_TERMS:
            raise Declined(
                f"method.name: newton takes 1 to {MAX_TERMS:,} terms, not {len(terms):,}. See data.features."
            )
        return Design(family, encoding, terms, references, drops_rows)

    @property
    def columns(self) -> list[Column]:
        return self.encoding.tabular.columns or []

    @property
    def reference_cells(self) -> list[str]:
        """The groups that have no term of their own: first the `references`, then any cells of interactions."""
        return [f"the reference {column}={level}" for column, level in self.references.items()]

    @property
    def is_crosstab(self) -> bool:
        """Whether the fit could give away the table of one column's levels by the outcome."""
        is_plain = all(term.kind in ("intercept", "number", "level") for term in self.terms)
        return self.family.reveals_crosstab and len(self.columns) == 1 and is_plain

    def sample(self, rows: OwnRows, min_cell_size: int = 1) -> Sample:
        """Return a site's rows as terms. Only a missing value leaves a row out."""
        data, examples = rows.data, rows.examples
        names = data.tabular.names or []
        x = recoding(names, data.tabular.spellings, self.columns)(examples.x)
        for column, values in zip(self.columns, x.T, strict=True):
            if column.name not in names:
                raise Declined(f"this site holds back the column {column.name}. See --allow-column and data.features.")
            if column.categories and (values == UNSEEN).any():
                raise Declined(unnamed_level_refusal(column.name))
        x = np.where(np.isnan(x), np.nan, self.encoding.with_constants(x))
        is_marked = np.array([column.has_gaps and not self.drops_rows for column in self.columns])
        is_used = ~(np.isnan(x) & ~is_marked).any(axis=1)
        x = x[is_used]
        in_reference = [
            values == column.categories.index(self.references[column.name])
            for column, values in zip(self.columns, x.T, strict=True)
            if column.categories
        ]
        ids = None if examples.group is None else examples.group[is_used]
        return Sample(
            self.family,
            # A stratified model's gradients for robust errors are dense anyway.
            self._values(x, data.origin, is_dense=self.family.is_stratified and ids is not None),
            self._labels(examples.y, data.labels)[is_used],
            None if data.group_column == COPIES else ids,  # rows that only look alike are nobody's repeated visits
            People(ids, min_cell_size),
            np.array(in_reference, bool).reshape(len(in_reference), len(x)),
            int(np.sum(~is_used)),
            self.is_crosstab,
        )

    def _labels(self, y: np.ndarray, info: LabelInfo) -> np.ndarray:
        """Return the labels as the likelihood takes them, in float64."""
        if self.encoding.classes:
            return self.encoding.encode_labels(y, {}).astype(float)
        y = np.array([info.numbers[label] for label in y] if y.dtype.kind == "U" else y, float)
        self.family.require_valid(y, info.extremes)
        return (y - self.encoding.labels.mean) / self.encoding.labels.deviation

    def _values(self, x: np.ndarray, origin: str, is_dense: bool) -> Any:
        """Return the design matrix: each term's value in each of the recoded rows."""
        columns = self.columns
        stored_width = sum(column.stored_width for column in columns)
        is_dense = is_dense or len(self.terms) < _SPARSE_FROM * stored_width
        widths = {column.name: column.width if is_dense else column.stored_width for column in columns}
        require_room(origin, len(x), widths)
        stored = compact_rows(columns, x, self.encoding.scaling_of_columns, np.float64)

        features: list[Any] = []
        start = 0
        for column in columns:
            block = stored[:, start : start + column.stored_width]
            start += column.stored_width
            if column.is_coded:
                has_code = np.flatnonzero(block[:, 0] < column.width)
                places = (has_code, block[has_code, 0].astype(int))
                block = sparse.csc_array((np.ones(len(has_code)), places), (len(x), column.width))
            features.append(block)
        features.append(np.ones((len(x), 1)))  # the intercept's, whose index is -1
        chosen = [term.feature for term in self.terms]
        if is_dense:
            return np.hstack([dense(block) for block in features])[:, chosen]
        return sparse.csr_array(sparse.hstack([sparse.csc_array(block) for block in features], "csc")[:, chosen])

    def to_own_units(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the matrix and the shift that turn fitted coefficients into those of the unstandardised columns."""
        matrix = np.diag([1 / term.unit for term in self.terms])
        shift = np.zeros(len(self.terms))
        if not self.family.is_stratified:
            matrix[0] -= [term.centre / term.unit for term in self.terms]
            shift[0] = self.encoding.labels.mean
        return matrix * self.encoding.labels.deviation, shift

    def model(self, coefficients: np.ndarray, config: Config) -> TrainedModel:
        """Return the model with these fitted coefficients. Of two classes, the first has the logit 0."""
        encoding = self.encoding
        weights = np.zeros((sum(column.width for column in self.columns) + 1, encoding.outputs), np.float32)
        weights[[term.feature for term in self.terms], -1] = coefficients
        network = build_network(config, encoding)
        values = with_values(network.start, {"Dense_0": {"kernel": weights[:-1], "bias": weights[-1]}}, "newton")
        return TrainedModel(network, values, encoding, config)


def _terms_of(column: Column, start: int, scaling: tuple[float, float], reference: str | None) -> list[Term]:
    """Return the terms for the values of one column, whose features begin at the index `start`."""
    name = column.name
    if column.categories:
        return [
            Term(f"{name}={level}", "level", start + column.categories.index(level), 0, 1, name, name, ((name, level),))
            for level in column.levels
            if level != reference
        ]
    if column.knots:
        return [
            Term(f"{name} from {low:.12g} to {high:.12g}", "ramp", feature, 0, high - low, group=name)
            for feature, (low, high) in enumerate(itertools.pairwise(column.knots), start)
        ]
    return [Term(name, "number", start, *scaling, group=name)]


def _references(encoding: Encoding, wanted: dict[str, str]) -> dict[str, str]:
    """Return each column's reference level: the one that `model.reference` names, or else its first."""
    levels = {column.name: column.levels for column in encoding.tabular.columns or () if column.categories}
    references = {name: column_levels[0] for name, column_levels in levels.items()}
    for written_name, written_level in wanted.items():
        name, level = column_name(written_name), tidied(written_level)
        if name not in levels:
            raise Declined(
                f"model.reference: {name} is no column of categories.{suggest(name, levels)} See data.categories."
            )
        labelled = encoding.tabular.value_labels.get(name, {}).get(level, level)
        spellings = (level, level.lower(), labelled, labelled.lower())
        matches = [spelling for spelling in spellings if spelling in levels[name]]
        if not matches:
            raise Declined(f"model.reference: {name} has no level {level!r} among {', '.join(levels[name][:12])}")
        references[name] = matches[0]
    return references
