"""As users install it: with no lock file, and run outside the checkout."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.helpers import ROOT

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("uv") or not (ROOT / ".git").exists(), reason="needs uv and a git checkout"),
]


def find_python(version):
    pyenv = sorted(Path(os.environ.get("PYENV_ROOT", "~/.pyenv")).expanduser().glob(f"versions/{version}.*/bin/python"))
    found = str(pyenv[-1]) if pyenv else shutil.which(f"python{version}")
    if not found and not os.environ.get("CI"):
        pytest.skip(f"needs Python {version}")
    return found or version


@pytest.mark.parametrize(
    ("version", "source", "resolution"),
    [("3.13", "git", "highest"), ("3.11", "wheel", "lowest-direct")],
)
def test_a_fresh_install_trains_continues_and_compares(version, source, resolution, tmp_path):
    def run(*words, status=0):
        ours = ("PYTHONPATH", "XDG_CACHE_HOME", "XLA_FLAGS")
        environment = {key: value for key, value in os.environ.items() if key not in ours}
        environment |= {"UV_COMPILE_BYTECODE": "0", "JAX_NUM_CPU_DEVICES": "2"}
        done = subprocess.run(words, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == status, done.stderr
        return done

    python, command = tmp_path / "venv/bin/python", tmp_path / "venv/bin/fedjax-ssp"
    run("uv", "venv", "-p", find_python(version), "venv")
    if source == "wheel":
        run("uv", "build", "--wheel", "-p", python, "--out-dir", "dist", ROOT)
    package = next(tmp_path.glob("dist/*.whl")) if source == "wheel" else f"git+file://{ROOT}"
    # Naming the project's own requirements makes them direct ones.
    direct = ["-r", ROOT / "pyproject.toml"] if resolution != "highest" else []
    run("uv", "pip", "install", "-p", python, "--resolution", resolution, package, *direct)
    names = {package["name"] for package in json.loads(run("uv", "pip", "list", "-p", python, "--format=json").stdout)}
    assert "jax" in names and not names & {"tensorflow", "tensorflow-cpu", "torch", "ray"}

    (tmp_path / "rows.csv").write_text(
        "a;b;label\n" + "".join(f"{at},5;{at % 7};{'xy'[at > 30]}\n" for at in range(60))
    )
    small = ["--data.source", "rows.csv", "--data.devices", "3", "--model.hidden", "4"]
    (tmp_path / "tuned.toml").write_text("[compare]\ntrials = 1\nsearch.all.local.learning_rate = [0.1, 0.2]\n")
    run(
        command,
        "compare",
        "tuned.toml",
        *small,
        "--methods",
        "nowait_ssp",
        "--seeds",
        "0",
        "--stop.time",
        "3",
        "--out",
        "all",
    )
    folder = tmp_path / "all/nowait_ssp/seed-0"
    assert "Continuing" in run(command, "train", folder / "config.toml", "--stop.time", "9", "--out", folder).stderr
    assert "<svg" in (folder / "report.html").read_text(encoding="utf-8")
    assert run(command, "predict", folder, "rows.csv").stdout.split()[1::59] == ["x", "y"]
    if source == "git":
        assert ".[ray]" in run(command, "train", *small, "--runtime.engine", "ray", status=2).stderr
