"""The host reads the rows of examples on the disk that a job would have asked for."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fedjax_ssp as fs
from fedjax_ssp.core import read_ahead
from fedjax_ssp.core.fetching import Fetcher
from fedjax_ssp.core.read_ahead import ReadAhead
from fedjax_ssp.core.sampling import batch_rows
from tests.fixtures.language_samples import TINY, configured, write_images, write_tokens
from tests.helpers import assert_close, assert_same_run

FLEET = {"data.devices": 3, "fleet.spread": 6, "local.steps": 2, "local.batch_size": 3, "stop.updates": 14}
SAVED_UP = {"method.name": "nowait_ssp", "method.threshold": 1, "method.judge_examples": 2}


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("disk")
    tokens = write_tokens(folder / "tokens.bin", np.random.default_rng(0).integers(11, size=6000))
    return {
        "tokens": TINY | {"data.source": tokens},
        "images": {"data.source": write_images(folder / "images", 60), "data.image_size": 8, "model.name": "linear"},
    }


@pytest.mark.parametrize("whole_passes", [False, True])
def test_numpy_draws_the_rows_that_jax_draws(whole_passes):
    rng = np.random.default_rng(0)
    compiled = jax.jit(lambda seed, step, size: batch_rows(seed, step, size, 7, whole_passes)[0])
    for size in (1, 5, 7, 100, 10**9):
        seed, step = np.uint32(rng.integers(2**32)), np.int32(rng.integers(1000))
        on_host = batch_rows(seed, step, np.int32(size), 7, whole_passes, np)[0]
        assert on_host.tolist() == compiled(seed, step, jnp.int32(size)).tolist()


def zeros_in_place_of_a_callback(self, places, y, within):
    return self.split(jnp.zeros((len(places), *self.shape), self.dtype), y)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("source", "keys"),
    [
        slow("images", SAVED_UP),
        slow("tokens", {"method.name": "ssp"}),
        slow("images", {"runtime.block_width": 2, "method.judge_examples": 2}),
        slow("images", SAVED_UP | {"runtime.block_width": 2}),
        slow(
            "images", SAVED_UP | {"runtime.executor": "serial", "method.judge": "server", "data.validation_share": 0.2}
        ),
        slow("images", {"method.name": "fedcompass", "local.steps": None, "local.epochs": 1}),
    ],
)
def test_a_run_asks_the_host_for_nothing_and_equals_one_that_asks_for_each_batch(source, keys, sources, monkeypatch):
    config = configured(FLEET, sources[source], keys)
    with monkeypatch.context() as patch:
        patch.setattr(ReadAhead, "serves", lambda *_: False)
        asking = fs.train(config=config)
    monkeypatch.setattr(Fetcher, "fetched", zeros_in_place_of_a_callback)
    ahead = fs.train(config=config)
    assert_close(ahead.params, asking.params, 1e-6)
    assert ahead.summary["extra_steps"] == asking.summary["extra_steps"]
    assert ahead.summary["extra_steps"] or keys.get("method.name") in ("ssp", "fedcompass")


@pytest.mark.slow
def test_a_run_resumes_exactly_though_its_arrays_of_rows_had_grown(sources, tmp_path, monkeypatch):
    monkeypatch.setattr(read_ahead, "_CHEAP", 10**9)
    keys = FLEET | sources["images"] | SAVED_UP | {"fleet.spread": 40, "eval.every": 1000}
    fs.train(config=configured(keys), out=tmp_path / "whole")
    for updates in (7, 14):
        fs.train(config=configured(keys, {"stop.updates": updates}), out=tmp_path / "parts")
    assert_same_run(tmp_path / "parts", tmp_path / "whole")
