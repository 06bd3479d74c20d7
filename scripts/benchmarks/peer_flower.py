"""Rounds of a 1 MB model with one client that computes nothing, in Flower's deployment runtime."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from flwr.app import ArrayRecord, Context, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp

ROUNDS, LINK = 5, "127.0.0.1:18000"
_PROJECT = """
[project]
name = "echo"
version = "1.0.0"
license = "Apache-2.0"
dependencies = []
[tool.flwr.app]
publisher = "benchmark"
[tool.flwr.app.components]
serverapp = "peer_flower:server"
clientapp = "peer_flower:client"
"""
server = ServerApp()
client = ClientApp()


@client.train()
def echo(message: Message, context: Context) -> Message:
    return Message(message.content, reply_to=message)


@server.main()
def rounds(grid: Grid, context: Context) -> None:
    while not (nodes := list(grid.get_node_ids())):
        time.sleep(0.1)
    times = []
    for _ in range(ROUNDS):
        started, model = time.perf_counter(), RecordDict({"model": ArrayRecord([np.ones(250_000, np.float32)])})
        (reply,) = grid.send_and_receive([Message(model, nodes[0], "train")])
        if reply.has_error():
            raise RuntimeError(reply.error)
        times.append(time.perf_counter() - started)
    print(f"A round of Flower takes {np.median(times):.1f} s, without TLS.")


def main() -> None:
    app, home = Path("app"), Path("home").resolve()
    app.mkdir()
    home.mkdir()
    (app / "pyproject.toml").write_text(_PROJECT)
    (app / "peer_flower.py").write_text(Path(__file__).read_text())
    (home / "config.toml").write_text(
        f'[superlink]\ndefault = "own"\n[superlink.own]\naddress = "{LINK}"\ninsecure = true\n'
    )
    offline = {
        "FLWR_TELEMETRY_ENABLED": "0",
        "FLWR_DISABLE_UPDATE_CHECK": "1",
        "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    }
    os.environ.update(offline, FLWR_HOME=str(home), PATH=f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    commands = (["flower-superlink", "--port", LINK.split(":")[1]], ["flower-supernode", "--superlink", LINK])
    quiet = subprocess.DEVNULL
    parties = [
        subprocess.Popen([*words, "--insecure"], stdout=quiet, stderr=quiet, start_new_session=True)
        for words in commands
    ]
    try:
        time.sleep(12)
        done = subprocess.run(["flwr", "run", app, "--stream"], capture_output=True, text=True, timeout=120)
        output = done.stdout + done.stderr
        print(next((line for line in output.splitlines() if line.startswith("A round")), output))
    finally:
        for party in parties:
            os.killpg(party.pid, signal.SIGKILL)


if __name__ == "__main__":
    main()
