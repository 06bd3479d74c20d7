"""What every method must pass."""

import json

import jax.numpy as jnp
import numpy as np
import optax
import pytest

from fedjax_ssp import RunError
from tests.helpers import (
    BLOBS,
    BUSY,
    VARIANTS,
    WITH_ADD_ONS,
    as_data,
    assert_close,
    assert_same_run,
    events,
    schedule_of,
    train,
    write,
)


def quick_for_ours(variants):
    """Each variant compiles programs of its own, so the others wait for the slow tests."""
    return [name if name == "nowait_ssp" else pytest.param(name, marks=pytest.mark.slow) for name in variants]


@pytest.mark.parametrize("method", ["nowait_plus", pytest.param("nowait_ssp", marks=pytest.mark.slow)])
def test_a_resumed_run_equals_an_unbroken_one(method, tmp_path):
    """For every variant, and in a new process, it is in `test_processes.py`."""
    keys = BUSY | {"method.name": method}
    train(keys, tmp_path / "whole")
    for stop in (2.77, 8):
        train(keys | {"stop.time": stop}, tmp_path / "parts")
    assert_same_run(tmp_path / "parts", tmp_path / "whole")


@pytest.mark.parametrize("variant", quick_for_ours(VARIANTS | WITH_ADD_ONS))
def test_four_accelerators_agree_with_the_serial_executor(variant, tmp_path):
    keys = (VARIANTS | WITH_ADD_ONS)[variant] | BUSY
    serial = train(keys | {"runtime.executor": "serial"}, tmp_path / "serial")
    mesh = train(keys, tmp_path / "mesh", accelerators=4)
    assert schedule_of(tmp_path / "mesh") == schedule_of(tmp_path / "serial")
    assert all(mesh.summary[count] == serial.summary[count] for count in ("replacements", "clipped_updates"))
    assert_close(mesh.params, serial.params)


@pytest.mark.slow
@pytest.mark.parametrize("variant", WITH_ADD_ONS)
def test_a_run_with_add_ons_resumes_bit_for_bit(variant, tmp_path):
    keys = WITH_ADD_ONS[variant] | BUSY
    train(keys, tmp_path / "whole", accelerators=4)
    for stop in (2.77, 8):
        train(keys | {"stop.time": stop}, tmp_path / "parts", accelerators=4)
    assert_same_run(tmp_path / "parts", tmp_path / "whole")


def loss_that_fails_on_huge_outputs(outputs, labels):
    factor = jnp.where(jnp.abs(outputs).max() > 1e4, jnp.nan, 1)
    return factor * optax.softmax_cross_entropy_with_integer_labels(outputs, labels)


@pytest.mark.parametrize("variant", quick_for_ours(["nowait_ssp", "drift", "fedasync", "fednova", "scaffold"]))
def test_a_non_finite_update_is_kept_out_and_holds_nobody(variant, tmp_path, caplog):
    poisoned = as_data(BLOBS | {"x": np.where(BLOBS["device"][:, None] == 4, np.float32(1e12), BLOBS["x"])})
    result = train(VARIANTS[variant], tmp_path / "run", data=poisoned, loss=loss_that_fails_on_huge_outputs)
    refused = events(tmp_path / "run", "refused")
    assert {line["device"] for line in refused} == {"4"}
    assert result.summary["refused_updates"] == len(refused) > 3
    assert "'4'" in caplog.text
    assert result.summary["updates"] == train(VARIANTS[variant]).summary["updates"]
    assert np.abs(result.params["Dense_0"]["kernel"]).max() < 10


def test_a_bad_device_that_is_alone_for_a_while_does_not_end_the_run(tmp_path):
    poisoned = as_data(BLOBS | {"x": np.where(BLOBS["device"][:, None] == 0, np.float32(1e12), BLOBS["x"])})
    rows = "".join(f"{device},0,1.5\n{device},6,\n" for device in range(1, 5))
    keys = {"fleet.availability": write(tmp_path / "online.csv", "device,online_from,online_until\n" + rows)}
    result = train(keys | {"stop.time": 8}, data=poisoned, loss=loss_that_fails_on_huge_outputs)
    assert result.summary["stopped_by"] == "time" and result.summary["refused_updates"] > 30


@pytest.mark.parametrize("method", quick_for_ours(["nowait_ssp", "nowait_plus"]))
def test_a_run_of_only_non_finite_updates_is_saved_and_says_why(method, tmp_path):
    keys = {"method.name": method, "stop.time": 50, "stop.accuracy": 1}
    with pytest.raises(RunError, match="non-finite"):
        train(keys, tmp_path, loss=lambda outputs, labels: jnp.nan * outputs.sum())
    assert json.loads((tmp_path / "summary.json").read_text())["time"] < 50
