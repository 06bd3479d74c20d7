"""fedjax-ssp as the command runs it, writing a run folder."""

import tempfile
import time
from pathlib import Path
from typing import Any

import jax
from task import BATCH_SIZE, BUFFER, DEVICES, LEARNING_RATE, STEPS, Task

import fedjax_ssp as fs
from fedjax_ssp import api
from fedjax_ssp.cli.accelerators import set_up_jax
from fedjax_ssp.reuse import Reuse
from fedjax_ssp.setup.experiment import prepare
from fedjax_ssp.setup.user_code import UserCode

METHODS: dict[str, dict[str, Any]] = {
    "fedavg": {"method.name": "fedavg"},
    "fedavg_serial": {"method.name": "fedavg", "runtime.executor": "serial"},
    **{f"fedavg_width_{n}": {"method.name": "fedavg", "runtime.block_width": n} for n in (1, 4, 16, 50, 100)},
    "fedbuff_even": {"method.name": "fedbuff", "fleet.spread": 1, "fleet.concurrency": BUFFER},
    "fedbuff": {"method.name": "fedbuff"},
    "nowait_ssp": {"method.name": "nowait_ssp"},
}


class Timer:
    """Times runs that share their data and programs."""

    def __init__(self, config: fs.Config, data: Any, params: Any = None) -> None:
        self._config, self._data, self._own, self._reuse = config, data, UserCode(params=params), Reuse()

    def run(self, updates: int, to_folder: bool = True) -> tuple[float, fs.Result]:
        config = self._config.model_copy(update={"stop": fs.Config(stop={"updates": updates}).stop})
        experiment = prepare(config, self._data, self._own, self._reuse)
        with tempfile.TemporaryDirectory() as folder:
            started = time.perf_counter()
            result = api.run(experiment, Path(folder) if to_folder else None, report=False)
            return time.perf_counter() - started, result

    def rate(self, few: int, many: int) -> tuple[float, fs.Result]:
        """Jobs of `STEPS` steps a second. The difference of two runs leaves out the start and the last save."""
        self.run(few)
        (short_time, short), (long_time, long) = self.run(few), self.run(many)
        return (long.summary["steps"] - short.summary["steps"]) / STEPS / (long_time - short_time), long


def main(task: Task) -> None:
    set_up_jax()
    keys = {
        "data": {"source": task.data, "devices": DEVICES},
        "model.name": task.model,
        "local": {"steps": STEPS, "batch_size": BATCH_SIZE, "learning_rate": LEARNING_RATE},
        "method.buffer": BUFFER,
        "eval.every": 1e9,
    }
    config = fs.load_config(None, keys | METHODS[task.method])
    data = fs.load_data(config)
    drawn = prepare(config, data, UserCode()).network.start.params
    timer = Timer(
        config, data, jax.tree.map(lambda leaf: task.starting_kernel(leaf.shape) if leaf.ndim > 1 else leaf, drawn)
    )
    timer.run(DEVICES, to_folder=False)
    warmed_up = time.time()
    # A short run of an asynchronous method has computed jobs that have not arrived, and so has a long one.
    rate, result = timer.rate(DEVICES if task.method.startswith("fedavg") else task.updates // 4, task.updates)
    task.report(rate, warmed_up, result.summary["loss"])


if __name__ == "__main__":
    main(Task.given())
