"""A protocol on local files: its plan, its report, and how it is continued."""

import json

import numpy as np
import pandas as pd
import pytest

import fedjax_ssp as fs
from fedjax_ssp.cli import main
from fedjax_ssp.protocols.plan import read_plan
from tests.helpers import code_blocks
from tests.protocols.plans import PLAN, ROWS, write_plan

pytestmark = pytest.mark.usefixtures("one_accelerator")
LAST = '\n[[analysis]]\nname = "last"\n'


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (LAST + 'kind = "regression"\nmodel.formula = "ill ~ lg(age)"', "analysis last: model.formula"),
        (LAST + 'kind = "regression"\nmodel.fromula = "ill ~ age"', "analysis last: model.fromula: unknown key"),
        (LAST + 'kind = "regression"\nlocal.steps = 3', "analysis last: local.steps: would have no effect"),
        (LAST + 'kind = "describe"\nmodel.formula = "ill ~ age"', "model.formula: describe does not obey it"),
        (LAST + 'kind = "regression"\ndata.by = "ward"', "data.by: a regression does not obey it"),
        (LAST + 'kind = "train"', "analysis last: kind: a protocol does not train"),
        (LAST + 'kind = "descibe"', "Did you mean describe"),
        (LAST + 'kind = "evaluate"', "analysis last: name its model"),
        (LAST + 'kind = "evaluate"\nof = "Table 1"', "of: no earlier regression"),
        (LAST + 'kind = "evaluate"\nof = "adjusted"\nmodel.ridge = 2', "model.ridge: would have no effect"),
        (LAST + 'kind = "evaluate"\nrun = "nowhere"', "analysis last: .*not a run folder"),
        (LAST, "analysis last: kind: is needed"),
        ('[[analysis]]\nname = "table 1"\nkind = "describe"', "an earlier analysis has it too"),
        ('[[analysis]]\nname = "../up"\nkind = "describe"', "name: names a folder"),
    ],
)
def test_a_mistake_in_the_last_analysis_is_refused_before_the_first(more, message, tmp_path):
    with pytest.raises(fs.InputError, match=message):
        fs.protocol(write_plan(tmp_path, PLAN + more), out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("heading", [{"title": None}, {"purpose": " "}, {"expires": "soon"}, {"expires": 2030}])
def test_a_plan_needs_its_heading(heading, tmp_path):
    with pytest.raises(fs.InputError, match=f"plan.toml: {next(iter(heading))}: "):
        fs.protocol(write_plan(tmp_path, **heading), out=tmp_path / "out")


def test_an_analysis_narrows_the_shared_cohort_and_its_formula_replaces_the_shared_label(tmp_path):
    more = 'kind = "regression"\nmodel.formula = "weight ~ old"\ndata = { where = ["ill"], derive = { a = "age" } }'
    keys = read_plan(write_plan(tmp_path, PLAN + LAST + more), is_served=False).analyses[-1].config.data
    assert (keys.label_column, keys.where, list(keys.derive)) == ("weight", ["age >= 25", "ill"], ["old", "a"])


def test_an_expired_plan_asks_no_site(tmp_path):
    pytest.importorskip("aiohttp", reason="needs the sites extra")
    with pytest.raises(fs.InputError, match="has expired, on 2001-01-01"):
        fs.protocol(write_plan(tmp_path, expires="2001-01-01"), out=tmp_path / "out", keys=tmp_path, listen="unused")


@pytest.mark.slow
def test_the_manuals_plan_is_rehearsed_and_a_failure_keeps_the_earlier_analyses(tmp_path):
    plan, out = write_plan(tmp_path), tmp_path / "out"
    example = next(text for language, text in code_blocks("docs/how-to/protocols.md") if language == "toml")
    plan.write_text(example + LAST + 'kind = "regression"\nmodel.formula = "ill ~ age + weight + I(2 * age)"')
    with pytest.raises(fs.RunError, match=r"analysis last: .*collinear"):
        fs.protocol(plan, out=out)
    report = (out / "report.html").read_text()
    assert (report.count("<td>finished</td>"), report.count("<td>not finished</td>")) == (3, 1)


@pytest.mark.slow
def test_a_rehearsal_ends_in_one_report_and_is_continued_only_with_its_own_plan(tmp_path, capsys):
    plan, out = write_plan(tmp_path), tmp_path / "out"
    folders = fs.protocol(plan, out=out)
    keys = {"source": str(tmp_path / "hospitals"), "derive": {"old": "age >= 65"}, "where": ["age >= 25"]}
    alone = fs.train(config=fs.Config(data=keys, model={"formula": "ill ~ old + log(weight) + ward"}))
    fitted = pd.read_csv(folders["adjusted"] / "coefficients.csv").select_dtypes("number")
    np.testing.assert_allclose(fitted, pd.DataFrame(alone.coefficients)[fitted.columns].astype(float))
    scores = json.loads((folders["validation"] / "validation.json").read_text())
    assert scores["examples"] == ((ROWS.age >= 25) & (ROWS.ward == "heart")).sum()

    report = (out / "report.html").read_text()
    for words in (
        "Weight &lt;b&gt;and",
        "The statistics unit",
        "<td>ill</td>",
        "north, south",
        "a logistic regression with the",
    ):
        assert words in report
    (out / "report.html").unlink()
    assert main(["report", str(out)]) == 0 and (out / "report.html").read_text() == report

    write_plan(tmp_path, PLAN.replace("+ ward", ""))
    assert main(["protocol", str(plan), "--out", str(out)]) == 2
    assert "another plan: in the analysis adjusted" in capsys.readouterr().err
    write_plan(tmp_path)
    ROWS[:100].drop(columns="hospital").to_csv(tmp_path / "hospitals" / "north.csv", index=False)
    with pytest.raises(fs.InputError, match="data differs"):
        fs.protocol(plan, out=out)
