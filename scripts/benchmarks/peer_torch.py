"""FedAvg as a plain PyTorch loop."""

import multiprocessing
import time
from collections.abc import Sequence

import torch
from task import BATCH_SIZE, STEPS, Task, peak_mib
from torch.nn.functional import cross_entropy
from torch_models import as_tensors, build

_LONGEST_WAIT = 900  # seconds, after which a process takes another for dead


def federate(task: Task, model: torch.nn.Module, tensors: Sequence[torch.Tensor]) -> None:
    """With several processes, each trains its part of the devices, and they add their models in shared memory."""
    torch.manual_seed(0)
    if task.processes > 1:
        torch.set_num_threads(1)
    accelerator = "cuda" if torch.cuda.is_available() else "cpu"
    x, y, test_x, test_y = (part.to(accelerator) for part in tensors)
    shards = torch.randperm(len(x), device=accelerator).chunk(task.devices)
    local = [values for values in model.to(accelerator).parameters() if values.requires_grad]
    latest, optimizer = [one.detach().clone() for one in local], torch.optim.SGD(local, task.learning_rate, fused=True)
    sums = [[torch.zeros_like(values).share_memory_() for values in latest] for _ in range(task.processes)]
    forking = multiprocessing.get_context("fork")
    barrier, peaks = forking.Barrier(task.processes, timeout=_LONGEST_WAIT), torch.zeros(task.processes).share_memory_()

    def loss(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return cross_entropy(model(x), y)

    def rounds(process: int) -> list[float]:
        """Return the time at which each round ended."""
        batch_loss, ends = torch.compile(loss) if task.compiles else loss, []
        for _ in range(task.updates // task.devices):
            torch._foreach_zero_(sums[process])
            for shard in shards[process :: task.processes]:
                with torch.no_grad():
                    torch._foreach_copy_(local, latest)
                drawn = shard[torch.randperm(len(shard), device=accelerator)[: STEPS * BATCH_SIZE]]
                for rows in drawn.split(BATCH_SIZE):
                    optimizer.zero_grad()
                    batch_loss(x[rows], y[rows]).backward()
                    optimizer.step()
                with torch.no_grad():
                    torch._foreach_add_(sums[process], local, alpha=1 / task.devices)
            barrier.wait()
            latest[:] = map(sum, zip(*sums, strict=True))
            latest[0].cpu()  # waits for the accelerator
            peaks[process] = peak_mib()
            barrier.wait()
            ends.append(time.time())
        return ends

    for process in range(1, task.processes):
        forking.Process(target=rounds, args=(process,), daemon=True).start()
    ends = rounds(0)
    with torch.no_grad():
        torch._foreach_copy_(local, latest)
        test_loss = cross_entropy(torch.cat([model(part) for part in test_x.split(256)]), test_y)
    task.report_rounds(ends[0], ends[-1], float(test_loss), float(peaks[1:].sum()))


if __name__ == "__main__":
    given = Task.given()
    arrays = given.arrays()
    network = build(given).to(memory_format=torch.channels_last)
    federate(given, network, (*as_tensors(*arrays[:2]), *as_tensors(*arrays[2:])))
