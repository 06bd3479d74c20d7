"""The expressions and formulas in a config, parsed."""

from typing import NamedTuple

from fedjax_ssp.config.sections.data import DataConfig
from fedjax_ssp.config.sections.model import ModelConfig
from fedjax_ssp.errors import InputError
from fedjax_ssp.expressions.expression import Expression, parse, parse_condition
from fedjax_ssp.expressions.formula import Formula, parse_formula
from fedjax_ssp.expressions.variables import Variables
from fedjax_ssp.inputs.text import column_name, printable


class Expressions(NamedTuple):
    """Everything in a config that is written in the language of expressions."""

    # Those of `data.derive`, and under its `Expression.name` each other expression that makes a column, as log(crp).
    variables: Variables
    where: list[Expression]
    test_where: Expression | None
    formula: Formula | None
    propensity: Formula | None
    offset: Expression | None
    weights: Expression | None
    # Each key's text, as in "data.derive.bmi: weight / height ** 2".
    shown: list[str]

    @property
    def of_model(self) -> list[Expression]:
        """The variables of the formulas, the offset and the weights."""
        in_formulas = [part for formula in (self.formula, self.propensity) if formula for part in formula.expressions]
        return [*in_formulas, *filter(None, [self.offset, self.weights])]

    @property
    def written(self) -> dict[str, str]:
        """The text of each of the model's expressions that makes a column, by that column's name."""
        return {expression.name: expression.text for expression in self.of_model if expression.type != "column"}

    @property
    def conditions(self) -> list[Expression]:
        return [*self.where, *filter(None, [self.test_where])]

    @property
    def all(self) -> list[Expression]:
        return [*self.variables.values(), *self.conditions, *self.of_model]

    @property
    def raw_columns(self) -> list[str]:
        """The columns of the file that any of them reads."""
        return self.variables.raw_columns(column for expression in self.all for column in expression.columns)


def parse_expressions(data: DataConfig, model: ModelConfig) -> Expressions:
    """Return the expressions of a config, or raise an `InputError` with the place of the first mistake."""
    derived = {}
    for written, text in data.derive.items():
        key = f"data.derive.{printable(written[:200])}"
        if not (name := column_name(written)) or name in derived:
            raise InputError(f"{key}: needs a name of its own. Capitals, spaces and hyphens make no difference.")
        derived[name] = parse(key, text)
    found = Expressions(
        Variables({}),
        [parse_condition("data.where", text) for text in data.where],
        None if data.test_where is None else parse_condition("data.test_where", data.test_where),
        None if model.formula is None else parse_formula("model.formula", model.formula),
        None if model.propensity is None else parse_formula("model.propensity", model.propensity),
        None if model.offset is None else parse("model.offset", model.offset),
        None if model.weights is None else parse("model.weights", model.weights),
        [],
    )
    unnamed = {expression.name: expression for expression in found.of_model if expression.type != "column"}
    if taken := sorted(unnamed.keys() & derived.keys()):
        raise InputError(f"{derived[taken[0]].source.key}: its name is an expression that the model has too")
    variables = Variables(derived | unnamed)
    conditions = found.conditions
    for condition in conditions:
        variables.check(condition, as_number=True)
    # An interaction or a spline can single out a person too, so a formula is shown even if it has only columns.
    formulas = [formula.outcome for formula in (found.formula, found.propensity) if formula]
    shown = [*derived.values(), *conditions, *formulas, *filter(None, [found.offset, found.weights])]
    return found._replace(variables=variables, shown=[f"{part.source.key}: {part.source.text}" for part in shown])
