"""Milliseconds for a step of the MLP in PyTorch: plain, and in each of Opacus's modes. Batches are drawn beforehand."""

import json
import time
import warnings

import torch
from opacus import PrivacyEngine
from task import BATCH_SIZE, Task
from torch.utils.data import DataLoader, TensorDataset
from torch_models import build


def step_milliseconds(mode: str | None) -> float:
    model, loss = build(Task("mlp", "", 0, "", 0)), torch.nn.CrossEntropyLoss()
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    loader = DataLoader(TensorDataset(torch.rand(6400, 784), torch.arange(6400) % 10), BATCH_SIZE)
    if mode:
        parts = {"module": model, "optimizer": optimizer, "data_loader": loader, "criterion": loss}
        model, optimizer, *own_loss, loader = PrivacyEngine().make_private(
            **parts, noise_multiplier=1, max_grad_norm=1, grad_sample_mode=mode
        )
        loss = own_loss[0] if own_loss else loss
    ends = []
    for x, y in list(loader):
        optimizer.zero_grad()
        loss(model(x), y).backward()
        optimizer.step()
        ends.append(time.perf_counter())
    return 1000 * (ends[-1] - ends[20]) / len(ends[21:])


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    modes = {"PyTorch, plain": None, "Opacus": "hooks", "Opacus, ghost clipping": "ghost"}
    print(json.dumps({name: step_milliseconds(mode) for name, mode in modes.items()}))
