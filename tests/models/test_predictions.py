"""A model gives one answer a row, which depends on what training saw and on nothing else."""

import csv
import io

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import r2_score

import fedjax_ssp as fs
from fedjax_ssp.cli import main
from fedjax_ssp.data.encoding import Encoding
from fedjax_ssp.scoring.tally import log_odds_of
from tests.helpers import experiment, train, write

RNG = np.random.default_rng(0)
ROWS = pd.DataFrame({"a": RNG.normal(size=200).round(2), "b": RNG.normal(5, 3, 200).round(2), "dose": 50, "arm": "x"})
ROWS["label"] = np.where(ROWS.a > 0.3, "ill", "well")
KEYS = {"data.devices": 2, "model.name": "mlp", "model.hidden": 8, "stop.time": 20, "eval.every": 20}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    train(KEYS, folder := tmp_path_factory.mktemp("run"), data=fs.from_frame(ROWS))
    return folder


def predicted(run, text, tmp_path, capsys, *flags, status=0):
    assert main(["predict", str(run), write(tmp_path / "new.csv", text), *flags]) == status
    return "".join(capsys.readouterr())


def test_each_row_gets_one_answer_in_order(run, tmp_path, capsys):
    text = "a,b,dose,arm\n3,5,50,x\n,,,\n\n-3,5,50,x\nNA,NA,NA,NA\n3,5,50,x\n"
    answers, _, _ = predicted(run, text, tmp_path, capsys).partition("Missing values filled in")
    assert answers.split()[1:] == ["ill", "well", "well", "well", "ill"]


def test_an_empty_column_or_another_unit_is_refused(run, tmp_path, capsys):
    assert "column a is empty" in predicted(run, "a,b,dose,arm\n,5,50,x\n,4,50,x\n", tmp_path, capsys, status=2)
    assert "line 2: b must be" in predicted(run, "a,b,dose,arm\n1,5%,50,x\n", tmp_path, capsys, status=2)


def test_kept_numbers_stay_as_typed_and_kept_text_stays_text(run, tmp_path, capsys):
    text = 'a;b;dose;arm;note\n-1,5;007;50;x;"a;=1+1"\n+2,50;5;50;x;=1+1\n'
    printed = predicted(run, text, tmp_path, capsys, "--keep", "note", "a", "b")
    assert [row[:3] for row in csv.reader(io.StringIO(printed))][1:] == [
        ["a;=1+1", "-1,5", "007"],
        ["'=1+1", "+2,50", "5"],
    ]
    assert '\n"a;=1+1",' in printed


def test_what_training_never_saw_vary_has_no_effect(run):
    model = fs.load_model(run)
    for change in ({"dose": 100}, {"dose": [None, 0] * 100}, {"arm": "y"}):
        np.testing.assert_array_equal(model.outputs(ROWS.assign(**change)), model.outputs(ROWS))
    x = ROWS[["a", "b", "dose"]].to_numpy() / 50
    model = train(KEYS, data=fs.from_arrays(x, ROWS.label)).model
    np.testing.assert_array_equal(model.outputs(x * [1, 1, 9]), model.outputs(x))


@pytest.mark.parametrize(
    ("shape", "top", "factor"), [((10,), 3, 1), ((10,), 256, 1), ((4, 4), 2, 1), ((4, 4), 256, 255), ((784,), 256, 255)]
)
def test_equal_numbers_give_equal_inputs_whatever_their_type(shape, top, factor):
    x = np.random.default_rng(0).integers(top, size=(40, *shape))
    for kind in ("uint8", "int64", "float32"):
        data = experiment({"data.devices": 2}, fs.from_arrays(x.astype(kind), np.arange(40) % 2)).federation.data
        np.testing.assert_allclose(data.encoding.finish(data.x), x / factor, 1e-6)
        for other in ("uint8", "float64"):
            np.testing.assert_allclose(data.encoding.finish(data.encoding.store(x.astype(other))), x / factor, 1e-6)


def test_pixels_on_the_other_scale_are_refused():
    x = np.random.default_rng(0).integers(256, size=(40, 4, 4))
    for trained_on, given in ((x, x / 255), (x / 255, x)):
        with pytest.raises(fs.InputError, match="trained on pixels"):
            train(
                {"data.devices": 2, "stop.time": 0.1}, data=fs.from_arrays(trained_on, np.arange(40) % 2)
            ).model.predict(given)


def test_each_target_is_scaled_by_itself():
    x = ROWS[["a", "b"]].to_numpy()
    y = x * [5000, 0.01] + [20_000, 0.9]
    model = train({"data.devices": 2, "data.standardise": True, "stop.time": 30}, data=fs.from_arrays(x, y)).model
    assert (r2_score(y, model.predict(x), multioutput="raw_values") > 0.999).all()


def test_ranks_survive_where_probabilities_saturate():
    odds = log_odds_of(Encoding([0, 1, 2], (1,), ()), np.array([[0, 800.0, -5], [0, 900, -5], [1, 2, 3]]))
    assert odds[0, 1] < odds[1, 1] and odds[2, 0] == pytest.approx(1 - np.logaddexp(2, 3))


def test_a_warm_start_takes_the_saved_columns_classes_and_scaling(run):
    other = ROWS[ROWS.a > -0.2].iloc[:, ::-1]  # in which ill is the commoner label, and the means differ
    warm = train(KEYS | {"model.start_from": str(run), "stop.time": 1e-3}, data=fs.from_frame(other)).model
    assert warm.classes == ["well", "ill"]
    np.testing.assert_allclose(warm.outputs(ROWS), fs.load_model(run).outputs(ROWS), atol=1e-6)


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        (ROWS.replace("well", "healthy"), "no class 'healthy'"),
        (ROWS.rename(columns={"b": "c"}), "needs the column b"),
        (ROWS.assign(more=ROWS.a), "no place for the column more"),
        (ROWS.assign(arm=ROWS.a), "the column arm as another kind"),
    ],
    ids=range(4),
)
def test_a_warm_start_on_another_table_is_refused(run, rows, cause):
    with pytest.raises(fs.InputError, match=rf"model\.start_from: .*{cause}"):
        experiment(KEYS | {"model.start_from": str(run)}, fs.from_frame(rows))
