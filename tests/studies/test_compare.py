import csv
import json
import math
from collections import defaultdict
from types import SimpleNamespace

import numpy as np
import pytest

import fedjax_ssp as fs
from fedjax_ssp.cli import main
from fedjax_ssp.storage.metrics import read_metrics
from fedjax_ssp.studies import tuning
from fedjax_ssp.studies.entrants import find_entrants
from fedjax_ssp.studies.standings import Outcome, Standings, median_and_range
from fedjax_ssp.studies.verdict import verdict
from tests.helpers import BASE, BLOBS, assert_same_run, configure, contents, flags, write

SEARCH = """
[compare]
trials = 4
target = 0.5
[compare.search.all]
local.learning_rate = { low = 0.05, high = 0.5 }
[compare.search.ssp]
"method.threshold" = [2, 3]
"""


@pytest.fixture
def compare(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("blobs.npz", **BLOBS)

    def run(text, words, out="out"):
        keys = flags(BASE | {"eval.every": None})
        return main(
            [
                "compare",
                write(tmp_path / "a.toml", text),
                "--data.source",
                "blobs.npz",
                *keys,
                "--out",
                out,
                *words.split(),
            ]
        )

    return run


def rows(folder):
    with (folder / "comparison.csv").open() as file:
        return list(csv.DictReader(file))


@pytest.mark.slow
def test_methods_share_a_grid_and_a_miss_is_said(compare, tmp_path, capsys):
    text = '[compare]\ntarget = 0.5\n[compare.settings."=idle"]\nmethod = { name = "ssp", server_learning_rate = 0 }\n'
    assert compare(text + "local.steps = 7\n", "--methods nowait_ssp =idle --seeds 0 1") == 0
    table, metrics = rows(tmp_path / "out"), read_metrics(tmp_path / "out/nowait_ssp/seed-1/metrics.csv")
    first = next(row for row in metrics if row["accuracy"] >= 0.5)
    assert [row["method"] for row in table] == ["nowait_ssp"] * 2 + ["'=idle"] * 2
    assert float(table[1]["time_to_target"]) == first["time"]
    assert int(table[1]["bytes_to_target"]) == first["bytes_up"] + first["bytes_down"]
    assert table[2]["time_to_target"] == "not reached" and "not reached" in capsys.readouterr().out
    idle = read_metrics(tmp_path / "out/_idle/seed-0/metrics.csv")
    assert [row["time"] for row in idle] == [row["time"] for row in metrics]

    page = (tmp_path / "out/report.html").read_text()
    (tmp_path / "out/report.html").unlink()
    assert main(["report", "out"]) == 0 and (tmp_path / "out/report.html").read_text() == page

    before = contents(tmp_path / "out")
    assert compare(text + "local.steps = 8\n", "--methods asp =idle --seeds 0 1") == 2
    assert "local.steps" in capsys.readouterr().err and contents(tmp_path / "out") == before


@pytest.mark.slow
def test_tuning_is_equal_blind_to_the_test_data_and_continues_after_an_interruption(
    compare, tmp_path, monkeypatch, capsys
):
    trials, real_run = [], tuning.run

    def watched(experiment, out):
        if len(trials) == 2:
            trials.append(None)
            raise KeyboardInterrupt
        trials.append(experiment)
        return real_run(experiment, out)

    words = "--methods ssp asp --seeds 0"
    with monkeypatch.context() as patch:
        patch.setattr(tuning, "run", watched)
        assert (compare(SEARCH, words), compare(SEARCH, words)) == (130, 0)
    trials.remove(None)
    assert [trial.config.method.name for trial in trials if trial.config.stop.accuracy == 0.5] == ["ssp"] * 4 + [
        "asp"
    ] * 4
    assert all(trial.config.seed == 1000 and trial.evaluated is trial.federation.data.validation for trial in trials)
    assert "method.threshold" in capsys.readouterr().err

    assert compare(SEARCH, words, "unbroken") == 0 and rows(tmp_path / "out") == rows(tmp_path / "unbroken")
    assert compare(SEARCH, "--methods ssp --seeds 1 0", "unbroken") == 0
    best = json.loads((tmp_path / "out/asp/tuning.json").read_text())["winner"]
    assert f"learning_rate = {best['local.learning_rate']}" in (tmp_path / "out/asp/seed-0/config.toml").read_text()


def test_a_setting_that_only_touches_the_target_loses_the_final(compare, tmp_path, monkeypatch):
    def scripted(experiment, out):
        peak, time = {"sgd": (0.505, 1.0), "adam": (0.9, 1.5)}[experiment.config.local.optimizer]
        return SimpleNamespace(metrics=[{"accuracy": peak, "time": time}], summary={"time": time})

    monkeypatch.setattr(tuning, "run", scripted)
    text = '[compare]\ntrials = 8\ntarget = 0.5\nsearch.all.local.optimizer = ["sgd", "adam"]\n'
    assert compare(text, "--methods asp --seeds 0") == 0
    found = json.loads((tmp_path / "out/asp/tuning.json").read_text())
    assert {trial["score"] for trial in found["trials"]} == {1, 1.5} and found["winner"] == {"local.optimizer": "adam"}


@pytest.mark.parametrize(
    ("text", "words", "message"),
    [
        (SEARCH, "--seeds 1000", "also a reported seed"),
        (SEARCH.replace("[2, 3]", "[0, 3]"), "--methods ssp", "method.threshold"),
        (SEARCH.replace("low = 0.05", "low = 5"), "", "low < high"),
        (SEARCH.replace("search.ssp", "search.sps"), "", "no such method"),
        ("[compare.settings.ssp]\nfleet.spread = 1\n", "", "may differ only"),
        ("", "--methods ssp ssp", "twice"),
        ("", "--methods ssp fedbuf", "Did you mean fedbuff"),
    ],
)
def test_an_unfair_or_wrong_comparison_is_refused_before_it_starts(text, words, message, compare, tmp_path, capsys):
    assert compare(text, words) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_a_miss_counts_in_the_median():
    assert median_and_range([3, math.inf, 1], str) == "3 (1 to not reached)"
    assert median_and_range([math.inf, math.inf, 1], str) == "not reached (1 to not reached)"


@pytest.mark.slow
def test_tune_names_a_winner_whose_config_repeats_its_run(compare, tmp_path, capsys):
    words = "--tune 4 --methods fedbuff nowait_plus pooled --seeds 3 --method.buffer 3"
    assert compare("[compare]\ntarget = 0.5\n", words) == 0
    printed, best = capsys.readouterr().out, fs.load_config(tmp_path / "out/best.toml")
    times = {row["method"]: float(row["time_to_target"]) for row in rows(tmp_path / "out")[:2]}
    assert times[best.method.name] == min(times.values()) and f"Winner: {best.method.name}." in printed
    assert "Nothing was tuned" not in printed and "One seed" in printed
    first, second, *_ = json.loads((tmp_path / "out/fedbuff/tuning.json").read_text())["trials"]
    assert [one["values"]["method.clip"] for one in (first, second)] == [0, 2]
    assert main(["train", "out/best.toml", "--out", "again"]) == 0
    assert_same_run(tmp_path / "again", tmp_path / "out" / best.method.name / "seed-3")


def test_a_built_in_space_has_the_add_ons_that_fit_and_leaves_what_the_user_set():
    keys = {"compare.built_in_search": True, "method.offer_every": 3, "faults.devices": 1, "fleet.upload_mbps": 5}
    config = configure(keys | {"compare.search": {"asp": {"local.steps": [1, 2]}}})
    ours, fedavg, asp, pooled = find_entrants(config, ["nowait_plus", "fedavg", "asp", "pooled"])
    add_ons = {"method.clip", "method.average", "compression.upload", "compression.download"}
    assert add_ons <= ours.search.keys() & fedavg.search.keys() and "method.aggregator" in fedavg.search
    assert not {"method.aggregator", "method.offer_every"} & ours.search.keys()
    assert (ours.config.method.offer_every, fedavg.config.method.offer_every, pooled.config.faults.devices) == (3, 0, 0)
    assert [*asp.search] == ["local.steps"] and [*pooled.search] == ["local.learning_rate", "local.steps"]


@pytest.mark.parametrize(
    ("ours", "rival", "said", "unsaid"),
    [
        ([2, 3, 4], [6, 7, 9], "Winner: ssp. It reached the target in 3 s", "within"),
        ([2, 3, 7], [6, 7, 9], "over fedavg is within the seeds' spread", "evaluation"),
        ([3, 3, 3], [4, 4, 4], "over fedavg is within one evaluation, 1 s", "spread"),
        ([3, 99, 99], [8, 8, 99], "Winner: fedavg. It reached the target in 8 s, and no other", "evaluation"),
        ([99] * 3, [98] * 3, "Winner: fedavg. None reached", "within"),
    ],
)
def test_the_verdict_says_when_a_gap_may_be_luck(ours, rival, said, unsaid, tmp_path):
    def outcome(name, seed, time):
        metrics = [
            {"time": at, "accuracy": at / time / 2, "bytes_up": at, "bytes_down": 0, "steps": 0} for at in range(10)
        ]
        return Outcome(name, seed, metrics, defaultdict(int, metrics[-1], method=name), [])

    times = {"ssp": ours, "fedavg": rival}
    manifest = {"score": "accuracy", "target": 0.5, "methods": [{"label": name, "tuned": {}} for name in times]}
    runs = [outcome(name, *run) for name in times for run in enumerate(times[name])]
    text = " ".join(verdict(Standings(tmp_path, manifest, runs)))
    assert said in text and unsaid not in text and "Nothing was tuned" in text and "Add ca2fl" in text
