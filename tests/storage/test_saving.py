"""Whatever trains can be saved, wherever it is, or is refused before it trains."""

import errno
import shutil
from pathlib import Path

import jax.numpy as jnp
import pytest
from flax import nnx

import fedjax_ssp as fs
from fedjax_ssp.cli import main
from fedjax_ssp.storage import saved_model
from tests.helpers import BLOBS, DATA, assert_same_run, configure, train


def test_a_run_under_any_legal_name_continues_and_moves(tmp_path):
    odd = tmp_path / "study [2] *?%41#{é}" / "run [1]"
    for stop in (2, 5):
        train({"stop.time": stop}, odd)
    train(out=tmp_path / "plain")
    assert_same_run(odd, tmp_path / "plain")
    assert_same_run(shutil.move(odd, tmp_path / "moved"), shutil.move(tmp_path / "plain", odd))


def test_a_url_is_refused_if_it_is_not_of_a_bucket(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for command in ("train", "compare"):
        assert main([command, "--out", "az://bucket/run"]) == 2 and "is a URL" in capsys.readouterr().err
    with pytest.raises(fs.InputError, match="is a URL"):
        fs.train(None, DATA, configure(), out="https://bucket/run")
    assert not list(tmp_path.iterdir())


def test_a_model_that_cannot_be_read_back_is_refused_before_training(tmp_path, monkeypatch):
    monkeypatch.setattr(saved_model, "_read", lambda path: {"params": {}})
    with pytest.raises(fs.InputError, match="cannot be saved here and read again"):
        train(out=tmp_path)
    assert [path.name for path in tmp_path.glob("[!.]*")] == []


class Adapted(nnx.Module):
    def __init__(self, rank):
        self.base = nnx.Linear(4, 3, rngs=nnx.Rngs(0))
        self.down, self.up = nnx.Param(jnp.zeros((4, rank))), nnx.Param(jnp.zeros((rank, 3)))

    def __call__(self, x):
        return self.base(x) + x @ self.down[...] @ self.up[...]


@pytest.mark.slow
def test_empty_parameters_are_saved_and_absent_ones_are_named(tmp_path):
    for stop in (1, 2):
        result = train({"method.name": "asp", "stop.time": stop}, tmp_path, model=Adapted(0))
    assert (fs.load_model(tmp_path, Adapted(0)).outputs(BLOBS["x"]) == result.model.outputs(BLOBS["x"])).all()
    with pytest.raises(fs.InputError, match="no values for the module's params/down"):
        fs.load_model(tmp_path, Adapted(2))


def test_a_full_disk_is_named(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(fs.RunError, match=f"{tmp_path}: cannot be written: No space left"):
        train(out=Path(tmp_path))
