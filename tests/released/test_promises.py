"""Released programs keep working, and released run folders open and continue as their release would."""

import csv
import json
import socket
from pathlib import Path

import numpy as np
import pytest

import fedjax_ssp as fs
from fedjax_ssp.cli import main
from fedjax_ssp.core.trees import nbytes
from fedjax_ssp.schedule.workload import MessageBytes
from tests.helpers import assert_close, events
from tests.released import changed_rules, program, runs
from tests.released.unpacking import unpack

ARCHIVES = sorted(Path(__file__).parent.glob("format_*.tar.xz"))
FORMAT_1_MODELS = {"gated": 1, "server_judge": 2}
# What `python program.py FOLDER` prints under release 6129f5b.
PROGRAM_FIGURES = [
    *(0.239824, 2.244504, 19, 1216, 1280, 10, 175, 0.486908, 0.966667),
    *(2.0, 1.28, 0.5832, 3.390408, 2.620462, 1.0, 1.1274, 1.6274),
]


@pytest.fixture(
    params=[ARCHIVES[0], *(pytest.param(path, marks=pytest.mark.slow) for path in ARCHIVES[1:])],
    ids=lambda path: path.name.partition(".")[0],
)
def _unpacked(request, tmp_path, monkeypatch):
    unpack(tmp_path, request.param.name)
    monkeypatch.chdir(tmp_path)


def assert_same_lines(lines, expected, tolerance):
    """A later release may add keys."""
    assert len(lines) == len(expected)
    for line, old in zip(lines, expected, strict=True):
        close = {key: pytest.approx(was, rel=tolerance) for key, was in old.items() if isinstance(was, float)}
        assert {key: line[key] for key in old} == old | close


def table(path):
    def value(cell):
        try:
            return float(cell)
        except ValueError:
            return cell

    with path.open(encoding="utf-8") as file:
        return [{name: value(cell) for name, cell in row.items()} for row in csv.DictReader(file)]


def test_a_program_that_uses_every_released_name_gives_the_same_figures(tmp_path):
    assert program.main(tmp_path) == pytest.approx(PROGRAM_FIGURES, rel=1e-4)


@pytest.mark.usefixtures("_unpacked")
@pytest.mark.parametrize("name", runs.RUNS)
def test_a_released_run_opens_and_continues_as_in_its_release(name, monkeypatch):
    folder = Path("stopped", name)
    if json.loads((folder / "run.json").read_text())["format_version"] == 1 and name in FORMAT_1_MODELS:
        # Its release charged each message these whole models, and that alone may differ.
        monkeypatch.setattr(
            "fedjax_ssp.setup.experiment.sent_bytes",
            lambda config, task, shapes: MessageBytes(*[FORMAT_1_MODELS[name] * nbytes(task.start)] * 3),
        )
    assert fs.load_model(folder, runs.module(name)).classes == ["x", "y", "z"]
    if name == "gated":
        assert main(["report", str(folder)]) == main(["predict", str(folder), "rows.csv"]) == 0
    assert_continues_as_released(name)


@pytest.mark.slow
@pytest.mark.parametrize("name", runs.TRANSFORMS)
def test_the_states_of_released_transforms_are_migrated(name, tmp_path, monkeypatch):
    unpack(tmp_path, "transforms.tar.xz")
    monkeypatch.chdir(tmp_path)
    assert_continues_as_released(name)


def assert_continues_as_released(name):
    folder, expected = Path("stopped", name), Path("continued", name)
    result, tolerance = runs.train(name, runs.CONTINUED), 1e-2 if name.endswith("bf16") else 1e-4
    assert_close(runs.flat_params(result.model), dict(np.load(expected / "params.npz")), tolerance)
    assert_same_lines(events(folder), events(expected), tolerance)
    assert_same_lines(table(folder / "metrics.csv"), table(expected / "metrics.csv"), tolerance)
    summary = json.loads((expected / "summary.json").read_text())
    volatile = ("wall_seconds", "accelerators", "format_version")
    assert_same_lines([result.summary], [{key: summary[key] for key in summary if key not in volatile}], tolerance)


@pytest.mark.usefixtures("_unpacked")
@pytest.mark.slow
def test_a_continued_run_is_not_charged_its_frozen_weights():
    before = events(Path("stopped/gated"))
    summary, after = runs.train("gated", runs.CONTINUED).summary, events(Path("stopped/gated"))
    arrivals = sum(event["kind"] == "arrival" for event in after)
    assert after[: len(before)] == before and summary["bytes_up"] == arrivals * 4 * (4 * 3 + 3)


@pytest.mark.usefixtures("_unpacked")
@pytest.mark.slow
def test_a_released_comparison_continues_as_in_its_release():
    assert runs.compare(runs.CONTINUED) == 0
    assert_same_lines(table(Path("stopped/both/comparison.csv")), table(Path("continued/comparison.csv")), 1e-4)


@pytest.fixture
def _changed_rules(tmp_path, monkeypatch):
    unpack(tmp_path, "changed_rules.tar.xz")
    monkeypatch.chdir(tmp_path)


@pytest.mark.usefixtures("_changed_rules")
@pytest.mark.parametrize(
    "name", [name if name == "as_typed" else pytest.param(name, marks=pytest.mark.slow) for name in changed_rules.RUNS]
)
@pytest.mark.slow
def test_a_run_of_format_2_predicts_and_continues_by_its_own_rules(name):
    assert_close(changed_rules.answers(name), np.load("answers.npz")[name], 1e-4)
    for stop in (4, changed_rules.CONTINUED):
        model = changed_rules.train(name, stop).model
    assert_close(changed_rules.flat_params(model), dict(np.load(f"{name}.continued.npz")), 1e-3)


@pytest.mark.usefixtures("_changed_rules")
@pytest.mark.slow
def test_released_keys_accounts_and_served_runs_go_on():
    pytest.importorskip("cryptography", reason="needs the sites extra")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    assert fs.load_model("east").classes == ["a", "b"]
    assert not any(changed_rules.serve(port, "served", changed_rules.SITES, "--stop.updates", "8"))
    assert_close(changed_rules.flat_params(fs.load_model("east")), dict(np.load("served.continued.npz")), 1e-4)

    (before,) = json.loads(Path("east/privacy.json").read_text())["spent"]
    for name in changed_rules.SITES:
        Path(name, "policy.toml").write_text('classes = ["a", "b"]')
    private = ["--privacy.level", "example", "--privacy.epsilon", "8", "--data.ignore_columns", "ward"]
    assert not any(changed_rules.serve(port, "private", changed_rules.SITES, *private, "--stop.updates", "8"))
    after = json.loads(Path("east/privacy.json").read_text())["spent"]
    assert after[0] == before and sum(entry["steps"] for entry in after) == 2 * before["steps"] + 1
