"""The bounds hold for a person, and for what is really summed."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fedjax_ssp as fs
from fedjax_ssp.core.method import Receipt
from fedjax_ssp.core.randomness import seeded_bits
from fedjax_ssp.privacy.secure_aggregation import fixed_point
from fedjax_ssp.transforms.privacy.dp_sgd import PrivateExamples, sampling_of
from tests.helpers import BLOBS, experiment, train

pytest.importorskip("dp_accounting", reason="needs the privacy extra")
EXAMPLE = {"privacy.level": "example", "privacy.epsilon": 8, "privacy.noise": 3}


def test_a_step_draws_people_at_the_disclosed_rate_and_one_row_of_each():
    people = np.array([7, 7, 5, 5, 5, 5, 9, 3, 3])  # the second device has the last seven rows
    sampling = jax.tree.map(jnp.asarray, sampling_of(np.array([2, 7]), np.array([1, 4]), people))
    examples = PrivateExamples(lambda rows: rows, jnp.int32(7), 2, 0.0, seeded_bits).sampled(sampling, 1)

    def drawn(key):
        return 2 * examples.gradient(lambda weights, row, key: weights[row[0]], jnp.zeros(7), 10.0, key)

    rows = np.asarray(jax.jit(jax.vmap(drawn))(jax.random.split(jax.random.key(0), 4000)))
    assert np.add.reduceat(rows, [0, 4, 5], axis=1).max() == 1
    np.testing.assert_allclose(rows.mean(axis=0), [1 / 8] * 4 + [1 / 2] + [1 / 4] * 2, atol=0.025)


@pytest.mark.parametrize(
    "keys",
    [
        {},
        *(
            pytest.param(keys, marks=pytest.mark.slow)
            for keys in ({"runtime.block_width": 2}, {"runtime.engine": "threads"})
        ),
    ],
)
def test_a_person_with_many_rows_moves_a_step_by_one_clip(keys):
    """The first person alone has a first feature, in each of 50 rows."""
    x, group = np.zeros((60, 2), "f4"), np.r_[np.zeros(50), 1:11]
    x[:50, 0], y = 100, np.r_[np.zeros(50, int), np.arange(10) % 2]
    data = fs.from_arrays(x, y, device=0 * y, group=group, test=(x, y))
    keys = keys | {"privacy.epsilon": 1e9, "privacy.noise": 1e-3, "local.batch_size": 20, "local.steps": 1}
    result = train(EXAMPLE | keys | {"method.name": "fedavg", "stop.updates": 1, "local.learning_rate": 1}, data=data)
    assert result.by_device[0]["examples"] == 11
    assert np.linalg.norm(result.params["Dense_0"]["kernel"][0]) == pytest.approx(1 / 20, rel=0.02)


def test_shares_follow_the_noised_counts():
    data = experiment(EXAMPLE).federation.data
    assert data.public_sizes.tolist() != data.sizes.tolist()
    assert data.shares() == pytest.approx(data.disclosed_sizes / data.disclosed_sizes.sum())


@pytest.mark.parametrize("clip", [1e-6, 1.0])
@pytest.mark.slow
def test_a_rounded_update_stays_within_its_clip(clip):
    keys = {"privacy.level": "device", "privacy.epsilon": 8, "privacy.secure_sum": 2, "privacy.clip": clip}
    ready = experiment(keys | {"method.name": "fedavg", "model.name": "mlp"})
    task = ready.task
    update, fixed = (
        jax.tree.map(jnp.ones_like, task.start.params),
        fixed_point(ready.config, task.pace, task.start.params, task.objective.encoding.rules),
    )
    for share in (0.5, 1e-3, 1e-6):
        summand, _ = task.method.receive(update, None, Receipt(jnp.float32(share), share, 0, 0, 5))
        summed, _ = fixed.decode(fixed.encode(summand, jax.random.key(0)))
        length = np.linalg.norm(np.concatenate([*map(np.ravel, jax.tree.leaves(summed))]).astype(float))
        assert length <= share * clip and (share < 0.1 or length > 0.999 * share * clip)


def test_values_beyond_the_default_range_stop_the_run():
    data = fs.from_arrays(BLOBS["x"], 5000.5 * BLOBS["x"][:, 0], device=BLOBS["device"])
    with pytest.raises(fs.RunError, match=r"privacy\.secure_range"):
        train({"privacy.secure_sum": 2, "method.name": "fedavg"}, data=data)
