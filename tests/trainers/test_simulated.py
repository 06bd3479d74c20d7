"""The user's own trainers in the simulator, against their plain loop and against the same model in Flax."""

import csv
import itertools
import json
import threading

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors

import fedjax_ssp as fs
from fedjax_ssp.cli import main
from fedjax_ssp.config import KEYS, flatten
from fedjax_ssp.methods import METHODS
from fedjax_ssp.setup.experiment import prepare
from fedjax_ssp.setup.user_code import UserCode
from tests.helpers import flags
from tests.rules.other_values import OTHER_VALUES
from tests.trainers.linear import FIRST, OUTPUTS, Bare, Linear, make, rows

ROUNDS = {"method.name": "fedavg", "stop.updates": 12}


def train(trainers, keys=(), **options):
    return fs.train(trainers=trainers, config=fs.load_config(None, ROUNDS | dict(keys)), **options)


def assert_same(weights, expected, tolerance=0.0):
    assert weights.keys() == expected.keys()
    for name, array in expected.items():
        np.testing.assert_allclose(weights[name], array, rtol=0, atol=tolerance, err_msg=name, strict=True)


def test_one_device_under_fedavg_is_the_trainers_own_loop():
    plain = Linear(momentum=0.9, batch=4)
    plain.train(12 * 5)
    assert_same(train([Linear(momentum=0.9, batch=4)]).weights, plain.weights, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys",
    [
        {"method.name": "nowait_plus"},
        {"method.name": "nowait_ssp", "method.overlap": 0.5, "fleet.latency_seconds": 0.1},
    ],
    ids=["default", "saved up and overlapped"],
)
def test_the_same_model_in_flax_gives_the_same_run(keys):
    trainers = [Linear(device, rate=0.3) for device in range(3)]
    keys = keys | {"local.batch_size": 40, "fleet.spread": 4}  # each batch has all of a device's rows
    x, y = (np.concatenate([getattr(trainer, name) for trainer in trainers]) for name in "xy")
    devices = np.repeat(range(3), [trainer.examples for trainer in trainers])
    flax = fs.train(
        nn.Dense(OUTPUTS),
        fs.from_arrays(x, y, device=devices, test=rows(9, 10)),
        fs.load_config(None, ROUNDS | keys | {"local.learning_rate": 0.3}),
        params={"kernel": FIRST.T.astype(np.float32), "bias": np.zeros(OUTPUTS, np.float32)},
    )
    own = train(trainers, keys)
    assert_same(own.weights, {"fc.weight": flax.params["kernel"].T, "fc.bias": flax.params["bias"]}, 1e-4)
    for name in ("time", "steps", "comparisons", "replacements", "overshot_updates", "bytes_up"):
        assert own.summary[name] == flax.summary[name], name
    assert own.summary["replacements"] > 0


class Assorted(Linear):
    """Has an array of each kind. Its `narrow` weight gets no gradient."""

    frozen, tied = ("stem",), {"head.weight": "fc.weight"}

    def __init__(self, device):
        super().__init__(device)
        self.device = device
        self.weights |= {"bn.running_var": np.ones(2), "bn.num_batches_tracked": np.zeros((), np.int64)}
        self.weights |= {"stem": np.full(2, device + 0.1), "ids": np.array([2**40 + 1]), "empty": np.zeros((0, 2))}
        self.weights |= {"head.weight": self.weights["fc.weight"], "narrow": np.full(2, 0.3, jnp.bfloat16)}

    def train(self, steps):
        assert (self.weights["stem"] == 0.1).all()
        self.weights["bn.running_var"][...] = self.device
        self.weights["bn.num_batches_tracked"] += steps
        return super().train(steps)


@pytest.mark.slow
def test_the_folder_has_the_weights_as_the_trainer_does_and_its_weighted_metrics(tmp_path, capsys):
    trainers = [Assorted(device) for device in range(3)]
    result = train(trainers, {"stop.updates": 99, "stop.metrics": {"near": 0.7}}, out=tmp_path)
    weights, last = result.weights, result.metrics[-1]
    assert {name: (each.shape, each.dtype) for name, each in weights.items()} == {
        name: (each.shape, each.dtype) for name, each in trainers[0].weights.items()
    }
    saved = dict(safetensors.deserialize((tmp_path / "model.safetensors").read_bytes()))
    assert {name: (tuple(each["shape"]), bytes(each["data"])) for name, each in saved.items()} == {
        name: (each.shape, each.tobytes()) for name, each in weights.items()
    }
    assert weights["bn.running_var"] == pytest.approx(np.average([0, 1, 2], weights=[20, 30, 40]))
    assert weights["bn.num_batches_tracked"] == last["updates"] // 3 * 5 and weights["ids"] == 2**40 + 1
    assert (weights["head.weight"] == weights["fc.weight"]).all() and (weights["narrow"] == jnp.bfloat16(0.3)).all()
    assert last["bytes_up"] == last["updates"] * 4 * (18 + 2 + 3)  # frozen and tied arrays do not travel

    own = [trainer.set_weights(weights) or trainer.evaluate()["near"] for trainer in trainers]
    assert result.summary["stopped_by"] == "near" and result.metrics[-2]["near"] < 0.7
    assert last["near"] == pytest.approx(np.average(own, weights=[10, 20, 30]))
    with (tmp_path / "by_device.csv").open() as file:
        assert [float(row["near"]) for row in csv.DictReader(file)] == pytest.approx(own)
    assert "Near" in (tmp_path / "report.html").read_text()

    (tmp_path / "rows.csv").write_text("x\n1\n")
    for command, *more in [
        ("predict", "rows.csv"),
        ("evaluate", "rows.csv"),
        ("export", "--out", "a.onnx"),
        ["replay"],
    ]:
        more = [word if word == "--out" else str(tmp_path / word) for word in more]
        assert main([command, str(tmp_path), *more]) == 2 and "model.trainer" in capsys.readouterr().err, command
    for use in (lambda: result.model.predict(np.ones((1, 5))), lambda: result.model.export(tmp_path / "a.onnx")):
        with pytest.raises(fs.InputError, match=r"model\.trainer"):
            use()


@pytest.mark.slow
def test_a_resumed_run_is_the_same_run(tmp_path):
    def run(updates, out=None):
        keys = {"method.name": "nowait_plus", "stop.updates": updates, "fleet.spread": 3}
        return train([Linear(device, 0.2, momentum=0.5, batch=4) for device in range(2)], keys, out=out)

    run(5, tmp_path)
    assert_same(run(12, tmp_path).weights, run(12).weights)


class Faulty(Linear):
    """Its second job goes wrong."""

    def __init__(self, device, fault):
        super().__init__(device, momentum=0.5)
        self.fault, self.jobs, self.wakes = fault, itertools.count(), threading.Event()

    def train(self, steps):
        if next(self.jobs) != 1:
            return super().train(steps)
        if self.fault == "raises":
            raise MemoryError("no room")
        if self.fault == "hangs":
            self.wakes.wait(30)
        if self.fault == "spoils its weights":
            self.weights["fc.bias"][0] = np.nan
        return super().train(steps) * (np.nan if self.fault == "returns NaN" else 1)


def test_a_faulty_job_costs_only_itself(caplog):
    faults = ["raises", "returns NaN", "spoils its weights", "hangs"]
    trainers = [Faulty(device, fault) for device, fault in enumerate(faults)]

    def wake(row):
        if row["updates"] == 12:
            trainers[-1].wakes.set()
            threading.Event().wait(0.05)

    result = train(trainers, {"stop.updates": 40, "runtime.timeout": 0.5}, callback=wake)
    assert result.summary["refused_updates"] == 4 + 2  # and the two jobs that began while one hung
    assert result.summary["loss"] < 0.2 and all(row["loss"] for row in result.by_device)
    assert "MemoryError: no room" in caplog.text and "Trainer 3: one job is lost, since it has not" in caplog.text


@pytest.mark.slow
def test_a_trainer_need_give_no_loss_at_all(tmp_path):
    class Silent(Bare):
        def train(self, steps):
            super().train(steps)

        def evaluate(self):
            return {"examples": 10, "near": Linear.evaluate(self)["near"]}

    result = train([Silent(0), Silent(1)], {"method.name": "nowait_plus"}, out=tmp_path)
    assert result.summary["near"] > result.metrics[0]["near"] and not result.summary["refused_updates"]
    assert "Scores on each device" in (tmp_path / "report.html").read_text()


@pytest.mark.slow
def test_whole_fits_get_one_step_and_no_momentum_and_so_does_the_winner_of_a_comparison():
    class WholeFit(Bare):
        steps_per_job = 1
        evaluate = Linear.evaluate

    config = fs.Config(data={"devices": 2}, fleet={"spread": 2}, stop={"updates": 4})
    best = fs.compare(trainers=WholeFit, config=config, methods=["nowait_plus"], seeds=[0]).attrs["best"]
    for as_given in (config, best):
        run = prepare(as_given, None, UserCode(trainers=WholeFit)).config
        assert (run.local.steps, run.method.server_momentum, run.method.judge) == (1, 0, "none")
        assert run.method.whiten == 1


def test_a_missing_part_is_named_and_done_without_unless_a_key_asks_for_it(caplog):
    def config_for(**keys):
        return prepare(fs.Config(method=keys), None, UserCode(trainers=[Linear(), Bare()])).config

    assert (config_for().method.judge, config_for().method.steer) == ("none", False)
    for part in ("loss", "scale_learning_rate", "evaluate", "get_state"):
        assert f"Trainer 1 has no {part}, so" in caplog.text
    for key, value in {"judge": "device", "steer": True}.items():
        with pytest.raises(fs.InputError, match=rf"method\.{key}: Trainer 1 has no"):
            config_for(**{key: value})


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (
            {"weights": {"fc.weight": np.ones((3, 4), np.float32), "b": np.ones(3)}, "evaluate": None},
            "lacks fc.bias; it also has b; the shape of fc.weight is (3, 4), and not (3, 5)",
        ),
        ({"examples": 0}, "has 0 examples"),
        ({"train": None}, "needs the method train"),
        ({"set_state": None}, "both get_state and set_state"),
        ({"frozen": ["fc"]}, "its frozen names 'fc'"),
        ({"get_weights": lambda: [np.ones(2)]}, "expected a dict of arrays"),
        ({"evaluate": lambda: {"dice": 1}}, '"examples" among them'),
        ({"evaluate": lambda: {"examples": 9, "time": 1}}, "'time' is taken"),
        ({"evaluate": lambda: {"examples": 9, "=A1": 1}}, "the name of a metric is"),
    ],
)
def test_a_wrong_trainer_is_refused_by_name(change, words):
    vars(wrong := Linear(1)).update(change)
    with pytest.raises(fs.InputError, match="Trainer 1: ") as caught:
        train([Linear(), wrong])
    assert words in str(caught.value)


@pytest.mark.slow
@pytest.mark.parametrize("name", METHODS)
def test_each_method_learns_or_is_refused_by_name(name):
    keys = {"method.name": name, "stop.updates": 20, "fleet.spread": 2}
    if name in ("fedprox", "scaffold"):
        with pytest.raises(fs.InputError, match=rf"method\.name: {name} needs the gradient"):
            train([Linear(0), Linear(1)], keys)
    else:
        result = train([Linear(0), Linear(1)], keys)
        assert result.summary["loss"] < result.metrics[0]["loss"] and not result.summary["refused_updates"]


def test_each_key_about_the_model_its_data_or_its_steps_is_refused_by_name():
    obeyed = "data.devices local.steps local.epochs local.batch_size eval.every eval.tensorboard runtime.timeout"
    obeyed += " runtime.min_sites runtime.module_folder runtime.executor data.standardise"  # the last two as it is
    sections = ("data.", "model.", "local.", "eval.", "runtime.")
    tried = [{key: OTHER_VALUES[key]} for key in KEYS if key.startswith(sections) and key not in obeyed.split()]
    tried += [{"runtime.executor": "mesh"}, {"data.standardise": True}, {"stop.accuracy": 0.5}, {"stop.patience": 3}]
    tried += [{"method.judge": "server"}, {"method.drift_correction": True}, {"stop.metrics": {"dice": 0.5}}]
    tried += [{"privacy.level": "example", "privacy.epsilon": 3}, {"faults.kind": "labels", "faults.devices": 1}]
    for keys in tried:
        key = next(iter(keys))
        assert keys[key] != flatten(fs.Config())[key] or key == "runtime.executor"
        with pytest.raises(fs.InputError, match=key.replace(".", r"\.") + "|newton"):
            train([Linear()], {"method.name": "nowait_ssp"} | keys)


@pytest.mark.slow
def test_a_factory_serves_the_command_line_and_compare(tmp_path):
    keys = {"model.trainer": "tests.trainers.linear:make", "data.devices": 2, "stop.updates": 6}
    assert main(["compare", *flags(keys), "--methods", "fedavg", "asp", "--seeds", "0", "--out", str(tmp_path)]) == 0
    summary = json.loads((tmp_path / "asp/seed-0/summary.json").read_text())
    assert (
        summary["loss"]
        == train(make, {"method.name": "asp", "data.devices": 2, "stop.updates": 6, "eval.every": 1}).summary["loss"]
    )
    assert fs.plan(config=fs.load_config(None, keys), thresholds=[2])["method"].tolist() == ["nowait_plus", "ssp"]
    for methods, trainers, words in [
        (["pooled"], make, "pooled needs the examples"),
        (["asp"], [Linear()], "new ones"),
    ]:
        with pytest.raises(fs.InputError, match=words):
            fs.compare(trainers=trainers, methods=methods)
