"""Loads what `against_transformers.py` has exported, as a user of PyTorch would, and saves the outputs."""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers as hf
from peft import PeftModel
from PIL import Image


def of_text(order: dict[str, Any], folder: Path) -> dict[str, Any]:
    tokenizer = hf.AutoTokenizer.from_pretrained(folder / "transformers")
    ids = tokenizer.apply_chat_template(order["chat"], return_tensors="pt")["input_ids"]
    prompt = tokenizer.apply_chat_template(order["chat"][:1], add_generation_prompt=True, return_tensors="pt")
    base = hf.AutoModelForCausalLM.from_pretrained(order["name"], dtype=torch.float32)
    answer = base.generate(**prompt, max_new_tokens=order["new_tokens"], do_sample=False)[0]
    return {
        "ids": ids,
        "answer": tokenizer.decode(answer[prompt["input_ids"].shape[1] :], skip_special_tokens=True),
        "published": base(ids).logits,
        "peft": PeftModel.from_pretrained(base, folder / "peft")(ids).logits,
        "transformers": hf.AutoModelForCausalLM.from_pretrained(folder / "transformers")(ids).logits,
    }


def of_images(order: dict[str, Any], folder: Path) -> dict[str, Any]:
    # The processors that need no torchvision.
    kind = hf.BitImageProcessorPil if "dinov2" in order["name"] else hf.ViTImageProcessorPil
    pixels = kind.from_pretrained(folder / "transformers")([*map(Image.open, order["images"])], return_tensors="pt")
    return {
        "transformers": hf.AutoModelForImageClassification.from_pretrained(folder / "transformers")(**pixels).logits
    }


if __name__ == "__main__":
    given = json.loads(sys.argv[1])
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    with torch.no_grad():
        found = (of_images if "images" in given else of_text)(given, Path(given["folder"]))
    np.savez(Path(given["folder"], "outputs.npz"), **found)
