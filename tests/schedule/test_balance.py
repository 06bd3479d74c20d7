"""The weights of a fleet that comes and goes."""

import numpy as np
import pytest

from fedjax_ssp.schedule.balance import Balance


def weights_by_round(sizes, online):
    balance, rounds = Balance(sizes), np.zeros(online.shape)
    for weights, present in zip(rounds, map(np.flatnonzero, online), strict=True):
        at_work = sum(sizes[device] for device in present)
        weights[present] = [balance.weight(device, at_work) for device in present]
        for device in present:
            balance.count(device, at_work)
    return rounds


def test_with_everyone_at_work_a_weight_is_the_share():
    assert weights_by_round([1, 3], np.ones((4, 2))) == pytest.approx(np.tile([0.25, 0.75], (4, 1)))


def test_a_device_that_comes_late_counts_for_more_but_never_above_one():
    online = np.array([[1, 0]] * 3 + [[1, 1]] + [[1, 0]] * 30 + [[1, 1]])
    weights = weights_by_round([3, 1], online)
    assert weights[3] == pytest.approx([0.75 * 3.25 / 4, 0.25 * 3.25]) and weights[-1, 1] == 1


def test_a_thousand_devices_that_are_seldom_online_count_by_their_data_and_keep_the_steps_long():
    rng = np.random.default_rng(0)
    chances, sizes = np.repeat([0.02, 0.2], 500), rng.integers(10, 100, 1000)
    weights = weights_by_round(sizes.tolist(), rng.random((1500, 1000)) < chances)[750:]
    assert weights[:, :500].sum() / weights.sum() == pytest.approx(sizes[:500].sum() / sizes.sum(), abs=0.02)
    assert weights.sum(axis=1).mean() == pytest.approx(0.5, abs=0.03)


def test_a_site_that_joins_late_counts_in_the_population():
    sizes = [100, 0]
    balance = Balance(sizes)
    assert balance.weight(0, 100) == 1
    sizes[1] = 300
    assert [balance.weight(device, 400) for device in (0, 1)] == [0.25, 0.75]
