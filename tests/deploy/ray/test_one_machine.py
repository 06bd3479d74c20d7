"""What only real Ray processes can show. The rest of the real clock is in `test_in_memory.py`."""

import json
import os
import signal
import time

import numpy as np
import pytest

import fedjax_ssp as fs
from fedjax_ssp.storage.folder import RunFolder
from fedjax_ssp.studies.replay import largest_difference
from tests.helpers import BASE, LASTING, as_data, assert_close, blobs, command, events, flags, train

pytestmark = pytest.mark.slow
ARRAYS = blobs((7, 12, 20))
KEYS = BASE | {"fleet.slowest_step_seconds": 0.1, "fleet.latency_seconds": 0, "stop.time": 4, "eval.every": 0.25}
# Like many a user's program, it imports Ray before the package can set Ray's variables.
RAY_FIRST = "import ray, sys, fedjax_ssp.cli; sys.exit(fedjax_ssp.cli.main(sys.argv[1:]))"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def words(tmp_path, out):
    np.savez(tmp_path / "blobs.npz", **ARRAYS)
    real = {"data.source": tmp_path / "blobs.npz", "runtime.engine": "ray"}
    return lambda keys=(): ["train", *flags(KEYS | real | dict(keys)), "--out", out]


def summary(folder):
    return json.loads((folder / "summary.json").read_text())


def assert_replays(folder):
    """The model is what the logged updates make, each applied once."""
    assert summary(folder)["updates"] == len(events(folder, "arrival")) > 10
    assert largest_difference(RunFolder(folder), None) < 1e-5


def wait_until(condition, process):
    deadline = time.monotonic() + 240
    while not condition():
        assert process.poll() is None, process.stdout.read()
        assert time.monotonic() < deadline
        time.sleep(0.05)


def logged(folder, kind):
    """While the file is still being written."""
    path = folder / "events.jsonl"
    return path.read_text().count(f'"kind": "{kind}"') if path.exists() else 0


def test_lockstep_fedavg_gives_the_simulators_parameters(host, words, out):
    keys = LASTING | {"method.name": "fedavg", "stop.time": None, "stop.updates": 18, "model.personal": "Dense_0/bias"}
    host.run("python", "-c", RAY_FIRST, *words(keys))
    simulated = train(KEYS | keys | LASTING, data=as_data(ARRAYS)).model.for_device(2)
    assert_close(fs.load_model(out, device=2).params, simulated.params, 1e-4)
    host.assert_empty()


def test_a_killed_device_frees_the_gate_and_rejoins_and_ctrl_c_saves(host, words, out):
    arguments = words({"stop.time": 1000, "runtime.timeout": 3, "checkpoint.every": 0.5})
    process = host.start(*command(*arguments))
    wait_until(lambda: logged(out, "arrival") > 5, process)
    host.devices()[-1].kill()
    wait_until(lambda: logged(out, "join") == 4, process)
    so_far = logged(out, "arrival")
    wait_until(lambda: logged(out, "arrival") > so_far + 20, process)
    os.killpg(process.pid, signal.SIGINT)  # as a terminal does
    output = process.communicate(timeout=120)[0]
    assert process.returncode == 130 and "has failed" in output and "Interrupted and saved" in output, output
    host.assert_empty()

    (leave,), back = events(out, "leave"), events(out, "join")[-1]
    meanwhile = [line for line in events(out, "arrival") if leave["time"] < line["time"] < back["time"]]
    later = {line["device"] for line in events(out, "arrival") if line["time"] > back["time"]}
    assert len(meanwhile) > 4 and leave["device"] == back["device"] and later == {"0", "1", "2"}


def test_a_killed_coordinator_resumes_from_its_checkpoint(host, words, out):
    keys = {"stop.time": 1000, "checkpoint.every": 0.5}
    process = host.start(*command(*words(keys)))
    wait_until(lambda: any(out.glob("checkpoints/[3-9]")), process)
    process.kill()
    process.wait()
    stop = logged(out, "arrival") + 40
    assert "Continuing from" in host.run(*command(*words({"stop.time": None, "stop.updates": stop})))
    assert summary(out)["extra_steps"] > 50 and summary(out)["replacements"] > 0
    assert_replays(out)
    host.assert_empty(seconds=150)  # Ray's agent tries the dead cluster for a minute before it exits
