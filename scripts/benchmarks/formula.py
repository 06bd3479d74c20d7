"""Times a logistic regression with a formula of 50 terms, by us and by statsmodels, from the same data frame.

    python scripts/benchmarks/formula.py [--rows 1000000] [--turns 2]

Our fit is over four sites, and includes its disclosure checks. Both libraries have made one small fit before.
"""

import argparse
import logging
import time
from collections.abc import Callable

import numpy as np
import pandas as pd
import statsmodels.formula.api as smf

import fedjax_ssp as fs

LABS = [f"lab{number}" for number in range(14)]
FORMULA = (
    "died ~ treated * (sex + ward + site) + sex * spline(age, 35, 48, 58, 68, 80) + C(stage) * log(crp) "
    f"+ I(bmi ** 2) + bmi + lab0:lab1 + {' + '.join(LABS)}"
)


def patients(count: int) -> pd.DataFrame:
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "site": rng.choice(["east", "north", "south", "west"], count),
            "ward": rng.choice(["bone", "brain", "heart", "lung", "skin"], count),
            "sex": rng.choice(["f", "m"], count),
            "treated": rng.integers(0, 2, count),
            "stage": rng.integers(1, 5, count),
            "age": rng.normal(58, 12, count),
            "bmi": rng.normal(27, 4, count),
            "crp": rng.lognormal(1, 1, count),
            **{name: rng.normal(size=count) for name in LABS},
        }
    )
    risk = ((frame.age - 58) / 25) ** 2 - 0.4 * frame.treated + 0.2 * np.log(frame.crp) + 0.3 * frame.lab0 - 1.5
    return frame.assign(died=1 * (rng.logistic(size=count) < risk))


def spline(x: pd.Series, *knots: float) -> np.ndarray:
    """Return Harrell's basis, which statsmodels' formulas lack."""
    *firsts, before, last = knots
    cube = {knot: np.maximum(x.to_numpy() - knot, 0) ** 3 for knot in knots}
    curves = [
        cube[knot] - (cube[before] * (last - knot) - cube[last] * (before - knot)) / (last - before) for knot in firsts
    ]
    return np.column_stack([x, *np.divide(curves, (last - knots[0]) ** 2)])


def ours(frame: pd.DataFrame) -> np.ndarray:
    result = fs.train(data=fs.from_frame(frame, "died", "site"), config=fs.Config(model={"formula": FORMULA}))
    return np.array([row["estimate"] for row in result.coefficients])


def by_statsmodels(frame: pd.DataFrame) -> np.ndarray:
    fit = smf.logit(FORMULA.replace("log(", "np.log("), frame).fit(disp=0)
    _ = fit.bse
    return fit.params.to_numpy()


def timed(fit: Callable[[pd.DataFrame], np.ndarray], frame: pd.DataFrame) -> tuple[float, np.ndarray]:
    start = time.perf_counter()
    estimates = fit(frame)
    return time.perf_counter() - start, np.sort(estimates)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--turns", type=int, default=2)
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    frame = patients(options.rows)
    for fit in (ours, by_statsmodels):
        fit(frame[:5000])
    for _ in range(options.turns):
        our_seconds, estimates = timed(ours, frame)
        their_seconds, expected = timed(by_statsmodels, frame)
        print(
            f"{options.rows:,} rows, {len(estimates)} terms: ours {our_seconds:.1f} s, "
            f"statsmodels {their_seconds:.1f} s, ratio {our_seconds / their_seconds:.2f}. "
            f"The estimates differ by at most {np.abs(estimates - expected).max():.0e}."
        )


if __name__ == "__main__":
    main()
