"""Personal weights as users meet them. Their training is held to the rules in `methods/test_rules.py`."""

import numpy as np
import optax
import pandas as pd
import pytest

import fedjax_ssp as fs
from fedjax_ssp.cli import main
from fedjax_ssp.scoring.dealing import dealt_out
from tests import reference
from tests.helpers import BLOBS, LASTING, as_data, assert_close, blobs, experiment, train

PERSONAL = {"model.personal": ["Dense_0/bias"]}


@pytest.mark.slow
def test_each_device_is_scored_and_predicts_with_its_own_weights(tmp_path, capsys):
    data = fs.from_arrays(BLOBS["x"], BLOBS["y"], device=BLOBS["device"])
    result, test = train(PERSONAL, tmp_path, data=data), experiment(PERSONAL, data).evaluated
    for device, row in enumerate(result.by_device):
        layer, own = fs.load_model(tmp_path, device=device).params["Dense_0"], test.device == device
        assert np.abs(layer["bias"]).max() > 0.01
        assert_close(row["loss"], reference.loss(np.vstack([layer["kernel"], layer["bias"]]), test.x[own], test.y[own]))
    assert result.summary["bytes_up"] == 48 * result.summary["updates"]

    pd.DataFrame(BLOBS["x"]).to_csv(rows := tmp_path / "rows.csv", index=False)
    assert main(["predict", str(tmp_path), str(rows), "--device", "3"]) == 0
    assert capsys.readouterr().out.split()[1:] == [*map(str, result.model.for_device(3).predict(BLOBS["x"]))]
    for words, cause in (([], "Name one, such as '0', with --device"), (["--device", "9"], "no device '9'")):
        assert main(["predict", str(tmp_path), str(rows), *words]) == 2 and cause in capsys.readouterr().err


def test_a_common_test_set_is_dealt_out_by_each_devices_mix_of_labels():
    arrays = blobs([300, 100])
    arrays |= {"y": np.repeat([0, 1, 1, 2], [200, 100, 50, 50]), "y_test": np.arange(3000) % 3}
    ready = experiment(data=as_data(arrays | {"x_test": np.zeros((3000, 4))}))
    owners = dealt_out(ready.evaluated, ready.federation.data, 0)
    assert [owners[label::3].mean() for label in range(3)] == [0, pytest.approx(1 / 3, abs=0.04), 1]


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"model.personal": ["head"]}, "model.personal: 'head' matches none of"),
        ({"model.personal": ["*"]}, "leaves no weight"),
        (PERSONAL | {"method.judge": "server"}, "model.personal: .* method.judge is server"),
        ({"local.keep_state": True, "method.judge": "server"}, "local.keep_state: .* method.judge is server"),
    ],
)
def test_what_cannot_work_is_refused_by_name(keys, cause):
    with pytest.raises(fs.InputError, match=cause):
        experiment(keys)


def test_a_schedule_that_a_lasting_state_would_freeze_is_refused():
    with pytest.raises(fs.InputError, match="inject_hyperparams"):
        experiment(
            {"local.keep_state": True, "local.schedule": "constant"}, optimizer=optax.inject_hyperparams(optax.sgd)
        )


@pytest.mark.slow
def test_a_job_that_overflows_the_optimisers_state_is_refused():
    data = as_data(BLOBS | {"x": np.where(BLOBS["device"][:, None] == 4, np.float32(1e25), BLOBS["x"])})
    summary = train({"local.keep_state": True, "local.optimizer": "adam", "method.name": "fedavg"}, data=data).summary
    assert summary["refused_updates"] >= summary["updates"] // 5 > 0


@pytest.mark.slow
def test_one_device_that_keeps_its_state_trains_as_optax_does():
    optimizer, arrays = optax.adamw(optax.linear_schedule(0.1, 0, 20), weight_decay=0.1), blobs([4])
    keys = {"method.name": "fedavg", "local.keep_state": True, "stop.updates": 4}
    result, w = train(keys, data=as_data(arrays), optimizer=optimizer), np.zeros((5, 3), "f4")
    state = optimizer.init(w)
    for _ in range(12):
        updates, state = optimizer.update(reference.gradient(w, arrays["x"], arrays["y"]), state, w)
        w = w + np.asarray(updates)
    assert_close(result.params["Dense_0"], {"kernel": w[:-1], "bias": w[-1]}, 1e-4)


@pytest.mark.slow
def test_personal_weights_take_the_noised_step_and_no_training_loss_is_told():
    keys = LASTING | {
        "privacy.level": "example",
        "privacy.epsilon": 1e6,
        "privacy.clip": 1e-3,
        "local.optimizer": "sgd",
    }
    biases = []
    for noise in (0.1, 1000):
        result = train(keys | {"privacy.noise": noise, "method.name": "fedavg", "stop.updates": 5})
        biases.append(np.abs(result.model.for_device(0).params["Dense_0"]["bias"]).max())
        assert result.summary["train_loss"] is None
    assert 0 < biases[0] < 1e-3 < biases[1]
