"""A site's folder and a served run of format 3 open whole and go on, and the site's decisions still hold."""

import json
from pathlib import Path

import numpy as np
import pytest

import fedjax_ssp as fs
from fedjax_ssp.analysis import settings
from fedjax_ssp.cli import main
from fedjax_ssp.net.trust import certificates
from fedjax_ssp.net.trust.authority import Authority
from fedjax_ssp.net.trust.listener import Listener
from fedjax_ssp.sites.coordinator import analyses
from fedjax_ssp.sites.coordinator.serve import serve
from fedjax_ssp.sites.site import join
from fedjax_ssp.sites.site.approvals import Studies
from fedjax_ssp.sites.site.audit import AuditLog, site_secret
from fedjax_ssp.sites.site.policy import Policy
from tests.helpers import assert_close
from tests.released import tables_and_sites as released
from tests.released.unpacking import assert_predicts_as_released, unpack
from tests.sites.federation import SOON, free_port, in_background, wait_until


@pytest.fixture
def venue(tmp_path, monkeypatch):
    unpack(tmp_path)
    monkeypatch.chdir(tmp_path)
    return analyses.ServerAddress(tmp_path / "keys", f"127.0.0.1:{free_port()}")


def easts_studies():
    keys = Path("east")
    return Studies(keys, AuditLog(keys, site_secret(keys)))


def start_site(name, venue, stays=False):
    keys, table = Path(name).resolve(), Path(f"tables/{name}.csv").resolve()
    return in_background(join.join, join.Joining(None, keys, table, url=f"https://{venue.address}", stays=stays))


def ask_east(kind, venue):
    """Put one of the archive's studies to east again, as a standing site. Return the coordinator's future."""
    keys = released.STUDIES[kind][1] | released.ONLY_EAST
    config, out = fs.load_config(None, keys), Path("again").resolve()
    if kind == "describe":
        asking = in_background(analyses.describe, config, venue, out)
    elif kind == "evaluate":
        model = fs.load_model("stopped/newton")
        asking = in_background(analyses.evaluate, model, settings.for_validation(model, keys), [], venue, out)
    else:
        asking = in_background(serve, config, venue.keys, venue.address, out)
    site = start_site("east", venue, stays=True)
    wait_until(lambda: asking.done() or site.done() or easts_studies().waiting())
    for study in easts_studies().waiting():  # the release's approvals do not record the outputs that they list
        assert main(["approve", study.hash, "--keys", "east"]) == 0
        wait_until(lambda: asking.done() or site.done())
    authority = Authority(venue.keys)
    authority.revoke("east")
    assert len(easts_studies().every()) == len(released.STUDIES), "a new hash. Does a key lack Key(added_later=True)?"
    with Listener(authority, venue.address).running():
        assert "revoked" in str(site.exception(SOON))
    return asking


@pytest.mark.usefixtures("venue")
def test_a_released_sites_policy_decisions_and_log_open(capsys):
    policy = Policy.read(Path("east"))
    assert (policy.forbidden_columns, policy.names, policy.units) == (["hiv"], {"years": "age"}, {"dose": [1000]})
    decisions = {study.kind: study.state for study in easts_studies().every()}
    assert decisions == {kind: decision for kind, (_, _, decision) in released.STUDIES.items()}
    before = Path("east/audit.jsonl").read_bytes()
    assert main(["policy", "--keys", "east", "--smallest-cell", "6"]) == main(["audit", "--keys", "east"]) == 0
    shown = capsys.readouterr().out
    assert f"passes its check: {len(before.splitlines()) + 1} lines" in shown
    assert shown.count("refused, by the command approve") == 2 and "smallest_cell from 5 to 6" in shown
    assert Path("east/audit.jsonl").read_bytes().startswith(before)


@pytest.mark.usefixtures("venue")
def test_the_archives_certificates_last():
    for path in Path().glob("*/*.crt"):
        assert certificates.read_certificate(path).not_valid_after_utc.year > 2200


@pytest.mark.usefixtures("venue")
@pytest.mark.parametrize(("folder", "table"), [("served", "west"), ("east", "east")])
def test_a_released_served_model_predicts_the_same(folder, table, capsys):
    assert_predicts_as_released(folder, f"tables/{table}.csv", f"expected/{folder}.csv", capsys)


@pytest.mark.slow
def test_a_released_served_run_continues(venue):
    sites = [start_site(name, venue) for name in released.SITES]
    config = fs.load_config(None, released.SERVED | {"stop.updates": released.CONTINUED})
    in_background(serve, config, venue.keys, venue.address, Path("served").resolve()).result(SOON)
    for site in sites:
        site.result(SOON)
    for folder in ("served", *released.SITES):
        assert_close(released.flat_params(fs.load_model(folder)), dict(np.load("expected/served.continued.npz")), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["newton", "evaluate"])
def test_a_released_refusal_still_holds(venue, kind):
    with pytest.raises(fs.InputError, match="'east' refuses: this site has decided against the study"):
        ask_east(kind, venue).result()


@pytest.mark.slow
def test_a_released_approval_is_asked_for_once_more_in_todays_words(venue):
    ask_east("describe", venue).result()
    assert Path("east/audit.jsonl").read_text().count("does not list all that would now leave") == 1
    assert any("Counts for quartiles" in study.words for study in easts_studies().every())
    assert "smoking" in Path("again/table1.csv").read_text()


@pytest.mark.slow
def test_a_released_account_gives_the_same_noised_count_and_goes_on_adding(venue):
    pytest.importorskip("dp_accounting", reason="needs the privacy extra")
    before = json.loads(Path("east/privacy.json").read_text())
    ask_east("train", venue).result()
    after = json.loads(Path("east/privacy.json").read_text())
    assert after["counts"] == before["counts"] and len(before["counts"]) == 1
    counting, steps = before["spent"]
    assert after["spent"] == [counting, steps | {"steps": 2 * steps["steps"]}]
