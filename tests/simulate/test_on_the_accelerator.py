"""The default method on this machine's own GPU or TPU, for `scripts/check_gpu.sh`, which can rehearse it on a CPU."""

import json
import logging
import os
import tomllib

import jax
import numpy as np
import pytest

import fedjax_ssp as fs
from fedjax_ssp.core.variables import Batch
from tests.fixtures.language_samples import configured, prepared, write_tokens
from tests.helpers import assert_close, assert_same_run, flags, run_command

IS_REAL = jax.default_backend() != "cpu"
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not IS_REAL and os.environ.get("CHECK_PLATFORM") != "cpu", reason="needs a GPU or a TPU"),
]


@pytest.fixture
def keys(tmp_path):
    """A transformer on a token file, in which each token follows from the last."""
    tokens = write_tokens(tmp_path / "tokens.bin", np.arange(400_000) * 7 % 256)
    sizes = {"model.depth": 1, "model.width": 64, "model.heads": 1, "data.max_tokens": 640, "local.batch_size": 2}
    fleet = {"data.devices": 3, "fleet.spread": 3, "local.steps": 2, "method.judge_examples": 2, "stop.updates": 12}
    with jax.default_matmul_precision(None):  # as users run
        yield {"data.source": tokens, "data.test_share": 0.01, "model.name": "transformer"} | sizes | fleet


def test_a_transformer_in_bfloat16_learns_from_a_token_file_and_resumes_exactly(keys, tmp_path, caplog):
    keys |= {"local.precision": "bfloat16", "eval.every": 1000}
    caplog.set_level(logging.INFO, "fedjax_ssp")
    whole = fs.train(config=configured(keys), out=tmp_path / "whole")
    assert whole.summary["extra_steps"] and whole.summary["loss"] < whole.metrics[0]["loss"] - 0.2
    assert "Attention is computed in blocks" not in caplog.text
    for updates in (6, 12):
        fs.train(config=configured(keys, {"stop.updates": updates}), out=tmp_path / "parts")
    assert_same_run(tmp_path / "parts", tmp_path / "whole")


def test_no_program_calls_the_host(keys):
    sketch = prepared(keys).simulation().sketch()
    assert not any("callback" in trace().lower().as_text() for trace in (sketch.job, sketch.server_step))


def test_a_comparison_agrees_with_float32(keys):
    task = prepared(keys).task.tuned_for(jax.default_backend())
    tokens = np.random.default_rng(0).integers(1, 256, size=(2, 2, 640))
    inputs = task.start, Batch(*tokens, np.ones(2, bool))
    assert_close(jax.jit(task.comparison_loss)(*inputs), jax.jit(task.objective.evaluation_loss)(*inputs), 1e-6)


def test_eight_times_the_context_needs_little_more_memory(keys):
    def memory(context):
        sizes = {"data.max_tokens": context, "local.batch_size": 8192 // context, "data.test_share": 0.1}
        model = {"model.depth": 4, "model.width": 128, "model.heads": 4, "runtime.block_width": 1}
        return prepared(keys, sizes, model).simulation().footprint().job

    assert memory(4096) < 1.3 * memory(512)


@pytest.mark.parametrize(
    ("more", "section", "chosen"),
    [
        ({"data.max_tokens": 256, "local.batch_size": 1024, "stop.updates": 3}, "local", "micro_batch"),
        ({"data.max_tokens": 16, "model.width": 512, "data.devices": 40, "stop.updates": 40}, "runtime", "executor"),
    ],
    ids=["micro-batches", "offload"],
)
def test_a_run_that_is_too_large_as_given_is_fitted_and_does_not_run_out(keys, more, section, chosen, tmp_path):
    limit, environment = 10**9, {}
    if jax.default_backend() == "gpu":  # the allocator then refuses any more; its default is three quarters
        whole = jax.devices()[0].memory_stats()["bytes_limit"] / 0.75
        environment["XLA_PYTHON_CLIENT_MEM_FRACTION"] = f"{limit / whole:.5f}"
    else:
        more = more | {"runtime.memory_mb": limit / 1e6}
    run_command("train", *flags(keys | more), "--out", tmp_path / "run", **environment)
    assert tomllib.loads((tmp_path / "run" / "config.toml").read_text())[section][chosen] not in (None, "mesh")
    assert json.loads((tmp_path / "run" / "summary.json").read_text())["stopped_by"] == "updates"
