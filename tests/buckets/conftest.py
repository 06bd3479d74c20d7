"""Emulators of S3 and GCS. They and their clients run only in a network namespace that has nothing but loopback."""

import ctypes
import logging
import os
import socket
import subprocess
import tempfile
import uuid
from pathlib import Path

import pytest

from fedjax_ssp.buckets import lease
from tests.hosts import Host

_S3, _GCS = 9000, 9023


def _enter(namespace):
    """Move this thread into a network namespace. The threads and processes that it then starts are there too."""
    assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0


@pytest.fixture(scope="module")
def _emulators():
    moto, gcs = pytest.importorskip("moto.server"), pytest.importorskip("gcp_storage_emulator.server")
    try:
        host = Host()
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("network namespaces cannot be made here; that needs root and iproute2")
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    with (
        Path("/proc/thread-self/ns/net").open() as outside,
        Path("/run/netns", host.name).open() as inside,
        pytest.MonkeyPatch.context() as patch,
    ):
        for name in [name for name in os.environ if name.startswith(("AWS_", "GOOGLE_")) or "proxy" in name.lower()]:
            patch.delenv(name)
        for name, value in {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{_S3}",
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "STORAGE_EMULATOR_HOST": f"http://127.0.0.1:{_GCS}",  # with this, Google's client seeks no credentials
        }.items():
            patch.setenv(name, value)
        patch.setattr("socketserver.TCPServer.request_queue_size", 64)  # or parallel requests wait a second each
        _enter(inside)
        try:
            assert [name for _, name in socket.if_nameindex() if name == "lo" or name.startswith("e")] == ["lo"]
            s3 = moto.ThreadedMotoServer("127.0.0.1", _S3, verbose=False)
            s3.start()
            with gcs.create_server("127.0.0.1", _GCS, in_memory=True):
                yield
            s3.stop()
        finally:
            _enter(outside)
            attempts = host.unroutable_attempts()
            subprocess.run(["ip", "netns", "delete", host.name], check=True)
            Path(host.home).rmdir()
    assert not attempts, "something tried to reach an outside address"


class Bucket:
    """A new bucket, seen through the cloud's own client and not through ours."""

    def __init__(self, scheme):
        self.name = f"b{uuid.uuid4().hex[:10]}"
        self.url = f"{scheme}://{self.name}"
        if scheme == "s3":
            import boto3

            self._s3, self._gcs = boto3.resource("s3").create_bucket(Bucket=self.name), None
        else:
            from google.cloud import storage

            self._s3, self._gcs = None, storage.Client(project="dummy").create_bucket(self.name)

    def put(self, name, content):
        if self._s3:
            self._s3.put_object(Key=name, Body=content)
        else:
            self._gcs.blob(name).upload_from_string(content)

    def get(self, name):
        return self._s3.Object(name).get()["Body"].read() if self._s3 else self._gcs.blob(name).download_as_bytes()

    def names(self):
        return sorted([o.key for o in self._s3.objects.all()] if self._s3 else [o.name for o in self._gcs.list_blobs()])

    def contents(self):
        return {name: self.get(name) for name in self.names()}

    def copy_to(self, folder):
        for name, content in self.contents().items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
        return folder


@pytest.fixture
def scratch(_emulators, tmp_path, monkeypatch):
    """The folder for temporary files. The working folder and the cache start empty too."""
    for name in ("scratch", "work"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "scratch"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(lease, "SECONDS", 2)
    yield tmp_path / "scratch"
    assert not [path for path in (tmp_path / "work").iterdir() if ":" in path.name]


@pytest.fixture(params=["s3", "gs"])
def bucket(request, scratch):
    return Bucket(request.param)


@pytest.fixture
def s3(scratch):
    return Bucket("s3")


@pytest.fixture
def gs(scratch):
    return Bucket("gs")
