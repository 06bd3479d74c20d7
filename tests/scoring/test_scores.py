"""Scores against scikit-learn's, for a whole test set and for each device."""

import csv
import io
import json

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax
from sklearn import metrics as sk

import fedjax_ssp as fs
from fedjax_ssp.cli import main
from fedjax_ssp.data.encoding import Encoding
from fedjax_ssp.models.objective import Measured, Objective
from fedjax_ssp.scoring.tally import curves, figures, merged, tally_of
from tests.helpers import PATIENTS, WARDS, flags, patients, write, write_sites

SCORES = ["auc", "f1", "precision", "recall", "balanced_accuracy"]
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:sklearn")


def by_sklearn(y, guesses, chances):
    average, present = "binary" if chances.shape[1] == 2 else "macro", np.unique(y)
    precision, recall, f1, _ = sk.precision_recall_fscore_support(y, guesses, average=average, zero_division=0)
    auc = np.mean([sk.roc_auc_score(y == one, chances[:, one]) for one in present]) if len(present) > 1 else None
    return dict(zip(SCORES, (auc, f1, precision, recall, sk.balanced_accuracy_score(y, guesses)), strict=True))


def from_parts(encoding, scores, outputs, guesses, y, cut):
    objective = Objective(None, encoding, None, {}, scores=scores)
    parts = [rows for rows in np.split(np.arange(len(y)), [cut]) if len(rows)]
    tally = merged(
        [tally_of(objective, Measured({"loss": 0.0 * at}, guesses[at], outputs[at]), y[at], True) for at in parts]
    )
    return {name: figures(objective, tally)[name] for name in scores}, tally


@given(st.integers(2, 5), st.integers(1, 40), st.integers(0, 40))
def test_merged_tallies_give_scikit_learns_scores(classes, rows, cut):
    rng = np.random.default_rng([classes, rows, cut])
    y, outputs = (
        rng.integers(classes, size=rows),
        rng.normal(size=(6, classes))[rng.integers(6, size=rows)],
    )  # with ties
    guesses, labels = outputs.argmax(1), list(range(classes))
    ours, tally = from_parts(Encoding(labels, (1,), ()), SCORES, outputs, guesses, y, cut)
    assert ours == pytest.approx(by_sklearn(y, guesses, softmax(outputs, axis=1)))
    drawn = curves(tally, Encoding(labels, (1,), ()))
    assert drawn["confusion"]["counts"] == sk.confusion_matrix(y, guesses, labels=labels).tolist()
    if classes == 2 and ours["auc"] is not None:
        assert sk.auc(drawn["roc"]["false_positive_rate"], drawn["roc"]["true_positive_rate"]) == pytest.approx(
            ours["auc"]
        )


@given(st.integers(1, 3), st.integers(2, 40), st.integers(0, 40))
def test_merged_tallies_give_scikit_learns_r2(targets, rows, cut):
    y, guesses = 1e6 + np.random.default_rng([targets, rows, cut]).normal(size=(2, rows, targets))
    ours, _ = from_parts(Encoding(None, (1,), (targets,)), ["r2"], guesses, guesses, y, cut)
    assert ours["r2"] == pytest.approx(sk.r2_score(y, guesses))


@pytest.mark.slow
def test_a_runs_files_hold_the_scores_of_what_predict_prints(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    test = patients(90, seed=1).assign(note="=1+1")
    test.loc[0, "ward"] = "eyes"
    PATIENTS.to_csv("train.csv", index=False), test.to_csv("test.csv", index=False)
    keys = WARDS | {"data.source": "train.csv", "data.test": "test.csv", "data.device_column": "hospital"}
    keys |= {"eval.keep": "last"}
    assert main(["train", *flags(keys), "--eval.scores", *SCORES[1:], "--out", "run"]) == 0
    said = capsys.readouterr()
    assert "ward: 3 categories, with missing values: heart, lung, skin" in said.err and "AUC" in said.out
    assert main(["predict", "run", "test.csv", "--probabilities", "--keep", "hospital", "Note"]) == 0
    said = capsys.readouterr()
    printed = pd.read_csv(io.StringIO(said.out))
    assert list(printed) == ["hospital", "Note", "prediction", "p_no", "p_yes"] and printed.Note[0] == "'=1+1"
    assert "'eyes'" in said.err

    def expected(rows):
        y, guesses = (np.array(labels[rows] == "yes", int) for labels in (test.ill, printed.prediction))
        chances = printed[["p_no", "p_yes"]][rows].to_numpy()
        return by_sklearn(y, guesses, chances) | {"accuracy": np.mean(y == guesses), "loss": sk.log_loss(y, chances)}

    summary, whole = json.loads((tmp_path / "run/summary.json").read_text()), expected(test.index >= 0)
    assert {name: summary[name] for name in whole} == pytest.approx(whole, rel=1e-5) and summary["auc"] > 0.8
    assert pd.read_csv("run/metrics.csv").iloc[-1][list(whole)].to_dict() == pytest.approx(whole, rel=1e-5)
    sites = pd.read_csv("run/by_device.csv", index_col="device")
    for name, row in sites.iterrows():
        assert row[list(whole)].to_dict() == pytest.approx(expected(printed.hospital == name), rel=1e-5)
    assert sites.examples.to_dict() == PATIENTS.hospital.value_counts().to_dict()
    assert sites.steps.sum() == summary["steps"] and summary["trainable_parameters"] == 2 * 7 + 2
    assert all(title in (tmp_path / "run/report.html").read_text() for title in ("ROC curve", "Confusion", "north"))
    np.testing.assert_allclose(fs.load_model("run").probabilities(test)[:, 1], printed.p_yes)


def train(keys=(), frame=PATIENTS, label="ill", **own):
    data = fs.from_frame(frame, label=label, device="hospital")
    return fs.train(None, data, fs.load_config(None, WARDS | dict(keys)), **own)


@pytest.mark.parametrize(("score", "value"), [("auc", 0.7), ("f1", 0.6), ("loss", 0.6)])
def test_a_run_stops_at_the_first_row_that_meets_a_score(score, value):
    result = train({f"stop.{score}": value, "eval.every": 0.1, "local.learning_rate": 0.03, "stop.time": 30})
    met = [row[score] <= value if score == "loss" else row[score] >= value for row in result.metrics]
    assert result.summary["stopped_by"] == score and met == [False] * (len(met) - 1) + [True]


def test_r2_is_in_the_targets_units_and_suits_only_a_regression():
    frame = PATIENTS.assign(cost=1e4 + 300.5 * PATIENTS.smokes + np.arange(len(PATIENTS)))
    data, config = fs.from_frame(frame[40:], "cost", "hospital", test=frame[:40]), fs.load_config(None, WARDS)
    result = fs.train(None, data, config.replace(eval={"scores": ["r2"]}))
    assert result.summary["r2"] == pytest.approx(
        sk.r2_score(frame.cost[:40], result.model.predict(frame[:40])), rel=1e-4
    )
    with pytest.raises(fs.InputError, match=r"stop\.auc: a regression has no auc"):
        fs.train(None, data, config.replace(stop={"auc": 0.9}))
    with pytest.raises(fs.InputError, match=r"eval\.scores: r2 is for a regression"):
        train({"eval.scores": ["r2"]})


def test_a_metric_of_the_users_own_wins_a_clash_of_names():
    result = train({"eval.scores": ["auc"]}, metrics={"auc": lambda outputs, labels: jnp.full(len(labels), 7.0)})
    assert result.summary["auc"] == result.by_device[0]["auc"] == 7


@pytest.mark.parametrize(("weights", "chance"), [(None, 0.25), ("balanced", 0.5), ({"b": 9}, 0.75)])
def test_class_weights_move_the_optimum_and_the_loss_is_that_of_the_probabilities(weights, chance):
    x, y = np.zeros((8, 1), "f4"), np.array([*"aaabaaab"])
    keys = {"data.devices": 1, "data.class_weights": weights, "local.learning_rate": 0.3, "stop.time": 30}
    keys["data.label_column"] = "label"  # arrays have none
    result = fs.train(None, fs.from_arrays(x, y, test=(x, y)), fs.load_config(None, WARDS | keys))
    assert jax.nn.softmax(result.model.outputs(x[:1]))[0, 1] == pytest.approx(chance, abs=1e-4)
    assert result.model.probabilities(x[:1])[0, 1] == pytest.approx(0.25, abs=1e-4)  # the true rate, under any weights
    assert result.summary["loss"] == pytest.approx(-0.25 * np.log(0.25) - 0.75 * np.log(0.75), abs=1e-3)


def binary_cross_entropy(chances, labels):
    return -jnp.log(jnp.where(labels == 1, chances[:, 0], 1 - chances[:, 0]))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "loss", "classes"),
    [
        (nn.Dense(5), None, 3),
        (nn.Dense(1), lambda logits, labels: binary_cross_entropy(nn.sigmoid(logits), labels), 2),
        (nn.Sequential([nn.Dense(1), nn.sigmoid]), binary_cross_entropy, 2),
    ],
    ids=["spare outputs", "one logit", "one probability"],
)
def test_under_class_weights_the_loss_and_the_auc_are_those_of_the_probabilities(model, loss, classes):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(60, 3)), np.arange(60) % classes
    keys = {"data.devices": 1, "data.class_weights": {"1": 9}, "eval.scores": ["auc"], "stop.updates": 2}
    result = fs.train(model, fs.from_arrays(x, y, test=(x, y)), fs.load_config(None, keys), loss=loss)
    chances = result.model.probabilities(x)
    assert result.summary["loss"] == pytest.approx(sk.log_loss(y, chances), rel=1e-5)
    auc = sk.roc_auc_score(y, chances[:, 1] if classes == 2 else chances, multi_class="ovr")
    assert result.summary["auc"] == pytest.approx(auc)


@pytest.mark.slow
def test_a_continued_run_keeps_its_columns(tmp_path):
    train({"method.name": "nowait_ssp"}, out=tmp_path)
    result = train({"stop.time": 8, "stop.f1": 1.0}, out=tmp_path)
    with (tmp_path / "metrics.csv").open() as file:
        assert {len(row) for row in csv.reader(file)} == {9} and result.summary["f1"] > 0.5


@pytest.mark.slow
def test_devices_with_their_own_files_agree_on_the_simulators_encoding_and_scores(tmp_path, capsys):
    frame = PATIENTS.assign(name=[f"P-{number}" for number in range(len(PATIENTS))])
    frame.loc[frame.hospital == "west", "ward"] = None
    frame.loc[(frame.hospital == "south") & (frame.ward == "skin"), "ward"] = "eyes"
    folder = write_sites(tmp_path / "sites", frame)
    table = f"device,data\nnorth,{folder}/north.csv\nsouth,{folder}/south.parquet\nwest,{folder}/west.xlsx\n"
    keys = WARDS | {"method.name": "fedavg", "stop.time": None, "stop.updates": 9, "eval.scores": SCORES}
    keys |= {"data.class_weights": "balanced", "data.positive": ["no"]}
    own_files = {"runtime.engine": "threads", "fleet.table": write(tmp_path / "fleet.csv", table), "fleet.spread": 20}
    real = fs.train(config=fs.load_config(None, keys | own_files), out=tmp_path / "real")
    simulated = fs.train(config=fs.load_config(None, keys | {"data.source": folder}))
    np.testing.assert_allclose(real.model.probabilities(frame), simulated.model.probabilities(frame), atol=1e-5)
    assert [real.summary[name] for name in SCORES] == pytest.approx([simulated.summary[name] for name in SCORES])
    pd.testing.assert_frame_equal(pd.DataFrame(real.by_device), pd.DataFrame(simulated.by_device), rtol=1e-4)
    assert "P-1" not in (tmp_path / "real/run.json").read_text()
    assert main(["replay", str(tmp_path / "real"), "--data", folder]) == 0
    assert float(capsys.readouterr().out.split()[-1]) < 1e-5
