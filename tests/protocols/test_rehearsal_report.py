"""What a rehearsal checks before it starts, and the figures and notes that it reports."""

import json

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from statsmodels.genmod.families import Poisson

import fedjax_ssp as fs
from fedjax_ssp.cli import main
from fedjax_ssp.data.survival import kaplan_meier
from fedjax_ssp.disclosure.cells import People
from fedjax_ssp.disclosure.survival import released_life_table
from fedjax_ssp.errors import InputError
from fedjax_ssp.expressions.expression import parse
from fedjax_ssp.expressions.formula import parse_formula
from fedjax_ssp.report.formatting import interval_texts

PLAN = """
title = "Doses"
purpose = "To learn whether the dose matters"
investigator = "The statistics unit"
expires = 2099-12-31
data.source = "rows.csv"
data.device_column = "ward"
data.derive = { old = "age >= 60", band = "if_else(age < 50, 'young', 'older')", scaled = "dose / 10" }

[[analysis]]
name = "first"
kind = "describe"
data.by = "band"
data.features = ["age", "pulse", "scaled"]

[[analysis]]
name = "curve"
kind = "regression"
model.formula = "pressure ~ spline(age, 35, 55, 75) + log(income) + (pulse >= 70)"
data.where = ["income > 0"]

[[analysis]]
name = "rate"
kind = "regression"
model.formula = "died ~ old"
model.family = "poisson"
model.offset = "log(years)"
model.site_estimates = ["old"]

[[analysis]]
name = "scores"
kind = "evaluate"
of = "curve"
data.by = 'band'
"""


def table(rows=900):
    random = np.random.default_rng(3)
    age, ward = random.integers(30, 80, rows), np.arange(rows) % 3
    years = random.exponential(20, rows)
    years[:3] = 0.002  # a few early deaths make the Pearson dispersion huge
    return pd.DataFrame(
        {
            "ward": np.array(["a", "b", "c"])[ward],
            "age": age,
            "dose": random.normal(50, 5, rows).round(1),
            "pulse": np.where((ward == 2) & (random.random(rows) < 0.7), np.nan, random.normal(70, 8, rows).round()),
            "income": np.where(np.arange(rows) % 100 == 1, 0, random.lognormal(10, 0.4, rows).round()),
            "pressure": (110 + age**2 / 200 + random.normal(0, 9, rows)).round(1),
            "years": years.clip(max=10),
            "died": (years < 10).astype(int),
        }
    )


ROWS = table()


def rehearse(folder, plan):
    ROWS.to_csv(folder / "rows.csv", index=False)
    (folder / "plan.toml").write_text(plan)
    return fs.protocol(folder / "plan.toml", out=folder / "out")


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    return rehearse(tmp_path_factory.mktemp("rehearsal"), PLAN)["first"].parent


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("died ~ old", "died ~ old + bnad", "analysis rate.*no column bnad.*Did you mean band"),
        ('["old"]', '["odl"]', "analysis rate.*has no term odl"),
        ("'band'", "'bnad'", "analysis scores.*no column bnad"),
        ("income > 0", "income != NA", r"not missing\(x\)"),
        ("income > 0", "ward == b", "in quotes, as in 'b'"),
    ],
)
def test_a_mistake_in_a_later_analysis_is_found_before_the_first_runs(tmp_path, right, wrong, message):
    with pytest.raises(InputError, match=message):
        rehearse(tmp_path, PLAN.replace(right, wrong))
    assert not (tmp_path / "out" / "first").exists()


@pytest.mark.slow
def test_an_analysis_takes_only_the_shared_variables_that_it_or_its_evaluation_uses(out):
    analyses = json.loads((out / "protocol.json").read_text())["analyses"]
    derived = [set(analysis["keys"]["data.derive"]) for analysis in analyses]
    assert derived == [{"band", "scaled"}, {"band"}, {"old"}, {"band"}]


@pytest.mark.slow
def test_the_reports_have_the_notes_and_the_plans_own_words(out):
    report, own = (out / "report.html").read_text(), (out / "curve" / "report.html").read_text()
    (difference,) = json.loads((out / "first" / "description.json").read_text())["differences"]
    assert f"c: pulse {difference['how']}" in report and "<td>band</td>" not in report.partition("1. first</h")[0]
    assert "pulse &gt;= 70" in own.partition("How the columns were read")[2] and "pulse_" not in own.split("Config")[0]


@pytest.mark.slow
def test_rare_events_in_person_time_get_no_advice_to_widen_right_standard_errors(out):
    model = smf.glm("died ~ I(age >= 60)", ROWS, family=Poisson(), offset=np.log(ROWS.years))
    assert (model.fit(cov_type="HC0").bse / model.fit().bse).max() < 1.05
    summary = json.loads((out / "rate" / "summary.json").read_text())
    assert summary["dispersion"] > 10 and not any("dispersion" in note for note in summary["notes"])


@pytest.mark.slow
def test_a_splines_band_is_that_of_statsmodels(out):
    used = ROWS[ROWS.income > 0].dropna()
    spline = "cr(age, knots=[55], lower_bound=35, upper_bound=75, constraints='center')"
    fit = smf.ols(f"pressure ~ {spline} + np.log(income) + I(pulse >= 70)", used).fit()
    ages, effects, errors = json.loads((out / "curve" / "curves.json").read_text())["shapes"]["columns"]["age"]
    mean = fs.load_model(out / "curve")._encoding.scaling_of_columns[0][0]
    rows = pd.DataFrame({"age": [mean, *ages], "income": 1.0, "pulse": 70})
    x = fit._transform_predict_exog(rows)[0]
    expected = fit.t_test(np.asarray(x)[1:] - np.asarray(x)[0])
    np.testing.assert_allclose(effects, expected.effect, atol=1e-3)
    np.testing.assert_allclose(errors, expected.sd, rtol=1e-4)


@pytest.mark.slow
def test_predict_writes_a_line_for_every_row_and_no_number_for_an_undefined_one(out, capsys, caplog):
    rows = out.parent / "rows.csv"
    assert not main(["predict", str(out / "curve"), str(rows), "--keep", "income"])
    printed = capsys.readouterr()
    (out.parent / "predictions.csv").write_text(printed.out)
    found = pd.read_csv(out.parent / "predictions.csv")
    assert found.income.tolist() == ROWS.income.tolist() and "9 of 900" in printed.err + caplog.text
    assert found.prediction.isna().tolist() == (ROWS.income == 0).tolist()
    expected = fs.load_model(out / "curve").predict(ROWS[ROWS.income > 0])
    np.testing.assert_allclose(found.prediction.dropna(), expected, rtol=1e-6)


@pytest.mark.parametrize("smallest_cell", [1, 5])
@pytest.mark.parametrize("digits", [-3, 0, 3])
def test_the_numbers_at_risk_are_those_at_each_time(smallest_cell, digits):
    random = np.random.default_rng(0)
    sites = []
    for end in (1100, 5100, 5100):  # the first has a finer grid, and many leave just before the end
        deaths, leaves = random.exponential(9000, 2000), end - random.exponential(150, 2000).clip(max=500)
        times = np.minimum(deaths, leaves).round(digits).clip(min=1)
        sites.append(np.where(deaths < leaves, times, -times))
    curve = kaplan_meier([released_life_table(y, People(None, smallest_cell), smallest_cell) for y in sites])
    truth = [np.sum(np.abs(sites) >= time) for time in curve["time"]]
    assert curve["time"][-1] >= 5000
    assert np.abs(np.subtract(curve["at_risk"], truth)).max() <= (smallest_cell - 1) * len(sites)


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("y ~ age + (1|site)", "no random effects.*the term site"),
        ("y ~ (1 + age | site)", "no random effects"),
        ("y ~ (age > 3 | ill)", r"Write or\."),
        ("y ~ (a + b + c)^2", r"a \* b \+ a \* c \+ b \* c"),
        ("y ~ sex + age/10", r"I\(age / 10\)"),
        ("y ~ age * 2", r"I\(age \* 2\)"),
        ("y ~ .", "leave the formula out"),
        ("!is.na(x)", r"not missing\(x\)"),
    ],
)
def test_what_users_of_r_type_gets_advice_that_keeps_its_meaning(text, advice):
    with pytest.raises(InputError, match=advice):
        (parse_formula if "~" in text else parse)("key", text)


def test_a_ratio_keeps_its_trailing_zeros():
    assert interval_texts([1.106, 1.1, 1.12]) == ["1.106", "1.100", "1.120"]
    assert interval_texts([1600, 1390, 1840]) == ["1600", "1390", "1840"]
