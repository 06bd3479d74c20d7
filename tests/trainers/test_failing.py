"""What a run says and saves when its trainers keep failing, or overfit."""

import logging

import numpy as np
import pytest

import fedjax_ssp as fs
from fedjax_ssp.report.formatting import summary_rows
from fedjax_ssp.run.advice import warnings_about_trainers
from fedjax_ssp.setup.experiment import prepare
from fedjax_ssp.setup.user_code import UserCode
from fedjax_ssp.trainers.messages import showing_messages
from tests.trainers.linear import Linear


class Failing(Linear):
    """Has a running statistic that halves in each job. After two jobs it raises, or its loss is NaN."""

    def __init__(self, device, fault=None):
        super().__init__(device)
        self.weights["running_var"] = np.ones(1, np.float32)
        self.fault, self.jobs = fault, 0

    def train(self, steps):
        self.jobs += 1
        self.weights["running_var"] /= 2
        if self.jobs > 2 and self.fault == "raise":
            raise RuntimeError("a bad file")
        return super().train(steps) * (np.nan if self.jobs > 2 and self.fault else 1)


def test_trainers_that_keep_failing_are_named_and_hold_no_statistic_back(caplog):
    config = fs.Config(method={"name": "fedavg"}, stop={"updates": 24})
    result = fs.train(trainers=[Failing(0), Failing(1, "raise"), Failing(2, "nan")], config=config)
    assert [row["steps"] for row in result.by_device] == [8 * 5, 2 * 5, 2 * 5]
    assert result.summary["lost_steps"] == 2 * 6 * 5
    assert ("Trainers that keep failing", "1, 2, with 78% of the training examples") in summary_rows(result.summary)
    assert "Do not rely on this model" in caplog.text
    assert "Trainer 2: one job is lost, since its loss or its weights are not finite" in caplog.text
    assert result.weights["running_var"] == pytest.approx(2.0**-8, rel=1e-4)


def test_only_a_steered_run_whitens_by_default_and_a_run_with_no_stop_says_so(caplog):
    def whitening(**keys):
        return prepare(fs.Config(method=keys), None, UserCode(trainers=[Linear()])).config.method.whiten

    assert (whitening(), whitening(steer=False), whitening(steer=False, whiten=2)) == (4, 1, 2)
    assert "No stop is given" in caplog.text


@pytest.mark.parametrize(("last", "warnings"), [(0.42, 0), (0.6, 1)])
def test_a_test_loss_that_has_risen_again_is_named(last, warnings):
    rows = [{"updates": updates, "loss": loss} for updates, loss in ((0, 0.7), (11, 0.4), (50, None), (99, last))]
    found = list(warnings_about_trainers({"failing_devices": [], "loss": last}, rows))
    assert ["0.4 after 11 updates" in warning for warning in found] == [True] * warnings


def test_a_program_without_logging_sees_the_notes(monkeypatch, capsys):
    log = logging.getLogger("fedjax_ssp")
    for owner, name, value in ((logging.root, "handlers", []), (log, "handlers", []), (log, "propagate", True)):
        monkeypatch.setattr(owner, name, value)
    monkeypatch.setattr(log, "level", logging.NOTSET)
    with showing_messages():
        log.info("To withdraw")
    log.info("Afterwards")
    assert capsys.readouterr().err == "To withdraw\n"
