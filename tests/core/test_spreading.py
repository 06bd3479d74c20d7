"""The server's matrices are shared out among the accelerators."""

import jax
import numpy as np
import pytest

from fedjax_ssp.core.spreading import alike_over, spread
from fedjax_ssp.simulate.placement import AXIS, EVERYWHERE, SPLIT, Placement
from tests.helpers import experiment


def test_each_row_is_computed_by_one_accelerator_and_reaches_all():
    stacks = [np.arange(2.0 * length, dtype="f4").reshape(length, 2) for length in (1, 2, 9, 4)]

    def squared_with_its_maker(rows):
        return rows**2, jax.numpy.full(len(rows), jax.lax.axis_index(AXIS))

    def program(stacks):
        with alike_over(AXIS):
            return jax.tree.map(lambda leaf: leaf[None], spread(squared_with_its_maker, stacks))

    results = Placement(jax.devices()).program(program, EVERYWHERE, SPLIT)(stacks)
    makers = [[0], [1, 2], [3, 3, 3, 0, 0, 0, 1, 1, 1], [2, 3, 0, 1]]
    for (squares, made_by), stack, expected in zip(results, stacks, makers, strict=True):
        assert squares.tolist() == [(stack**2).tolist()] * 4 and made_by.tolist() == [expected] * 4


@pytest.mark.slow
def test_an_accelerator_of_four_orthogonalises_a_quarter_of_the_matrices():
    keys = {"method.name": "nowait_plus", "model.name": "mlp", "model.hidden": [7] * 9}
    products = experiment(keys).simulation().sketch().server_step().lower().as_text().split("\n")
    products = "".join(line for line in products if "dot_general" in line)
    assert "tensor<2x7x7x" in products and "tensor<8x7x7x" not in products
