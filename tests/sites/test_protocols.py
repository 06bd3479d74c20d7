"""A protocol at real sites, and at a site that is handed its orders."""

import datetime
import json
import re
import types

import numpy as np
import pandas as pd
import pytest

import fedjax_ssp as fs
from fedjax_ssp.cli import main
from fedjax_ssp.errors import Declined
from fedjax_ssp.net import wire
from fedjax_ssp.protocols import served
from fedjax_ssp.sites.coordinator.offer import for_sites
from fedjax_ssp.sites.site import join, participation
from fedjax_ssp.sites.site.audit import AuditLog, site_secret
from fedjax_ssp.sites.site.endpoint import SiteEndpoint
from tests.protocols.plans import HEADING, PLAN, ROWS, write_plan
from tests.sites.federation import SOON, Federation, in_background, wait_until
from tests.sites.test_control import StandingSite

pytestmark = pytest.mark.usefixtures("one_accelerator")
WAITS = {"waits": True}
SHARED = {"runtime.engine": "sites", "data.label_column": "ill", "model.name": "linear", "data.where": ["age >= 21"]}
ANALYSES = {
    "baseline": ("describe", {}),
    "all but one": ("describe", {"data.where": ["age >= 21", "weight < 150"]}),
    "adjusted": ("newton", {"model.formula": "ill ~ age + log(weight)"}),
}
TABLE = ROWS.drop(columns="hospital").assign(weight=ROWS.weight.mask(ROWS.index == ROWS.age.idxmax(), 151.5))


def config_text(keys):
    return for_sites(fs.load_config(None, SHARED | keys)).model_dump_json()


def offer_of(analyses=ANALYSES, **heading):
    listed = [{"name": name, "kind": kind, "config": config_text(keys)} for name, (kind, keys) in analyses.items()]
    return json.dumps({"heading": HEADING | heading, "analyses": listed}, default=str)


class ProtocolSite(StandingSite):
    def offer(self, text):
        self.site, self.text = SiteEndpoint(self.state), text
        names = [analysis["name"] for analysis in json.loads(text)["analyses"]]
        return self.order("offer", protocol=text, places=dict.fromkeys(names, 0))

    def begin(self, name, **changed):
        self.site = SiteEndpoint(self.state)
        kind, keys = ANALYSES.get(name, ANALYSES["baseline"])
        opening = {"config": config_text(keys), "place": 0, "run": "run", "earlier": None, "study": kind}
        return self.order("open", **opening | {"protocol": self.text, "analysis": name} | changed)


@pytest.fixture
def site(tmp_path, capsys):
    site = ProtocolSite(tmp_path, capsys)
    TABLE.to_csv(site.table, index=False)
    return site


@pytest.fixture
def approved(site):
    assert site.offer(offer_of()) == WAITS
    site.command("approve", site.state.study)
    return site


def test_the_officer_reads_one_text_and_approves_once(site):
    assert site.offer(offer_of(title="Doses\n  Until: never")) == WAITS and site.begin("baseline")["waits"]
    shown = site.command("approve", site.state.study)
    words = " ".join(shown.split())
    for once in (
        "Doses\\n Until: never",
        "The statistics unit",
        "2099-12-31",
        "age >= 21",
        "log(weight)",
        "Means and standard",
    ):
        assert words.count(once) == 1
    assert "In all but one: This analysis and those before it differ by 1 to 4 people" in words
    assert list(site.offer(site.text)) == ["fingerprint"]
    for name in ("baseline", "all but one"):
        assert site.begin(name) == {} and site.order("describe")["answer"]
    assert "summary" in site.begin("adjusted")
    assert site.command("audit").count("approved, by") == 1


@pytest.mark.parametrize(
    ("name", "changed"),
    [
        ("baseline", {"config": config_text({"data.where": ["age >= 22"]})}),
        ("baseline", {"config": config_text({"data.features": ["age"]})}),
        ("baseline", {"study": "evaluate"}),
        ("baseline", {"model": "0" * 64}),
        ("another", {}),
    ],
)
def test_nothing_else_passes_under_the_approval(approved, name, changed):
    assert "not in the approved protocol" in approved.begin(name, **changed)["refuses"]


def test_a_changed_plan_is_another_protocol(approved):
    fewer = {name: ANALYSES[name] for name in ("baseline", "adjusted")}
    for text in (offer_of(fewer), offer_of(purpose="Another"), offer_of(expires="2100-01-01")):
        assert "has not approved" in approved.begin("baseline", protocol=text)["refuses"]
        assert approved.offer(text) == WAITS


def test_it_expires_by_the_sites_clock_even_within_an_analysis(approved, monkeypatch):
    assert approved.begin("baseline") == {}
    later = types.SimpleNamespace(date=types.SimpleNamespace(today=lambda: datetime.date(2100, 1, 1)))
    monkeypatch.setattr(participation, "datetime", later)
    with pytest.raises(Declined, match="expired"):
        approved.order("describe")
    assert "expired" in approved.begin("baseline")["refuses"] and "expired" in approved.offer(approved.text)["refuses"]


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda site: site.command("approve", site.state.study, "--refuse"), "decided against"),
        (lambda site: site.command("policy", "--forbid-column", "weight"), "analysis all but one: data.where"),
        (lambda site: site.command("policy", "--studies", "describe"), "analysis adjusted: this site takes part in no"),
        (lambda site: TABLE[10:].to_csv(site.table, index=False), "its table or its policy has changed"),
    ],
)
def test_a_refusal_a_stricter_policy_or_a_changed_table_stops_it(approved, change, reason):
    change(approved)
    assert reason in approved.begin("baseline")["refuses"]


def test_a_study_in_between_is_not_covered(approved):
    approved.open("describe", {"data.where": ["age >= 21 and weight < 150"]})
    approved.command("approve", approved.state.study)
    assert approved.open("describe", {"data.where": ["age >= 21 and weight < 150"]}) == {}
    assert approved.begin("baseline")["waits"]
    assert "In baseline: This study and earlier ones differ" in approved.command("approve", approved.state.study)
    assert approved.begin("baseline") == {}


def test_an_analysis_that_cannot_be_read_stops_the_protocol_before_the_first(site):
    text = offer_of(ANALYSES | {"last": ("describe", {"data.features": ["absent"]})})
    assert site.offer(text) == WAITS
    site.command("approve", site.state.study)
    assert "analysis last: data.features names the column absent" in site.offer(text)["refuses"]


def test_an_earlier_analysis_lends_its_approval_to_one_model_of_its_own_columns(site):
    scoring = {
        "name": "scores",
        "kind": "evaluate",
        "config": config_text({"data.features": ["age"]}),
        "of": "adjusted",
    }
    offer = json.loads(offer_of())
    offer["analyses"].append(scoring)
    site.offer(json.dumps(offer)), site.command("approve", site.state.study)

    def begin(model, *features):
        return site.begin("scores", study="evaluate", model=model, config=config_text({"data.features": features}))

    assert "other columns" in begin("a", "age", "ward")["refuses"]
    assert begin("a", "age") == begin("a", "age") == {}
    assert "another model" in begin("b", "age")["refuses"]


def test_the_officer_reads_the_values_that_were_sent(approved):
    approved.begin("baseline")
    sent = approved.order("describe")["answer"]
    shown = approved.command("audit", approved.state.study[:8], "--sent")
    missing = dict(zip(sent["table"][0], sent["missing"], strict=True))
    assert "Analysis baseline" in shown and f"missing: {json.dumps(missing)}" in shown
    (kept,) = approved.keys.glob("studies/*/sent/*")
    kept.write_text(kept.read_text().replace("age", "ago"))
    assert "fails the check" in approved.command("audit", approved.state.study[:8], "--sent", status=2)


class Killed(BaseException):
    pass


@pytest.mark.slow
def test_a_served_protocol_resumes_under_its_one_approval_and_matches_its_rehearsal(
    tmp_path, monkeypatch, capsys, answers
):
    federation = Federation(tmp_path, "north", "south", "absent")
    tables = {name: rows.drop(columns="hospital") for name, rows in ROWS.groupby("hospital")}
    plan = write_plan(tmp_path, "runtime.min_sites = 2\n" + PLAN)
    where = {"out": federation.out, "keys": federation.authority.folder, "listen": federation.address}

    def run(command, name, *words):
        capsys.readouterr()
        assert main([command, *words, "--keys", str(tmp_path / name)]) == 0
        return capsys.readouterr().out

    def ask_sites_until_killed(*arguments):
        ask_sites(*arguments)
        if arguments[-1].name == "adjusted":  # its results are there, but it is not yet noted as finished
            raise Killed

    ask_sites = served._ask_sites
    monkeypatch.setattr(served, "_ask_sites", ask_sites_until_killed)
    killed = in_background(lambda: fs.protocol(plan, **where))
    joinings = {name: federation.joining(name, rows, stays=name == "north") for name, rows in tables.items()}
    wait_until(lambda: (federation.out / "protocol.json").exists())
    assert "3. validation: to score the model of adjusted" in wait_until(lambda: dry_run_of(joinings["south"]))
    north = in_background(join.join, joinings["north"])
    with pytest.raises(fs.InputError, match=r"approve .* and then join again"):
        join.join(joinings["south"])
    for name in tables:
        (study,) = wait_until(lambda name=name: list((tmp_path / name).glob("studies/*/study.json")))
        run("approve", name, study.parent.name)
    south = in_background(join.join, joinings["south"])
    assert isinstance(killed.exception(SOON), Killed) and not south.done()
    counts = study.parent / "analyses" / "adjusted" / "answered.txt"
    counted = counts.read_text()

    monkeypatch.setattr(served, "_ask_sites", ask_sites)
    fs.protocol(plan, **where)
    south.result(SOON)
    assert counts.read_text() == counted and not north.done()
    for name in tables:
        lines, _ = AuditLog(tmp_path / name, site_secret(tmp_path / name)).checked()
        assert sum(line["event"] == "approved" for line in lines) == 1
        assert [line["analysis"] for line in lines if line["event"] == "opened"].count("Table 1") == 1
    shown = run("audit", "south", study.parent.name, "--sent") + run("audit", "north", north_hash(tmp_path), "--sent")
    sums = [wire.decode(body)["answer"]["answer"]["totals"] for kind, body in answers if kind == "derivatives"]
    assert sums and all(f": {total}" in shown for totals in sums for total in totals.tolist())
    assert all(f'gradient of the loss, by standardised term: {{"intercept": {totals[7]}' in shown for totals in sums)
    assert not re.search(r'\[-?\d.*,|"value \d|other values', shown)  # no number is without a name

    rehearsal = fs.protocol(plan, out=tmp_path / "rehearsal")
    here, there = (
        pd.read_csv(out / "coefficients.csv") for out in (rehearsal["adjusted"], federation.out / "adjusted")
    )
    np.testing.assert_allclose(here.select_dtypes("number"), there.select_dtypes("number"), rtol=1e-5)
    assert "<td>Absent sites</td><td>absent</td>" in (federation.out / "report.html").read_text()
    federation.dismiss({"north": north})


def north_hash(folder):
    return next(folder.glob("north/studies/*/study.json")).parent.name


def dry_run_of(joining):
    """Return the text of a dry run, once the coordinator listens."""
    text = join.dry_run(joining, fs.Config(data={"label_column": "ill"}))
    return "Protocol:" in text and text
