"""The rounding and the grouping of secure sums, in the simulator."""

from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fedjax_ssp as fs
from fedjax_ssp.schedule import events as ev
from fedjax_ssp.schedule.fleet import Fleet
from fedjax_ssp.schedule.pace import HoldTiming, Pace
from fedjax_ssp.schedule.virtual_clock import VirtualClock
from fedjax_ssp.schedule.workload import MessageBytes
from fedjax_ssp.setup.workload import make_workload
from fedjax_ssp.transforms.secure_aggregation import FixedPoint
from tests.helpers import assert_close, assert_same_run, events, train, write

SECURE = {"privacy.secure_sum": 3}


def test_rounding_is_unbiased_cuts_what_is_too_large_and_has_room_for_the_largest_group():
    fixed = FixedPoint({"w": jnp.zeros(20_000)}, limit=8.0, largest_group=40)
    unit = 1 / fixed.scale(8)
    summand = {"w": jnp.full(20_000, 0.3 * unit).at[:3].set(jnp.array([100, -9, 8]))}, jnp.array([1234.25, -0.5])
    integers, cut = fixed.encode(summand, jax.random.key(0))
    model, loose = fixed.decode((jax.tree.map(lambda leaf: 40 * leaf, integers), cut))
    assert cut == 2 and model["w"][:3].tolist() == [320, -320, 320] and loose.tolist() == [49370, -20]
    assert set(integers[0]["w"][3:].tolist()) == {0, 1} and integers[0]["w"][3:].mean() == pytest.approx(0.3, abs=0.01)


PACES = [
    (Pace(), 0),
    (Pace(buffer=2), 0),
    (Pace(rounds=True), 0),
    (Pace(rounds=True, deadline=0.05, over_selection=0.5), 0),
    *((Pace(threshold=lead, max_extra_steps=9, judge="device"), every) for lead in (1, 2, 6) for every in (0, 1)),
]


@given(st.integers(0, 10**6), st.sampled_from(PACES), st.integers(2, 5), st.booleans(), st.booleans())
def test_every_group_has_enough_devices_and_few_messages_of_each_and_the_run_never_sticks(
    seed, paced, min_devices, away, capped
):
    (pace, every), rng = paced, np.random.default_rng(seed)
    slots = int(rng.integers(min_devices, 6))
    keys = {"privacy.secure_sum": min_devices, "fleet.concurrency": slots, "fleet.turn": 7, "stop.updates": 150}
    config = fs.load_config(
        None, keys | {"local.steps": 2} | ({"privacy.level": "example", "privacy.epsilon": 1} if capped else {})
    )
    switches = {device: sorted(rng.integers(0, 3 * 10**9, 5).tolist()) for device in range(5)} if away else {}
    fleet = Fleet(10 ** rng.uniform(-3, -1, 5), *np.full((2, 5), np.inf), rng.uniform(0, 0.01, 5), switches)
    hold = HoldTiming(lambda held, step: min(held // step, 9), 0.5, extra_job_steps=every)
    caps = rng.integers(0, 90, 5).tolist()
    work = make_workload(config, pace, hold, fleet, [10] * 5, MessageBytes(1, 1, 1), caps if capped else None)
    schedule, messages, regular = VirtualClock(work), Counter(), set()
    for moment in schedule.moments(config.stop, None):
        for event in moment.events:
            if isinstance(event, ev.Arrival):
                assert not event.applied and event.lead <= (pace.threshold or 10**9)
                messages[event.device] += 1
                regular |= set() if event.extra else {event.device}
            elif isinstance(event, ev.Commit):
                assert len(regular) >= min_devices and max(messages.values()) <= (1 if pace.rounds else 4)
                messages, regular = Counter(), set()
    assert moment.stop == "updates" or capped
    if capped:
        left = np.subtract(caps, schedule.budget.spent)
        assert left.min() >= 0 and (
            moment.stop == "updates" or (left > 0).sum() < min_devices or slots < 5 or len(regular) < min_devices
        )


@pytest.mark.parametrize("method", ["fedavg", pytest.param("fednova", marks=pytest.mark.slow)])
def test_a_secure_round_is_the_plain_one_within_rounding(method):
    keys = {"method.name": method, "local.steps": 30, "stop.time": None, "stop.updates": 20}
    result = train(keys | SECURE)
    assert_close(result.params, train(keys).params, 1e-4)
    assert result.summary["values_cut"] == 0


@pytest.mark.slow
def test_our_method_keeps_its_gate_and_comparison_and_resumes_in_an_open_group(tmp_path):
    keys = SECURE | {"method.name": "nowait_plus", "method.offer_every": 2, "privacy.secure_range": 0.05}
    result = train(keys, tmp_path / "whole")
    summary = result.summary
    assert result.config.method.clip == 0 and summary["max_lead"] == 2 and summary["values_cut"] > 0
    assert summary["comparisons"] > 10 and summary["loss"] < np.log(3)
    for time in (2.0, 5.0):
        train(keys | {"stop.time": time}, tmp_path / "parts")
    assert_same_run(tmp_path / "whole", tmp_path / "parts")
    assert_close(train(keys | {"runtime.executor": "serial"}).params, result.params, 1e-4)


def test_a_run_stops_and_says_so_when_too_few_devices_are_left(tmp_path):
    hours = write(tmp_path / "hours.csv", "device,online_from,online_until\n0,0,2\n1,0,2\n2,0,2\n")
    with pytest.raises(fs.RunError, match=r"too few devices are left for privacy\.secure_sum, so the open group"):
        train(SECURE | {"method.name": "fedavg", "fleet.availability": hours}, tmp_path / "run")
    assert 2 <= events(tmp_path / "run", "commit")[-1]["time"] + 1 < 4 and fs.load_model(tmp_path / "run")
