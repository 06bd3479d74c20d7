import json
import random
import shutil
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest

import fedjax_ssp as fs
from fedjax_ssp.cli import main
from fedjax_ssp.simulate.executor import Rows, name_arrays
from fedjax_ssp.storage.checkpoints import Checkpointer
from fedjax_ssp.storage.folder import locked
from tests.helpers import BLOBS, as_data, assert_close, assert_same_run, contents, events, train, write

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    train(out=folder)
    return folder


@pytest.mark.parametrize("method", ["nowait_ssp", "fedbuff"])
def test_n_updates_continued_to_twice_as_many_equal_one_run(method, tmp_path):
    keys = {"method.name": method, "stop.time": None}
    train(keys | {"stop.updates": 34}, tmp_path / "whole")
    for updates in (17, 17, 34):
        train(keys | {"stop.updates": updates}, tmp_path / "parts")
    assert_same_run(tmp_path / "parts", tmp_path / "whole")


def test_evaluating_and_saving_change_nothing(whole, tmp_path):
    result = train({"eval.every": 0.07, "checkpoint.every": 0.05}, tmp_path)
    assert len(result.metrics) == 73 and events(tmp_path) == events(whole)
    assert_close(result.params, fs.load_model(whole).params, tolerance=0)


def test_one_seed_gives_one_result_and_another_another(whole, tmp_path):
    random.seed(5)
    np.random.seed(5)
    train(out=tmp_path)
    assert_same_run(tmp_path, whole)
    assert train({"seed": 1}).summary["loss"] != json.loads((whole / "summary.json").read_text())["loss"]


def test_a_stop_at_an_accuracy_stays_stopped(tmp_path):
    first, again = (train({"stop.accuracy": 0.4}, tmp_path) for _ in range(2))
    assert first.metrics == again.metrics and first.summary["stopped_by"] == "accuracy"
    assert [row["accuracy"] >= 0.4 for row in first.metrics][-2:] == [False, True]


@pytest.mark.parametrize(
    ("keys", "own", "named"),
    [
        ({"seed": 1}, {}, "seed"),
        ({"local.optimizer": "adam"}, {}, "local.optimizer"),
        ({"stop.time": 2}, {}, "stop.time"),
        ({"fleet.table": "device,step_seconds\n0,1\n1,1\n2,1\n3,1\n4,1\n"}, {}, "fleet.table"),
        ({}, {"data": as_data(BLOBS | {"x": BLOBS["x"] + 1})}, "data.source"),
        ({}, {"optimizer": optax.adam(0.1)}, "optimizer"),
    ],
)
def test_a_changed_setting_is_refused_by_name_and_the_folder_is_untouched(keys, own, named, whole, tmp_path):
    if "fleet.table" in keys:
        keys = {"fleet.table": write(tmp_path / "fleet.csv", keys["fleet.table"])}
    before = contents(whole)
    with pytest.raises(fs.InputError, match=named):
        train(keys, whole, **own)
    assert contents(whole) == before


def test_a_renamed_device_is_refused(tmp_path):
    data, table = fs.from_arrays(BLOBS["x"], BLOBS["y"]), "device,step_seconds\na,1\nb,2\n"
    train({"fleet.table": write(tmp_path / "fleet.csv", table)}, tmp_path / "run", data=data)
    with pytest.raises(fs.InputError, match=r"fleet\.table"):
        train({"fleet.table": write(tmp_path / "fleet.csv", table.replace("b", "c"))}, tmp_path / "run", data=data)


def test_a_step_schedule_and_numpy_options_survive_the_runs_config_file(tmp_path):
    keys = {"local.schedule": "piecewise_constant", "local.schedule_options": {"boundaries_and_scales": {9: 0.0}}}
    result = train(keys | {"local.optimizer_options": {"momentum": np.float32(0.5)}}, tmp_path)
    # The file leaves out a concurrency that means "all".
    assert fs.load_config(tmp_path / "config.toml", {"fleet.concurrency": result.config.data.devices}) == result.config
    assert result.metrics[0]["loss"] > result.metrics[-2]["loss"] == result.metrics[-1]["loss"]


def test_a_folder_in_use_is_refused(whole):
    with locked(whole), pytest.raises(fs.InputError, match="in use"):
        train(out=whole)


def test_a_strangers_files_are_not_overwritten(tmp_path):
    write(tmp_path / "metrics.csv", "mine")
    with pytest.raises(fs.InputError, match="not a run folder"):
        train(out=tmp_path)
    assert (tmp_path / "metrics.csv").read_text() == "mine"


@pytest.mark.parametrize("part", ["2/arrays", "rows/2"])
def test_a_damaged_checkpoint_gives_way_to_the_last_whole_one(part, whole, tmp_path, caplog):
    for stop in (2, 3.5):
        train({"stop.time": stop}, tmp_path)
    shutil.rmtree(tmp_path / "checkpoints" / part)
    train(out=tmp_path)
    assert "cannot be used" in caplog.text
    assert_same_run(tmp_path, whole)


def test_a_failed_background_save_is_reported(whole, tmp_path, monkeypatch, caplog):
    finalize = ocp.PyTreeCheckpointHandler.finalize

    def fail(handler, folder):
        if "checkpoints" in folder.parts:
            raise OSError("No space left on device")
        finalize(handler, folder)

    train({"stop.time": 2}, tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(ocp.PyTreeCheckpointHandler, "finalize", fail)
        with pytest.raises(fs.RunError, match="could not be saved"):
            train({"stop.time": 3.5}, tmp_path)
    assert "No space left" in caplog.text
    train(out=tmp_path)
    assert_same_run(tmp_path, whole)


def test_a_folder_of_format_1_opens_whole(tmp_path):
    folder = shutil.copytree(FIXTURES / "format_1", tmp_path / "old")
    summary = json.loads((folder / "summary.json").read_text())
    assert (fs.load_model(folder).predict(BLOBS["x_test"]) == BLOBS["y_test"]).mean() == summary["accuracy"]
    assert main(["report", str(folder)]) == 0
    keys = {"method.threshold": 2, "method.extra_scale": 1, "method.mixing": 0.3, "method.proximal": 0.01}
    keys["method.buffer"] = 3
    assert_close(train(keys, folder).params, train(keys).params)


def test_a_newer_format_asks_for_an_upgrade(whole, tmp_path):
    write(tmp_path / "run.json", json.dumps(json.loads((whole / "run.json").read_text()) | {"format_version": 99}))
    with pytest.raises(fs.InputError, match="upgrade"):
        train(out=tmp_path)


def test_a_save_is_quiet_and_keeps_arrays_as_they_were_when_it_began(tmp_path, caplog):
    changing, checkpointer = np.ones(2**21), Checkpointer(tmp_path / "checkpoints")
    assert checkpointer.save({"server": changing}, {})
    changing[:] = 0
    assert checkpointer.wait()
    assert checkpointer.newest(lambda _: None)[0]["server"].all() and not caplog.text
    checkpointer.close()


def test_large_arrays_of_any_shape_and_name_come_back_from_a_few_files(tmp_path):
    arrays = {
        name: np.full((10007, 128), 1.0 + at, "f4") for at, name in enumerate(["server:a\\b", "kept:" + "x" * 300])
    }
    rows = {"upload:a/b": np.arange(6).reshape(3, 2).astype(jnp.bfloat16), "upload:c": np.array([True, False, True])}
    checkpointer = Checkpointer(tmp_path / "checkpoints")
    for _ in range(3):
        each = [{name: array[at] for name, array in rows.items()} for at in range(3)]
        assert checkpointer.save(arrays | {"upload": Rows(each[0], 3, iter(each))}, {}) and checkpointer.wait()
    np.testing.assert_equal(checkpointer.newest(lambda _: None)[0], arrays | rows)
    assert sorted(path.name for path in (tmp_path / "checkpoints/rows").iterdir()) == ["2", "3"]
    assert len(list(tmp_path.rglob("*"))) < 100
    checkpointer.close()


def test_arrays_that_would_share_a_saved_name_are_refused():
    with pytest.raises(fs.InputError, match="saved as server:c:d"):
        name_arrays("server", {"c:d": np.ones(1), "c": {"d": np.zeros(1)}})
