import gc
import logging
import os
import shutil
import tarfile
import tempfile
from importlib.metadata import version
from pathlib import Path

import hypothesis
import pytest

# Otherwise a CPU skips roundings to bfloat16 that an accelerator makes.
_XLA_FLAGS = "--xla_allow_excess_precision=false"
if version("jaxlib").startswith("0.10."):
    # XLA's older code generator compiles in a third of the time, and is gone by JAX 0.12. Without the
    # second flag it rounds otherwise than the default one, which `test_install.py` runs.
    _XLA_FLAGS += " --xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"

# Set before JAX starts, and inherited by the commands that tests run. Workers share the first process's folder.
_OWNS_SCRATCH = "FEDJAX_SSP_TEST_SCRATCH" not in os.environ
_SCRATCH = os.environ["FEDJAX_SSP_TEST_SCRATCH"] = os.environ.get("FEDJAX_SSP_TEST_SCRATCH") or tempfile.mkdtemp()
os.environ |= {
    "JAX_NUM_CPU_DEVICES": "4",
    "JAX_COMPILATION_CACHE_DIR": f"{_SCRATCH}/compiled",
    "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    "XLA_FLAGS": f"{os.environ.get('XLA_FLAGS', '')} {_XLA_FLAGS}",
    "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",  # the models are tiny, so compiling takes most of the time
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    "XDG_CACHE_HOME": f"{_SCRATCH}/cache",
    "XDG_STATE_HOME": f"{_SCRATCH}/state",
    "TFDS_DATA_DIR": f"{_SCRATCH}/tfds",
}

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=60, phases=[hypothesis.Phase.generate]
)
hypothesis.settings.load_profile("seeded")
pytest.register_assert_rewrite("tests.helpers")
pytest_plugins = ["tests.hosts"]


def pytest_collection_finish():
    """Nearly all that tracing makes stays in JAX's caches, so searching it for garbage is time lost."""
    gc.freeze()
    gc.set_threshold(20_000, 10, 20)


def pytest_unconfigure():
    if _OWNS_SCRATCH:
        shutil.rmtree(_SCRATCH, ignore_errors=True)


@pytest.fixture(autouse=True)
def _logs_reach_caplog(monkeypatch):
    """The command takes the package's log for itself."""
    monkeypatch.setattr(logging.getLogger("fedjax_ssp"), "propagate", True)


@pytest.fixture
def field_data():
    """Real files that are not part of the project."""
    folder = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the folder of real LEAF files and phone traces is absent")
    return folder


@pytest.fixture
def any_finite_loss(monkeypatch):
    """For tests of a run's arithmetic or accounts, in which noise or overshooting ruins the model on purpose."""
    monkeypatch.setattr("fedjax_ssp.scoring.divergence.loss_limit", lambda first, examples, unit: float("inf"))


@pytest.fixture
def one_accelerator(monkeypatch):
    """For long runs: each accelerator repeats the server's work, and the tests have more of them than cores."""
    import jax

    first = jax.devices()[:1]
    monkeypatch.setattr(jax, "devices", lambda *_: first)
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "1")


@pytest.fixture
def published(tmp_path, monkeypatch):
    """A working folder with the tiny models of `fixtures/write_published.py`."""
    pytest.importorskip("tokenizers")
    with tarfile.open(Path(__file__).parent / "fixtures/published.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return tmp_path
