"""Slips among labels, which class is the case, and who is held out."""

import flax.linen as nn
import jax
import numpy as np
import pandas as pd
import pytest

import fedjax_ssp as fs
from tests.helpers import experiment, prepared, train


def table(labels):
    return pd.DataFrame({"a": np.arange(len(labels)) % 17 + 0.25, "b": np.arange(len(labels)) / 3, "label": labels})


@pytest.mark.parametrize(
    ("usual", "odd", "keys"),
    [
        (("0", "1"), "0.5", {}),
        (("0", "1"), "0.5", {"positive": ["1"]}),
        (("0", "1"), "11", {}),
        (("0", "1"), "l", {}),
        (("no", "yes"), "Y", {}),
        (("no", "yes"), "Y", {"positive": ["yes"]}),
        (("no", "yes"), "1", {}),
        (("no", "yes"), "yse", {}),
        (("x", "y"), "X", {}),
        (("x", "y"), "y.", {}),
        (("x", "y"), "\uff59", {}),
        (("benign", "malignant"), "Malignant", {"task": "classification"}),
    ],
)
def test_a_data_entry_error_is_refused_with_its_line(usual, odd, keys, tmp_path):
    with pytest.raises(fs.InputError, match=f"line 42: .*'{odd}'"):
        prepared(tmp_path, table([*usual * 20, odd, *usual * 20]), **keys)


@pytest.mark.parametrize(
    "labels",
    [["AA", "Aa", "aa"], ["C", "C++", "C#"], ["+", "-", "o"], ["grade 1", "grade 2", "none"], ["01", "1", "2"]],
)
def test_labels_that_merely_resemble_each_other_are_classes(labels, tmp_path):
    assert set(prepared(tmp_path, table(labels * 20)).encoding.classes) == set(labels)


@pytest.mark.parametrize("label", ["sum", "", "mean"])
def test_a_row_of_totals_never_trains(label, tmp_path):
    rows = table([0, 1] * 30)
    total = rows.mean().round(2) if label == "mean" else rows.sum()
    text = rows.to_csv(index=False) + f"{total.a},{total.b},{total.label:g}\n" * bool(label)
    if not label:
        assert prepared(tmp_path, text + f"{total.a},{total.b},\n").examples == 60
        return
    with pytest.raises(fs.InputError, match="line 62"):
        prepared(tmp_path, text)


@pytest.mark.parametrize("gap", ["", "?", "NA", "-", "999"])
@pytest.mark.parametrize("keys", [{}, {"positive": ["1"]}, {"task": "regression"}])
def test_a_row_with_no_label_is_left_out_and_counted(gap, keys, tmp_path):
    data = prepared(tmp_path, table(["0", "1", gap] * 20), missing=[999], **keys)
    assert (data.examples, data.unlabelled, data.y.sum()) == (40, 20, 20)


def test_a_masked_label_is_missing_and_a_masked_input_is_refused():
    x, y = np.arange(12.0).reshape(6, 2), np.ma.masked_equal([0.5, -999, 1.5, 2.5, -999, 3.5], -999)
    data = fs.from_arrays(x, y)
    assert data.train.y.tolist() == [0.5, 1.5, 2.5, 3.5] and data.train.x[:, 0].tolist() == [0, 4, 6, 10]
    with pytest.raises(fs.InputError, match=r"x\[2\] is masked"):
        fs.from_arrays(np.ma.masked_equal(x, 5), np.arange(6))


def test_series_whose_indices_clash_are_refused():
    rows = table([0, 1] * 5)
    for arguments in ({"y": rows.label[::-1]}, {"y": rows.label, "device": rows.label[::-1]}):
        with pytest.raises(fs.InputError, match="different indices"):
            fs.from_arrays(rows[["a", "b"]], **arguments)


@pytest.mark.parametrize(
    ("rare", "common", "positive"),
    [("died", "survived", "died"), ("sick", "fine", "sick"), ("no", "Yes", "Yes"), ("1", "2", "2"), ("N", "Y", "Y")],
)
def test_the_rarer_of_two_words_is_positive(rare, common, positive, tmp_path):
    encoding = prepared(tmp_path, table([rare, common, common] * 20)).encoding
    assert encoding.classes[1] == encoding.positive_class == positive and len(encoding.classes) == 2


@pytest.mark.slow
def test_two_labels_in_an_array_are_two_classes_and_the_summary_names_the_case():
    x = np.linspace(-1, 1, 80)
    result = train({"eval.scores": ["recall"], "data.devices": 2}, data=fs.from_arrays(x, 1 + (x > 0)))
    assert result.model.classes == [1, 2] and result.summary["positive_class"] == 2 and result.summary["recall"] > 0.8


@pytest.mark.parametrize("cases", [2, 10, 40])
def test_a_hold_out_has_its_share_of_each_class_under_every_seed(cases, tmp_path):
    for seed in range(15):
        rows = table(np.random.default_rng(seed).permutation(400) < cases).assign(device=np.arange(400) % 4)
        data = prepared(tmp_path, rows, seed=seed)
        assert max(1, cases / 5 - 2) <= data.test.y.sum() <= min(cases - 1, cases / 5 + 2)
        assert 80 <= data.test_examples <= 81


@pytest.mark.parametrize(("cases", "message"), [(0, "every row has the label"), (1, "too few people have the label")])
def test_scores_that_would_see_no_case_are_refused(cases, message, tmp_path):
    with pytest.raises(fs.InputError, match=message):
        prepared(tmp_path, table(np.arange(100) < cases))


class NextToken(nn.Module):
    @nn.compact
    def __call__(self, ids):
        return 30 * jax.nn.one_hot(ids + 2, 3000) + self.param("bias", nn.initializers.zeros, (3000,))


def test_labels_that_fit_the_models_outputs_are_never_renumbered():
    ids = np.random.default_rng(0).integers(1000, 1020, size=(40, 8)) * 2
    result = train({"data.devices": 2, "stop.time": 0.1}, data=fs.from_arrays(ids, ids + 2), model=NextToken())
    assert result.metrics[0]["loss"] < 1e-6
    for rows in (40, 1):
        assert (result.model.predict(ids[:rows]) == ids[:rows] + 2).all()


@pytest.mark.parametrize(("outputs", "codes"), [(2, {0, 1}), (10, {3, 8})])
def test_a_module_with_no_room_for_the_labels_gets_them_renumbered(outputs, codes):
    data = fs.from_arrays(np.arange(20.0), [3, 8] * 10)
    assert set(experiment({"data.devices": 2}, data, model=nn.Dense(outputs)).federation.data.y) == codes
