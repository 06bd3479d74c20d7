"""A figure is right or is refused, whatever the model and its metrics are like."""

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from sklearn.metrics import roc_auc_score

import fedjax_ssp as fs
from tests.helpers import experiment, train

X = np.random.default_rng(0).normal(size=(120, 4)).astype("f4")
Y = (X[:, 0] + X[:, 1] > 0).astype(int)
BINARY = fs.from_arrays(X, Y, test=(X, Y))
KEYS = {"data.devices": 2, "method.name": "asp"}


def on_probability(p, y):
    p = jnp.clip(p[:, 0], 1e-6, 1 - 1e-6)
    return -(y * jnp.log(p) + (1 - y) * jnp.log(1 - p))


def test_a_sigmoid_output_is_read_as_a_probability(tmp_path):
    module = nn.Sequential([nn.Dense(1), nn.sigmoid])
    result = train(KEYS, tmp_path, data=BINARY, model=module, loss=on_probability)
    predicted = result.model.outputs(X)[:, 0] > 0.5
    assert result.summary["accuracy"] == pytest.approx((predicted == Y).mean()) and result.summary["accuracy"] > 0.9
    assert (fs.load_model(tmp_path, module).predict(X) == predicted).all()


@pytest.mark.parametrize(
    ("loss", "cutoff"),
    [
        (lambda o, y: optax.sigmoid_binary_cross_entropy(o[:, 0], y) * (1 + 9 * y), 0),
        (lambda o, y: optax.hinge_loss(o[:, 0], 2 * y - 1), 0),
        (lambda o, y: (o[:, 0] - y) ** 2, 0.5),
        (lambda o, y: -jnp.log(jnp.where(y, o[:, 0], 1 - o[:, 0])), 0.5),
    ],
)
def test_the_loss_tells_a_logit_from_a_probability(loss, cutoff):
    assert experiment(KEYS, BINARY, model=nn.Dense(1), loss=loss).task.objective.encoding.labels.cutoff == cutoff


def test_a_metric_that_is_no_mean_sees_the_whole_test_set():
    def pairwise_auc(outputs, y):
        score = outputs[:, 1] - outputs[:, 0]
        return jnp.sum((score[:, None] > score) * y[:, None] * (1 - y)) / jnp.maximum(y.sum() * (1 - y).sum(), 1)

    metrics = {"pairs": pairwise_auc, "theirs": lambda outputs, y: roc_auc_score(y, outputs[:, 1] - outputs[:, 0])}
    result = train(KEYS, data=BINARY, metrics=metrics)
    expected = roc_auc_score(Y, np.diff(result.model.outputs(X))[:, 0])
    assert (result.summary["pairs"], result.summary["theirs"]) == pytest.approx((expected, expected)) and expected > 0.9


def test_a_mean_stays_a_mean_and_a_root_of_one_is_taken_once():
    metrics = {"mae": lambda o, y: jnp.abs(o - y).mean(), "rmse": lambda o, y: jnp.sqrt(((o[:, 0] - y) ** 2).mean())}
    y = X[:, 0] ** 2
    result = train(KEYS, data=fs.from_arrays(X, y, test=(X, y)), metrics=metrics)
    errors = result.model.predict(X) - y
    assert (result.summary["mae"], result.summary["rmse"]) == pytest.approx(
        (abs(errors).mean(), np.sqrt((errors**2).mean())), 1e-5
    )


def test_a_vector_metric_is_refused():
    with pytest.raises(fs.InputError, match=r"by_class returns shape \(2,\)"):
        experiment(KEYS, BINARY, metrics={"by_class": lambda outputs, y: outputs.mean(axis=0)})


class TwoHeads(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(1)(x), nn.Dense(2)(x)


def test_several_outputs_keep_their_axes_and_give_no_accuracy(caplog):
    result = train(KEYS, data=BINARY, model=TwoHeads(), loss=lambda o, y: (o[0][:, 0] - y) ** 2 + o[1][:, 0] ** 2)
    assert result.summary["accuracy"] is None and "there is no accuracy" in caplog.text
    assert [part.shape for part in result.model.predict(np.resize(X, (300, 4)))] == [(300, 1), (300, 2)]


class LinenSows(nn.Module):
    @nn.compact
    def __call__(self, x):
        self.sow("records", "activity", jnp.mean(x**2))
        return nn.Dense(2)(x)


class NnxSows(nnx.Module):
    def __init__(self):
        self.layer = nnx.Linear(4, 2, rngs=nnx.Rngs(0))

    def __call__(self, x):
        self.sow(nnx.Intermediate, "input", x)
        return self.layer(x)


@pytest.mark.slow
def test_modules_that_sow_train():
    used_before = NnxSows()
    used_before(X[:2])
    for module in (LinenSows(), used_before):
        assert train(KEYS, data=BINARY, model=module).summary["accuracy"] > 0.9
    assert experiment(KEYS, BINARY, model=NnxSows()).task.start.stats == {}
