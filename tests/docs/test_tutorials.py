"""Runs each tutorial's blocks as they stand, and checks the output and the claims that its text gives.

A `sh` block installs the library, and is not run. A `text` block shows what an earlier block prints.
"""

import json
import os
import pty
import re
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from tests.helpers import code_blocks

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("one_accelerator", "in_an_empty_folder")]
NUMBER = re.compile(r"\d+(?:\.\d+)?")
PATIENCE = 200  # seconds


@pytest.fixture
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")


def blocks(tutorial, language):
    return [text for its_language, text in code_blocks(f"docs/tutorials/{tutorial}.md") if its_language == language]


def run(command, stdin=subprocess.DEVNULL):
    """Run a block in a shell, and return all that it prints."""
    done = subprocess.run(
        ["bash", "-ec", command],
        stdin=stdin,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=PATIENCE,
    )
    assert done.returncode == 0, done.stdout
    return done.stdout


def assert_shown(shown, printed, any_numbers=False):
    """Check that each line that a page shows is part of a printed line. Spacing may differ, and `...` is any text."""

    def plain(text):
        if any_numbers:
            text = NUMBER.sub("0", text).replace(" (0 to 0)", "")
        return re.sub(" +", " ", text)

    for line in plain(shown).splitlines():
        pattern = ".*".join(re.escape(part.strip()) for part in line.split("..."))
        assert re.search(pattern, plain(printed)), f"{line!r} is not in:\n{printed}"


def numbers(text):
    return [float(number) for number in NUMBER.findall(text)]


def test_simulate_and_compare():
    (config,) = blocks("simulate-and-compare", "toml")
    train, plan, compare = blocks("simulate-and-compare", "bash")
    summary_shown, plan_shown, race_shown = blocks("simulate-and-compare", "text")
    Path("digits.toml").write_text(config)

    assert_shown(summary_shown, run(train), any_numbers=True)
    summary = json.loads(Path("first/summary.json").read_text())
    assert summary["accuracy"] >= 0.93
    assert summary["time"] == pytest.approx(4, abs=1)
    assert summary["utilisation"] == pytest.approx(1)
    report = Path("first/report.html").read_text(encoding="utf-8")
    assert ">Progress<" in report and ">Timeline<" in report

    assert_shown(plan_shown, run(plan))

    assert_shown(race_shown, run(compare), any_numbers=True)
    race = pd.read_csv("race/comparison.csv").groupby("method").median(numeric_only=True)
    seconds_shown = {line.split()[0]: numbers(line)[0] for line in race_shown.splitlines()[1:5]}
    assert race["time_to_target"].to_dict() == pytest.approx(seconds_shown, rel=0.25)
    assert race["bytes_to_target"].idxmin() == "nowait_plus"


def test_train_your_own_flax_model(capsys):
    names = {"__name__": "__main__"}
    printed = []
    for block in blocks("own-flax-model", "python"):
        exec(block, names)
        if output := capsys.readouterr().out:
            printed.append(output)
    shown = blocks("own-flax-model", "text")
    first, resumed, is_exact, refusal, predictions = zip(shown, printed, strict=True)

    for accuracies_shown, accuracies in (first, resumed):
        assert numbers(accuracies) == pytest.approx(numbers(accuracies_shown), abs=0.03)
    for pair in (is_exact, refusal, predictions):
        assert_shown(*pair)
    assert all(Path("run", part).exists() for part in ("model", "checkpoints", "metrics.csv", "report.html"))


def test_a_study_across_sites():
    from tests.sites.federation import free_port, wait_until  # needs the sites extra

    port = str(free_port())
    commands, shown = (
        [block.replace("8443", port) for block in blocks("study-across-sites", language)]
        for language in ("bash", "text")
    )
    make, invite, policies, join_north, join_south, describe, serve, approve, pool, audit = commands
    invited, table1, waiting, question, result, pooled_result, log = shown
    Path("make_patients.py").write_text(*blocks("study-across-sites", "python"))
    Path("study.toml").write_text(*blocks("study-across-sites", "toml"))

    run(make)
    assert_shown(invited, run(invite))
    run(policies)
    with ExitStack() as terminals:
        sites = [start(join_north, "north.log", terminals), start(join_south, "south.log", terminals)]
        assert_shown(table1, run(describe))

        coordinator = start(serve, "coordinator.log", terminals)
        wait_until(lambda: waiting in Path("coordinator.log").read_text(), PATIENCE)
        assert_shown(question, run_at_a_terminal(approve, answer="y\n"))
        assert coordinator.wait(PATIENCE) == 0
        assert_shown(result, Path("coordinator.log").read_text())
        assert all(site.poll() is None for site in sites)

    assert_shown(pooled_result, run(pool))
    assert_shown(log, run(audit))

    patients = pd.concat([pd.read_csv("north.csv"), pd.read_csv("south.csv")])
    expected = pytest.importorskip("statsmodels.formula.api").logit("ill ~ age + smoker", patients).fit(disp=0)
    for folder in ("fit", "check"):
        np.testing.assert_allclose(pd.read_csv(f"{folder}/coefficients.csv")["estimate"], expected.params, rtol=1e-6)
    received = [
        file for folder in ("coordinator", "table", "fit") for file in Path(folder).rglob("*") if file.is_file()
    ]
    assert not any(re.search(rb"(north|south)-\d", file.read_bytes()) for file in received)


def test_the_protocol_of_a_trial():
    from statsmodels.duration.survfunc import survdiff
    from statsmodels.formula.api import logit, ols, wls

    from tests.sites.federation import free_port, wait_until

    port = str(free_port())
    make, invite, join, serve, approve, read, audit = (
        block.replace("8443", port) for block in blocks("protocol-of-a-trial", "bash")
    )
    waiting, question, results, sent = blocks("protocol-of-a-trial", "text")
    Path("make_clinics.py").write_text(*blocks("protocol-of-a-trial", "python"))
    Path("plan.toml").write_text(*blocks("protocol-of-a-trial", "toml"))

    run(make)
    run(invite)
    with ExitStack() as terminals:
        start(join, "clinics.log", terminals)
        coordinator = start(serve, "coordinator.log", terminals)
        wait_until(lambda: Path("coordinator.log").read_text().count("has yet to approve") == 4, PATIENCE)
        assert waiting in Path("coordinator.log").read_text()
        assert_shown(question, run_at_a_terminal(approve, answer="y\n" * 4))
        assert coordinator.wait(PATIENCE) == 0, Path("coordinator.log").read_text()
    assert_shown(results, run(read))
    assert_shown(sent, run(audit))
    assert all(len(list(Path(clinic, "studies").glob("*/study.json"))) == 1 for clinic in ("KY", "MN", "MS", "NY"))

    women = pd.concat(map(pd.read_csv, Path("clinics").iterdir())).rename(columns=lambda name: name.replace(".", "_"))
    women = women[women.Birth_outcome.str.contains("birth")].assign(treated=lambda rows: 1 * (rows.Group == "T"))
    assert len(women) == 812
    seen = women.dropna(subset="V5_PD_avg").reset_index()
    spline = "cr(Age, knots=[25], lower_bound=20, upper_bound=35, constraints='center')"
    adjusted = ols(f"V5_PD_avg ~ treated + BL_PD_avg + {spline} + Clinic", seen).fit()
    chance = logit("treated ~ BL_PD_avg + Age + Black + Clinic", seen).fit(disp=0).predict()
    weighted = wls("V5_PD_avg ~ treated", seen, weights=1 / np.where(seen.treated, chance, 1 - chance)).fit(
        cov_type="HC0"
    )
    for name, expected in (("Adjusted", adjusted), ("Weighted", weighted)):
        row = pd.read_csv(f"study/{name}/coefficients.csv", index_col="term").loc["treated"]
        np.testing.assert_allclose(row[:2], [expected.params.treated, expected.bse.treated], rtol=1e-5)
    days = women.GA_at_outcome.to_numpy()
    log_rank = survdiff(days.clip(max=259), days < 259, women.treated.to_numpy(), strata=women.Clinic.to_numpy(str))
    np.testing.assert_allclose(pd.read_csv("study/Time to birth/tests.csv").statistic, log_rank[0], rtol=1e-5)

    report = Path("study/report.html").read_text(encoding="utf-8")
    assert all(f">{title}<" in report for title in ("Flow of rows", "Table 1", "Balance", "Survival"))
    run("fedjax-ssp protocol plan.toml --out rehearsal")
    for table in ("Baseline/table1.csv", "Time to birth/kaplan_meier.csv", "Weighted/site_estimates.csv"):
        pd.testing.assert_frame_equal(pd.read_csv(f"study/{table}"), pd.read_csv(f"rehearsal/{table}"))


def start(command, log, terminals):
    """Start a block that keeps running. It is killed when `terminals` closes."""
    with Path(log).open("w") as output:
        process = subprocess.Popen(
            ["bash", "-ec", command], stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
        )

    def kill():
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()

    terminals.callback(kill)
    return process


def run_at_a_terminal(command, answer):
    keyboard, terminal = pty.openpty()
    try:
        os.write(keyboard, answer.encode())
        return run(command, stdin=terminal)
    finally:
        os.close(keyboard)
        os.close(terminal)
