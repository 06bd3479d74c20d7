import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.helpers import ROOT


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("uv") or not (ROOT / ".git").exists(), reason="needs uv and a git checkout")
def test_the_base_install_from_a_git_url_runs_outside_the_checkout_without_the_heavy_packages(tmp_path):
    def run(*words):
        environment = {key: value for key, value in os.environ.items() if key not in ("PYTHONPATH", "XDG_CACHE_HOME")}
        return subprocess.run(words, cwd=tmp_path, env=environment, capture_output=True, text=True)

    python, command = tmp_path / "venv/bin/python", tmp_path / "venv/bin/fedjax-ssp"
    run("uv", "venv", "-p", sys.executable, "venv").check_returncode()
    installed = run("uv", "pip", "install", "-p", python, f"git+file://{ROOT}")
    assert installed.returncode == 0, installed.stderr
    names = {package["name"] for package in json.loads(run("uv", "pip", "list", "-p", python, "--format=json").stdout)}
    assert "jax" in names and not names & {"tensorflow", "tensorflow-cpu", "torch", "ray"}

    done = run(command, "train", "--stop.updates", "100", "--out", "run")
    assert done.returncode == 0 and "<svg" in (tmp_path / "run/report.html").read_text(encoding="utf-8"), done.stderr
    refused = run(command, "train", "--runtime.engine", "ray")
    assert refused.returncode == 2 and ".[ray]" in refused.stderr
