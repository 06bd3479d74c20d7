"""A local `runtime.sites` gives the result that the selected sites' data gives alone."""

import json

import numpy as np
import pandas as pd
import pytest

import fedjax_ssp as fs
from fedjax_ssp.cli import main
from fedjax_ssp.setup.federation import find_sites
from tests.helpers import BLOBS, DATA, configure, experiment, flags, write
from tests.rules.other_values import site_table

CHOSEN = ["east", "south"]
KEYS = {"data.label_column": "ill", "data.features": ["age", "dose", "ward"], "data.group_column": "none"}
TABLES = {"east": site_table(0), "north": site_table(1).assign(ward="moon", dose="broken"), "south": site_table(2)}


def write_sites(folder, names):
    folder.mkdir()
    for name in names:
        TABLES[name].to_csv(folder / f"{name}.csv", index=False)
    return str(folder)


def results(keys, data=None):
    config = fs.load_config(None, KEYS | keys)
    fit = fs.train(data=data, config=config.replace(method={"name": "newton"}))
    return fs.describe(data, config), fit.coefficients, fit.summary["examples"]


@pytest.mark.parametrize("form", ["folder", "column", "frame"])
def test_the_site_that_is_left_out_is_not_even_read(form, tmp_path):
    """Its table has a level of its own, and a column that would be refused."""
    expected = results({"data.source": write_sites(tmp_path / "chosen", CHOSEN)})
    keys, data = {"runtime.sites": CHOSEN}, None
    rows = pd.concat([table.assign(hospital=name) for name, table in TABLES.items()])
    if form == "folder":
        keys["data.source"] = write_sites(tmp_path / "all", TABLES)
    elif form == "column":
        keys |= {"data.source": write(tmp_path / "all.csv", rows.to_csv(index=False)), "data.device_column": "hospital"}
    else:
        data = fs.from_frame(rows.assign(dose=pd.to_numeric(rows.dose, errors="coerce")), "ill", "hospital")
    assert results(keys, data) == expected


def test_arrays_keep_the_selected_devices_and_a_common_test_set():
    data = experiment(
        {"runtime.sites": ["1", "3"]},
        data=fs.from_arrays(BLOBS["x"], BLOBS["y"], device=BLOBS["device"], test=DATA.test[:2]),
    ).federation.data
    np.testing.assert_array_equal(data.x[data.rows], BLOBS["x"][np.isin(BLOBS["device"], [1, 3])])
    assert data.sizes.tolist() == [12, 20] and len(data.test.y) == len(BLOBS["y_test"])


def test_devices_with_files_of_their_own_are_selected_in_the_fleet_table(tmp_path):
    table = write(tmp_path / "fleet.csv", "device,data\n" + "".join(f"{name},{name}.csv\n" for name in TABLES))
    config = configure({"runtime.engine": "threads", "fleet.table": table, "runtime.sites": CHOSEN})
    assert list(find_sites(config)) == CHOSEN


def test_an_unknown_site_and_data_without_sites_are_refused(tmp_path):
    keys = {"data.source": write_sites(tmp_path / "all", TABLES), "runtime.sites": ["eest"]}
    with pytest.raises(fs.InputError, match=r"runtime\.sites: .* has no site 'eest'\. Did you mean east"):
        results(keys)
    with pytest.raises(fs.InputError, match=r"runtime\.sites: .* names no sites"):
        results(keys | {"data.source": str(tmp_path / "all/east.csv")})


@pytest.mark.slow
@pytest.mark.usefixtures("one_accelerator")
def test_a_run_of_some_sites_is_evaluated_and_replayed_on_them(tmp_path, capsys):
    source, run = write_sites(tmp_path / "all", TABLES), str(tmp_path / "run")
    keys = flags({"data.source": source, "data.label_column": "ill", "model.name": "linear", "method.name": "ssp"})
    keys += ["--data.features", "age", "dose", "--data.group_column", "none", "--stop.updates", "6"]
    assert main(["train", *keys, "--runtime.sites", *CHOSEN, "--out", run]) == 0
    assert pd.read_csv(f"{run}/by_device.csv").device.tolist() == CHOSEN
    capsys.readouterr()
    assert main(["evaluate", run, source, "--runtime.sites", "south"]) == 0
    assert json.loads(capsys.readouterr().out)["examples"] == len(TABLES["south"])
    assert main(["replay", run]) == 0
    assert float(capsys.readouterr().out.split("=")[1]) < 1e-5
