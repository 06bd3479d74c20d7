"""A run that diverges fails, and keeps its last sound model. A run that is only noisy, or overfits, does not fail."""

import json
import math

import flax.linen as nn
import numpy as np
import pytest

import fedjax_ssp as fs
from fedjax_ssp.cli import main
from fedjax_ssp.scoring.divergence import DivergenceWatch, loss_limit
from fedjax_ssp.scoring.scorer import LocalScorer
from fedjax_ssp.storage.metrics import read_metrics
from tests.helpers import assert_same_run, experiment, flags

X = np.tile([[-1.0], [1.0]], (50, 1))
LINE = fs.from_arrays(X, 2.5 * X[:, 0], test=(X, 2.5 * X[:, 0]))
ZERO = nn.Dense(1, use_bias=False, kernel_init=nn.initializers.zeros)
# A round multiplies the error of the one weight by 1 - 2 * 1.05, and so the loss by 1.21. The first loss is 6.25.
KEYS = {
    "data.devices": 1,
    "data.standardise": False,
    "method.name": "fedavg",
    "local.steps": 1,
    "local.learning_rate": 1.05,
    "stop.updates": 12,
}
PRIVATE = {"privacy.level": "example", "privacy.epsilon": 8}


def train(keys=(), out=None):
    return fs.train(ZERO, LINE, fs.load_config(None, KEYS | dict(keys)), out=out)


def summary_of(folder):
    return json.loads((folder / "summary.json").read_text())


def saved_weight(folder):
    return fs.load_model(folder, ZERO).params["kernel"].item()


@pytest.mark.parametrize(
    ("first", "examples", "unit", "limit"),
    [(2.0, 1000, 1, 3.0), (-2.0, 1000, 1, -1.0), (0.002, 10_000, 1, 0.102), (0.7, 4, 1, 1.7), (2.0, 10_000, 100, 12.0)],
)
def test_the_limit_is_half_above_the_first_loss_unless_that_is_within_noise(first, examples, unit, limit):
    assert loss_limit(first, examples, unit) == pytest.approx(limit)


def test_a_run_fails_once_it_ends_over_the_limit_and_keeps_its_last_sound_model(tmp_path):
    assert train({"stop.updates": 2}, tmp_path).summary["loss"] == pytest.approx(6.25 * 1.21**2, rel=1e-5)
    with pytest.raises(fs.RunError, match=r"its loss rose from 6\.25 to 11\.07\. The model after 2 updates is kept"):
        train({"stop.updates": 3}, tmp_path)  # the first loss and the sound model are from before it was continued
    summary = summary_of(tmp_path)
    assert (summary["stopped_by"], summary["updates"], summary["kept_updates"]) == ("diverged", 3, 2)
    assert summary["loss"] == pytest.approx(6.25 * 1.21**2, rel=1e-5)
    assert saved_weight(tmp_path) == pytest.approx(2.5 * (1 - 1.21), rel=1e-5)


@pytest.mark.slow
def test_a_diverged_run_fails_alike_in_one_go_and_when_it_is_run_again(tmp_path):
    for folder, stop in (("whole", 12), ("parts", 5), ("parts", 12), ("parts", 12)):
        with pytest.raises(fs.RunError, match="after 2 updates"):
            train({"stop.updates": stop}, tmp_path / folder)
    assert_same_run(tmp_path / "whole", tmp_path / "parts", ZERO)


@pytest.mark.slow
def test_a_run_of_an_older_format_fails_only_on_a_gross_rise(tmp_path):
    train({"stop.updates": 1}, tmp_path)
    manifest = json.loads((tmp_path / "run.json").read_text())
    (tmp_path / "run.json").write_text(json.dumps(manifest | {"format_version": 3}))
    assert train({"stop.updates": 14}, tmp_path).summary["loss"] == pytest.approx(6.25 * 1.21**14, rel=1e-4)
    with pytest.raises(fs.RunError, match="after 14 updates"):
        train({"stop.updates": 15}, tmp_path)


@pytest.mark.slow
def test_a_loss_that_is_not_finite_stops_the_run_at_once(tmp_path):
    with pytest.raises(fs.RunError, match=r"its loss is not finite\. The model that it started from is kept"):
        train({"local.learning_rate": 1e6, "stop.updates": 1000}, tmp_path)
    assert math.isinf(read_metrics(tmp_path / "metrics.csv")[-1]["loss"])
    assert summary_of(tmp_path)["updates"] < 5
    assert saved_weight(tmp_path) == 0


@pytest.mark.slow
def test_where_no_device_sends_scores_the_training_loss_decides(tmp_path, monkeypatch):
    finished = LocalScorer.finished
    monkeypatch.setattr(
        LocalScorer, "finished", lambda scorer, wait: [row | {"loss": None} for row in finished(scorer, wait)]
    )
    with pytest.raises(fs.RunError, match=r"its training loss rose from 6\.25"):
        train({}, tmp_path)
    assert saved_weight(tmp_path) == pytest.approx(2.5 * (1 - 1.21), rel=1e-5)


@pytest.mark.slow
def test_real_devices_fail_too(tmp_path):
    real = {"runtime.engine": "threads", "fleet.slowest_step_seconds": 0.02}
    with pytest.raises(fs.RunError, match=r"its loss rose from 6\.25"):
        train(real, tmp_path)
    assert (2.5 - saved_weight(tmp_path)) ** 2 <= 1.5 * 6.25


@pytest.mark.slow
def test_a_best_model_is_kept_but_does_not_hide_divergence(tmp_path):
    with pytest.raises(fs.RunError, match="The model after 1 updates is kept"):
        train({"eval.keep": "best"}, tmp_path)
    assert saved_weight(tmp_path) == pytest.approx(2.5 * 2.1, rel=1e-5)


@pytest.mark.slow
def test_overfitting_fails_only_if_the_overfitted_model_would_be_saved():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(240, 20)), rng.integers(2, size=240)
    data = fs.from_arrays(x[:40], y[:40], test=(x[40:], y[40:]))
    keys = {"data.devices": 1, "method.name": "fedavg", "local.learning_rate": 0.05, "local.steps": 2}
    keys |= {"model.hidden": [32], "stop.updates": 200, "eval.every": 10, "data.validation_share": 0.25}
    result = fs.train(None, data, fs.load_config(None, keys | {"eval.keep": "best"}))
    assert result.metrics[-1]["loss"] > 1.5 * result.metrics[0]["loss"] > result.summary["loss"]
    with pytest.raises(fs.RunError, match="may have overfitted"):
        fs.train(None, data, fs.load_config(None, keys | {"eval.keep": "last"}))


@pytest.mark.slow
def test_a_private_run_does_not_choose_a_model_by_the_devices_losses():
    watch = DivergenceWatch(experiment(PRIVATE), executor=None)
    for time, loss in enumerate([1.0, 0.5, 9.0]):
        watch.evaluating(time * 10**9, updates=time, version=time)
        watch.evaluated({"time": float(time), "loss": loss, "train_loss": None})
    assert watch.problem([{"loss": 9.0}]) == "its loss rose from 1 to 9"
    assert [snapshot.updates for snapshot in watch.fallbacks()] == [0]


@pytest.mark.slow
def test_the_command_exits_with_1_and_a_comparison_goes_on(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    np.savez("line.npz", x=X, y=2.5 * X[:, 0] + 0.1)
    keys = KEYS | {"data.source": "line.npz", "model.name": "linear"}
    assert main(["train", *flags(keys), "--out", "run"]) == 1
    assert main(["replay", "run"]) == 0
    assert float(capsys.readouterr().out.split()[-1]) < 1e-5

    del keys["method.name"], keys["local.learning_rate"]
    (tmp_path / "a.toml").write_text("[compare.settings.fedavg]\nlocal.learning_rate = 1.05\n")
    entrants = ["--methods", "fedavg", "asp", "--seeds", "0"]
    assert main(["compare", "a.toml", *flags(keys), *entrants, "--out", "race"]) == 0
    assert "fedavg diverged on seed 0" in capsys.readouterr().out
    assert fs.load_config("race/best.toml").method.name == "asp"
