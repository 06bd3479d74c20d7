"""What steering does for a user. `tests/methods/test_rules.py` checks its arithmetic against NumPy."""

import json

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fedjax_ssp as fs
from fedjax_ssp.run.advice import warnings_after
from fedjax_ssp.setup.experiment import prepare
from fedjax_ssp.setup.user_code import UserCode
from tests.helpers import DATA, assert_close, assert_same_run, configure, events, experiment, train

PLUS = {"method.name": "nowait_plus"}
STEERED = {"method.steer": True}
PRIVATE = {"privacy.level": "example", "privacy.epsilon": 8}
ROWS = 40


def line(scales):
    """A linear regression with a device for each scale of the inputs. Least squares leaves a loss of about 0.01."""
    rng = np.random.default_rng(0)
    device = np.repeat(np.arange(len(scales)), ROWS)
    x = (rng.normal(size=(len(device), 3)) * np.array(scales)[device, None]).astype("f4")
    y = x @ np.array([1.0, -2.0, 0.5]) / np.median(scales)
    y = (y + 0.1 * y.std() * rng.normal(size=len(y))).astype("f4")
    residual = np.linalg.lstsq(np.c_[x, np.ones(len(x))], y)[1][0] / len(y)
    return fs.from_arrays(x, y, device=device, test=(x, y)), residual


@pytest.mark.parametrize(
    ("keys", "own", "expected"),
    [
        (PLUS, {}, (True, "auto")),
        (PLUS | {"local.learning_rate": 0.1}, {}, (True, 0.1)),
        (PLUS, {"optimizer": optax.adam}, (True, "auto")),
        ({"method.name": "diloco"} | STEERED, {}, (True, "auto")),
        # These may only be lowered.
        (PLUS | {"local.schedule": "constant"}, {}, (True, 0.1)),
        (PLUS, {"params": {"Dense_0": {"kernel": np.ones((4, 3)), "bias": np.ones(3)}}}, (True, 0.1)),
        # Steering is off, or gives way.
        ({"method.name": "fedavg", "local.learning_rate": "auto"}, {}, (False, 0.1)),
        ({"method.name": "diloco", "local.learning_rate": "auto"}, {}, (False, 0.001)),
        (PLUS | PRIVATE | {"local.learning_rate": "auto"}, {}, (False, 0.1)),
        (PLUS | {"privacy.secure_sum": 3}, {}, (False, 0.1)),
    ],
)
def test_when_the_rate_is_searched_for(keys, own, expected):
    config = experiment(keys, **own).config
    assert (config.method.steer, config.local.learning_rate) == expected


@pytest.mark.parametrize(
    ("keys", "own", "rate"),
    [
        ({}, {}, 0.1),
        ({"local.optimizer_options": {"momentum": 0.9}}, {}, 0.01),
        ({"local.optimizer": "adam"}, {}, 0.001),
        ({}, {"optimizer": optax.lion}, 0.001),
        ({}, {"optimizer": lambda rate: optax.chain(optax.clip_by_global_norm(1), optax.sgd(rate, 0.5))}, 0.05),
    ],
)
def test_the_search_starts_at_a_rate_that_suits_the_optimiser(keys, own, rate):
    task = experiment(PLUS | keys, **own).task
    assert task.local.rate(task.numbers, 0) == pytest.approx(rate, rel=1e-3)


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        (PRIVATE, "would spend the budget"),
        (PRIVATE | {"privacy.level": "device", "method.name": "fedavg"}, "privacy.level = device"),
        ({"privacy.secure_sum": 3}, "privacy.secure_sum hides it"),
    ],
)
def test_steering_that_is_asked_for_is_refused_by_name(keys, reason):
    with pytest.raises(fs.InputError, match=f"method.steer: .*{reason}"):
        prepare(fs.load_config(None, STEERED | keys), DATA, UserCode())


RAW = PLUS | {"data.standardise": False, "local.batch_size": 8, "stop.time": 60, "eval.every": 20}


@pytest.mark.parametrize("engine", ["simulator", pytest.param("threads", marks=pytest.mark.slow)])
def test_unscaled_inputs_reach_least_squares_with_no_rate_given(engine):
    data, least = line([300] * 5)
    real = {"fleet.slowest_step_seconds": 0.002, "fleet.latency_seconds": 0, "stop.time": None, "stop.updates": 500}
    result = train(RAW | {"runtime.engine": engine} | (real if engine == "threads" else {}), data=data)
    assert result.summary["loss"] < 1.2 * least
    assert result.summary["learning_rate"] < 2 / 300**2  # above this, gradient descent is unstable
    assert result.summary["overshot_updates"] > 0 == result.summary["refused_updates"]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["alarm", "calm"])
@pytest.mark.parametrize("rate", ["auto", 10.0])
def test_a_fifth_of_the_devices_that_lie_neither_stall_nor_derail_a_run(kind, rate):
    data, least = line([1] * 10)
    keys = RAW | {"local.learning_rate": rate, "faults.devices": ["0", "1"], "faults.kind": kind}  # the fastest
    assert train(keys, data=data).summary["loss"] < 1.2 * least


@pytest.mark.slow
def test_a_device_that_alone_needs_a_lower_rate_still_counts(tmp_path):
    data, _ = line([1, 1, 1, 1, 30])
    train(RAW, tmp_path, data=data)
    overshot, arrived = (
        [one for one in events(tmp_path, kind) if one["device"] == "4"] for kind in ("overshot", "arrival")
    )
    assert 0 < len(overshot) < len(arrived) / 4


@pytest.mark.slow
def test_a_network_with_momentum_on_two_devices_converges():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(6000, 10))
    y = np.tanh(x @ rng.normal(size=(10, 16)) / 2) @ rng.normal(size=(16, 4))
    data = fs.from_arrays(x, y / y.std(0) + 0.3 * rng.normal(size=y.shape))
    local = {"batch_size": 16, "optimizer_options": {"momentum": 0.9}, "learning_rate": 0.3}
    config = fs.Config(data={"devices": 2}, model={"hidden": [64, 64]}, local=local, stop={"time": 20})
    assert fs.train(data=data, config=config).summary["loss"] < 0.16  # the noise alone gives 0.09
    with pytest.raises(fs.RunError, match="diverged"):
        fs.train(data=data, config=config.replace(method={"steer": False}))


@pytest.mark.parametrize(
    ("keys", "summary", "expected"),
    [
        ({}, {"overshot_updates": 21}, ["21 of 100 jobs overshot"]),
        ({}, {"overshot_updates": 20}, []),
        ({"data.standardise": True}, {"overshot_updates": 21}, []),
        ({"stop.patience": 5}, {"kept_updates": 45}, ["still falling at the limit of 50"]),
        ({"stop.patience": 5}, {"kept_updates": 44}, []),
        ({}, {"kept_updates": 50}, []),  # the user chose that limit
    ],
)
def test_the_advice_after_a_run(keys, summary, expected):
    summary = {"overshot_updates": 0, "stopped_by": "updates", "updates": 50} | summary
    found = list(warnings_after(fs.load_config(None, keys), summary, arrivals=100))
    assert all(part in text for part, text in zip(expected, found, strict=True))


def test_a_rate_that_is_lowered_is_announced_and_reported(tmp_path, caplog):
    config = fs.Config(model={"name": "linear"}, local={"learning_rate": 30}, stop={"time": 8})
    result = fs.train(data=DATA, config=config, out=tmp_path)
    rates = [row["learning_rate"] for row in result.metrics]
    assert rates[0] == 30 and rates[-1] < 3
    assert "method.steer has lowered the learning rate" in caplog.text
    assert f"{rates[-1]:.3g} at the end" in (tmp_path / "report.html").read_text(encoding="utf-8")


@pytest.mark.slow
def test_a_rate_that_suits_is_left_alone_and_follows_its_schedule(caplog):
    keys = {"method.name": "fedavg", "local.learning_rate": 0.01, "stop.time": None, "stop.updates": 30}
    keys |= {"local.schedule": "linear", "local.schedule_options": {"end_value": 0.0, "transition_steps": 40}}
    result = train(keys | STEERED)
    assert_close(result.params, train(keys).params, 1e-6)
    for row in result.metrics:
        assert row["learning_rate"] == pytest.approx(0.01 * (1 - row["updates"] / 40))
    assert "lowered" not in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", [optax.sgd(9.0), optax.inject_hyperparams(optax.sgd)], ids=["fixed", "injected"])
def test_an_optimiser_that_holds_its_rate_is_steered_like_any_other(optimizer):
    keys = STEERED | {"method.name": "fedavg", "local.learning_rate": 9, "local.keep_state": True}
    result = train(keys, optimizer=optimizer)
    assert result.summary["overshot_updates"] and result.metrics[0]["learning_rate"] == 9
    assert_close(result.params, train(keys).params, 1e-4)


class Normalised(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        return nn.Dense(3)(nn.Dropout(0.5, deterministic=not train)(nn.BatchNorm(not train)(100 + x)))


@pytest.mark.slow
def test_neither_dropout_nor_running_statistics_that_lag_pass_for_an_overshoot():
    result = train(PLUS | {"local.learning_rate": 1e-4}, model=Normalised())
    assert result.summary["overshot_updates"] == 0 < result.summary["updates"]


@pytest.mark.slow
def test_a_gradient_that_no_rate_mends_ends_the_run():
    def loss(outputs, labels):
        return 1 + jnp.sqrt(0 * outputs.sum(axis=-1))

    with pytest.raises(fs.RunError, match="non-finite"):
        train(PLUS | {"stop.time": 1e4}, loss=loss)


@pytest.mark.slow
def test_a_continued_run_that_was_not_steered_stays_so(tmp_path):
    def run(folder, keys):
        return fs.train(data=DATA, config=configure(PLUS | keys), out=tmp_path / folder)

    run("whole", {"method.steer": False})
    run("parts", {"method.steer": False, "stop.time": 2})
    manifest = json.loads((tmp_path / "parts/run.json").read_text())
    del manifest["keys"]["method.steer"]  # as in a release before the key
    (tmp_path / "parts/run.json").write_text(json.dumps(manifest))
    assert "learning_rate" not in run("parts", {}).metrics[-1]
    assert_same_run(tmp_path / "parts", tmp_path / "whole")
