"""fedjax-ssp as the command runs it, writing a run folder."""

import tempfile
import time
from pathlib import Path
from typing import Any

import jax
from task import BATCH_SIZE, BUFFER, LORA_RANK, STEPS, Task

import fedjax_ssp as fs
from fedjax_ssp import api
from fedjax_ssp.cache import Cache
from fedjax_ssp.cli.accelerators import set_up_jax
from fedjax_ssp.models.factory import build_network
from fedjax_ssp.models.zoo import ResNet
from fedjax_ssp.setup.experiment import prepare
from fedjax_ssp.setup.federation import make_federation
from fedjax_ssp.setup.user_code import UserCode

METHODS: dict[str, dict[str, Any]] = {
    "fedavg": {"method.name": "fedavg"},
    **{f"fedavg_width_{n}": {"method.name": "fedavg", "runtime.block_width": n} for n in (4, 100)},
    "fedbuff_even": {"method.name": "fedbuff", "method.buffer": BUFFER, "fleet.spread": 1, "fleet.concurrency": BUFFER},
    "fedbuff": {"method.name": "fedbuff", "method.buffer": BUFFER},
    "nowait_ssp": {"method.name": "nowait_ssp"},
    "default_even": {"fleet.spread": 1},
    "default": {},
}


class Timer:
    """Times runs that share their data and programs."""

    def __init__(self, config: fs.Config, data: Any, own: UserCode | None = None) -> None:
        self._config, self._data, self._own, self._reuse = config, data, own or UserCode(), Cache()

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
    encoder = {"pretrained": str(Path(task.data).parent), "lora_rank": LORA_RANK, "tuning": "lora_both"}
    module = ResNet(10, depth=18, width=64, stages=4) if task.model == "resnet18" else None
    keys = {
        "data": {"source": task.data, "devices": task.devices},
        "model": encoder if task.model == "minilm" else {} if module else {"name": task.model},
        "local": {"steps": STEPS, "batch_size": BATCH_SIZE, "learning_rate": task.learning_rate},
        "eval.every": 1e9,
    }
    config = fs.load_config(None, keys | METHODS[task.method])
    data = fs.load_data(config)
    federation = make_federation(config, data, UserCode().pace(config), False, Cache(), {})
    drawn = build_network(config, federation.data.encoding, module).start.params
    params = jax.tree.map(lambda leaf: task.starting_kernel(leaf.shape) if leaf.ndim > 1 else leaf, drawn)
    timer = Timer(config, data, UserCode(module, params=params))
    timer.run(task.devices, to_folder=False)
    warmed_up = time.time()
    # A short run of an asynchronous method has computed jobs that have not arrived, and so has a long one.
    is_in_step = task.method.startswith(("fedavg", "default_even"))
    rate, result = timer.rate(task.devices if is_in_step else task.updates // 4, task.updates)
    task.report(rate, warmed_up, result.summary["loss"])


if __name__ == "__main__":
    main(Task.given())
