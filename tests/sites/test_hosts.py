"""The commands as real processes, each party in a network namespace of its own."""

import json
import shutil
import sqlite3
import time
from collections import Counter
from contextlib import closing
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import fedjax_ssp as fs
from fedjax_ssp.storage.folder import RunFolder
from fedjax_ssp.studies.replay import largest_difference
from tests.analysis.trials import by_statsmodels
from tests.helpers import ROOT, code_blocks, events, flags
from tests.hosts import ip
from tests.sites.federation import KEYS, TABLES, Federation, wait_until

pytestmark = pytest.mark.slow


def connect(hub, site, number, ends=None):
    """Link a site to the hub, so that it reaches 10.0.0.1 and no other site."""
    far, near = ends or (f"to{number}", "near")
    if not ends:
        ip("-n", hub.name, "link", "add", far, "type", "veth", "peer", "name", near, "netns", site.name)
    for host, end, address, peer in ((hub, far, 1, 1 + number), (site, near, 1 + number, 1)):
        ip("-n", host.name, "address", "add", f"10.0.0.{address}", "peer", f"10.0.0.{peer}", "dev", end)
        ip("-n", host.name, "link", "set", end, "up")


def finished(process):
    """Wait for a process to succeed, and return its output."""
    output = process.communicate(timeout=400)[0]
    assert process.returncode == 0, output
    return output


@pytest.mark.usefixtures("one_accelerator")
def test_the_four_hospitals_of_the_manual_reach_the_simulators_auc(new_host, field_data, tmp_path):
    (_, invite), (_, serve), (_, join) = code_blocks("docs/how-to/sites.md")[:3]
    hub, files = new_host(), sorted((field_data / "heart/sites").iterdir())
    (tmp_path / "configs").symlink_to(ROOT / "configs")
    hub.run("bash", "-ec", invite, cwd=tmp_path)
    serving, sites = hub.start("bash", "-ec", serve, cwd=tmp_path), []
    wait_until(lambda: "8443" in hub.run("ss", "-ltn"))
    for number, (invitation, file) in enumerate(zip(sorted(tmp_path.glob("*.invitation")), files, strict=True), 1):
        connect(hub, site := new_host(), number)
        shutil.move(invitation, site.home)
        shutil.copy(file, f"{site.home}/patients.data")
        sites.append((site, site.start("bash", "-ec", join, cwd=site.home)))
    wait_until((tmp_path / "heart/events.jsonl").exists, 300)
    assert not any(site.run("ss", "-Hltn") for site, _ in sites)
    assert "training: " in finished(serving)
    for (site, process), file in zip(sites, files, strict=True):
        assert "column cholesterol: " in (output := finished(process)) and "AUC" in output
        assert len(Path(site.home, "risks.csv").read_text().splitlines()) == 1 + len(file.read_text().splitlines())
    keys = {"data.source": str(files[0].parent), "method.name": "nowait_plus", "stop.updates": 400}
    simulated = fs.train(config=fs.load_config(ROOT / "configs/heart.toml", keys)).summary["auc"]
    assert json.loads((tmp_path / "heart/summary.json").read_text())["auc"] == pytest.approx(simulated, abs=0.02)


def test_the_consortium_of_the_manual_finishes_its_study_and_no_site_starts_twice(
    new_host, field_data, tmp_path, monkeypatch
):
    pytest.importorskip("onnxruntime")
    blocks = [text for _, text in code_blocks("docs/how-to/consortium.md")]
    invite, translate, abstain, join, describe, fit, approve, evaluate, export, use, audit = blocks
    header = [*fs.load_config(ROOT / "configs/heart.toml").data.columns[:-1], "disease"]
    hub, proxy, hosts, tables, standing = new_host(), new_host(), {}, {}, []
    (tmp_path / "configs").symlink_to(ROOT / "configs")
    hub.run("bash", "-ec", invite, cwd=tmp_path)
    files = zip(sorted(tmp_path.glob("*.invitation")), sorted((field_data / "heart/sites").iterdir()), strict=True)
    for number, (invitation, file) in enumerate(files, 1):
        name, site, rows = invitation.stem, new_host(), pd.read_csv(file, names=header, na_values="?")
        hosts[name], tables[name] = site, rows
        connect(hub, proxy if name == "virginia" else site, number)
        before, environment = "", {}
        if name == "switzerland":
            rows = rows.assign(sex=rows.sex.map({1: "m", 0: "W"}), blood_pressure=rows.blood_pressure / 7.50062)
            rows, before = rows.rename(columns={"age": "Alter", "sex": "Geschlecht"}), translate
        if name == "virginia":  # which has no route to the coordinator
            ip("-n", proxy.name, "link", "add", "inside", "type", "veth", "peer", "name", "inside", "netns", site.name)
            for address, host in enumerate((proxy, site), 1):
                ip("-n", host.name, "address", "add", f"10.0.1.{address}/24", "dev", "inside")
                ip("-n", host.name, "link", "set", "inside", "up")
            tunnels = proxy.start("python", Path(__file__).with_name("proxy.py"))
            before = abstain
            environment = {"HTTPS_PROXY": "http://10.0.1.1:3128", "https_proxy": "http://10.0.1.1:3128"}
        shutil.move(invitation, site.home)
        rows.to_csv(f"{site.home}/patients.csv", index=False)
        standing.append(site.start("bash", "-ec", before + join, cwd=site.home, **environment))

    def study(command, *approving):
        asking = hub.start("bash", "-ec", command, cwd=tmp_path)
        for site in map(hosts.get, approving):
            studies = Path(site.home, "keys/studies")
            wait_until(lambda at=studies: any('"waiting"' in file.read_text() for file in at.glob("*/study.json")), 200)
            shown = site.run("bash", "-ec", f"{approve.strip()} < /dev/null", cwd=site.home)
            assert "What will leave" in shown
            site.run("bash", "-ec", shown.partition("To approve it: ")[2], cwd=site.home)
        return finished(asking)

    assert "virginia: max_heart_rate is missing in 26%" in study(describe)
    table, everyone = pd.read_csv(tmp_path / "table/table1.csv").query("site == 'all'"), pd.concat(tables.values())
    assert table.set_index("column")["mean"]["age"] == pytest.approx(everyone.age.mean(), abs=0.1)  # as sites round it
    assert "Odds ratio" in study(fit, "cleveland", "hungary", "switzerland")
    pooled = pd.concat([rows for name, rows in tables.items() if name != "virginia"])
    pooled = pooled.assign(
        disease=1 * (pooled.disease > 0), chest_pain=pd.Categorical(pooled.chest_pain.astype(int), [3, 1, 2, 4])
    )
    formula = "disease ~ age + sex + chest_pain + blood_pressure + max_heart_rate + angina + st_depression"
    ours = pd.read_csv(tmp_path / "fit/coefficients.csv", index_col="term")
    np.testing.assert_allclose(ours, by_statsmodels("logit", formula, pooled).loc[ours.index], 1e-6)

    model, fourth = fs.load_model(tmp_path / "fit"), tables["virginia"]
    study(evaluate, "virginia")
    scores = json.loads((tmp_path / "validation/validation.json").read_text())
    assert scores["auc"] == pytest.approx(roc_auc_score(fourth.disease > 0, model.probabilities(fourth)[:, 1]))
    assert (
        f"{scores['auc']:.3f} ({scores['auc_low']:.3f} to {scores['auc_high']:.3f})"
        in (ROOT / "docs/how-to/consortium.md").read_text()
    )
    hub.run("bash", "-ec", export, cwd=tmp_path)
    monkeypatch.chdir(tmp_path)
    exec(use, names := {})
    asked = pd.concat([pd.DataFrame(names["patient"]), fourth[:1]])
    assert names["risk"] == pytest.approx(model.probabilities(asked)[0, 1], abs=1e-5)
    swiss = Path(hosts["switzerland"].home)
    at_the_site = fs.load_model(swiss / "keys").probabilities(pd.read_csv(swiss / "patients.csv"))
    np.testing.assert_allclose(at_the_site, model.probabilities(tables["switzerland"]), atol=1e-5)
    log = hosts["virginia"].run("bash", "-ec", audit, cwd=hosts["virginia"].home)
    assert "passes its check" in log and "no study of this kind, newton" in log and "derivatives" not in log
    assert all(site.poll() is None for site in standing) and tunnels.stdout.readline() == "tunnel\n"


def test_a_run_outlasts_kills_a_partition_and_a_bad_link(new_host, tmp_path):
    federation, hub, hosts = Federation(tmp_path), new_host(), {name: new_host() for name in TABLES}
    federation.address = "10.0.0.1:8443"
    link = hub.start("python", Path(__file__).with_name("bad_link.py"), hub.name, hosts["west"].name, 0.2, 0.03)
    if link.stdout.readline() != "ready\n":
        pytest.skip("tunnels cannot be made here")
    for number, name in enumerate(TABLES, 1):
        connect(hub, hosts[name], number, ("far", "near") if name == "west" else None)
        federation.invite(name)
        federation.joining(name)

    def join(name):
        words = [f"{name}.invitation", "--keys", name, "--data", f"tables/{name}.csv"]
        return hosts[name].start("fedjax-ssp", "join", *words, cwd=tmp_path)

    def serve(*more):
        keys = KEYS | {
            "stop.updates": 10**8,
            "runtime.min_sites": 2,
            "checkpoint.every": 1,
            "method.max_extra_steps": 5,
        }
        words = [*flags(keys), *more, "--keys", "keys", "--listen", "0.0.0.0:8443", "--out", "run"]
        return hub.start("fedjax-ssp", "serve", *words, cwd=tmp_path)

    def all_train(*names):
        before = {name: federation.jobs(name) for name in names}
        wait_until(lambda: all(federation.jobs(name) > before[name] + 3 for name in names), 200)

    sites, serving = {name: join(name) for name in ("north", "west")}, serve()
    all_train("north", "west")
    sites["south"] = join("south")
    all_train(*TABLES)

    # Packets vanish without a word, as in a real partition.
    ip("-n", hosts["south"].name, "neighbour", "replace", "10.0.0.1", "lladdr", "02:00:00:00:00:01", "dev", "near")
    heals_at = time.monotonic() + 60
    sites["north"].kill()
    all_train("west")
    sites["north"] = join("north")
    all_train("north", "west")
    time.sleep(max(0, heals_at - time.monotonic()))
    ip("-n", hosts["south"].name, "neighbour", "delete", "10.0.0.1", "dev", "near")
    all_train(*TABLES)

    serving.kill()
    assert "'south' is gone" in serving.communicate()[0]
    updates = (
        len(events(federation.out, "arrival")) if (federation.out / "events.jsonl").read_text().endswith("\n") else 500
    )
    assert "Continuing from" in finished(serve("--stop.updates", updates + 20))
    assert all("Saved in" in finished(site) for site in sites.values())
    link.kill()
    summary, arrivals = json.loads((federation.out / "summary.json").read_text()), events(federation.out, "arrival")
    assert summary["updates"] == len(arrivals) and summary["max_lead"] <= 2 and summary["auc"] > 0.7
    assert all(count <= federation.jobs(name) for name, count in Counter(line["device"] for line in arrivals).items())
    assert min(line["receiving"] for line in arrivals if line["device"] == "west") > 0.19
    assert largest_difference(RunFolder(federation.out), str(tmp_path / "tables")) < 1e-3


def test_killing_any_party_of_a_secure_sum_loses_at_most_the_open_group_and_no_budget_comes_back(new_host, tmp_path):
    pytest.importorskip("dp_accounting")
    host, names = new_host(), ["north", "south"]
    federation, helper = Federation(tmp_path, *names), Federation(tmp_path / "helper", "server", *names)
    privacy = {"privacy.level": "example", "privacy.epsilon": 50, "privacy.noise": 5, "privacy.secure_sum": 2}
    privacy |= {"privacy.public": json.dumps({"ill": ["no", "yes"]})}
    keys = KEYS | privacy | {"data.ignore_columns": "ward", "method.name": "nowait_plus", "stop.updates": 120}
    commands = {
        "helper": ["helper", "--keys", "helper/keys", "--listen", helper.address],
        "server": ["serve", *flags(keys), "--keys", "keys", "--listen", federation.address, "--out", "run"],
    }
    for name in names:
        commands[name] = ["join", f"{name}.invitation", "--keys", name, "--data", federation.joining(name).data]
        commands[name] += ["--max-epsilon", 50, "--secure-sum", 2]

    def start(name):
        invitation = [] if name == "helper" else ["--helper", f"helper/{name}.invitation"]
        return host.start("fedjax-ssp", *commands[name], *invitation, cwd=tmp_path)

    def opened():
        with closing(sqlite3.connect(tmp_path / "helper/keys/seeds.sqlite")) as used:
            return used.execute("select count(distinct sum) from used").fetchone()[0]

    parties = {name: start(name) for name in commands}
    wait_until(lambda: federation.jobs("north"), 200)
    for name in ("helper", "north", "server"):
        wait_until(lambda before=opened(): opened() > before + 2, 200)  # noqa: B008
        parties[name].kill()
        parties[name].wait()
        parties[name] = start(name)
    assert all(finished(parties[name]) for name in ("server", *names))
    summary = json.loads((federation.out / "summary.json").read_text())
    assert len(events(federation.out, "commit")) == opened() and summary["dropped_groups"] == 0
    for row in pd.read_csv(federation.out / "by_device.csv").itertuples():
        _, entry = json.loads((tmp_path / row.device / "privacy.json").read_text())["spent"]
        assert entry["steps"] >= max(row.steps, 5 * federation.jobs(row.device)) and 0 < row.epsilon <= 50
