"""What a site discloses of its subgroups and for the pooled calibration."""

import numpy as np
import pytest

import fedjax_ssp as fs
from fedjax_ssp.analysis import settings
from fedjax_ssp.analysis.local_ask import all_rows_of
from fedjax_ssp.analysis.new_rows import read_for
from fedjax_ssp.analysis.site_scores import CALIBRATION, SCORE, LineRequest
from fedjax_ssp.analysis.site_scores import TestRows as Rows
from tests.analysis.trials import newton, visits

pytestmark = pytest.mark.usefixtures("one_accelerator")
ROWS = visits(303).assign(ill=lambda rows: 1 * (rows.visits > 1))


@pytest.fixture(scope="module")
def model():
    return newton(ROWS, "ill", "site", data__features=["age"]).model


def at_a_site(model, rows, label="ill", **overrides):
    data, left_out = read_for(model, fs.from_frame(rows, label), settings.for_validation(model, overrides))
    return Rows(all_rows_of(data), left_out, 5)


def by_ward(model, rows, label="ill"):
    return SCORE.answer(at_a_site(model, rows, label, **{"data.by": "ward"}), model)


def test_the_risk_groups_of_the_whole_are_those_of_its_subgroups(model):
    sent = by_ward(model, ROWS)
    assert {ward: part.examples for ward, part in sent.subgroups} == ROWS.ward.value_counts().to_dict()
    np.testing.assert_array_equal(sent.groups, np.concatenate([part.groups for _, part in sent.subgroups]))
    assert sent.groups[:, 2].min() >= 5 and not sent.is_rounded


@pytest.mark.parametrize(("well", "ill"), [(1, 0), (4, 0), (20, 1), (4, 20)])
@pytest.mark.parametrize("name", ["secret", None])
def test_a_small_subgroup_is_not_named_and_does_not_follow_by_subtraction(model, well, ill, name):
    rows = ROWS.copy()
    rows.loc[[*rows.index[rows.ill == 0][:well], *rows.index[rows.ill == 1][:ill]], "ward"] = name
    sent = by_ward(model, rows)
    shown = dict(sent.subgroups)
    assert len(shown) == 2 and shown.keys() < {"heart", "lung", "skin"}
    assert rows[~rows.ward.isin(shown)].ill.value_counts().min() >= 5
    for part in (sent, *shown.values()):
        assert part.is_rounded and not part.examples % 5 and not (part.groups[:, 2] % 5).any()
        assert not part.predictions and "calibration_intercept" not in part.scores


def test_a_subgroup_with_a_dominant_value_is_withheld():
    model = newton(ROWS, "age", "site", data__features=["visits"]).model
    rows = ROWS.copy()
    rows.loc[:7, ["ward", "age"]] = [["eye", age] for age in (50, 51, 52, 50, 51, 52, 51, 80)]
    shown = dict(by_ward(model, rows, "age").subgroups)
    assert shown and "eye" not in shown


def test_sums_for_the_calibration_leave_only_where_no_count_is_hidden_and_the_line_is_no_threshold(model):
    def sums(rows, slope=1.0):
        return CALIBRATION.answer(at_a_site(model, rows), model, LineRequest(intercept=0.0, slope=slope))

    few_ill = ROWS.assign(ill=1 * (ROWS.index < 4))
    assert sums(ROWS).loss == pytest.approx(len(ROWS) * SCORE.answer(at_a_site(model, ROWS), model).scores["loss"])
    assert sums(few_ill) is sums(ROWS[:4]) is sums(ROWS, slope=100.0) is None
    assert sums(ROWS.assign(age=ROWS.age.mask(ROWS.index < 2))) is None
    sent = SCORE.answer(at_a_site(model, few_ill), model)
    assert (list(sent.scores), sent.predictions, len(sent.groups)) == (["loss"], (), 0)
