"""What trains nothing does not wait for JAX."""

import json
import subprocess
import sys

import pytest

import fedjax_ssp as fs
from fedjax_ssp import exports
from fedjax_ssp.cli import main
from fedjax_ssp.cli.registry import COMMANDS

JAX = {"jax", "jaxlib", "flax", "optax", "orbax"}
TABLE = "--data.source rows.csv --data.label_column ill"
RUN_COMMANDS = """
from fedjax_ssp.cli import command
for line in {lines!r}:
    try:
        assert command(line.split()) == 0, line
    except SystemExit as stop:
        assert stop.code == 0, line
"""


@pytest.fixture(autouse=True)
def _table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = [f"{20 + at % 47},{'fm'[at % 3 == 0]},{at % 2}\n" for at in range(200)]
    (tmp_path / "rows.csv").write_text("age,sex,ill\n" + "".join(rows))


def imported_by(program):
    """Return the modules that a program imports in a fresh process."""
    program += "\nimport json, sys; print(json.dumps(list(sys.modules)))"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return set(json.loads(done.stdout.splitlines()[-1]))


def test_the_help_and_the_commands_on_keys_import_neither_jax_nor_pandas():
    lines = ["--help", "--version", "train --help-keys", *(f"{name} --help" for name in COMMANDS)]
    lines += ["invite north --keys keys --url https://127.0.0.1:8443 --out north.inv", "revoke north --keys keys"]
    lines += ["policy --keys site --forbid-column hiv", "approve --keys site --list", "audit --keys site"]
    assert not imported_by(RUN_COMMANDS.format(lines=lines)) & {*JAX, "pandas", "scipy", "matplotlib"}


def test_describe_and_report_import_no_jax():
    assert main(f"train {TABLE} --method.name newton --out fit".split()) == 0
    assert not imported_by(RUN_COMMANDS.format(lines=[f"describe {TABLE} --out table", "report fit"])) & JAX


def test_reading_and_describing_from_python_imports_no_jax():
    program = """
import fedjax_ssp as fs, pandas as pd
config = fs.load_config(None, {"data.source": "rows.csv", "data.label_column": "ill"})
fs.load_data(config)
assert fs.describe(config=config) and fs.describe(fs.from_frame(pd.read_csv("rows.csv"), "ill"))
"""
    assert not imported_by(program) & {*JAX, "matplotlib", "scipy.special", "scipy.sparse"}


def test_the_collector_is_off_while_a_command_imports_jax_and_on_afterwards():
    program = """
import gc, sys
from fedjax_ssp.cli import command
collecting = []
sys.addaudithook(lambda event, given: event == "import" and given[0] == "jax" and collecting.append(gc.isenabled()))
assert command(["predict", "nowhere", "rows.csv"]) == 2
assert collecting and not any(collecting) and gc.isenabled() and gc.get_freeze_count()
"""
    assert "jax" in imported_by(program)


def test_type_checkers_and_programs_see_the_same_public_names():
    assert fs.__all__ == exports.__all__ == dir(fs)
    assert all(getattr(fs, name) is getattr(exports, name) for name in fs.__all__)
