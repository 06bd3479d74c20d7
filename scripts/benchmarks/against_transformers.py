"""Checks published models and their exports against PEFT and Transformers, in an environment of their own."""

import argparse
import json
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpy as np
from peers import PEERS, peer_python
from sklearn.datasets import load_sample_images

import fedjax_ssp as fs
from fedjax_ssp.cli.display import print_table
from fedjax_ssp.data.sources.text.chat_layouts import Chat
from fedjax_ssp.data.sources.text.chats import ChatFormat
from fedjax_ssp.data.sources.text.tokenizer import HubTokenizer
from fedjax_ssp.setup.experiment import prepare
from fedjax_ssp.setup.user_code import UserCode

MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "google/vit-base-patch16-224", "facebook/dinov2-small")
CHAT = [{"role": "user", "content": "What is the capital of France?"}, {"role": "assistant", "content": "Paris."}]
TOLERANCE, NEW_TOKENS = 1e-3, 20


def write_examples(folder: Path, is_vision: bool) -> Path:
    if not is_vision:
        (folder / "chats.jsonl").write_text((json.dumps({"messages": CHAT}) + "\n") * 10)
        return folder / "chats.jsonl"
    from PIL import Image

    for label, photo in zip("ab", load_sample_images().images, strict=True):
        (folder / "images" / label).mkdir(parents=True)
        for number in range(5):
            Image.fromarray(photo[number:]).save(folder / "images" / label / f"{number}.png")
    return folder / "images"


def check(name: str, folder: Path, python: str) -> list[list[Any]]:
    """The adapters and the head are random, so that each of them counts."""
    is_vision, rng = name != MODELS[0], np.random.default_rng(0)
    keys = {"model.pretrained": name, "data.source": str(write_examples(folder, is_vision)), "data.devices": 1}
    experiment = prepare(fs.load_config(None, keys), None, UserCode())
    start, encoding = experiment.task.start, experiment.task.objective.encoding
    plain = fs.TrainedModel(experiment.network, start, encoding, experiment.config)
    params = jax.tree.map(lambda leaf: rng.normal(0, 0.05, leaf.shape).astype("f4"), start.params)
    tuned = replace(plain, _variables=start._replace(params=params))
    if not is_vision:
        tuned.export(folder / "peft", "peft")
    tuned.export(folder / "transformers", "transformers")

    order: dict[str, Any] = {"name": name, "folder": str(folder), "new_tokens": NEW_TOKENS}
    x: Any = [str(folder / "images" / label / "0.png") for label in "ab"]
    order |= {"images": x} if is_vision else {"chat": CHAT}
    x = x if is_vision else ChatFormat(HubTokenizer(name)).example(Chat(CHAT))[0][None]
    subprocess.run([python, Path(__file__).with_name("peer_transformers.py"), json.dumps(order)], check=True)
    theirs, outputs = np.load(folder / "outputs.npz"), tuned.outputs(x)
    ours = {"transformers": outputs} | ({} if is_vision else {"peft": outputs, "published": plain.outputs(x)})
    if not is_vision and not (
        np.array_equal(theirs["ids"], x) and theirs["answer"] == plain.generate(CHAT[:1], NEW_TOKENS)
    ):
        sys.exit(f"{name}: the chat's tokens or the greedy answer differ")
    return [[name, form, float(np.abs(theirs[form] - one).max())] for form, one in ours.items()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    options, rows = parser.parse_args(), []
    for name in options.models:
        with tempfile.TemporaryDirectory() as folder, jax.default_matmul_precision("highest"):
            rows += check(name, Path(folder), peer_python("peft", PEERS))
    print_table(["Model", "As", "Largest difference of a logit"], [[*row[:2], f"{row[2]:.1e}"] for row in rows])
    if not all(row[2] <= TOLERANCE for row in rows):
        sys.exit(f"Some differ by more than {TOLERANCE}")


if __name__ == "__main__":
    main()
