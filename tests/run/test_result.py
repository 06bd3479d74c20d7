"""A result prints as its main figures."""

from pathlib import Path

import fedjax_ssp as fs
from tests.helpers import BASE, DATA


def test_a_result_and_its_config_fit_a_screen():
    result = fs.train(data=DATA, config=fs.load_config(None, BASE | {"stop.updates": 4, "stop.time": None}))
    summary = result.summary
    assert repr(result) == (
        f"Result(method='nowait_ssp', stopped_by='updates', updates=4, time={summary['time']:.4g}, "
        f"accuracy={summary['accuracy']:.4g}, loss={summary['loss']:.4g})"
    )
    assert len(repr(result.config).splitlines()) < 15 and len(repr(result.config)) < 1000


def test_an_exact_fit_shows_its_family_and_its_folder():
    summary = {"method": "newton", "family": "cox", "devices": 3, "examples": 240, "loss": None, "events": 90}
    config = fs.Config(method={"name": "newton"})
    result = fs.Result(None, [], summary, config, coefficients=[{}, {}], _folder=Path("fit"))
    assert (
        repr(result) == "Result(method='newton', family='cox', devices=3, examples=240, coefficients=2, folder='fit')"
    )
