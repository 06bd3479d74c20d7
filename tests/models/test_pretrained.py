"""Pretrained models: the published ones against known values, and a cut-down copy through everything else."""

import json
import shutil
import sys
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest

import fedjax_ssp as fs
from fedjax_ssp.cli import main
from fedjax_ssp.core.variables import PRETRAINED
from fedjax_ssp.data.tokens import tokenise
from fedjax_ssp.inputs import hub
from fedjax_ssp.models.transformers import Transformer, mean_of_tokens
from fedjax_ssp.setup.experiment import prepare
from fedjax_ssp.setup.user_code import UserCode
from tests.helpers import assert_close, assert_same_run, flags

safetensors = pytest.importorskip("safetensors.numpy")
MINILM, GPT2 = "sentence-transformers/all-MiniLM-L6-v2", "distilbert/distilgpt2"
WORDS = ["[UNK]", "card", "lost", "stolen", "pay", "fee", "my", "the"]
TEXTS = pd.DataFrame(
    {"text": ["lost my card", "card stolen", "pay the fee", "my fee"] * 6, "label": ["card", "card", "fee", "fee"] * 6}
)
KEYS = {"data.text_column": "text", "data.max_tokens": 6, "data.devices": 2, "local.batch_size": 4, "fleet.spread": 3}


def write_tiny_bert(folder, seed=0):
    rng, width = np.random.default_rng(seed), 8
    shapes = {f"embeddings.{name}_embeddings.weight": (8, width) for name in ("word", "position", "token_type")}
    dense = ["attention.self.query", "attention.self.key", "attention.self.value", "attention.output.dense"]
    for name in (*dense, "intermediate.dense", "output.dense"):
        shapes |= {f"encoder.layer.0.{name}.weight": (width, width), f"encoder.layer.0.{name}.bias": (width,)}
    weights = {f"bert.{name}": rng.normal(size=shape).astype("f4") / 2 for name, shape in shapes.items()}
    for name in ("embeddings", "encoder.layer.0.attention.output", "encoder.layer.0.output"):
        weights |= {
            f"bert.{name}.LayerNorm.gamma": np.ones(width, "f2"),
            f"bert.{name}.LayerNorm.beta": np.zeros(width, "f2"),
        }
    folder.mkdir(exist_ok=True)
    safetensors.save_file(weights, folder / "model.safetensors")
    sizes = {"vocab_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "max_position_embeddings": 8}
    (folder / "config.json").write_text(json.dumps({"model_type": "bert", "hidden_act": "gelu", **sizes}))
    words = {"type": "WordLevel", "vocab": {word: at for at, word in enumerate(WORDS)}, "unk_token": "[UNK]"}
    unused = dict.fromkeys(("truncation", "padding", "normalizer", "post_processor", "decoder"))
    tokenizer = {"version": "1.0", "added_tokens": [], "model": words, "pre_tokenizer": {"type": "Whitespace"}}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer | unused))


@pytest.fixture
def tiny(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_tiny_bert(tmp_path / "tiny")
    TEXTS.to_csv("texts.csv", index=False)
    return KEYS | {"model.pretrained": "tiny", "model.lora_rank": 2, "data.source": "texts.csv", "stop.time": 4}


@pytest.mark.slow
def test_only_adapters_and_the_head_train_travel_and_are_saved(tiny, capsys):
    assert main(["train", *flags(tiny), "--method.offer_every", "0", "--out", "run"]) == 0
    summary, model = json.loads(Path("run/summary.json").read_text()), fs.load_model("run")
    weights, frozen = 2 * (2 * 8) + (8 * 2 + 2), 2 * (8 * 2)
    assert (
        summary["trainable_parameters"]
        == sum(leaf.size for leaf in jax.tree.leaves(model.variables)) - frozen
        == weights
    )
    assert summary["bytes_up"] == summary["updates"] * 4 * weights and summary["auc"] == 1
    assert all(pair["b"].any() for pair in model.params["lora"].values())
    assert not any(b"word_embeddings" in path.read_bytes() for path in Path("run").rglob("*") if path.is_file())
    assert model.predict(["card stolen", "my fee"]).tolist() == ["card", "fee"]
    capsys.readouterr()
    assert main(["predict", "run", "texts.csv"]) == 0 and capsys.readouterr().out.split()[1:] == TEXTS.label.tolist()

    # Padding changes nothing, on whichever side and whatever ids lie under the mask.
    padded = {"input_ids": [[3, 3, 6, 5], [6, 5, 1, 2]], "attention_mask": [[0, 0, 1, 1], [1, 1, 0, 0]]}
    assert_close(model.outputs(padded), model.outputs(["my fee"] * 2))

    with pytest.raises(fs.InputError, match="tokens, not 600"):
        model.predict(np.ones((1, 600), int))

    assert main(["export", "run", "--out", "adapter"]) == 0 and main(["export", "run", "--out", "adapter"]) == 2
    exported, name = safetensors.load_file("adapter/adapter_model.safetensors"), "encoder.layer.0.attention.self.value"
    a, b = (exported[f"base_model.model.{name}.lora_{side}.weight"] for side in "AB")
    assert_close((b @ a).T, model.params["lora"][name]["a"] @ model.params["lora"][name]["b"])

    write_tiny_bert(Path("tiny"), seed=1)
    for words in (["predict", "run", "texts.csv"], ["train", *flags(tiny), "--out", "run"]):
        assert main(words) == 2 and "model.pretrained" in capsys.readouterr().err


@pytest.mark.slow
def test_it_resumes_and_agrees_on_every_executor(tiny):
    def train(out=None, **keys):
        return fs.train(config=fs.load_config(None, tiny | keys), out=out)

    train("broken", **{"stop.time": 2.1}), train("broken"), train("whole")
    assert_same_run(Path("broken"), Path("whole"))
    lockstep = {"method.name": "fedavg", "stop.time": None, "stop.updates": 6, "fleet.slowest_step_seconds": 0.01}
    expected = train(**lockstep).params
    assert_close(train(**lockstep, **{"runtime.executor": "serial"}).params, expected)
    assert_close(train(**lockstep, **{"runtime.engine": "threads"}).params, expected)
    assert train(**{"model.lora_rank": 0, "method.judge": "server"}).summary["trainable_parameters"] == 18


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"data.max_tokens": 9}, "takes 8 tokens"),
        ({"data.text_column": None}, r"data\.text_column"),
        ({"data.task": "next_token"}, "GPT-2 family"),
        ({"model.pretrained": "./absent"}, "has no config.json"),
    ],
)
def test_what_does_not_fit_is_refused(keys, message, tiny):
    with pytest.raises(fs.InputError, match=message):
        prepare(fs.load_config(None, tiny | keys), None, UserCode())


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json"])
def test_the_config_and_the_tokenizer_are_part_of_the_model(name, tiny):
    def digest():
        return prepare(fs.load_config(None, tiny), None, UserCode()).network.pretrained.digest

    before, path = digest(), Path("tiny", name)
    path.write_text(path.read_text().replace('"gelu"', '"relu"').replace("stolen", "taken"))
    assert digest() != before


def test_an_untied_head_is_used_and_the_end_of_a_text_is_a_target(tiny):
    shapes = {"wte.weight": (8, 8), "wpe.weight": (8, 8), "ln_f.weight": (8,)}
    widths = {"attn.c_attn": 24, "attn.c_proj": 8, "mlp.c_fc": 8, "mlp.c_proj": 8}
    for name, width in widths.items():
        shapes |= {f"h.0.{name}.weight": (8, width), f"h.0.{name}.bias": (width,)}
    shapes |= {f"h.0.{name}.{part}": (8,) for name in ("ln_1", "ln_2") for part in ("weight", "bias")}
    weights = {name: np.zeros(shape, "f4") for name, shape in shapes.items()}
    # Every state is the last norm's bias, so every token gets the logits 0, 1, ..., 7.
    weights |= {"ln_f.bias": np.arange(8, dtype="f4"), "lm_head.weight": np.eye(8, dtype="f4")}
    safetensors.save_file(weights, "tiny/model.safetensors")
    sizes = {"vocab_size": 8, "n_layer": 1, "n_head": 2, "n_positions": 8, "eos_token_id": 7}
    model = {"model_type": "gpt2", "activation_function": "gelu_new", "tie_word_embeddings": False, **sizes}
    Path("tiny/config.json").write_text(json.dumps(model))
    frame = pd.DataFrame({"text": ["card lost stolen"] * 2})
    keys = KEYS | {"model.pretrained": "tiny", "data.task": "next_token", "data.devices": 1, "stop.time": 0.001}
    result = fs.train(None, fs.from_frame(frame, None, test=frame), fs.load_config(None, keys))
    assert result.metrics[0]["loss"] == pytest.approx(np.log(np.exp(range(8)).sum()) - (2 + 3 + 7) / 3)


def test_pickled_weights_and_a_missing_extra_are_refused(tiny, monkeypatch):
    shutil.move("tiny/model.safetensors", "tiny/pytorch_model.bin")
    with pytest.raises(fs.InputError, match=r"has no model\.safetensors"):
        prepare(fs.load_config(None, tiny), None, UserCode())
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(fs.InputError, match=r'pip install "\.\[pretrained\]"'):
        prepare(fs.load_config(None, tiny), None, UserCode())


@pytest.mark.slow
def test_minilm_gives_its_published_embedding():
    ids = tokenise(MINILM, ["This is an example sentence"], 9)
    assert ids.tolist() == [[101, 2023, 2003, 2019, 2742, 6251, 102, -1, -1]]
    config = fs.load_config(None, KEYS | {"model.pretrained": MINILM})
    start = prepare(config, fs.from_frame(TEXTS), UserCode()).task.start
    states = Transformer.from_config(hub.model_config(MINILM)).hidden_states(start.frozen[PRETRAINED], ids)
    embedding = mean_of_tokens(states, ids)[0]
    assert_close((embedding / np.linalg.norm(embedding))[:4], np.array([0.067657, 0.063496, 0.048713, 0.079305]))
    assert sum(leaf.size for leaf in jax.tree.leaves(start.collections()["params"]["lora"])) == 36_864


@pytest.mark.slow
def test_distilgpt2_starts_at_its_known_loss_and_learns():
    frame = pd.DataFrame({"text": ["The quick brown fox jumps over the lazy dog."] * 2})
    keys = {"model.pretrained": GPT2, "data.task": "next_token", "data.max_tokens": 9, "data.devices": 1}
    keys |= {
        "method.name": "asp",
        "stop.updates": 1,
        "local.steps": 2,
        "local.batch_size": 1,
        "runtime.executor": "serial",
    }
    keys |= {"local.optimizer": "adam", "local.learning_rate": 0.01}
    result = fs.train(None, fs.from_frame(frame, None, test=frame), fs.load_config(None, KEYS | keys))
    assert result.metrics[0]["loss"] == pytest.approx(6.34546, abs=1e-4) and result.summary["loss"] < 6.3
