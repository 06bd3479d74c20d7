"""Transforms from outside the package. The manual's is served in `sites/test_device_state.py`."""

import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest

import fedjax_ssp as fs
from tests import reference
from tests.helpers import BLOBS, SIZES, assert_close, assert_same_run, code_blocks, experiment, manual_examples, train


def on(name, *transforms):
    return lambda config: fs.chain(fs.get_method(name, config), *transforms)


def test_the_manuals_transform_is_short_keeps_a_state_on_each_device_and_resumes(tmp_path):
    assert len(code_blocks("docs/how-to/new-method.md")[2][1].splitlines()) < 30
    keys, method = {"local.steps": 1, "local.batch_size": 32, "stop.updates": 15}, manual_examples()["smoothed_fedavg"]
    result = train(keys, tmp_path / "whole", method=method)
    w, averages = np.zeros((5, 3)), np.zeros((5, 5, 3))
    for _ in range(3):
        rows = [BLOBS["device"] == device for device in range(5)]
        averages = (averages + [-0.1 * reference.gradient(w, BLOBS["x"][own], BLOBS["y"][own]) for own in rows]) / 2
        w = w + np.average(averages, axis=0, weights=SIZES)
    assert_close(result.params["Dense_0"], {"kernel": w[:-1], "bias": w[-1]})
    for stop in (0.4, 5):
        train(keys | {"stop.time": stop}, tmp_path / "parts", method=method)
    assert_same_run(tmp_path / "parts", tmp_path / "whole")


@pytest.mark.slow
def test_transforms_run_in_order_on_the_device_and_then_on_the_server():
    def sending(name, change):
        return fs.Transform(name, on_send=lambda update, state, _: (change(update), state))

    ones, twice = sending("ones", optax.tree.ones_like), sending("twice", lambda update: optax.tree.scale(2, update))
    counting = fs.Transform(
        "counting",
        init_server=lambda model, devices: jnp.zeros(devices),
        measure=lambda change: change["Dense_0"]["bias"][0],
        weigh=lambda counts, size, arriving: (size / (counts[arriving.sender] + 1), counts.at[arriving.sender].add(1)),
    )
    result = train({"stop.updates": 10}, accelerators=4, method=on("fedavg", counting, ones, twice))
    assert_close(result.params["Dense_0"]["bias"], np.full(3, 2 * 2 / 1 + 2 * 2 / 2))


@pytest.mark.parametrize(
    ("transforms", "keys", "message"),
    [
        ([fs.Transform("mine", needs=["groups"])], {}, "mine needs rounds or a buffer, but your method has neither"),
        ([fs.Transform("mine", weigh=min)], {"privacy.secure_sum": 2}, r"mine needs each .* privacy\.secure_sum hides"),
        ([fs.Transform("mine", rules_out={"single updates": "I say so"})], {"method.clip": 1}, "clip: .* I say so"),
        ([fs.Transform("mine", needs=["group"])], {}, "Did you mean groups"),
        ([fs.Transform("mine")] * 2, {}, "two transforms are called 'mine'"),
        ([min], {}, r"expected a fedjax_ssp\.Transform"),
        (
            [fs.Transform("mine", init_device=lambda _: 0.0, on_send=lambda w, *_: (w, jnp.ones(2)))],
            {},
            "must have shape",
        ),
    ],
)
def test_a_transform_that_does_not_fit_is_refused_by_name(transforms, keys, message):
    with pytest.raises(fs.InputError, match=message):
        experiment(keys, method=on("asp", *transforms))


def test_a_transform_of_examples_is_given_a_feature_for_each_category():
    rng = np.random.default_rng(0)
    ward = rng.choice(["eye", "heart", "lung"], 90)
    frame = pd.DataFrame({"age": rng.normal(size=90), "ward": ward, "label": np.where(ward == "eye", "a", "b")})
    hiding = fs.Transform("no heart", on_example=lambda x, y, device: (x * jnp.array([1, 1, 0, 1]), y))

    def kernel(updates):
        keys = {"model.name": "linear", "data.devices": 2, "stop.updates": updates}
        model = fs.train(
            data=fs.from_frame(frame), config=fs.load_config(None, keys), method=on("fedavg", hiding)
        ).model
        return model.params["Dense_0"]["kernel"]

    assert (kernel(2) != kernel(6)).any(axis=1).tolist() == [True, True, False, True]
