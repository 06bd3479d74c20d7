"""The benchmark's workload and how a contestant reports on it. Every contestant's environment can import this."""

import json
import os
import platform
import resource
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

DEVICES, STEPS, BATCH_SIZE, BUFFER, LORA_RANK = 100, 5, 32, 10, 4


class Task(NamedTuple):
    """Ten classes over IID devices. The first update of each is a warm-up."""

    model: str
    method: str
    updates: int
    data: str  # an .npz of uint8 images, or of token ids with the encoder's files beside it
    launched: float  # when the process was started, as time.time()
    devices: int = DEVICES
    processes: int = 1  # these two are for a PyTorch loop
    compiles: bool = False

    @property
    def learning_rate(self) -> float:
        return 0.05 if self.model in ("mlp", "lenet") else 0.002

    @classmethod
    def given(cls) -> "Task":
        return cls(**json.loads(sys.argv[1]))

    def arrays(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Training images, their labels, and the same for testing. Pixels run from 0 to 1."""
        with np.load(self.data) as file:
            return file["x"] / np.float32(255), file["y"], file["x_test"] / np.float32(255), file["y_test"]

    def starting_kernel(self, shape: Sequence[int]) -> np.ndarray:
        """The same for every contestant, in Flax's layout. Biases start at zero."""
        # At the MLP's scale, a deeper model learns nothing in a short race, and equal losses would prove nothing.
        bound = np.sqrt((1 if self.model in ("mlp", "minilm") else 6) / np.prod(shape[:-1]))
        return np.random.default_rng(list(shape)).uniform(-bound, bound, shape).astype(np.float32)

    def report_rounds(self, warmed_up: float, ended: float, loss: float, others_mib: float = 0) -> None:
        self.report((self.updates - self.devices) / (ended - warmed_up), warmed_up, loss, others_mib)

    def report(self, rate: float, warmed_up: float, loss: float, others_mib: float = 0) -> None:
        mib = peak_mib() + others_mib
        print(json.dumps({"rate": rate, "start": warmed_up - self.launched, "loss": loss, "mib": mib}))


def torch_loops(on_gpu: bool) -> dict[str, dict[str, Any]]:
    """Return the ways in which a PyTorch loop is raced, by what each adds to its name."""
    cores = len(os.sched_getaffinity(0))
    on_cpu = {
        ", a process a core": {"processes": cores, "compiles": False},
        ", a process a core, compiled": {"processes": cores, "compiles": True},
    }
    return {"": {"processes": 1, "compiles": False}} | ({} if on_gpu else on_cpu)


def describe_cpu(gflops: float) -> str:
    """Return the CPU's name and widest vectors, since ratios differ between CPUs, with its matrix-multiply limit."""
    lines = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
    about = {key.strip(): value.strip() for key, _, value in lines}
    name = about.get("model name", platform.machine())
    if flags := about.get("flags", "").split():
        vectors = "AVX-512" if "avx512f" in flags else "AVX2" if "avx2" in flags else "no AVX2"
        name += f" (family {about['cpu family']}, model {about['model']}, {vectors})"
    return f"{len(os.sched_getaffinity(0))} cores of {name}, whose matrix-multiply limit is {gflops:.0f} GFLOP/s"


def peak_mib() -> float:
    # Linux hands a parent's `ru_maxrss` down to its child.
    if (status := Path("/proc/self/status")).exists():
        return int(status.read_text().partition("VmHWM:")[2].split()[0]) / 2**10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def matrix_multiply_gflops() -> float:
    """The best of several large float32 products in NumPy, on every core."""
    side, times = 2048, []
    matrix = np.random.default_rng(0).random((side, side), np.float32)
    for _ in range(15):
        started = time.perf_counter()
        matrix @ matrix
        times.append(time.perf_counter() - started)
    return 2 * side**3 / min(times) / 1e9
