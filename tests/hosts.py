"""Hosts for tests: network namespaces that lead nowhere."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path

import psutil
import pytest

from tests.helpers import ROOT


def ip(*words):
    return subprocess.run(["ip", *words], capture_output=True, text=True, check=True).stdout


class Host:
    """A network namespace with a home folder of its own."""

    def __init__(self):
        self.name = f"ssp{uuid.uuid4().hex[:8]}"
        ip("netns", "add", self.name)
        ip("-n", self.name, "link", "set", "lo", "up")
        self.home = tempfile.mkdtemp()  # short, since Ray makes sockets in it
        self.environment = {"HOME": self.home, "RAY_TMPDIR": self.home, "PYTHONPATH": str(ROOT)}

    def link(self, other):
        ip("-n", self.name, "link", "add", "wire", "type", "veth", "peer", "name", "wire", "netns", other.name)
        for number, host in enumerate((self, other), 1):
            ip("-n", host.name, "address", "add", f"10.0.0.{number}/24", "dev", "wire")
            ip("-n", host.name, "link", "set", "wire", "up")

    def start(self, *words, cwd=None, **environment):
        words = [sys.executable if word == "python" else str(word) for word in words]
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        return subprocess.Popen(
            # A shell's background job hands down an ignored SIGINT, which a terminal does not.
            ["env", "--default-signal=INT", "ip", "netns", "exec", self.name, *words],
            env=os.environ | {"JAX_NUM_CPU_DEVICES": "1", "PATH": path} | self.environment | environment,
            cwd=cwd,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )

    def run(self, *words, status=0, **options):
        process = self.start(*words, **options)
        output = process.communicate(timeout=400)[0]
        assert process.returncode == status, output
        return output

    def processes(self):
        found = []
        for pid in ip("netns", "pids", self.name).split():
            try:
                found.append((process := psutil.Process(int(pid)), " ".join(process.cmdline())))
            except psutil.NoSuchProcess:
                continue
        return found

    def devices(self):
        return [process for process, title in self.processes() if title.startswith("ray::DeviceActor")]

    def assert_empty(self, seconds=30):
        deadline = time.monotonic() + seconds
        while left := self.processes():
            assert time.monotonic() < deadline, left
            time.sleep(0.2)

    def unroutable_attempts(self):
        """The kernel counts every try to reach an address that is not on this host's own links."""
        names, values = (line.split() for line in self.run("cat", "/proc/net/snmp").splitlines()[:2])
        return int(values[names.index("OutNoRoutes")])

    def remove(self):
        subprocess.run(["kill", "-9", *ip("netns", "pids", self.name).split()], capture_output=True)
        ip("netns", "delete", self.name)
        shutil.rmtree(self.home, ignore_errors=True)


@pytest.fixture
def new_host():
    hosts = []

    def make():
        try:
            hosts.append(Host())
        except (OSError, subprocess.CalledProcessError):
            pytest.skip("network namespaces cannot be made here; that needs root and iproute2")
        return hosts[-1]

    yield make
    attempts = [host.unroutable_attempts() for host in hosts]
    for host in hosts:
        host.remove()
    assert not any(attempts), "something tried to reach an outside address"
