"""Writes `llama2.json`: a tiny tokenizer in Llama 2's format, and the ids that `transformers` gives with it.

It needs transformers, and not this package.
"""

import json
import tempfile
from pathlib import Path

import transformers as hf

SPECIAL = ["<unk>", "<s>", "</s>"]
MERGES = ["▁ h", "▁h i", "h i", "▁ ▁"]
TEXTS = ["hi hi", "<s>hi</s><s>hi", "hi</s>\nhi", " hi", "hi</s> hi", "hi\nhi\nhi\nhi"]
VARIANTS = [{}, {"legacy": True}, {"add_prefix_space": False}, {"tokenizer_class": "PreTrainedTokenizerFast"}]


def tokenizer_file():
    tokens = [*SPECIAL, "▁", "h", "i", *(merge.replace(" ", "") for merge in MERGES)]
    tokens += [f"<0x{byte:02X}>" for byte in range(256)]
    vocab = {token: at for at, token in enumerate(tokens)}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False) | {"special": True}
    spaces = [{"type": "Prepend", "prepend": "▁"}, {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]
    return dict.fromkeys(("truncation", "padding", "pre_tokenizer", "post_processor")) | {
        "version": "1.0",
        "added_tokens": [{"id": vocab[token], "content": token} | flags for token in SPECIAL],
        "normalizer": {"type": "Sequence", "normalizers": spaces},
        "decoder": {"type": "Fuse"},
        "model": {"type": "BPE", "vocab": vocab, "merges": MERGES, "byte_fallback": True, "unk_token": "<unk>"},
    }


def case(variant):
    settings = {"tokenizer_class": "LlamaTokenizer"} | variant
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "tokenizer.json").write_text(json.dumps(tokenizer_file()))
        Path(folder, "tokenizer_config.json").write_text(json.dumps(settings))
        Path(folder, "config.json").write_text('{"model_type": "llama"}')
        ids = hf.AutoTokenizer.from_pretrained(folder)(TEXTS, add_special_tokens=False)["input_ids"]
    return {"settings": settings, "ids": ids}


if __name__ == "__main__":
    found = {"tokenizer": tokenizer_file(), "texts": TEXTS, "cases": [*map(case, VARIANTS)]}
    Path(__file__).with_name("llama2.json").write_text(json.dumps(found) + "\n")
