"""What a callback returns or raises."""

import json

import jax.numpy as jnp
import numpy as np
import pytest

import fedjax_ssp as fs
from fedjax_ssp import api
from tests.helpers import experiment


def run(callback, out=None):
    return api.run(experiment(), out, api.Watchers(callback=callback), report=False)


def test_only_true_stops_a_run():
    answers = iter([1, "logged", np.ones(2, bool), jnp.ones(()), np.True_, None])
    summary = run(lambda row: next(answers)).summary
    assert (summary["stopped_by"], summary["time"]) == ("callback", 4)
    assert api._is_true(jnp.ones(()) > 0)


@pytest.mark.slow
@pytest.mark.parametrize("error", [ConnectionError("the tracker is down"), RuntimeError("RESOURCE_EXHAUSTED: quota")])
def test_a_callbacks_exception_is_raised_once_the_run_is_saved(error, tmp_path):
    def callback(row):
        if row["time"] >= 2:
            raise error

    with pytest.raises(type(error)) as raised:
        run(callback, tmp_path)
    assert raised.value is error
    assert json.loads((tmp_path / "summary.json").read_text())["time"] == 2
    assert fs.load_model(tmp_path).classes == [0, 1, 2]
    assert run(None, tmp_path).metrics == run(None).metrics
