"""A regression's formula, such as `died ~ treated * sex + log(crp) + spline(age, 40, 60, 80)`."""

import functools
import itertools
from typing import NamedTuple

from fedjax_ssp.expressions.expression import Expression, checked, parse
from fedjax_ssp.expressions.syntax import Node, Source, read, ungrouped

MAX_TERMS = 500  # as written; a factor's levels and a spline's pieces count as one
MAX_KNOTS = 12
_AS_CATEGORIES = ("c", "factor", "as.factor")


class Factor(NamedTuple):
    """One variable of a formula."""

    written: str  # without any `C(…)`
    expression: Expression  # its values, before any spline
    knots: tuple[float, ...] = ()  # of a natural cubic spline, with the two boundary knots
    is_categorical: bool = False  # by `C(…)`; a column may also be so by its cells

    @property
    def column(self) -> str:
        """The name of the table's column with its values."""
        return self.expression.name


# The factors that are multiplied. A main effect has one.
Term = tuple[Factor, ...]


class Formula(NamedTuple):
    """A parsed formula. Main effects come first among the terms, then pairs, and so on."""

    outcome: Expression
    time: Expression | None  # of `Surv(time, event)`
    terms: tuple[Term, ...]

    @property
    def factors(self) -> list[Factor]:
        return list({_identity(factor): factor for term in self.terms for factor in term}.values())

    @property
    def columns(self) -> list[str]:
        """The names of the table's columns that its terms take."""
        return list(dict.fromkeys(expression.name for expression in self._inputs))

    @property
    def expressions(self) -> list[Expression]:
        """Those of the outcome, of any time, and of the terms."""
        return [self.outcome, *([self.time] if self.time else []), *self._inputs]

    @property
    def _inputs(self) -> list[Expression]:
        # A model needs a column, so y ~ 1 gets a constant one.
        return [factor.expression for factor in self.factors] or [parse(self.outcome.source.key, "(1)")]


@functools.lru_cache(maxsize=64)
def parse_formula(key: str, text: str) -> Formula:
    """Return the formula in a config key, or raise an `InputError` with the place of its first mistake."""
    source, root = read(key, text, "formula")
    left, right = root.parts
    time = None
    if left.kind == "call" and left.value == "surv":
        if len(left.parts) != 2:
            raise source.mistake(left.start, "write Surv(time, event).")
        time, left = checked(source, left.parts[0]), left.parts[1]
    outcome = _factor(source, left).expression
    # One spelling for each factor, so that log(x) and log( x ) are the same.
    spellings: dict[object, Factor] = {}
    terms = [
        tuple(spellings.setdefault(_identity(factor), factor) for factor in term) for term in _terms(source, right)
    ]
    for factor in spellings.values():
        if factor.column in (outcome.name, time and time.name):
            raise source.mistake(factor.expression.root.start, "the outcome cannot be a term too.")
    return Formula(outcome, time, tuple(sorted(terms, key=len)))


def _terms(source: Source, node: Node) -> list[Term]:
    """Expand +, -, * and : as R does."""
    inner = ungrouped(node)
    if inner.kind == "number" and inner.value == 1:
        return []
    if inner.kind not in ("sum", "product", "interaction"):
        if node.kind in ("either", "both", "denial", "comparison", "membership"):
            raise source.mistake(node.start, "put a condition in brackets, as in sex + (age >= 65).")
        if inner.kind == "power" and ungrouped(inner.parts[0]).kind == "sum":
            advice = "for the terms and all their pairs, write a * b + a * c + b * c."
            raise source.mistake(node.start, f"{advice} Only for the square of a sum, write I((a + b) ** 2).")
        if inner.kind in ("power", "signed"):
            raise source.mistake(node.start, "put arithmetic inside I(), as in I(age ** 2).")
        return [(_factor(source, node),)]
    terms = _terms(source, inner.parts[0])
    for operator, part in zip(inner.value or ":" * len(inner.parts), inner.parts[1:], strict=False):
        number = ungrouped(part)
        if number.kind == "number" and number.value not in (0, 1) and inner.kind != "interaction":
            example = f"I(age {operator} {source.written(number)})"
            raise source.mistake(part.start, f"put arithmetic inside I(), as in {example}.")
        if operator == "/":
            ratio = "put a ratio inside I(), as in I(weight / height)."
            raise source.mistake(part.start, f"{ratio} For b nested in a, write a + a:b.")
        others = _terms(source, part)
        if operator != "+" and not others:
            raise source.mistake(part.start, "the intercept always stays, and 1 can only be added.")
        if operator == "-":
            if absent := _without(others, terms):
                written = ":".join(factor.written for factor in absent[0])
                raise source.mistake(part.start, f"there is no term {written} to remove. To subtract, write I(a - b).")
            terms = _without(terms, others)
        elif operator == "+":
            terms = _different([*terms, *others])
        elif len(terms) * len(others) > MAX_TERMS:
            raise source.mistake(part.start, f"this makes over {MAX_TERMS} terms.")
        else:
            pairs = itertools.product(terms, others)
            products = [tuple({_identity(factor): factor for factor in a + b}.values()) for a, b in pairs]
            terms = _different(products if operator == ":" else [*terms, *others, *products])
        if len(terms) > MAX_TERMS:
            raise source.mistake(part.start, f"this makes over {MAX_TERMS} terms.")
    return terms


def _factor(source: Source, node: Node) -> Factor:
    node = ungrouped(node)
    name = node.value if node.kind == "call" else ""
    if name == "spline":
        return _spline(source, node)
    if name in ("ns", "bs", "cr", "rcs", "poly"):
        raise source.mistake(node.start, "write spline(age, 40, 60, 80), with knots that all the sites can share.")
    if name in ("offset", "strata"):
        remedy = "put it in model.offset." if name == "offset" else "Cox's model is stratified by site, and by no more."
        raise source.mistake(node.start, remedy)
    if name in ("i", *_AS_CATEGORIES) and len(node.parts) != 1:
        raise source.mistake(node.start, "this takes one argument. A reference level goes in model.reference.")
    expression = checked(source, node.parts[0] if name in ("i", *_AS_CATEGORIES) else node)
    if not expression.columns:
        raise source.mistake(node.start, "a column is needed here. A name with spaces goes between `backticks`.")
    if name in _AS_CATEGORIES:
        return Factor(expression.text.strip("`"), expression, is_categorical=True)
    written = source.written(node)
    return Factor(written.strip("`") if node.kind == "column" else written, expression)


def _spline(source: Source, node: Node) -> Factor:
    if not 3 <= len(node.parts) - 1 <= MAX_KNOTS:
        raise source.mistake(node.start, f"a spline takes 3 to {MAX_KNOTS} knots, as in spline(age, 40, 60, 80).")
    subject, *knots = node.parts
    for place, knot in enumerate(knots):
        if knot.kind != "number" or (place and knot.value <= knots[place - 1].value):
            raise source.mistake(knot.start, "knots are numbers, each above the one before.")
    expression = checked(source, subject)
    if expression.type in ("text", "condition") or not expression.columns:
        raise source.mistake(subject.start, "a spline is of a column of numbers.")
    return Factor(source.written(node), expression, tuple(knot.value for knot in knots))


def _identity(factor: Factor) -> object:
    return _shape(factor.expression.root), factor.knots, factor.is_categorical


def _shape(node: Node) -> object:
    node = ungrouped(node)
    return node.kind, node.value, tuple(map(_shape, node.parts))


def _factors_of(term: Term) -> frozenset[object]:
    return frozenset(map(_identity, term))


def _different(terms: list[Term]) -> list[Term]:
    firsts: dict[frozenset[object], Term] = {}
    for term in terms:
        firsts.setdefault(_factors_of(term), term)
    return list(firsts.values())


def _without(terms: list[Term], others: list[Term]) -> list[Term]:
    removed = set(map(_factors_of, others))
    return [term for term in terms if _factors_of(term) not in removed]
