"""Helps the tests that open the archives."""

import io
import tarfile
from pathlib import Path

import pandas as pd

from fedjax_ssp.cli import main


def unpack(folder, name="tables_and_sites.tar.xz"):
    with tarfile.open(Path(__file__).with_name(name)) as archive:
        archive.extractall(folder, filter="data")


def assert_predicts_as_released(folder, table, expected, capsys):
    capsys.readouterr()
    assert main(["predict", folder, table, "--probabilities"]) == 0
    predicted = pd.read_csv(io.StringIO(capsys.readouterr().out))
    pd.testing.assert_frame_equal(predicted, pd.read_csv(expected), atol=1e-4)
