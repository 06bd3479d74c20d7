"""docs/how-to/pytorch.md, as two sites and a coordinator would follow it."""

import json
import os
import runpy
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from sklearn.datasets import load_digits

from tests.helpers import code_blocks

(_, DIFF), (_, SERVE), (_, LOAD), *_ = code_blocks("docs/how-to/pytorch.md")


def script(without):
    return "".join(f"{line[1:]}\n" for line in DIFF.splitlines() if not line.startswith(without))


def test_at_most_ten_lines_change():
    assert 0 < sum(line.startswith(("+", "-")) for line in DIFF.splitlines()) <= 10
    assert "fedjax" not in script(without="+")


@pytest.mark.slow
def test_the_script_trains_alone_and_in_a_federation(tmp_path, monkeypatch):
    torch = pytest.importorskip("torch")
    x, y = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(y))
    for site, rows in (("north", order[:600]), ("south", order[600:])):
        (tmp_path / site).mkdir()
        np.savez(tmp_path / site / "digits.npz", x=np.float32(x[rows] / 16).reshape(-1, 1, 8, 8), y=y[rows])
        (tmp_path / site / "train.py").write_text(script(without="-"))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        serve = SERVE.replace("8443", str(probe.getsockname()[1]))
    invite, _, serve = serve.replace("fedjax-ssp", f"{sys.executable} -m fedjax_ssp").partition("done\n")
    options = {"env": os.environ | {"JAX_NUM_CPU_DEVICES": "1", "OMP_NUM_THREADS": "1"}, "text": True}
    subprocess.run(["bash", "-ec", f"{invite}done"], cwd=tmp_path, check=True, **options)
    parties = [subprocess.Popen(["bash", "-ec", f"exec {serve}"], cwd=tmp_path, **options)] + [
        subprocess.Popen([sys.executable, "train.py"], cwd=tmp_path / site, stdout=subprocess.PIPE, **options)
        for site in ("north", "south")
    ]
    try:
        accuracies = [float(site.communicate(timeout=200)[0]) for site in parties[1:]]
        assert [party.wait(60) for party in parties] == [0, 0, 0]
    finally:
        for party in parties:
            party.kill()
    assert min(accuracies) > 0.9
    assert json.loads((tmp_path / "run/summary.json").read_text())["accuracy"] == pytest.approx(np.mean(accuracies))

    monkeypatch.chdir(tmp_path / "north")
    federated = torch.load("model.pt")
    Path("alone.py").write_text(script(without="+"))
    names = runpy.run_path("alone.py")
    assert names["accuracy"](names["model"](names["images"][:100]), names["labels"][:100]) > 0.85
    monkeypatch.chdir(tmp_path)
    exec(LOAD, names)
    torch.testing.assert_close(names["model"].state_dict(), federated)
