"""Every key is obeyed or refused: under each command, another value has an effect or is refused by name."""

import functools
import itertools
import logging
import re
from argparse import Namespace
from contextlib import chdir
from fnmatch import fnmatch
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

import fedjax_ssp as fs
from fedjax_ssp.analysis import local_evaluation, settings
from fedjax_ssp.cli import commands
from fedjax_ssp.config import flatten
from fedjax_ssp.sites.coordinator import analyses
from fedjax_ssp.sites.coordinator.serve import serve
from fedjax_ssp.sites.coordinator.session import for_real_sites
from tests.helpers import ROOT
from tests.rules import key_effects as effects
from tests.rules.key_exceptions import EXCEPTIONS, OBEYED_DESPITE_A_PATTERN, OBEYED_IN_OTHER_TESTS, ONLY_ON_SOME_DATA
from tests.rules.other_values import (
    ON_TABLE,
    OTHER_VALUES,
    RUNS,
    SECOND_VALUES,
    SITES,
    TABLE,
    WITH_MOMENTUM,
    site_table,
    write_inputs,
)
from tests.sites.federation import SOON, Federation

KEYS = list(flatten(fs.Config()))
OF_NEWTON = """model.family model.ridge model.reference model.missing_values model.formula model.offset model.weights
    eval.leave_site_out"""
OF_OTHER_ANALYSES = "data.by model.propensity model.site_estimates model.risk_at eval.threshold eval.max_folds"
NEWTON = TABLE | {"method.name": "newton", "model.name": "linear", "data.test_share": 0.25}
OBEYED, REFUSED, IGNORED = "obeyed", "refused", "ignored"
# Another value of these keys makes the files unfit, and the refusal names what the files then lack.
NAMED_BY_THE_FILES = ("data.source", "data.task", "data.text_column", "data.ignore_columns", "data.levels")


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    with chdir(folder := tmp_path_factory.mktemp("keys")):
        write_inputs()
    yield folder
    effects.forget()


@pytest.fixture
def _among_inputs(inputs, monkeypatch, caplog):
    monkeypatch.chdir(inputs)
    caplog.set_level(logging.ERROR, "fedjax_ssp")


among_inputs = pytest.mark.usefixtures("_among_inputs")


def matching(patterns, keys=KEYS):
    return [key for key in keys if any(fnmatch(key, pattern) for pattern in patterns.split())]


def excepted(command):
    return [
        key for key in matching(" ".join(EXCEPTIONS[command])) if key not in OBEYED_DESPITE_A_PATTERN.get(command, ())
    ]


def other_value(key, keys):
    has_it = keys.get(key) == OTHER_VALUES[key]
    is_off_already = key == "data.standardise" and "data.label_column" not in keys  # it is on for tables alone
    return SECOND_VALUES[key] if has_it or is_off_already else OTHER_VALUES[key]


def is_named(key, message):
    return key in message or message.startswith(f"{key.partition('.')[0]}: ") or key in NAMED_BY_THE_FILES


def verdicts(keys, changed, *observers):
    """Return what happens when each of the `changed` keys is given another value. An observer takes all the keys."""

    @functools.cache
    def before(observer):
        try:
            return observer(keys)
        except fs.InputError:
            if len(changed) > 1:
                raise
            return REFUSED  # and the one key is there to lift that refusal

    def verdict(key):
        for observer in observers:
            expected = before(observer)
            try:
                if observer(keys | {key: other_value(key, keys)}) != expected:
                    return OBEYED
            except fs.InputError as error:
                return REFUSED if is_named(key, str(error)) else f"not named in: {error}"
        return IGNORED

    return {key: verdict(key) for key in changed}


def faults_in(found, must_obey=()):
    """Return the verdicts that break the rule."""

    def is_right(key, verdict):
        if key in must_obey:
            return verdict == OBEYED
        return verdict in (OBEYED, REFUSED) or (verdict == IGNORED and key in ONLY_ON_SOME_DATA)

    assert set(must_obey) <= set(found)
    return {key: verdict for key, verdict in found.items() if not is_right(key, verdict)}


def configured(observer):
    return lambda keys: observer(fs.load_config(None, keys))


def all_but(*commands):
    return [key for key in KEYS if not any(key in excepted(command) for command in commands)]


def with_exceptions(keys, command):
    """Return the keys with another value for each of the command's exceptions. local.steps rules out local.epochs."""
    return keys | {key: other_value(key, keys) for key in excepted(command) if key != "local.epochs"}


def test_every_key_has_another_value_and_a_run_that_must_obey_it():
    defaults = flatten(fs.Config())
    assert sorted(OTHER_VALUES) == sorted(KEYS)
    assert not [key for key in KEYS if OTHER_VALUES[key] == defaults[key]]
    obeyed = {key for run in RUNS.values() for key in matching(run.obeyed, matching(run.changed))}
    of_newton = matching(f"{OF_NEWTON} {OF_OTHER_ANALYSES}")
    assert not set(KEYS) - {*obeyed, *of_newton, *excepted("train"), *OBEYED_IN_OTHER_TESTS}


def test_the_manual_lists_each_commands_exceptions():
    page = (ROOT / "docs/reference/idle-keys.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| `(\w+)` \| (.*?) \|", page.partition("## One config")[2], re.MULTILINE)
    for command in EXCEPTIONS:
        cells = " ".join(keys for name, keys in rows if name == command)
        listed, obeyed = " ".join(re.findall("`(.*?)`", cells)), re.findall("except `(.*?)`", cells)
        assert [key for key in matching(listed) if key not in obeyed] == excepted(command), command


def test_a_key_that_is_dropped_or_refused_for_another_cause_is_found():
    def observer(keys):
        if "stop.time" in keys or "stop.updates" in keys:
            raise fs.InputError("stop.time: refused")
        return keys.get("seed")

    found = verdicts({}, ["seed", "local.steps", "stop.time", "stop.updates"], observer)
    assert list(faults_in(found)) == ["local.steps", "stop.updates"]
    assert list(faults_in(found, must_obey=["seed", "stop.time"])) == ["local.steps", "stop.time", "stop.updates"]


@pytest.mark.slow
@among_inputs
@pytest.mark.usefixtures("one_accelerator")
@pytest.mark.parametrize("name", RUNS)
def test_train(name):
    run = RUNS[name]
    skipped = {*excepted("train"), *ONLY_ON_SOME_DATA} - set(matching(run.obeyed))
    changed = [key for key in matching(run.changed) if key not in skipped]
    observers = map(configured, (effects.dealt_data_and_events, effects.programs, effects.whole_run))
    assert faults_in(verdicts(run.keys, changed, *observers), must_obey=matching(run.obeyed, changed)) == {}


@pytest.mark.slow
@among_inputs
@pytest.mark.usefixtures("one_accelerator")
@pytest.mark.parametrize("observer", [effects.dealt_data_and_events, effects.programs, effects.whole_run])
def test_the_exceptions_of_train_are_accepted_and_change_nothing(observer):
    """This also shows that an observer sees no difference where there is none."""
    passed_over = matching("compare.* runtime.min_sites runtime.timeout runtime.address runtime.module_folder")
    keys = WITH_MOMENTUM | {key: OTHER_VALUES[key] for key in passed_over}
    assert observer(fs.load_config(None, keys)) == observer(fs.load_config(None, WITH_MOMENTUM))


def fitted(keys):
    result = fs.train(config=fs.load_config(None, keys))
    return result.coefficients, result.summary, result.tables


def described(keys):
    return fs.describe(config=fs.load_config(None, keys))


@pytest.mark.slow
@among_inputs
def test_newton():
    keys = NEWTON | {"model.ridge": 1.0}  # under which the scale of the columns matters
    must_obey = matching(f"{OF_NEWTON} runtime.sites data.levels data.features data.where")
    assert faults_in(verdicts(keys, all_but("newton"), fitted), must_obey) == {}
    no_test_split = keys | {"data.test_share": 0.0}
    assert faults_in(verdicts(no_test_split, ["data.test_where"], fitted), ["data.test_where"]) == {}
    unnamed = keys | {"data.source": "held_out.csv", "data.devices": 4, "data.time_column": "days"}
    assert (
        faults_in(verdicts(unnamed, matching("data.devices data.partition data.alpha"), fitted), ["data.devices"]) == {}
    )
    assert fitted(with_exceptions(keys, "newton")) == fitted(keys)


@pytest.mark.slow
@among_inputs
def test_describe():
    must_obey = matching(
        "runtime.sites data.levels data.features data.device_column data.task model.family privacy.smallest_cell"
    )
    keys = TABLE | {"privacy.smallest_cell": 20}  # so that it matters how the people in a cell are counted
    assert faults_in(verdicts(keys, all_but("describe"), described), must_obey) == {}
    exceptions = with_exceptions(TABLE, "describe")
    by_condition = {"data.test_where": exceptions.pop("data.test_where")}  # which rules out data.test
    assert described(exceptions) == described(TABLE | by_condition) == described(TABLE)


@pytest.mark.slow
@among_inputs
def test_evaluate():
    model = fs.load_model("earlier_run")

    def scores(keys):
        return local_evaluation.evaluate(
            model, settings.for_validation(model, keys, Path("other_sites").resolve()), None, None
        )

    must_obey = matching("runtime.sites data.label_column data.device_column data.group_column data.missing")
    as_trained = {"model.name": "linear", "model.missing_values": "mark"}
    assert faults_in(verdicts(as_trained, all_but("evaluate"), scores), must_obey) == {}


def reached(target, command):
    """Return an observer of the config with which a command calls `target`, whose first argument is the experiment."""

    def observer(keys):
        with effects.without_tracing():
            config = fs.load_config(None, keys)
            return flatten(effects.arguments_at(target, lambda: command(config))[0].config)

    return observer


def outcome(observer, keys):
    try:
        return observer(keys)
    except fs.InputError as error:
        return str(error)


@pytest.mark.slow
@among_inputs
def test_plan_and_measure_work_on_the_run_that_train_would_make():
    """So they refuse the same keys. They accept the others, whether or not those change the timing."""
    train = reached("fedjax_ssp.api.run", lambda config: fs.train(config=config))
    plan = reached("fedjax_ssp.studies.planning.plan", lambda config: fs.plan(config=config))
    measure = reached(
        "fedjax_ssp.cli.commands.measure_step_seconds", lambda config: commands.measure(Namespace(config=config))
    )
    with mock.patch.object(commands, "set_up_jax"):
        for key in KEYS:
            keys = WITH_MOMENTUM | {key: other_value(key, WITH_MOMENTUM)}
            assert outcome(plan, keys) == outcome(train, keys), key
            if key == "model.trainer":
                assert outcome(measure, keys).startswith("model.trainer: measure times the step of a Flax model")
            else:
                assert outcome(measure, keys) == outcome(train, keys), key


def compared(keys):
    """Return the configs of all the trials and runs of a comparison, and its record. Nothing is trained."""
    configs = []

    def run(experiment, *_, **__):
        configs.append(flatten(experiment.config))
        return SimpleNamespace(
            summary={"loss": 1.0, "stopped_by": "time"}, metrics=[{"time": 1.0, "accuracy": 1.0, "loss": 0.0}]
        )

    with (
        effects.without_tracing(),
        mock.patch("fedjax_ssp.studies.comparison.run", run),
        mock.patch("fedjax_ssp.studies.tuning.run", run),
    ):
        command = functools.partial(fs.compare, config=fs.load_config(None, keys), seeds=[0])
        record = effects.arguments_at("fedjax_ssp.studies.comparison.write_json", command)[1]
    return configs, record


@pytest.mark.slow
@among_inputs
def test_compare():
    keys = WITH_MOMENTUM | {"compare.methods": ["nowait_ssp"]}
    trained = verdicts(
        WITH_MOMENTUM, all_but("compare"), reached("fedjax_ssp.api.run", lambda config: fs.train(config=config))
    )
    changed = [key for key in all_but("compare") if key != "compare.built_in_search"]
    found = verdicts(keys, changed, compared)
    assert faults_in(found, matching("compare.methods compare.score compare.target compare.settings")) == {}
    shared = [key for key in changed if not key.startswith("compare.")]
    assert {key: found[key] for key in shared} == {key: trained[key] for key in shared}
    assert found["compare.trials"] == found["compare.tuning_seeds"] == REFUSED
    tuned = keys | {
        "compare.trials": 1,
        "compare.search": {"nowait_ssp": {"local.learning_rate": {"low": 0.01, "high": 1}}},
    }
    searching = matching("compare.trials compare.tuning_seeds compare.search")
    assert faults_in(verdicts(tuned, searching, compared), searching) == {}
    built_in = ["compare.built_in_search"]
    assert faults_in(verdicts(keys | {"compare.trials": 1}, built_in, compared), built_in) == {}


def offered(study):
    """Return an observer of the config that a served study offers to its sites. `study` takes the config."""

    def observer(keys):
        config = fs.load_config(None, keys)
        return flatten(effects.arguments_at("fedjax_ssp.sites.coordinator.session.for_sites", lambda: study(config))[0])

    return observer


@pytest.mark.slow
@among_inputs
def test_a_coordinator_passes_on_or_refuses_each_key(tmp_path):
    """Sites run the code of the local commands, whose tests above show the effects."""
    federation, model = Federation(tmp_path, *SITES), fs.load_model("earlier_run")
    server = analyses.ServerAddress(federation.authority.folder, federation.address)

    def served(config):
        return serve(config, server.keys, server.address, federation.out)

    def evaluated(keys):
        config = settings.for_validation(model, keys)
        return offered(lambda _: analyses.evaluate(model, config, [], server, None))({})

    studies = {
        "train": (ON_TABLE, offered(served)),
        "newton": (NEWTON, offered(served)),
        "describe": (TABLE, offered(lambda config: analyses.describe(config, server, federation.out))),
        "evaluate": ({"model.name": "linear", "model.missing_values": "mark"}, evaluated),
    }
    for kind, (keys, observer) in studies.items():
        found = verdicts(keys, all_but(kind, "serve"), observer)
        assert faults_in(found, ["runtime.sites"]) == {}, kind
        assert found["data.device_column"] == REFUSED and found.get("data.test", REFUSED) == REFUSED, kind


@pytest.mark.slow
@among_inputs
def test_sites_obey_the_keys_that_say_how_to_read_their_files(tmp_path):
    folders = (tmp_path / str(number) for number in itertools.count())

    def served(keys):
        settings.for_newton(for_real_sites(fs.load_config(None, keys)))  # so that no site waits for a refused study
        federation = Federation(next(folders), "east")
        site = federation.join(
            "east", site_table(0, rows=200), expressions=fs.load_config(None, keys).expressions.shown
        )
        with mock.patch("fedjax_ssp.analysis.regression.write_run_report"):
            result = serve(fs.load_config(None, keys), federation.authority.folder, federation.address, federation.out)
        site.result(SOON)
        return result.coefficients

    changed = [key for key in matching("data.*") if key in all_but("serve", "newton") and key not in ONLY_ON_SOME_DATA]
    must_obey = matching("data.*_column data.features data.missing data.levels data.where", changed)
    found = verdicts(NEWTON | {"model.ridge": 1.0}, changed, served)
    assert faults_in(found, [key for key in must_obey if key not in ("data.device_column", "data.text_column")]) == {}
