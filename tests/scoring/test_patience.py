"""`stop.patience`, and the default stop."""

import json
from types import SimpleNamespace

import numpy as np
import pytest

import fedjax_ssp as fs
from fedjax_ssp.core.variables import Variables
from fedjax_ssp.scoring.best_model import BestModel, next_on_grid
from fedjax_ssp.scoring.question import LossSum
from fedjax_ssp.setup.experiment import prepare
from fedjax_ssp.setup.user_code import UserCode
from tests.helpers import DATA, assert_same_run, patients

KEYS = {"model.name": "linear", "fleet.spread": 3}
TABLE = fs.from_frame(patients(600), label="ill", device="hospital")


def train(keys=(), out=None, **options):
    return fs.train(None, TABLE, fs.load_config(None, KEYS | dict(keys)), out=out, **options)


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    return train(out=folder), folder


def stops_at(loss_after, patience, delay=0):
    """The updates at which a run stops, if each validation loss comes `delay` updates late. None is no answer."""
    model = Variables({"w": np.zeros(1)}, {}, {})

    def validate(_):
        asked, loss = updates, loss_after(updates)
        return lambda wait: None if updates < asked + delay else {} if loss is None else {0: LossSum(1.0, loss)}

    best = BestModel(SimpleNamespace(model=lambda: model), SimpleNamespace(validate=validate), model)
    for updates in range(1, 1001):
        best.consider(updates, updates)
        if best.has_stopped_improving(patience):
            return updates
    return None


@pytest.mark.parametrize(
    ("loss_after", "delay", "expected"),
    [
        (lambda updates: 1 + abs(updates - 10), 0, 40),
        (lambda updates: 1 + abs(updates - 100), 0, 200),  # a long run gets as long again
        (lambda updates: -1.0 - min(updates, 100), 0, 200),
        (lambda updates: max(2 - updates / 10, 1) - 1e-6 * updates, 0, 40),  # such gains do not count
        (lambda updates: 1 + abs(updates - 10), 5, 45),
        (lambda updates: 1 / updates, 5, None),
        (lambda updates: 1.0 if updates < 10 else None, 0, None),  # silence is no sign
    ],
)
def test_when_it_stops(loss_after, delay, expected):
    assert stops_at(loss_after, patience=30, delay=delay) == expected


@pytest.mark.parametrize(
    ("keys", "patience", "updates"),
    [
        ({"data.devices": 2}, 100, 1000),
        ({"data.devices": 10}, 200, 2000),
        ({"data.devices": 60}, 1200, 10_000),
        ({"data.devices": 60, "fleet.concurrency": 10}, 200, 2000),
        ({"stop.updates": 7}, None, 7),
        ({"stop.time": 7}, None, None),
        ({"stop.auc": 0.9}, None, None),
        ({"stop.patience": 0}, 0, 1000),
        ({"stop.patience": 5, "stop.time": 7}, 5, None),
        ({"method.name": "fedavg"}, None, 1000),
        ({"method.name": "fedavg", "eval.keep": "best", "data.devices": 2}, 100, 1000),
        ({"model.personal": ["Dense_0/bias"]}, None, 1000),
        ({"privacy.level": "example", "privacy.epsilon": 8, "data.features": ["age"]}, None, 1000),
    ],
)
def test_the_default_stop_of_a_table(keys, patience, updates):
    data = fs.from_frame(patients(600).drop(columns="hospital"), label="ill")
    stop = prepare(fs.load_config(None, KEYS | keys), data, UserCode(), weightless=True).config.stop
    assert (stop.patience, stop.updates) == (patience, updates)


def test_other_data_has_no_patience_unless_it_is_given():
    def stop(keys):
        return prepare(fs.load_config(None, KEYS | keys), DATA, UserCode(), weightless=True).config.stop

    assert stop({"eval.keep": "best"}).patience is None
    assert stop({"eval.keep": "best", "stop.patience": 5}).patience == 5
    with pytest.raises(fs.InputError, match=r"stop\.patience: .* eval\.keep"):
        stop({"stop.patience": 5})


@pytest.mark.slow
def test_a_table_stops_by_itself_and_says_why(whole):
    result, folder = whole
    assert result.summary["stopped_by"] == "patience" and result.summary["updates"] < 1000
    assert "the validation loss no longer improving" in (folder / "report.html").read_text()


@pytest.mark.slow
def test_it_stops_where_the_validation_losses_of_a_longer_run_say(whole):
    keys = {"eval.keep": "last", "eval.split": "validation", "data.validation_share": 0.1, "eval.every": 1 / 300}
    due, improved, lowest = 1, 0, np.inf
    for row in train(keys | {"stop.updates": whole[0].summary["updates"] + 100}).metrics:
        if row["updates"] >= due:
            due = next_on_grid(row["updates"])
            if row["loss"] < 0.999 * lowest:
                improved, lowest = row["updates"], row["loss"]
            if row["updates"] >= max(improved + 100, 2 * improved):
                break
    assert whole[0].summary["updates"] == row["updates"]


@pytest.mark.slow
def test_a_resumed_run_stops_at_the_same_place_and_goes_on_only_if_told(whole, tmp_path):
    updates = whole[0].summary["updates"]
    for stop in ({"stop.updates": updates - 20}, {}, {}):
        train(stop, tmp_path)
    assert_same_run(tmp_path, whole[1])
    assert train({"stop.updates": updates + 20}, tmp_path).summary["updates"] >= updates + 20


@pytest.mark.slow
def test_a_run_from_before_there_was_patience_keeps_its_stop(tmp_path):
    train({"stop.updates": 20}, tmp_path)
    manifest = json.loads((tmp_path / "run.json").read_text())
    del manifest["knows_patience"]
    (tmp_path / "run.json").write_text(json.dumps(manifest))
    summary = train(out=tmp_path).summary
    assert summary["stopped_by"] == "updates" and summary["updates"] >= 1000


@pytest.mark.slow
def test_a_comparison_gives_all_methods_the_same_time():
    table = fs.compare(None, TABLE, fs.load_config(None, KEYS), methods=["nowait_plus", "fedavg"], seeds=[0])
    assert set(table["stopped_by"]) == {"time"}
