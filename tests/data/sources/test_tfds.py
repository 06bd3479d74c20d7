"""A real TFDS builder, in processes of its own, since TensorFlow is heavy."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.helpers import ROOT

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("tensorflow"), reason="needs the tfds extra"),
]

BUILDER = """
import numpy as np, tensorflow_datasets as tfds

class Stripes(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        features = {
            "image": tfds.features.Image(shape=(6, 6, 3)),
            "label": tfds.features.ClassLabel(num_classes=2),
            "writer": tfds.features.Text(),
            "origin": {"page": np.int32, "ink": tfds.features.ClassLabel(num_classes=3)},
            "marks": tfds.features.Sequence({"at": np.int32}),
        }
        return tfds.core.DatasetInfo(
            builder=self, features=tfds.features.FeaturesDict(features), supervised_keys=("image", "label")
        )

    def _split_generators(self, manager):
        return {"train": self._generate_examples(60), "test": self._generate_examples(12)}

    def _generate_examples(self, count):
        for number in range(count):
            image = np.zeros((6, 6, 3), np.uint8)
            image[:, :, number % 2] = 255
            writer = ["Zoë", "007", "c"][number % 3]
            yield number, {
                "image": image, "label": number % 2, "writer": writer, "marks": [{"at": 1}],
                "origin": {"page": 2 * number + (count == 12), "ink": number % 2 * 2},
            }
"""
NO_TENSORFLOW = """
from importlib.machinery import PathFinder
find = PathFinder.find_spec
PathFinder.find_spec = lambda name, *rest: None if name == "tensorflow" else find(name, *rest)
"""


def train(folder, preamble, *arguments, prefix=()):
    script = f"{preamble}\nimport sys, fedjax_ssp.cli\nsys.exit(fedjax_ssp.cli.command())"
    (folder / "script.py").write_text(script, encoding="utf-8")
    environment = os.environ | {"TFDS_DATA_DIR": str(folder / "tfds"), "XDG_CACHE_HOME": str(folder / "cache")}
    words = [*prefix, sys.executable, "script.py", "train", *arguments]
    return subprocess.run(words, cwd=folder, env=environment, capture_output=True, text=True, timeout=150)


@pytest.mark.slow
@pytest.mark.usefixtures("one_accelerator")
def test_a_set_is_prepared_and_then_read_without_tensorflow(tmp_path):
    stripes = ["--data.source", "tfds:stripes", "--method.name", "fedavg"]  # which compiles least
    keys = [*stripes, "--data.device_column", "writer", "--stop.updates", "30"]
    done = train(tmp_path, BUILDER, *keys, "--out", "first")
    assert done.returncode == 0, done.stderr
    shutil.rmtree(tmp_path / "cache")
    done = train(tmp_path, NO_TENSORFLOW, *keys, "--out", "second")
    assert done.returncode == 0, done.stderr
    summary = json.loads((tmp_path / "second/summary.json").read_text())
    assert (summary["devices"], summary["examples"], summary["accuracy"]) == (3, 72, 1)
    assert (tmp_path / "first/metrics.csv").read_text() == (tmp_path / "second/metrics.csv").read_text()

    for features, read in (("origin,writer", "origin/ink: 2 categories: 0, 2"), ("image,origin/ink", "")):
        several = [*stripes, "--data.input_feature", features, "--data.devices", "2"]
        done = train(tmp_path, NO_TENSORFLOW, *several, "--model.name", "linear", "--stop.updates", "30")
        assert done.returncode == 0 and read in done.stderr and "100.0%" in done.stdout, done.stderr

    cifar = [str(ROOT / "configs/cifar10.toml"), *stripes, "--model.depth", "8"]
    small = ["--data.devices", "3", "--fleet.concurrency", "3", "--stop.time", "3", "--local.steps", "1"]
    done = train(tmp_path, NO_TENSORFLOW, *cifar, *small)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(("feature", "message"), [("writer", "is text"), ("marks", "is a list of records")])
def test_text_or_a_list_of_records_is_refused_before_anything_is_prepared(feature, message, tmp_path):
    done = train(tmp_path, NO_TENSORFLOW + BUILDER, "--data.source", "tfds:stripes", "--data.input_feature", feature)
    assert done.returncode == 2 and message in done.stderr and not (tmp_path / "tfds").exists()


def test_preparing_without_the_extra_says_what_to_install(tmp_path):
    done = train(tmp_path, NO_TENSORFLOW, "--data.source", "tfds:cifar10")
    assert done.returncode == 2 and ".[tfds]" in done.stderr and "Traceback" not in done.stderr


@pytest.mark.slow
def test_without_debians_files_or_a_network_fashion_mnist_says_what_to_do(tmp_path):
    offline = ["unshare", "--net"]
    if not shutil.which("unshare") or subprocess.run([*offline, "true"], capture_output=True).returncode:
        pytest.skip("network namespaces cannot be made here")
    no_debian = "import pathlib, fedjax_ssp.data.sources.builtin as b; b.DEBIAN_FASHION_MNIST = pathlib.Path('absent')"
    done = train(tmp_path, no_debian, "--data.source", "fashion_mnist", prefix=offline)
    assert done.returncode == 2 and "Check the network" in done.stderr and "Traceback" not in done.stderr
