"""Writes the races' examples and weights. What is generated needs no download, and costs as much as the real thing."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

import fedjax_ssp as fs

_FEW_TESTS, _TOKENS = 256, 32
_MINILM = {
    "model_type": "bert",
    "vocab_size": 30522,
    "hidden_size": 384,
    "intermediate_size": 1536,
    "num_hidden_layers": 6,
    "num_attention_heads": 12,
    "max_position_embeddings": 512,
    "hidden_act": "gelu",
    "hidden_dropout_prob": 0.0,
    "attention_probs_dropout_prob": 0.0,
}


def write(model: str, folder: Path, generated: bool) -> str:
    """Return the path of the examples. A large model gets few to be tested on, so that the race times training."""
    rng, tests = np.random.default_rng(0), 10_000 if model in ("mlp", "lenet") else _FEW_TESTS
    y = rng.integers(10, size=60_000 + tests)
    if model == "minilm":
        _write_minilm(folder, rng)
        x = (1000 + 5 * y[:, None] + rng.integers(50, size=(len(y), _TOKENS))).astype(np.int32)
    elif generated:
        x = rng.integers(64, size=(10, 28, 28), dtype=np.uint8)[y] + rng.integers(192, size=(len(y), 28, 28), dtype="B")
    else:
        real = fs.load_data(fs.Config(data={"source": "fashion_mnist"}))
        assert real.test
        x, y = np.concatenate([real.train.x, real.test.x[:tests]]), np.concatenate([real.train.y, real.test.y[:tests]])
    np.savez(path := folder / "examples.npz", x=x[:-tests], y=y[:-tests], x_test=x[-tests:], y_test=y[-tests:])
    return str(path)


def _write_minilm(folder: Path, rng: np.random.Generator) -> None:
    width, wide = 384, 1536
    tables = {"word": 30522, "position": 512, "token_type": 2}
    weights = {f"embeddings.{name}_embeddings.weight": rng.normal(0, 0.02, (n, width)) for name, n in tables.items()}
    dense = dict.fromkeys(("self.query", "self.key", "self.value", "output.dense"), (width, width))
    dense = {f"attention.{name}": shape for name, shape in dense.items()}
    dense |= {"intermediate.dense": (wide, width), "output.dense": (width, wide)}
    norms = ["embeddings"]
    for block in (f"encoder.layer.{number}" for number in range(6)):
        norms += [f"{block}.attention.output", f"{block}.output"]
        for name, shape in dense.items():
            weights[f"{block}.{name}.weight"] = rng.normal(0, 0.02, shape)
            weights[f"{block}.{name}.bias"] = np.zeros(shape[0])
    for name in norms:
        weights |= {f"{name}.LayerNorm.weight": np.ones(width), f"{name}.LayerNorm.bias": np.zeros(width)}
    save_file({name: array.astype(np.float32) for name, array in weights.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(_MINILM))
