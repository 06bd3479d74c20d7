"""Models by their hub names, against a stand-in for the hub's client, and by their paths."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import fedjax_ssp as fs
from fedjax_ssp.data.sources.images.decoding import Preprocessing
from fedjax_ssp.inputs import hub
from fedjax_ssp.models.decoder import Decoder
from fedjax_ssp.setup.experiment import prepare
from fedjax_ssp.setup.manifest import describe
from fedjax_ssp.setup.user_code import UserCode
from tests.fixtures.language_samples import RHYME, SHORT, chat, configured, write_lines
from tests.helpers import write

huggingface_hub = pytest.importorskip("huggingface_hub")
FIRST, SECOND = "1" * 40, "2" * 40


def http_error(status):
    error = OSError(f"status {status}")
    error.response = SimpleNamespace(status_code=status)
    return error


class FakeHub:
    """Serves `org/NAME` from the folder `commits/COMMIT`."""

    def __init__(self):
        self.main, self.failures = FIRST, {}

    def upload(self, model, commit):
        shutil.copytree(model, Path("commits", commit))
        self.main = commit
        hub._downloaded.cache_clear()

    def download(self, repository, name, revision=None):
        path = Path("commits", revision or self.main, name).resolve()
        if name in self.failures:
            raise self.failures.pop(name)
        if not path.exists():
            raise FileNotFoundError("not in the cache") from http_error(404)
        return str(path)


@pytest.fixture
def fake_hub(published, monkeypatch):
    fake = FakeHub()
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", fake.download)
    yield fake
    hub._downloaded.cache_clear()


@pytest.mark.parametrize("failure", [http_error(503), http_error(403), TimeoutError("timed out")])
def test_a_failed_download_is_an_error_and_is_tried_again(failure, fake_hub):
    fake_hub.upload("dinov2", FIRST)
    fake_hub.failures[Preprocessing.FILE] = failure
    with pytest.raises(fs.InputError, match=r"preprocessor_config\.json cannot be fetched"):
        Preprocessing.of_model("org/dinov2")
    assert Preprocessing.of_model("org/dinov2").side == 12
    assert hub.optional_file("org/dinov2", "tokenizer.json") is None


def test_offline_a_file_is_absent_if_the_cache_says_so(fake_hub, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(Path("cache").resolve()))
    for folder in ("snapshots", ".no_exist"):
        Path("cache/models--org--vit", folder, FIRST).mkdir(parents=True)
    Path("cache/models--org--vit/.no_exist", FIRST, "a.json").touch()
    fake_hub.failures["a.json"] = ConnectionError("offline")
    assert hub.optional_file(f"org/vit@{FIRST}", "a.json") is None


def test_a_run_records_its_revision_and_keeps_it_after_an_upload(fake_hub):
    keys = {"model.pretrained": "org/model", "data.source": write(Path("a.txt"), RHYME * 4), "data.max_tokens": 8}
    fake_hub.upload("llama", FIRST)
    begun = prepare(configured(SHORT, keys), None, UserCode())
    manifest = describe(begun) | {"encoding": begun.task.objective.encoding}
    assert begun.config.model.pretrained == manifest["hub_models"]["model.pretrained"] == f"org/model@{FIRST}"
    fake_hub.upload("qwen2", SECOND)
    continued = prepare(configured(SHORT, keys), None, UserCode(), earlier=manifest)
    assert continued.network.pretrained == begun.network.pretrained
    assert hub.family("org/model") == "qwen2"


def test_a_site_chooses_the_revision_that_it_downloads():
    pytest.importorskip("cryptography")
    from fedjax_ssp.sites.site.policy import Policy

    asked = fs.Config(model={"pretrained": f"org/model@{SECOND}"}, runtime={"engine": "sites"}).model_dump_json()
    for allowed in ("org/model", f"org/model@{SECOND}"):
        assert Policy(allowed=[allowed]).accept(asked).model.pretrained == allowed
    with pytest.raises(fs.InputError, match=f"the coordinator names 'org/model@{SECOND}'"):
        Policy(allowed=[f"org/model@{FIRST}"]).accept(asked)


@pytest.mark.parametrize("key", ["model.pretrained", "data.tokenizer"])
def test_a_local_file_is_not_looked_up_on_the_hub(key, fake_hub):
    write(Path("model.pt"), "")
    keys = {key: "model.pt", "data.source": write(Path("a.txt"), RHYME), "data.task": "next_token"}
    with pytest.raises(fs.InputError, match=rf"{key}: .*model\.pt is a file"):
        fs.load_data(configured(keys))


def test_rope_scaling_wins_over_rope_parameters(published):
    settings = json.loads(Path("qwen2/config.json").read_text())
    assert settings["rope_parameters"]["rope_type"] == "default"
    model = Decoder(settings | {"rope_scaling": {"type": "linear", "factor": 4.0}})
    np.testing.assert_allclose(model.frequencies(), [1 / 4, 1 / 400])


def test_relative_paths_from_python_give_what_absolute_ones_give(published, monkeypatch):
    write_lines("chats.jsonl", [chat("who?", "a cat")] * 4)
    monkeypatch.chdir("vit")

    def config(folder):
        return fs.Config(data={"source": f"{folder}/chats.jsonl"}, model={"pretrained": f"{folder}/llama"})

    relative, absolute = fs.load_data(config("..")), fs.load_data(config(published))
    assert relative.form == "chat" and relative.digest() == absolute.digest()
    monkeypatch.setattr("fedjax_ssp.api.launch", lambda config, *_: config)
    assert fs.train(config=config("..")) == config(published)
