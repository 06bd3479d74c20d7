"""What could name a person stays at the site, whatever the coordinator asks."""

import dataclasses
import json
import shutil

import numpy as np
import pytest

import fedjax_ssp as fs
from fedjax_ssp.data.tables.schema.agreement import agree
from fedjax_ssp.data.tables.schema.file_summary import read_summary
from fedjax_ssp.errors import Declined
from fedjax_ssp.net import wire
from fedjax_ssp.net.trust.client import Client
from fedjax_ssp.sites.coordinator.offer import for_sites
from fedjax_ssp.sites.differential_privacy.account import Account
from fedjax_ssp.sites.messages import OpenStudy
from fedjax_ssp.sites.site.endpoint import SiteEndpoint
from fedjax_ssp.sites.site.policy import Policy
from fedjax_ssp.sites.site.trainer import Trainer
from tests.helpers import visits, write
from tests.sites.federation import SOON, Federation, site_state, wait_until

SERVED = {"runtime.engine": "sites", "model.name": "linear"}


def planted(first, people=40):
    """A table with ids, names, dates, record numbers, and values that one person has in many rows."""
    rows = visits(people, seed=first, first=first)
    person = rows.patient.factorize()[0]
    rows = rows.assign(surname=[f"Quixote{first + at}x" for at in person], mrn=73_519_000 + first + person)
    rows = rows.assign(ward=np.where(person == 0, f"zanzibar{first}", np.where(person % 2, "heart", "lung")))
    return rows.assign(dose=np.where(person == 1, 418_397.5, np.nan), cost=person + 0.5)


def secrets_of(rows):
    words = [*rows.patient, *rows.surname, *rows.admitted.str[:10], *rows.mrn.astype(str), rows.ward[0], "418397"]
    return {word.lower().encode() for word in words}


def found_in(content, rows):
    content = content.lower()
    return {word for word in secrets_of(rows) if word in content}


def told(folder, rows, keys=(), policy=None, site=None):
    """A site's answer to the coordinator's first order, as if it had answered no study before."""
    folder.mkdir(exist_ok=True)
    shutil.rmtree(folder / "answered", ignore_errors=True)
    write(path := folder / "rows.csv", rows.to_csv(index=False))
    site = site or SiteEndpoint(site_state(folder, path, policy))
    config = for_sites(fs.load_config(None, SERVED | dict(keys))).model_dump_json()
    kind, arguments = OpenStudy(config, place=0, run="run", earlier=None).as_sent()
    _, answer = site.answer(wire.encode({"call": 0, "kind": kind, "arguments": arguments}))
    return read_summary(wire.decode(answer)["answer"]["summary"])


@pytest.mark.slow
@pytest.mark.parametrize("keys", [{}, {"data.group_column": "none", "data.ignore_columns": ["patient"]}])
def test_no_planted_value_is_sent_or_stored_elsewhere(keys, tmp_path, monkeypatch, caplog):
    bodies, exchange = [], Client._exchange
    monkeypatch.setattr(
        Client, "_exchange", lambda *call: bodies.append(repr(call[1:]).encode() + call[3]) or exchange(*call)
    )
    tables, federation = {"north": planted(100), "south": planted(500)}, Federation(tmp_path, "north", "south")
    sites = [federation.join(name, rows) for name, rows in tables.items()]
    result = federation.serve({"data.label_column": "label"} | keys).result(SOON)
    assert all(site.result(SOON) for site in sites) and result.model.columns == ["weight", "height", "ward", "cost"]
    for name, rows in tables.items():
        assert found_in((tmp_path / "tables" / f"{name}.csv").read_bytes(), rows) == secrets_of(rows)
        assert len(bodies) > 50 and not found_in(b"".join(bodies), rows)
        others = [tmp_path / folder for folder in {"run", "keys", *tables} - {name}]
        stored = [path.read_bytes() for folder in others for path in folder.rglob("*") if path.is_file()]
        assert not found_in(b"".join(stored), rows)


@pytest.mark.parametrize("column", ["patient", "surname", "admitted", "mrn"])
@pytest.mark.parametrize("key", ["data.categories", "data.label_column", "data.group_column", "privacy.public"])
def test_no_key_of_the_coordinators_releases_a_column(key, column, tmp_path):
    rows = planted(100)
    keys = {key: {"data.categories": [column], "privacy.public": {column: [str(rows[column][0])]}}.get(key, column)}
    try:
        sent = json.dumps(told(tmp_path, rows, keys))
    except fs.InputError as error:
        assert key in ("data.categories", "data.label_column")
        sent = str(error) if isinstance(error, Declined) else ""
    assert not found_in(sent.encode(), rows)


def test_a_sites_own_setting_releases_it(tmp_path):
    policy = Policy(allowed_columns=["Surname"])
    assert len(told(tmp_path, planted(100), {"data.categories": ["surname"]}, policy).table.left_out) == 3


def test_the_coordinator_cannot_make_rows_count_as_people(tmp_path):
    rows = planted(100).assign(serial=range(240))
    for group in ("none", "serial"):
        summary = told(tmp_path, rows, {"data.group_column": group})
        assert summary.table.categories["ward"] == ["heart", "lung"] and summary.group_column != group


def test_a_small_sites_patients_are_not_taken_for_categories(tmp_path):
    rows = visits(12, each=10).rename(columns={"patient": "code"}).assign(pulse=range(120))
    for keys in ({}, {"data.categories": ["code"]}, {"data.group_column": "weight"}, {"data.label_column": "code"}):
        with pytest.raises(fs.InputError, match="--allow-column code") as caught:
            told(tmp_path, rows, keys)
        assert not isinstance(caught.value, Declined)
    assert "P-00" not in json.dumps(told(tmp_path, rows, policy=Policy(group_column="code")))
    assert told(tmp_path, rows, {"privacy.public": {"code": ["x", "y"]}}).table.categories == {"code": ["x", "y"]}
    assert len(told(tmp_path, rows, policy=Policy(allowed_columns=["code"])).table.categories["code"]) > 5


def test_a_group_of_visits_does_not_make_a_small_sites_patients_categories(tmp_path):
    rows = visits(15, each=30).rename(columns={"patient": "who"}).assign(visit_id=np.arange(450) // 5)
    with pytest.raises(fs.InputError, match="--group-column who"):
        told(tmp_path, rows)


def test_the_coordinator_cannot_rename_a_sites_columns(tmp_path):
    rows = visits(40, each=8).drop(columns="admitted").assign(pulse=range(320))
    keys = {"data.columns": ["label", "b", "c", "d", "e"], "data.missing": ["patient"]}
    with pytest.raises(fs.InputError, match="line 1: looks like a header"):
        told(tmp_path, rows, keys)
    no_header = rows[1:].set_axis(rows.iloc[0], axis=1)
    with pytest.raises(Declined, match="asks for the column label"):
        told(tmp_path, no_header, keys)
    keys = {"data.columns": ["a", "b", "patient", "label", "e"]}
    with pytest.raises(fs.InputError, match="policy names columns"):
        told(tmp_path, no_header, keys, Policy(group_column="patient"))
    own = {"columns": list(rows.columns)}
    summary = told(tmp_path, no_header, {"data.columns": own["columns"]}, Policy(group_column="patient", data=own))
    assert summary.group_column == "patient"


def test_neither_a_small_count_nor_a_lone_value_follows_from_a_summary(tmp_path):
    def summary(cases):
        rows = visits(60, each=1).assign(label=(np.arange(60) < cases) * 1, dose=(np.arange(60) >= 57) * 777.5)
        return told(tmp_path, rows, {"data.class_weights": "balanced"}, Policy(classes=[1]))

    one, other = summary(4), summary(5)  # of whom one is held out
    assert one.label_counts == other.label_counts == [45, 5] and one.table.moments[-1] == [0, 0, 0]


def test_a_rare_outcome_is_listed_or_refused_and_never_dropped(tmp_path):
    rows = visits(60, each=1).assign(label=(np.arange(60) < 3) * 1)
    with pytest.raises(Declined, match=r"data\.positive.*privacy\.public.*--classes") as caught:
        told(tmp_path, rows.replace({"label": {1: 77}}))
    assert "77" not in str(caught.value)
    listing = [({"privacy.public": {"label": [0, 1]}}, None), ({"data.positive": [1]}, None), ({}, Policy(classes=[1]))]
    for keys, policy in listing:
        summary = told(tmp_path, rows, keys, policy)
        assert summary.labels == ["0", "1"] and summary.training_examples + summary.evaluated_examples == 60
    with pytest.raises(fs.InputError, match="every row has the label"):
        agree({"north": told(tmp_path, rows.assign(label=0))}, fs.Config().data)


def test_sites_agree_on_spellings_and_on_a_column_that_a_small_one_holds_back(tmp_path):
    large = visits(300, each=1).assign(genotype=["AA", "Aa", "aa"] * 100, country=["Peru", "Chad"] * 150)
    small = visits(44, each=1, seed=1).assign(genotype="AA", country=[f"land {at}" for at in range(44)])
    summaries = {name: told(tmp_path, rows) for name, rows in (("large", large), ("small", small))}
    columns = {
        column.name: column.categories for column in agree(summaries, fs.Config().data)[1].encoding.tabular.columns
    }
    assert (columns["genotype"], columns["country"]) == (["AA", "Aa", "aa"], ["chad", "peru"])


PRIVATE = {"privacy.level": "example", "privacy.epsilon": 3}
PRIVATE |= {"privacy.public": {"weight": [30, 200], "ward": ["heart", "lung"], "label": [0, 1]}}
PEOPLE = planted(100).drop(columns=["admitted", "mrn"])


@pytest.mark.parametrize(
    "neighbour",
    [
        PEOPLE[6:],
        PEOPLE[::-1],
        PEOPLE.assign(label=PEOPLE.label.where(PEOPLE.index > 5, 0.5)),
        PEOPLE.assign(label=PEOPLE.label.where(PEOPLE.index > 5)),
        PEOPLE.assign(weight=PEOPLE.weight.where(PEOPLE.index > 5, 99999999), ward=PEOPLE.ward.where(PEOPLE.index > 5)),
    ],
    ids=range(5),
)
@pytest.mark.parametrize("has_group", [True, False])
def test_tables_that_differ_in_one_person_send_the_same_unnoised_fields(neighbour, has_group, tmp_path, monkeypatch):
    pytest.importorskip("dp_accounting", reason="needs the privacy extra")
    counted, sides = [], []
    monkeypatch.setattr(Account, "noised_count", lambda *call: counted.append(call[-1]) or 44)
    summaries = []
    for rows in (PEOPLE, neighbour):
        rows = rows if has_group else rows[rows.index % 6 == 0].drop(columns=["patient", "surname"])
        site = SiteEndpoint(site_state(tmp_path, tmp_path / "rows.csv", secret=b"k"))
        summaries.append(told(tmp_path, rows, PRIVATE, site=site))
        sides.append(set(site._running._file._evaluated.x[:, -1]) - {0.5})  # the costs name the others who are held out
    assert summaries[0] == summaries[1] and (summaries[0].examples, summaries[0].training_examples) == (44, 35)
    assert counted[0] == 40 and counted[1] in (39, 40) and sides[0] == sides[1] != set()


def test_a_rows_id_is_not_taken_for_a_person_where_only_names_may_be_read(tmp_path):
    with pytest.raises(fs.InputError, match="--group-column"):
        told(
            tmp_path,
            PEOPLE.drop(columns="surname").rename(columns={"patient": "account_id"}).assign(id=range(240)),
            PRIVATE,
        )


def test_the_count_is_noised_and_paid_for_once(tmp_path):
    pytest.importorskip("dp_accounting", reason="needs the privacy extra")
    privacy, account = fs.load_config(None, PRIVATE).privacy, Account(tmp_path / "privacy.json")
    count = account.noised_count("table", privacy, 1000)
    account.save()
    again = Account(tmp_path / "privacy.json")
    assert again.noised_count("table", privacy, 1000) == count and again.epsilon(1e-5) == pytest.approx(0.5, abs=0.01)
    (entry,) = json.loads((tmp_path / "privacy.json").read_text())["spent"]
    counts = [Account(tmp_path / "none").noised_count("table", privacy, 1000) for _ in range(400)]
    assert np.std(counts) == pytest.approx(entry["noise"], rel=0.2)


def test_a_site_answers_for_one_study_alone(tmp_path):
    state = site_state(tmp_path, tmp_path / "rows.csv", secret=b"k")
    for keys in ({}, {"stop.updates": 5, "data.accept_differences": ["weight"]}):
        assert told(tmp_path, PEOPLE, keys, site=SiteEndpoint(state))
    with pytest.raises(Declined, match="has changed the study"):
        told(tmp_path, PEOPLE, {"seed": 1}, site=SiteEndpoint(state))


@pytest.mark.slow
def test_a_sites_terms_outlast_a_start_that_omits_them(tmp_path):
    federation = Federation(tmp_path, "north")
    serving = federation.serve()
    for policy in ({"max_epsilon": 3}, {}, {"max_epsilon": 5}):
        with pytest.raises(Declined, match="--max-epsilon"):
            federation.join("north", **policy).result(SOON)
    assert Policy.read(tmp_path / "north").max_epsilon == 5
    write(tmp_path / "north/policy.toml", "max_epsilom = 3")
    with pytest.raises(fs.InputError, match=r"policy\.toml: max_epsilom"):
        federation.join("north").result(SOON)
    write(tmp_path / "north/policy.toml", "")
    assert federation.join("north").result(SOON) and serving.result(SOON)


@pytest.mark.slow
def test_served_coin_flips_with_repeated_rows_score_near_chance(tmp_path):
    federation = Federation(tmp_path, "north", "south")
    sites = [federation.join(name, visits(300, seed=at, first=1000 * at)) for at, name in enumerate(("north", "south"))]
    keys = {"data.label_column": "label", "model.name": "mlp", "local.steps": 100, "local.optimizer": "adam"}
    result = federation.serve(keys | {"local.learning_rate": 0.01, "stop.updates": 100}).result(SOON)
    assert result.summary["auc"] == pytest.approx(0.5, abs=0.17) and result.summary["test_examples"] == 720
    assert result.summary["group_column"] == "patient" and all(site.result(SOON) for site in sites)


@pytest.mark.slow
def test_a_site_that_differs_is_turned_away_and_one_that_spoils_the_start_is_left_out(tmp_path, caplog):
    tables = {name: visits(60, each=1, seed=at) for at, name in enumerate(("east", "north", "west"))}
    tables = {
        name: rows.assign(ill=np.where(rows.label, "yes", "no")).drop(columns="label") for name, rows in tables.items()
    }
    federation = Federation(tmp_path, *tables)
    serving, sites = federation.serve(), [federation.join(name, tables[name]) for name in ("east", "west")]
    with pytest.raises(fs.InputError, match=r"height .*data\.accept_differences"):
        federation.join("north", tables["north"].assign(height=tables["north"].height / 100)).result(SOON)
    wait_until(lambda: "'north' is turned away" in caplog.text)
    with pytest.raises(fs.InputError, match="look alike"):
        federation.join("north", tables["north"].replace({"yes": "Y", "no": "N"})).result(SOON)
    assert serving.result(SOON).summary["absent_sites"] == ["north"] and all(site.result(SOON) for site in sites)


@pytest.mark.slow
def test_one_sites_scores_and_code_spoil_nobody_elses(tmp_path, monkeypatch, caplog):
    evaluate, prepare = Trainer._disclose, Trainer._prepare

    def spoilt(site, *asked):
        tally = evaluate(site, *asked)
        spoilt = {"sums": tally.sums * [1, np.nan, 1]} if asked[0].name == "evaluate" else {"validated": -1.0}
        return tally._replace(**spoilt) if site._state.name == "west" else tally

    def with_other_code(site, order):
        other = dict.fromkeys(order.code, "other") if site._state.name == "south" else order.code
        return prepare(site, dataclasses.replace(order, code=other))

    monkeypatch.setattr(Trainer, "_disclose", spoilt), monkeypatch.setattr(Trainer, "_prepare", with_other_code)
    write(
        tmp_path / "own_loss.py", "import optax\nloss = lambda *a: optax.softmax_cross_entropy_with_integer_labels(*a)"
    )
    monkeypatch.syspath_prepend(tmp_path)
    federation = Federation(tmp_path, "north", "south", "west")
    north, south, west = (federation.join(name, allowed=["own_loss:loss"]) for name in ("north", "south", "west"))
    result = federation.serve({"model.loss": "own_loss:loss", "runtime.timeout": 5}).result(SOON)
    assert "code for own_loss:loss is not the coordinator's" in str(south.exception(SOON))
    assert result.summary["loss"] == result.by_device[0]["loss"] < 0.7 and north.result(SOON) and west.result(SOON)
    assert "Site 'west' is left out of the scores" in caplog.text
