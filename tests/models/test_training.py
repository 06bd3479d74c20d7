"""Optimisers mean what they do in optax, frozen parts stay, and a guard guards."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import fedjax_ssp as fs
from fedjax_ssp.cli import main
from fedjax_ssp.cli.out_folder import run_folder
from fedjax_ssp.transforms import eden
from tests.helpers import BLOBS, DATA, assert_close, configure, experiment, run_command, train


@pytest.mark.parametrize(
    ("keys", "optimizer", "cause"),
    [
        ({"local.learning_rate": 0.5}, optax.sgd(0.01), r"local\.learning_rate: would have no effect"),
        ({"local.schedule": "constant"}, optax.sgd(0.1), r"local\.schedule: would have no effect"),
        ({"local.optimizer": "adam"}, optax.sgd, r"local\.optimizer: would have no effect"),
        ({}, optax.sgd(optax.cosine_decay_schedule(0.1, 100)), "would start again in every job"),
        ({}, optax.MultiSteps(optax.sgd(0.1), 4), "makes no update in a job of 3 steps"),
        ({"local.weight_decay": 0.1}, optax.adamw(0.1), "decays the weights itself"),
    ],
)
def test_an_optimiser_that_would_be_misused_is_refused(keys, optimizer, cause):
    with pytest.raises(fs.InputError, match=cause):
        experiment(keys, optimizer=optimizer)


@pytest.mark.parametrize(
    ("keys", "own", "expected"),
    [
        ({"local.optimizer": "adamw"}, None, optax.adamw(0.1, weight_decay=0.3)),
        ({}, optax.adamw, optax.adamw(0.1, weight_decay=0.3)),
        ({}, None, optax.chain(optax.add_decayed_weights(0.3), optax.sgd(0.1))),
        ({"local.optimizer": "muon"}, None, optax.contrib.muon(0.1, weight_decay=0.3)),
    ],
)
def test_weight_decay_is_the_optimisers_own(keys, own, expected):
    task = experiment(keys | {"local.weight_decay": 0.3}, optimizer=own).task
    params, gradient = {"w": jnp.array([[1.0, -2], [3, 4]])}, {"w": jnp.array([[0.5, 0.1], [-1, 2]])}
    ours = task.local.optimizer(task.numbers, 0, 0)
    assert_close(*(one.update(gradient, one.init(params), params)[0] for one in (ours, expected)))


def test_steps_that_add_up_within_a_job_train():
    assert train(optimizer=optax.MultiSteps(optax.sgd(0.3), 3)).summary["loss"] < 1


class LinenNet(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        return nn.Dense(3)(nn.BatchNorm(name="last")(nn.BatchNorm(name="first")(x, not train), not train))


class NnxNet(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.first, self.last = nnx.BatchNorm(4, rngs=rngs), nnx.BatchNorm(4, rngs=rngs)
        self.head = nnx.Linear(4, 3, rngs=rngs)

    def __call__(self, x):
        return self.head(self.last(self.first(x)))


@pytest.mark.parametrize("module", [LinenNet(), pytest.param(NnxNet(), marks=pytest.mark.slow)], ids=["linen", "nnx"])
@pytest.mark.slow
def test_a_frozen_layers_statistics_stay_are_used_and_do_not_travel(module, tmp_path):
    data = fs.from_arrays(BLOBS["x"] + 5, BLOBS["y"])
    keys = {"model.frozen": ["first"], "data.devices": 2, "local.learning_rate": 0.01}
    result = train(keys, tmp_path, data=data, model=module)
    stats = fs.load_model(tmp_path, module).variables["batch_stats"]
    assert not stats["first"]["mean"].any() and (stats["first"]["var"] == 1).all()
    assert stats["last"]["mean"].min() > 0.5  # it would be 0 if the first layer took the batch's own mean off
    assert result.summary["bytes_up"] == result.summary["updates"] * 4 * (15 + 8 + 8)


def test_a_sown_loss_is_not_dropped():
    class Sowing(nn.Module):
        @nn.compact
        def __call__(self, x):
            self.sow("losses", "balance", x.sum())
            return nn.Dense(3)(x)

    with pytest.raises(fs.InputError, match="sows in 'losses'"):
        experiment(model=Sowing())


@pytest.mark.parametrize("aggregator", ["median", "trimmed_mean"])
def test_a_robust_mean_of_two_is_refused(aggregator):
    with pytest.raises(fs.InputError, match="guards against nothing"):
        experiment({"method.name": "fedbuff", "method.buffer": 2, "method.aggregator": aggregator})


def test_a_jitted_send_is_the_same_method_and_the_record_names_it(tmp_path):
    def plain(config):
        return fs.Method(fs.Pace(1, max_extra_steps=200, judge="device"), send=lambda work, memory: work.delta)

    def jitted(config):
        return plain(config)._replace(send=jax.jit(plain(config).send))

    result = train(out=tmp_path, method=jitted)
    assert_close(result.params, train({"method.threshold": 1}).params)
    assert result.summary["replacements"] and result.summary["method"].endswith(":jitted")
    assert fs.load_config(tmp_path / "config.toml").method.name == result.summary["method"]


@pytest.mark.parametrize("entries", [[3, 1], [1, 1, 1], [5, -2, 1, 1]])
def test_eden_is_unbiased_on_a_sparse_update(entries):
    vector = jnp.zeros(256).at[jnp.arange(len(entries)) * 3].set(jnp.array(entries, float))
    seeds = jax.random.bits(jax.random.key(0), (20_000,), jnp.uint32)
    mean = jax.jit(jax.vmap(lambda seed: eden.decode(eden.encode(vector, 1, seed), 256)))(seeds).mean(axis=0)
    assert jnp.linalg.norm(mean - vector) < 0.015 * jnp.linalg.norm(vector)


@pytest.mark.slow
def test_the_default_run_works_in_64_bits(tmp_path):
    assert "Accuracy" in run_command("train", "--stop.updates", 60, "--out", tmp_path, JAX_ENABLE_X64="1").stdout


def test_a_lack_of_memory_gets_a_short_message(monkeypatch, tmp_path, capsys):
    def exhausted(*_):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory allocating 9e9 bytes")

    monkeypatch.setattr("fedjax_ssp.api.train_until_stop", exhausted)
    with pytest.raises(fs.RunError, match=r"out of memory\. Lower local\.micro_batch"):
        train()
    monkeypatch.setattr("fedjax_ssp.api.prepare", lambda *_, **__: exhausted())
    assert main(["train", "--out", str(tmp_path)]) == 1 and "out of memory" in capsys.readouterr().err


def test_runs_that_begin_in_one_second_get_a_folder_each(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("time.strftime", lambda _: "now")
    with run_folder(None) as first, run_folder(None) as second:
        assert (first.name, second.name) == ("now", "now-2")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "call",
    [
        lambda: fs.train(None, DATA, configure(), out=3),
        lambda: fs.train(None, DATA, configure(), loss="mse"),
        lambda: fs.train(None, DATA, configure(), metrics=[len]),
        lambda: fs.compare(None, DATA, configure(), seeds=3),
        lambda: fs.plan(None, DATA, configure(), thresholds=["a"]),
        lambda: fs.load_model(None),
        lambda: fs.load_config({"seed": 1}),
        lambda: fs.load_data("rows.csv"),
        lambda: fs.from_arrays(None, np.ones(2)),
        lambda: fs.Config("run.toml"),
    ],
)
def test_a_wrong_type_is_an_input_error(call):
    with pytest.raises(fs.InputError):
        call()


@pytest.mark.parametrize(
    ("key", "near"),
    [
        ("data.banana", ""),
        ("model.dropout", ""),
        ("method.treshold", "method.threshold"),
        ("data.label", "data.label_column"),
    ],
)
def test_only_a_near_key_is_offered(key, near):
    with pytest.raises(fs.InputError) as caught:
        fs.load_config(None, {key: 1})
    assert str(caught.value).partition("Did you mean ")[2].rstrip("?") == near
