"""No answer leaves a site unless the very rows behind it have passed the check against differencing."""

import pytest

import fedjax_ssp as fs
from fedjax_ssp.deploy.pool import as_json
from fedjax_ssp.disclosure.gate import NeedsOfficer
from fedjax_ssp.net import wire
from fedjax_ssp.sites.model_digest import model_digest
from fedjax_ssp.sites.site import data, review, study
from tests.analysis.trials import newton
from tests.sites.test_control import ROWS, StandingSite

WAITS = {"waits": True, "needs_officer": True}


@pytest.fixture(scope="module")
def model():
    return newton(ROWS, "ill").model


@pytest.fixture
def site(tmp_path, capsys):
    return StandingSite(tmp_path, capsys, "--auto-approve", "describe", "train")


def open_evaluation(site, model, keys=()):
    return site.open("evaluate", {"data.features": model.columns} | dict(keys), model=model_digest(**as_sent(model)))


def as_sent(model):
    return {"encoding": as_json(model._encoding), "model": wire.arrays(model._variables)}


def test_a_missing_code_for_an_absent_column_does_not_skip_the_check(site, model):
    """Scoring passes over such a code, since the model was trained on another table."""
    keys = {"data.missing": {"absent": [9]}}
    assert open_evaluation(site, model, keys) == {}
    assert site.order("score", **as_sent(model))["answer"]["examples"] == len(ROWS)
    ROWS[1:].to_csv(site.table, index=False)
    assert open_evaluation(site, model, keys) == WAITS


def test_a_table_that_changes_after_a_plain_joins_review_is_not_scored(site, model):
    site.state.stays = False
    assert open_evaluation(site, model) == {}
    ROWS[1:].to_csv(site.table, index=False)
    with pytest.raises(fs.InputError, match="table has changed"):
        site.order("score", **as_sent(model))


@pytest.mark.parametrize("kind", ["describe", "train", "evaluate"])
def test_a_study_whose_review_fails_is_refused_though_the_table_can_be_read(site, kind, monkeypatch):
    def fail(*_):
        raise fs.InputError("rows.csv: cannot be reviewed")

    monkeypatch.setattr(review, "review_description", fail)
    monkeypatch.setattr(review, "review_evaluation", fail)
    monkeypatch.setattr(review, "review_file", fail)
    assert site.open(kind) == {"refuses": "it cannot go on, and its own screen says why"}


def test_rows_that_only_the_model_reads_differently_wait_for_the_officer(site, model, monkeypatch):
    read_for = study.new_rows.read_for

    def without_the_first_row(*arguments):
        ROWS[1:].to_csv(site.table, index=False)
        found = read_for(*arguments)
        ROWS.to_csv(site.table, index=False)
        return found

    assert site.open("describe") == {}
    monkeypatch.setattr(study.new_rows, "read_for", without_the_first_row)
    assert open_evaluation(site, model) == {}
    with pytest.raises(NeedsOfficer, match="1 to 4 people"):
        site.order("score", **as_sent(model))
    assert "1 to 4 people" in site.command("approve", site.state.study)
    assert open_evaluation(site, model) == {}
    assert site.order("score", **as_sent(model))["answer"]


def test_a_description_is_of_the_rows_that_were_reviewed(site, monkeypatch):
    """A plain join can wait long at the terminal, and the table may change meanwhile."""
    site.state.stays = False
    decide = site.state.studies.decide
    site.open("describe")
    expected = wire.encode(site.order("describe"))[:]

    def decide_slowly(*arguments, **options):
        ROWS[1:].to_csv(site.table, index=False)
        return decide(*arguments, **options)

    (site.keys / "studies" / site.state.study / "study.json").unlink()
    monkeypatch.setattr(site.state.studies, "decide", decide_slowly)
    site.open("describe")
    assert wire.encode(site.order("describe"))[:] == expected


def test_a_waiting_study_does_not_read_the_table_at_each_poll(site, monkeypatch):
    site.open("describe")
    ROWS[1:].to_csv(site.table, index=False)
    monkeypatch.setattr(data, "_SETTLING_NANOSECONDS", 0)
    assert site.open("describe") == WAITS
    with monkeypatch.context() as unreadable:
        unreadable.setattr(data, "read_data", None)
        unreadable.setattr(data, "file_digest", None)
        assert site.open("describe") == WAITS
    (footprint,) = (site.keys / "answered").iterdir()
    footprint.unlink()
    assert site.open("describe") == {}


def test_a_refusal_during_a_review_stands(site, monkeypatch):
    site.open("describe")
    review_description = review.review_description

    def refused_meanwhile(*arguments):
        site.command("approve", site.state.study, "--refuse")
        return review_description(*arguments)._replace(differences=("A new concern.",))

    monkeypatch.setattr(review, "review_description", refused_meanwhile)
    assert "decided against" in site.open("describe")["refuses"]
    assert site.state.studies.find(site.state.study).state == "refused"
