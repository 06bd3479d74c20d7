"""The fused kernels of GPUs and TPUs, in Pallas's interpreter and as lowered programs."""

import functools
import logging
from dataclasses import replace

import jax
import numpy as np
import pytest

import fedjax_ssp as fs
from fedjax_ssp.core.sharding import Sharding
from fedjax_ssp.core.variables import Batch
from fedjax_ssp.models import attention, fused_attention
from tests.fixtures.language_samples import prepared

TOKENS = 150  # a tile and a part of one
IDS = np.random.default_rng(0).integers(9, size=(8, TOKENS))
PLACES = np.arange(TOKENS)
IS_REAL = np.stack([PLACES >= 20, PLACES < 140])
BATCH = Batch(np.where(IS_REAL, IDS[:2], -1), np.where(IS_REAL, IDS[2:4], -100), np.ones(2, bool))
KERNEL_CALLS = {"gpu": "triton", "tpu": "tpu_custom_call"}
slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def _unchecked_and_long(monkeypatch):
    monkeypatch.setattr(attention, "LONGEST_PLAIN", 128)
    monkeypatch.setattr(fused_attention, "_passes_check", functools.cache(fused_attention._passes_check.__wrapped__))


@pytest.fixture(params=["gpu", "tpu"])
def platform(request):
    pytest.importorskip(
        f"jax.experimental.pallas.ops.{'gpu.attention' if request.param == 'gpu' else 'tpu.splash_attention'}"
    )
    return request.param


@pytest.fixture(scope="module")
def task():
    keys = {"model.name": "transformer", "model.depth": 1, "model.width": 64, "model.rematerialise": True}
    keys |= {"data.task": "next_token", "data.devices": 2, "local.precision": "bfloat16"}
    return prepared(keys, data=fs.from_arrays(IDS, IDS)).task


def gradient_of(task):
    return jax.grad(
        lambda params, batch: task.objective.training_loss(task.start._replace(params=params), batch, None)[0]
    )


def has_kernel(function, *arguments):
    return "name=_at_default_precision" in str(jax.make_jaxpr(function)(*arguments))


@slow
def test_a_kernel_passes_its_check_and_gives_the_gradient_of_the_blocks(platform, task, monkeypatch, caplog):
    monkeypatch.setattr(fused_attention, "_INTERPRET", True)
    caplog.set_level(logging.INFO, "fedjax_ssp")
    assert fused_attention._passes_check(platform, 2, TOKENS, 32) and "agrees with the plain form" in caplog.text
    monkeypatch.setattr(fused_attention, "_passes_check", lambda *_: True)
    found, expected = (jax.jit(gradient_of(one))(task.start.params, BATCH) for one in (task.tuned_for(platform), task))
    for leaf, other in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert 0 < np.linalg.norm(leaf - other) < 0.02 * np.linalg.norm(other)


@slow
def test_a_step_in_lanes_lowers_with_the_kernel(platform, task, monkeypatch):
    monkeypatch.setattr(fused_attention, "_passes_check", lambda *_: True)
    lanes = jax.tree.map(lambda leaf: np.stack([leaf] * 3), (task.start.params, BATCH))
    traced = jax.jit(jax.vmap(gradient_of(task.tuned_for(platform)))).trace(*lanes)
    assert KERNEL_CALLS[platform] in traced.lower(lowering_platforms=(platform.replace("gpu", "cuda"),)).as_text()


@slow
def test_only_a_step_in_bfloat16_on_one_accelerator_has_a_kernel(task, monkeypatch):
    monkeypatch.setattr(fused_attention, "_passes_check", lambda *_: True)
    in_float32 = replace(task, objective=replace(task.objective, trains_in_bfloat16=False))
    sharded = replace(task, sharding=Sharding.groups(2)[0])
    for other in (in_float32.tuned_for("tpu"), sharded.tuned_for("tpu"), task.tuned_for("cpu")):
        assert not has_kernel(other.objective.training_loss, task.start, BATCH, None)
    objective = task.tuned_for("tpu").objective
    assert has_kernel(objective.training_loss, task.start, BATCH, None)
    assert not has_kernel(objective.evaluation_loss, task.start, BATCH)


def broken(*_):
    raise RuntimeError("too little shared memory\nand a long dump")


@pytest.mark.parametrize(
    ("kernel", "reason"),
    [
        (broken, "failed with RuntimeError: too little shared memory\n"),
        pytest.param(lambda query, *_: query, "differs from the plain form by", marks=slow),
        pytest.param(lambda query, *_: query * np.nan, "differs from the plain form by nan", marks=slow),
    ],
    ids=["fails", "wrong", "nan"],
)
def test_a_bad_kernel_gives_way_to_the_blocks_and_the_log_says_why_once(kernel, reason, task, monkeypatch, caplog):
    monkeypatch.setitem(fused_attention._KERNELS, "gpu", kernel)
    for _ in range(2):
        assert not has_kernel(task.tuned_for("gpu").objective.training_loss, task.start, BATCH, None)
    assert caplog.text.count(f"in blocks, because the GPU's fused kernel {reason}") == 1


@pytest.mark.parametrize("size", [64, 128])
def test_the_kernel_of_this_machine_s_accelerator_passes_its_check(size):
    if jax.default_backend() == "cpu":
        pytest.skip("needs a GPU or a TPU")
    assert fused_attention._passes_check(jax.default_backend(), 4, 2000, size)
