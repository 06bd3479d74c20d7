"""The order in which a config's transforms are chained."""

import pytest

import fedjax_ssp as fs
from fedjax_ssp.setup.transforms import TransformInputs, transforms_of

ON_THE_SERVER = {"method.clip": 2, "method.allowance": 3, "method.orthogonalise": 1, "method.average": 5}


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, []),
        (ON_THE_SERVER | {"method.offer_every": 2}, ["allowance", "clipping", "orthogonalisation", "averaging"]),
        (
            {"privacy.level": "device", "privacy.epsilon": 1, "privacy.secure_sum": 2},
            ["secure aggregation", "device-level privacy"],
        ),
        (
            {"privacy.level": "example", "privacy.epsilon": 1, "compression.upload": "topk", "method.clip": 1},
            ["upload compression", "DP-SGD", "clipping"],
        ),
    ],
)
def test_transforms_come_in_order_under_the_names_that_checkpoints_store(keys, expected):
    config = fs.load_config(None, keys)
    names = [transform.name for transform in transforms_of(config, fs.Pace(), TransformInputs(config.method))]
    assert names == ["extra work in jobs of its own", *expected]
