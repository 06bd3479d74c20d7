"""FedAvg as a plain PyTorch loop."""

import time
from collections.abc import Sequence

import torch
from task import BATCH_SIZE, STEPS, Task
from torch.nn.functional import cross_entropy
from torch_models import as_tensors, build


def federate(task: Task, model: torch.nn.Module, tensors: Sequence[torch.Tensor]) -> None:
    torch.manual_seed(0)
    accelerator = "cuda" if torch.cuda.is_available() else "cpu"
    x, y, test_x, test_y = (part.to(accelerator) for part in tensors)
    shards = torch.randperm(len(x), device=accelerator).chunk(task.devices)
    local = [values for values in model.to(accelerator).parameters() if values.requires_grad]
    latest, optimizer, ends = [one.detach().clone() for one in local], torch.optim.SGD(local, task.learning_rate), []
    for _ in range(task.updates // task.devices):
        mean = [torch.zeros_like(values) for values in latest]
        for shard in shards:
            with torch.no_grad():
                torch._foreach_copy_(local, latest)
            for rows in shard[torch.randperm(len(shard), device=accelerator)[: STEPS * BATCH_SIZE]].split(BATCH_SIZE):
                optimizer.zero_grad()
                cross_entropy(model(x[rows]), y[rows]).backward()
                optimizer.step()
            with torch.no_grad():
                torch._foreach_add_(mean, local, alpha=1 / task.devices)
        latest = mean
        latest[0].cpu()  # waits for the accelerator
        ends.append(time.time())
    with torch.no_grad():
        torch._foreach_copy_(local, latest)
        loss = cross_entropy(torch.cat([model(part) for part in test_x.split(256)]), test_y)
    task.report_rounds(ends[0], ends[-1], float(loss))


if __name__ == "__main__":
    given = Task.given()
    arrays = given.arrays()
    federate(given, build(given), (*as_tensors(*arrays[:2]), *as_tensors(*arrays[2:])))
