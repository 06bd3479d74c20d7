"""What a site's weights and event times may show."""

import numpy as np
import pytest

from fedjax_ssp.analysis.absolute_risk import POOLED_BASELINE, SITE_BASELINE, BaselineRequest
from fedjax_ssp.analysis.design import Sample
from fedjax_ssp.analysis.proportional_hazards import TRENDS, TrendRequest
from fedjax_ssp.disclosure.cells import People
from fedjax_ssp.disclosure.hazards import released_hazards
from fedjax_ssp.disclosure.weights import is_concentrated
from fedjax_ssp.models.families import COX

PEOPLE = People(None, 5)


@pytest.mark.parametrize(
    ("heavy", "ids", "expected"),
    [
        ({}, None, False),
        ({0: 20}, None, False),
        ({0: 200}, None, True),  # of the treated, though not of the whole site
        (dict.fromkeys(range(4), 150), None, True),
        (dict.fromkeys(range(8), 150), None, False),
        (dict.fromkeys(range(8), 150), np.arange(400) // 2, True),
    ],
)
def test_weights_may_not_rest_on_a_few_people(heavy, ids, expected):
    weights = np.ones(400)
    weights[list(heavy)] = list(heavy.values())
    assert is_concentrated(weights, np.arange(400) < 40, People(ids, 5)) == expected


@pytest.mark.parametrize("seed", range(5))
def test_no_choice_of_times_shows_one_event(seed):
    """With the count of events in place of the hazard, every bend of the curve is at a round time, 5 events apart."""
    rng = np.random.default_rng(seed)
    y = rng.exponential(300, 80) * rng.choice([1, -1], 80)
    events = np.sort(y[y > 0])
    at = np.arange(0, 1500, 0.25)
    curve = released_hazards(y, PEOPLE, lambda times: np.searchsorted(events, times, "right"), 1.0, at)
    bends = 1 + np.flatnonzero(np.abs(np.diff(curve, 2)) > 1e-9)
    rises = np.diff(curve[bends], prepend=0).round(6)
    assert len(bends) > 3 and (at[bends] % 5 == 0).all() and ((rises == 0) | (rises >= 5)).all()
    assert np.isnan(curve[at > np.sort(np.abs(y))[-5] + 5]).all()


def test_a_site_with_a_few_events_sends_nothing_that_depends_on_their_times():
    x, answers = np.random.default_rng(0).normal(size=(40, 1)), []
    for events in ([3.0, 17.0, 40.0], [8.0, 9.0, 71.0]):
        sample = Sample(COX, x, np.append(events, np.full(37, -100.0)), None, PEOPLE)
        request = BaselineRequest(coefficients=np.ones(1), times=[10.0, 50.0])
        assert SITE_BASELINE.answer(sample, None, request) is None
        trends = TRENDS.answer(sample, TrendRequest(coefficients=np.ones(1), time_unit=1.0))
        assert trends[0] == 1 and not trends[1:].any()
        answers.append(POOLED_BASELINE.answer(sample, request))
    np.testing.assert_array_equal(*answers)
