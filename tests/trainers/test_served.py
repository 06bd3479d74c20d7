"""Sites that bring their own trainers, over real TLS on loopback."""

import json
import threading
from functools import partial

import numpy as np
import pytest
from safetensors.numpy import load_file

import fedjax_ssp as fs
from fedjax_ssp.cli import main
from fedjax_ssp.deploy.trainer_worker import OwnTrainer
from fedjax_ssp.errors import Declined
from fedjax_ssp.net import wire
from fedjax_ssp.sites.coordinator.serve import serve
from fedjax_ssp.sites.site.endpoint import SiteEndpoint
from fedjax_ssp.sites.site.join import NO_DATA
from fedjax_ssp.sites.site.policy import Policy
from fedjax_ssp.sites.site.state import SiteState
from tests.helpers import events
from tests.sites.federation import SOON, Federation, in_background, wait_until
from tests.trainers.linear import Bare, Linear
from tests.trainers.test_simulated import assert_same


def served(federation, keys, progress=None):
    config = fs.load_config(None, keys)
    return in_background(serve, config, federation.authority.folder, federation.address, federation.out, progress)


def joined(federation, name, trainer):
    folder = federation.folder
    return in_background(partial(fs.join, folder / f"{name}.invitation", trainer, keys=folder / name))


@pytest.mark.slow
def test_one_site_under_fedavg_is_its_own_loop_though_both_sides_are_started_again(tmp_path):
    federation, plain = Federation(tmp_path, "north"), Linear(momentum=0.9, batch=4)
    for updates in (3, 6):
        # The coordinator's config names no trainer, and the first weights of a later process do not count.
        trainer = Linear(momentum=0.9, batch=4)
        trainer.weights["fc.bias"] += updates - 3
        keys = {"method.name": "fedavg", "stop.updates": updates, "checkpoint.every": 1e-9}
        coordinator, site = served(federation, keys), joined(federation, "north", trainer)
        result = coordinator.result(SOON)
        if updates == 3:
            plain.train(15)
            assert_same(result.weights, plain.weights, 1e-5)
        for weights in (site.result(SOON), trainer.weights, load_file(tmp_path / "north/model/model.safetensors")):
            assert_same(weights, result.weights)
    assert trainer.steps >= 30 and result.summary["updates"] == 6  # the count of steps is part of its state
    assert_same(load_file(federation.out / "first_weights.safetensors"), Linear().weights)


def has_left(federation, name):
    log = federation.folder / name / "audit.jsonl"
    return log.exists() and '"aborted"' in log.read_text()


class Unreliable(Linear):
    """Raises in one job, returns NaN in the next, and hangs in the one after."""

    def __init__(self):
        super().__init__(2)
        self.calls, self.wakes = 0, threading.Event()

    def train(self, steps):
        self.calls += 1  # the first two time a step
        if self.calls == 4:
            raise RuntimeError("a secret path")
        if self.calls == 6:
            self.wakes.wait(SOON)
        return super().train(steps) * (np.nan if self.calls == 5 else 1)


@pytest.mark.slow
def test_a_misfit_is_turned_away_and_a_faulty_trainer_costs_only_its_jobs(tmp_path):
    federation = Federation(tmp_path, "north", "south", "west")
    keys = {"model.trainer": "not_installed_here:make", "stop.time": 5, "runtime.timeout": 1, "eval.every": 0.5}
    coordinator = served(federation, keys | {"method.name": "ssp"})
    misfit, unreliable = Bare(1), Unreliable()
    misfit.weights["fc.bias"] = np.zeros(4, np.float32)
    sites = [joined(federation, "north", Linear(0)), joined(federation, "west", unreliable)]
    with pytest.raises(fs.InputError, match=r"differ from those of site 'north': the shape of fc\.bias is \(4,\)"):
        joined(federation, "south", misfit).result(SOON)
    flags = ["--keys", str(tmp_path / "south"), "--trainer", "tests.trainers.linear:make"]
    command = in_background(main, ["join", *flags])
    wait_until(lambda: coordinator.done() or has_left(federation, "west"))
    unreliable.wakes.set()

    result = coordinator.result(SOON)
    assert command.result(SOON) == 0
    for weights in (*(site.result(SOON) for site in sites), load_file(tmp_path / "south/model/model.safetensors")):
        assert_same(weights, result.weights)
    refused = [(event["device"], event["reason"]) for event in events(federation.out, "refused")]
    assert refused == [("west", "its trainer failed"), ("west", "non-finite")]
    assert unreliable.calls > 7 and result.summary["loss"] < 0.2
    own = [row["near"] for row in result.by_device]
    assert result.summary["near"] == pytest.approx(np.average(own, weights=[10, 30, 30]))
    assert not any(b"a secret path" in path.read_bytes() for path in federation.out.glob("*.*"))


class Site:
    """A site that is handed its orders directly."""

    def __init__(self, folder, trainer, origin=("lab:make", "one"), stays=False, **policy):
        own = trainer and OwnTrainer(lambda: trainer, *origin)
        self.state = SiteState("north", folder, NO_DATA, Policy(**policy), b"secret", stays=stays, trainer=own)
        self.endpoint = SiteEndpoint(self.state)

    def order(self, kind, **arguments):
        return wire.decode(self.endpoint.answer(wire.encode({"call": 0, "kind": kind, "arguments": arguments}))[1])[
            "answer"
        ]

    def open(self, keys=(), **more):
        config = fs.load_config(None, {"runtime.engine": "sites", "model.trainer": "own"} | dict(keys))
        return self.order("open", config=config.model_dump_json(), place=0, run="a", earlier=None, **more)


def test_an_approval_is_of_one_trainer_on_one_version_of_its_data(tmp_path):
    def waits(*origin):
        return Site(tmp_path, Linear(), origin, stays=True).open().get("waits", False)

    assert waits("lab:make", "one")
    studies = Site(tmp_path, Linear()).state.studies
    (study,) = studies.waiting()
    assert "lab:make" in study.words
    studies.decide(study, "approved", "the officer")
    assert not waits("lab:make", "one")
    assert waits("lab:other", "one") and waits("lab:make", "two")


def test_the_approval_says_what_nobody_can_vouch_for_and_few_examples_stay_hidden(tmp_path):
    trainer = Linear()
    trainer.test = tuple(part[:4] for part in trainer.test)
    site = Site(tmp_path, trainer)
    examples, _, _, metrics, test_examples, *_ = json.loads(site.open()["trainer"])
    assert (examples, metrics, test_examples) == (20, ["loss", "near"], 0)
    words = " ".join(site.state.studies.find(site.state.study).words.split())
    assert "cannot vouch for what your trainer puts into its weights" in words and "into its metrics" in words
    assert "Means and standard deviations" not in words

    first = Linear().weights
    trainer.train(1)
    assert_same(wire.tree_like(first, site.order("weights")["weights"]), first)  # and never what it has learnt since


@pytest.mark.parametrize(
    ("trainer", "policy", "keys", "words"),
    [
        (Linear, {}, {"model.trainer": "tests.trainers.linear:make"}, "the coordinator names"),
        (Linear, {"allowed": ["a:b"]}, {"model.trainer": "a:b"}, "No coordinator can name it"),
        (lambda: None, {}, {}, "join --trainer"),
        (Linear, {}, {"privacy.level": "example", "privacy.epsilon": 3}, "privacy.level: DP-SGD needs"),
        (Linear, {}, {"privacy.smallest_cell": 21}, "fewer examples"),
        (Linear, {}, {"local.clip": 1}, "local.clip"),
        (Linear, {"secure_sum": 3}, {}, "--secure-sum"),
    ],
)
def test_a_site_refuses(trainer, policy, keys, words, tmp_path):
    with pytest.raises(Declined, match=words):
        Site(tmp_path, trainer(), **policy).open(keys)


def test_a_site_with_a_trainer_only_trains_and_asks_its_officer_about_forbidden_columns(tmp_path):
    with pytest.raises(Declined, match="only trains"):
        Site(tmp_path, Linear()).open(study="describe")
    with pytest.raises(fs.InputError, match="nothing can keep its own trainer from reading them"):
        Site(tmp_path, Linear(), forbidden_columns=["hiv"]).open()


@pytest.mark.slow
def test_a_site_whose_rate_cannot_be_steered_accepts_the_defaults_that_follow(tmp_path):
    federation = Federation(tmp_path, "north")
    coordinator = served(federation, {"model.trainer": "own", "method.name": "nowait_plus", "stop.updates": 3})
    site = joined(federation, "north", Bare())
    result = coordinator.result(SOON)
    assert_same(site.result(SOON), result.weights)
    assert (result.config.method.steer, result.config.method.whiten) == (False, 1)
