"""What an encoding stores does not depend on how its fields are grouped or named."""

import dataclasses
import json
from pathlib import Path

import pytest

from fedjax_ssp.data.encoding import STORED_NAMES, Encoding, read_encoding
from fedjax_ssp.legacy.encodings import encoding_as_in_format_3, upgrade_encoding
from tests.released.unpacking import unpack

BLANK = Encoding(["no", "yes"], (2,), ())


def test_every_field_has_a_stored_name():
    paths = []
    for name, value in vars(BLANK).items():
        is_record = dataclasses.is_dataclass(value) and name != "rules"
        paths += [f"{name}.{field}" for field in vars(value)] if is_record else [name]
    assert sorted(STORED_NAMES.values()) == sorted(paths)


def test_changing_one_field_keeps_the_others_of_its_record():
    encoding = BLANK.with_fields(target_mean=3.0).with_fields(cutoff=0.5, mean=[1.0, 2.0])
    assert (encoding.labels.mean, encoding.labels.cutoff, encoding.arrays.mean) == (3, 0.5, [1, 2])
    assert read_encoding(json.loads(json.dumps(encoding.to_json()))) == encoding
    assert Encoding.from_fields(encoding.fields()) == encoding


@pytest.mark.parametrize("document", [[], {"classes": None}, BLANK.to_json() | {"pool": "two"}])
def test_a_damaged_encoding_is_refused(document):
    with pytest.raises(ValueError, match="validation error"):
        read_encoding(document)


def test_a_released_encoding_is_hashed_as_its_release_wrote_it(tmp_path):
    unpack(tmp_path)
    manifests = [json.loads(path.read_text()) for path in Path(tmp_path).glob("stopped/*/run.json")]
    assert len(manifests) == 5
    for manifest in manifests:
        encoding = read_encoding(upgrade_encoding(manifest["encoding"], manifest["format_version"]))
        assert json.dumps(encoding_as_in_format_3(encoding.to_json())) == json.dumps(manifest["encoding"])
