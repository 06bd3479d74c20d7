"""Text, chats and images at served sites."""

import json
from pathlib import Path

import pytest

import fedjax_ssp as fs
from fedjax_ssp.net import wire
from fedjax_ssp.sites.site import join
from fedjax_ssp.sites.site.data import SiteData
from fedjax_ssp.sites.site.policy import Policy
from tests.fixtures.language_samples import RHYME, TINY, chat, configured, write_images, write_lines, write_tokens
from tests.helpers import PATIENTS, write
from tests.sites.federation import SOON, Federation, in_background

KEYS = {"method.name": "fedavg", "local.optimizer": "adam", "local.steps": 10, "local.batch_size": 4, "stop.updates": 8}
KEYS["data.label_column"] = "label"  # the default, in place of the column of the federation's tables


def served(folder, keys, sources, accelerators=None, **policy):
    federation = Federation(folder, *sources)
    serving = federation.serve(KEYS | keys)
    joinings = [
        join.Joining(folder / f"{name}.invitation", folder / name, Path(source).resolve(), Policy(**policy))
        for name, source in sources.items()
    ]
    for joined in [in_background(join.join, one._replace(accelerators=accelerators)) for one in joinings]:
        assert joined.result(SOON)["loss"] > 0
    return serving.result(SOON)


@pytest.mark.slow
def test_sites_agree_on_characters_and_tell_no_rare_one_and_no_token(tmp_path, answers):
    north, south = write(tmp_path / "n.txt", "Ørsted " + RHYME * 9), write(tmp_path / "s.txt", "zig zag, " * 50)
    result = served(tmp_path, TINY | {"local.learning_rate": 0.02}, {"north": north, "south": south}, accelerators=2)
    alphabet = json.loads((tmp_path / "run/run.json").read_text())["encoding"]["alphabet"]
    assert (
        set(alphabet) == set(RHYME + "zig zag, ") and result.summary["perplexity"] < result.metrics[0]["perplexity"] / 2
    )
    tallies = [wire.decode(sent)["answer"]["answer"] for kind, sent in answers if kind == "evaluate"]
    assert tallies and all(not len(array) for one in tallies for name, array in one.items() if name != "sums")
    assert fs.load_model(tmp_path / "north/model").generate("zig", 9) == result.model.generate("zig", 9)


@pytest.mark.slow
def test_sites_tune_adapters_on_private_chats(published):
    sources = {name: write_lines(f"{name}.jsonl", [chat(f"{name}?", "a" * n) for n in range(1, 30)]) for name in "ab"}
    keys = {
        "model.name": "mlp",
        "model.pretrained": "llama",
        "data.max_tokens": 40,
        "method.name": "async_diloco",
        "local.steps": 2,
    }
    keys |= {"data.test_share": 0.3, "privacy.level": "example", "privacy.epsilon": 8}
    pytest.importorskip("dp_accounting")
    result = served(published, keys, sources, allowed=["llama"])
    assert result.config.data.test_share == 0.3
    assert 0 < result.summary["epsilon"] <= 8 and all(pair["b"].any() for pair in result.params["lora"].values())


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["images", "tokens"])
def test_sites_read_their_examples_from_the_disk(kind, tmp_path):
    if kind == "images":
        keys, sources = {"data.image_size": 4}, {name: write_images(tmp_path / f"of_{name}") for name in "ab"}
    else:
        keys, sources = TINY, {"a": write_tokens(tmp_path / "a.bin", [*range(9)] * 30)}
        sources["b"] = write_tokens(tmp_path / "b.bin", [*range(12)] * 30)
    assert served(tmp_path, keys | {"local.learning_rate": 0.03}, sources).summary["accuracy"] > 0.85


def site_file(path, keys=(), **policy):
    config = configured(TINY, {"data.task": "next_token", "runtime.engine": "sites"}, dict(keys))
    return SiteData(Path(path), b"secret").split(config, Policy(**policy).consent(), 0)


@pytest.mark.parametrize("separator", [",", ";", "\t", " "])
def test_a_coordinator_cannot_have_a_table_read_as_text(separator, tmp_path):
    PATIENTS.dropna().to_csv(path := tmp_path / "rows.txt", sep=separator)
    with pytest.raises(fs.InputError, match="looks like a table"):
        site_file(path)
    assert site_file(path, allowed_columns=["text"]).summary().form == "text"


def test_a_coordinator_cannot_choose_another_field_or_a_tokenizer(tmp_path):
    path = write_lines(tmp_path / "rows.jsonl", [{"name": "Ada Example", "text": RHYME}] * 20)
    with pytest.raises(fs.InputError, match="the coordinator asks for name"):
        site_file(path, {"data.text_column": "name"})
    config = fs.Config(data={"tokenizer": "some/model"}, runtime={"engine": "sites"})
    with pytest.raises(fs.InputError, match=r"data\.tokenizer: the coordinator names"):
        Policy().accept(config.model_dump_json())
