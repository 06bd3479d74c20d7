"""A run folder from someone else runs no code, writes nothing outside itself, and may be damaged."""

import json
import shutil
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest
import tomli_w

import fedjax_ssp as fs
from fedjax_ssp.cli import main
from fedjax_ssp.inputs import plugins
from tests.helpers import BASE, BLOBS, flags, write

FACTORY = "from fedjax_ssp.models.zoo import Linear\ndef make(outputs): return Linear(outputs)\n"
LEAVES_A_MARK = "open('mark', 'w').close()\n" + FACTORY


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    np.savez(folder / "blobs.npz", **BLOBS)
    assert main(["train", *flags(BASE), "--data.source", str(folder / "blobs.npz"), "--out", str(folder / "run")]) == 0
    return folder


@pytest.fixture(autouse=True)
def run(original, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(original, tmp_path / "work"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(plugins, "_folders", [])
    yield Path("run")
    for name in ("theirs", "mine", "run", "run.theirs"):
        sys.modules.pop(name, None)


def rewrite(run, **sections):
    config = tomllib.loads((run / "config.toml").read_text())
    write(run / "config.toml", tomli_w.dumps(config | {name: config[name] | keys for name, keys in sections.items()}))


@pytest.mark.parametrize(
    ("name", "module_folder", "where"),
    [
        ("os:system", "", "the standard library"),
        ("posix:system", "", "the standard library"),
        ("subprocess:run", "", "the standard library"),
        ("numpy:load", "", "an unrelated package"),
        ("flax.io:remove", "", "holds no models"),
        ("fedjax_ssp.cli:main", "", "holds no models"),
        ("run.theirs:make", "", "the run folder"),
        ("mine:system", "", "the standard library"),
        ("theirs:make", ".", "No module"),
        ("theirs:make", "ABSOLUTE", "No module"),
    ],
)
def test_code_that_is_not_the_users_own_is_refused_before_it_runs(name, module_folder, where, run, capsys):
    write(run / "theirs.py", LEAVES_A_MARK)
    write(Path("mine.py"), "from os import system")
    Path("../other/run").mkdir(parents=True)  # Python would join it with the run folder, as one package
    sys.path.append(str(Path("../other").resolve()))
    runtime = {"module_folder": module_folder.replace("ABSOLUTE", str(run.resolve()))} if module_folder else {}
    rewrite(run, model={"name": name, "options": {"command": "touch mark"}}, runtime=runtime)
    for words in ("predict run blobs.npz", "replay run", "train run/config.toml"):
        assert main(words.split()) == 2 and where in capsys.readouterr().err
    with pytest.raises(fs.InputError, match=where):
        fs.load_model(run)
    assert not Path("mark").exists()


def test_a_module_in_the_run_folder_needs_the_flag_even_from_inside_it(run, monkeypatch):
    write(run / "theirs.py", LEAVES_A_MARK)
    rewrite(run, model={"name": "theirs:make"})
    monkeypatch.chdir(run)
    assert main(["predict", ".", "../blobs.npz"]) == 2 and not Path("mark").exists()
    assert main(["predict", ".", "../blobs.npz", "--trust-code"]) == 0 and Path("mark").exists()
    assert fs.load_model(".", trust_code=True).classes == [0, 1, 2]


@pytest.mark.parametrize("keys", [{"model": {"loss": "os:system"}}, {"method": {"name": "os:system"}}])
def test_replay_checks_every_name_and_predict_loads_only_the_model(keys, run, capsys):
    rewrite(run, **keys)
    assert main(["replay", "run"]) == 2 and "--trust-code" in capsys.readouterr().err
    assert main(["predict", "run", "blobs.npz"]) == 0


@pytest.mark.parametrize("place", [".", "../elsewhere", "../site-packages"])
def test_the_users_own_code_and_optax_need_no_flag(place, run):
    Path(place).mkdir(exist_ok=True)
    write(Path(place, "mine.py"), FACTORY)
    if place.endswith("site-packages"):
        Path(place, "mine-1.dist-info").mkdir()
        for name, text in {
            "METADATA": "Name: mine\nVersion: 1",
            "top_level.txt": "mine",
            "direct_url.json": "{}",
        }.items():
            write(Path(place, "mine-1.dist-info", name), text)
        sys.path.append(str(Path(place).resolve()))
    runtime = {"module_folder": str(Path(place).resolve())} if "elsewhere" in place else {}
    rewrite(
        run, model={"name": "mine:make", "loss": "optax:softmax_cross_entropy_with_integer_labels"}, runtime=runtime
    )
    assert main(["predict", "run", "blobs.npz"]) == main(["plan", "run/config.toml"]) == 0


@pytest.mark.parametrize(
    "name", [".report.html.partial", "figures/.lead.svg.partial", "figures", "events.jsonl", ".lock"]
)
def test_a_link_leads_to_no_change_outside_the_folder(name, run):
    outside = Path("outside").resolve()
    outside.mkdir()
    write(outside / "precious", "mine")
    shutil.rmtree(run / name) if name == "figures" else (run / name).unlink(missing_ok=True)
    (run / name).symlink_to(outside if name == "figures" else outside / "precious")
    for words in ("report run", "train run/config.toml --stop.time 5.1 --out run"):
        assert main(words.split()) in (0, 2)
    assert [(path.name, path.read_text()) for path in outside.iterdir()] == [("precious", "mine")]


@pytest.mark.parametrize(
    ("name", "keep"), [("metrics.csv", 0), ("metrics.csv", 0.5), ("metrics.csv", "lines"), ("events.jsonl", "lines")]
)
def test_a_cut_log_is_named(name, keep, run, capsys):
    text = (run / name).read_text()
    write(run / name, "".join(text.splitlines(True)[:3]) if keep == "lines" else text[: int(keep * len(text))])
    assert main(["report", "run"]) == 2 and name in capsys.readouterr().err


@pytest.mark.parametrize("key", ["own_model", "keys", "encoding", "devices"])
def test_a_manifest_that_lacks_a_key_is_named(key, run, capsys):
    manifest = json.loads((run / "run.json").read_text())
    write(run / "run.json", json.dumps({name: value for name, value in manifest.items() if name != key}))
    for words in ("report run", "predict run blobs.npz", "replay run", "train run/config.toml --out run"):
        assert main(words.split()) == 2 and f"run.json: damaged at {key}" in capsys.readouterr().err
