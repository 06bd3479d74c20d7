"""A small site with all that could give a patient away, and a large one beside it."""

import numpy as np
import pandas as pd

OUTLIER = 2_500_000.0


def cohort(people, seed=0):
    rng = np.random.default_rng(seed)
    age = rng.normal(60, 9, people).round(1)
    return pd.DataFrame(
        {
            "age": age,
            "income": rng.normal(50_000, 15_000, people).round(),
            "therapy": rng.permutation(np.resize(["none", "oral", "insulin"], people)),
            "days": rng.exponential(400, people).round(3),
            "died": 1 * (rng.logistic(size=people) < (age - 62) / 8),
        }
    )


def small_site(rare=2, events=3, missing=1, people=62):
    """So many people have the rare level, the outcome, and no age. One has an extreme income."""
    rows = cohort(people, seed=1)
    place = np.arange(people)
    return rows.assign(
        therapy=np.where(place < rare, "insulin", np.where(place < 32, "none", "oral")),
        died=1 * (place >= people - events),
        age=rows.age.mask((place >= 20) & (place < 20 + missing)),
        income=rows.income.mask(place == 40, OUTLIER),
    )
