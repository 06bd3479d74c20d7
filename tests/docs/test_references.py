"""The generated references, the docstrings behind them, and the help."""

import doctest
import importlib.util
import inspect
import re
import shlex

import pytest

import fedjax_ssp as fs
from fedjax_ssp.cli.arguments import parse
from fedjax_ssp.cli.registry import COMMANDS
from fedjax_ssp.config import flatten
from scripts import write_references
from tests.helpers import ROOT, code_blocks


@pytest.mark.parametrize("page", write_references.PAGES)
def test_a_reference_is_up_to_date(page):
    written = (write_references.DOCS / page).read_text(encoding="utf-8")
    assert written == write_references.PAGES[page](), "run scripts/write_references.py"


def test_every_public_function_describes_each_argument():
    for function in filter(inspect.isfunction, (getattr(fs, name) for name in fs.__all__)):
        lines = re.findall(r"^    (\w[\w, ]*): ", inspect.getdoc(function).partition("Args:")[2], re.MULTILINE)
        assert set(inspect.signature(function).parameters) <= set(", ".join(lines).split(", ")), function.__name__


@pytest.mark.slow
def test_every_public_names_example_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(write_references.PRELUDE, given := {})
    for name in fs.__all__:
        if name == "TorchTrainer" and not importlib.util.find_spec("torch"):
            continue
        example = doctest.DocTestParser().get_doctest(getattr(fs, name).__doc__, dict(given), name, None, 0)
        failed, tried = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(example)
        assert tried and not failed, name


@pytest.mark.slow
def test_the_readmes_python_runs_as_it_stands(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (program,) = (text for language, text in code_blocks("README.md") if language == "python")
    exec(program, names := {"__name__": "__main__"})
    assert names["result"].summary["accuracy"] > 0.9 and (tmp_path / "run/report.html").exists()


@pytest.mark.parametrize("command", ["", *COMMANDS])
def test_a_help_fits_a_screen_and_begins_with_examples_that_parse(command, capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("COLUMNS", "100")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "run.toml").touch()
    with pytest.raises(SystemExit):
        parse([*command.split(), "--help"])
    text = capsys.readouterr().out
    title, *examples = text.partition("\n\n")[0].splitlines()
    assert title == "Examples:" and examples and len(text.splitlines()) <= 32
    for example in examples if command else examples[:-1]:
        assert parse(shlex.split(example.partition(" > ")[0])[1:]).command.__name__ == (command or "train")


def test_every_key_is_a_flag_away(capsys):
    for words, start in (([], ""), (["privacy"], "privacy.")):
        with pytest.raises(SystemExit):
            parse(["train", "--help-keys", *words])
        listed = re.findall(r"^  --(\S+)", capsys.readouterr().out, re.MULTILINE)
        assert listed == [key for key in flatten(fs.Config()) if key.startswith(start)]


def test_the_architecture_names_files_that_exist():
    text = (ROOT / "docs/explanation/architecture.md").read_text(encoding="utf-8")
    paths = re.findall(r"`(\w+/[\w/.]*)`", text)
    assert paths
    assert [path for path in paths if not (ROOT / "fedjax_ssp" / path).exists() and not (ROOT / path).exists()] == []
