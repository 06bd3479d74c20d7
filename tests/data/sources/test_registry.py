"""A new source of data takes one definition and one entry in the list."""

from pathlib import Path

import numpy as np
import pytest

import fedjax_ssp as fs
from fedjax_ssp.data.dataset import Dataset, Examples
from fedjax_ssp.data.sources import registry
from fedjax_ssp.data.sources.source import Source
from tests.helpers import write


def read_points(config, how):
    """Read lines such as `north 0.5 -1.2 left`. With `data.input_feature = "first"`, drop the second number."""
    cells = np.array([line.split() for line in Path(config.data.source).read_text().splitlines()])
    end = 2 if config.data.input_feature == "first" else 3
    return Dataset(Examples(cells[:, 1:end].astype(float), cells[:, 3], cells[:, 0]), origin=config.data.source)


POINTS = Source(lambda config: config.data.source.endswith(".points"), read_points, keys=("input_feature",))


@pytest.fixture
def keys(tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "SOURCES", [POINTS, *registry.SOURCES])
    lines = [
        f"{site} {sign * (1 + step / 10)} {step % 3} {side}\n"
        for site in ("north", "south")
        for sign, side in ((-1, "left"), (1, "right"))
        for step in range(10)
    ]
    source = write(tmp_path / "sides.points", "".join(lines))
    return {"data.source": str(source), "model.name": "linear", "method.name": "fedavg", "stop.updates": 6}


def test_a_new_source_trains(keys):
    result = fs.train(config=fs.load_config(None, keys | {"data.input_feature": "first"}))
    assert (result.summary["devices"], result.summary["examples"], result.summary["accuracy"]) == (2, 40, 1)
    assert result.model.predict([[-2.0], [2.0]]).tolist() == ["left", "right"]


@pytest.mark.parametrize(
    ("key", "value"), [("data.label_column", "side"), ("data.image_size", 8), ("data.test", "other.points")]
)
def test_a_key_that_a_new_source_does_not_read_is_refused(key, value, keys):
    with pytest.raises(fs.InputError, match=rf"^{key}: .*is for"):
        fs.train(config=fs.load_config(None, keys | {key: value}))


def test_an_unknown_kind_of_file_is_refused(tmp_path):
    source = write(tmp_path / "sides.points", "north 1 2 left\n")
    with pytest.raises(fs.InputError, match="is not a table"):
        fs.load_data(fs.Config(data={"source": str(source)}))
