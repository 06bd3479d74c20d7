"""What a served job costs beyond its training, for a PyTorch model of 100 MB at one site on loopback."""

import argparse
import json
import os
import socket
import statistics
import threading
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from own_trainers import served

from fedjax_ssp import TorchTrainer

WIDTH, LAYERS, JOBS = 1024, 24, 7
SIZE = 4 * LAYERS * WIDTH * (WIDTH + 1)


def site(data: str) -> Any:
    """Return a trainer whose job is one real step, and a sleep for the rest of the job's time."""
    seconds = json.loads(Path(data).read_text())["seconds"]
    model = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))
    loader = torch.utils.data.DataLoader([(row, row) for row in torch.randn(64, WIDTH)], 8)
    trainer: Any = TorchTrainer(model, torch.optim.SGD(model.parameters(), 0.01), loader, torch.nn.MSELoss())
    step = trainer.train

    def train(steps: int) -> float:
        end = time.perf_counter() + seconds
        loss = step(steps)
        time.sleep(max(0, end - time.perf_counter()))
        return loss

    trainer.train = train
    return trainer


def bare_transfer() -> float:
    """Return the seconds in which the model's bytes, under the cipher of TLS, cross loopback once."""
    cipher, nonce, record = AESGCM(os.urandom(32)), bytes(12), os.urandom(2**18)
    records = SIZE // len(record)
    with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()) as sender:

        def send() -> None:
            for _ in range(records):
                sender.sendall(cipher.encrypt(nonce, record, None))

        with server.accept()[0] as receiver:
            started = time.perf_counter()
            threading.Thread(target=send).start()
            for _ in range(records):
                cipher.decrypt(nonce, receiver.recv(len(record) + 16, socket.MSG_WAITALL), None)
            return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--methods", nargs="+", default=["fedavg", "nowait_ssp", "nowait_plus"])
    parser.add_argument("--seconds", type=float, default=1.0, help="of training in a job")
    options = parser.parse_args()
    bare = 2 * statistics.median(bare_transfer() for _ in range(5))
    print(f"{SIZE / 1e6:.0f} MB down and up through a bare encrypted socket take {bare:.2f} s.", flush=True)
    for method in options.methods:
        keys = {"method.name": method, "local.steps": 1, "stop.updates": JOBS}
        _, events = served("trainer_overhead:site", {"seconds": options.seconds}, 1, keys)
        arrivals = [event["time"] for event in events if event["kind"] == "arrival"]
        added = np.median(np.diff(arrivals)[1:]) - options.seconds  # the first server step is compiled
        print(f"{method} adds {added:.2f} s to a job, or {added / options.seconds:.0%}.", flush=True)


if __name__ == "__main__":
    main()
