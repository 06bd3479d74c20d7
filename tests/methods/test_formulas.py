"""Each server rule on a model of one number, against values worked out by hand."""

import jax
import jax.numpy as jnp
import pytest

from fedjax_ssp import get_method
from fedjax_ssp.config import MethodConfig
from fedjax_ssp.core.method import Receipt, Work
from fedjax_ssp.methods import METHODS

# Device, share, staleness, delta, steps. The model starts at 2.
ARRIVALS = [(0, 0.25, 0, 4.0, 2), (1, 0.75, 3, -2.0, 4)]


def serve(keys, batches, replacement=None):
    method = get_method(keys["name"], MethodConfig(**{"server_learning_rate": 0.5, "buffer": 2, "mixing": 0.6} | keys))
    w = jnp.array(2.0)
    state, memories = method.init_server(w), {}
    for version, batch in enumerate(batches):
        summands = []
        for device, share, staleness, delta, steps in batch:
            memory = memories.get(device, method.init_memory(w))
            work = Work(jnp.array(delta), w + delta, share, steps, steps, replacement, jnp.array(-delta), jnp.zeros(()))
            receipt = Receipt(share, share, staleness, version, 2)
            summand, memories[device] = method.receive(method.send(work, memory), memory, receipt)
            summands.append(summand)
        w, state = method.apply(w, state, jax.tree.map(lambda *leaves: sum(leaves), *summands))
    return float(w), method.broadcast(state)


@pytest.mark.parametrize(
    ("keys", "batches", "expected"),
    [
        *(({"name": name}, [ARRIVALS], 2 + 0.5 * (1 - 1.5)) for name in ("fedavg", "fedprox", "scaffold")),
        *(({"name": name}, [ARRIVALS[:1], ARRIVALS[1:]], 2 + 0.5 - 0.75) for name in ("ssp", "asp", "nowait_ssp")),
        # v is 0.5, then 0.5 * (1 - 0.6 * 0.75) - 0.75.
        *(
            ({"name": name, "server_momentum": 0.4}, [ARRIVALS[:1], ARRIVALS[1:]], 1.75 + 0.4 * (0.125 - 0.75 * 0.475))
            for name in ("ssp", "asp", "nowait_ssp")
        ),
        # The mean change is -0.5 twice, so the velocity is -0.5 and then -0.7.
        ({"name": "diloco", "server_momentum": 0.4}, [ARRIVALS] * 2, 2 + 0.5 * (-1 + 0.4 * -1.2)),
        # Each arrival adds half of its change. Every second one moves the velocity, to 1 and then 1.4, and adds it.
        ({"name": "async_diloco", "server_momentum": 0.4}, [ARRIVALS[:1]], 2 + 0.5 * 2),
        ({"name": "async_diloco", "server_momentum": 0.4}, [ARRIVALS[:1], ARRIVALS[1:], ARRIVALS[:1]], 2 + 0.5 * 3.4),
        ({"name": "async_diloco", "server_momentum": 0.4}, [ARRIVALS] * 2, 2 + 0.5 * (2 + 0.4 * 2.4)),
        ({"name": "fednova"}, [ARRIVALS], 2 + 0.5 * 3.5 * (0.5 - 0.375)),
        ({"name": "fedasync"}, [ARRIVALS[:1], ARRIVALS[1:]], 2 + 0.6 * 4 - 0.3 * 2),
        ({"name": "fedbuff"}, [ARRIVALS], 2 + 0.5 * (4 - 1) / 2),
        ({"name": "fedcompass"}, [ARRIVALS], 2 + 0.5 * (0.25 * 4 - 0.75 * 2 / 2)),
        # The mean is 1, so the moments are 0.1 and 0.01, and the step is 1. A staleness of 3 limits the rate to 1/3.
        ({"name": "fadas"}, [ARRIVALS], 2 + 0.5),
        ({"name": "fadas", "max_delay": 2}, [ARRIVALS], 2 + 1 / 3),
        # Then a mean of 0: the first moment is 0.09, and the second keeps its highest value.
        ({"name": "fadas"}, [ARRIVALS, [(0, 0.25, 0, 1.0, 1), (1, 0.75, 0, -1.0, 1)]], 2.5 + 0.5 * 0.9),
        # The second buffer holds device 0 twice, each time against the cached 4; the cached mean is -0.5.
        ({"name": "ca2fl"}, [ARRIVALS, [(0, 0.25, 1, 6.0, 1), (0, 0.25, 0, 8.0, 1)]], 2.5 + 0.5 * (-0.5 + (2 + 4) / 2)),
        ({"name": "fedavg", "server_optimizer_options": {"momentum": 0.4}}, [ARRIVALS] * 2, 2 - 0.25 - 0.25 * 1.4),
        ({"name": "fedavg", "server_optimizer": "adam"}, [ARRIVALS], 2 - 0.5),
        ({"name": "fedavg", "deadline": 1}, [ARRIVALS[:1]], 2 + 0.5 * 4),
        ({"name": "fedavg", "over_selection": 0.5}, [ARRIVALS[1:]], 2 - 0.5 * 2),
    ],
)
def test_a_server_rule(keys, batches, expected):
    assert serve(keys, batches)[0] == pytest.approx(expected, abs=1e-5)


def test_a_replacement_is_added_whole():
    assert serve({"name": "nowait_ssp"}, [ARRIVALS[:1]], jnp.array(0.3))[0] == pytest.approx(2 + 0.3 + 0.5)


def test_scaffold_shares_the_mean_of_the_last_gradients():
    assert serve({"name": "scaffold"}, [ARRIVALS, [(0, 0.25, 0, 8.0, 1)]])[1] == pytest.approx(-2 + 1.5)


def test_drift_is_not_corrected_until_every_device_has_reported():
    keys = {"name": "nowait_ssp", "drift_correction": True}
    assert serve(keys, [ARRIVALS[:1], ARRIVALS[:1]])[1][1] == 0
    assert serve(keys, [ARRIVALS[:1], ARRIVALS[1:]])[1] == (pytest.approx(0.5), pytest.approx(1))


@pytest.mark.parametrize("name", METHODS)
def test_zero_updates_leave_the_model_as_it_is(name):
    assert serve({"name": name}, [[(0, 0.25, 0, 0.0, 2), (1, 0.75, 3, 0.0, 4)]] * 2)[0] == pytest.approx(2, abs=1e-6)
