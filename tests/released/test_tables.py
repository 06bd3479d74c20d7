"""Models of format 3 that were trained on value labels or ordered categories predict and continue as they did."""

import numpy as np
import pytest

import fedjax_ssp as fs
from tests.helpers import assert_close
from tests.released import tables_and_sites as released
from tests.released.unpacking import assert_predicts_as_released, unpack


@pytest.fixture(autouse=True)
def _unpacked(tmp_path, monkeypatch):
    unpack(tmp_path)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", released.RUNS)
def test_a_released_model_predicts_the_same(name, capsys):
    folder = f"stopped/{name}"
    if table := released.RUNS[name].get("data.source"):
        assert_predicts_as_released(folder, table, f"expected/{name}.csv", capsys)
    else:
        probabilities = fs.load_model(folder).probabilities(released.categorical_frame())
        np.testing.assert_allclose(probabilities, np.load(f"expected/{name}.npy"), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", released.RUNS)
def test_a_released_run_continues_to_the_same_parameters(name):
    model = released.train(name, released.CONTINUED).model
    assert_close(released.flat_params(model), dict(np.load(f"expected/{name}.continued.npz")), 1e-4)
