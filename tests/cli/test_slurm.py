"""The environments are those that SLURM 22.05 gives to the tasks of each request."""

import os
import subprocess
from pathlib import Path

import jax
import pytest

import fedjax_ssp as fs
from fedjax_ssp.cli import accelerators
from fedjax_ssp.cli.slurm import gpus_of_this_task, warn_of_idle_hosts


def task(tasks, hosts, by_host, position, visible="0,1,2,3"):
    return {
        "SLURM_STEP_NUM_TASKS": str(tasks),
        "SLURM_STEP_NUM_NODES": str(hosts),
        "SLURM_STEP_TASKS_PER_NODE": by_host,
        "SLURM_LOCALID": str(position),
        "SLURM_GPUS_ON_NODE": "4",
        "CUDA_VISIBLE_DEVICES": visible,
    }


REQUESTS = {
    "one task a host": (task(2, 2, "1(x2)", 0), [0, 1, 2, 3]),
    "the first of two on a host": (task(4, 2, "2(x2)", 0), [0, 1]),
    "the second of two on a host": (task(4, 2, "2(x2)", 1), [2, 3]),
    "one task a GPU": (task(4, 1, "4", 3), [3]),
    "--gpus-per-task=2": (task(2, 1, "2", 1, "2,3"), [0, 1]),
    "--gpus-per-task=1": (task(4, 1, "4", 3, "3"), [0]),
    "the user's own choice": (task(2, 2, "1(x2)", 0) | {"JAX_LOCAL_DEVICE_IDS": "1"}, None),
    "no GPUs": ({"SLURM_STEP_NUM_TASKS": "2"}, None),
}


@pytest.mark.parametrize(("environment", "gpus"), REQUESTS.values(), ids=REQUESTS)
def test_every_gpu_goes_to_one_task(environment, gpus, monkeypatch, caplog):
    given = []
    monkeypatch.setattr(os, "environ", environment)
    monkeypatch.setattr(jax.distributed, "initialize", lambda **options: given.append(options))
    accelerators._join_other_hosts(detect=False)
    assert given == [{"cluster_detection_method": "slurm", "local_device_ids": gpus}]
    assert not caplog.text


@pytest.mark.parametrize(
    ("environment", "cause"),
    [
        (task(3, 2, "2,1", 0), "unequal numbers of tasks"),
        (task(3, 1, "3", 0), "4 GPUs cannot be divided evenly among 3"),
        (task(8, 1, "8", 5), "4 GPUs cannot be divided evenly among 8"),
    ],
)
def test_tasks_among_which_the_gpus_do_not_divide_are_refused(environment, cause):
    with pytest.raises(fs.InputError, match=cause):
        gpus_of_this_task(environment)


def test_a_run_says_why_gpus_or_hosts_are_idle(caplog):
    assert gpus_of_this_task(task(2, 1, "2", 0, "0")) == [0]  # --gpu-bind=single:1
    assert "only 2 of this host's 4 GPUs" in caplog.text
    warn_of_idle_hosts({"SLURM_JOB_NUM_NODES": "3", "SLURM_STEP_NUM_TASKS": "1"})
    assert "srun" not in caplog.text
    warn_of_idle_hosts({"SLURM_JOB_NUM_NODES": "3"})
    assert "one of the SLURM job's 3 hosts" in caplog.text


def test_the_job_script_passes_its_arguments_on_and_needs_a_folder(tmp_path):
    def submit(*arguments):
        script = Path(__file__).parents[2] / "scripts/train.sbatch"
        path = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
        return subprocess.run(["bash", script, *arguments], env=path, capture_output=True, text=True)

    (tmp_path / "srun").write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    (tmp_path / "srun").chmod(0o755)
    assert submit("a.toml", "--out", "a b").stdout.splitlines()[1:] == ["fedjax-ssp", "train", "a.toml", "--out", "a b"]
    refused = submit("a.toml")
    assert refused.returncode == 2 and "--out" in refused.stderr and not refused.stdout
