"""Rule 4: the same files and config give the same estimates locally and served, or the local run says why not."""

import contextlib

import numpy as np
import pandas as pd
import pytest

import fedjax_ssp as fs
from tests.disclosure.cohorts import cohort
from tests.sites.federation import SOON, Federation

pytestmark = pytest.mark.usefixtures("one_accelerator")
MODELS = [
    {},
    {"data.label_column": "income", "data.task": "regression"},
    {"data.time_column": "days"},
    {"model.ridge": 5},
    {"model.missing_values": "mark"},
    {"data.bins": 3},
    {"data.levels": {"therapy": ["oral", "none", "insulin"]}},
]
FLAWS = {
    "none": lambda rows: rows,
    "a rare level here": lambda rows: rows.assign(therapy=["insulin"] * 2 + ["none", "oral"] * (len(rows) // 2 - 1)),
    "a level that nobody may name": lambda rows: rows.assign(therapy=rows.therapy.mask(rows.index < 4, "pump")),
    "a rare outcome": lambda rows: rows.assign(died=1 * (rows.index < 3)),
    "an extreme value": lambda rows: rows.assign(
        age=rows.age.mask(rows.index == 9, 600), died=rows.died.mask(rows.index == 9, 0)
    ),
    "too few rows": lambda rows: rows[:12],
}


@pytest.fixture
def standing_federation(tmp_path):
    with contextlib.ExitStack() as stack:
        yield lambda tables, **policy: stack.enter_context(Federation(tmp_path, *tables).standing(tables, **policy))


def study(number):
    """Return the sites' tables and the keys. The first studies have no flaw, and the rest a random model."""
    rng = np.random.default_rng(number)
    tables = {name: cohort(2 * rng.integers(40, 70), 10 * number + at) for at, name in enumerate(("east", "north"))}
    for rows in tables.values():
        rows.loc[rng.choice(rows.index[10:], rng.integers(3, 12), replace=False), "age"] = np.nan
    flaw = list(FLAWS)[max(0, number - len(MODELS) + 1)]
    tables["east"] = FLAWS[flaw](tables["east"])
    model = MODELS[number] if number < len(MODELS) else MODELS[rng.choice([0, 3, 4])]
    return tables, {"method.name": "newton", "data.label_column": "died", "data.missing": []} | model, flaw


@pytest.mark.slow
@pytest.mark.parametrize("number", range(len(MODELS) + len(FLAWS) - 1))
def test_a_regression(number, tmp_path, standing_federation):
    tables, keys, flaw = study(number)
    federation = standing_federation(tables, allow_small_cells=True)
    local = fs.train(config=fs.load_config(None, keys | {"data.source": str(tmp_path / "tables")}))
    findings = local.summary.get("at_real_sites", [])
    is_refused = any("would refuse" in finding or "would stop" in finding for finding in findings)
    assert is_refused == (flaw not in ("none", "a rare level here")), findings
    if is_refused:
        with pytest.raises((fs.InputError, fs.RunError)):
            federation.serve(keys).result(SOON)
        return
    served = federation.serve(keys).result(SOON)
    pd.testing.assert_frame_equal(pd.DataFrame(served.coefficients), pd.DataFrame(local.coefficients), rtol=1e-8)
    np.testing.assert_allclose(served.model.outputs(tables["east"]), local.model.outputs(tables["east"]), 1e-5, 1e-5)
    assert any("--allow-small-cells" in finding for finding in findings) == (flaw == "a rare level here")


def test_local_evaluation_and_training_name_a_site_that_would_hold_back(caplog):
    rows = pd.concat([cohort(100).assign(site="large"), FLAWS["a rare outcome"](cohort(40, 1)).assign(site="small")])
    data = fs.from_frame(rows, "died", "site")
    model = fs.train(data=data, config=fs.Config(method={"name": "newton"})).model
    assert fs.evaluate(model, data)["at_real_sites"] == [
        "Site 'small' would send only its loss, since too few of its people have one outcome."
    ]
    caplog.clear()
    fs.train(data=data, config=fs.Config(model={"name": "linear"}, method={"name": "fedavg"}, stop={"updates": 2}))
    assert "At real sites: Site 'small' would refuse: a label is too rare" in caplog.text


def test_a_local_fit_says_that_a_site_would_ask_about_an_unused_column_of_ids():
    rows = cohort(240).assign(site=np.repeat(["east", "north"], 120), doctor_id=np.arange(240) // 4)
    config = fs.Config(method={"name": "newton"}, data={"features": ["age"]})
    (finding,) = fs.train(data=fs.from_frame(rows, "died", "site"), config=config).summary["at_real_sites"]
    assert finding.startswith("A site would refuse the fit, until it joins with --group-column doctor_id")
