"""Faults that need real processes."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

import fedjax_ssp as fs
from tests.fixtures.language_samples import write_images
from tests.helpers import (
    BASE,
    BLOBS,
    BUSY,
    PATIENTS,
    ROOT,
    VARIANTS,
    WARDS,
    assert_close,
    assert_same_run,
    command,
    flags,
    run_command,
    schedule_of,
    train,
    write_sites,
)

pytestmark = pytest.mark.slow
LONG = BASE | {"stop.time": 900, "eval.every": 5, "fleet.jitter": 0.2, "checkpoint.every": 0.2}
TWO = {"JAX_NUM_CPU_DEVICES": "2"}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "blobs.npz"
    np.savez(path, **BLOBS)
    return ["--data.source", path]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    train(LONG | {"checkpoint.every": 60}, folder)
    return folder


def start(*arguments, **environment):
    return subprocess.Popen(
        ["env", "--default-signal=INT", *command("train", *arguments)],
        env=os.environ | environment,
        stderr=subprocess.PIPE,
        text=True,
    )


def wait_for(process, folder, pattern):
    while not any(folder.glob(pattern)):
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.002)


def test_a_new_process_with_another_hash_seed_continues_every_method_exactly(tmp_path):
    for variant, keys in VARIANTS.items():
        train(keys | BUSY, tmp_path / variant / "whole")
        train(keys | BUSY | {"stop.time": 2.77}, tmp_path / variant / "parts")
    script = "from tests.helpers import *\n"
    script += f"for name, keys in VARIANTS.items(): train(keys | BUSY, Path({str(tmp_path)!r}, name, 'parts'))"
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, env=os.environ | {"PYTHONHASHSEED": "7"}, check=True)
    for variant in VARIANTS:
        for folder in ("checkpoints", "checkpoints/rows"):
            assert len(list((tmp_path / variant / "parts" / folder).glob("[0-9]*"))) == 2
        assert_same_run(tmp_path / variant / "parts", tmp_path / variant / "whole")


def test_ctrl_c_ends_the_imports_quietly_and_a_second_one_ends_anything(source, tmp_path):
    process = start(*source)
    while not any("jaxlib" in mapped.path for mapped in psutil.Process(process.pid).memory_maps()):
        time.sleep(0.01)
    process.send_signal(signal.SIGINT)
    assert (process.communicate()[1], process.returncode) == ("", 130)

    endless = {"model.name": "mlp", "local.steps": 10**6, "local.batch_size": 1024, "stop.time": 1e6, "eval.every": 1e6}
    process = start(*source, *flags(BASE | endless), "--out", tmp_path)
    wait_for(process, tmp_path, "events.jsonl")
    for _ in range(2):
        time.sleep(2)
        assert process.poll() is None
        process.send_signal(signal.SIGINT)
    assert process.wait(30) == 130


def test_kill_9_at_any_stage_loses_nothing(source, unbroken, tmp_path):
    arguments = [*source, *flags(LONG), "--out", tmp_path]
    for stage in ("run.json", "checkpoints/1*", "checkpoints/2", "checkpoints/4*", "model*"):
        process = start(*arguments, **TWO)
        wait_for(process, tmp_path, stage)
        process.kill()
        process.communicate()
    run_command("train", *arguments, **TWO)
    assert_same_run(tmp_path, unbroken)


def test_signals_save_and_a_second_process_is_refused(source, unbroken, tmp_path):
    arguments = [*source, *flags(LONG), "--out", tmp_path]
    for stage, number in (("checkpoints/1", signal.SIGINT), ("checkpoints/[3-9]", signal.SIGTERM)):
        process = start(*arguments, **TWO)
        wait_for(process, tmp_path, stage)
        process.send_signal(signal.SIGSTOP)
        with pytest.raises(fs.InputError, match="in use by another process"):
            train(LONG, tmp_path)
        process.send_signal(number)
        process.send_signal(signal.SIGCONT)
        assert "Interrupted and saved" in process.communicate()[1] and process.returncode == 128 + number
    train(LONG, tmp_path)
    assert_same_run(tmp_path, unbroken)


def test_two_hosts_agree_with_one_and_hand_their_checkpoint_over(source, tmp_path):
    def on_two_hosts(stop):
        with socket.create_server(("127.0.0.1", 0)) as free:
            address = f"127.0.0.1:{free.getsockname()[1]}"
        cluster = {"JAX_COORDINATOR_ADDRESS": address, "JAX_NUM_PROCESSES": "2", "JAX_PLATFORMS": "cpu", **TWO}
        arguments = [*source, *flags(keys | {"stop.time": stop}), "--out", tmp_path / "hosts"]
        for host in [start(*arguments, **cluster, JAX_PROCESS_ID=str(number)) for number in range(2)]:
            messages = host.communicate(timeout=300)[1]
            assert host.returncode == 0, messages

    keys = BASE | {"method.drift_correction": True, "checkpoint.every": 0.01, "stop.time": 20}
    on_two_hosts(6.3)
    assert json.loads((tmp_path / "hosts/summary.json").read_text())["accelerators"] == 4
    train(keys | {"stop.time": 9.1}, tmp_path / "hosts")
    on_two_hosts(20)
    assert_close(fs.load_model(tmp_path / "hosts").params, train(keys, tmp_path / "one").params)
    assert schedule_of(tmp_path / "hosts") == schedule_of(tmp_path / "one")


def test_each_of_two_hosts_reads_only_its_own_devices_tables(tmp_path):
    """In each host's view of the folder, the other one's files are rubbish."""
    whole, keys = Path(write_sites(tmp_path / "whole", PATIENTS)), WARDS | {"eval.every": 1}
    for host, foreign in (("0", ["south.parquet", "west.xlsx"]), ("1", ["north.csv"])):
        shutil.copytree(whole, tmp_path / host)
        for name in foreign:
            (tmp_path / host / name).write_bytes(b"\0")
    with socket.create_server(("127.0.0.1", 0)) as free:
        cluster = {"JAX_COORDINATOR_ADDRESS": f"127.0.0.1:{free.getsockname()[1]}", "JAX_NUM_PROCESSES": "2"}
    cluster |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1"}
    arguments = [*flags(keys | {"stop.time": 2}), "--out", tmp_path / "hosts"]
    for host in [start("--data.source", tmp_path / at, *arguments, **cluster, JAX_PROCESS_ID=at) for at in "01"]:
        messages = host.communicate(timeout=300)[1]
        assert host.returncode == 0, messages
    config = fs.load_config(None, keys | {"data.source": str(whole)})
    continued, alone = (fs.train(config=config, out=tmp_path / out) for out in ("hosts", "one"))
    assert_close(continued.params, alone.params)
    assert [row["auc"] for row in continued.metrics] == pytest.approx([row["auc"] for row in alone.metrics])
    (whole / "north.csv").write_text((whole / "north.csv").read_text().replace("heart", "lung", 1))
    with pytest.raises(fs.InputError, match=r"data\.source differs"):
        fs.train(config=config, out=tmp_path / "hosts")


def test_two_hosts_plan_read_ahead_and_share_the_default_methods_server_step(tmp_path):
    keys = {"data.source": write_images(tmp_path / "images", 20), "data.image_size": 4, "data.devices": 4}
    keys |= {"model.hidden": [2], "local.batch_size": 4, "stop.updates": 12, "runtime.memory_mb": 100}
    with socket.create_server(("127.0.0.1", 0)) as free:
        cluster = {"JAX_COORDINATOR_ADDRESS": f"127.0.0.1:{free.getsockname()[1]}", "JAX_NUM_PROCESSES": "2"}
    cluster |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1"}
    for host in [start(*flags(keys), "--out", tmp_path / "hosts", **cluster, JAX_PROCESS_ID=at) for at in "01"]:
        messages = host.communicate(timeout=300)[1]
        assert host.returncode == 0, messages
    alone = fs.train(config=fs.load_config(None, keys | {"runtime.executor": "serial"}))
    assert_close(fs.load_model(tmp_path / "hosts").params, alone.params, 1e-4)


def test_a_second_start_compiles_nothing(source, tmp_path):
    cache, found = tmp_path / "compiled", []
    for name in ("first", "second"):
        run_command("train", *source, *flags(BASE), "--out", tmp_path / name, JAX_COMPILATION_CACHE_DIR=str(cache))
        found.append(set(cache.glob("*-cache")))
    assert found[0] == found[1] and any("work" in path.name for path in found[0])


@pytest.mark.parametrize(("name", "method"), [("synthetic_1_1", "nowait_ssp"), ("synthetic_0_0", "fedbuff")])
def test_six_days_of_real_phones_resume_exactly(name, method, field_data, tmp_path):
    keys = {
        "data.source": str(field_data / "leaf" / f"{name}.json"),
        "fleet.table": str(field_data / "phones.csv"),
        "fleet.availability": str(field_data / "phones_online.csv"),
        "local.steps": 40,
        "local.learning_rate": 0.003,
        "stop.time": 6 * 86400,
        "eval.every": 6 * 3600,
        "method.name": method,
    }
    result = train(keys, tmp_path / "whole", accelerators=1, data=None)
    for stop in (250_000, 6 * 86400):
        train(keys | {"stop.time": stop}, tmp_path / "parts", accelerators=1, data=None)
    assert_same_run(tmp_path / "parts", tmp_path / "whole")
    assert result.summary["time"] == 6 * 86400 and result.summary["refused_updates"] == 0
    assert max(row["accuracy"] for row in result.metrics[1:]) > result.metrics[0]["accuracy"]
