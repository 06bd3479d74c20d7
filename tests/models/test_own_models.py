import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx

import fedjax_ssp as fs
from tests.helpers import BLOBS, as_data, assert_close, assert_same_run, blobs, events, experiment, train


class LinenNet(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        self.variable("flags", "mask", lambda: jnp.array([True, False]))
        calls = self.variable("flags", "calls", lambda: jnp.array(0))
        calls.value += train
        x = nn.Dense(8, param_dtype=jnp.bfloat16)(nn.BatchNorm(not train, momentum=0.5)(x))
        return nn.Dense(3)(nn.Dropout(0.3, deterministic=not train)(nn.relu(x)))


class NnxNet(nnx.Module):
    def __init__(self, rngs, rate=0.3):
        self.norm, self.dropout = nnx.BatchNorm(4, momentum=0.5, rngs=rngs), nnx.Dropout(rate, rngs=rngs)
        self.inner, self.head = nnx.Linear(4, 8, param_dtype=jnp.bfloat16, rngs=rngs), nnx.Linear(8, 3, rngs=rngs)

    def __call__(self, x):
        return self.head(self.dropout(nnx.relu(self.inner(self.norm(x)))))


@pytest.mark.slow
@pytest.mark.parametrize("make", [LinenNet, lambda: NnxNet(nnx.Rngs(0))], ids=["linen", "nnx"])
def test_a_model_with_state_trains_resumes_and_keeps_its_types(make, tmp_path):
    result = train(out=tmp_path / "whole", model=make())
    for stop in (2.3, 5):
        train({"stop.time": stop}, tmp_path / "parts", model=make())
    assert_same_run(tmp_path / "parts", tmp_path / "whole", make())
    assert_close(result.model.variables, train({"runtime.executor": "serial"}, model=make()).model.variables, 0.02)
    variables = fs.load_model(tmp_path / "whole", make()).variables
    types = {leaf.dtype.name for leaf in jax.tree.leaves(variables)}
    assert types == {"float32", "bfloat16"} | ({"bool", "int32"} if "flags" in variables else set())
    assert (result.model.predict(BLOBS["x"]) == BLOBS["y"]).mean() > 0.5


@pytest.mark.slow
def test_a_module_with_other_weights_or_code_does_not_continue_a_run(tmp_path):
    def linen(activation):
        return nn.Sequential([nn.Dense(5), activation, nn.Dense(3)])

    keys = {"method.name": "asp", "stop.time": 0.01}
    pairs = [[nnx.Linear(4, 3, rngs=nnx.Rngs(seed)) for seed in (0, 1)], [linen(nn.relu), linen(nn.tanh)]]
    for number, (first, other) in enumerate(pairs):
        train(keys, tmp_path / str(number), model=first)
        with pytest.raises(fs.InputError, match="model differs"):
            train(keys, tmp_path / str(number), model=other)


def test_a_model_trained_on_whole_numbers_takes_fractions():
    x = np.arange(40) % 4
    keys = {"data.devices": 2, "data.task": "regression", "stop.time": 30}
    model = train(keys, data=fs.from_arrays(x, 1.5 * x)).model
    assert model.predict([2.0, 2.5]) == pytest.approx([3, 3.75], abs=0.02)


@pytest.mark.slow
@pytest.mark.usefixtures("any_finite_loss")
def test_statistics_are_a_weighted_mean_whatever_the_server_optimiser():
    arrays, keys = blobs([3, 5]), {"local.batch_size": 8, "local.steps": 1, "stop.updates": 2, "method.name": "fedavg"}
    keys |= {"method.server_optimizer": "adam", "method.server_learning_rate": 50}
    stats = train(keys, data=as_data(arrays), model=LinenNet()).model.variables["batch_stats"]["BatchNorm_0"]
    parts = np.split(arrays["x"], [3])
    variance = 0.5 + 0.5 * (3 * parts[0].var(axis=0) + 5 * parts[1].var(axis=0)) / 8
    assert_close(stats, {"mean": 0.5 * arrays["x"].mean(axis=0), "var": variance})


@pytest.mark.slow
def test_losses_are_compared_in_evaluation_mode(tmp_path):
    train({"method.extra_scale": 0}, tmp_path, model=NnxNet(nnx.Rngs(0), rate=0.9))
    comparisons = events(tmp_path, "comparison")
    assert comparisons and all(line["loss_copy"] == pytest.approx(line["loss_latest"]) for line in comparisons)
    assert max(line["loss_latest"] for line in comparisons) < 20


class LinenMask(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        return nn.Dropout(0.5, deterministic=not train)(
            self.param("w", nn.initializers.zeros, 400)[None] + 0 * x[:, :1]
        )


class NnxMask(nnx.Module):
    def __init__(self):
        self.w, self.dropout = nnx.Param(jnp.zeros(400)), nnx.Dropout(0.5, rngs=nnx.Rngs(0))

    def __call__(self, x):
        return self.dropout(self.w[None] + 0 * x[:, :1])


@pytest.mark.slow
@pytest.mark.parametrize("make", [LinenMask, NnxMask])
def test_dropout_differs_by_device_iteration_and_step(make):
    keys = {
        "method.name": "fedavg",
        "local.steps": 2,
        "local.batch_size": 1,
        "local.learning_rate": 1,
        "stop.updates": 4,
    }
    result = train(keys, data=as_data(blobs([1, 1])), model=make(), loss=lambda outputs, _: -outputs.sum())
    # Each weight counts the masks, of eight, that kept it. Independent ones give a binomial variance.
    assert (result.params["w"].mean(), result.params["w"].var()) == pytest.approx((4, 2), abs=0.45)


@pytest.mark.slow
def test_given_parameters_are_the_start_and_frozen_ones_stay(tmp_path):
    keys = {"model.name": "mlp", "model.hidden": [5]}
    first = train(keys, tmp_path)
    from_folder = train(
        keys | {"model.start_from": str(tmp_path), "model.frozen": ["Dense_0"], "local.weight_decay": 0.1}
    )
    from_python = train(keys, params=first.params)
    assert from_folder.metrics[0]["loss"] == from_python.metrics[0]["loss"] == pytest.approx(first.summary["loss"])
    assert_close(from_folder.params["Dense_0"], first.params["Dense_0"], tolerance=0)
    assert not np.allclose(from_folder.params["Dense_1"]["bias"], first.params["Dense_1"]["bias"])


@pytest.mark.slow
def test_regression_with_a_loss_a_metric_and_an_optimiser_of_ones_own():
    data = fs.from_arrays(BLOBS["x"], BLOBS["x"] @ [1, -2, 0, 0.5] + 3)
    own = {
        "loss": lambda outputs, y: optax.huber_loss(outputs[:, 0], y).mean(),
        "metrics": {"error": lambda outputs, y: jnp.abs(outputs[:, 0] - y)},
        "optimizer": optax.sgd(0.05, momentum=0.5),
    }
    result = train({"data.devices": 3, "stop.time": 60}, data=data, **own)
    assert result.summary["accuracy"] is None and result.metrics[-1]["error"] < 0.05
    assert result.model.predict([[1, 1, 1, 2]]) == pytest.approx(3, abs=0.1)


@pytest.mark.slow
def test_augmentation_touches_training_alone():
    keys = {"method.name": "fedavg"}
    mirrored = train(keys, augment=lambda key, example: -example)
    assert_close(mirrored.params["Dense_0"]["kernel"], -train(keys).params["Dense_0"]["kernel"])
    assert mirrored.summary["accuracy"] < 0.3


def test_orbax_alone_reads_the_model(tmp_path):
    result = train(out=tmp_path)
    assert_close(ocp.StandardCheckpointer().restore(tmp_path / "model")["params"], result.params, tolerance=0)


@pytest.mark.parametrize(
    ("own", "message"),
    [
        ({"model": nnx.Linear(7, 3, rngs=nnx.Rngs(0))}, r"does not take examples of shape \(4,\)"),
        ({"model": nn.Dense(2)}, r"output has shape \(2,\), but the data's classes need \(3,\)"),
        ({"model": "mlp"}, "expected a Flax"),
        ({"params": {"Dense_0": {"bias": np.zeros(9)}}}, "Dense_0/bias has shape"),
        ({"loss": lambda outputs: outputs}, "the loss"),
        ({"loss": optax.softmax_cross_entropy}, "class indices, not one-hot"),
    ],
)
def test_a_model_that_does_not_fit_is_refused(own, message):
    with pytest.raises(fs.InputError, match=message):
        train(**own)


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys",
    [
        {"model.name": "lenet", "local.optimizer": "adam", "local.learning_rate": 0.003},
        {"model.name": "resnet", "model.depth": 8, "model.width": 8, "model.norm": "batch"},
        {"model.name": "resnet", "model.depth": 8, "model.width": 8, "data.standardise": True},
    ],
)
@pytest.mark.usefixtures("one_accelerator")
def test_the_image_models_learn_digits(keys):
    keys = keys | {"data.devices": 2, "local.batch_size": 32, "stop.time": 40, "eval.every": 40}
    assert train(keys, data=None).summary["accuracy"] > 0.8


def test_lenet_has_its_usual_size():
    images = fs.from_arrays(np.zeros((40, 28, 28), np.uint8), np.arange(40) % 10)
    assert experiment({"model.name": "lenet"}, images).workload.message_bytes.upload == 4 * 44_426
