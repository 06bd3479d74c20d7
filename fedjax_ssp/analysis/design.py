"""A regression's design: its columns and terms, their values in a site's rows, and the model that they make."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from fedjax_ssp.analysis.formula_terms import FormulaTerms
from fedjax_ssp.analysis.terms import MAX_TERMS, Term, Values, column_matrix, column_terms
from fedjax_ssp.config import Config
from fedjax_ssp.config.formula import model_columns
from fedjax_ssp.data.checks.copies import COPIES
from fedjax_ssp.data.dataset import LabelInfo
from fedjax_ssp.data.encoding import Encoding
from fedjax_ssp.data.tables.config_lines import config_line
from fedjax_ssp.data.tables.schema.column import UNSEEN, Column, recoding
from fedjax_ssp.data.tables.schema.question import OwnRows
from fedjax_ssp.disclosure.cells import People
from fedjax_ssp.disclosure.interactions import Cells
from fedjax_ssp.disclosure.regression import unnamed_level_refusal
from fedjax_ssp.errors import Declined, InputError
from fedjax_ssp.expressions.expression import Expression
from fedjax_ssp.expressions.formula import Formula
from fedjax_ssp.inputs.text import column_names
from fedjax_ssp.models.factory import build_network
from fedjax_ssp.models.families import FAMILIES, family_of
from fedjax_ssp.models.families.family import Family
from fedjax_ssp.models.formula import LAYER, Products
from fedjax_ssp.models.kinds import with_values
from fedjax_ssp.models.references import reference_levels
from fedjax_ssp.models.trained import TrainedModel

__all__ = ["MAX_TERMS", "Design", "Sample", "Term"]

_MAX_PROPENSITY_TERMS = MAX_TERMS // 2  # the balance takes two matrices in one sum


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
    has_rare_cell: bool = False  # whether a formula sets apart a few of this site's people
    is_used: np.ndarray = np.zeros(0, bool)  # of the rows that it was made from


class Design(NamedTuple):
    """A regression's family and terms, which are the same at every site."""

    family: Family
    encoding: Encoding  # of all the columns that the sites have agreed
    model_encoding: Encoding  # of those that the saved model takes
    columns: list[Column]  # those that have terms
    terms: list[Term]
    references: dict[str, str]  # the reference level of each column of categories
    drops_rows: bool  # whether a row that lacks a value is left out
    formula: FormulaTerms | None = None
    cells: Cells = Cells()
    offset: Expression | None = None
    weights: Expression | None = None
    treatment: str | None = None  # the column that `propensity` predicts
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
                f"If the labels are numbers, set model.family to {for_numbers}: for a measurement, add the line "
                'model.family = "linear".'
            )
        if not family.is_least_squares:
            encoding = encoding.with_fields(target_mean=0.0, target_deviation=1.0)
        _require_columns(encoding, config)
        found = config.expressions
        design = _design(family, encoding, found.formula, found.offset, config)._replace(weights=found.weights)
        if not found.propensity:
            return design
        treatment = found.propensity.outcome.name
        of_treatment = encoding.with_fields(
            classes=_arms(encoding, treatment, config),
            **{"positive": None, "negative": [], "time_column": None, "target_mean": 0.0, "target_deviation": 1.0},
        )
        propensity = _design(FAMILIES["logistic"], of_treatment, found.propensity, None, config)
        if len(propensity.terms) > _MAX_PROPENSITY_TERMS:
            raise Declined(f"model.propensity: takes {_MAX_PROPENSITY_TERMS:,} terms, not {len(propensity.terms):,}")
        return design._replace(treatment=treatment, propensity=propensity)

    @property
    def reference_cells(self) -> list[str]:
        """The groups that have no term of their own: first the `references`, then any cells of a formula."""
        return [*(f"the reference {column}={level}" for column, level in self.references.items()), *self.cells.names]

    @property
    def is_crosstab(self) -> bool:
        """Whether the fit could give away the table of one column's levels by the outcome."""
        is_plain = all(term.kind in ("intercept", "number", "level") for term in self.terms)
        return self.family.reveals_crosstab and len(self.columns) == 1 and is_plain

    def sample(self, rows: OwnRows, min_cell_size: int = 1) -> Sample:
        """Return a site's rows as terms. Only a missing value leaves a row out, and then of both stages."""
        data, examples = rows.data, rows.examples
        needed = self._recoded(rows, examples.x)
        is_used = np.ones(len(examples.y), bool)
        for column in self.encoding.tabular.columns or ():
            if column.name in needed and (self.drops_rows or not column.has_gaps):
                is_used &= ~np.isnan(needed[column.name])
        values = needed if is_used.all() else {name: column[is_used] for name, column in needed.items()}
        people = People(None if examples.group is None else examples.group[is_used], min_cell_size)
        sample = self._sample(values, self._labels(examples.y, data.labels)[is_used], people, data.origin)._replace(
            # Rows that only look alike are nobody's repeated visits.
            clusters=None if data.group_column == COPIES else people.ids,
            incomplete=int(np.sum(~is_used)),
            is_used=is_used,
            offset=self.offset and _given(self.offset, values) / self.encoding.labels.deviation,
            weights=self.weights and _positive(self.weights, values),
        )
        if not self.propensity:
            return sample
        first = self.propensity._sample(values, self._is_treated(values), people, data.origin)
        first = first._replace(clusters=sample.clusters, incomplete=sample.incomplete, weights=sample.weights)
        return sample._replace(propensity=first, has_rare_cell=sample.has_rare_cell or first.has_rare_cell)

    def _recoded(self, rows: OwnRows, x: np.ndarray) -> Values:
        """Return the values of each column that the fit needs, with the agreed codes."""
        tabular, agreed = rows.data.tabular, self.encoding.tabular.columns or []
        x = recoding(tabular.names or [], tabular.spellings, agreed)(x)
        exact = {expression.name for expression in (self.offset, self.weights) if expression}
        needed = {*exact, self.treatment, *(self.model_encoding.tabular.names or ())}
        needed.update(column.name for column in (self.propensity.columns if self.propensity else ()))
        constants = dict(self.encoding.arrays.constants)
        found = {}
        for place, (column, values) in enumerate(zip(agreed, x.T, strict=True)):
            if column.name not in needed:
                continue
            if column.name not in (tabular.names or ()):
                raise Declined(f"this site holds back the column {column.name}. See --allow-column and data.features.")
            if column.categories and (values == UNSEEN).any():
                raise Declined(unnamed_level_refusal(column.name))
            if place in constants and column.name not in exact:
                values = np.where(np.isnan(values), np.nan, constants[place])
            found[column.name] = np.ascontiguousarray(values, float)
        return found

    def _sample(self, values: Values, y: np.ndarray, people: People, origin: str) -> Sample:
        """Return the design matrix of the rows that are used, and the groups that disclosure control counts."""
        # A stratified model's gradients for robust errors are dense anyway.
        is_dense = self.family.is_stratified and people.ids is not None
        if self.formula:
            x = self.formula.matrix(self.terms, values, origin, is_dense)
        else:
            x = column_matrix(self.terms, self.model_encoding, values, origin, is_dense)
        categories = {column.name: column.categories or [] for column in self.columns}
        groups = [values[name] == categories[name].index(level) for name, level in self.references.items()]
        groups += (cells := list(self.cells.rows(values)))
        if self.family.outcome_cells:
            groups += self.cells.outcome_rows(values, self.family.outcome_cells(y))
        in_reference = np.array(groups, bool).reshape(len(groups), len(y))
        has_rare_cell = any(map(people.are_few, cells))
        return Sample(self.family, x, y, None, people, in_reference, 0, self.is_crosstab, has_rare_cell=has_rare_cell)

    def _labels(self, y: np.ndarray, info: LabelInfo) -> np.ndarray:
        """Return the labels as the likelihood takes them, in float64."""
        if self.encoding.classes:
            return self.encoding.encode_labels(y, {}).astype(float)
        y = np.array([info.numbers[label] for label in y] if y.dtype.kind == "U" else y, float)
        self.family.require_valid(y, info.extremes)
        return (y - self.encoding.labels.mean) / self.encoding.labels.deviation

    def _is_treated(self, values: Values) -> np.ndarray:
        assert self.treatment and self.propensity and self.propensity.encoding.classes
        codes = values[self.treatment]
        if categories := _column(self.encoding, self.treatment).categories:
            return (codes == categories.index(self.propensity.encoding.classes[1])).astype(float)
        if not np.isin(codes, (0, 1)).all():
            raise Declined(
                f"model.propensity: the treatment {self.treatment} must be 0 or 1, or have two categories. "
                f"For other codes, write a condition such as ({self.treatment} == 2) before the ~."
            )
        return codes

    def to_own_units(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the matrix and the shift that turn fitted coefficients into those of the unstandardised columns."""
        if self.formula:
            matrix = self.formula.to_own_units(self.terms)
        else:
            matrix = np.diag([1 / term.unit for term in self.terms])
        shift = np.zeros(len(self.terms))
        if not self.family.is_stratified:
            matrix[0] -= [term.centre / term.unit for term in self.terms]
            shift[0] = self.encoding.labels.mean
        return matrix * self.encoding.labels.deviation, shift

    def model(self, coefficients: np.ndarray, config: Config) -> TrainedModel:
        """Return the model with these fitted coefficients. Of two classes, the first has the logit 0."""
        encoding = self.model_encoding
        columns = encoding.tabular.columns or []
        has_intercept = not self.family.is_stratified
        bias, slopes = coefficients[:has_intercept].sum(), coefficients[has_intercept:]
        if self.formula:
            layer, kernel = LAYER, self.formula.kernel(slopes, Products.of(config, encoding))
        else:
            layer, kernel = "Dense_0", np.zeros(sum(column.width for column in columns))
            kernel[[term.feature for term in self.terms[has_intercept:]]] = slopes
        if self.offset:  # a feature whose coefficient is 1 in its own unit
            place = (encoding.tabular.names or []).index(self.offset.name)
            mean, unit = np.divide(encoding.scaling_of_columns[place], encoding.labels.deviation)
            kernel[-1 if self.formula else sum(column.width for column in columns[:place])] += unit
            bias += mean
        weights = np.zeros((len(kernel) + 1, encoding.outputs), np.float32)
        weights[:, -1] = [*kernel, bias]
        network = build_network(config, encoding)
        values = with_values(network.start, {layer: {"kernel": weights[:-1], "bias": weights[-1]}}, "newton")
        return TrainedModel(network, values, encoding, config)


def _design(
    family: Family, encoding: Encoding, formula: Formula | None, offset: Expression | None, config: Config
) -> Design:
    """Return the design of one stage: the outcome's or the treatment's."""
    names = [factor.column for factor in formula.factors] if formula else _columns_with_terms(encoding, config)
    if offset and offset.name in names and _column(encoding, offset.name).knots:
        raise Declined(f"model.offset: with data.bins, {offset.name} cannot be among data.features too")
    needed = [*names, *([offset.name] if offset else [])] or (formula.columns if formula else [])
    model_encoding = _narrowed(encoding, needed, offset and offset.name)
    references = reference_levels(encoding, config.model.reference)
    drops_rows = config.model.missing_values == "drop"
    terms = []
    if not family.is_stratified:
        terms.append(Term("(intercept)" if "intercept" in names else "intercept", "intercept"))
    coded = FormulaTerms(formula, encoding, references, config) if formula else None
    terms += coded.terms if coded else column_terms(model_encoding, names, references, not drops_rows)
    if not (needed and 0 < len(terms) <= MAX_TERMS):
        key = "model.formula" if formula else "data.features"
        raise Declined(
            f"method.name: newton takes 1 to {MAX_TERMS:,} terms, not {len(terms) * bool(needed):,}. See {key}."
        )
    columns = [column for column in encoding.tabular.columns or () if column.name in names]
    references = {name: level for name, level in references.items() if name in names}
    cells = Cells.of(coded.axes, family.reveals_crosstab) if coded else Cells()
    return Design(family, encoding, model_encoding, columns, terms, references, drops_rows, coded, cells, offset)


def _columns_with_terms(encoding: Encoding, config: Config) -> list[str]:
    """Return the features of a fit without a formula. By default, the offset and the weights are none of them."""
    names, found = encoding.tabular.names or [], config.expressions
    if listed := column_names(config.data.features):
        return [name for name in names if name in listed]
    others = {expression.name for expression in found.of_model if expression.type != "column"}
    for expression in filter(None, (found.offset, found.weights)):
        others.update(expression.columns, found.variables.raw_columns(expression.columns))
    return [name for name in names if name not in others]


def _require_columns(encoding: Encoding, config: Config) -> None:
    """Refuse a column of the model that the sites have not agreed on, and categories in the place of numbers."""
    for name, key in model_columns(config).items():
        if name not in (encoding.tabular.names or ()):
            reason = encoding.tabular.left_out.get(name, "it is no feature")
            raise Declined(f"{key}: the column {name} cannot be used, since {reason}")
    for expression in filter(None, (config.expressions.offset, config.expressions.weights)):
        if _column(encoding, expression.name).categories:
            raise Declined(f"{expression.source.key}: needs numbers, but {expression.name} holds categories")


def _column(encoding: Encoding, name: str) -> Column:
    return next(column for column in encoding.tabular.columns or () if column.name == name)


def _arms(encoding: Encoding, treatment: str, config: Config) -> list[Any]:
    """Return the two values of the treatment, of which the first is its reference."""
    if not (levels := _column(encoding, treatment).levels):
        return [0, 1]
    if len(levels) != 2:
        raise Declined(
            f"model.propensity: the treatment {treatment} must have two levels, but has {len(levels)}. "
            f"Write a condition such as ({treatment} == '{levels[-1]}') before the ~."
        )
    reference = reference_levels(encoding, config.model.reference)[treatment]
    return sorted(levels, key=lambda level: level != reference)


def _narrowed(encoding: Encoding, names: Collection[str], offset: str | None) -> Encoding:
    """Return the encoding of some of the columns. An offset is taken as it is, without bins and never as a constant."""
    agreed = encoding.tabular.columns or []
    places = [place for place, column in enumerate(agreed) if column.name in names]
    if len(places) == len(agreed) and not offset:
        return encoding
    columns = [replace(agreed[at], knots=None) if agreed[at].name == offset else agreed[at] for at in places]
    means, deviations = [], []
    for place, column in zip(places, columns, strict=True):
        mean, deviation = encoding.scaling_of_columns[place]
        means += [float(mean)] + [0.0] * (column.width - 1)
        deviations += [float(deviation)] + [1.0] * (column.width - 1)
    constants = [(at, value) for at, value in encoding.arrays.constants if at in places and agreed[at].name != offset]
    return encoding.with_fields(
        table=columns,
        columns=[column.name for column in columns],
        input_shape=(len(columns),),
        constants=[(places.index(at), value) for at, value in constants],
        **({"mean": means, "deviation": deviations} if encoding.arrays.mean else {}),
    )


def _given(expression: Expression, values: Values) -> np.ndarray:
    """Return an offset or the weights, which no term can stand in for where they are missing."""
    if np.isnan(values[expression.name]).any():
        line = config_line("data.where", [f"not missing({expression.text})"])
        raise InputError(
            f"{expression.source.key}: a row lacks its value, which cannot be marked. Leave it out: {line}"
        )
    return values[expression.name]


def _positive(weights: Expression, values: Values) -> np.ndarray:
    """Return the weights. A row with the weight 0 would count among the people behind a fit in which it has no part."""
    if ((given := _given(weights, values)) <= 0).any():
        line = config_line("data.where", [f"{weights.text} > 0"])
        raise InputError(
            f"model.weights: must be above 0, but a row has 0 or less. If that is a code for a missing value, list it "
            f"in data.missing. To leave such rows out, set {line}"
        )
    return given
