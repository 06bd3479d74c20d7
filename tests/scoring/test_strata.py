"""Survival scores compare patients within a site, as the training does."""

import numpy as np
import pandas as pd
import pytest

import fedjax_ssp as fs


def cohort(seed, rows=150):
    """The sites differ so much in their hazards that pairs across them would put the C-index below chance."""
    rng = np.random.default_rng(seed)
    site = rng.integers(3, size=rows)
    x = rng.normal(size=rows) + 1.5 * site
    days = rng.exponential(np.exp(3 * site - 0.7 * x))
    return pd.DataFrame({"x": x, "site": np.array([*"abc"])[site], "days": days, "died": 1 * (rng.random(rows) < 0.8)})


@pytest.mark.slow
def test_the_c_index_and_the_loss_stay_within_each_site():
    test = cohort(1)
    keys = {"data.time_column": "days", "model.name": "linear", "method.name": "fedavg", "stop.updates": 30}
    result = fs.train(None, fs.from_frame(cohort(0), "died", "site", test=test), fs.load_config(None, keys))

    risk, days, site = result.model.predict(test).ravel(), test.days.to_numpy(), test.site.to_numpy()
    died = test.died.to_numpy() == 1
    same_site = site[:, None] == site
    comparable = same_site & died[:, None] & (days[:, None] < days)
    assert result.summary["c_index"] == pytest.approx((risk[:, None] > risk)[comparable].mean())
    at_risk = same_site & (days[:, None] <= days)
    assert result.summary["loss"] == pytest.approx(np.mean(died * (np.log(at_risk @ np.exp(risk)) - risk)), rel=1e-5)
