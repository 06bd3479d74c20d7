"""Whole served runs."""

import json

import numpy as np
import pandas as pd
import pytest

import fedjax_ssp as fs
from fedjax_ssp.net import wire
from fedjax_ssp.net.trust.client import Client
from fedjax_ssp.sites.site import join
from fedjax_ssp.sites.site.trainer import Trainer
from fedjax_ssp.storage.folder import RunFolder
from fedjax_ssp.studies.replay import largest_difference
from tests.helpers import EDEN, assert_close, events, run_command
from tests.sites.federation import KEYS, SOON, TABLES, Federation, in_background, wait_until


def assert_replays(federation):
    assert largest_difference(RunFolder(federation.out), str(federation.folder / "tables")) < 1e-4


@pytest.mark.slow
@pytest.mark.usefixtures("exact_figures")
def test_rounds_give_the_simulators_model_and_each_site_has_it(tmp_path):
    federation, keys = Federation(tmp_path, *TABLES), {"method.name": "scaffold", "stop.updates": 12}
    sites = [federation.join(name) for name in TABLES]
    result = federation.serve(keys).result(SOON)
    simulated = fs.train(config=fs.load_config(None, KEYS | keys | {"data.source": str(tmp_path / "tables")}))
    assert_close(result.params, simulated.params)
    assert result.summary["auc"] == pytest.approx(simulated.summary["auc"], abs=0.01)
    for name, site, row in zip(TABLES, sites, simulated.by_device, strict=True):
        assert site.result(SOON)["auc"] == pytest.approx(row["auc"])
        assert (fs.load_model(tmp_path / name).predict(TABLES[name]) == result.model.predict(TABLES[name])).all()


@pytest.mark.slow
def test_what_is_rare_stays_at_the_site_and_all_that_leaves_is_logged(tmp_path, answers, caplog):
    north = TABLES["north"].reset_index(drop=True)
    north.loc[:3, "ward"] = "zanzibar"
    federation = Federation(tmp_path, "north", "south")
    serving = federation.serve(EDEN | {"method.name": "nowait_plus"})
    wait_until(lambda: "Listening" in caplog.text or federation.out.exists())
    told = wait_until(lambda: dry_run_or_none(federation.joining("north", north)))
    assert "heart, lung, skin" in told and "zanzibar" not in told
    assert not answers and not federation.authority.members()["north"].is_used
    sites = [federation.join("north", north), federation.join("south")]
    assert serving.result(SOON).model.classes == ["no", "yes"] and all(site.result(SOON) for site in sites)
    assert not any(word in answer for _, answer in answers for word in (b"zanzibar", bytes(tmp_path)))
    assert "confusion" in json.loads((federation.out / "curves.json").read_text())
    tallies = [wire.decode(answer)["answer"]["answer"] for kind, answer in answers if kind == "evaluate"]
    assert tallies and all(not tally["ranked"].size and (tally["groups"][:, 2] >= 5).all() for tally in tallies)
    logged = {(line["kind"], line["bytes"]) for name in ("north", "south") for line in federation.sent(name)}
    assert {(kind, len(answer)) for kind, answer in answers if kind in ("open", "prepare", "finish")} <= logged
    assert federation.jobs("north") + federation.jobs("south") >= len(events(federation.out, "arrival"))


def dry_run_or_none(joining):
    try:
        return join.dry_run(joining, None)
    except fs.InputError:  # the default keys do not fit, and the coordinator is not up yet
        return None


@pytest.mark.slow
@pytest.mark.usefixtures("any_finite_loss")  # its jobs are far too long, to keep the sites busy
def test_sites_come_late_are_turned_away_and_revoked_while_the_run_goes_on(tmp_path, caplog, monkeypatch):
    caplog.set_level("INFO", "fedjax_ssp")
    federation, stop = Federation(tmp_path, "north", "south", "west", "absent"), []
    monkeypatch.setattr("fedjax_ssp.api._Observer.__call__", lambda observer, rows: bool(stop))
    keys = {"runtime.min_sites": 2, "stop.updates": 10**8, "method.name": "nowait_plus", "local.steps": 2000}
    serving, north = federation.serve(keys | {"method.offer_every": 2000}), federation.join("north")
    wait_until(lambda: "'north' is ready" in caplog.text)
    with pytest.raises(fs.InputError, match="no column age"):
        federation.join("west", TABLES["west"].drop(columns="age")).result(SOON)
    west = federation.join("west")
    wait_until(lambda: federation.jobs("west"))
    with pytest.raises(fs.InputError, match="has the label 'maybe', but the classes are fixed as no, yes"):
        federation.join("south", TABLES["south"].replace({"ill": {"no": "maybe"}})).result(SOON)
    south = federation.join("south")
    wait_until(lambda: federation.jobs("south") > 2 and (federation.out / "report.html").exists())
    assert "<td>absent</td><td>waiting</td>" in (federation.out / "report.html").read_text()
    federation.invite("east")
    east = federation.join("east", TABLES["north"].iloc[::2].assign(age=lambda rows: rows.age + 0.5))
    wait_until(lambda: federation.jobs("east") > 2)
    federation.authority.revoke("west")
    with pytest.raises(fs.RunError, match="revoked"):
        west.result(SOON)
    jobs = federation.jobs("east")
    wait_until(lambda: federation.jobs("east") > jobs + 5 and "gone: west" in caplog.text)
    stop.append(True)
    result = serving.result(SOON)
    assert all(site.result(SOON)["auc"] > 0.6 for site in (north, south, east))
    steps = {row["device"]: row["steps"] for row in result.by_device}
    assert list(steps) == ["absent", "north", "south", "west", "east"] and [*map(bool, steps.values())] == [
        0,
        1,
        1,
        1,
        1,
    ]
    assert set(pd.read_csv(federation.out / "measured_fleet.csv").device) == {"north", "south", "west", "east"}
    assert_replays(federation)


@pytest.mark.slow
def test_a_site_that_answers_nonsense_is_named_and_the_others_train_on(tmp_path, monkeypatch, caplog):
    work, evaluate = Trainer._work, Trainer._disclose
    lies = iter([{"upload": {"0": np.ones(3)}}, {"computing": "soon"}])

    def lying_work(site, order):
        return work(site, order).model_copy(update=next(lies, {}) if site._state.name == "west" else {})

    def lying_scores(site, *asked):
        tally = evaluate(site, *asked)
        lie = {"confusion": np.array([[10**12, 0, 1]])} if asked[0].name == "evaluate" else {"summed_loss": "low"}
        return tally._replace(**lie) if site._state.name == "west" else tally

    monkeypatch.setattr(Trainer, "_work", lying_work), monkeypatch.setattr(Trainer, "_disclose", lying_scores)
    federation = Federation(tmp_path, "north", "west")
    sites = [federation.join(name) for name in ("north", "west")]
    result = federation.serve().result(SOON)
    assert [line["device"] for line in events(federation.out, "refused", "leave")] == ["west", "west"]
    assert "its answer to work has the wrong form" in caplog.text and all(site.result(SOON) for site in sites)
    assert result.summary["auc"] == result.by_device[0]["auc"] > 0.7 and result.by_device[1]["auc"] is None


@pytest.mark.slow
def test_a_sites_error_stays_with_it_and_a_finished_run_can_be_extended(tmp_path, caplog):
    federation = Federation(tmp_path, "north")
    serving = federation.serve({"data.source": "gone.csv", "fleet.spread": 3})
    with pytest.raises(fs.InputError, match="Mrs Smith"):
        federation.join("north", TABLES["north"].assign(age=["Mrs Smith", *range(len(TABLES["north"]) - 1)])).result(
            SOON
        )
    wait_until(lambda: "its own screen says why" in caplog.text)
    # The parties share one log here, and `decisions` writes to the site's own screen.
    assert not any(
        "Smith" in record.getMessage() for record in caplog.records if not record.name.endswith(".decisions")
    )
    assert federation.join("north").result(SOON) and serving.result(SOON)
    with pytest.raises(fs.InputError, match="seed was 0 and is now 1"):
        federation.serve({"seed": 1}).result(SOON)
    serving = federation.serve({"stop.updates": 80})
    with pytest.raises(fs.InputError, match="changed since it joined"):
        federation.join("north", TABLES["north"].iloc[20:]).result(SOON)
    assert federation.join("north").result(SOON) and serving.result(SOON).summary["updates"] == 80
    assert len(list((tmp_path / "north").glob("model*"))) == 2
    assert json.loads((tmp_path / "north/model/scores.json").read_text())["auc"] > 0.7


@pytest.mark.slow
def test_a_site_that_missed_the_end_gets_the_model_later_and_the_results_stay(tmp_path, monkeypatch, caplog):
    federation, finish = Federation(tmp_path, "north", "south"), Trainer._keep_model
    with monkeypatch.context() as patch:
        patch.setattr(
            Trainer, "_keep_model", lambda site, order: finish(site, order) if site._state.name == "north" else 1 / 0
        )
        sites = [federation.join(name) for name in ("north", "south")]
        first = federation.serve({"runtime.timeout": 3}).result(SOON)
    assert sites[1].exception(SOON) and "have not got the model: south" in caplog.text
    summary, south = (federation.out / "summary.json").read_bytes(), federation.join("south")
    federation.serve().result(SOON)
    assert south.result(SOON) and (federation.out / "summary.json").read_bytes() == summary
    assert_close(fs.load_model(tmp_path / "south").params, first.params, 0)


@pytest.mark.slow
def test_a_dry_run_needs_no_coordinator_and_shows_any_text_on_any_terminal(tmp_path):
    joining = Federation(tmp_path, "north").joining("north", TABLES["north"].replace("skin", "öga"))
    (config := tmp_path / "own.toml").write_text('data.label_column = "ill"')
    flags = ["--keys", tmp_path / "north", "--data", joining.data, "--config", config, "--dry-run"]
    done = run_command("join", tmp_path / "north.invitation", *flags, PYTHONIOENCODING="ascii")
    assert r"heart, lung, \xf6ga" in done.stdout


@pytest.mark.slow
@pytest.mark.parametrize("is_table", [True, False])
def test_sites_with_tables_get_the_best_model_and_those_with_arrays_the_last(is_table, tmp_path):
    federation = Federation(tmp_path, "north", "south")

    def site(name):
        joining = federation.joining(name)
        if not is_table:
            rows, path = TABLES[name], joining.data.with_suffix(".npz")
            np.savez(path, x=rows[["age", "smokes"]].fillna(55).to_numpy(float) / [100, 1], y=(rows.ill == "yes") * 1)
            joining = joining._replace(data=path)
        return in_background(join.join, joining)

    keys = {} if is_table else {"data.label_column": "label"}
    sites, result = [site("north"), site("south")], federation.serve(keys).result(SOON)
    assert ("kept_updates" in result.summary) == is_table
    assert result.config.data.validation_share == (0.1 if is_table else 0)
    assert [one.result(SOON)["loss"] for one in sites] == pytest.approx([row["loss"] for row in result.by_device])


def test_an_answer_that_is_sent_again_is_logged_again_as_the_same_job(tmp_path, monkeypatch):
    exchange, broken = Client._exchange, []

    async def losing_one_reply(self, method, path, body, kind, *rest):
        reply = await exchange(self, method, path, body, kind, *rest)
        if kind == "work" and not broken:
            broken.append(True)
            raise ConnectionResetError
        return reply

    monkeypatch.setattr(Client, "_exchange", losing_one_reply)
    federation = Federation(tmp_path, "north")
    serving, joining = federation.serve({"method.name": "fedavg", "stop.updates": 30}), federation.join("north")
    assert serving.result(SOON).summary["updates"] == 30 and joining.result(SOON)
    sent = [line for line in federation.sent("north") if line["kind"] == "work"]
    assert len(sent) == federation.jobs("north") + 1


@pytest.mark.slow
def test_a_served_run_stops_by_the_sites_losses_and_is_then_finished(tmp_path):
    federation = Federation(tmp_path, *TABLES)
    sites = [federation.join(name) for name in TABLES]
    keys = {"model.name": "auto", "stop.updates": None, "runtime.timeout": 3}
    summary = federation.serve(keys).result(SOON).summary
    assert fs.load_model(tmp_path / "north/model").params.keys() >= {"linear", "Dense_2"}
    assert [site.exception(SOON) for site in sites] == [None] * 3
    assert summary["stopped_by"] == "patience" and summary["updates"] < 1000
    assert federation.serve(keys).result(SOON).summary == summary
