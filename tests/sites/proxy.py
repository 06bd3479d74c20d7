"""A proxy that tunnels to the coordinator alone, and says so each time."""

import asyncio
import contextlib

TARGET = ("10.0.0.1", 8443)


async def pump(reader, writer):
    with contextlib.closing(writer), contextlib.suppress(OSError):
        while data := await reader.read(2**16):
            writer.write(data)


async def tunnel(reader, writer):
    with contextlib.closing(writer), contextlib.suppress(OSError, asyncio.IncompleteReadError):
        if (await reader.readuntil(b"\r\n\r\n")).startswith(b"CONNECT %s:%d " % (TARGET[0].encode(), TARGET[1])):
            far_reader, far_writer = await asyncio.open_connection(*TARGET)
            writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
            print("tunnel", flush=True)
            await asyncio.gather(pump(reader, far_writer), pump(far_reader, writer))


async def main():
    await (await asyncio.start_server(tunnel, "10.0.1.1", 3128)).serve_forever()


if __name__ == "__main__":
    asyncio.run(main())
