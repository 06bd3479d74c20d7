"""Differential privacy in the simulator, against published values, NumPy and an audit."""

import json

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import fedjax_ssp as fs
from fedjax_ssp.core.device import DeviceProgram, Shard
from fedjax_ssp.core.job import Job
from fedjax_ssp.core.job_program import first_state
from fedjax_ssp.core.randomness import secret_bits, seeded_bits
from fedjax_ssp.core.server import ServerProgram
from fedjax_ssp.transforms.privacy.accounting import Mechanism, affordable_steps, counting, epsilon_of, mechanisms_for
from fedjax_ssp.transforms.privacy.clipped_gradients import ClippedGradients
from fedjax_ssp.transforms.privacy.dp_sgd import PrivateExamples
from tests.helpers import DATA, PATIENTS, WARDS, assert_close, assert_same_run, configure, events, experiment, train

dp_accounting = pytest.importorskip("dp_accounting", reason="needs the privacy extra")
EXAMPLE = {"privacy.level": "example", "privacy.epsilon": 8, "privacy.noise": 3}
DEVICE = {"privacy.level": "device", "privacy.epsilon": 8, "privacy.noise": 2}
UNTIL_SPENT = {"stop.time": 1000, "eval.every": 100}
# With inputs of zero, the kernel has no gradient, and all that moves it is noise.
BLANK = fs.from_arrays(
    np.zeros((60, 1000), "f4"),
    np.arange(60) % 3,
    device=np.repeat([0, 1, 2], [10, 20, 30]),
    test=(np.zeros((3, 1000), "f4"), np.arange(3)),
)


def library_epsilon(rate, noise, steps, accountant=dp_accounting.rdp.RdpAccountant, count_noise=None):
    step = dp_accounting.PoissonSampledDpEvent(rate, dp_accounting.GaussianDpEvent(noise))
    count = dp_accounting.GaussianDpEvent(count_noise) if count_noise else dp_accounting.NoOpDpEvent()
    return accountant().compose(count).compose(step, steps).get_epsilon(1e-5)


@pytest.mark.parametrize(
    ("rate", "noise", "steps", "renyi", "tight"),
    [(256 / 60000, 1.1, 14063, 2.5967, 2.3818), (0.01, 4, 10000, 1.0355, 0.9470), (1, 1, 1, 4.7285, 4.3772)],
)
def test_known_epsilons_and_the_caps_that_they_give(rate, noise, steps, renyi, tight):
    spent = epsilon_of({Mechanism(rate, noise): steps}, 1e-5)
    assert spent == pytest.approx(renyi, abs=1e-4) and spent > tight
    privacy = fs.Config(privacy={"level": "example", "epsilon": spent, "noise": noise}).privacy
    assert affordable_steps(Mechanism(rate, noise), privacy, {}) == steps
    assert affordable_steps(Mechanism(rate, noise), privacy, {Mechanism(rate, noise): 1}) == steps - 1


@pytest.mark.parametrize("epsilon", [0.5, 8])
def test_calibrated_noise_makes_the_budget_last_and_little_longer(epsilon):
    privacy = fs.Config(privacy={"level": "example", "epsilon": epsilon, "steps": 2000}).privacy
    for one in mechanisms_for(privacy, 32, [20, 5000], {}):
        assert 0.98 * epsilon < library_epsilon(*one, 2000) <= epsilon and affordable_steps(one, privacy, {}) == 2000


def test_among_very_many_sizes_no_device_is_charged_too_little():
    privacy, sizes = fs.Config(privacy={"level": "example", "epsilon": 1, "noise": 2}).privacy, range(40, 4000)
    rates = np.array([one.rate for one in mechanisms_for(privacy, 32, sizes, {})]) * sizes / 32
    assert rates.min() >= 1 - 1e-12 and rates.max() < 1.1


def test_clipped_gradients_equal_backpropagation_by_hand_and_skip_what_is_not_finite():
    rng = np.random.default_rng(0)
    params = {"first": rng.normal(size=(5, 4)), "bias": rng.normal(size=4), "last": rng.normal(size=(3, 4))}
    x, y, counts = rng.normal(size=(9, 5)), rng.normal(size=(9, 3)), np.arange(9) != 2
    x[4] = np.inf

    def loss(params, example):
        hidden = jnp.tanh(example[0][None] @ params["first"] + params["bias"])
        return ((jnp.einsum("bi,oi->bo", hidden, params["last"]) - example[1]) ** 2).sum() / 2

    expected, lengths = jax.tree.map(np.zeros_like, params), []
    for row in (0, 1, 3, 5, 6, 7, 8):
        hidden = np.tanh(x[row] @ params["first"] + params["bias"])
        error = params["last"] @ hidden - y[row]
        inner = error @ params["last"] * (1 - hidden**2)
        own = {"first": np.outer(x[row], inner), "bias": inner, "last": np.outer(error, hidden)}
        lengths.append(np.sqrt(sum((part**2).sum() for part in own.values())))
        expected = {name: expected[name] + own[name] * min(1, 6 / lengths[-1]) for name in own}
    gradients = ClippedGradients(loss, params, (x[0], y[0]))
    assert min(lengths) < 6 < max(lengths) and gradients.numbers_an_example == 5 + 4 + 4 + 3 + 4
    assert_close(gradients.sum((x, y), counts, 6), expected, 1e-4)


class Mixed(nn.Module):
    @nn.compact
    def __call__(self, x):
        twice = nn.Dense(4)
        x = nn.Dense(4)(nn.Conv(2, (2, 2))(x).reshape(1, 3, -1)).mean(axis=1) + nn.Embed(3, 4)(jnp.ones(1, int))
        return nn.DenseGeneral((2, 2))(twice(nn.LayerNorm()(twice(x))))


def test_clipped_gradients_of_shared_convolved_and_embedded_weights_equal_a_loop():
    x = np.random.default_rng(0).normal(size=(4, 1, 3, 3, 1)).astype("f4")
    params = jax.jit(Mixed().init)(jax.random.key(0), x[0])

    def loss(params, example):
        return jnp.sin(Mixed().apply(params, example)).sum()

    each = [jax.device_get(jax.jit(jax.grad(loss))(params, one)) for one in x]
    lengths = [np.sqrt(sum((leaf**2).sum() for leaf in jax.tree.leaves(one))) for one in each]
    expected = jax.tree.map(
        lambda *leaves: sum(leaf * 0.1 / length for leaf, length in zip(leaves, lengths, strict=True)), *each
    )
    assert_close(jax.jit(lambda x: ClippedGradients(loss, params, x[0]).sum(x, np.ones(4, bool), 0.1))(x), expected)


@pytest.mark.parametrize(
    ("bits", "size", "batch"),
    [(seeded_bits, 40, 4), (secret_bits, 40, 4), (seeded_bits, 3, 4), (seeded_bits, 300, 200)],
)
def test_each_example_is_drawn_by_itself_at_the_stated_rate(bits, size, batch):
    examples = PrivateExamples(lambda rows: rows, jnp.int32(size), batch, 0.0, bits)

    def sample(key):
        return examples.gradient(lambda params, rows, key: params[rows].sum(), jnp.zeros(size), 1.0, key) * batch

    drawn, rate = np.round(jax.lax.map(sample, jax.random.split(jax.random.key(0), 4000))), min(1, batch / size)
    assert set(np.unique(drawn)) <= {0, 1} and np.abs(drawn.mean(axis=0) - rate).max() < 0.035
    assert drawn.sum(axis=1).var() == pytest.approx(size * rate * (1 - rate), rel=0.15)
    assert (drawn.sum(axis=1) == 0).mean() == pytest.approx((1 - rate) ** size, abs=0.012)


def test_a_private_comparison_is_the_clipped_mean_difference_with_the_stated_noise():
    gaps = jnp.array([0.02, -0.01, 5.0, jnp.nan])
    examples = PrivateExamples(lambda rows: gaps[rows], jnp.int32(4), 8, 2.0, seeded_bits)
    differences = jax.vmap(lambda key: examples.difference(lambda scale, gap: scale * gap[0], 1.0, 0.0, 0.1, key))(
        jax.random.split(jax.random.key(0), 5000)
    )
    assert differences.mean() == pytest.approx(0.21 / 8, abs=0.001) and differences.std() == pytest.approx(
        0.2 / 8, rel=0.03
    )


@pytest.mark.parametrize(
    ("keys", "deviation"),
    [
        (EXAMPLE | {"method.name": "fedavg"}, 0.1 * 3 * 0.5 / 4 * np.sqrt(3) * np.sqrt(1 + 4 + 9) / 6),
        (DEVICE | {"method.name": "fedavg"}, 2 * 0.5 * 3 / 6),
        pytest.param(DEVICE | {"method.name": "fedbuff", "privacy.secure_sum": 2}, 2 * 0.5 / 3, marks=pytest.mark.slow),
    ],
)
def test_the_noise_that_reaches_the_model_has_the_stated_spread(keys, deviation):
    kernel = train(keys | {"privacy.clip": 0.5, "stop.updates": 3}, data=BLANK).params["Dense_0"]["kernel"].ravel()
    assert (
        kernel.std() == pytest.approx(deviation, rel=0.04) and stats.kstest(kernel / deviation, "norm").pvalue > 0.001
    )


@pytest.mark.slow
def test_no_device_moves_a_sum_by_more_than_the_clip():
    keys = DEVICE | {"method.name": "fedbuff", "privacy.noise": 1e-3, "privacy.epsilon": 1e9, "privacy.clip": 0.01}
    result = train(keys | {"stop.updates": 3, "faults.devices": 5, "faults.kind": "noise"})
    assert 0.001 < np.sqrt(sum((leaf**2).sum() for leaf in jax.tree.leaves(result.params))) < 0.0101


@pytest.mark.slow
@pytest.mark.parametrize("has_noise", [True, False])
def test_an_audit_with_a_planted_example_stays_under_epsilon_only_with_the_noise(has_noise):
    """The planted row alone has a first feature, so its weights tell whether it took part in a job."""
    x, y, steps, trials = np.zeros((12, 2), "f4"), np.arange(12, dtype="i4") % 2, 3, 20_000
    keys = EXAMPLE | {"method.name": "asp", "privacy.noise": 1.5, "local.learning_rate": 1e-6}
    task = experiment(keys, fs.from_arrays(x, y, device=0 * y, test=(x, y))).task
    constants = task.constants()
    constants.numbers.by_device["noise"] *= has_noise

    @jax.jit
    def evidence(x, iterations):
        server, device = (
            ServerProgram(task, constants),
            DeviceProgram(task, constants, Shard(x, y, 0, jnp.int32(12)), 4, steps),
        )
        known = server.snapshot(server.init(*task.start[:2])[0]), None, first_state(task, constants, task.start), None
        update = jax.vmap(lambda iteration: device.simulate(Job(0, iteration, steps, 0, 0, 1.0), *known)[0].message)
        return update(iterations)["Dense_0"]["kernel"][:, 0] @ jnp.array([1, -1])

    planted = x.copy()
    planted[0, 0] = 100
    without, with_it = (
        np.asarray(evidence(rows, np.arange(trials) + at * trials)) for at, rows in enumerate((x, planted))
    )
    cut = np.quantile(without[:2000], 0.99)
    false, true, count = (without[2000:] > cut).sum(), (with_it[2000:] > cut).sum(), trials - 2000
    highest_false, lowest_true = (
        stats.beta.ppf(0.995, false + 1, count - false),
        stats.beta.ppf(0.005, true, count - true + 1),
    )
    bound, claimed = np.log((lowest_true - 1e-5) / highest_false), library_epsilon(4 / 12, 1.5, steps)
    print(f"lower bound {bound:.2f}, claimed {claimed:.2f}")
    assert 0.5 < bound < claimed if has_noise else bound > claimed


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"method.offer_every": 10, "fleet.jitter": 0.3, "fleet.concurrency": 4, "fleet.turn": 3},
        {"method.name": "scaffold", "method.over_selection": 0.5, "runtime.block_width": 2},
    ],
)
@pytest.mark.usefixtures("any_finite_loss")
@pytest.mark.slow
def test_every_step_and_comparison_is_charged_and_a_resume_wins_nothing_back(keys, tmp_path):
    keys = EXAMPLE | UNTIL_SPENT | keys
    result, caps = train(keys, tmp_path / "whole"), experiment(keys).workload.caps
    assert result.summary["stopped_by"] == "privacy" and 7.5 < result.summary["epsilon"] <= 8
    for row, cap in zip(result.by_device, caps, strict=True):
        own = [line for line in events(tmp_path / "whole") if line["device"] == row["device"]]
        jobs = [line for line in own if line["kind"] == "download"]
        spent = sum(job["steps"] + bool(job["extra_steps"] or job.get("extra")) for job in jobs)
        assert spent + sum(line["extra_steps"] for line in own if line["kind"] == "release") == cap
        rate, count_noise = min(1, 4 / row["examples"]), counting(result.config.privacy).noise
        at_cap, beyond = (library_epsilon(rate, 3, steps, count_noise=count_noise) for steps in (cap, cap + 1))
        assert row["epsilon"] == pytest.approx(at_cap) and beyond > 8
    if "scaffold" not in keys.values():
        assert 0 < result.summary["replacements"] < result.summary["comparisons"]
    train(keys | {"stop.time": None, "stop.updates": 7}, tmp_path / "parts")
    (tmp_path / "parts/summary.json").unlink()
    again = train(keys, tmp_path / "parts")
    assert again.by_device == result.by_device and train(keys, tmp_path / "parts").by_device == result.by_device
    with pytest.raises(fs.InputError, match=r"privacy\.epsilon was 8"):
        train(keys | {"privacy.epsilon": 9}, tmp_path / "parts")


@pytest.mark.slow
@pytest.mark.parametrize("keys", [EXAMPLE | {"method.name": "nowait_plus"}, DEVICE | {"method.name": "fadas"}])
@pytest.mark.usefixtures("any_finite_loss")
def test_the_executors_agree_and_imitated_devices_keep_to_the_budget(keys):
    keys = keys | UNTIL_SPENT
    assert_close(train(keys).params, train(keys | {"runtime.executor": "serial"}).params, 1e-3)
    real = train(keys | {"runtime.engine": "threads", "fleet.slowest_step_seconds": 0.002, "fleet.latency_seconds": 0})
    assert real.summary["stopped_by"] == "privacy" and 7 < real.summary["epsilon"] <= 8


@pytest.mark.slow
@pytest.mark.usefixtures("any_finite_loss")
def test_a_device_is_in_a_noisy_buffer_once_and_in_no_more_than_it_can_afford(tmp_path):
    keys = DEVICE | UNTIL_SPENT | {"method.name": "fedbuff"}
    result, senders = train(keys, tmp_path / "whole"), []
    for line in events(tmp_path / "whole", "arrival", "commit"):
        assert line["device"] not in senders
        senders = [] if line["kind"] == "commit" else [*senders, line["device"]]
    updates = max(row["steps"] for row in result.by_device) // 3
    assert (
        result.summary["epsilon"] == pytest.approx(library_epsilon(1, 2, updates))
        and library_epsilon(1, 2, updates + 1) > 8
    )
    train(keys | {"stop.time": 1.0, "eval.every": 100}, tmp_path / "parts")
    train(keys, tmp_path / "parts")
    assert_same_run(tmp_path / "whole", tmp_path / "parts")
    assert json.loads((tmp_path / "whole/summary.json").read_text())["stopped_by"] == "privacy"


def test_a_tables_encoding_comes_from_what_is_declared_alone():
    public = {"Age": [20, 80], "ward": ["Lung", "heart", "eye"], "smokes": [False, True]}
    config = fs.load_config(None, WARDS | EXAMPLE | {"privacy.public": public})
    table = fs.plan(None, fs.from_frame(PATIENTS, label="ill", device="hospital"), config)
    assert [row["device"] for row in table.attrs["budgets"]] == ["north", "south", "west"]
    encodings = [
        experiment(
            WARDS | EXAMPLE | {"privacy.public": public}, fs.from_frame(frame, label="ill", device="hospital")
        ).task.objective.encoding
        for frame in (PATIENTS, PATIENTS.dropna().iloc[::2])
    ]
    assert encodings[0] == encodings[1] and encodings[0].tabular.columns[2].categories == ["eye", "heart", "lung"]
    assert encodings[0].arrays.mean[:2] == [50, 0.5] and encodings[0].arrays.deviation[0] == pytest.approx(
        60 / np.sqrt(12)
    )
    with pytest.raises(fs.InputError, match="categories of ward would have to be read from the rows"):
        experiment(WARDS | EXAMPLE, fs.from_frame(PATIENTS, label="ill", device="hospital"))


class Normalised(nn.Module):
    @nn.compact
    def __call__(self, x, train=False):
        return nn.Dense(3)(nn.BatchNorm(use_running_average=not train)(x))


SECURE = {"privacy.secure_sum": 3}


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"privacy.epsilon": 1}, "nothing is protected"),
        ({"privacy.level": "example"}, "needs a budget"),
        (EXAMPLE | {"privacy.steps": 5}, "not both"),
        (EXAMPLE | {"privacy.epsilon": 0.01}, "one step costs"),
        (EXAMPLE | {"method.judge": "server"}, "method.judge"),
        (EXAMPLE | {"data.standardise": True}, "data.standardise"),
        (EXAMPLE | {"data.class_weights": "balanced"}, "data.class_weights"),
        *(
            (keys | {"model.name": f"{__name__}:Normalised", "method.name": "fedavg"}, "BatchNorm")
            for keys in (EXAMPLE, DEVICE, SECURE)
        ),
        *((DEVICE | {"method.name": name}, name) for name in ("nowait_plus", "asp", "ca2fl", "scaffold", "fednova")),
        *(
            (keys | {"method.name": "fedavg", "method.aggregator": "median"}, "method.aggregator")
            for keys in (DEVICE, SECURE)
        ),
        *((keys | {"method.name": "fedavg", "method.clip": 1}, "method.clip") for keys in (DEVICE, SECURE)),
        *((keys | {"method.name": "fedbuff", "method.buffer": 6}, "method.buffer") for keys in (DEVICE, SECURE)),
        *((SECURE | {"method.name": name}, name) for name in ("ca2fl", "scaffold", "fedasync", "fedcompass")),
        (SECURE | {"method.judge": "server"}, "judging server"),
        (SECURE | {"compression.upload": "eden"}, "compression.upload"),
        ({"privacy.secure_sum": 6}, "only 5 devices"),
        ({"privacy.secure_sum": 1}, "2 or more"),
    ],
)
def test_what_would_void_a_guarantee_is_refused_with_the_reason(keys, cause):
    with pytest.raises(fs.InputError, match=cause):
        fs.train(None, DATA, configure(keys))


def test_a_tiny_factor_beside_a_huge_one_is_clipped_too():
    x = np.full((1, 1, 2), 1e-20, "f4")
    gradients = ClippedGradients(lambda kernel, row: 1e19 * (row @ kernel).sum(), jnp.zeros((2, 2)), x[0])
    assert 0 <= np.linalg.norm(gradients.sum(x, np.ones(1, bool), 1e-3)) <= 1e-3


def test_a_plan_says_that_privacy_ends_each_method():
    keys = {"privacy.level": "example", "privacy.epsilon": 2, "privacy.steps": 30, "stop.updates": 1000}
    table = fs.plan(None, DATA, configure(keys | {"method.name": "nowait_ssp", "stop.time": None}))
    assert {*table["method"]} == {"nowait_ssp", "ssp"} and {*table["stopped_by"]} == {"privacy"}
