"""FedAvg of LoRA adapters, as a plain PyTorch loop over Transformers and PEFT."""

from pathlib import Path

import numpy as np
import torch
from peer_torch import federate
from peft import LoraConfig, get_peft_model
from task import LORA_RANK, Task
from torch import nn
from transformers import BertModel


class Classifier(nn.Module):
    """The head is ours: a linear layer on the standardised mean of the tokens."""

    def __init__(self, task: Task) -> None:
        super().__init__()
        base = BertModel.from_pretrained(Path(task.data).parent, add_pooling_layer=False)
        self.encoder = get_peft_model(base, LoraConfig(r=LORA_RANK, lora_alpha=LORA_RANK))
        self.head = nn.Linear(base.config.hidden_size, 10)
        for values in self.parameters():
            if values.requires_grad and values.ndim > 1:
                values.data = torch.from_numpy(task.starting_kernel(values.shape[::-1]).T.copy())
        nn.init.zeros_(self.head.bias)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        mean = self.encoder(input_ids=ids).last_hidden_state.mean(1)
        return self.head(nn.functional.layer_norm(mean, mean.shape[1:]))


if __name__ == "__main__":
    given = Task.given()
    with np.load(given.data) as file:
        tensors = [torch.from_numpy(file[name]).long() for name in ("x", "y", "x_test", "y_test")]
    federate(given, Classifier(given), tensors)
