"""A token file is read as what it is, or refused."""

import json
from pathlib import Path

import numpy as np
import pytest

import fedjax_ssp as fs
from tests.fixtures.language_samples import TINY, configured, write_tokenizer, write_tokens


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    pytest.importorskip("tokenizers")
    monkeypatch.chdir(tmp_path)


def first_window(keys):
    data = fs.load_data(configured(TINY, {"data.source": "a.bin"}, keys))
    return data.reader.read(data.train.x[:1])[0].tolist()


def tokenizer_with(token, number):
    path = Path(write_tokenizer("own", ""), "tokenizer.json")
    saved = json.loads(path.read_text())
    saved["model"]["vocab"][token] = number
    path.write_text(json.dumps(saved))
    return {"data.tokenizer": "./own"}


def write_with_header(version=1, count=99):
    header = np.zeros(256, "<i4")
    header[:3] = 20240520, version, count
    Path("a.bin").write_bytes(header.tobytes() + np.arange(99, dtype="<u2").tobytes())


@pytest.mark.parametrize(("ids", "highest"), [(range(70_000, 70_099), 80_000), ([1, 2, 3] * 33, 100)])
def test_int64_ids_are_refused_until_their_type_is_named(ids, highest):
    write_tokens("a.bin", ids, "int64")
    keys = tokenizer_with("last", highest)
    with pytest.raises(fs.InputError, match=r'data\.token_type: .* "uint64"'):
        first_window(keys)
    assert first_window(keys | {"data.token_type": "uint64"}) == list(ids[:9])


def test_a_header_must_name_the_tokenizer_of_the_config():
    write_with_header()
    assert first_window(tokenizer_with("<|endoftext|>", 50_256)) == list(range(9))
    with pytest.raises(fs.InputError, match=r"data\.tokenizer: .* GPT-2's"):
        first_window(tokenizer_with("<|endoftext|>", 151_643))


@pytest.mark.parametrize(
    ("header", "keys", "message"),
    [
        ({"count": 120}, {}, "counts 120 tokens, but it holds 99"),
        ({"count": 50}, {}, "counts 50 tokens, but it holds 99"),
        ({"version": 2}, {}, "version 2"),
        ({}, {"data.token_type": "uint32"}, "header .* says uint16"),
    ],
)
def test_a_header_that_is_contradicted_is_refused(header, keys, message):
    write_with_header(**header)
    with pytest.raises(fs.InputError, match=message):
        first_window(keys)
