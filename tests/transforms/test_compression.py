import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fedjax_ssp as fs
from fedjax_ssp.core.trees import nbytes
from fedjax_ssp.transforms import eden
from fedjax_ssp.transforms.compression import compressed_uploads, top_k
from tests.helpers import EDEN, experiment, train

# Max (1960), table I: the mean squared error of the best quantiser of a standard normal value.
DISTORTION = {1: 0.3634, 2: 0.1175, 3: 0.03454, 4: 0.009497}


def through_eden(vector, bits, seeds, unbiased=True):
    def there_and_back(seed):
        return eden.decode(eden.encode(jnp.asarray(vector, jnp.float32), bits, seed, unbiased), len(vector))

    return np.asarray(jax.jit(jax.vmap(there_and_back))(jnp.arange(seeds, dtype=jnp.uint32)))


def test_the_levels_are_lloyd_and_maxs():
    assert eden.levels(1) == pytest.approx([-0.7979, 0.7979], abs=1e-3)
    assert eden.levels(2) == pytest.approx([-1.510, -0.4528, 0.4528, 1.510], abs=1e-3)


@pytest.mark.parametrize(("bits", "unbiased"), [(1, True), (2, True), (2, False), (4, True)])
def test_the_error_is_the_theorys_even_with_heavy_tails(bits, unbiased):
    vector = np.random.default_rng(0).laplace(size=5000)
    error = np.mean(np.sum((through_eden(vector, bits, 8, unbiased) - vector) ** 2, axis=1)) / np.sum(vector**2)
    assert error == pytest.approx(DISTORTION[bits] / (1 - DISTORTION[bits] * unbiased), rel=0.08)


def test_the_mean_of_many_encodings_is_the_vector():
    vector = np.random.default_rng(0).normal(size=300)
    assert np.linalg.norm(through_eden(vector, 2, 2000).mean(axis=0) - vector) < 0.015 * np.linalg.norm(vector)


@pytest.mark.parametrize("size", [1, 257])
def test_zeros_stay_zeros(size):
    assert not through_eden(np.zeros(size), 2, 1).any()


def test_top_k_sends_the_rest_later():
    channel, zeros = top_k(0.5), jnp.zeros(4)
    wire, unsent = channel.encode(jnp.array([1.0, -4, 2, 3]), channel.init(zeros), None)
    assert channel.decode(wire, zeros).tolist() == [0, -4, 0, 3] and nbytes(wire) == 2 * (4 + 4)
    wire, unsent = channel.encode(jnp.array([0.5, 1, 0, -0.25]), unsent, None)
    assert channel.decode(wire, zeros).tolist() == [1.5, 0, 2, 0] and unsent.tolist() == [0, 1, 0, -0.25]


def test_top_k_does_not_overshoot_a_part_that_makes_up_for_its_own_errors():
    """As SCAFFOLD's control, of which the message has the gap to the gradient."""
    zeros, gradient = {"w": jnp.zeros(4)}, jnp.array([4.0, 3, 2, 1])
    channel, control = fs.chain(fs.Method(), compressed_uploads(top_k(0.25), zeros)).upload, jnp.zeros(4)
    state = channel.init((zeros, zeros))
    for _ in range(4):
        wire, state = channel.encode((zeros, {"w": gradient - control}), state, jax.random.key(0))
        control += channel.decode(wire, (zeros, zeros))[1]["w"]
    assert control.tolist() == gradient.tolist()


def test_the_bytes_are_the_bits_a_scale_a_block_and_a_seed():
    sent = experiment(EDEN | {"model.name": "mlp", "model.hidden": [320]}).workload.message_bytes
    # 2,563 numbers fill 11 blocks of 256.
    assert (sent.download, sent.upload, sent.difference) == (4 * 2563, 11 * (64 + 4) + 4, 11 * (64 + 4) + 4)


@pytest.mark.slow
def test_a_tenth_of_the_bytes_reaches_the_same_loss():
    keys = {"model.name": "mlp", "model.hidden": [320], "method.name": "fedavg", "stop.time": 60, "eval.every": 60}
    plain, small = train(keys).summary, train(keys | EDEN).summary
    assert small["bytes_up"] + small["bytes_down"] < 0.1 * (plain["bytes_up"] + plain["bytes_down"])
    assert small["loss"] == pytest.approx(plain["loss"], rel=0.05)
