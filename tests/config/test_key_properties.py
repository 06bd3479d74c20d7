"""Which keys decide approvals, the privacy account, resuming, a device's state, recompiling and what sites are sent.

Sites and run folders store what follows from these sets, so the sets are written out here. Each is found by changing
one key at a time and watching the code that uses it. A new key that keeps the safe defaults needs no entry.
"""

import functools
import hashlib

import pytest

import fedjax_ssp as fs
from fedjax_ssp.config import flatten
from fedjax_ssp.data.tables.consent import Consent
from fedjax_ssp.deploy.device_state import _binding_keys
from fedjax_ssp.setup.experiment import prepare
from fedjax_ssp.setup.manifest import fixed_values
from fedjax_ssp.setup.task import _program_key
from fedjax_ssp.setup.user_code import UserCode
from fedjax_ssp.sites.coordinator.offer import for_sites
from fedjax_ssp.sites.stored_keys import consent_text, count_hash, study_hash
from tests.helpers import DATA
from tests.rules.other_values import HERE, OTHER_VALUES, SECOND_VALUES

# The other values are put in unchecked, so some are numbers where a checked config has text.
pytestmark = pytest.mark.filterwarnings("ignore:Pydantic serializer warnings")

DEFAULTS = fs.Config()
KEYS = set(flatten(DEFAULTS))

FLEET = """fleet.table fleet.availability fleet.distribution fleet.spread fleet.slowest_step_seconds fleet.slow_share
    fleet.download_mbps fleet.upload_mbps fleet.latency_seconds fleet.server_mbps fleet.jitter fleet.concurrency
    fleet.turn"""
STOP = """stop.time stop.updates stop.patience stop.accuracy stop.auc stop.pr_auc stop.f1 stop.precision stop.recall
    stop.balanced_accuracy stop.r2 stop.c_index stop.loss stop.metrics"""
EVAL = "eval.every eval.split eval.keep eval.scores eval.threshold eval.leave_site_out eval.max_folds eval.tensorboard"
RUNTIME = """runtime.engine runtime.min_sites runtime.sites runtime.address runtime.timeout runtime.module_folder
    runtime.executor runtime.accelerators_per_device runtime.block_width runtime.memory_mb runtime.data_memory_mb"""
COMPARE = """compare.methods compare.score compare.target compare.trials compare.built_in_search compare.tuning_seeds
    compare.settings compare.search"""

NOT_IN_APPROVALS = f"""{FLEET} {STOP} {RUNTIME} {COMPARE} checkpoint.every data.devices data.accept_differences
    method.average method.offer_every eval.every eval.tensorboard"""
FREE_ON_RESUME = f"""{STOP} {COMPARE} checkpoint.every data.source data.test data.accept_differences data.tokenizer
    model.pretrained model.start_from fleet.table fleet.availability eval.every eval.tensorboard runtime.min_sites
    runtime.sites runtime.address runtime.timeout runtime.module_folder runtime.block_width runtime.data_memory_mb
    runtime.memory_mb"""
# Beside all of [data].
FREE_FOR_A_DEVICES_STATE = f"""{FLEET} {STOP} {EVAL} {RUNTIME} {COMPARE} checkpoint.every model.pretrained
    model.start_from method.average"""
NOT_SENT = """data.source data.test model.start_from fleet.table fleet.availability runtime.sites runtime.address
    runtime.module_folder compare.settings compare.search"""

NEVER_COMPILED = f"""{FLEET} {STOP} {EVAL} {COMPARE} checkpoint.every local.steps method.server_learning_rate
    method.quorum method.balance method.extra_scale method.buffer method.mixing method.proximal faults.devices
    privacy.epsilon privacy.delta privacy.noise privacy.steps"""
NOT_COMPILED_INTO_BUILT_IN_PARTS = "seed local.learning_rate method.threshold method.max_extra_steps method.step_range"
# nowait_plus has these on already. To switch one on compiles anew, but to change its value does not.
SWITCHED_ON = """method.server_momentum method.clip method.allowance method.orthogonalise method.whiten method.average
    method.offer_every"""


def keys_in(*texts):
    return set(" ".join(texts).split())


def section(name):
    return {key for key in KEYS if key.startswith(f"{name}.")}


def with_other_value(config, key):
    """Change one key, without the checks between keys."""
    section_name, _, name = key.rpartition(".")
    old = getattr(config, section_name) if section_name else config
    value = OTHER_VALUES[key]
    if value == getattr(old, name):
        value = SECOND_VALUES[key]
    new = old.model_copy(update={name: value})
    return config.model_copy(update={section_name: new}) if section_name else new


def keys_that_change(function, config=DEFAULTS):
    before = function(config)
    return {key for key in KEYS if function(with_other_value(config, key)) != before}


def test_the_keys_that_an_approval_covers():
    assert KEYS - keys_that_change(study_hash) == keys_in(NOT_IN_APPROVALS)


def test_the_keys_that_name_a_count_in_the_privacy_account():
    expected = {"seed", *section("data"), *section("privacy")} - {"data.devices", "data.accept_differences"}
    assert keys_that_change(lambda config: count_hash(config, Consent(), [])) == expected


def test_stored_hashes_still_match():
    """If this fails after you have added a key, declare the key with `Key(added_later=True)`."""
    private = fs.Config(seed=3, data={"levels": {"a": ["b"]}}, privacy={"level": "example", "epsilon": 2})
    assert study_hash(DEFAULTS, "train") == "75a1983ae5c4e7f0d60284e6515f43de5a9f6758"
    assert study_hash(private, "train") == "5b7ef2a4f920714ff79b43fd832ece5ccef93437"
    for config, hash_of_keys in (
        (DEFAULTS, "4f3f738ae554db607341d25db69477c2c48a7ab090d4110b2d2d42fd50b30b9c"),
        (private, "a9ffb128f01191b9ff6979db1ff556b3f77724aa5cde320f3ba9d0cd25c17078"),
    ):
        text = hash_of_keys + consent_text(Consent())
        assert count_hash(config, Consent(), []) == hashlib.sha256(text.encode()).hexdigest()


def test_the_keys_that_may_change_when_a_run_is_resumed():
    assert KEYS - keys_that_change(fixed_values) == keys_in(FREE_ON_RESUME)


def test_the_keys_that_may_change_while_a_device_keeps_its_state():
    assert KEYS - keys_that_change(_binding_keys) == keys_in(FREE_FOR_A_DEVICES_STATE) | section("data")


def test_the_keys_that_sites_are_not_sent():
    def sent(config):
        try:
            return for_sites(config)
        except fs.InputError:  # the value was passed on, and lacks another key beside it
            return None

    assert KEYS - keys_that_change(sent) == keys_in(NOT_SENT)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"method.name": "nowait_ssp"}, keys_in(NEVER_COMPILED, NOT_COMPILED_INTO_BUILT_IN_PARTS)),
        (
            {"method.name": "nowait_plus", "local.learning_rate": 0.1},
            keys_in(NEVER_COMPILED, NOT_COMPILED_INTO_BUILT_IN_PARTS, SWITCHED_ON),
        ),
        (
            {"method.name": f"{HERE}:own_method", "model.name": f"{HERE}:OwnModel", "local.schedule": "constant"},
            keys_in(NEVER_COMPILED),
        ),
    ],
    ids=["switches off", "switches on", "user's code and a schedule"],
)
def test_the_keys_that_change_without_recompiling(keys, expected):
    experiment = prepare(fs.load_config(None, {"model.name": "linear"} | keys), DATA, UserCode())
    program_key = functools.partial(_program_key, task=experiment.task)
    assert KEYS - keys_that_change(program_key, experiment.config) == expected
