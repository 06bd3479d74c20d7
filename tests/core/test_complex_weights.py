import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fedjax_ssp as fs
from tests.helpers import experiment


def distance(weight, target):
    return jnp.abs(weight - target) ** 2


def test_aggregate_sums_complex_updates_and_drops_one_that_is_not_finite():
    updates = np.array([[4j], [4 + 0j], [complex(1, np.inf)]], np.complex64)
    assert fs.aggregate(np.array([1 + 1j], np.complex64), updates, [0.25, 0.5, 0.25]).tolist() == [3 + 2j]
    with pytest.raises(fs.InputError, match="complex update"):
        fs.aggregate(np.zeros(1, np.float32), updates[0], 1.0)


def test_local_steps_descend_in_the_complex_plane():
    local = fs.local_steps(distance, optax.sgd(0.25), jnp.complex64(0), jnp.full(2, 4 + 8j))
    assert complex(local.params) == pytest.approx(3 + 6j)  # each step halves the distance


def test_a_better_complex_copy_replaces_the_model():
    best, comparison = fs.replace_if_better(distance, jnp.complex64(0), jnp.complex64(1j), 2j)
    assert (complex(best), float(comparison.loss_copy)) == (1j, 1)


class Rotating(nn.Module):
    @nn.compact
    def __call__(self, x):
        phase = self.param("phase", nn.initializers.ones, (), jnp.complex64)
        return nn.Dense(3)((x * phase).real)


def test_training_refuses_a_complex_parameter_unless_it_is_frozen():
    with pytest.raises(fs.InputError, match="phase is complex"):
        experiment(model=Rotating())
    assert list(experiment({"model.frozen": ["phase"]}, model=Rotating()).task.start.params) == ["Dense_0"]
    with pytest.raises(fs.InputError, match="bias is complex"):
        experiment(model=nn.Dense(3), params={"bias": np.full(3, 1j)})
