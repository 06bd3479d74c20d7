"""Folders of images that would give a wrong result: masks, pages, 12-bit scans, huge files, and one person's slices."""

import shutil
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import fedjax_ssp as fs
from fedjax_ssp.data.dataset import Reading
from fedjax_ssp.data.encoding import Encoding, read_encoding
from fedjax_ssp.data.federated import federate
from fedjax_ssp.data.sources.images import folders as image_folders
from fedjax_ssp.data.sources.images.decoding import Preprocessing
from fedjax_ssp.data.sources.images.names import people_in_names
from fedjax_ssp.legacy.encodings import upgrade_encoding
from fedjax_ssp.models.trained import TrainedModel
from tests.fixtures.language_samples import SHORT, configured, prepared


def save(folder, names, highest=255):
    """Write a different image under each name."""
    for name in names:
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        rng = np.random.default_rng(zlib.crc32(name.encode()))
        Image.fromarray(rng.integers(highest // 2, highest, (4, 4), "u1" if highest < 256 else "u2")).save(path)


def numbered(*folders):
    return [f"{folder}/{number}.png" for folder in folders for number in range(3)]


def slices(pattern="{label}/P{person}_{number}.png", people=range(10)):
    return [pattern.format(label="ab"[person % 2], person=person, number=n) for person in people for n in range(4)]


def read(folder, **keys):
    return fs.load_data(fs.Config(data={"source": str(folder), **keys}))


def write_png(path, width, height, bits, rows):
    """Write a colour PNG from its bytes, which Pillow cannot do for 16 bits or without the memory for all of it."""
    header = struct.pack(">IIBBBBB", width, height, bits, 2, 0, 0, 0)
    chunks = [b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND"]
    framed = [struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks]
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))


@pytest.mark.parametrize(
    "names",
    [
        numbered("images", "masks"),
        numbered("ill/images", "ill/masks", "well/images", "well/masks"),
        numbered("images/ill", "masks/ill", "images/well", "masks/well"),
        numbered("ct", "Ground Truth"),
        [*numbered("ill", "well"), "ill/1_mask.png"],
    ],
)
def test_masks_beside_their_images_are_refused(names, tmp_path):
    save(tmp_path, names)
    with pytest.raises(fs.InputError, match="For segmentation, give"):
        read(tmp_path)


@pytest.mark.parametrize("classes", [("mask", "no_mask"), ("mask", "nomask"), ("label_0", "label_1")])
def test_classes_may_be_named_after_masks(classes, tmp_path):
    save(tmp_path, numbered(*classes))
    assert set(read(tmp_path).train.y) == set(classes)


def test_a_twelve_bit_site_is_refused_beside_a_sixteen_bit_one_and_by_predict(tmp_path):
    save(tmp_path, numbered("north/a", "north/b"), 65_535)
    save(tmp_path, numbered("south/a", "south/b"), 4095)
    with pytest.raises(fs.InputError, match=r"south/a/.* nearly black"):
        read(tmp_path)
    run = prepared(SHORT, {"data.source": str(tmp_path / "north"), "model.name": "linear", "data.image_size": 4})
    model = TrainedModel(run.network, run.task.start, run.task.objective.encoding, run.config)
    with pytest.raises(fs.InputError, match=r"south/b/0\.png.* nearly black"):
        model.predict([tmp_path / "north/a/0.png", tmp_path / "south/b/0.png"])


def test_twelve_bits_in_colour_are_refused(tmp_path):
    save(tmp_path, numbered("a", "b"))
    write_png(tmp_path / "a/deep.png", 1, 1, 16, b"\0" + struct.pack(">HHH", 4095, 9, 9))
    with pytest.raises(fs.InputError, match=r"deep\.png.* only 4,095"):
        read(tmp_path)


@pytest.mark.parametrize("suffix", ["tif", "gif", "png"])
def test_a_file_of_several_pages_is_refused_except_by_a_run_that_began_with_it(suffix, tmp_path):
    save(tmp_path, numbered("a", "b"))
    first, second = (Image.new("L", (4, 4), shade) for shade in (0, 200))
    first.save(tmp_path / f"a/stack.{suffix}", save_all=True, append_images=[second])
    with pytest.raises(fs.InputError, match=r"stack\..* several pages"):
        read(tmp_path)
    older = read_encoding(upgrade_encoding(Encoding(["a", "b"], (4, 4, 3), ()).to_json(), format_version=3))
    assert len(image_folders.read(configured({"data.source": str(tmp_path)}), Reading(model=older)).train.y) == 7


def test_a_huge_image_is_refused_from_its_header(tmp_path, recwarn):
    save(tmp_path, numbered("a", "b"))
    write_png(tmp_path / "a/huge.png", 12_200, 12_200, 8, b"")
    with pytest.raises(fs.InputError, match=r"huge\.png: has 12,200 by 12,200 pixels"):
        read(tmp_path)
    assert not recwarn


def test_the_middle_of_a_thin_strip_is_cut_out_before_it_is_enlarged(tmp_path):
    strip = np.zeros((2, 60_000), np.uint8)
    strip[:, 29_990:30_010] = 200
    Image.fromarray(strip).save(tmp_path / "strip.png")
    assert (Preprocessing(224, 256).decode(tmp_path / "strip.png") == 200).all()


@pytest.mark.parametrize(
    "pattern",
    [
        "{label}/patient{person:03}_slice{number}.png",
        "{label}/{number}_Patient-{person}.png",
        "{label}/slice{number}_{person}.png",
        "{label}/{person}-{number}.png",
        "{label}/p{person}s{number}.png",
        "{label}/TCGA_{label}_49{person}_19960909_{number}.png",
        "{label}/{person}_x{number}_y7_class{label}.png",
    ],
)
def test_an_id_in_the_names_is_found(pattern):
    people = people_in_names([Path(name) for name in slices(pattern)])
    assert None not in people
    assert [people.index(person) for person in people] == [place // 4 * 4 for place in range(40)]


def test_ids_are_found_in_names_of_several_styles():
    names = slices("a/IM-{person}-{number}.png") + slices("a/NORMAL-IM-{person}-{number}.png")
    names += slices("b/person{person}_virus_{number}.png")
    people = people_in_names([Path(name) for name in names])
    assert [people.index(person) for person in people] == [place // 4 * 4 for place in range(120)]


@pytest.mark.parametrize("pattern", ["{0}/{1}.png", "{0}/{0}_{1}.png", "{0}/IMG_{1:04}.png", "{0}/n0{0}.{1}.png"])
def test_numbered_files_show_no_people(pattern):
    files = [Path(pattern.format(label, number)) for label in range(10) for number in range(12)]
    assert set(people_in_names(files)) == {None}


def test_no_person_is_on_both_sides_of_the_split_or_on_two_devices(tmp_path):
    names = sorted(slices(people=range(20)))
    save(tmp_path, names)
    for person in range(0, 20, 2):  # a blank slice joins nobody
        Image.new("L", (4, 4)).save(tmp_path / f"a/P{person}_0.png")
    shutil.copy(tmp_path / "b/P1_1.png", tmp_path / "b/P3_1.png")
    config = fs.Config(data={"source": str(tmp_path), "devices": 2, "test_share": 0.3})
    data = fs.load_data(config)
    assert len(set(data.train.group)) == 19
    fleet = federate(data, config.data, np.ones(2), 0, False, {})
    parts = [fleet.test.x, *np.split(fleet.x[fleet.rows], np.cumsum(fleet.sizes)[:-1])]
    people = [{names[place].split("_")[0] for place in part[:, 0]} for part in parts]
    assert all(people) and sum(map(len, people)) == 20
    assert read(tmp_path, group_column="none").train.group is None


def test_a_person_in_both_the_training_and_the_test_folder_is_refused(tmp_path):
    save(tmp_path / "train", slices())
    save(tmp_path / "test", slices(people=(10, 11)))
    assert len(read(tmp_path).test.y) == 8
    save(tmp_path / "test", ["b/P3_9.png"])
    with pytest.raises(fs.InputError, match=r"P3_9\.png: seems to be of the same person as .*train/b/P3_"):
        read(tmp_path)
    assert len(read(tmp_path, group_column="none").test.y) == 9


def test_under_privacy_a_file_has_the_person_that_its_own_name_states(tmp_path):
    save(tmp_path, ["a/patient1_0.png", "b/patient1_1.png", "a/patient2_0.png", "b/7_0.png", "b/7_1.png"])
    keys = {"data.source": str(tmp_path), "privacy.level": "example", "privacy.epsilon": 8}
    groups = fs.load_data(configured(keys)).train.group.tolist()
    assert [groups.index(group) for group in groups] == [0, 1, 2, 3, 0]
    save(tmp_path, slices())
    with pytest.raises(fs.InputError, match="Put the word patient before each id"):
        fs.load_data(configured(keys))
