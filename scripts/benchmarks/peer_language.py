"""A plain PyTorch loop for `language.py`, with fused AdamW and fused attention. As ours, LoRA trains one factor."""

import json
import os
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from peft import LoraConfig, get_peft_model
from task import peak_mib


def build(order: dict[str, Any]) -> torch.nn.Module:
    if order["name"] == "vit":
        model = transformers.AutoModelForImageClassification.from_pretrained(order["model"], num_labels=4)
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(order["model"], dtype=torch.float32, use_cache=False)
    if order["name"] == "transformer":
        return model
    adapters = LoraConfig(r=order["rank"], lora_alpha=order["rank"], target_modules=r".*\.(q_proj|v_proj|query|value)")
    model = get_peft_model(model, adapters)
    for name, values in model.named_parameters():
        values.requires_grad = "lora_B" in name or "classifier" in name
    return model


def main(order: dict[str, Any]) -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    torch.backends.cuda.matmul.allow_tf32 = True  # as JAX does
    if order["processes"] > 1:
        torch.set_num_threads(1)
    accelerator = "cuda" if torch.cuda.is_available() else "cpu"
    with np.load(order["data"]) as file:
        x, y, test_x, test_y = (torch.from_numpy(file[name]).to(accelerator) for name in ("x", "y", "x_test", "y_test"))
    model = build(order).to(accelerator)
    optimizer = torch.optim.AdamW([one for one in model.parameters() if one.requires_grad], order["rate"], fused=True)

    def loss(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        logits = model(x.permute(0, 3, 1, 2) / 127.5 - 1 if x.ndim == 4 else x).logits
        return torch.nn.functional.cross_entropy(logits.flatten(0, -2), y.flatten())

    # A deep model takes minutes to compile whole, so it is compiled block by block.
    is_deep = order["settings"]["num_hidden_layers"] > 12
    batch_loss = torch.compile(loss) if order["compiles"] and not is_deep else loss
    for block in model.get_base_model().model.layers if order["compiles"] and is_deep else ():
        block.compile()

    def step() -> torch.Tensor:
        rows = torch.randint(len(x), (order["batch_size"],))
        optimizer.zero_grad()
        (value := batch_loss(x[rows], y[rows])).backward()
        optimizer.step()
        return value

    step().item()
    Path(order["meeting"], str(os.getpid())).touch()
    while len([*Path(order["meeting"]).iterdir()]) < order["processes"]:
        time.sleep(0.01)
    started = time.perf_counter()
    for _ in range(order["steps"]):
        last = step()
    last.item()  # waits for the accelerator
    rate = order["steps"] / (time.perf_counter() - started)
    with torch.no_grad():
        print(json.dumps({"rate": rate, "loss": float(loss(test_x, test_y)), "mib": peak_mib()}))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
