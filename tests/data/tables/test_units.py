"""A model answers in the user's own columns and units."""

import numpy as np
import orbax.checkpoint as ocp
import pandas as pd
import pytest

import fedjax_ssp as fs
from fedjax_ssp.data.device_file import DeviceFile
from fedjax_ssp.data.tables.schema.agreement import agree
from tests.helpers import BLOBS, configure, experiment, train

RNG = np.random.default_rng(0)
HOUSES = pd.DataFrame({"area": RNG.uniform(30, 200, 120), "age": RNG.uniform(0, 80, 120), "device": [*"abc"] * 40})
PRICES = 100_000.5 + 3000 * HOUSES.area - 900 * HOUSES.age


@pytest.mark.slow
def test_a_regression_on_large_targets_trains_at_the_default_rate(tmp_path):
    HOUSES.assign(label=PRICES).to_csv(tmp_path / "houses.csv", index=False)
    keys = {"data.source": str(tmp_path / "houses.csv"), "stop.time": 30}
    result = train(keys, tmp_path / "run", data=None)
    np.testing.assert_allclose(fs.load_model(tmp_path / "run").predict(HOUSES), PRICES, rtol=1e-3)

    # The linear model starts at zero, so at first it predicts the mean.
    data = experiment(keys, data=None).federation.data
    assert result.metrics[0]["loss"] == pytest.approx(np.mean((data.test.y - data.y[data.rows].mean()) ** 2), rel=1e-4)

    tree = ocp.StandardCheckpointer().restore(tmp_path / "run/model")
    layer, inputs, targets = tree["params"]["Dense_0"], tree["inputs"], tree["targets"]
    x = (HOUSES[["area", "age"]].to_numpy() - inputs["mean"]) / inputs["deviation"]
    by_hand = (x @ layer["kernel"] + layer["bias"]) * targets["deviation"] + targets["mean"]
    np.testing.assert_allclose(by_hand[:, 0], PRICES, rtol=1e-3)


def test_devices_with_own_files_agree_on_the_scale_of_their_targets(tmp_path):
    config, summaries, files = configure(), {}, []
    for number, (name, rows) in enumerate(HOUSES.assign(label=PRICES).groupby("device")):
        rows.drop(columns="device").to_csv(tmp_path / f"{name}.csv", index=False)
        own = DeviceFile(config, str(tmp_path / f"{name}.csv"), number, own_loss=False)
        summaries[name] = own.summary()
        files.append(own)
    encoding = agree(summaries, config.data)[1].encoding
    y = np.concatenate([own.encoded(encoding)[0].y for own in files])
    assert (encoding.labels.mean, encoding.labels.deviation) == pytest.approx((y.mean(), y.std()), rel=1e-5)


def test_a_device_whose_targets_are_whole_numbers_counts_in_their_scale(tmp_path):
    config, summaries = configure(), {}
    for number, first in enumerate((1.5, 1000)):
        pd.DataFrame({"a": range(20), "label": first + np.arange(20) % 10}).to_csv(tmp_path / "a.csv", index=False)
        summaries[str(number)] = DeviceFile(config, str(tmp_path / "a.csv"), number, own_loss=False).summary()
    encoding = agree(summaries, config.data)[1].encoding
    assert (encoding.labels.mean, encoding.labels.deviation) == pytest.approx((505, 499), rel=0.01)


@pytest.mark.slow
def test_a_data_frame_is_matched_by_its_column_names():
    frame, test = (pd.DataFrame(BLOBS[name], columns=["A", "b b", "c", "d"]) for name in ("x", "x_test"))
    data = fs.from_arrays(frame, BLOBS["y"], device=BLOBS["device"], test=(test.iloc[:, ::-1], BLOBS["y_test"]))
    result, plain = train(data=data), train()
    assert result.metrics == plain.metrics
    np.testing.assert_array_equal(result.model.outputs(frame.iloc[:, ::-1]), plain.model.outputs(BLOBS["x"]))
    with pytest.raises(fs.InputError, match="no column b_b among a, c, d"):
        result.model.predict(frame.drop(columns="b b"))


def test_a_share_in_place_of_test_data_is_refused():
    with pytest.raises(fs.InputError, match=r"data\.test_share"):
        fs.from_arrays(BLOBS["x"], BLOBS["y"], test=0.2)
