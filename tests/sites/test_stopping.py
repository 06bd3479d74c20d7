"""Nothing is approved by accident, no rule is lost, and a site can withdraw from a running study."""

import io
import resource
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pandas as pd
import psutil
import pytest

import fedjax_ssp as fs
from fedjax_ssp.cli import main
from fedjax_ssp.errors import Declined
from fedjax_ssp.net.trust.client import Client
from fedjax_ssp.net.trust.listener import Listener
from fedjax_ssp.sites.coordinator import analyses
from fedjax_ssp.sites.site import join
from fedjax_ssp.sites.site.analysts import Analyst
from fedjax_ssp.sites.site.approvals import Studies, Study
from fedjax_ssp.sites.site.audit import AuditLog
from fedjax_ssp.sites.site.participation import log_unfinished_study
from fedjax_ssp.sites.site.policy import Policy
from fedjax_ssp.sites.site.policy_changes import change_policy
from tests.sites.federation import KEYS, SOON, Federation, in_background
from tests.sites.test_control import StandingSite

WITHOUT_WARD = {"data.ignore_columns": ["ward"]}


@pytest.fixture
def site(tmp_path, capsys):
    return StandingSite(tmp_path, capsys)


@pytest.fixture(params=["standing", "plain join"])
def running(request, site):
    """A site that has opened a description of age, smokes and ill."""
    site.command("policy", "--auto-approve", "describe")
    site.state.stays = request.param == "standing"
    assert site.open("describe", WITHOUT_WARD) == {}
    return site


def logged(site, event):
    return [line for line in site.state.log.checked()[0] if line["event"] == event]


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize(
    ("stdin", "typed", "is_approved"),
    [(io.StringIO, "", False), (io.StringIO, "y\n", False), (Terminal, "", False), (Terminal, "y\n", True)],
)
def test_without_a_hash_only_a_yes_at_a_terminal_approves(site, monkeypatch, stdin, typed, is_approved):
    site.open("describe")
    monkeypatch.setattr("sys.stdin", stdin(typed))
    shown = site.command("approve")
    assert site.open("describe") == ({} if is_approved else {"waits": True})
    assert (f"fedjax-ssp approve {site.state.study[:8]}" in shown) != is_approved


def test_an_approval_does_not_overwrite_a_refusal_that_came_in_between(site):
    site.open("describe")
    studies = Studies(site.keys, site.state.log)
    waiting = studies.choose(None)
    site.command("approve", "--refuse")
    assert studies.decide(waiting, "approved", "the policy").state == "refused"
    assert "is approved" in site.command("approve", waiting.hash)


def test_a_study_is_shown_with_its_concerns_and_without_control_characters():
    study = Study(hash="0" * 40, kind="newton", words="a\x1b[2J\nb\r\u202e", concerns=["rare\nlevel\u2028"])
    assert study.shown().splitlines()[1:] == [
        "  Why it cannot be approved automatically:",
        r"    rare\nlevel\u2028",
        r"a\x1b[2J",
        r"b\r\u202e",
    ]


def test_the_audit_log_keeps_the_warning_that_an_officer_overrode(site):
    site.open("describe")
    studies = Studies(site.keys, site.state.log)
    concerns = ["This study and earlier ones differ by one person. " * 5 + "That is one.", "A level is rare. " * 15]
    study = studies.put_to_officer(studies.choose(None), concerns)
    site.command("approve", study.hash)
    studies.clear_concerns(study.hash)
    assert f"despite this warning: {' '.join(concerns)}".strip() in site.command("audit")


def test_a_refusal_stops_a_running_study_and_its_next_start(running):
    running.command("approve", running.state.study, "--refuse")
    with pytest.raises(Declined, match="has withdrawn"):
        running.order("describe")
    running.site.close()
    (end,) = logged(running, "aborted")
    assert end["study"] == running.state.study and "has withdrawn" in end["reason"]
    if running.state.stays:
        assert "decided against" in running.open("describe", WITHOUT_WARD)["refuses"]
    else:
        with pytest.raises(Declined, match="decided against"):
            running.open("describe", WITHOUT_WARD)


def test_an_answer_that_was_being_computed_at_the_refusal_stays(running, monkeypatch):
    def describe(*_):
        running.command("approve", running.state.study, "--refuse")
        return {"answer": {"missing": [5]}}

    monkeypatch.setattr(Analyst, "answer", describe)
    with pytest.raises(Declined, match="has withdrawn"):
        running.order("describe")


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        (["--forbid-column", "smokes"], "forbids a column that the study uses"),
        (["--only-columns", "age", "ill"], "forbids a column that the study uses"),
        (["--forbid-column", "ill"], "the column ill, which this site forbids"),
        (["--smallest-cell", "9"], "this site's is 9"),
        (["--studies", "train"], "no study of this kind"),
    ],
)
def test_a_stricter_policy_stops_a_running_study(running, flags, reason):
    running.command("policy", *flags)
    with pytest.raises(Declined, match=reason) as refusal:
        running.order("describe")
    assert "smokes" not in str(refusal.value)


def test_a_change_that_does_not_touch_the_study_lets_it_finish(running):
    running.command("policy", "--forbid-column", "ward", "--allow-small-cells")
    assert Policy.read(running.keys).allow_small_cells
    assert running.order("describe")["answer"]
    running.order("finish")
    running.site.close()
    log_unfinished_study(running.keys, running.state.log)
    assert len(logged(running, "finished")) == 1 and not logged(running, "aborted")


@pytest.mark.parametrize("is_killed", [False, True])
def test_the_end_of_an_aborted_study_is_logged_once(running, is_killed):
    if not is_killed:
        running.site.close()
    log_unfinished_study(running.keys, running.state.log)  # as the next start does
    assert [line["study"] for line in logged(running, "aborted")] == [running.state.study]


def test_changes_at_the_same_time_lose_no_rule(tmp_path):
    columns = [f"column_{number}" for number in range(8)]
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda name: change_policy(tmp_path, Policy(forbidden_columns=[name])), columns))
    assert sorted(Policy.read(tmp_path).forbidden_columns) == columns


@pytest.mark.parametrize("table", ["codes.sex", "codes", "names", "units"])
@pytest.mark.parametrize(
    "line",
    [
        'forbidden_columns = ["hiv"]',
        'forbiden_columns = ["hiv"]',
        'group_column = "patient"',
        'studies = ["describe"]',
        'account = "/srv/privacy.json"',
        "smallest_cell = 10",
        "max_epsilon = 1.0",
        "secure_sum = 3",
    ],
)
def test_a_rule_under_a_table_is_refused(tmp_path, table, line):
    (tmp_path / "policy.toml").write_text(f"[{table}]\n{line}\n")
    with pytest.raises(fs.InputError, match=line.split()[0]):
        Policy.read(tmp_path)


def test_a_column_may_be_called_like_a_rule_of_one_word(site):
    site.command("policy", "--rename", "account=customer", "--recode", "classes", "studies=1", "--convert", "units=2")
    assert Policy.read(site.keys).names == {"account": "customer"}
    assert "is under [names]" in site.command("policy", "--rename", "smallest_cell=9", status=2)
    assert Policy.read(site.keys).names == {"account": "customer"}


@pytest.mark.parametrize("terms", [{"secure_sum": 2}, {"max_epsilon": 3}])
def test_a_demand_for_privacy_refuses_an_unknown_kind_of_study(terms):
    config = fs.Config(privacy={"secure_sum": 2, "level": "example", "epsilon": 1})

    assert not Policy(**terms).privacy_objections(config, "train") and not Policy().privacy_objections(config, "new")
    assert "the kind new" in Policy(**terms).privacy_objections(config, "new")[0]


def test_the_log_names_the_approver_and_the_old_and_new_values(site):
    site.open("describe")
    site.command("approve", site.state.study)
    assert logged(site, "approved")[0]["user"] == psutil.Process().username()
    site.command("policy", "--smallest-cell", "8")
    path = site.keys / "policy.toml"
    path.write_text(path.read_text().replace("smallest_cell = 8", ""))
    site.open("describe")
    changes = [(line["old"], line["new"]) for line in logged(site, "policy changed")[1:]]
    assert changes == [({"smallest_cell": 5}, {"smallest_cell": 8}), ({"smallest_cell": 8}, {"smallest_cell": 5})]
    shown = site.command("audit")
    assert f"smallest_cell from 5 to 8, as the user {psutil.Process().username()}" in shown
    assert "smallest_cell from 8 to 5, by an edit of policy.toml" in shown


def test_a_long_line_does_not_break_the_chain(site):
    columns = [f"column_{number}" for number in range(5000)]
    change_policy(site.keys, Policy(forbidden_columns=columns))
    site.state.log.record("finished")
    assert logged(site, "policy changed")[-1]["new"] == {"forbidden_columns": columns}


@contextmanager
def disk_full_after(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("earlier_lines", [0, 2])
@pytest.mark.parametrize("lost_bytes", [1, 2, 900])
@pytest.mark.parametrize("goes_on", [False, True])
def test_a_line_that_a_full_disk_tears_is_repaired(tmp_path, earlier_lines, lost_bytes, goes_on):
    (tmp_path / "twin").mkdir()
    log, twin = AuditLog(tmp_path, b"secret"), AuditLog(tmp_path / "twin", b"secret")
    for _ in range(earlier_lines):
        log.record("asked")
        twin.record("asked")
    twin.record("refused", reason="x" * 900)
    with pytest.raises(fs.RunError, match="cannot be written"), disk_full_after(twin.path.stat().st_size - lost_bytes):
        log.record("refused", reason="x" * 900)
    # A line that lacks only its newline is whole.
    expected = ["asked"] * earlier_lines + ["refused" if lost_bytes == 1 else "repaired"]
    if goes_on:
        log.record("finished")
        expected.append("finished")
    assert [line["event"] for line in log.checked()[0]] == expected


@pytest.mark.parametrize("cut", [2, 100])
def test_a_whole_line_that_is_cut_later_is_not_repaired(site, cut):
    log = site.state.log
    log.record("finished")
    log.path.write_bytes(log.path.read_bytes()[:-cut])
    assert "fails the check" in site.command("audit", status=2)
    log.record("finished")
    assert "fails the check" in site.command("audit", status=2)


@pytest.mark.parametrize("stays", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_an_answer_is_not_sent_again_after_a_refusal_and_the_coordinator_is_told(tmp_path, monkeypatch, stays):
    federation = Federation(tmp_path, "north")
    joining = federation.joining("north", policy=Policy(auto_approved=["describe"]), stays=stays)
    tries, exchange = [], Client._exchange

    async def losing_the_description(client, method, path, body, kind, *rest):
        if kind != "describe":
            return await exchange(client, method, path, body, kind, *rest)
        tries.append(body)
        (study,) = (joining.keys / "studies").glob("*/study.json")
        assert main(["approve", study.parent.name, "--refuse", "--keys", str(joining.keys)]) == 0
        raise ConnectionResetError

    monkeypatch.setattr(Client, "_exchange", losing_the_description)
    site = in_background(join.join, joining)
    server = analyses.ServerAddress(federation.authority.folder, federation.address)
    with pytest.raises(fs.RunError, match=r"'north' is gone: .* has withdrawn"):
        in_background(analyses.describe, fs.load_config(None, KEYS), server, tmp_path / "table").result(SOON)
    assert len(tries) == 1
    federation.authority.revoke("north")
    with Listener(federation.authority, federation.address).running():
        assert ("revoked" if stays else "has withdrawn") in str(site.exception(SOON))


@pytest.mark.parametrize("kind", ["describe", "newton", "train"])
@pytest.mark.parametrize(
    "keys", [{"data.features": ["agge"]}, {"data.label_column": "agge"}, {"data.ignore_columns": ["agge"]}]
)
def test_the_coordinator_is_told_its_own_typo_once_approved_and_no_other_column(site, kind, keys):
    assert site.open(kind, keys) == {"waits": True}
    site.command("approve", site.state.study)
    reason = site.open(kind, keys)["refuses"]
    assert reason.endswith("names the column agge, which this site's table does not have")
    assert reason.startswith((*keys, "the config names"))


def test_a_typo_in_the_sites_own_policy_is_not_told(site):
    site.command("policy", "--forbid-column", "smoke", "--auto-approve", "describe")
    assert site.open("describe") == {"refuses": "it cannot go on, and its own screen says why"}


def test_only_a_final_refusal_has_a_code(site):
    assert "refusal_code" not in site.open("describe", {"privacy.smallest_cell": 2})
    site.command("policy", "--studies", "train")
    assert site.open("describe")["refusal_code"] == "study_kind"


@pytest.mark.slow
@pytest.mark.parametrize("stays", [False, True])
def test_a_study_starts_without_a_site_that_takes_part_in_none_of_its_kind(tmp_path, stays):
    federation = Federation(tmp_path, "north", "south")
    south = in_background(join.join, federation.joining("south", policy=Policy(studies=["train"]), stays=stays))
    north = federation.join("north")
    server = analyses.ServerAddress(federation.authority.folder, federation.address)
    in_background(analyses.describe, fs.load_config(None, KEYS), server, tmp_path / "table").result(SOON)
    described = set(pd.read_csv(tmp_path / "table/table1.csv").site)
    assert "north" in described and "south" not in described
    north.result(SOON)
    federation.authority.revoke("south")
    with Listener(federation.authority, federation.address).running():
        assert south.exception(SOON)
