"""The server against clients that misbehave, and a site against a coordinator that does."""

import asyncio
import http.client
import json
import socket
import ssl
import time
import tracemalloc
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fedjax_ssp as fs
from fedjax_ssp.config import flatten
from fedjax_ssp.data.tables.schema.agreement import agree
from fedjax_ssp.data.tables.schema.file_summary import Summary, read_summary
from fedjax_ssp.deploy.calls import Calls
from fedjax_ssp.deploy.messages import Pacing, Prepare, Work
from fedjax_ssp.errors import Declined
from fedjax_ssp.net import wire
from fedjax_ssp.net.https_server import HttpsTransport
from fedjax_ssp.net.trust import certificates, listener, protocol
from fedjax_ssp.net.trust.client import Client, Unreachable
from fedjax_ssp.net.trust.invitation import Invitation
from fedjax_ssp.net.trust.protocol import Refusal
from fedjax_ssp.sites.coordinator.offer import for_sites
from fedjax_ssp.sites.site.data import SiteData
from fedjax_ssp.sites.site.endpoint import SiteEndpoint
from fedjax_ssp.sites.site.policy import Policy
from tests.helpers import write
from tests.sites.federation import KEYS, TABLES, Federation, in_background, site_state, wait_until

NAMES = ["north", "south"]
SERVED = fs.load_config(None, KEYS | {"runtime.engine": "sites"})


class Server(Federation):
    """A transport with no run behind it."""

    def client(self, name, folder=None, **options):
        return Client(self.folder / (folder or name), self.folder / f"{name}.invitation", "the coordinator", **options)

    def connection(self, keys=None):
        context = certificates.tls_context(ssl.PROTOCOL_TLS_CLIENT, (self.folder / "keys/authority.crt").read_text())
        if keys:
            context.load_cert_chain(self.folder / keys / "site.crt", self.folder / keys / "site.key")
        return http.client.HTTPSConnection("127.0.0.1", self.port, context=context, timeout=20)

    def ask(self, keys, method, path, body=None, connection=None, **headers):
        connection = connection or self.connection(keys)
        connection.request(method, path, body, {protocol.VERSION_HEADER: protocol.VERSION} | headers)
        response = connection.getresponse()
        return response.status, response.read(), response.headers

    def order(self, name, message=b"an order"):
        """Have the site fetch an order. Return where its answer goes."""
        device = NAMES.index(name)
        poll = in_background(self.ask, name, "GET", "/orders?process=1&session=")
        wait_until(lambda: self.transport.connect(device))
        self.transport.send(device, message)
        poll.result(10)
        _, body, headers = self.ask(name, "GET", "/orders?process=1&session=")
        assert body == message
        return f"/answers?session={headers['Session']}&order={headers['Order']}"


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setattr(protocol, "STALL_SECONDS", 0.5)
    server = Server(tmp_path, *NAMES)
    listening = listener.Listener(server.authority, server.address)
    server.transport = HttpsTransport(listening, 20)
    server.transport.begin_again(NAMES)
    with listening.running():
        for name in NAMES:
            asyncio.run(server.client(name).enrol())
        yield server


def test_only_a_members_own_certificate_is_let_in(server, tmp_path):
    answer = server.order("north")
    assert server.ask(None, "POST", answer, b"x")[:2] == (401, b"a certificate is needed")
    assert server.ask("south", "POST", answer, b"forged")[0] == 208
    (tmp_path / "forger").mkdir()
    key, other = (certificates.key_in(tmp_path / "forger" / name) for name in ("site.key", "authority.key"))
    forged = certificates.member_certificate("north", key.public_key(), other)
    (tmp_path / "forger/site.crt").write_bytes(forged.public_bytes(certificates.PEM))
    with pytest.raises(OSError):
        server.ask("forger", "POST", answer, b"forged")
    assert server.transport.poll(0) == []
    assert server.ask("north", "POST", answer, b"true")[0] == 200 and server.transport.poll(1) == [(0, b"true")]


def test_there_is_no_plain_mode_and_no_older_tls(server):
    old = server.connection("north")
    old._context.minimum_version = old._context.maximum_version = ssl.TLSVersion.TLSv1_2
    for connection in (old, http.client.HTTPConnection("127.0.0.1", server.port, timeout=5)):
        with pytest.raises((OSError, http.client.HTTPException)):
            server.ask(None, "GET", "/orders", connection=connection)


def test_a_repeated_answer_is_taken_once_and_an_earlier_sessions_not_at_all(server):
    answer = server.order("north")
    assert [server.ask("north", "POST", answer, b"update")[0] for _ in range(3)] == [200, 208, 208]
    assert server.transport.poll(1) == [(0, b"update")]
    server.transport.disconnect(0)
    server.order("north")
    assert server.ask("north", "POST", answer, b"update")[0] == 208 and server.transport.poll(0) == []


def test_bodies_that_are_oversized_cut_or_slow_are_refused_in_bounded_memory(server):
    answer = server.order("north")
    tracemalloc.start()
    assert server.ask("north", "POST", answer, **{"Content-Length": str(10**12)})[0] == 413
    assert server.ask(None, "POST", "/enrol", b" " * 10**5)[0] == 413
    assert server.ask("north", "POST", answer, iter([b"no length"]))[0] == 411
    assert server.ask("north", "POST", answer, b"slow", **{"Content-Length": str(wire.MAX_JSON_BYTES)})[0] == 408
    (cut := server.connection("north")).request("POST", answer, b"cut", {"Content-Length": "999"})
    cut.close()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < wire.MAX_JSON_BYTES / 2 and server.transport.poll(0.1) == []
    assert server.ask("north", "POST", answer, b"whole")[0] == 200 and server.transport.poll(1) == [(0, b"whole")]


def test_a_flood_of_requests_is_refused_and_does_not_stop_another_site(server, monkeypatch):
    monkeypatch.setattr(listener, "MAX_FRUITLESS_A_SECOND", 5)
    answer, flood = server.order("south"), server.connection("north")
    statuses = [server.ask(None, "POST", "/answers?order=1", b"x", connection=flood)[0] for _ in range(100)]
    assert set(statuses) == {208, 429} and server.ask("south", "POST", answer, b"update")[0] == 200


def test_a_connection_that_asks_nothing_is_closed(server, monkeypatch):
    monkeypatch.setattr(listener, "STALL_SECONDS", 0.2)
    (silent := server.connection()).connect()
    assert silent.sock.recv(1) == b""


def test_keys_are_for_their_owner_alone(server, tmp_path):
    secrets = [*tmp_path.rglob("*.key"), *tmp_path.rglob("*.invitation"), tmp_path / "north", tmp_path / "keys"]
    assert len(secrets) == 8 and not any(path.stat().st_mode & 0o077 for path in secrets)
    assert Invitation.read(tmp_path / "north.invitation").secret not in (tmp_path / "keys/invited.json").read_text()
    (tmp_path / "north/site.key").chmod(0o644)
    with pytest.raises(fs.InputError, match="chmod 600"):
        server.client("north").key()


def test_each_fault_of_an_invitation_has_its_own_message(server, tmp_path, monkeypatch):
    def refusal(client):
        with pytest.raises(Refusal) as caught:
            asyncio.run(client.enrol())
        return str(caught.value)

    assert "has been used already" in refusal(server.client("north", "thief"))
    server.invite("late", seconds=-1)
    assert "expired on" in refusal(server.client("late"))
    server.invite("west")
    assert "does not name the host" in refusal(server.client("west", url=f"https://localhost:{server.port}"))
    with monkeypatch.context() as patch:
        patch.setattr("fedjax_ssp.net.trust.client.VERSION", "0/0.0.1")
        assert "and the site's 0/0.0.1" in refusal(server.client("west"))
    elsewhere = Server(tmp_path / "elsewhere", "west")
    assert "another authority" in refusal(elsewhere.client("west", url=f"https://{server.address}"))
    replaced = server.client("west")
    server.invite("west")
    assert "a newer one has replaced it" in refusal(replaced)
    server.authority.revoke("west")
    assert "has been revoked" in refusal(server.client("west"))


def test_a_wrong_address_is_explained(server):
    async def trouble(port):
        client = server.client("north", url=f"https://127.0.0.1:{port}")
        async with client.connected():
            with pytest.raises(Unreachable) as caught:
                await client.request("GET", "/orders")
        return str(caught.value)

    with socket.create_server(("127.0.0.1", 0)) as plain:
        port = plain.getsockname()[1]
        kept = in_background(lambda: (peer := plain.accept()[0], peer.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")))
        assert "does not speak TLS" in asyncio.run(trouble(port))
        kept.result(5)[0].close()
    assert "not running yet or the address is wrong" in asyncio.run(trouble(port))


def test_a_lost_enrolment_can_be_repeated_and_a_new_one_voids_the_old_certificate(server, tmp_path):
    first = (tmp_path / "north/site.crt").read_bytes()
    (tmp_path / "north/server.toml").unlink()
    asyncio.run(server.client("north").enrol())
    assert (tmp_path / "north/site.crt").read_bytes() == first
    server.invite("north")
    assert server.ask("north", "POST", "/answers", b"x")[0] == 208
    asyncio.run(server.client("north", "new").enrol())
    assert [server.ask(keys, "POST", "/answers", b"x")[0] for keys in ("north", "new", "south")] == [403, 208, 208]


def test_a_revoked_site_is_cut_off_in_the_middle_of_a_poll(server):
    session = server.order("north").split("?")[1].split("&")[0]
    poll = in_background(server.ask, "north", "GET", f"/orders?process=1&{session}&has=1")
    time.sleep(0.1)
    server.authority.revoke("north")
    assert poll.result(5)[0] == 403 and server.transport.poll(5)[0][1].cause == "it has been revoked"


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *((key, "os:system") for key in ("model.name", "model.loss", "method.name")),
        *((key, ["os:system"]) for key in ("model.metrics", "data.augment")),
        *((key, "/etc/passwd") for key in ("data.source", "data.test", "fleet.table", "model.start_from")),
        ("data.source", "tfds:huggingface:somebody/code"),
        ("runtime.module_folder", "/tmp"),
        ("model.pretrained", "somebody/model"),
        ("model.pretrained", "/etc"),
        ("model.options", {"weights": ["../secrets"]}),
    ],
)
def test_a_site_refuses_a_config_that_names_code_or_a_path(key, value):
    sections, (section, name) = for_sites(SERVED).model_dump(), key.split(".")
    sections[section][name] = value
    with pytest.raises(Declined, match=key):
        Policy().accept(json.dumps(sections))


def test_a_site_accepts_what_it_has_allowed_and_no_path_is_sent(tmp_path):
    (tmp_path / "there/bert").mkdir(parents=True), (tmp_path / "here/bert").mkdir(parents=True)
    config = SERVED.replace(
        model={"loss": "mine:loss", "pretrained": str(tmp_path / "there/bert"), "start_from": "earlier"},
        runtime={"module_folder": "."},
    )
    sent = for_sites(config)
    assert not any("/" in str(value) for value in flatten(sent).values())
    accepted = Policy(allowed=("mine:loss", str(tmp_path / "here/bert"))).accept(sent.model_dump_json())
    assert accepted.model.pretrained == str(tmp_path / "here/bert")
    with pytest.raises(Declined, match=r"data\.label_column"):
        Policy(data=fs.Config(data={"label_column": "ward"}).data).accept(for_sites(SERVED).model_dump_json())


@pytest.mark.parametrize("kind", ["work", "finish", "_save", "__init__", None])
def test_a_site_follows_no_order_out_of_turn(kind, tmp_path):
    site = SiteEndpoint(site_state(tmp_path, tmp_path / "none.csv"))
    with pytest.raises(fs.RunError, match="out of turn"):
        site.answer(wire.encode({"call": 0, "kind": kind, "arguments": {}}))


MESSAGE = {"call": 0, "answer": {"upload": {"0": np.ones((2, 3), "f4").T}, "computing": 1, "in_all": 2}}
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["$array", "call", "a"]), inner),
    max_leaves=5,
)


def test_arrays_come_back_as_they_were():
    sent = [np.arange(6).reshape(2, 3).T, np.zeros((0, 3)), np.array(7, "u4"), np.asarray(jnp.ones(3, jnp.bfloat16))]
    for got, array in zip(wire.decode(wire.encode({"arrays": sent}))["arrays"], sent, strict=True):
        assert (got.dtype, got.shape, got.tolist()) == (array.dtype, array.shape, array.tolist())


class Echo:
    def __init__(self, answer):
        self.send, self.poll = lambda *_: None, lambda _: [(0, answer)]


@given(st.data())
def test_no_bytes_make_the_parser_crash(data):
    whole, pick = wire.encode(MESSAGE), np.random.default_rng(data.draw(st.integers(0, 10**6)))
    answers = [whole[: pick.integers(len(whole))], wire.encode({"call": data.draw(JSON), "answer": data.draw(JSON)})]
    answers.append(wire.encode(MESSAGE | {"answer": MESSAGE["answer"] | {"computing": data.draw(JSON)}}))
    for _ in range(30):
        spoiled = np.frombuffer(whole, np.uint8).copy()
        spoiled[pick.integers(len(whole), size=2)] = pick.choice(list(b'0129[]{}",-eF\xff\0'), 2)
        answers.append(spoiled.tobytes())
    for answer in answers:
        calls = Calls(Echo(answer))
        call = calls.ask(0, Work(0, (), Pacing(), *[None] * 5), 10)
        calls.listen(0)
        assert call.answer is None or (type(call.answer.computing) is int and call.answer.computing >= 0)


@pytest.fixture(scope="module")
def summary(tmp_path_factory):
    path = write(tmp_path_factory.mktemp("site") / "north.csv", TABLES["north"].to_csv(index=False))
    return json.dumps(SiteData(Path(path), b"secret").split(SERVED, Policy().consent(), 0).summary())


@given(st.data())
def test_a_summary_is_refused_or_does_no_harm(summary, data):
    fields = node = json.loads(summary)
    while True:
        place = data.draw(st.sampled_from(list(node) if isinstance(node, dict) else range(len(node))))
        if not (isinstance(node[place], list | dict) and node[place] and data.draw(st.booleans())):
            break
        node = node[place]
    node[place] = data.draw(JSON)
    try:
        encoding = agree({"true": read_summary(summary), "false": read_summary(json.dumps(fields))}, SERVED.data)[
            1
        ].encoding
    except ValueError as error:
        assert isinstance(error, fs.InputError) or "summary" in str(error).lower() or "validation" in str(error)
    else:
        assert np.isfinite([*encoding.arrays.mean, *encoding.arrays.deviation]).all()


def test_a_coordinator_cannot_have_a_row_told_as_the_header(tmp_path):
    rows = "".join(f"patient {at},{40 + at}.5,{'ab'[at % 2]}\n" for at in range(30))
    path, config = (
        Path(write(tmp_path / "rows.csv", "name,age,ward\n" + rows)),
        SERVED.replace(data={"label_column": "patient 3"}),
    )
    with pytest.raises(fs.InputError, match="looks like a row") as caught:
        SiteData(path, b"secret").split(config, Policy().consent(), 0)
    assert not isinstance(caught.value, Declined)


def test_a_site_cannot_claim_to_have_worked_longer_than_it_was_given():
    calls = Calls(Echo(wire.encode({"call": 0, "answer": {"step_time": 10**16}})))
    call = calls.ask(0, Prepare(*[None] * 8), 10)
    calls.listen(0)
    assert call.answer.step_time < 10**11


@pytest.mark.parametrize("labels", [[None], [[1]], [], ["a", 1]])
def test_labels_of_no_one_kind_are_refused(summary, labels):
    fields = Summary(*json.loads(summary))._replace(labels=labels)
    with pytest.raises(ValueError, match="no file has"):
        read_summary(json.dumps(fields))
