"""FedBuff in FLGo, on identical devices. FLGo also loads this file as the configuration of its task."""

import importlib
import os
import sys
import tempfile
import time
from typing import Any

import torch
from task import BATCH_SIZE, BUFFER, DEVICES, STEPS, Task
from torch.utils.data import TensorDataset
from torch_models import as_tensors, build

TASK = Task.given()


def get_model() -> torch.nn.Module:
    return build(TASK)


def main() -> None:
    import flgo
    from flgo.algorithm import fedbuff
    from flgo.benchmark.partition import IIDPartitioner
    from flgo.benchmark.toolkits.cv.classification import FromDatasetPipe

    # PyTorch wants this of a subset that changes `__getitem__`; FLGo predates the rule.
    FromDatasetPipe.TaskDataset.__getitems__ = lambda self, rows: [self[row] for row in rows]
    benchmark: Any = importlib.import_module(flgo.gen_benchmark_from_file("fashion", __file__))
    benchmark.visualize = lambda *_: None  # its picture of the partition takes minutes
    flgo.gen_task_by_(benchmark, IIDPartitioner(num_clients=DEVICES), "iid")
    local = {"num_steps": STEPS, "batch_size": BATCH_SIZE, "learning_rate": TASK.learning_rate, "train_holdout": 0}
    quiet = {"eval_interval": -1, "no_log_console": True, "no_tqdm": True, "torch_num_threads": os.cpu_count()}
    pace = {"proportion": BUFFER / DEVICES, "algo_para": [BUFFER / DEVICES, 1.0], "num_rounds": TASK.updates // BUFFER}
    server, ends = flgo.init("iid", fedbuff, local | quiet | pace), []
    iterate = server.iterate

    def timed() -> bool:
        if updated := iterate():
            ends.append(time.time())
        return updated

    server.iterate = timed
    server.run()
    x, y = importlib.import_module("fashion.config").test_data.tensors
    with torch.no_grad():
        loss = torch.nn.functional.cross_entropy(server.model(x), y)
    TASK.report_rounds(ends[DEVICES // BUFFER - 1], ends[-1], float(loss))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        sys.path.insert(0, folder)
        main()
else:
    arrays = TASK.arrays()
    train_data, test_data = TensorDataset(*as_tensors(*arrays[:2])), TensorDataset(*as_tensors(*arrays[2:]))
