"""A small plan, and the two hospitals' rows that it is for."""

import datetime

import numpy as np
import pandas as pd
import tomli_w

HEADING = {
    "title": "Weight <b>and</b> illness",
    "purpose": "To learn whether weight matters.",
    "investigator": "The statistics unit",
    "expires": datetime.date(2099, 12, 31),
}
PLAN = """
[data]
source = "hospitals"
label_column = "ill"
derive = { old = "age >= 65" }
where = ["age >= 25"]

[[analysis]]
name = "Table 1"
kind = "describe"

[[analysis]]
name = "adjusted"
kind = "regression"
model.formula = "ill ~ old + log(weight) + ward"

[[analysis]]
name = "validation"
kind = "evaluate"
of = "adjusted"
data.where = ["ward == 'heart'"]
"""


def _rows(count=400):
    rng = np.random.default_rng(0)
    age, weight = rng.integers(18, 90, count), rng.normal(75, 10, count).round(1)
    ill = 1 * ((age - 55) / 20 + (weight - 75) / 15 + rng.logistic(size=count) > 0)
    ward, hospital = rng.choice(["heart", "lung"], count), rng.choice(["north", "south"], count)
    return pd.DataFrame({"age": age, "weight": weight, "ward": ward, "ill": ill, "hospital": hospital})


ROWS = _rows()


def write_plan(folder, body=PLAN, **heading):
    (folder / "hospitals").mkdir(exist_ok=True)
    for name, rows in ROWS.groupby("hospital"):
        rows.drop(columns="hospital").to_csv(folder / "hospitals" / f"{name}.csv", index=False)
    fields = {name: value for name, value in (HEADING | heading).items() if value is not None}
    (folder / "plan.toml").write_text(tomli_w.dumps(fields) + body)
    return folder / "plan.toml"
