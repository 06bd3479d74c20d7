"""Small corpora and folders of images."""

import json
from pathlib import Path

import numpy as np
from PIL import Image

import fedjax_ssp as fs
from fedjax_ssp.setup.experiment import prepare
from fedjax_ssp.setup.user_code import UserCode

RHYME = "the cat sat on the mat.\nthe dog lay by the log.\n"
TINY = {"model.name": "transformer", "model.depth": 1, "model.width": 16, "data.max_tokens": 8}
SHORT = {"method.name": "diloco", "local.steps": 2, "local.batch_size": 4, "stop.updates": 4, "data.devices": 2}
CHARACTERS = ["<eot>", "<s>", "<end>", "\n", *map(chr, range(32, 127))]
COLOURS = {"red": (200, 30, 30), "green": (30, 200, 30), "none": (30, 30, 200)}


def configured(*keys):
    return fs.load_config(None, {key: value for some in keys for key, value in some.items()})


def prepared(*keys, data=None, **own):
    return prepare(configured(*keys), data, UserCode(**own))


def chat(*turns, **more):
    roles = ["user", "assistant"] * len(turns)
    return {"messages": [{"role": role, "content": text} for role, text in zip(roles, turns, strict=False)], **more}


def write_lines(path, records):
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records), encoding="utf-8")
    return str(path)


def write_tokens(path, tokens, kind="uint16"):
    np.asarray(tokens, kind).tofile(path)
    return str(path)


def write_images(folder, each=8, seed=0):
    rng = np.random.default_rng(seed)
    for name, colour in COLOURS.items():
        Path(folder, name).mkdir(parents=True)
        for number in range(each):
            pixels = (colour + rng.integers(-25, 25, (16 + number, 20, 3))).astype(np.uint8)
            Image.fromarray(pixels).save(Path(folder, name, f"{number}.{('png', 'JPG')[number % 2]}"))
    return str(folder)


def write_tokenizer(folder, template, adds_start=False):
    """Write a tokenizer with a token for each of `CHARACTERS`, and return its absolute path."""
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False) | {"special": True}
    text = {"Sequence": {"id": "A", "type_id": 0}}
    start = {
        "type": "TemplateProcessing",
        "single": [{"SpecialToken": {"id": "<s>", "type_id": 0}}, text],
        "pair": [text, {"Sequence": {"id": "B", "type_id": 0}}],
        "special_tokens": {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}},
    }
    saved = dict.fromkeys(("truncation", "padding", "normalizer", "pre_tokenizer")) | {
        "version": "1.0",
        "added_tokens": [{"id": at, "content": token} | flags for at, token in enumerate(CHARACTERS[:3])],
        "model": {"type": "BPE", "vocab": {token: at for at, token in enumerate(CHARACTERS)}, "merges": []},
        "post_processor": start if adds_start else None,
        "decoder": {"type": "Fuse"},
    }
    Path(folder).mkdir(exist_ok=True)
    Path(folder, "tokenizer.json").write_text(json.dumps(saved))
    Path(folder, "tokenizer_config.json").write_text(json.dumps({"chat_template": template, "eos_token": "<eot>"}))
    return str(Path(folder).resolve())
