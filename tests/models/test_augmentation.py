"""Labels that belong to pixels move with them. Each mask here equals its image, so their difference must stay zero."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fedjax_ssp as fs
from fedjax_ssp.core.variables import Batch
from tests.helpers import experiment, train

IMAGES = np.random.default_rng(0).uniform(1, 2, (24, 6, 6, 1)).astype("f4")
KEYS = {"data.devices": 2, "data.task": "regression", "data.augment": ["crop", "flip"], "method.name": "fedavg"}


class Scaled(nn.Module):
    """At its first weight, it returns the image."""

    @nn.compact
    def __call__(self, x):
        return x * self.param("factor", nn.initializers.ones, ())


class Paired(nn.Module):
    @nn.compact
    def __call__(self, x):
        return x, jnp.ones_like(x) * self.param("factor", nn.initializers.ones, ())


def data_with(labels):
    return fs.from_arrays(IMAGES, labels)


def training_loss(keys, labels, **own):
    run = experiment(KEYS | keys, data_with(labels), model=Scaled(), **own)
    batch = Batch(run.federation.data.x, run.federation.data.y, np.ones(len(IMAGES), bool))
    return float(jax.jit(run.task.objective.training_loss)(run.task.start, batch, jax.random.key(0))[0])


def test_a_mask_among_several_labels_moves_and_the_others_stay():
    def loss(outputs, labels):
        return jnp.abs(outputs[..., 0] - labels["mask"]).sum() + jnp.abs(labels["kind"] - jnp.arange(3)).sum()

    labels = {"mask": IMAGES[..., 0], "kind": np.tile(np.arange(3), (len(IMAGES), 1))}
    assert training_loss({}, labels, loss=loss) == 0
    # The images do move, and their padding holds no zeros that a mask would need labels for.
    assert training_loss({}, IMAGES, loss=lambda outputs, _: outputs[:, 0, 0]) != pytest.approx(IMAGES[:, 0, 0].mean())
    assert training_loss({}, IMAGES, loss=lambda outputs, _: outputs < 1) == 0


def test_an_own_function_is_given_the_label_if_it_takes_one():
    def upside_down(key, image, mask):
        return image[::-1], mask[::-1] + 2

    assert training_loss({"data.augment": []}, IMAGES, augment=upside_down) == pytest.approx(4)


@pytest.mark.parametrize(
    ("labels", "own", "message"),
    [
        (IMAGES[:, ::2, ::2], None, r"cannot move labels of shape \(3, 3, 1\)"),
        (IMAGES.reshape(-1, 36), None, r"cannot move labels of shape \(36,\)"),
        (IMAGES, lambda key, image: image[::-1], "but not its mask"),
        (IMAGES, lambda key, image, mask: image, "must return the pair"),
    ],
)
def test_labels_that_would_be_left_behind_are_refused(labels, own, message):
    with pytest.raises(fs.InputError, match=message):
        experiment(KEYS, data_with(labels), model=Scaled(), augment=own)


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"runtime.block_width": 2, "local.micro_batch": 2},
        {"runtime.accelerators_per_device": 2},
        {"runtime.engine": "threads", "fleet.slowest_step_seconds": 0.01},
        {"privacy.level": "example", "privacy.epsilon": 8},
    ],
    ids=["mesh", "lanes", "serial", "threads", "private"],
)
def test_masks_move_with_their_images_in_every_executor(keys):
    """The loss has a gradient only if a mask differs from its image, so all else that moves the weight is noise."""

    def factor_after_training(loss):
        settings = KEYS | {"stop.updates": 4, "local.batch_size": 4} | keys
        return train(settings, data=data_with(IMAGES), model=Paired(), loss=loss).params["factor"]

    expected = factor_after_training(lambda outputs, masks: 0 * outputs[1]) if "privacy.level" in keys else 1
    assert factor_after_training(lambda outputs, masks: jnp.abs(outputs[0] - masks) * outputs[1]) == expected
