"""What both ends of a connection know."""

import asyncio
import enum
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # `invite` needs no HTTP
    import aiohttp

    from fedjax_ssp.net.encoded import Bytes

# Raise it with any change of the messages, or of what the two sides compute from them.
VERSION = "7"
VERSION_HEADER = "Fedjax-Ssp-Version"
SMALL_BODY = 2**14
# A longer message travels in pieces, so that a broken connection costs only one of them.
PIECE_BYTES = 2**26
# A body must keep coming, at some hundreds of times less than the slowest real link.
STALL_SECONDS = 10
_SLOWEST_BYTES_A_SECOND = 2000
_CHUNK = 2**20


class Status(enum.IntEnum):
    """The HTTP statuses that mean something particular here. Code goes by these, and never by a reason's words."""

    NO_CERTIFICATE = 401
    NOT_A_MEMBER = 403  # revoked, or with an invitation or certificate that no longer counts
    NO_SUCH_SERVICE = 404
    TURNED_AWAY = 409  # from this study
    REPLACED = 410  # by another process with the same keys
    OUT_OF_ORDER = 416  # a piece of a message
    SUM_REFUSED = 422  # by the helper
    OTHER_VERSION = 426
    SERVER_NOT_TRUSTED = 495


# After these, asking again is useless even for a later study.
SHUT_OUT = (
    Status.NO_CERTIFICATE,
    Status.NOT_A_MEMBER,
    Status.NO_SUCH_SERVICE,
    Status.REPLACED,
    Status.OTHER_VERSION,
    Status.SERVER_NOT_TRUSTED,
)


class Refusal(Exception):
    """A request is turned down, with an HTTP status and a reason for its sender."""

    def __init__(self, status: int, reason: str) -> None:
        super().__init__(reason)
        self.status = status


def longest_transfer(length: int) -> float:
    """Return the seconds that a body may take."""
    return STALL_SECONDS + length / _SLOWEST_BYTES_A_SECOND


def require_within(length: int, limit: int) -> None:
    if length > limit:
        raise Refusal(413, f"the message has {length:,} bytes, but the limit is {limit:,}")


async def read_body(content: "aiohttp.StreamReader", length: int | None, limit: int) -> bytes:
    """Read a body of a stated length. Nothing is read of one that is too long."""
    if length is None:
        raise Refusal(411, "the message does not state its length")
    require_within(length, limit)
    loop = asyncio.get_running_loop()
    parts = []
    received = 0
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


async def chunks(body: "Bytes", size: int = _CHUNK) -> AsyncIterator[bytes | bytearray]:
    """Yield a body in parts. Written whole, it would be copied and encrypted at once, and hold up everybody else."""
    for start in range(0, len(body), size):
        yield body[start : start + size]
