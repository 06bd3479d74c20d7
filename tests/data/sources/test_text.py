"""Text, chats, token files and folders of images."""

import gzip
import json
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import flax.linen as nn
import jax
import numpy as np
import pytest
from PIL import Image

import fedjax_ssp as fs
from fedjax_ssp.data.encoding import Encoding
from fedjax_ssp.data.sources.images.decoding import Preprocessing
from fedjax_ssp.data.sources.text import token_files, tokenizer
from fedjax_ssp.data.sources.text.corpus import find_corpus
from fedjax_ssp.data.sources.text.tokenizer import HubTokenizer
from fedjax_ssp.setup import fitting
from fedjax_ssp.setup.defaults import with_method_defaults
from fedjax_ssp.setup.user_code import UserCode
from tests.fixtures.language_samples import (
    RHYME,
    SHORT,
    TINY,
    chat,
    configured,
    prepared,
    write_images,
    write_lines,
    write_tokens,
)
from tests.helpers import assert_close, assert_same_run, write

CHATS = {"model.pretrained": "llama", "data.max_tokens": 24}


def read(source, keys=()):
    return fs.load_data(configured(TINY, {"data.source": str(source)}, dict(keys)))


def spelt(data, codes):
    return "".join(data.text.alphabet[code - 1] for code in codes.ravel() if code > 0)


def test_text_is_packed_into_windows_and_its_end_is_held_out(tmp_path):
    text = "née à Zürich 😀, " * 5
    data = read(write(tmp_path / "a.txt", text), {"data.test_share": 0.3})
    assert (len(data.train.x), len(data.test.x)) == (7, 3)
    assert spelt(data, data.train.x) + spelt(data, data.test.x) == text[:-1]
    assert spelt(data, data.train.y) + spelt(data, data.test.y) == text[1:]
    assert len(read(tmp_path / "a.txt", {"data.max_test_windows": 1}).test.x) == 1


@pytest.mark.parametrize("suffix", [".txt", ".jsonl"])
def test_a_file_gives_one_result_however_it_was_saved(suffix, tmp_path):
    lines = [json.dumps({"text": f"café\u2028{n} " * 9}, ensure_ascii=False) for n in range(4)]
    text = "\n".join(lines) + "\n"
    saved = [text.encode(), text.encode("utf-8-sig"), text.replace("\n", "\r\n").encode("utf-16")]
    paths = [tmp_path / f"{number}{suffix}" for number in range(3)] + [tmp_path / f"3{suffix.upper()}.gz"]
    for path, content in zip(paths, [*saved, gzip.compress(saved[0])], strict=True):
        path.write_bytes(content)
    assert len({read(path).digest() for path in paths}) == 1


def test_a_packed_file_is_measured_unpacked(tmp_path, monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=40 * 10**6))
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(b'{"text": "again"}\n' * 10**5))
    assert (tmp_path / "a.jsonl.gz").stat().st_size < 10**4
    with pytest.raises(fs.InputError, match="over 1 MB of text would not fit in memory"):
        read(tmp_path / "a.jsonl.gz")


def test_each_file_of_a_folder_is_a_device_unless_another_number_is_asked_for(tmp_path):
    for name in ("north", "south", "val", "README"):
        write(tmp_path / f"{name}.txt", f"{name} " * 30)
    data = read(tmp_path)
    assert data.device_names() == ["north", "south"] and spelt(data, data.test.x).startswith("val val")
    assert "R" not in data.text.alphabet and read(tmp_path, {"data.devices": 5}).device_names() is None


@pytest.mark.parametrize(
    ("names", "devices", "tested"),
    [
        (["play_train", "play_val"], None, ["play_val"]),
        (["wiki.train", "wiki.valid", "wiki.test"], None, ["wiki.test"]),
        (
            ["web_train_1", "web_train_2", "web_val_1", "web_val_2"],
            ["web_train_1", "web_train_2"],
            ["web_val_1", "web_val_2"],
        ),
        (["TrainSet", "TestSet"], None, ["TestSet"]),
        (["val_d_oise", "dev1", "contest"], ["contest", "dev1", "val_d_oise"], []),
    ],
)
def test_a_file_whose_name_says_test_is_never_trained_on(names, devices, tested, tmp_path):
    for name in names:
        write(tmp_path / f"{name}.txt", RHYME)
    found = find_corpus(configured({"data.source": str(tmp_path)}))
    assert (found.devices, len(found.files)) == (devices, len(devices or [0]))
    assert [file.stem for file in found.test_files] == tested


def test_a_table_whose_name_says_test_is_no_device(tmp_path):
    for name in ("adult_train", "adult_test"):
        write(tmp_path / f"{name}.csv", "a,label\n1,0\n2,1\n")
    with pytest.raises(fs.InputError, match="and adult_test as data"):
        fs.load_data(fs.Config(data={"source": str(tmp_path)}))


def test_documents_end_with_the_end_of_text_and_long_ones_are_cut_without_a_trace(published, monkeypatch):
    monkeypatch.setattr(tokenizer, "_PIECE", 10)
    data = read(
        write_lines("a.jsonl", [{"text": RHYME * 2}, {"text": ""}, {"text": "end"}]), {"data.tokenizer": "llama"}
    )
    tokens = np.concatenate([data.train.x[0, :1], data.train.y.ravel(), data.test.y.ravel()])
    decoded = HubTokenizer("llama").compiled.decode(tokens[tokens >= 0].tolist(), skip_special_tokens=False)
    assert decoded == RHYME * 2 + "<end>end<end>" and data.text.vocabulary == 33


def test_only_the_answers_of_a_chat_and_their_ends_are_labels(published):
    parts = [{"type": "text", "text": "y"}, {"type": "text", "text": "es"}]
    data = read(write_lines("a.jsonl", [chat("no", "no", "so?", parts, "bye")] * 2), CHATS)
    x, y, own = data.train.x[0], data.train.y[0], HubTokenizer("llama").compiled
    last = np.flatnonzero(y >= 0).max()
    assert (
        own.decode(x[: last + 1].tolist(), False) == "<user>no<end>\n<assistant>no<end>\n<user>so?<end>\n<assistant>yes"
    )
    assert own.decode(y[y >= 0].tolist(), False) == "no<end>yes<end>"
    assert np.flatnonzero(y >= 0).tolist() == [5, 6, 7, 16, 17, 18, 19]


def test_a_person_s_chats_stay_together(published):
    lines = [chat("a" * (n // 4 + 1), "b", who=n // 4) for n in range(40)]
    keys = {"data.source": write_lines("a.jsonl", lines), "data.group_column": "who"}
    data = prepared(SHORT, CHATS, keys).federation.data
    assert not {row.tobytes() for row in data.test.x} & {row.tobytes() for row in data.x[data.rows]}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"messages": [', "not one JSON object"),
        ("[1]", "not a JSON object"),
        ('{"question": "a"}', "has no messages or text or conversations or prompt, only question"),
        ('{"prompt": "a"}', "has a prompt but no completion"),
        ('{"text": "a"}', "is a document, but"),
        ('{"messages": "hello"}', "must be a list"),
        ('{"messages": [{"role": "gpt", "content": "a"}]}', "message 1 has the role 'gpt'"),
        ('{"messages": [{"role": "user"}]}', "message 1 has no text"),
        (json.dumps(chat("a")), "answers nothing"),
        (json.dumps(chat("a", "\ud83d")), "half of a character"),
        (json.dumps(chat("a", "b", device="north")), "of a named device"),
    ],
)
def test_a_broken_line_is_refused_by_its_number(line, message, published):
    write(Path("a.jsonl"), json.dumps(chat("a", "b")) + f"\n\n{line}\n")
    with pytest.raises(fs.InputError, match=f"a.jsonl, line 3: .*{message}"):
        read("a.jsonl", CHATS)


def test_chats_whose_answers_would_be_cut_off_are_refused(published):
    with pytest.raises(fs.InputError, match=r"data\.max_tokens: in 50% .* line 2\. The longest needs 35"):
        read(write_lines("a.jsonl", [chat("a", "b"), chat("a" * 30, "b")]), CHATS)


@pytest.mark.parametrize(
    "template",
    [
        "{{ cycler.__init__.__globals__.os.mkdir('owned') }}",
        "{{ messages.append(1) }}",
        "{% include 'config.json' %}",
        "{{ 'a' * 10000000000 }}",
    ],
)
def test_a_template_runs_in_the_sandbox(template, published):
    write(Path("llama/chat_template.jinja"), template)
    with pytest.raises(fs.InputError, match=r"chat template of .* cannot be used"):
        read(write_lines("a.jsonl", [chat("a", "b")] * 2), CHATS)
    assert not Path("owned").exists()


@pytest.mark.parametrize("name", ["a.txt", "a.bin"])
def test_windows_are_not_passed_off_as_people(name, tmp_path):
    with pytest.raises(fs.InputError, match="windows of packed text are none"):
        read(write(tmp_path / name, RHYME * 9), {"privacy.level": "example", "privacy.epsilon": 3})


def test_every_window_of_a_token_file_can_be_drawn_though_few_places_are_listed(tmp_path, monkeypatch):
    monkeypatch.setattr(token_files, "_MAX_PLACES", 10)
    data = read(write_tokens(tmp_path / "a.bin", range(801)))
    assert data.stride == 8 and data.train.x[:, -1].tolist() == list(range(0, 80, 8))
    assert data.reader.read(data.test.x[[0, -1]]).tolist() == [list(range(640, 649)), list(range(792, 801))]

    def first_tokens_seen(outputs, labels):
        return -outputs[0, 0, labels[0, 0]]

    class Counts(nn.Module):
        @nn.compact
        def __call__(self, x):
            return self.param("seen", nn.initializers.zeros, 801) + 0.0 * x[..., None]

    keys = {"data.source": str(tmp_path / "a.bin"), "data.max_tokens": 8, "data.devices": 1, "method.name": "fedavg"}
    keys |= {"local.epochs": 1, "local.batch_size": 4, "local.learning_rate": 4, "stop.updates": 1}
    result = fs.train(Counts(), config=configured(keys, {"runtime.executor": "serial"}), loss=first_tokens_seen)
    assert_close(result.params["seen"], np.isin(np.arange(801), np.arange(1, 641, 8)))
    assert result.summary["examples"] == 100 and result.by_device[0]["examples"] == 80


def test_a_small_token_file_beside_a_large_one_loses_no_window_and_lengthens_no_list(tmp_path, monkeypatch):
    monkeypatch.setattr(token_files, "_MAX_PLACES", 12)
    for name, first, windows in (("a", 0, 83), ("b", 1000, 11), ("c", 2000, 1), ("test", 3000, 2)):
        write_tokens(tmp_path / f"{name}.bin", range(first, first + 8 * windows + 1))
    data = read(tmp_path)
    every = np.concatenate([data.train.x + np.array([0, 0, within]) for within in range(data.stride)])
    assert (data.stride, len(data.train.x)) == (8, 11 + 2 + 1)
    assert {*data.reader.read(every)[:, 0]} == {*range(0, 664, 8), *range(1000, 1088, 8), 2000}
    assert data.reader.read(data.test.x)[:, 0].tolist() == [3000, 3008]


def test_the_types_of_token_files(tmp_path):
    header = np.zeros(256, "<i4")
    header[:3] = 20240801, 7, 99
    (tmp_path / "c.bin").write_bytes(header.tobytes() + np.arange(99, dtype="<u4").tobytes())
    wide = write_tokens(tmp_path / "b.bin", range(99), "uint32")
    for data in (read(tmp_path / "c.bin"), read(wide, {"data.token_type": "uint32"})):
        assert data.reader.read(data.train.x[1:2]).tolist() == [list(range(8, 17))]
    with pytest.raises(fs.InputError, match=r"data\.token_type: every second id"):
        read(wide)


def test_a_wrong_token_file_is_refused_by_name(published):
    with pytest.raises(fs.InputError, match=r"a\.bin: token 50 is 40, outside a vocabulary of 36"):
        read(write_tokens("a.bin", [5] * 50 + [40] + [5] * 50), CHATS)
    Path("b.bin").write_bytes(b"\5" * 301)
    with pytest.raises(fs.InputError, match=r"b\.bin: .* cut short"):
        read("b.bin")


def test_images_are_read_as_they_look(tmp_path):
    upright = np.zeros((2, 2, 3), np.uint8)
    upright[0, 0] = 255
    turned = Image.fromarray(np.rot90(upright))
    (exif := turned.getexif())[0x0112] = 6
    turned.save(tmp_path / "turned.png", exif=exif)
    Image.fromarray(upright[..., 0].astype(np.uint16) * 256 + 200).save(tmp_path / "deep.png")
    Image.fromarray(np.dstack([0 * upright, 255 - upright[..., :1]])).save(tmp_path / "clear.png")
    for path in tmp_path.iterdir():
        assert (Preprocessing(2).decode(path) == upright).all(), path


def test_the_layouts_of_folders_of_images(tmp_path):
    write_images(tmp_path / "a/train"), write_images(tmp_path / "a/val", 2, seed=1)
    write(tmp_path / "a/labels.csv", "a,b\n"), write(tmp_path / "a/train/red/.DS_Store", "")
    data = read(tmp_path / "a")
    assert (len(data.train.y), len(data.test.y), set(data.train.y)) == (24, 6, {"red", "green", "none"})
    assert data.reader.read(data.test.x)[data.test.y == "red"].mean(axis=(0, 1, 2)) == pytest.approx(
        [200, 30, 30], abs=4
    )
    write_images(tmp_path / "b/north"), write_images(tmp_path / "b/south", seed=1)
    assert read(tmp_path / "b").device_names() == ["north", "south"]
    write_images(tmp_path / "b/test", seed=2)
    with pytest.raises(fs.InputError, match="test would be trained on"):
        read(tmp_path / "b")
    write_images(tmp_path / "c/Training"), write_images(tmp_path / "c/Testing", 2, seed=1)
    data = read(tmp_path / "c")
    assert (len(data.train.y), len(data.test.y), data.device_names()) == (24, 6, None)
    write_images(tmp_path / "d/train"), write_images(tmp_path / "d/train_masks", seed=1)
    assert len(read(tmp_path / "d").train.y) == 24
    write_images(tmp_path / "d/test", 2, seed=2), write_images(tmp_path / "d/test_masks", 3, seed=3)
    assert len(read(tmp_path / "d").test.y) == 6
    for old, new in (("red", "train"), ("green", "test")):
        (tmp_path / "a/train" / old).rename(tmp_path / "a/train" / new)
    assert set(read(tmp_path / "a/train").train.y) == {"train", "test", "none"}


def test_twelve_bits_in_files_of_sixteen_are_refused(tmp_path):
    red = Path(write_images(tmp_path), "red")
    Image.fromarray(np.full((2, 2), 4095, np.uint16)).save(red / "dark.png")
    with pytest.raises(fs.InputError, match=r"dark\.png: .* only 4,095"):
        read(tmp_path)
    Image.fromarray(np.full((2, 2), 60_000, np.uint16)).save(red / "bright.png")
    assert len(read(tmp_path).train.y) == 26


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda red: os.truncate(red / "1.JPG", (red / "1.JPG").stat().st_size - 40), r"red/1\.JPG: cannot be read"),
        (lambda red: write(red / "9.png", "<html>"), r"red/9\.png: cannot be read"),
        (lambda red: write(red / "9.heic", ""), r"9\.heic: cannot be read"),
        (lambda red: (red / "9.png").symlink_to("gone.png"), r"9\.png: is a link to nothing"),
        (lambda red: shutil.copy(red / "0.png", red.parent), r"train/0\.png: every image must lie"),
        (lambda red: shutil.copytree(red, red.parents[1] / "test/red"), "also among the training images, as 8"),
    ],
)
def test_a_broken_image_is_refused_by_name(spoil, message, tmp_path):
    spoil(Path(write_images(tmp_path / "train"), "red"))
    with pytest.raises(fs.InputError, match=message):
        read(tmp_path)


def on_disk(kind, folder):
    if kind == "tokens":
        return TINY | {"data.source": write_tokens(folder / "a.bin", np.random.default_rng(0).integers(20, size=900))}
    return {"model.name": "linear", "data.source": write_images(folder / "images"), "data.image_size": 4}


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["tokens", "images"])
def test_examples_on_the_disk_resume_exactly_and_agree_on_every_executor(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(token_files, "_MAX_PLACES", 30)
    keys = SHORT | on_disk(kind, tmp_path) | {"local.optimizer": "sgd", "fleet.slowest_step_seconds": 0.01}

    def train(out=None, **more):
        return fs.train(config=configured(keys, more), out=out)

    train(tmp_path / "parts", **{"stop.updates": 2}), train(tmp_path / "parts")
    whole = train(tmp_path / "whole")
    assert_same_run(tmp_path / "parts", tmp_path / "whole")
    sharded = {"runtime.accelerators_per_device": min(2, jax.device_count())}
    for other in ({"runtime.block_width": 2}, {"runtime.engine": "threads"}, sharded):
        result = train(**other)
        assert_close((result.params, result.summary["loss"]), (whole.params, whole.summary["loss"]))


@pytest.mark.slow
def test_a_judging_server_reads_its_examples_from_the_disk(tmp_path, one_accelerator):
    keys = {"method.name": "nowait_ssp", "method.judge": "server", "data.validation_share": 0.3, "stop.updates": 12}
    summary = fs.train(config=configured(SHORT, on_disk("images", tmp_path), keys)).summary
    assert summary["replacements"] > 0 and summary["accuracy"] == 1


@pytest.mark.slow
def test_a_file_that_changes_under_one_accelerator_ends_the_run_by_name_and_spoils_no_checkpoint(tmp_path):
    (folder := tmp_path / "tokens").mkdir()
    for name in "abcd":
        write_tokens(folder / f"{name}.bin", np.random.default_rng(0).integers(20, size=900))
    keys = {"data.source": str(folder), "data.devices": 4, "stop.updates": 12, "local.optimizer": "sgd"}
    config = configured(SHORT, TINY, keys, {"eval.every": 1000, "checkpoint.every": 1e-6})
    with pytest.raises(fs.RunError, match=r"d\.bin: it has changed during the run"):
        fs.train(config=config, out=tmp_path / "parts", callback=lambda row: os.utime(folder / "d.bin", ns=(1, 1)))
    fs.train(config=config, out=tmp_path / "parts"), fs.train(config=config, out=tmp_path / "whole")
    assert_same_run(tmp_path / "parts", tmp_path / "whole")


def test_a_saved_model_with_a_real_vocabulary_is_matched_without_a_search_for_each_token(monkeypatch):
    encoding = Encoding(list(range(150_000)), (8,), (8,))
    monkeypatch.setattr(fitting, "_is_class", None)
    assert fitting._inherited(encoding, encoding)["classes"] == encoding.classes


def test_extra_jobs_of_a_transformer_have_their_allowance():
    assert with_method_defaults(configured(TINY, {"method.offer_every": 10}), UserCode(), None).method.allowance == 3


@pytest.mark.slow
def test_a_saved_model_goes_on_with_a_text_of_fewer_characters(tmp_path, one_accelerator):
    fs.train(
        config=configured(SHORT, TINY, {"data.source": str(write(tmp_path / "a.txt", "abcd" * 99))}),
        out=tmp_path / "run",
    )
    keys = {"data.source": str(write(tmp_path / "b.txt", "bd" * 99)), "model.start_from": str(tmp_path / "run")}
    data = prepared(SHORT, TINY, keys).federation.data
    assert data.encoding.text.alphabet == "\nabcd" and [data.x[0, :2].tolist(), data.y[0, :2].tolist()] == [
        [3, 5],
        [5, 3],
    ]
    assert {*data.test.x[0]} == {3, 5}
    write(tmp_path / "b.txt", "bxy" * 99)
    with pytest.raises(fs.InputError, match="lacks the characters 'xy'"):
        prepared(SHORT, TINY, keys)
