"""The steps of docs/how-to/real-machines.md, with each host in a network namespace and a listener on the wire."""

import json
import os
import shutil
import signal

import numpy as np
import pytest

import fedjax_ssp as fs
from fedjax_ssp.storage.folder import RunFolder
from fedjax_ssp.studies.replay import largest_difference
from tests.helpers import code_blocks, write

pytestmark = pytest.mark.slow
MAKE_KEYS, SECURE, HEAD, JOIN, TABLE, TRAIN = (text for _, text in code_blocks("docs/how-to/real-machines.md"))
COLUMN = "systolic_pressure"
LISTENER = """
import socket
wire = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(3))
wire.setsockopt(socket.SOL_SOCKET, 33, 2**28)  # SO_RCVBUFFORCE, so that nothing is dropped
wire.bind(("wire", 0))
with open("wire.bin", "wb", buffering=0) as file:
    while True:
        file.write(wire.recv(2**17))
"""


def patients(seed, labels):
    rng = np.random.default_rng(seed)
    y = np.resize(labels, 60)
    return (rng.normal(size=(60, 2)) + [[120 + 5 * len(label), 70] for label in y]).round(5), y


class Cluster:
    def __init__(self, new_host, folder, secure):
        self.north, self.south, self.folder = new_host(), new_host(), folder / "north"
        self.north.link(self.south)
        self.rows = {"clinic": patients(0, ["ill", "healthy"]), "practice": patients(1, ["ill", "recovering_well"])}
        self.south_folder = folder / "south"
        for place, (x, y), order in zip((self.folder, self.south_folder), self.rows.values(), (1, -1), strict=True):
            place.mkdir()
            lines = [[COLUMN, "pulse", "label"], *([*map(str, row), label] for row, label in zip(x, y, strict=True))]
            write(place / "patients.csv", "".join(",".join(line[::order]) + "\n" for line in lines))
        write(self.folder / "devices.csv", TABLE)
        self.north.run("bash", "-ec", MAKE_KEYS, cwd=self.folder)
        shutil.copytree(self.folder / "keys", self.south_folder / "keys")
        self.settings = SECURE if secure else SECURE.splitlines()[-1] + "\n"
        self.south.start("python", "-c", LISTENER, cwd=self.south_folder)
        self.nodes = [self.start(self.north, HEAD, self.folder), self.start(self.south, JOIN, self.south_folder)]

    def start(self, host, command, folder):
        node = host.start("bash", "-ec", f"{self.settings}exec {command}", cwd=folder, PYTHONUNBUFFERED="1")
        said = []
        for line in node.stdout:
            if "block forever" in line:
                return node
            said.append(line)
        raise AssertionError("".join(said))

    def train(self, more="", status=0, changes=""):
        script = f"{self.settings}{changes}\n{TRAIN.rstrip()} {more}"
        return self.north.run("bash", "-ec", script, cwd=self.folder, status=status)

    def wire(self):
        return (self.south_folder / "wire.bin").read_bytes()


def test_two_hosts_train_under_tls_and_a_token(new_host, tmp_path):
    cluster = Cluster(new_host, tmp_path, secure=True)
    assert "cannot use Ray" in cluster.train(status=2, changes="unset RAY_AUTH_TOKEN_PATH; export RAY_AUTH_TOKEN=wrong")
    cluster.train()
    run = cluster.folder / "run"
    summary = json.loads((run / "summary.json").read_text())
    assert summary["accuracy"] > 0.9 and summary["examples"] == 120
    assert fs.load_model(run).classes == ["healthy", "ill", "recovering_well"]
    assert len(cluster.wire()) > 10**6 and COLUMN.encode() not in cluster.wire()

    rows = [
        f"{name},{a},{b},{label}\n" for name, (x, y) in cluster.rows.items() for (a, b), label in zip(x, y, strict=True)
    ]
    everything = write(tmp_path / "all.csv", f"device,{COLUMN},pulse,label\n" + "".join(rows))
    assert largest_difference(RunFolder(run), everything) < 1e-4

    for node in reversed(cluster.nodes):
        os.killpg(node.pid, signal.SIGINT)
        node.wait(60)
    cluster.north.assert_empty()


def test_what_does_not_fit_is_named_and_no_example_crosses_the_wire(new_host, tmp_path):
    cluster = Cluster(new_host, tmp_path, secure=False)
    write(cluster.folder / "west.csv", TABLE.replace("south", "west"))
    assert "no node west" in cluster.train("--fleet.table west.csv", status=2)
    write(cluster.south_folder / "other.csv", "weight,label\n" + "1,ill\n2,healthy\n" * 9)
    write(cluster.folder / "other.csv", TABLE.replace("south,patients", "south,other"))
    assert "'practice' on node south, other.csv: no column pulse" in cluster.train("--fleet.table other.csv", status=2)

    cluster.train()
    wire, encoding = cluster.wire(), json.loads((cluster.folder / "run/run.json").read_text())["encoding"]
    assert COLUMN.encode() in wire and b"recovering_well" in wire  # the listener does see what is sent
    x = cluster.rows["practice"][0]
    scaled = (x - encoding["mean"]) / encoding["deviation"]
    for row in (*x, *x[:, ::-1], *scaled):
        forms = (row[0].tobytes(), row.astype("f4").tobytes(), f"{row[0]:.5f}".encode())
        assert not any(form in wire for form in forms)
