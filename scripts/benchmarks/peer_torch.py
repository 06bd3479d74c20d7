"""FedAvg as a plain PyTorch loop."""

import copy
import time

import torch
from task import BATCH_SIZE, DEVICES, LEARNING_RATE, STEPS, Task
from torch.nn.functional import cross_entropy
from torch_models import as_tensors, build


def main(task: Task) -> None:
    torch.manual_seed(0)
    accelerator, arrays = "cuda" if torch.cuda.is_available() else "cpu", task.arrays()
    x, y, test_x, test_y = (part.to(accelerator) for part in (*as_tensors(*arrays[:2]), *as_tensors(*arrays[2:])))
    shards, model = torch.randperm(len(x), device=accelerator).chunk(DEVICES), build(task).to(accelerator)
    local = copy.deepcopy(model)
    optimizer, ends = torch.optim.SGD(local.parameters(), LEARNING_RATE), []
    for _ in range(task.updates // DEVICES):
        mean = [torch.zeros_like(values) for values in model.parameters()]
        for shard in shards:
            with torch.no_grad():
                torch._foreach_copy_(list(local.parameters()), list(model.parameters()))
            for rows in shard[torch.randperm(len(shard), device=accelerator)].split(BATCH_SIZE)[:STEPS]:
                optimizer.zero_grad()
                cross_entropy(local(x[rows]), y[rows]).backward()
                optimizer.step()
            with torch.no_grad():
                torch._foreach_add_(mean, list(local.parameters()), alpha=1 / DEVICES)
        with torch.no_grad():
            torch._foreach_copy_(list(model.parameters()), mean)
        mean[0].cpu()  # waits for the accelerator
        ends.append(time.time())
    with torch.no_grad():
        loss = cross_entropy(torch.cat([model(part) for part in test_x.split(256)]), test_y)
    task.report_rounds(ends[0], ends[-1], float(loss))


if __name__ == "__main__":
    main(Task.given())
