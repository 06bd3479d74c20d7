"""The HTTPS transport, at a site. `https_server.py` has the rules."""

import asyncio
import contextlib
import secrets
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol

from fedjax_ssp.net.transport import THREADS_A_DEVICE
from fedjax_ssp.net.trust.client import Client, Unreachable
from fedjax_ssp.net.trust.protocol import Refusal

# More orders than any run has open at once. The next ones wait at the coordinator.
_MAX_OPEN_ORDERS = 2 * THREADS_A_DEVICE
_FAREWELL_SECONDS = 5


class SiteEndpoint(Protocol):
    longest_order: int
    has_finished: bool

    def answer(self, message: bytes) -> tuple[str, bytes]:
        """Return the order's kind too. Called from several threads at once."""

    def require_allowed(self) -> None:
        """Raise if an answer that has not got through yet must no longer be sent."""

    def close(self) -> None:
        """Stop any work soon."""


class Poller:
    def __init__(self, client: Client, make_endpoint: Callable[[], SiteEndpoint], stays: bool = False) -> None:
        """One that `stays` goes on polling when an endpoint has finished, for the next."""
        self._client, self._make_endpoint, self._stays = client, make_endpoint, stays
        self._process, self._session, self._has = secrets.token_hex(8), "", 0
        self._endpoint = make_endpoint()
        self._threads, self._room = ThreadPoolExecutor(THREADS_A_DEVICE), asyncio.Semaphore(_MAX_OPEN_ORDERS)
        self._answering: set[asyncio.Task[None]] = set()

    async def run(self, parting_words: Callable[[Exception], str]) -> None:
        """Until the endpoint has finished. If it fails, the coordinator is told `parting_words(error)`, and no more."""
        self._outcome: asyncio.Future[None] = asyncio.Future()
        async with self._client.connected():
            polling = asyncio.create_task(self._poll())
            polling.add_done_callback(self._settle)
            try:
                await self._outcome
            except Exception as error:
                if not isinstance(error, Refusal):
                    await self._say_once("/leave", parting_words(error).encode()[:1000], "leave")
                raise
            finally:
                polling.cancel()
                self._end_session()
                self._threads.shutdown(wait=False, cancel_futures=True)

    async def _poll(self) -> None:
        while True:
            where: dict[str, Any] = {"process": self._process, "session": self._session, "has": self._has}
            reply = await self._client.insist("GET", "/orders", limit=lambda: self._endpoint.longest_order, **where)
            if self._endpoint.has_finished and not self._stays:
                return await asyncio.Future()
            await self._client.renew_if_due()
            if (session := reply.headers.get("Session", "")[:32]) != self._session:
                self._end_session()
                self._session, self._has, self._endpoint = session, 0, self._make_endpoint()
            if reply.body and reply.headers.get("Order") == str(self._has + 1):
                await self._room.acquire()
                self._has += 1
                self._answering.add(task := asyncio.create_task(self._answer(reply.body, self._has)))
                task.add_done_callback(self._settle)

    async def _answer(self, order: bytes, number: int) -> None:
        endpoint, session = self._endpoint, self._session
        kind, answer = await asyncio.get_running_loop().run_in_executor(self._threads, endpoint.answer, order)
        if kind != "finish" or self._stays:
            await self._client.insist(
                "POST", "/answers", answer, kind, before_retry=endpoint.require_allowed, session=session, order=number
            )
            return
        await self._say_once("/answers", answer, kind, session=session, order=number)
        self._outcome.set_result(None)

    async def _say_once(self, path: str, body: bytes, kind: str, **query: str | int) -> None:
        """The site is about to end, whether or not this is heard."""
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
