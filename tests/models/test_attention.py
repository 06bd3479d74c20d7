"""Attention in blocks, against JAX's own attention and against the plain form."""

import re
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, PartitionSpec

import fedjax_ssp as fs
from fedjax_ssp.core.precision import with_bfloat16_products
from fedjax_ssp.core.variables import Batch
from fedjax_ssp.models import attention, language, zoo
from fedjax_ssp.models.attention import Mask, attend
from fedjax_ssp.models.decoder import Decoder
from fedjax_ssp.models.from_scratch import random_weights
from fedjax_ssp.models.transformers import Transformer
from fedjax_ssp.transforms.privacy.clipped_gradients import ClippedGradients
from tests.fixtures.language_samples import prepared
from tests.helpers import assert_close

LONG = 700  # five blocks and a part of one
slow = pytest.mark.slow


def use_tiny_blocks(monkeypatch):
    monkeypatch.setattr(attention, "LONGEST_PLAIN", 4)
    monkeypatch.setattr(attention, "_BLOCK", 3)
    monkeypatch.setattr(attention, "_CAUSAL_SPANS", 2)


def inputs(queries, keys):
    """Return queries with four heads, and keys and values with two, for two examples."""
    rng = np.random.default_rng(0)
    return [rng.normal(size=(2, *shape, 8)).astype("f4") for shape in ((4, queries), (2, keys), (2, keys))]


def by_jax(query, key, value, allowed):
    attended = jax.nn.dot_product_attention(*(x.swapaxes(1, 2) for x in (query, key, value)), mask=allowed[:, None])
    return attended.reshape(len(query) * query.shape[2], -1)


def with_gradients(function, arrays, counts=1):
    """Return the result, and the gradients of a random sum of it. Only the rows that count are kept."""

    def both(*arrays):
        result, pull_back = jax.vjp(lambda *arrays: function(*arrays) * counts, *arrays)
        return result, pull_back(np.random.default_rng(1).normal(size=result.shape).astype("f4"))

    return jax.jit(both)(*arrays)


@pytest.mark.parametrize(("tokens", "causal"), [(9, True), (LONG, True), (LONG, False)])
def test_values_and_gradients_are_those_of_jax_with_padding_at_either_end(tokens, causal):
    places = np.arange(tokens)
    is_real = np.stack([places >= tokens // 3, places < tokens // 2])
    allowed = is_real[:, None] & (np.tri(tokens, dtype=bool) | (not causal))
    arrays, counts = inputs(tokens, tokens), allowed.any(axis=2).reshape(-1, 1)
    found = with_gradients(partial(attend, mask=Mask(is_real, causal)), arrays, counts)
    assert_close(found, with_gradients(partial(by_jax, allowed=allowed), arrays, counts), 1e-4)


def test_queries_may_follow_a_cache_or_have_no_mask():
    arrays = inputs(LONG, 900)
    cached = jax.jit(lambda start: attend(*arrays, Mask(causal=True, start=start)))(150)
    assert_close(cached, jax.jit(by_jax)(*arrays, np.tri(LONG, 900, 150, bool)[None]))
    assert_close(jax.jit(attend)(*arrays), jax.jit(by_jax)(*arrays, np.ones((1, LONG, 900), bool)))


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_lanes_in_bfloat16_lower_with_narrow_factors_no_branch_and_few_masked_scores(platform):
    def total(query, key, value, is_real):
        return attend(query, key, value, Mask(is_real, causal=True)).sum()

    lanes = jax.vmap(jax.grad(with_bfloat16_products(total), (0, 1, 2)))
    shapes = [jax.ShapeDtypeStruct((3, *x.shape), x.dtype) for x in (*inputs(1024, 1024), np.ones((2, 1024), bool))]
    traced = jax.jit(lanes).trace(*shapes)
    assert not re.search(r"\b(while|cond)\[", str(traced.jaxpr))
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    products = re.findall(r"stablehlo\.dot_general.*", text)
    assert products and all(re.search(r"bf16>, tensor<\S*bf16>\) -> tensor<\S*f32>", line) for line in products)
    # A block's scores have 128 rows for each of two grouped heads, and a column for each key up to its span's end.
    assert set(re.findall(r"tensor<3x2x2x256x(\d{3,})xf32>", text)) == {"256", "512", "768", "1024"}
    assert "1024x1024" not in text


@slow
def test_blocks_work_under_shard_map(monkeypatch):
    use_tiny_blocks(monkeypatch)
    arrays, split = inputs(11, 11), PartitionSpec("examples")
    mesh = Mesh(np.array(jax.devices()[:2]), ("examples",))
    mapped = jax.shard_map(partial(attend, mask=Mask(causal=True)), mesh=mesh, in_specs=split, out_specs=split)
    expected = with_gradients(partial(by_jax, allowed=np.tri(11, dtype=bool)[None]), arrays)
    assert_close(with_gradients(mapped, arrays), expected)


@pytest.mark.parametrize("causal", [False, True])
def test_bert_and_gpt2_attend_in_blocks_as_they_do_plainly(causal, monkeypatch):
    model = Transformer("bert", 1, 2, 1e-12, jax.nn.relu, 0, 11)
    qkv, is_real = list(np.random.default_rng(0).normal(size=(3, 22, 8))), np.arange(11) < np.array([[11], [5]])
    plain = jax.jit(lambda: model._attend(qkv, is_real, causal))()
    use_tiny_blocks(monkeypatch)
    in_blocks = jax.jit(lambda: model._attend(qkv, is_real, causal))
    assert "scan" in str(in_blocks.trace().jaxpr)
    assert_close(in_blocks(), plain)


def test_the_char_transformer_attends_in_blocks_as_flax_does_with_a_causal_mask(monkeypatch):
    model, codes = zoo.CharTransformer(5, 22, True, depth=1), np.arange(22).reshape(2, 11)
    params = jax.jit(model.init)(jax.random.key(0), codes)
    use_tiny_blocks(monkeypatch)
    in_blocks = jax.jit(lambda: model.apply(params, codes))
    assert "scan" in str(in_blocks.trace().jaxpr)
    found = in_blocks()
    monkeypatch.setattr(zoo, "_causal_attention", lambda *qkv: nn.dot_product_attention(*qkv, mask=np.tri(11)))
    assert_close(found, jax.jit(lambda: model.apply(params, codes))())


@slow
def test_a_decoder_reads_a_long_prompt_into_its_cache(monkeypatch):
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 2, "vocab_size": 13}
    model = Decoder(sizes | {"model_type": "llama", "num_attention_heads": 4, "num_key_value_heads": 2})
    weights = jax.tree.map(lambda leaf: 9 * leaf, random_weights(model.shapes(), np.random.default_rng(0)))
    ids = np.arange(13)[None]
    plain = jax.jit(model.hidden_states)(weights, ids)
    use_tiny_blocks(monkeypatch)
    continued = jax.jit(partial(model.continued, weights))
    first, cache = continued(ids[:, :5], model.empty_cache(16), 0)
    second, _ = continued(ids[:, 5:10], cache, 5)
    assert_close(jnp.concatenate([first, second], axis=1), plain[:, :10], 1e-3)


def for_tokens(examples, context, keys=()):
    ids = np.arange(4 * examples * context).reshape(-1, context) % 256
    usual = {"model.name": "transformer", "data.task": "next_token", "data.devices": 2, "local.batch_size": examples}
    return prepared(usual, dict(keys), data=fs.from_arrays(ids, ids))


@slow
def test_clipped_gradients_on_a_sharded_device_are_those_of_the_plain_form(monkeypatch):
    task = for_tokens(4, 8, {"model.depth": 1, "model.width": 16, "runtime.accelerators_per_device": 2}).task
    x = np.arange(32).reshape(4, 1, 8)
    examples = Batch(x, x, np.ones((4, 1), bool))

    def clipped_sum():
        def loss(params, example):
            return task.objective.training_loss(task.start._replace(params=params), example, None)[0]

        def total(params, examples):
            gradients = ClippedGradients(loss, params, jax.tree.map(lambda leaf: leaf[0], examples))
            return gradients.sum(task.sharding.split_examples(examples), np.ones(4, bool), 1.0)

        return task.jit(total)(task.start.params, examples)

    plain = clipped_sum()
    use_tiny_blocks(monkeypatch)
    assert_close(clipped_sum(), plain)


@slow
def test_long_examples_are_compared_a_few_at_a_time(monkeypatch):
    task = for_tokens(5, 8, {"model.depth": 1, "model.width": 16}).task
    x = np.arange(40).reshape(5, 8)
    batch = Batch(x, np.where(x % 7 < x // 8, -100, x), np.arange(5) != 1)
    whole = jax.jit(lambda: task.objective.evaluation_loss(task.start, batch))()
    monkeypatch.setattr(language, "LONGEST_PLAIN", 4)
    monkeypatch.setattr(language, "_COMPARED_AT_ONCE", 16)
    assert_close(jax.jit(lambda: task.objective.evaluation_loss(task.start, batch))(), whole)


@slow
def test_a_job_with_eight_times_the_context_and_equal_tokens_needs_little_more_memory():
    def memory(context):
        # Rematerialising is the harder case: the short context then keeps the scores of one layer only.
        keys = {"runtime.executor": "serial", "model.rematerialise": True}
        job = for_tokens(8192 // context, context, keys).simulation().sketch().job().lower()
        return job.compile().memory_analysis().temp_size_in_bytes

    assert memory(4096) < 1.3 * memory(512)
