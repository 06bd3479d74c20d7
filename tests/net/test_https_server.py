"""The server against clients that misbehave."""

import asyncio
import http.client
import random
import socket
import ssl
import time
import tracemalloc

import pytest

import fedjax_ssp as fs
from fedjax_ssp.net import wire
from fedjax_ssp.net.https_client import Farewell, Poller
from fedjax_ssp.net.https_server import HttpsTransport
from fedjax_ssp.net.trust import certificates, listener, protocol
from fedjax_ssp.net.trust.client import Client, Unreachable
from fedjax_ssp.net.trust.invitation import Invitation
from fedjax_ssp.net.trust.protocol import Refusal
from tests.sites.federation import Federation, in_background, wait_until

NAMES = ["north", "south"]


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


class Mirror:
    """An endpoint that answers with its order, backwards."""

    has_finished, longest_order = False, 1000
    require_allowed = close = staticmethod(lambda: None)

    def answer(self, message):
        self.has_finished |= message == b"end"
        return ("finish", b"bye") if message == b"end" else ("work", bytes(message[::-1]))


def mirroring(server, **options):
    site = in_background(asyncio.run, Poller(server.client("north", **options), Mirror).run(lambda _: Farewell("")))
    wait_until(lambda: server.transport.connect(0))
    return site


def test_long_messages_travel_in_pieces_and_a_broken_connection_costs_only_one(server, monkeypatch):
    monkeypatch.setattr(protocol, "PIECE_BYTES", 100)
    request, replies, sizes = Client.request, [], []

    async def lose_every_third_reply(*arguments, **options):
        replies.append(reply := await request(*arguments, **options))
        if len(replies) % 3 == 0:
            raise Unreachable("the connection was closed")
        return reply

    monkeypatch.setattr(Client, "request", lose_every_third_reply)
    site = mirroring(server, on_send=lambda kind, size, **query: sizes.append(size))
    orders, answers = [random.Random(length).randbytes(length) for length in (450, 100, 300)], []
    for order in orders:
        server.transport.send(0, order)
    wait_until(lambda: answers.extend(server.transport.poll(0)) or len(answers) == 3)
    server.transport.send(0, b"end")
    site.result(10)
    assert sorted(answer[::-1] for _, answer in answers) == sorted(orders)
    assert max(len(reply.body) for reply in replies) == max(sizes) == 100


def test_a_long_message_is_refused_at_its_first_piece_and_so_is_a_piece_that_does_not_fit(server, monkeypatch):
    monkeypatch.setattr(protocol, "PIECE_BYTES", 100)
    answer = server.order("south")
    for where, status in (("0&length=99999999", 413), ("0&length=6", 200), ("4&length=9", 416), ("3&length=5", 416)):
        assert server.ask("south", "POST", f"{answer}&start={where}", b"abc")[0] == status
    assert server.transport.poll(0) == []
    site = mirroring(server)
    server.transport.send(0, bytes(1001))
    with pytest.raises(Refusal, match="has 1,001 bytes, but the limit is 1,000"):
        site.result(10)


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


def test_a_second_process_with_the_same_keys_shuts_the_first_out(server):
    for process in ("first", "second"):
        assert server.ask("north", "GET", f"/orders?process={process}&session=old")[0] == 204
    assert server.ask("north", "GET", "/orders?process=first&session=old")[0] in protocol.SHUT_OUT
    server.transport.turn_away("north", "another process has joined, it might say")
    assert server.ask("north", "GET", "/orders?process=second&session=old")[0] not in protocol.SHUT_OUT


def test_a_sites_leaving_and_its_code_do_not_follow_from_its_words(server):
    server.order("north")
    assert server.ask("north", "POST", "/leave?code=out_of_budget", b"auf Wiedersehen")[0] == 202
    ((_, failure),) = server.transport.poll(1)
    assert (failure.has_left, failure.code) == (True, "out_of_budget")
