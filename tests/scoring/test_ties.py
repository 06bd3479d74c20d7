"""Equal examples get equal outputs, wherever they lie in a batch."""

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import fedjax_ssp as fs
from fedjax_ssp.models.ties import example_hashes, first_equal_examples


class RoundsByPlace(nn.Module):
    """Does on every CPU what a matrix product does on some: a row's last digits depend on its place."""

    outputs: int

    @nn.compact
    def __call__(self, x):
        return nn.Dense(self.outputs)(x).at[:, -1].add(1e-6 * jnp.arange(len(x)))


def test_equal_examples_are_found():
    x = np.array([[0.0, 1], [1, 0], [-0.0, 1], [1, 0], [1, 1e-30]], "f4")
    assert first_equal_examples(example_hashes(x)).tolist() == [0, 1, 0, 1, 4]


def test_the_auc_counts_equal_rows_as_ties():
    x = np.repeat([[0.0], [1.0]], 20, axis=0)
    y = np.repeat([0, 1, 0, 1], [15, 5, 5, 15])  # sorted, so that an order by place would raise the AUC
    data = fs.from_arrays(x, y, test=(x, y))
    keys = {"data.devices": 1, "method.name": "fedavg", "local.learning_rate": 1, "stop.updates": 10}
    result = fs.train(RoundsByPlace(2), data, fs.load_config(None, keys | {"eval.scores": ["auc"]}))
    chances = result.model.probabilities(x)[:, 1]
    assert len(set(chances)) == 2
    for auc in (result.summary["auc"], fs.evaluate(result.model, data)["auc"], roc_auc_score(y, chances)):
        assert auc == pytest.approx(0.75)


@pytest.mark.slow
def test_the_c_index_counts_equal_rows_as_ties():
    frame = pd.DataFrame({"dose": [0.5] * 20 + [1.5] * 20, "days": np.arange(40.0, 0, -1), "died": 1})
    keys = {"data.devices": 1, "data.time_column": "days", "method.name": "fedavg", "local.learning_rate": 1}
    data = fs.from_frame(frame, "died", test=frame)
    result = fs.train(
        RoundsByPlace(1), data, fs.load_config(None, keys | {"stop.updates": 10, "data.group_column": "none"})
    )
    # Of the 780 pairs, the 400 across the two doses are in order, and the other 380 tie.
    assert result.summary["c_index"] == pytest.approx((400 + 380 / 2) / 780)
