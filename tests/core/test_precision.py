"""A CPU computes in float32 whatever is asked, so what an accelerator would do is read from the lowered programs."""

import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fedjax_ssp.core.precision import with_bfloat16_products
from fedjax_ssp.core.variables import Batch
from fedjax_ssp.models.attention import attend
from fedjax_ssp.models.trained import TrainedModel
from tests.fixtures.language_samples import RHYME, SHORT, TINY, prepared
from tests.helpers import experiment, write


def products_on_a_tpu(function, *arguments):
    text = jax.jit(function).trace(*arguments).lower(lowering_platforms=("tpu",)).as_text()
    products = re.findall(r"stablehlo\.(?:dot_general|convolution).*", text)
    assert products
    return products


def test_attention_in_bfloat16_keeps_small_differences_between_large_scores():
    query, key, value = np.random.default_rng(0).normal(size=(3, 1, 1, 16, 64)).astype("f4")
    query[..., -4:], key[..., -4:] = 64, 160  # as the biases of Qwen2's keys are
    scores = query[0, 0].astype(float) @ key[0, 0].T / 8
    odds = np.exp(scores - scores.max(axis=1, keepdims=True))
    exact = odds / odds.sum(axis=1, keepdims=True) @ value[0, 0]
    narrow = jax.jit(with_bfloat16_products(attend))(query, key, value)
    assert 1e-4 < np.linalg.norm(narrow - exact) / np.linalg.norm(exact) < 0.01


def test_a_gradient_in_bfloat16_has_narrow_factors_and_wide_results():
    def loss(kernel, matrix, x):
        images = jax.lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))
        return jnp.sum(images @ matrix)

    # Small whole numbers are exact in bfloat16, and sums of their products are not.
    rng = np.random.default_rng(0)
    arrays = [rng.integers(0, 11, shape).astype("f4") for shape in ((3, 3, 1, 2), (2, 3), (40, 5, 5, 1))]
    arrays[0] %= 3
    narrow = jax.value_and_grad(with_bfloat16_products(loss), (0, 1, 2))
    for product in products_on_a_tpu(narrow, *arrays):
        assert re.search(r"\(tensor<\S*bf16>, tensor<\S*bf16>\) -> tensor<\S*f32>", product)
    wide = jax.value_and_grad(loss, (0, 1, 2))
    jax.tree.map(np.testing.assert_array_equal, jax.jit(narrow)(*arrays), jax.jit(wide)(*arrays))


@pytest.mark.parametrize("kind", ["module", "tokens"])
def test_only_training_under_bfloat16_uses_less_than_float32_on_a_tpu(kind, tmp_path):
    if kind == "module":
        run = experiment(model=nn.Dense(3))
    else:
        run = prepared(SHORT, TINY, {"data.source": str(write(tmp_path / "a.txt", RHYME * 9))})
    objective, start, data = run.task.objective, run.task.start, run.federation.data
    x, y = data.test.x[:2], data.test.y[:2]
    batch = Batch(x, y, np.ones(2, bool))
    model = TrainedModel(run.network, start, objective.encoding, run.config)
    with jax.default_matmul_precision(None):
        exact = products_on_a_tpu(model._forward, x)
        exact += products_on_a_tpu(objective.measure, start, x, y)
        exact += products_on_a_tpu(objective.evaluation_loss, start, batch)
        key = jax.random.key(0)
        gradient = jax.grad(lambda params: objective.training_loss(start._replace(params=params), batch, key)[0])
        training = products_on_a_tpu(gradient, start.params)
    assert all("[HIGHEST, HIGHEST]" in product for product in exact)
    assert all("[HIGH, HIGH]" in product for product in training)


def test_a_comparison_on_an_accelerator_has_only_bfloat16_factors_and_resolves_a_small_margin():
    rng = np.random.default_rng(0)
    task = experiment({"model.name": "mlp", "model.hidden": [64]}).task
    x, y = rng.normal(size=(64, 4)).astype("f4"), rng.integers(3, size=64)
    batch, start = Batch(x, y, np.ones(64, bool)), jax.device_get(task.start)
    moved = jax.tree.map(lambda leaf: leaf + 1e-4 * rng.standard_normal(leaf.shape, "f4"), start)

    def in_float64(variables):
        first, second = (jax.tree.map(np.float64, layer) for layer in variables.params.values())
        logits = np.maximum(x @ first["kernel"] + first["bias"], 0) @ second["kernel"] + second["bias"]
        return np.mean(np.log(np.exp(logits).sum(axis=1)) - logits[np.arange(64), y])

    def error(loss):
        compiled = jax.jit(loss)
        return abs(compiled(moved, batch) - compiled(start, batch) - (in_float64(moved) - in_float64(start)))

    on_a_gpu = task.tuned_for("gpu").comparison_loss
    with jax.default_matmul_precision(None):
        products = products_on_a_tpu(on_a_gpu, start, batch)
        assert error(on_a_gpu) < 1e-6 < 1e-5 < error(with_bfloat16_products(task.objective.evaluation_loss))
    assert all(re.search(r"\(tensor<\S*bf16>, tensor<\S*bf16>\) -> tensor<\S*f32>", product) for product in products)
    with jax.default_matmul_precision("highest"):
        assert all("[HIGHEST, HIGHEST]" in product for product in products_on_a_tpu(on_a_gpu, start, batch))
