"""Tokens a second in training, against a PyTorch loop over Transformers and PEFT on the same cores or GPU."""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from peers import PEERS, peer_python
from safetensors.numpy import save_file
from task import describe_cpu, matrix_multiply_gflops, peak_mib, torch_loops

from fedjax_ssp.cli.accelerators import set_up_jax
from fedjax_ssp.cli.display import print_table

SMOLLM2, RANK, RATE, TESTS = "HuggingFaceTB/SmolLM2-135M-Instruct", 8, 1e-3, 4


class Work(NamedTuple):
    settings: dict[str, Any]  # of its config.json
    tokens: int  # of an example
    batch_size: int
    steps: int  # that are timed, on each device
    products: int  # that a step computes with each matrix: 3 if it is trained, and 2 if it is frozen

    def token_gflop(self) -> float:
        """Return the arithmetic of the matrix products for one token. It leaves out adapters and a ViT's ends."""
        sizes, width = self.settings, self.settings["hidden_size"]
        keys = width * sizes.get("num_key_value_heads", sizes["num_attention_heads"]) // sizes["num_attention_heads"]
        mlp = (2 if sizes["model_type"] == "vit" else 3) * sizes["intermediate_size"]
        block = self.products * width * (2 * width + 2 * keys + mlp) + 3 * 2 * width * self.tokens
        return 2 * (sizes["num_hidden_layers"] * block + self.products * width * sizes.get("vocab_size", 0)) / 1e9


def _llama(width: int, hidden: int, depth: int, heads: int, key_heads: int, tokens: int) -> dict[str, Any]:
    sizes = {"hidden_size": width, "intermediate_size": hidden, "num_hidden_layers": depth, "vocab_size": tokens}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": key_heads, "max_position_embeddings": 2048}
    return sizes | {"model_type": "llama", "tie_word_embeddings": tokens > 1000, "rms_norm_eps": 1e-5}


_VIT = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 12}
# On equal devices, none is blocked, so the default method takes no extra steps and compares no losses.
METHODS: dict[str, dict[str, Any]] = {"fedavg": {"method.name": "fedavg"}, "default_even": {"fleet.spread": 1}}
WORKS = {
    "transformer": Work(_llama(128, 352, 4, 4, 4, 66), 64, 12, 100, 3),
    "smollm2": Work(_llama(576, 1536, 30, 9, 3, 49152), 128, 4, 3, 2),
    "vit": Work(_VIT | {"model_type": "vit", "image_size": 224, "patch_size": 16}, 197, 4, 2, 2),
}


def write_work(name: str, folder: Path, is_generated: bool) -> str:
    """Write the examples, and return the model's name or folder."""
    from fedjax_ssp.models.decoder import Decoder
    from fedjax_ssp.models.from_scratch import random_weights
    from fedjax_ssp.models.vit import VisionTransformer
    from fedjax_ssp.models.weights import HEAD, as_published

    work, rng, count = WORKS[name], np.random.default_rng(0), 512
    if name == "vit":
        y = np.arange(count) % 4
        x = rng.integers(128, size=(4, 224, 224, 3), dtype="B")[y] + rng.integers(
            128, size=(count, 224, 224, 3), dtype="B"
        )
    else:  # each token is one to three above the last
        stream = rng.integers(1, 4, (count, work.tokens + 1)).cumsum(axis=1) % 66
        x, y = stream[:, :-1], stream[:, 1:]
    np.savez(folder / "examples.npz", x=x[TESTS:], y=y[TESTS:], x_test=x[:TESTS], y_test=y[:TESTS])
    if name == "smollm2" and not is_generated:
        return SMOLLM2
    model = (VisionTransformer if name == "vit" else Decoder)(work.settings)
    arrays = {model.prefix + key: as_published(key, one) for key, one in random_weights(model.shapes(), rng).items()}
    if name == "transformer":
        arrays |= random_weights({HEAD: (66, work.settings["hidden_size"])}, rng)
    save_file(
        {key: np.ascontiguousarray(one) for key, one in arrays.items()}, folder / "model.safetensors", {"format": "pt"}
    )
    (folder / "config.json").write_text(json.dumps(work.settings))
    return str(folder)


def ours(order: dict[str, Any]) -> None:
    """One device for each accelerator."""
    set_up_jax()
    import jax
    from ours import Timer

    import fedjax_ssp as fs

    devices = jax.device_count()
    keys = {
        "data": {
            "source": order["data"],
            "devices": devices,
            "task": "auto" if order["name"] == "vit" else "next_token",
        },
        "model": {"name": "transformer"}
        if order["name"] == "transformer"
        else {"pretrained": order["model"], "lora_rank": RANK},
        "local": {"steps": order["steps"], "batch_size": order["batch_size"], "learning_rate": RATE},
        "eval.every": 1e9,
    }
    config = fs.load_config(None, keys | METHODS[order["method"]])
    timer = Timer(config, fs.load_data(config))
    result = timer.run(devices, to_folder=False)[1]
    short, long = (timer.run(rounds * devices, to_folder=False)[0] for rounds in (1, 2))
    rate = devices * order["steps"] / (long - short)
    print(json.dumps({"rate": rate, "loss": result.summary["loss"], "mib": peak_mib()}))


def contest(words: list[str], environment: dict[str, str], order: dict[str, Any]) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as meeting:
        given = json.dumps(order | {"meeting": meeting})
        running = [
            subprocess.Popen([*words, given], stdout=subprocess.PIPE, env=environment, text=True)
            for _ in range(order.get("processes", 1))
        ]
        outputs = [process.communicate()[0] for process in running]
    if any(process.returncode for process in running):
        sys.exit(f"{words[1]} failed")
    results = [json.loads(output.splitlines()[-1]) for output in outputs]
    return results[0] | {key: sum(one[key] for one in results) for key in ("rate", "mib")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--works", nargs="+", choices=WORKS, default=["transformer", "smollm2"])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--gpu", action="store_true", help="generated weights, and larger and more steps")
    parser.add_argument("--peer-python", help="one that has torch, transformers and peft; default: install one")
    parser.add_argument("--ours", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.ours:
        return ours(options.ours)

    peer = [options.peer_python or peer_python("peft", PEERS), str(Path(__file__).with_name("peer_language.py"))]
    apart = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    entries = {
        f"fedjax-ssp {method}": ([sys.executable, __file__, "--ours"], dict(os.environ), {"method": method})
        for method in (["default_even"] if options.gpu else METHODS)
    }
    entries |= {f"PyTorch{form}": (peer, apart, fields) for form, fields in torch_loops(options.gpu).items()}
    gflops = matrix_multiply_gflops()
    print(describe_cpu(gflops))
    table = []
    for name in options.works:
        work = WORKS[name]
        work = work._replace(batch_size=4 * work.batch_size, steps=max(30, work.steps)) if options.gpu else work
        with tempfile.TemporaryDirectory() as folder:
            order = work._asdict() | {"name": name, "data": f"{folder}/examples.npz", "rank": RANK, "rate": RATE}
            order["model"] = write_work(name, Path(folder), options.gpu)
            # They take turns, so that a change in the machine's load hits all.
            turns = [
                {who: contest(*one[:2], order | one[2]) for who, one in entries.items()} for _ in range(options.repeats)
            ]
        medians = {
            who: {key: statistics.median(turn[who][key] for turn in turns) for key in turns[0][who]} for who in entries
        }
        for who, one in medians.items():
            tokens, ratio = (
                one["rate"] * work.batch_size * work.tokens,
                medians[next(iter(entries))]["rate"] / one["rate"],
            )
            share = "-" if options.gpu else f"{tokens * work.token_gflop() / gflops:.0%}"
            figures = f"{tokens:,.0f}", f"{ratio:.2f}", share, f"{one['mib']:,.0f}", f"{one['loss']:.3f}"
            table.append([f"{name}, {who}", *figures])
        if not all(math.isfinite(one["loss"]) for one in medians.values()):
            sys.exit(f"{name}: a loss is not finite")
    print_table(["", "Tokens/s", "Ours / this", "Of the limit", "Peak MiB", "Loss"], table)


if __name__ == "__main__":
    main()
