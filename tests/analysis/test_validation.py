"""Scores on new rows, survival, ramps and the exported graph, against other libraries."""

import json
from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from lifelines import CoxPHFitter
from lifelines.utils import concordance_index
from sklearn import metrics as sk

import fedjax_ssp as fs
from fedjax_ssp.cli import main
from fedjax_ssp.data.tables.translation import Translation
from fedjax_ssp.scoring.concordance import concordant_pairs
from fedjax_ssp.scoring.ranking import Ranking
from tests.analysis.trials import newton, trial
from tests.helpers import DATA, configure, patients

pytestmark = pytest.mark.usefixtures("one_accelerator")
OLD, NEW = patients(300), patients(200, seed=1)
QUICK = {"stop.updates": 60, "method.name": "fedavg", "model.hidden": [8]}


def trained(frame, label, **keys):
    quick = {} if keys.get("method.name") == "newton" else QUICK
    return fs.train(data=fs.from_frame(frame, label, "hospital"), config=fs.load_config(None, quick | keys))


def by_sklearn(is_positive, risks):
    scores = {"auc": sk.roc_auc_score, "pr_auc": sk.average_precision_score, "brier": sk.brier_score_loss}
    return {name: score(is_positive, risks) for name, score in scores.items()}


def test_evaluate_prints_scikit_learns_scores(tmp_path, capsys):
    model = newton(OLD, "ill", "hospital", tmp_path / "fit", data__label_column="ill").model
    NEW.to_csv(path := tmp_path / "new.csv", index=False)
    assert main(["evaluate", str(tmp_path / "fit"), str(path), "--data.device_column", "hospital"]) == 0
    scores = json.loads(capsys.readouterr().out)
    for own, rows in [(scores, NEW), (scores["sites"]["west"], NEW[NEW.hospital == "west"])]:
        risks = model.probabilities(rows)[:, 1]
        expected = by_sklearn(rows.ill == "yes", risks) | {"loss": sk.log_loss(rows.ill, risks), "examples": len(rows)}
        assert {name: own[name] for name in expected} == pytest.approx(expected)
    assert fs.evaluate(model, fs.from_frame(NEW[NEW.ill == "no"], "ill")).keys() == {
        *("examples", "rows_read", "rows_left_out", "values_filled_in"),
        *("accuracy", "loss", "brier", "oe_ratio", "oe_ratio_low", "oe_ratio_high"),
    }
    assert scores["values_filled_in"] == {"age": NEW.age.isna().sum(), "ward": NEW.ward.isna().sum()}
    for rows, cause in [
        (NEW.replace("yes", "yes."), "has the label 'yes.'"),
        (NEW.drop(columns="age"), "no column age"),
    ]:
        with pytest.raises(fs.InputError, match=cause):
            fs.evaluate(model, fs.from_frame(rows, "ill"))


def test_a_runs_scores_are_those_of_the_saved_model_with_its_class_weights_taken_out():
    keys = QUICK | {"data.class_weights": {"yes": 4}, "eval.scores": ["pr_auc", "brier"], "model.name": "linear"}
    del keys["model.hidden"]
    result = fs.train(data=fs.from_frame(OLD, "ill", "hospital", test=NEW), config=fs.load_config(None, keys))
    risks = result.model.probabilities(NEW)[:, 1]
    expected = by_sklearn(NEW.ill == "yes", risks) | {"loss": sk.log_loss(NEW.ill, risks)}
    for scores in (result.summary, result.metrics[-1], fs.evaluate(result.model, fs.from_frame(NEW, "ill"))):
        assert {name: scores[name] for name in expected} == pytest.approx(expected, abs=1e-5)
    assert result.summary["auc_low"] < expected["auc"] < result.summary["auc_high"]


def test_a_column_in_another_unit_is_refused_unless_the_difference_is_accepted():
    new = fs.from_frame(NEW.assign(age=12 * NEW.age), "ill")
    with pytest.raises(fs.InputError, match=r'values of age .* data\.accept_differences = \["age"\]'):
        fs.evaluate(newton(OLD, "ill", "hospital").model, new)
    model = newton(OLD, "ill", "hospital", data__accept_differences=["age"]).model
    assert fs.evaluate(model, new)["examples"] == len(NEW)


def test_the_c_index_of_a_stratified_model_compares_people_within_each_site():
    rng = np.random.default_rng(0)
    site = rng.integers(0, 3, 600)
    x = rng.normal(size=600) + 1.5 * site
    days = np.ceil(100 * rng.exponential(np.exp(2 * site - 0.7 * x)))
    rows = pd.DataFrame({"x": x, "site": site, "days": days, "died": 1 * (rng.random(600) < 0.8)})
    model = newton(rows, "died", "site", data__time_column="days").model
    expected = CoxPHFitter().fit(rows, "days", "died", strata=["site"])
    assert fs.evaluate(model, fs.from_frame(rows, "died", "site"))["c_index"] == pytest.approx(
        expected.concordance_index_
    )


@pytest.mark.slow
def test_evaluate_takes_arrays_and_quantities():
    result = fs.train(data=DATA, config=configure())
    scores = fs.evaluate(result.model, DATA)
    assert [scores["accuracy"], scores["loss"]] == pytest.approx(
        [result.summary["accuracy"], result.summary["loss"]], 1e-5
    )
    model, rows = newton(OLD, "age", "hospital", data__task="regression").model, NEW.dropna()
    assert fs.evaluate(model, fs.from_frame(rows, "age"))["r2"] == pytest.approx(
        sk.r2_score(rows.age, model.predict(rows))
    )


def test_the_aucs_interval_covers_the_truth_and_widens_for_repeated_rows():
    rng, is_positive, truth = np.random.default_rng(0), np.arange(150) < 40, 0.760250  # the normal law at 1 / √2
    intervals = [Ranking.of(rng.normal(size=150) + is_positive, is_positive).auc_interval() for _ in range(1000)]
    assert np.mean([one["auc_low"] < truth < one["auc_high"] for one in intervals]) == pytest.approx(0.95, abs=0.02)
    model, rows = newton(OLD, "ill", "hospital").model, NEW.assign(patient=range(200))
    once, five_times = (fs.evaluate(model, fs.from_frame(pd.concat([rows] * times), "ill")) for times in (1, 5))
    assert five_times["auc_low"] == pytest.approx(once["auc_low"], abs=1e-3)


@given(st.integers(5, 70))
def test_the_c_index_is_that_of_lifelines(size):
    rng = np.random.default_rng(size)
    times, risks, events = rng.integers(0, 8, size), rng.integers(0, 5, size), rng.random(size) < 0.7
    concordant, pairs = concordant_pairs(risks, np.copysign(times, events - 0.5))
    assert concordant / pairs == pytest.approx(concordance_index(times, -risks, events))


@pytest.mark.parametrize(
    "keys",
    [{}, {"runtime.engine": "threads", "fleet.slowest_step_seconds": 1e-3}],
)
@pytest.mark.slow
def test_a_network_ranks_survival_as_well_as_a_cox_model(keys):
    rows = trial("rotterdam").drop(columns="year").sample(frac=1, random_state=0)
    data, keys = (
        fs.from_frame(rows[:2000], "death", test=rows[2000:]),
        keys | {"data.time_column": "dtime", "data.devices": 3},
    )
    cox = fs.train(
        data=data, config=fs.load_config(None, keys | {"method.name": "newton", "runtime.engine": "simulator"})
    )
    result = fs.train(data=data, config=fs.load_config(None, keys | {"model.hidden": [16], "stop.updates": 100}))
    index = concordance_index(rows.dtime[2000:], -result.model.predict(rows[2000:]), rows.death[2000:])
    assert result.summary["c_index"] == pytest.approx(index, abs=1e-4) and index > cox.summary["c_index"] - 0.02 > 0.6
    assert "kaplan_meier" in result._curves


@pytest.mark.parametrize(
    ("change", "keys", "cause"),
    [
        ({"ill": 2}, {}, "row 0: ill must be 1 for the event.*data.positive"),
        ({}, {"data.positive": "dead"}, "no row of from_frame has the label 'dead'"),
        ({"days": -1}, {}, "days must not be negative"),
        ({}, {"local.micro_batch": 4}, "local.micro_batch"),
        ({}, {"privacy.level": "device", "privacy.epsilon": 1}, "privacy.level refuses"),
        ({}, {"stop.auc": 0.9}, "scored by c_index"),
    ],
)
def test_what_survival_refuses(change, keys, cause):
    with pytest.raises(fs.InputError, match=cause):
        trained(OLD.assign(days=range(300)).assign(**change), "ill", **keys, **{"data.time_column": "days"})


def test_ramps_find_a_bent_effect():
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"dose": rng.uniform(-2, 2, 3000), "hospital": rng.choice(["north", "south"], 3000)})
    rows["effect"] = rows.dose**2 + rng.normal(0, 0.1, 3000)
    result = newton(rows, "effect", "hospital", data__bins=16, model__ridge=0)
    knots, effects = np.array(result._curves["shapes"]["columns"]["dose"])
    assert len(knots) == 17 and effects[1:-1] == pytest.approx(knots[1:-1] ** 2, abs=0.1)


@pytest.mark.slow
def test_a_scorecard_comes_near_boosted_trees_on_the_census(field_data):
    keys = {"source": str(field_data / "adult/adult.data.gz"), "test": str(field_data / "adult/adult.test.gz")}
    keys |= {"label_column": "target", "positive": [">50K", ">50K."], "devices": 6, "bins": 48}
    assert fs.train(config=fs.Config(data=keys, method={"name": "newton"})).summary["auc"] >= 0.923


@pytest.mark.parametrize(
    ("label", "keys"),
    [
        ("ill", {"data.class_weights": "balanced"}),
        ("ill", {"method.name": "newton", "data.bins": 5}),
        ("weight", {"method.name": "newton", "model.missing_values": "mark"}),
        ("ill", {"method.name": "newton", "data.time_column": "weight", "model.missing_values": "mark"}),
    ],
)
def test_onnxruntime_agrees_with_predict(label, keys, tmp_path):
    rng = np.random.default_rng(0)

    def widened(rows, wards, grades):
        more = {
            "weight": rng.normal(75, 9, len(rows)),
            "year": 2e9 + rng.integers(9, size=len(rows)),
            "same": len(rows),
        }
        return rows.assign(
            ward=rng.choice(wards, len(rows)),
            grade=rng.choice(grades, len(rows)),
            gene=rng.choice(["AA", "Aa"], len(rows)),
            **more,
        )

    old = widened(OLD, ["HS-grad (a.)", "Z\N{LATIN SMALL LETTER U WITH DIAERESIS}rich east", ""], ["1", "2", "3"])
    new = widened(
        NEW,
        [" hs-GRAD (a.) ", "HS-grad (ab)", "ZU\N{COMBINING DIAERESIS}RICH  east", "", "?", "N/A", "999"],
        ["1.0", "2", "4", ""],
    )
    new.loc[::9, "age"], new.loc[::13, "gene"], new.loc[::8, "year"] = 999, "aa", np.nan
    keys |= {"data.categories": ["grade"], "data.missing": [999]}
    model = trained(old, label, **keys).model
    model.export(path := tmp_path / "model.onnx", "onnx")
    onnx.checker.check_model(path, full_check=True)
    session = onnxruntime.InferenceSession(path)
    numbered = new.assign(ill=new.ill == "yes")
    inputs = {
        one.name: numbered[one.name].to_numpy(object if "string" in one.type else float) for one in session.get_inputs()
    }
    (ours,) = session.run(["probabilities" if model.classes else "prediction"], inputs)
    assert list(inputs) == model.columns
    np.testing.assert_allclose(ours, model.probabilities(new) if model.classes else model.predict(new), 1e-6, 1e-5)
    with pytest.raises(fs.InputError, match="already"):
        model.export(path, "onnx")


def test_a_sites_export_takes_its_own_names_codes_and_units(tmp_path):
    rng = np.random.default_rng(0)
    rows = OLD.assign(sex=rng.integers(2, size=300), stage=rng.integers(3, size=300), fever=rng.normal(99, 2, 300))
    model = trained(rows.drop(columns="smokes"), "ill", **{"method.name": "newton", "data.missing": [999]}).model
    codes = {"sex": {"m": "1", "w": "0"}, "stage": {"7": "2", "2": "1"}, "ward": {"Herz": "heart", "x": ""}}
    model = replace(model, _translation=Translation({"alter": "age"}, codes, {"fever": (1.8, 32)}))
    own = pd.DataFrame(
        {
            "alter": [50, 60, 70, 80.0],
            "ward": ["herz", "lung", "x", "heart"],
            "sex": ["M", "w", "1", ""],
            "stage": [7, 2, 0, np.nan],
            "fever": [37, 999, np.nan, 40],
        }
    )
    model.export(path := tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(path)
    inputs = {
        one.name: own[one.name].to_numpy(object if "string" in one.type else float) for one in session.get_inputs()
    }
    np.testing.assert_allclose(session.run(None, inputs)[0], model.probabilities(own), 0, 1e-5)
