"""Memory that is planned from shapes: the figures, and the lanes, micro-batch and executor that follow from them."""

import logging
from dataclasses import replace
from unittest import mock

import jax
import numpy as np
import pytest

import fedjax_ssp as fs
from fedjax_ssp.run.loop import train_until_stop
from fedjax_ssp.run.state import Run
from fedjax_ssp.simulate.choice import Simulation
from fedjax_ssp.simulate.memory import with_most_lanes
from fedjax_ssp.simulate.sketch import Sketch, Stored
from tests.helpers import (
    BUSY,
    EDEN,
    LASTING,
    VARIANTS,
    as_data,
    assert_close,
    assert_same_run,
    blobs,
    configure,
    experiment,
    flags,
    run_command,
    schedule_of,
    train,
)

slow = pytest.mark.slow
OFFLOAD = {"runtime.executor": "offload"}
WIDE = {"model.name": "mlp", "model.hidden": [256], "method.name": "fedavg", "stop.time": 1}
HIDDEN_LAYER = 4096 * 256 * 4 / 1e6  # megabytes for a batch of 4,096, which a job needs two to four times over
# Adam's two moments of about a million weights, on each of 20 devices, are 160 MB.
STATEFUL = WIDE | {"model.hidden": [1000, 1000], "local.optimizer": "adam", "local.keep_state": True}
STATEFUL |= {"local.learning_rate": 0.001, "fleet.concurrency": 2}
WEIGHTS = 4 * (5 * 1000 + 1001 * 1000 + 1001 * 3)  # bytes
TWENTY = as_data(blobs([6] * 20))


def bytes_held(accelerator):
    shards = [shard for array in jax.live_arrays() for shard in array.addressable_shards if shard.device == accelerator]
    return sum({shard.data.unsafe_buffer_pointer(): shard.data.nbytes for shard in shards}.values())


@slow
@pytest.mark.parametrize(
    "keys", [{}, {"runtime.block_width": 2, "method.name": "nowait_ssp", "fleet.turn": 3}], ids=str
)
def test_the_plan_of_what_stays_on_an_accelerator_is_what_a_run_allocates(keys):
    simulation, last = experiment(STATEFUL | keys, TWENTY).simulation(), jax.devices()[-1]
    before = bytes_held(last)
    stored = simulation.sketch().stored
    assert bytes_held(last) == before and stored.devices > 5 * 2 * WEIGHTS  # five devices on each of four
    executor = simulation.executor()
    assert bytes_held(executor.accelerators[-1]) - before == pytest.approx(sum(stored), rel=0.001)


@slow
def test_a_run_compiles_no_job_beside_the_one_that_its_plan_compiled(caplog):
    with jax.log_compiles(), caplog.at_level(logging.WARNING, "jax"):
        train(WIDE | {"runtime.memory_mb": 1000, "model.hidden": [7]}, data=TWENTY)
    assert caplog.text.count("Finished XLA compilation of jit(work)") == 1


@slow
def test_the_default_number_of_lanes_follows_the_activations(monkeypatch):
    monkeypatch.setattr(Simulation, "_has_lanes", True)

    def lanes(batch_size):
        ready = experiment(WIDE | {"local.batch_size": batch_size, "runtime.memory_mb": 20 * HIDDEN_LAYER}, TWENTY)
        assert ready.config.local.micro_batch is None
        return replace(ready.simulation(), accelerators=jax.devices()[:1]).executor().width

    assert lanes(4) == 16
    assert 4 <= lanes(4096) <= 8


@slow
def test_a_batch_that_does_not_fit_is_split_and_a_resumed_run_keeps_the_split(tmp_path):
    keys, data = WIDE | {"local.batch_size": 4096}, as_data(blobs([3000] * 2))
    small = {"runtime.memory_mb": HIDDEN_LAYER}
    split = fs.train(None, data, configure(keys | small), out=tmp_path / "whole")
    assert 128 <= split.config.local.micro_batch <= 1024
    assert_close(split.params, fs.train(None, data, configure(keys)).params)
    fs.train(None, data, configure(keys | small | {"stop.time": 0.5}), out=tmp_path / "parts")
    with pytest.raises(fs.InputError, match="Continue it with more memory"):
        fs.train(None, data, configure(keys | {"runtime.memory_mb": 0.5}), out=tmp_path / "parts")
    fs.train(None, data, configure(keys), out=tmp_path / "parts")  # on a larger machine
    assert_same_run(tmp_path / "parts", tmp_path / "whole")


def test_a_program_that_the_compiler_refuses_as_too_large_gets_fewer_lanes():
    def sketch(lanes):
        program = mock.Mock()
        compiled = program.lower().compile
        compiled().memory_analysis.return_value = mock.Mock(
            temp_size_in_bytes=10 * lanes**2, output_size_in_bytes=0, alias_size_in_bytes=0
        )
        if 10 * lanes**2 > 1000:
            compiled.side_effect = jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Ran out of memory in hbm")
        return Sketch(Stored(0, 0, 0, 0), lambda: program, lambda: program)

    found = with_most_lanes(sketch, most=16, limit=1000)
    assert 6 <= found.lanes <= 8 and found.job == 10 * found.lanes**2


@slow
@pytest.mark.parametrize(
    ("keys", "advice"),
    [({"local.micro_batch": 2048}, "lower local.micro_batch"), ({"model.name": "resnet"}, "lower local.batch_size")],
)
def test_a_batch_that_may_not_be_split_is_refused_with_the_figures(keys, advice):
    images = fs.from_arrays(np.zeros((40, 4, 4, 1), "u1"), np.arange(40) % 2)
    keys = WIDE | {"local.batch_size": 4096, "runtime.memory_mb": 1, "data.devices": 2} | keys
    if keys["model.name"] == "resnet":
        keys |= {"model.hidden": None, "model.norm": "batch", "model.depth": 8}
    with pytest.raises(fs.InputError, match=rf"needs at least [\d.]+ MB on an accelerator that has 1.0: .*{advice}"):
        experiment({key: value for key, value in keys.items() if value}, images)


@slow
def test_devices_whose_state_does_not_fit_wait_on_the_host(tmp_path):
    small = {"runtime.memory_mb": 80}
    ready, last = experiment(STATEFUL | small, TWENTY), jax.devices()[-1]
    assert ready.config.runtime.executor == "offload"
    assert ready.simulation().footprint().on_host > 20 * 2 * WEIGHTS
    before, run, held = bytes_held(last), Run.simulated(ready), []
    train_until_stop(run, None, lambda _: held.append(bytes_held(last) - before))
    assert 2 * WEIGHTS < max(held) < 4 * WEIGHTS  # one update, with its two moments

    whole = fs.train(None, TWENTY, configure(STATEFUL | small), out=tmp_path / "whole")
    assert whole.summary["accelerators"] == 4
    fs.train(None, TWENTY, configure(STATEFUL | small | {"stop.time": 0.5}), out=tmp_path / "parts")
    fs.train(None, TWENTY, configure(STATEFUL), out=tmp_path / "parts")
    assert_same_run(tmp_path / "parts", tmp_path / "whole")


@slow
@pytest.mark.parametrize(
    "keys",
    [
        {"method.name": "nowait_plus"} | LASTING | BUSY,
        EDEN | VARIANTS["server_judge"] | {"runtime.accelerators_per_device": 2},
    ],
    ids=["default", "sharded offers"],
)
def test_offloading_agrees_with_the_serial_executor(keys, tmp_path):
    serial = train(keys | {"runtime.executor": "serial", "runtime.accelerators_per_device": 1}, tmp_path / "serial")
    assert_close(train(keys | OFFLOAD, tmp_path / "offload").params, serial.params, 1e-4)
    assert schedule_of(tmp_path / "offload") == schedule_of(tmp_path / "serial")


def test_a_plan_counts_the_weights_by_hand_and_makes_none():
    keys = STATEFUL | OFFLOAD | {"model.hidden": [100_000, 100_000]}  # 40 GB
    memory = fs.plan(None, TWENTY, configure(keys), memory=True).attrs["memory"]
    weights = 4 * (5 * 10**5 + (10**5 + 1) * 10**5 + (10**5 + 1) * 3)
    assert memory["server"] == pytest.approx(2 * weights, abs=100)  # the model and the inbox
    assert memory["on_host"] == pytest.approx((20 * 2 + 2 * 3) * weights, abs=1000)
    assert memory["devices"] == 0 and 4 * weights < memory["job"] < 9 * weights  # the model, its moments and its change


@slow
def test_the_command_shows_the_memory_and_says_what_does_not_fit(tmp_path):
    np.savez(tmp_path / "rows.npz", x=np.zeros((40, 4), "f4"), y=np.arange(40) % 2)
    keys = {"data.source": tmp_path / "rows.npz", "data.devices": 2, "method.name": "fedavg", "runtime.memory_mb": 0.1}
    done = run_command("plan", *flags(keys))
    assert "Waiting on the host" in done.stdout and "on an accelerator that has 0.1" in done.stderr
