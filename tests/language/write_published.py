"""Writes `published.tar.xz`: tiny random models as `transformers` saves them, with its own outputs for some inputs.

It needs torch and transformers, and not this package.
"""

import tarfile
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models

SPECIAL = ["<end>", "<user>", "<assistant>"]
LETTERS = "abcdefghijklmnopqrstuvwxyz .?\n"
TEMPLATE = (
    "{% for one in messages %}<{{ one.role }}>{{ one.content }}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4}
TEXT = SIZES | {"vocab_size": 36, "intermediate_size": 24, "num_key_value_heads": 2, "max_position_embeddings": 64}
TEXT |= {"eos_token_id": 0, "bos_token_id": None}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 50.0, "factor": 8.0, "original_max_position_embeddings": 32}
CONFIGS = {
    "llama": hf.LlamaConfig(**TEXT, rope_parameters=LLAMA3 | {"low_freq_factor": 0.5, "high_freq_factor": 4.0}),
    "qwen2": hf.Qwen2Config(**TEXT, tie_word_embeddings=True),
    "qwen3": hf.Qwen3Config(**TEXT, head_dim=6),
    "vit": hf.ViTConfig(**SIZES, intermediate_size=24, image_size=12, patch_size=4, num_labels=3),
    "dinov2": hf.Dinov2Config(**SIZES, mlp_ratio=2, image_size=20, patch_size=4, num_labels=3),
}
PREPROCESSORS = {
    "vit": '{"size": 12, "image_mean": [0.5, 0.5, 0.5], "image_std": [0.5, 0.5, 0.5]}',
    "dinov2": '{"size": {"shortest_edge": 14}, "do_center_crop": true, "crop_size": {"height": 12, "width": 12}, '
    '"resample": 3, "image_mean": [0.5, 0.5, 0.5], "image_std": [0.5, 0.5, 0.5]}',
}


def tokenizer():
    own = Tokenizer(models.BPE({token: at for at, token in enumerate([*SPECIAL, *LETTERS])}, []))
    own.decoder = decoders.Fuse()
    own.add_special_tokens(SPECIAL)
    return hf.PreTrainedTokenizerFast(tokenizer_object=own, eos_token="<end>", chat_template=TEMPLATE)


def write(name, folder):
    torch.manual_seed(0)
    is_vision = name in PREPROCESSORS
    model = (hf.AutoModelForImageClassification if is_vision else hf.AutoModelForCausalLM).from_config(CONFIGS[name])
    for values in model.parameters():
        values.data = (torch.randn(values.shape) / 3 + (values.ndim == 1) / 2).bfloat16().float()
    model.eval()
    if is_vision:
        x = torch.randint(0, 256, (2, 12, 12, 3), dtype=torch.uint8)
        found = {"logits": model(pixel_values=x.permute(0, 3, 1, 2) / 127.5 - 1).logits}
        found |= {"kernel": model.classifier.weight.T, "bias": model.classifier.bias}
    else:
        x = torch.randint(3, 33, (2, 40))
        found = {"logits": model(x).logits}
        greedy = x[:1, :5]
        for _ in range(20):
            greedy = torch.cat([greedy, model(greedy).logits[:, -1:, :33].argmax(-1)], 1)
        found["greedy"] = greedy[0]
    found = {key: values.detach().numpy().copy() for key, values in found.items()}
    model.to(torch.bfloat16).save_pretrained(folder, max_shard_size="4KB" if name == "llama" else "1GB")
    np.savez(folder / "expected.npz", x=x.numpy(), **found)
    if is_vision:
        (folder / "preprocessor_config.json").write_text(PREPROCESSORS[name])
    else:
        tokenizer().save_pretrained(folder)


if __name__ == "__main__":
    target = Path(__file__).with_name("published.tar.xz")
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad(), tarfile.open(target, "w:xz") as archive:
        for name in CONFIGS:
            write(name, Path(scratch, name))
            archive.add(Path(scratch, name), name)
