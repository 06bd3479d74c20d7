"""A site in control: its policy, its approvals, its log and its certificates."""

import asyncio
import datetime
import hashlib
import json
import shutil

import numpy as np
import pytest

import fedjax_ssp as fs
from fedjax_ssp.cli import main
from fedjax_ssp.data.sources.load import find_data
from fedjax_ssp.data.tables.schema.agreement import agree
from fedjax_ssp.data.tables.schema.file_summary import read_summary
from fedjax_ssp.deploy.pool import as_json
from fedjax_ssp.errors import Declined
from fedjax_ssp.net import wire
from fedjax_ssp.net.trust import certificates
from fedjax_ssp.net.trust.listener import Listener
from fedjax_ssp.sites.coordinator.offer import for_sites
from fedjax_ssp.sites.model_digest import model_digest
from fedjax_ssp.sites.secure_aggregation import wide
from fedjax_ssp.sites.site.audit import AuditLog, site_secret
from fedjax_ssp.sites.site.endpoint import SiteEndpoint
from fedjax_ssp.sites.site.join import Joining
from fedjax_ssp.sites.site.policy import Policy
from tests.analysis.trials import newton
from tests.helpers import patients
from tests.sites.federation import Federation, site_state

ROWS = patients(200).drop(columns="hospital")
BASE = {"runtime.engine": "sites", "data.label_column": "ill", "model.name": "linear"}
NEWTON = {"method.name": "newton", "data.test_share": 0}


class StandingSite:
    """A standing site that is handed its orders directly."""

    def __init__(self, folder, capsys, *policy):
        self.keys, self._capsys = folder / "keys", capsys
        self.table = folder / "rows.csv"
        ROWS.to_csv(self.table, index=False)
        self.command("policy", "--auto-approve", "evaluate", *policy)
        self.state = site_state(self.keys, self.table, secret=site_secret(self.keys), stays=True)

    def command(self, *words, status=0):
        self._capsys.readouterr()
        assert main([*words, "--keys", str(self.keys)]) == status
        return "".join(self._capsys.readouterr())

    def start_afresh(self, rows):
        """As another site, which has these rows and has answered no study."""
        shutil.rmtree(self.keys / "answered", ignore_errors=True)
        rows.to_csv(self.table, index=False)

    def order(self, kind, **arguments):
        return wire.decode(self.site.answer(wire.encode({"call": 0, "kind": kind, "arguments": arguments}))[1])[
            "answer"
        ]

    def open(self, study, keys=(), place=0, earlier=None, **more):
        self.site, config = (
            SiteEndpoint(self.state),
            fs.load_config(None, BASE | (NEWTON if study == "newton" else {}) | dict(keys)),
        )
        return self.order(
            "open",
            config=for_sites(config).model_dump_json(),
            place=place,
            run="run",
            earlier=earlier,
            study=study,
            **more,
        )


@pytest.mark.parametrize("study", ["describe", "newton", "train", "evaluate"])
@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"data.features": ["age", "Smokes"]}, "the column smokes, which this site forbids"),
        ({"data.label_column": "smokes"}, "the column smokes, which this site forbids"),
        ({"data.time_column": "smokes"}, "the column smokes, which this site forbids"),
        ({"privacy.smallest_cell": 7}, "is 7, but this site's is 8"),
    ],
)
def test_what_the_policy_forbids_gets_nothing_and_is_logged(study, keys, cause, tmp_path, capsys):
    site = StandingSite(tmp_path, capsys, "--forbid-column", "smokes", "--smallest-cell", "8", "--auto-approve", study)
    (refusal,) = site.open(study, {"privacy.smallest_cell": 8} | keys).values()
    assert cause in refusal and cause in site.command("audit")
    with pytest.raises(fs.RunError, match="out of turn"):
        site.order("describe")


@pytest.mark.parametrize("rule", [("--forbid-column", "smokes"), ("--only-columns", "age", "ward", "ill")])
def test_a_forbidden_column_is_not_even_named(rule, tmp_path, capsys):
    site = StandingSite(tmp_path, capsys, *rule, "--auto-approve", "describe", "train")
    told = json.dumps([site.open("train"), site.open("describe"), site.order("describe")])
    assert "ward" in told and "smokes" not in told
    assert "refuses" in site.open("describe", {"data.columns": ["age", "other", "ward", "ill"]})
    site.command("policy", rule[0], "smoke")  # a misspelt rule would protect nothing
    assert "refuses" in site.open("describe")


def test_forbidden_ids_still_group_and_a_listed_column_of_ids_is_not_described(tmp_path, capsys):
    site = StandingSite(tmp_path, capsys, "--forbid-column", "patient", "--auto-approve", "describe", "train")
    ROWS.assign(patient=ROWS.index // 4).to_csv(site.table, index=False)
    told = site.open("train")["summary"]
    assert "patient" not in told and "own ids" in told
    ROWS.assign(patient=ROWS.index, code=[f"Q{at // 10}" for at in ROWS.index]).to_csv(site.table, index=False)
    assert "refuses" in site.open("describe", {"privacy.public": {"code": ["x"]}})


def test_an_approval_covers_one_policy_one_table_and_few_splits(tmp_path, capsys):
    site, model = StandingSite(tmp_path, capsys, "--only-columns", "age", "ill"), newton(ROWS, "ill").model
    site.open("train"), site.command("approve", site.state.study)
    assert ["summary" in site.open("train", place=place) for place in range(5)] == [True] * 4 + [False]
    site.command("policy", "--only-columns", *ROWS.columns)
    assert site.open("train") == {"waits": True}
    sent = {"encoding": as_json(model._encoding), "model": wire.arrays(model._variables)}
    site.open("evaluate", {"data.features": model.columns}, model=model_digest(**sent))
    assert site.order("score", **sent)["answer"]["examples"] == len(ROWS)
    ROWS[1:].to_csv(site.table, index=False)
    with pytest.raises(fs.InputError, match="table has changed"):
        site.order("score", **sent)


def test_a_column_that_varies_only_where_its_mean_is_hidden_is_no_constant(tmp_path, capsys):
    site, summaries = StandingSite(tmp_path, capsys, "--auto-approve", "train"), {}
    for exposed in (0, 3):
        site.start_afresh(ROWS.assign(exposed=1 * (ROWS.index < exposed), same=1))
        summaries[exposed] = read_summary(site.open("train")["summary"])
    encoding = agree(summaries, fs.load_config(None, BASE).data)[1].encoding
    assert [encoding.tabular.names[at] for at, _ in encoding.arrays.constants] == ["same"]


def test_a_study_waits_for_its_own_approval(tmp_path, capsys):
    site = StandingSite(tmp_path, capsys)
    assert "no study is waiting" in site.command("approve", status=2)
    assert site.open("newton") == site.open("newton") == {"waits": True}
    with pytest.raises(fs.RunError, match="out of turn"):
        site.order("derivatives")
    shown = site.command("approve", site.state.study[:8])
    assert all(
        words in " ".join(shown.split())
        for words in ("age, smokes, ward, ill", "a dishonest coordinator", "is approved")
    )
    assert "summary" in site.open("newton", {"stop.time": 5})
    others = [{"data.features": ["age"]}, {"seed": 1}, {"data.features": ["absent"]}]
    assert all(site.open("newton", keys) == {"waits": True} for keys in others)
    assert "name one of" in site.command("approve", status=2)
    site.command("approve", site.state.study[:8], "--refuse")
    assert "decided against" in site.open("newton", others[-1])["refuses"]
    ROWS[1:].to_csv(site.table, index=False)
    assert site.open("newton") == {"waits": True}


def test_a_site_scores_only_the_approved_model_and_refuses_too_many_terms(tmp_path, capsys):
    site, model = (
        StandingSite(tmp_path, capsys, "--auto-approve", "newton", "--allow-small-cells"),
        newton(ROWS, "ill").model,
    )
    site.open("evaluate", {"data.features": model.columns}, model="0" * 64)
    with pytest.raises(fs.InputError, match="another model"):
        site.order("score", encoding=as_json(model._encoding), model=wire.arrays(model._variables))
    for rows, is_enough in ((15, True), (14, False)):
        site.start_afresh(ROWS.dropna()[:rows])
        site.open("newton", {"privacy.public": {"ill": ["no", "yes"]}, "data.features": model.columns})
        try:
            site.order("derivatives", encoding=as_json(model._encoding), coefficients=np.zeros(5), by_person=False)
            assert is_enough
        except fs.InputError as error:
            assert not is_enough and "under 3 usable rows for each of the 5 terms" in str(error)


@pytest.mark.parametrize("separator", [",", ";"])
def test_a_sites_own_names_codes_and_units_become_the_studys(separator, tmp_path):
    rows = ROWS.assign(fever=np.where(ROWS.index % 9, ROWS.index / 10 + 90, 999))
    own = rows.assign(
        fever=(rows.fever - 32).div(1.8).mask(rows.fever == 999, 999), ill=rows.ill.map({"yes": "Ja", "no": "nein"})
    )
    own.rename(columns={"ill": "Krank", "age": "Alter"}).to_csv(
        tmp_path / "own.csv", index=False, sep=separator, decimal=".,"[separator == ";"]
    )
    rows.to_csv(tmp_path / "plain.csv", index=False)
    flags = ["--rename", "krank=ill", "Alter=age", "--recode", "ill", "ja=yes", "NEIN=no", "--convert", "fever=1.8+32"]
    assert main(["policy", "--keys", str(tmp_path), *flags]) == 0

    def read(name, policy):
        config = fs.load_config(None, BASE | {"data.source": str(tmp_path / name), "data.missing": [999]})
        return find_data(None, config, None, policy.consent())

    ours, theirs = read("own.csv", Policy.read(tmp_path)), read("plain.csv", Policy())
    np.testing.assert_allclose(ours.train.x, theirs.train.x)
    assert ours.tabular.names == theirs.tabular.names and (ours.train.y == theirs.train.y).all()
    with pytest.raises(fs.InputError, match="maps the column fevers"):
        read("plain.csv", Policy(units={"fevers": 2}))


def test_a_conversion_mixes_no_units_and_makes_no_value_of_a_missing_code(tmp_path):
    def read(*cells):
        ROWS.assign(bp=np.resize(cells, len(ROWS))).to_csv(path := tmp_path / "own.csv", index=False)
        config = fs.load_config(None, BASE | {"data.source": str(path), "data.missing": [99.9]})
        data = find_data(None, config, None, Policy(units={"bp": 7.5}).consent())
        return np.unique(data.train.x[:, data.tabular.names.index("bp")])

    np.testing.assert_array_equal(read("16 kPa", "18 kPa", "99.90"), [120, 135, np.nan])
    with pytest.raises(fs.InputError, match="one unit throughout"):
        read("16 kPa", "120 mmHg")


def test_a_sites_own_config_lets_in_the_studies_that_ask_for_less():
    own = {"label_column": "ill", "features": ["ward", "age"], "ignore_columns": ["smokes"], "bins": 8}
    policy = Policy(data=fs.Config(data=own | {"test_share": 0.3, "categories": ["age"]}).data)

    def accept(kind, **keys):
        return policy.accept(for_sites(fs.Config(data=keys, runtime={"engine": "sites"})).model_dump_json(), kind)

    accept("describe", **own | {"bins": 0, "test_share": 0.3})
    accepted = accept("evaluate", label_column="ill", features=["age", "ward"], categories=["ward"])
    assert accepted.data.categories == ["ward"]
    for keys in ({"features": ["age", "weight"]}, {"features": []}, {"label_column": "age", "features": ["ward"]}):
        with pytest.raises(fs.InputError, match="the coordinator asks for"):
            accept("evaluate", **{"label_column": "ill"} | keys)


def rechained(lines):
    """As someone without the site's key could."""
    for at in range(1, len(lines)):
        lines[at] = json.dumps(json.loads(lines[at]) | {"previous": hashlib.sha256(lines[at - 1].encode()).hexdigest()})
    return lines


@pytest.mark.parametrize(
    "edit",
    [
        lambda lines: [lines[0].replace("policy", "policz"), *lines[1:]],
        lambda lines: [*lines[:-1], lines[-1].replace("north", "south")],
        lambda lines: rechained([lines[0], *lines[2:]]),
        lambda lines: [lines[1], lines[0], *lines[2:]],
        lambda lines: [*lines, lines[-1]],
        lambda lines: lines[1:],
        lambda lines: lines[:-1],
        lambda lines: [],
    ],
)
def test_an_edited_log_fails_its_check_for_good(edit, tmp_path, capsys):
    site = StandingSite(tmp_path, capsys)
    log = AuditLog(site.keys, site_secret(site.keys))
    for _ in range(3):
        log.record("refused", reason="north")
    lines = log.path.read_text().splitlines()
    assert "4 lines" in site.command("audit") and rechained(list(lines)) == lines
    log.path.write_text("".join(line + "\n" for line in edit(lines)))
    assert "fails the check" in site.command("audit", status=2)
    log.record("finished")
    assert "fails the check" in site.command("audit", status=2)


def test_the_log_of_a_site_that_is_killed_while_it_trains_cannot_be_cut_either(tmp_path, capsys):
    site = StandingSite(tmp_path, capsys)
    Joining(None, site.keys, site.table).log_sent("work", 100)
    path = site.keys / "audit.jsonl"
    path.write_text("".join(path.read_text().splitlines(keepends=True)[:-1]))
    assert "its end is cut off" in site.command("audit", status=2)


def test_all_certificates_are_renewed_for_the_same_keys(tmp_path, monkeypatch):
    with monkeypatch.context() as nearly_expired:
        nearly_expired.setattr(certificates, "_VALID", datetime.timedelta(hours=1))
        federation = Federation(tmp_path, "north")
        client = (joining := federation.joining("north")).client()
        request = certificates.signing_request(client.key())
        certificates.write_private(
            joining.keys / "site.crt", federation.authority.enrol("north", client.invitation.secret, request).encode()
        )
        client.invitation.write(joining.keys / "server.toml")

    async def visit(client):
        async with client.connected():
            await client.renew_if_due()
            return (await client.request("GET", "/renew")).status

    with Listener(federation.authority, federation.address).running():
        assert asyncio.run(visit(joining.client())) == asyncio.run(visit(joining.client())) == 203
    paths = [
        joining.keys / "site.crt",
        *(federation.authority.folder / name for name in ("server.crt", "authority.crt")),
    ]
    assert not any(certificates.is_due(certificates.read_certificate(path)) for path in paths)
    assert joining.client().invitation.authority == paths[-1].read_text()
    federation.invite("north")
    assert not joining.client().is_enrolled


def test_masked_digits_add_up_to_the_sum_of_the_floats():
    rng = np.random.default_rng(0)
    parts = rng.normal(size=(40, 500)) * 10 ** rng.uniform(-9, 15, 500)
    digits = np.sum([wide.to_digits(part).view(np.uint32) for part in parts], axis=0, dtype=np.uint32)
    total = wide._PLACES @ digits.view(np.int32).reshape(wide.DIGITS, -1)
    np.testing.assert_allclose(total, parts.sum(axis=0), 1e-11, 1e-16)


def test_a_count_that_is_read_as_classes_is_put_down_to_the_config(tmp_path):
    ROWS.assign(ill=ROWS.index % 12).to_csv(tmp_path / "own.csv", index=False)
    config = fs.load_config(None, BASE | {"data.source": str(tmp_path / "own.csv")})
    with pytest.raises(Declined, match=r"ill is read as classes.* set data\.task to regression"):
        find_data(None, config, None, Policy().consent())
