"""Training accounts for every row, and `predict` for every value that it fills in."""

import json

import pandas as pd
import pytest

from fedjax_ssp.cli import main
from tests.helpers import PATIENTS, flags


@pytest.mark.slow
def test_rows_read_are_used_or_left_out_and_filled_values_are_counted(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    PATIENTS.assign(ill=PATIENTS.ill.mask(PATIENTS.index < 7)).to_csv("rows.csv", index=False)
    keys = {"data.source": "rows.csv", "data.label_column": "ill", "data.device_column": "hospital"}
    assert main(["train", *flags(keys | {"model.name": "linear", "stop.updates": 3}), "--out", "run"]) == 0
    summary = json.loads((tmp_path / "run/summary.json").read_text())
    assert (summary["rows_read"], summary["examples"], summary["rows_left_out"]) == (120, 113, {"no label": 7})
    training = pd.read_csv("run/by_device.csv").examples.sum()
    assert 0 < training < summary["examples"] - summary["test_examples"]  # the rest are for validation

    capsys.readouterr()
    assert main(["predict", "run", "rows.csv"]) == 0
    printed = capsys.readouterr()
    # Every 7th row lacks its age and every 11th its ward. Rows 0 and 77 lack both.
    assert "Missing values filled in: 29, in 27 of 120 rows (age 18, ward 11)." in printed.err
    assert len(printed.out.splitlines()) == 1 + 120
