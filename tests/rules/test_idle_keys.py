"""The workflows in which one config is given to several commands, and the refusals that need more than one key."""

import numpy as np
import pytest

import fedjax_ssp as fs
from fedjax_ssp.cli import main
from fedjax_ssp.config import to_toml
from fedjax_ssp.methods import METHODS
from fedjax_ssp.setup.defaults import with_method_defaults
from fedjax_ssp.setup.idle_keys import idle_in_training, refuse_keys
from fedjax_ssp.setup.user_code import UserCode
from fedjax_ssp.sites.coordinator.session import for_real_sites
from tests.helpers import BASE, BLOBS, DATA, ROOT, configure, flags, write
from tests.rules.key_effects import arguments_at
from tests.rules.other_values import site_table


def refuse_under_train(config):
    config = with_method_defaults(config, UserCode(), None)
    refuse_keys(config, idle_in_training(config, UserCode()))
    return config


@pytest.mark.parametrize(
    "keys",
    [
        *({"method.name": name} for name in METHODS),
        {"method.offer_every": 0},
        {"method.orthogonalise": 0},
        {"model.name": "transformer"},
        {"privacy.secure_sum": 2},
        {"privacy.level": "example", "privacy.epsilon": 3},
        {"method.name": "fedavg", "method.server_optimizer": "adam"},
    ],
    ids=str,
)
def test_a_config_with_its_defaults_written_out_is_accepted_again(keys, tmp_path):
    written = to_toml(refuse_under_train(fs.load_config(None, keys)))
    assert to_toml(refuse_under_train(fs.load_config(write(tmp_path / "config.toml", written)))) == written


def test_the_projects_configs_have_no_idle_keys():
    paths = [path for path in ROOT.glob("configs/**/*.toml") if "pretrained" not in path.read_text()]  # needs the hub
    configs = [config for config in map(fs.load_config, paths) if not config.is_exact_fit]
    assert len([*map(refuse_under_train, configs)]) >= 10


def test_a_resumed_run_keeps_the_keys_that_it_began_with():
    config = fs.load_config(None, {"data.device_column": "hospital"})
    assert for_real_sites(config, {"keys": {"data.device_column": "hospital"}}).data.device_column == "hospital"
    for earlier in (None, {"keys": {"data.device_column": None}}):
        with pytest.raises(fs.InputError, match=r"data\.device_column: would have no effect"):
            for_real_sites(config, earlier)


def test_a_key_that_comes_after_load_data_is_refused(tmp_path):
    site_table(0).to_csv(tmp_path / "rows.csv", index=False)
    keys = {"source": str(tmp_path / "rows.csv"), "label_column": "ill", "group_column": "none"}
    config = fs.Config(data=keys | {"features": ["age", "dose"]}, method={"name": "newton"})
    with pytest.raises(fs.InputError, match=r"data\.features: would have no effect, since load_data"):
        fs.train(data=fs.load_data(config), config=config.replace(data={"features": ["age"]}))


def test_describe_and_evaluate_read_by_the_declared_levels():
    rows, levels = site_table(0)[["dose", "grade", "ill"]], {"grade": [3, 2, 1]}
    config = fs.Config(data={"levels": levels}, method={"name": "newton"})
    table = fs.describe(fs.from_frame(rows, "ill"), config)
    assert [row["level"] for row in table if row["column"] == "grade" and row["level"]] == ["3", "2", "1"]
    model = fs.train(data=fs.from_frame(rows, "ill"), config=config).model
    assert fs.evaluate(model, fs.from_frame(rows, "ill"))["examples"] == len(rows)
    with pytest.raises(fs.InputError, match=r"data\.levels"):
        fs.evaluate(model, fs.from_frame(rows.assign(grade=rows.grade + 1), "ill"))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"method.proximal": 0.5}, r"method\.proximal: would have no effect"),
        ({"compare.settings": {"ssp": {"method.buffer": 2}}}, r"compare\.settings\.ssp\.method\.buffer: would have no"),
        ({"compare.search": {"all": {"method.mixing": [0.1, 0.2]}}}, r"compare\.search: method\.mixing would have no"),
    ],
)
def test_a_comparison_refuses_what_no_entrant_obeys(keys, message):
    with pytest.raises(fs.InputError, match=message):
        fs.compare(None, DATA, configure(keys), methods=["ssp", "fedbuff"])


@pytest.mark.slow
@pytest.mark.usefixtures("one_accelerator")
def test_train_takes_the_configs_that_a_comparison_writes(tmp_path, monkeypatch):
    """Each entrant ignores the other's key, and both ignore that of the config's own method."""
    monkeypatch.chdir(tmp_path)
    np.savez("blobs.npz", **BLOBS)
    keys = BASE | {"data.source": "blobs.npz", "stop.time": 2, "method.buffer": 2, "method.threshold": 3}
    keys |= {"method.name": "fedprox", "method.proximal": 0.5}
    assert main(["compare", *flags(keys), "--methods", "ssp", "fedbuff", "--seeds", "0", "--out", "both"]) == 0
    for path in ("both/best.toml", "both/ssp/seed-0/config.toml", "both/fedbuff/seed-0/config.toml"):
        method = arguments_at("fedjax_ssp.api.run", lambda path=path: main(["train", path]))[0].config.method
        assert (method.name, method.threshold, method.buffer) in (("ssp", 3, 10), ("fedbuff", 2, 2))


def test_a_fleet_table_replaces_the_synthetic_fleet_of_a_file():
    """That is how the config of a real run is simulated with its measured fleet."""
    config = fs.load_config(ROOT / "configs/four_devices.toml", {"fleet.table": "measured_fleet.csv"})
    assert refuse_under_train(config).fleet.slowest_step_seconds == fs.Config().fleet.slowest_step_seconds
    began_with = {"keys": {"method.name": "nowait_plus", "fleet.slowest_step_seconds": 0.1}}
    assert with_method_defaults(config, UserCode(), began_with).fleet.slowest_step_seconds == 0.1


def test_replay_takes_no_keys(capsys):
    assert main(["replay", "run", "--seed", "1"]) == 2
    assert "--seed" in capsys.readouterr().err
