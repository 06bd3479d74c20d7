"""The one order of a table's rows, against NumPy's."""

import numpy as np
import pytest

from fedjax_ssp.data.tables.ordering import sorting_order

KINDS = {
    "codes": lambda rng, rows: rng.integers(3, size=rows).astype(float),
    "signs": lambda rng, rows: rng.choice([-1e30, -2.5, -1e-300, -0.0, 0.0, 1e-300, 7.0, np.nan, -np.nan], rows),
    "last digits": lambda rng, rows: 1 + rng.integers(4, size=rows) * np.finfo(float).eps,
    "measurements": lambda rng, rows: np.where(rng.random(rows) < 0.1, np.nan, rng.normal(size=rows).round(1)),
    "tokens": lambda rng, rows: rng.integers(-1, 40, rows, np.int32),
    "constant": lambda rng, rows: np.ones(rows),
}


@pytest.mark.parametrize("rows", [1, 2, 7, 64, 3000])
def test_it_is_the_order_of_lexsort(rows):
    rng = np.random.default_rng(rows)
    for _ in range(40):
        numbers = [KINDS[kind](rng, rows) for kind in rng.choice(list(KINDS), rng.integers(1, 7))]
        others = [rng.choice(["ill", "well", "Zoë"], rows), rng.integers(2**64, size=rows, dtype=np.uint64)]
        np.testing.assert_array_equal(sorting_order(numbers, others), np.lexsort([*numbers, *others][::-1]))
