"""What both ends of a connection know."""

import asyncio
from collections.abc import AsyncIterator

import aiohttp

# Raise it with any change of the messages, or of what the two sides compute from them.
VERSION, VERSION_HEADER = "5", "Fedjax-Ssp-Version"
SMALL_BODY = 2**14
REPLACED, HAS_LEFT = "another process has joined", "it has left, saying"
# A body must keep coming, at some hundreds of times less than the slowest real link.
STALL_SECONDS, _SLOWEST_BYTES_A_SECOND = 10, 2000
_CHUNK = 2**20


class Refusal(Exception):
    """A request is turned down, with an HTTP status and a reason for its sender."""

    def __init__(self, status: int, reason: str) -> None:
        super().__init__(reason)
        self.status = status


def longest_transfer(length: int) -> float:
    """The seconds that a body may take."""
    return STALL_SECONDS + length / _SLOWEST_BYTES_A_SECOND


async def read_body(content: aiohttp.StreamReader, length: int | None, limit: int) -> bytes:
    """Nothing is read of one that is too long."""
    if length is None:
        raise Refusal(411, "the message does not state its length")
    if length > limit:
        raise Refusal(413, f"the message has {length:,} bytes, but the limit is {limit:,}")
    loop, parts, received = asyncio.get_running_loop(), [], 0
    started = loop.time()
    try:
        while received < length:
            async with asyncio.timeout_at(
                STALL_SECONDS + min(loop.time(), started + received / _SLOWEST_BYTES_A_SECOND)
            ):
                parts.append(await content.readany())
            if not parts[-1]:
                raise Refusal(400, "the message is cut short")
            received += len(parts[-1])
    except TimeoutError:
        raise Refusal(408, "the message came too slowly") from None
    return b"".join(parts)


async def chunks(body: bytes, size: int = _CHUNK) -> AsyncIterator[memoryview]:
    """Written whole, a body would be copied and encrypted at once, and hold up everybody else."""
    for start in range(0, len(body), size):
        yield memoryview(body)[start : start + size]
