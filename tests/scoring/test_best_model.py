"""`eval.keep = "best"`."""

import itertools
import json

import numpy as np
import pytest
from sklearn.metrics import log_loss, roc_auc_score

import fedjax_ssp as fs
from fedjax_ssp.cli import main
from fedjax_ssp.scoring.best_model import _beats, next_on_grid
from fedjax_ssp.scoring.question import VALIDATION_LOSS, LossSum
from fedjax_ssp.setup.experiment import prepare
from fedjax_ssp.setup.user_code import UserCode
from fedjax_ssp.storage.metrics import read_metrics
from tests.helpers import PATIENTS, assert_close, assert_same_run, patients, visits, write, write_sites

TEST = patients(90, seed=1)
KEYS = {"model.hidden": [16], "local.learning_rate": 0.3, "fleet.spread": 3, "stop.updates": 60}
KEYS |= {"method.steer": False}  # so that the rate stays high, and the model overfits


def train(keys=(), out=None, test=TEST):
    data = fs.from_frame(PATIENTS, label="ill", device="hospital", test=test)
    return fs.train(None, data, fs.load_config(None, KEYS | dict(keys)), out=out)


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    return train(out=folder), folder


def test_the_grid_has_the_round_numbers_and_no_wide_gap():
    grid = list(itertools.accumulate(range(120), lambda updates, _: next_on_grid(updates), initial=1))
    assert {*range(1, 21), 22, 50, 55, 100, 110, 500, 1000, 2000} <= set(grid)
    assert all(later <= max(one + 1, 1.1 * one) for one, later in itertools.pairwise(grid))
    assert next_on_grid(23) == 24 and next_on_grid(999) == 1000


def test_the_summary_and_the_report_are_of_the_saved_model(whole):
    result, folder = whole
    summary, chances = result.summary, fs.load_model(folder).probabilities(TEST)
    assert summary["kept_updates"] < summary["updates"] and summary["loss"] < result.metrics[-1]["loss"]
    assert summary["loss"] == pytest.approx(log_loss(TEST.ill, chances), rel=1e-5)
    assert summary["auc"] == pytest.approx(roc_auc_score(TEST.ill == "yes", chances[:, 1]))
    assert "the model that was kept" in (folder / "report.html").read_text()


@pytest.mark.slow
def test_it_is_the_candidate_with_the_lowest_validation_loss(whole):
    keys = {"eval.keep": "last", "eval.split": "validation", "data.validation_share": 0.1, "eval.every": 1 / 300}
    rows, candidates, due = train(keys).metrics, [], 1
    for row in rows:
        if row["updates"] >= due:
            candidates, due = [*candidates, row], next_on_grid(row["updates"])
    best, summary = min(candidates, key=lambda row: row["loss"]), whole[0].summary
    assert (summary["kept_updates"], summary["validation_loss"]) == pytest.approx((best["updates"], best["loss"]))


@pytest.mark.slow
def test_neither_the_test_data_nor_evaluations_nor_a_stop_change_the_choice(whole, tmp_path):
    other = train({"eval.every": 0.37}, test=TEST.assign(ill=TEST.ill.to_numpy()[::-1]))
    assert_close(other.params, whole[0].params, 0)
    for stop in ({"stop.time": 1.0}, {"stop.time": 12.0}, {}):
        train(stop, tmp_path)
    assert_same_run(tmp_path, whole[1])


def test_a_persons_rows_are_validated_on_together():
    data = fs.from_frame(frame := visits(), label="label")
    found = prepare(fs.Config(model={"name": "linear"}, data={"devices": 2}), data, UserCode()).federation.data
    height = found.encoding.tabular.names.index("height")
    assert len(found.validation.y) == 6 * 4 == len(frame) // 15
    assert len(np.unique(found.validation.x[:, height])) == 4


def test_models_are_compared_on_the_sites_that_scored_both():
    old = {0: LossSum(10.0, 5.0), 1: LossSum(10.0, 50.0)}
    assert not _beats({0: LossSum(10.0, 6.0)}, old) and _beats({1: LossSum(10.0, 40.0), 2: LossSum(1.0, 99.0)}, old)


@pytest.mark.parametrize("sent", [None, {}, LossSum(0.0, 0.0)._asdict(), LossSum(1.0, "0")._asdict()])
def test_a_malformed_loss_is_left_out(sent):
    assert VALIDATION_LOSS.read(sent, None) is None


@pytest.mark.slow
def test_devices_with_their_own_files_keep_the_simulators_model(tmp_path, capsys):
    folder = write_sites(tmp_path / "sites", PATIENTS)
    table = f"device,data\nnorth,{folder}/north.csv\nsouth,{folder}/south.parquet\nwest,{folder}/west.xlsx\n"
    keys = KEYS | {"data.label_column": "ill", "method.name": "fedavg", "eval.keep": "auto", "stop.updates": 90}
    keys |= {"local.steps": 50, "fleet.spread": 20}
    own_files = {"runtime.engine": "threads", "fleet.table": write(tmp_path / "fleet.csv", table)}
    real = fs.train(config=fs.load_config(None, keys | own_files), out=tmp_path / "real")
    simulated = fs.train(config=fs.load_config(None, keys | {"data.source": folder}))
    assert real.summary["kept_updates"] == simulated.summary["kept_updates"] < 90
    assert_close(real.params, simulated.params, 1e-4)
    assert main(["replay", str(tmp_path / "real"), "--data", folder]) == 0
    assert float(capsys.readouterr().out.split()[-1]) < 1e-4


@pytest.mark.slow
def test_in_a_comparison_every_entrant_keeps_its_best(tmp_path):
    data, config = fs.from_frame(PATIENTS, label="ill", device="hospital"), fs.load_config(None, KEYS)
    fs.compare(None, data, config, methods=["nowait_plus", "fedavg", "pooled", "alone"], seeds=[0], out=tmp_path)
    for name in ("nowait_plus", "fedavg", "pooled", "alone"):
        summary = json.loads((tmp_path / name / "seed-0/summary.json").read_text())
        assert summary["loss"] != read_metrics(tmp_path / name / "seed-0/metrics.csv")[-1]["loss"]
        assert name == "alone" or summary["kept_updates"] < summary["updates"]
