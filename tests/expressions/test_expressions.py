"""The language of filters and derived variables: its values, and the mistakes that it refuses."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fedjax_ssp as fs
from fedjax_ssp.expressions.evaluation import Evaluator
from fedjax_ssp.expressions.expression import FUNCTIONS
from fedjax_ssp.expressions.formula import parse_formula

NAN, UNDEFINED = np.nan, np.inf
ROWS = pd.DataFrame(
    {"age": [17, 40, 70, NAN], "crp": [0, 1, 8, 4], "sex": ["f", "m", None, "f"], "bl.pd_avg": [1, 0, 1, 2]}
)


class FrameCells:
    def numbers(self, column):
        return ROWS[column].to_numpy(float) if column != "sex" else np.zeros(len(ROWS))

    def equals(self, column, value):
        return np.where(self.is_missing(column), NAN, ROWS[column] == value)

    def is_missing(self, column):
        return ROWS[column].isna().to_numpy()


def values(text, **others):
    variables = fs.Config(data={"derive": {"value": text, **others}}).expressions.variables
    return np.broadcast_to(Evaluator(FrameCells(), variables).variable("value"), len(ROWS))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("age - crp - 1", [16, 38, 61, NAN]),
        ("crp / 2 * 4 + -2 ** 2", [-4, -2, 12, 4]),
        ("2 ^ crp ^ 0.5", 2 ** np.sqrt([0, 1, 8, 4])),
        ("log2(crp)", [UNDEFINED, 0, 3, 2]),
        ("1 / (1 / crp)", [UNDEFINED, 1, 8, 4]),
        ("sqrt(crp - 1) > 1", [UNDEFINED, 0, 1, 1]),
        ("if_else(crp > 0, log2(crp), -1)", [-1, 0, 3, 2]),
        ("crp > 0 and log(crp) > 1", [0, 0, 1, 1]),
        ("18 <= Age < 65", [0, 1, 0, NAN]),
        ("age > 18 OR crp == 4", [0, 1, 1, 1]),
        ("age > 18 and sex == 'f'", [0, 0, NAN, NAN]),
        ('not sex != "f"', [1, 0, NAN, 1]),
        ("sex not in ['m', 'x']", [1, 0, NAN, 1]),
        ("crp + 1 in (1, 5)", [1, 0, 0, 1]),
        ("missing(sex) + missing(age * 2)", [0, 0, 1, 1]),
        ("coalesce(if_else(age > 60, blank(), age), crp)", [17, 40, 8, 4]),
        ("min(age, 50, 10 * crp) + max(crp, 2) + floor(abs(-1.5))", [3, 13, 59, NAN]),
        ("not `BL.PD avg`", [0, 1, 0, UNDEFINED]),
        ("(age >= 65) == true", [0, 0, 1, NAN]),
    ],
)
def test_values_by_hand(text, expected):
    np.testing.assert_allclose(values(text), expected)


def test_variables_use_each_other_in_any_order():
    band = "if_else(years < 18, 'young', if_else(years < 65, 'adult', 'old'))"
    found = values("alias == 'old' or gender == 'm'", alias="band", band=band, years="age", gender="sex")
    np.testing.assert_array_equal(found, [0, 1, 1, NAN])
    chain = {f"v{number}": f"v{number + 1} + 1" for number in range(198)} | {"v198": "crp"}
    np.testing.assert_array_equal(values("v0", **chain), ROWS.crp + 198)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"data.where": "age >= and x"}, "data.where: at character 12"),
        ({"data.where": "sex = 'f'"}, "character 5: = is not expected here. To compare, write =="),
        ({"data.where": "a > 1 & b > 1"}, "Write and"),
        ({"data.where": "sex == \u2018f\u2019"}, "straight quotation"),
        ({"data.where": "body mass > 1"}, "backticks"),
        ({"data.where": "(age > 1"}, "not closed"),
        ({"data.where": "age + 1"}, "true or false"),
        ({"data.where": "age > 'old'"}, "character 7: a number is needed"),
        ({"data.where": "sex == 'f\u202e'"}, "invisible"),
        ({"data.where": "is.na(age)"}, "Did you mean missing"),
        ({"data.where": "__import__('os')"}, "no function"),
        ({"data.where": "open('x').read()"}, "not expected"),
        ({"data.where": "age[0] > 1"}, "not expected"),
        ({"data.where": "mean(age) > 1"}, "no function"),
        ({"data.where": "(" * 1500 + "a" + ")" * 1500}, "nested more than 40"),
        ({"data.where": "a or " * 1000 + "a"}, "the limit is 4,000"),
        ({"data.derive": {"a": "b + 1", "b": "a"}}, "defined by itself"),
        ({"data.derive": {"a": "if_else(x, 'old', 1)"}}, "data.derive.a: at character 19"),
        ({"data.derive": {"a": "if_else(x, 'old', 'new')"}, "data.where": "a == 'Old'"}, "It has old, new"),
        ({"data.derive": {"a": "if_else(x, 'old', 'new')", "b": "a + 1"}}, "a holds texts"),
        ({"model.formula": "age + sex"}, "needs a ~"),
        ({"model.formula": "y ~ age ** 2"}, r"inside I\(\)"),
        ({"model.formula": "y ~ sex + age > 65"}, "in brackets"),
        ({"model.formula": "y ~ age - 1"}, "intercept always stays"),
        ({"model.formula": "y ~ a - b"}, "no term b to remove"),
        ({"model.formula": "y ~ spline(age, 60, 40, 80)"}, "character 21: knots"),
        ({"model.formula": "y ~ y + age"}, "outcome cannot be a term"),
        ({"model.formula": "y ~ " + " * ".join("abcdefghijklmnopqrstuvwx")}, "over 500 terms"),
    ],
)
def test_a_mistake_is_refused_with_its_place(keys, message):
    with pytest.raises(fs.InputError, match=message):
        fs.load_config(None, keys)


@pytest.mark.parametrize("terms", ["a * b * c - a:c", "(a + b):(c + a) + d", "a:b + b:a + 1 + (a + c) * log(d)"])
def test_a_formula_has_the_terms_that_formulaic_finds(terms):
    from formulaic import Formula

    ours = [":".join(factor.written for factor in term) for term in parse_formula("key", f"y ~ {terms}").terms]
    assert ["1", *ours] == [str(term) for term in Formula(terms)]


def test_the_columns_behind_every_key_are_known():
    keys = {"data.derive": {"bmi": "kg / m ** 2"}, "data.where": "adult", "data.test_where": "year > 2020"}
    keys |= {"model.formula": "Surv(days, died) ~ spline(log(bmi), 1, 2, 3):C(Ward)", "model.weights": "1 / p"}
    keys |= {"model.offset": "log(n)", "model.propensity": "(dose > 0) ~ sex"}
    found = fs.load_config(None, keys).expressions.raw_columns
    assert set(found) == {"kg", "m", "adult", "year", "days", "died", "ward", "p", "n", "dose", "sex"}


NUMBERS = st.recursive(
    st.sampled_from(["age", "crp", "2", "0.5", "-1"]),
    lambda inner: st.one_of(
        st.builds("{} {} {}".format, inner, st.sampled_from("+-*"), inner),
        st.builds("{}({})".format, st.sampled_from(["", "abs", "-"]), inner),
    ),
)
WORDS = [
    *FUNCTIONS,
    *[
        "age",
        "crp",
        "sex",
        "band",
        "1",
        "0",
        "1e308",
        "'f'",
        "'old'",
        "and",
        "or",
        "not",
        "in",
        "spline",
        "I",
        "C",
        "Surv",
        "==",
        "!=",
        "<",
        "**",
        "`",
        "'",
        "\x00",
        "é",
    ],
]
SOUP = st.lists(st.sampled_from([*WORDS, *"()[],+-*/:~"]), max_size=12).map(" ".join)
GRAMMATICAL = st.recursive(
    st.sampled_from(["age", "crp", "sex", "band", "1", "0", "1e308", "'f'", "'old'", "blank()"]),
    lambda inner: st.one_of(
        st.builds(
            "{} {} {}".format,
            inner,
            st.sampled_from(["+", "-", "*", "/", "**", ":", "==", "!=", "<", "and", "or"]),
            inner,
        ),
        st.builds("{} in [{}]".format, inner, inner),
        st.builds(
            "{}({})".format,
            st.sampled_from([*FUNCTIONS, "", "not ", "-", "I", "C", "spline"]),
            st.lists(inner, min_size=1, max_size=3).map(", ".join),
        ),
    ),
    max_leaves=8,
)


@given(NUMBERS)
def test_arithmetic_agrees_with_pandas(text):
    np.testing.assert_allclose(values(text), ROWS.eval(f"{text} + 0 * crp", engine="python"))


@settings(max_examples=300)
@given(st.one_of(GRAMMATICAL, SOUP, st.text(max_size=20)))
def test_any_text_is_computed_or_refused(text):
    for attempt in (
        lambda: values(text, band="if_else(age > 65, 'old', 'young')").dtype == float,
        lambda: parse_formula("model.formula", f"y ~ {text}"),
    ):
        try:
            assert attempt()
        except fs.InputError as error:
            assert str(error).startswith(("data.derive.", "model.formula"))
        except KeyError as error:  # a column that the rows lack
            assert error.args[0] not in ROWS
