"""Each site alone, federated and pooled; and comparisons, plans, callbacks and figures from Python."""

import math

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

import fedjax_ssp as fs
from fedjax_ssp.cli import main
from fedjax_ssp.studies import references
from tests.helpers import DATA, PATIENTS, WARDS, assert_same_run, configure, contents, experiment, flags, write_sites


@pytest.mark.slow
def test_alone_and_pooled_are_what_training_on_those_rows_gives():
    """With whole batches and unscaled inputs, plain gradient descent is the independent answer."""
    rng = np.random.default_rng(0)
    x, site = rng.normal(size=(30, 2)).astype("f4"), np.repeat(["a", "b", "c"], [6, 10, 14])
    frame = pd.DataFrame({"p": x[:, 0], "q": x[:, 1], "y": x @ [1.5, -1] + 3 * (site == "b"), "site": site})
    keys = {"data.standardise": False, "model.name": "linear", "stop.updates": 3, "compare.score": "r2"}
    data = fs.from_frame(frame, "y", "site", group="none", test=frame)
    table = fs.compare(None, data, fs.load_config(None, keys), methods=["alone", "pooled"], seeds=[0])
    rows, y = np.column_stack([x, np.ones(30)]), frame.y.to_numpy()

    def errors(own):
        weights = np.zeros(3)
        for _ in range(15):
            weights -= 0.1 * 2 * rows[own].T @ (rows[own] @ weights - y[own]) / own.sum()
        return (rows @ weights - y) ** 2

    expected = {"alone": sum(errors(site == name) * (site == name) for name in "abc"), "pooled": errors(site != "")}
    assert len(table.attrs["by_device"]) == 6
    for row in table.attrs["by_device"]:
        assert row["loss"] == pytest.approx(expected[row["method"]][site == row["device"]].mean(), rel=1e-4)
    assert table.r2.tolist() == pytest.approx([1 - one.mean() / y.var() for one in expected.values()], rel=1e-4)


@pytest.mark.slow
def test_a_site_alone_trains_on_until_all_the_sites_together_meet_the_target():
    x = np.random.default_rng(0).normal(size=40)
    frame = pd.DataFrame({"x": x, "y": np.where(np.arange(40) < 20, 3 * x, x[::-1]), "site": [*"a" * 20, *"b" * 20]})
    data = fs.from_frame(frame, "y", "site", group="none", test=frame)
    keys = {"model.name": "linear", "local.learning_rate": 0.01, "stop.time": 30, "eval.every": 1}
    unstopped = references.train("alone", experiment(keys, data)).metrics
    stopped = references.train("alone", experiment(keys | {"stop.loss": unstopped[5]["loss"]}, data))
    assert stopped.metrics == unstopped[:6] and stopped.summary["stopped_by"] == "loss"


@pytest.mark.slow
def test_the_command_shows_each_site_its_three_scores(tmp_path, capsys):
    keys = flags(WARDS | {"data.source": write_sites(tmp_path / "sites", PATIENTS)})
    words = ["compare", *keys, "--methods", "pooled", "ssp", "alone", "--seeds", "0", "--out", str(tmp_path / "out")]
    assert main(words) == 0
    shown = [line.split() for line in capsys.readouterr().out.splitlines()]
    sites = pd.read_csv(tmp_path / "out/by_device.csv").pivot(index="device", columns="method", values="auc")
    assert ["Site", "Examples", "alone", "ssp", "pooled"] in shown
    for name, row in sites.iterrows():
        assert next(line for line in shown if name in line)[2:] == [
            f"{row[one]:.3f}" for one in ("alone", "ssp", "pooled")
        ]
    before = contents(tmp_path / "out/alone")
    assert main(words) == 0 and contents(tmp_path / "out/alone") == before
    assert main([*words, "--local.steps", "9"]) == 2 and "local.steps was 5" in capsys.readouterr().err
    assert (
        main(["report", str(tmp_path / "out")]) == 0 and "worth joining" in (tmp_path / "out/report.html").read_text()
    )
    assert {"progress", "timeline"} <= fs.figures(tmp_path / "out").keys()


@pytest.mark.slow
@pytest.mark.parametrize(("score", "target"), [("auc", 0.7), ("loss", 0.6), ("f1", 0.999)])
def test_methods_and_references_race_and_are_tuned_on_any_score(score, target, tmp_path):
    search = {"all": {"local.learning_rate": [0.1, 0.3], "method.threshold": [2, 3]}}
    race = {"score": score, "target": target, "trials": 2, "search": search}
    config, data = fs.load_config(None, WARDS).replace(compare=race), fs.from_frame(PATIENTS, "ill", "hospital")
    table = fs.compare(None, data, config, methods=["ssp", "pooled"], seeds=[0], out=tmp_path)
    for row in table.itertuples():
        metrics = pd.read_csv(tmp_path / row.method / "seed-0/metrics.csv")
        met = metrics.time[metrics[score] <= target if score == "loss" else metrics[score] >= target]
        assert row.time_to_target == min(met, default=math.inf) and getattr(row, score) == pytest.approx(
            metrics[score].iloc[-1]
        )
    assert "threshold" not in (tmp_path / "pooled/tuning.json").read_text().partition('"trials"')[2]


def test_a_plan_is_the_timing_of_the_run():
    table, summary = fs.plan(None, DATA, configure(), thresholds=[2, 3]), fs.train(None, DATA, configure()).summary
    assert table[["method", "threshold"]].to_numpy().tolist() == [
        [name, at] for at in (2, 3) for name in ("nowait_ssp", "ssp")
    ]
    assert all(table[name][0] == summary[name] for name in ("updates", "utilisation", "bytes_up"))


@pytest.mark.slow
def test_a_callback_sees_every_row_and_its_stop_can_be_continued(tmp_path):
    seen, config = [], configure({"stop.time": 4.5})
    whole = fs.train(None, DATA, config, callback=seen.append, out=tmp_path / "whole")
    assert seen == whole.metrics and whole.summary["stopped_by"] == "time"
    stopped = fs.train(None, DATA, config, callback=lambda row: row["time"] >= 2, out=tmp_path / "run")
    assert stopped.metrics == whole.metrics[:3] and stopped.summary["stopped_by"] == "callback"
    fs.train(None, DATA, config, out=tmp_path / "run")
    assert_same_run(tmp_path / "run", tmp_path / "whole")

    drawn = fs.figures(whole)
    assert drawn.keys() == {path.stem for path in (tmp_path / "whole/figures").iterdir()}
    assert isinstance(drawn["timeline"], Figure)
    in_memory = fs.figures(fs.train(None, DATA, config))
    assert in_memory["progress"].axes[0].lines[0].get_ydata().tolist() == [row["accuracy"] for row in whole.metrics]


def test_replace_changes_only_what_it_names():
    config = fs.Config(local={"epochs": 2, "batch_size": 4})
    changed = config.replace(seed=3, local={"steps": 10})
    assert changed == fs.Config(seed=3, local={"steps": 10, "batch_size": 4}) and config.local.epochs == 2
    with pytest.raises(fs.InputError, match=r"Did you mean local\.steps"):
        config.replace(local={"step": 10})
