"""The built-in ResNet's fast forms, against Flax's layer and against the whole batch."""

import flax.linen as nn
import jax
import numpy as np
import pytest

import fedjax_ssp as fs
from fedjax_ssp.core.variables import Batch
from fedjax_ssp.models import pieces, zoo
from tests.fixtures.language_samples import prepared
from tests.helpers import assert_close


def test_group_norm_has_the_weights_values_and_gradients_of_flax():
    rng = np.random.default_rng(0)
    x, along = 1 + rng.normal(size=(2, 3, 4, 5, 6)).astype("f4")
    shapes = jax.eval_shape(nn.GroupNorm(2).init, jax.random.key(0), x)
    params = jax.tree.map(lambda leaf: rng.normal(size=leaf.shape).astype("f4"), shapes)

    def with_gradients(layer):
        return jax.jit(jax.value_and_grad(lambda *inputs: (layer.apply(*inputs) * along).sum(), (0, 1)))(params, x)

    assert_close(with_gradients(zoo.GroupNorm(2)), with_gradients(nn.GroupNorm(2)), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("by", [0, 1], ids=["weights", "images"])
def test_a_batch_in_pieces_has_the_loss_and_gradient_of_the_whole(by, monkeypatch):
    monkeypatch.setattr(pieces, "_PIXELS_AT_ONCE", 3 * 64)
    x, y = np.random.default_rng(0).random((70, 8, 8, 1), "f4"), np.arange(70) % 3
    keys = {"model": {"name": "resnet", "depth": 8, "width": 4}, "data.augment": ["flip"], "data.devices": 2}
    task = prepared(keys, data=fs.from_arrays(x, y)).task
    batch, tuned = Batch(x[:7], y[:7], np.arange(7) != 1), task.objective.tuned_for("cpu")

    def losses(objective):
        def loss(params, x):
            return objective.training_loss(task.start._replace(params=params), batch._replace(x=x), jax.random.key(1))

        def both(params, x):
            return jax.value_and_grad(loss, by, has_aux=True)(params, x), objective.evaluation_loss(task.start, batch)

        return jax.jit(both)(task.start.params, batch.x)

    assert_close(losses(tuned), losses(task.objective), 1e-3)
    for objective, has_loop in ((tuned, True), (task.objective.tuned_for("gpu"), False)):
        assert ("scan" in str(jax.make_jaxpr(objective.evaluation_loss)(task.start, batch))) == has_loop
