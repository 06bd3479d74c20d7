"""A coordinator and its sites as threads of the test's process, over real TLS on loopback."""

import json
import socket
import threading
import time
from concurrent.futures import Future
from contextlib import contextmanager

import fedjax_ssp as fs
from fedjax_ssp.deploy import own_model
from fedjax_ssp.net.trust.authority import Authority
from fedjax_ssp.net.trust.listener import Listener
from fedjax_ssp.sites.coordinator.serve import serve
from fedjax_ssp.sites.differential_privacy.account import Account
from fedjax_ssp.sites.site import join
from fedjax_ssp.sites.site.policy import Policy
from fedjax_ssp.sites.site.state import SiteState
from tests.helpers import patients

SOON = 120
KEYS = {"data.label_column": "ill", "model.name": "linear", "stop.updates": 40, "runtime.timeout": 20}
TABLES = {name: rows.drop(columns="hospital") for name, rows in patients(360).groupby("hospital")}

_write_model, _turn = own_model.write_model, threading.Lock()


def _write_in_turn(*arguments):
    with _turn:
        _write_model(*arguments)


# The sites share this process, in which Orbax can save only one thing at a time.
own_model.write_model = _write_in_turn


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def in_background(function, *arguments):
    future = Future()

    def call():
        try:
            future.set_result(function(*arguments))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=call, daemon=True).start()
    return future


def wait_until(condition, seconds=SOON):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return found


def site_state(keys, data, policy=None, secret=b"secret", stays=False):
    """Return the state of a site that has a privacy account, and no helper."""
    return SiteState(
        "north", keys, data, policy or Policy(), secret, account=Account(keys / "privacy.json"), stays=stays
    )


class Federation:
    def __init__(self, folder, *names):
        self.folder, self.port, self.out = folder, free_port(), folder / "run"
        self.authority, self.address = Authority(folder / "keys"), f"127.0.0.1:{self.port}"
        (folder / "tables").mkdir(parents=True)
        for name in names:
            self.invite(name)

    def invite(self, name, seconds=600):
        return self.authority.invite(name, f"https://{self.address}", seconds, self.folder / f"{name}.invitation")

    def joining(self, name, table=None, **options):
        path = self.folder / "tables" / f"{name}.csv"
        (TABLES[name] if table is None else table).to_csv(path, index=False)
        return join.Joining(self.folder / f"{name}.invitation", self.folder / name, path, **options)

    def join(self, name, table=None, helper=None, **policy):
        return in_background(join.join, self.joining(name, table, policy=Policy(**policy), helper=helper))

    @contextmanager
    def standing(self, tables, **policy):
        """Sites that stay and approve every kind of study, until they are revoked at the end."""
        policy = Policy(auto_approved=["describe", "newton", "train", "evaluate"], **policy)
        joinings = [self.joining(name, rows, policy=policy, stays=True) for name, rows in tables.items()]
        sites = [in_background(join.join, joining) for joining in joinings]
        try:
            yield self
        finally:
            self.dismiss(dict(zip(tables, sites, strict=True)))

    def dismiss(self, sites):
        """Revoke standing sites, and wait until they have left."""
        with Listener(self.authority, self.address).running():
            for name in sites:
                self.authority.revoke(name)
            wait_until(lambda: all(site.done() for site in sites.values()))

    def serve(self, keys=(), **options):
        config = fs.load_config(None, KEYS | dict(keys))
        return in_background(lambda: serve(config, self.authority.folder, self.address, self.out, **options))

    def sent(self, name):
        log = self.folder / name / "sent.jsonl"
        return [json.loads(line) for line in log.read_text().split("\n")[:-1]] if log.exists() else []

    def jobs(self, name):
        return len({(line["session"], line["order"]) for line in self.sent(name) if line["kind"] == "work"})
