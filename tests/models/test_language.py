"""The decoder and the ViT, against what `transformers` gave for the same weights."""

import json
import re
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.numpy

import fedjax_ssp as fs
from fedjax_ssp.cli import main
from fedjax_ssp.core.variables import Batch, Variables
from fedjax_ssp.data.sources.text.tokenizer import HubTokenizer
from fedjax_ssp.models import language
from fedjax_ssp.models.kinds import with_values
from fedjax_ssp.models.network import Backbone
from fedjax_ssp.models.trained import TrainedModel
from tests.fixtures.language_samples import RHYME, SHORT, TINY, chat, configured, prepared, write_images, write_lines
from tests.helpers import assert_close, flags, write

DECODERS = ["llama", "qwen2", "qwen3"]
slow = pytest.mark.slow


def untrained(name, keys=(), params=None):
    is_text = name in DECODERS
    source = write(Path("text.txt"), RHYME * 4) if is_text else "images"
    if not is_text and not Path(source).exists():
        write_images(source)
    experiment = prepared(SHORT, {"model.pretrained": name, "data.source": source, "data.max_tokens": 8}, dict(keys))
    start = with_values(experiment.task.start, params or {}, "params")
    return TrainedModel(experiment.network, start, experiment.task.objective.encoding, experiment.config)


@pytest.mark.parametrize(("name", "tuning"), [*((name, "lora") for name in DECODERS), ("llama", "full")])
def test_a_decoder_gives_the_logits_of_transformers(name, tuning, published):
    expected = np.load(f"{name}/expected.npz")
    assert_close(untrained(name, {"model.tuning": tuning}).outputs(expected["x"]), expected["logits"], 1e-4)


@pytest.mark.parametrize("name", ["vit", "dinov2"])
def test_a_vit_gives_the_logits_of_transformers(name, published):
    expected = np.load(f"{name}/expected.npz")
    model = untrained(name, params={"head": {part: expected[part] for part in ("kernel", "bias")}})
    assert_close(model.outputs(expected["x"]), expected["logits"], 1e-4)


@pytest.mark.slow
def test_generating_with_a_cache_gives_the_tokens_of_transformers_without_one(published):
    name = "llama"
    tokens, tokenizer = np.load(f"{name}/expected.npz")["greedy"].tolist(), HubTokenizer(name).compiled
    tokens = tokens[: [*tokens, 0].index(0)]
    assert len(set(tokens[5:])) > 3
    assert untrained(name).generate(tokenizer.decode(tokens[:5]), 20) == tokenizer.decode(tokens[5:])


@pytest.mark.parametrize("tuning", [pytest.param("full", marks=pytest.mark.slow), "lora"])
@pytest.mark.slow
def test_the_loss_in_chunks_is_the_plain_one_with_its_gradient(tuning, published, monkeypatch):
    monkeypatch.setattr(language, "_ON_CPU", language._ON_CPU._replace(logits=4 * 36, min_tokens=4))
    keys = {"model.pretrained": "qwen2", "model.tuning": tuning, "model.rematerialise": True, "data.max_tokens": 7}
    task = prepared(SHORT, keys, {"data.source": write(Path("text.txt"), RHYME)}).task
    rng = np.random.default_rng(0)
    x, y = rng.integers(36, size=(2, 5, 7))
    batch = Batch(x, np.where(rng.random(y.shape) < 0.4, -100, y), np.arange(5) != 2)
    counted = (batch.y >= 0) & batch.counts[:, None]

    def plain(params):
        logits = task.objective.outputs(task.start._replace(params=params), x)
        return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean(where=counted)

    def chunked(params):
        return 3 * task.objective.training_loss(task.start._replace(params=params), batch, None)[0]

    expected = jax.jit(jax.value_and_grad(lambda params: 3 * plain(params)))(task.start.params)
    assert_close(jax.jit(jax.value_and_grad(chunked))(task.start.params), expected, 1e-4)
    assert_close(jax.jit(task.objective.evaluation_loss)(task.start, batch), expected[0] / 3)
    measured = jax.jit(task.objective.measure)(task.start, x, batch.y).values
    hits = (np.asarray(task.objective.outputs(task.start, x)).argmax(-1) == batch.y).sum(1)
    assert_close(measured["accuracy"] * (batch.y >= 0).sum(1), hits)


def working_memory(task, examples, tokens):
    batch = Batch(*np.zeros((2, examples, tokens), np.int32), np.ones(examples, bool))
    slope = jax.grad(
        lambda params, batch: task.objective.training_loss(task.start._replace(params=params), batch, None)[0]
    )
    return jax.jit(slope).lower(task.start.params, batch).compile().memory_analysis().temp_size_in_bytes


@pytest.mark.slow
def test_a_batch_s_logits_are_never_held_at_once():
    ids = np.arange(640).reshape(10, 64) * 78
    task = prepared(SHORT, TINY, {"data.task": "next_token"}, data=fs.from_arrays(ids, ids)).task
    assert working_memory(task, 64, 64) < 64 * 64 * ids.max() * 4 / 4


def adapting(vocabulary, platform):
    """Return the loss and gradient of an adapter between two frozen matrices, as a function, and the matrices."""
    table, head = np.random.default_rng(0).normal(size=(2, vocabulary, 24)).astype("f4")
    model = SimpleNamespace(hidden_states=lambda weights, ids, _: weights.frozen["table"][ids] @ weights.params)
    backbone = Backbone(model, lambda variables: variables, lambda variables: variables.frozen["head"])
    objective = language.TokenObjective(None, None, None, {}, backbone=backbone).tuned_for(platform)

    def loss(adapter, frozen, batch):
        return objective.training_loss(Variables(adapter, {}, frozen), batch, None)[0]

    return jax.value_and_grad(loss), {"table": table, "head": head}


def test_a_frozen_head_gets_no_gradient(monkeypatch):
    monkeypatch.setattr(language, "_ON_CPU", language._ON_CPU._replace(logits=1, min_tokens=4))
    step, frozen = adapting(5000, "cpu")
    batch = Batch(*np.zeros((2, 3, 7), np.int32), np.ones(3, bool))
    compiled = jax.jit(step).lower(np.eye(24, dtype="f4"), frozen, batch).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < frozen["head"].nbytes


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_lanes_whose_counted_tokens_differ_get_their_own_loss_and_gradient(platform, monkeypatch):
    for name in ("_ON_CPU", "_ON_ACCELERATOR"):
        monkeypatch.setattr(language, name, getattr(language, name)._replace(logits=1, min_tokens=4))
    step, frozen = adapting(9, platform)
    rng = np.random.default_rng(1)
    adapters, (x, y) = rng.normal(size=(2, 2, 24, 24)).astype("f4") / 24, rng.integers(9, size=(2, 2, 2, 3, 7))
    counted = rng.random(y.shape) < np.array([[0, 0.2], [0.4, 0.7]])[..., None, None]

    def plain(adapter, x, y, counted):
        logits = jnp.asarray(frozen["table"])[x] @ adapter @ frozen["head"].T
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, y)
        return losses.sum(where=counted) / jnp.maximum(counted.sum(), 1)

    # DP-SGD in lanes is a `vmap` in a `vmap`.
    lanes = jax.jit(jax.vmap(jax.vmap(step, (0, None, 0)), (0, None, 0)))
    found = lanes(adapters, frozen, Batch(x, np.where(counted, y, -100), np.ones((2, 2, 3), bool)))
    assert_close(found, jax.jit(jax.vmap(jax.vmap(jax.value_and_grad(plain))))(adapters, x, y, counted))


@pytest.mark.parametrize(("platform", "chunk"), [("cpu", 128), ("cuda", 896), ("tpu", 896)])
def test_lanes_share_the_frozen_head_and_only_a_cpu_has_short_chunks_and_skips_some(platform, chunk):
    step, frozen = adapting(50_000, platform)
    batch = Batch(*np.zeros((2, 3, 5, 500), np.int32), np.ones((3, 5), bool))
    traced = jax.jit(jax.vmap(step, (0, None, 0))).trace(np.zeros((3, 24, 24), "f4"), frozen, batch)
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    assert set(re.findall(r"tensor<3x(\d+)x50000xf32>", text)) == {str(chunk)}  # the logits
    assert "tensor<50000x24xf32>" in text and not re.search(r"3x50000x24|50000x3x24|3x24x50000", text)
    assert ("stablehlo.case" in text) == (platform == "cpu")


@slow
def test_rematerialising_keeps_one_block_s_activations(tmp_path):
    keys = SHORT | TINY | {"model.depth": 12, "data.source": write(tmp_path / "text.txt", RHYME)}
    kept, redone = (prepared(keys, {"model.rematerialise": one}).task for one in (False, True))
    assert working_memory(redone, 32, 64) < working_memory(kept, 32, 64) / 4


def test_the_mean_of_the_devices_adapters_is_the_mean_of_their_changes(published):
    model = untrained("llama", {"model.lora_targets": ["down_proj", "k_proj"]})
    trained, frozen = model._variables.params["lora"], model._variables.frozen["lora"]
    assert len(trained) == 4 and all([*trained[layer], *frozen[layer]] == ["b", "a"] for layer in trained)
    both = untrained("llama", {"model.tuning": "lora_both"})._variables.params["lora"]
    assert all(sorted(pair) == ["a", "b"] for pair in both.values())


@pytest.mark.parametrize("name", ["llama", "qwen2", "vit", "dinov2"])
def test_an_exported_model_loads_with_its_adapters_merged_in(name, published):
    model, x, rng = untrained(name), np.load(f"{name}/expected.npz")["x"], np.random.default_rng(0)
    params = jax.tree.map(lambda leaf: rng.normal(size=leaf.shape).astype("f4") / 3, model._variables.params)
    model = replace(model, _variables=model._variables._replace(params=params))
    model.export("whole", "transformers")
    keys = {"model.pretrained": "whole"}
    if "head" in params:
        saved = safetensors.numpy.load_file("whole/model.safetensors")
        again = untrained(
            name, keys, {"head": {"kernel": saved["classifier.weight"].T, "bias": saved["classifier.bias"]}}
        )
        assert json.loads(Path("whole/config.json").read_text())["id2label"] == {"0": "green", "1": "none", "2": "red"}
    else:
        again = untrained(name, keys)
    assert_close(again.outputs(x), model.outputs(x), 1e-4)
    assert np.abs(model.outputs(x) - np.load(f"{name}/expected.npz")["logits"]).max() > 0.1
    with pytest.raises(fs.InputError, match="already"):
        model.export("whole", "transformers")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"num_hidden_layers": 3}, r"lack layers\.2"),
        ({"intermediate_size": 8}, "does not fit config.json"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "yarn"),
        ({"quantization_config": {"bits": 4}}, "quantised"),
        ({"max_position_embeddings": 4}, "takes 4 tokens"),
    ],
)
def test_a_model_that_would_be_computed_wrongly_is_refused(change, message, published):
    path = Path("llama/config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(fs.InputError, match=message):
        untrained("llama")


def test_a_shard_must_be_whole_and_lie_beside_its_index(published):
    shard, index = min(Path("llama").glob("model-*")), Path("llama/model.safetensors.index.json")
    shard.write_bytes(shard.read_bytes()[:-10])
    with pytest.raises(fs.InputError, match=f"{shard.name}: damaged"):
        untrained("llama")
    index.write_text(index.read_text().replace(shard.name, "../qwen2/model.safetensors"))
    with pytest.raises(fs.InputError, match="no file beside it"):
        untrained("llama")


def test_defaults_suit_the_model(published):
    def local(keys):
        found = untrained("llama", {"method.name": "fedavg"} | keys)._config.local
        return found.optimizer, found.learning_rate, found.keep_state

    assert local({}) == ("adamw", 1e-3, True)
    assert local({"model.tuning": "full"}) == ("adamw", 2e-5, True)
    assert local({"local.optimizer": "sgd", "local.keep_state": False}) == ("sgd", 0.1, False)


@slow
def test_the_command_learns_a_text_and_continues_it_past_the_context(tmp_path, capsys, one_accelerator):
    keys = TINY | {"data.source": write(tmp_path / "rhyme.txt", RHYME * 31), "data.max_tokens": 14, "model.width": 32}
    keys |= {"data.devices": 2, "fleet.spread": 2, "local.learning_rate": 0.005, "stop.updates": 60}
    assert main(["train", *flags(keys), "--out", str(tmp_path / "run")]) == 0
    summary = json.loads((tmp_path / "run/summary.json").read_text())
    assert summary["perplexity"] == pytest.approx(np.exp(summary["loss"])) and summary["perplexity"] < 1.3
    assert "Perplexity" in capsys.readouterr().out and "Perplexity" in (tmp_path / "run/report.html").read_text()
    assert main(["generate", str(tmp_path / "run"), "the cat", "--max-tokens", "41"]) == 0
    assert capsys.readouterr().out == RHYME[7:] + "\n"

    model = fs.load_model(tmp_path / "run")
    drawn = [model.generate("the", 30, temperature=5, seed=seed) for seed in (1, 1, 2)]
    assert drawn[0] == drawn[1] != drawn[2]
    assert main(["export", str(tmp_path / "run"), "--out", str(tmp_path / "llama")]) == 0
    again = prepared(keys, {"model.pretrained": str(tmp_path / "llama")})
    again = TrainedModel(again.network, again.task.start, again.task.objective.encoding, again.config)
    assert again.generate("the cat", 7) == RHYME[7:14]


@slow
@pytest.mark.parametrize("keys", [{"model.tuning": "full"}, {"model.lora_rank": 8, "local.precision": "bfloat16"}])
def test_a_model_tuned_on_chats_answers_and_stops(keys, published, one_accelerator):
    source = write_lines("chats.jsonl", [chat("who?", "a cat."), chat("why?", "for fun")] * 10)
    own = {"model.pretrained": "qwen2", "data.source": source, "data.max_tokens": 20, "local.learning_rate": 0.03}
    own |= (
        {"model.lora_targets": ["q_proj", "v_proj", "o_proj", "up_proj", "down_proj"]}
        if "model.lora_rank" in keys
        else {}
    )
    steps = {"method.name": "fedavg", "local.steps": 40, "stop.updates": 12, "local.micro_batch": 3}
    fs.train(config=configured(SHORT, own, steps, keys), out="run")
    model = fs.load_model("run")
    assert model.generate("who?") == "a cat." and model.generate(chat("why?")["messages"]) == "for fun"


@slow
def test_a_module_of_ones_own_predicts_the_next_token(tmp_path, one_accelerator):
    module = nn.Sequential([nn.Embed(5, 5)])
    keys = {"data.source": write(tmp_path / "text.txt", "abc" * 99), "data.task": "next_token", "data.max_tokens": 4}
    result = fs.train(module, config=configured(SHORT, keys, {"local.learning_rate": 0.3, "stop.updates": 20}))
    assert result.summary["perplexity"] < 1.2 and result.model.generate("ca", 7) == "bcabcab"

    ids = np.arange(80).reshape(20, 4) % 5
    data, config = (
        fs.from_arrays(ids, (ids + 1) % 5),
        result.config.replace(data={"source": "digits", "max_tokens": 64}),
    )
    result = fs.train(module, data, config)
    assert result.summary["accuracy"] == 1
    with pytest.raises(fs.InputError, match="knows only ids"):
        result.model.generate("a")


@slow
@pytest.mark.parametrize("model", [{"model.pretrained": "dinov2"}, {"model.name": "vit", "model.depth": 1}])
def test_a_vit_learns_folders_of_images_and_predicts_for_files(model, published, capsys, one_accelerator):
    keys = {"data.source": write_images("images"), "local.learning_rate": 0.003, "local.steps": 15, "stop.updates": 12}
    assert main(["train", *flags(SHORT | keys | model), "--out", "run"]) == 0
    capsys.readouterr()
    assert main(["predict", "run", write_images("others", 2, seed=1)]) == 0
    rows = [line.split(",") for line in capsys.readouterr().out.split()[1:]]
    assert len(rows) == 6 and all(Path(file).parent.name == label for file, label in rows)
