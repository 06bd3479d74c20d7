"""The HTTPS transport, at a site. `https_server.py` has the rules."""

import asyncio
import contextlib
import functools
import secrets
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from http import HTTPStatus
from typing import Any, NamedTuple, Protocol

from fedjax_ssp.net.encoded import Bytes
from fedjax_ssp.net.transport import THREADS_A_DEVICE
from fedjax_ssp.net.trust import protocol
from fedjax_ssp.net.trust.client import Client, Reply, Unreachable
from fedjax_ssp.net.trust.protocol import Refusal

# More orders than any run has open at once. The next ones wait at the coordinator.
_MAX_OPEN_ORDERS = 2 * THREADS_A_DEVICE
_FAREWELL_SECONDS = 5
_LAST_ORDERS = ("finish", "close")  # of a study, and of a protocol


class PolledEndpoint(Protocol):
    """A site's side of one session."""

    has_finished: bool

    @property
    def longest_order(self) -> int:
        """The most bytes of an order that are read."""

    def answer(self, message: Bytes) -> tuple[str, Bytes]:
        """Return an order's kind and its answer. It is called from several threads at once."""

    def require_allowed(self) -> None:
        """Raise if an answer that has not got through yet must no longer be sent."""

    def close(self) -> None:
        """Stop any work soon."""


class Farewell(NamedTuple):
    """All that the coordinator is told of why a site leaves."""

    reason: str
    code: str = ""


class Poller:
    """Fetches orders and posts their answers. One that `stays` goes on polling when a study has finished."""

    def __init__(self, client: Client, make_endpoint: Callable[[], PolledEndpoint], stays: bool = False) -> None:
        self._client = client
        self._make_endpoint = make_endpoint
        self._stays = stays
        self._process = secrets.token_hex(8)
        self._session = ""
        self._last_order = 0
        self._partial = bytearray()  # of the next order
        self._posting_pieces = asyncio.Lock()  # the coordinator keeps the pieces of only one answer
        self._endpoint = make_endpoint()
        self._threads = ThreadPoolExecutor(THREADS_A_DEVICE)
        self._room = asyncio.Semaphore(_MAX_OPEN_ORDERS)
        self._answering: set[asyncio.Task[None]] = set()

    async def run(self, farewell: Callable[[Exception], Farewell]) -> None:
        """Poll until the endpoint has finished. If it fails, the coordinator is told only `farewell(error)`."""
        self._outcome: asyncio.Future[None] = asyncio.Future()
        async with self._client.connected():
            polling = asyncio.create_task(self._poll())
            polling.add_done_callback(self._settle)
            try:
                await self._outcome
            except Exception as error:
                if not isinstance(error, Refusal):
                    reason, code = farewell(error)
                    await self._say_once("/leave", reason.encode()[:1000], "leave", code=code)
                raise
            finally:
                polling.cancel()
                self._end_session()
                self._threads.shutdown(wait=False, cancel_futures=True)

    async def _poll(self) -> None:
        while True:
            where: dict[str, Any] = {"process": self._process, "session": self._session, "has": self._last_order}
            where["start"] = len(self._partial)
            reply = await self._client.insist("GET", "/orders", limit=lambda: self._endpoint.longest_order, **where)
            if self._endpoint.has_finished and not self._stays:
                return await asyncio.Future()
            await self._client.renew_if_due()
            if (session := reply.headers.get("Session", "")[:32]) != self._session:
                self._end_session()
                self._session = session
                self._last_order = 0
                self._partial = bytearray()
                self._endpoint = self._make_endpoint()
            if reply.body and reply.headers.get("Order") == str(self._last_order + 1) and self._completes_order(reply):
                await self._room.acquire()
                self._last_order += 1
                self._answering.add(task := asyncio.create_task(self._answer(self._partial, self._last_order)))
                self._partial = bytearray()
                task.add_done_callback(self._settle)

    def _completes_order(self, reply: Reply) -> bool:
        """Add a piece to the next order, and return whether that is whole. One that is too long is refused at once."""
        stated = reply.headers.get("Length", "")[:20]
        length = max(int(stated) if stated.isdecimal() else 0, len(self._partial) + len(reply.body))
        try:
            protocol.require_within(length, self._endpoint.longest_order)
        except Refusal as refusal:
            raise self._client.not_taken(refusal) from refusal
        self._partial += reply.body
        return len(self._partial) == length

    async def _answer(self, order: Bytes, number: int) -> None:
        endpoint = self._endpoint
        session = self._session
        kind, answer = await asyncio.get_running_loop().run_in_executor(self._threads, endpoint.answer, order)
        del order  # which may hold a model
        if self._stays or kind not in _LAST_ORDERS or not endpoint.has_finished:
            await self._post(answer, kind, endpoint, session=session, order=number)
            return
        await self._say_once("/answers", answer[:], kind, session=session, order=number)
        self._outcome.set_result(None)

    async def _post(self, answer: Bytes, kind: str, endpoint: PolledEndpoint, **where: Any) -> None:
        post = functools.partial(self._client.insist, "POST", "/answers", before_retry=endpoint.require_allowed)
        if len(answer) <= protocol.PIECE_BYTES:
            await post(answer[:], kind, **where)
            return
        async with self._posting_pieces:
            for start in range(0, len(answer), protocol.PIECE_BYTES):
                endpoint.require_allowed()
                piece = answer[start : start + protocol.PIECE_BYTES]
                reply = await post(piece, kind, **where, start=start, length=len(answer))
                if reply.status == HTTPStatus.ALREADY_REPORTED:  # nobody waits for the rest
                    return

    async def _say_once(self, path: str, body: bytes | bytearray, kind: str, **query: str | int) -> None:
        """Post a last message. The site is about to end, whether or not it is heard."""
        with contextlib.suppress(Refusal, Unreachable, TimeoutError):
            async with asyncio.timeout(_FAREWELL_SECONDS):
                await self._client.request("POST", path, body, kind, **query)  # type: ignore[arg-type]

    def _settle(self, task: "asyncio.Task[None]") -> None:
        if task in self._answering:
            self._answering.remove(task)
            self._room.release()
        if not task.cancelled() and (error := task.exception()) and not self._outcome.done():
            self._outcome.set_exception(error)

    def _end_session(self) -> None:
        self._endpoint.close()
        for task in self._answering:
            task.cancel()
