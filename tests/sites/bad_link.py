"""A link with delay and loss between two network namespaces, for kernels that have no netem.

python bad_link.py NAMESPACE NAMESPACE SECONDS LOSS
"""

import asyncio
import fcntl
import os
import random
import struct
import subprocess
import sys

_TUNSETIFF, _TUN_WITHOUT_HEADER = 0x400454CA, 0x1001


def tunnel(name, namespace):
    end = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    fcntl.ioctl(end, _TUNSETIFF, struct.pack("16sH", name.encode(), _TUN_WITHOUT_HEADER))
    subprocess.run(["ip", "link", "set", name, "netns", namespace], check=True)
    return end


async def relay(first, second, seconds, loss):
    loop, lots = asyncio.get_running_loop(), random.Random(0)

    def carry(source, target):
        packet = os.read(source, 2**16)
        if lots.random() >= loss:
            loop.call_later(seconds, os.write, target, packet)

    ends = tunnel("far", first), tunnel("near", second)
    for source, target in (ends, ends[::-1]):
        loop.add_reader(source, carry, source, target)
    loop.set_exception_handler(lambda *_: None)  # an end that is down takes nothing
    print("ready", flush=True)
    await asyncio.Future()


if __name__ == "__main__":
    asyncio.run(relay(*sys.argv[1:3], *map(float, sys.argv[3:])))
