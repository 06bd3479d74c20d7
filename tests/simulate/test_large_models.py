"""Whole training programs of large language models, lowered for GPUs and TPUs from shapes alone."""

import json
import re
from dataclasses import replace

import jax
import numpy as np
import pytest

from fedjax_ssp.core.task import Task
from fedjax_ssp.core.trees import nbytes
from fedjax_ssp.models import fused_attention
from fedjax_ssp.setup.experiment import prepare
from fedjax_ssp.setup.user_code import UserCode
from tests.fixtures.language_samples import configured, write_tokens

pytestmark = pytest.mark.slow
SETTINGS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_key_value_heads", "vocab_size")
LLAMAS = {"1B": (2048, 8192, 16, 8, 128256), "7B": (4096, 11008, 32, 32, 32000)}
KERNELS = {"cuda": "triton", "tpu": "tpu_custom_call"}
LANES = 3  # no axis of a weight is as long


def planned(size, keys, folder):
    settings = dict(zip(SETTINGS, LLAMAS[size], strict=True)) | {"model_type": "llama", "num_attention_heads": 32}
    settings |= {"max_position_embeddings": 4096, "tie_word_embeddings": size == "1B", "torch_dtype": "bfloat16"}
    (folder / "config.json").write_text(json.dumps(settings | {"rms_norm_eps": 1e-5}))
    usual = {
        "data.source": write_tokens(folder / "tokens.bin", np.arange(10**6) % 32000),
        "data.token_type": "uint16",
        "data.max_tokens": 1024,
        "data.devices": 12,
        "model.pretrained": str(folder),
        "model.tuning": "full" if size == "1B" else "lora",
        "model.rematerialise": True,
        "local.precision": "bfloat16",
        "local.batch_size": 4,
    }
    experiment = prepare(configured(usual, keys), None, UserCode(), weightless=True)
    assert experiment.config.method.name == "nowait_plus"
    assert sum(leaf.size for leaf in jax.tree.leaves(experiment.task.start)) > {"1B": 1.2e9, "7B": 6.7e9}[size]
    assert not any(any(leaf.strides) for leaf in jax.tree.leaves(experiment.task.start) if leaf.size > 10**6)
    return experiment


def lowered(experiment, platform, monkeypatch, lanes=1, also=()):
    """The sketch, and the texts of its job and its server's step, with all that is tuned for the platform."""
    monkeypatch.setattr(fused_attention, "_passes_check", lambda *_: True)
    task = experiment.task.tuned_for(platform.replace("cuda", "gpu"))
    with monkeypatch.context() as patch:
        patch.setattr(Task, "tuned_for", lambda task, _: task)
        sketch = replace(experiment.simulation(), task=task).sketch(lanes)
        texts = [
            trace().lower(lowering_platforms=(platform, *also)).as_text() for trace in (sketch.job, sketch.server_step)
        ]
    assert not any(re.search(r"callback|infeed|outfeed|stablehlo\.(send|recv)", text) for text in texts)
    return sketch, *texts


@pytest.mark.parametrize("size", LLAMAS)
def test_a_sharded_llama_lowers_with_no_callback_and_each_accelerator_holds_a_quarter(size, tmp_path, monkeypatch):
    experiment = planned(size, {"runtime.accelerators_per_device": 4, "runtime.executor": "offload"}, tmp_path)
    # A sharded job has no fused kernel, so one program serves both platforms.
    sketch, job, _ = lowered(experiment, "cuda", monkeypatch, also=["tpu"])
    assert "mhlo.num_partitions = 4" in job
    assert sketch.stored.frozen == pytest.approx(nbytes(experiment.task.start.frozen) / 4, rel=0.001)
    # The model, its momentum, the steps that wait for a quorum, and the inbox.
    assert sketch.stored.server == pytest.approx(4 * nbytes(experiment.task.start.params) / 4, rel=0.001)


@pytest.mark.parametrize("platform", KERNELS)
def test_lanes_share_the_frozen_weights_of_a_llama_with_lora(platform, tmp_path, monkeypatch):
    experiment = planned("7B", {"runtime.block_width": LANES, "data.max_tokens": 640}, tmp_path)
    _, job, _ = lowered(experiment, platform, monkeypatch, LANES)
    frozen = [leaf.shape for leaf in jax.tree.leaves(experiment.task.start.frozen) if leaf.size > 10**6]
    matrices = {shape[-2:] for shape in frozen} | {shape[:-3:-1] for shape in frozen}
    shapes = [(*map(int, found.split("x")),) for found in set(re.findall(r"tensor<(\d+(?:x\d+)*)x[a-z]", job))]
    assert KERNELS[platform] in job and any(shape[0] == LANES for shape in shapes)
    assert {shape[-2:] for shape in shapes} >= {shape[-2:] for shape in frozen}
    assert not [shape for shape in shapes if LANES in shape[:-2] and shape[-2:] in matrices]


@pytest.mark.parametrize("platform", KERNELS)
def test_a_llama_in_full_lowers_in_lanes_with_no_branch_that_would_copy_its_weights(platform, tmp_path, monkeypatch):
    _, job, _ = lowered(planned("1B", {"runtime.block_width": LANES}, tmp_path), platform, monkeypatch, LANES)
    assert KERNELS[platform] in job and not re.search(r"stablehlo\.(case|if)\b", job)
