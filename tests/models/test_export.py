"""An export says what the model says, and is whole or absent."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from scipy.special import softmax

import fedjax_ssp as fs
from fedjax_ssp.models import export
from fedjax_ssp.models.trained import TrainedModel
from tests.fixtures.language_samples import SHORT, chat, prepared, write_images, write_lines

FILES = {"config.json": b"{}", "model.safetensors": {"a": np.ones(3)}, "more/template": b"text"}


def untrained(keys):
    experiment = prepared(SHORT, keys)
    return TrainedModel(
        experiment.network, experiment.task.start, experiment.task.objective.encoding, experiment.config
    )


def names_in(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def test_an_export_of_a_chat_model_stops_at_the_end_of_an_answer(published):
    template = Path("llama/chat_template.jinja")
    template.write_text(template.read_text().replace("<end>", "<user>"))
    model = untrained({"model.pretrained": "llama", "data.source": write_lines("a.jsonl", [chat("a", "b")] * 9)})
    model.export("whole", "transformers")
    model.export("adapter", "peft")
    for name in ("whole/config.json", "whole/generation_config.json", "adapter/generation_config.json"):
        assert json.loads(Path(name).read_text())["eos_token_id"] == [0, 1]


def test_an_exported_head_gives_the_probabilities_without_the_class_weights(published):
    model = untrained(
        {"model.pretrained": "vit", "data.source": write_images("images"), "data.class_weights": {"red": 4}}
    )
    head = {"kernel": np.zeros((16, 3), "f4"), "bias": np.log([2, 1, 4], dtype="f4")}
    model = replace(model, _variables=model._variables._replace(params=model._variables.params | {"head": head}))
    model.export("whole")
    exported = softmax(safetensors.numpy.load_file("whole/model.safetensors")["classifier.bias"])
    np.testing.assert_allclose(exported, [0.5, 0.25, 0.25], rtol=1e-6)
    np.testing.assert_allclose(model.probabilities("images/red/0.png")[0], exported, rtol=1e-6)
    weighted = exported * json.loads(Path("whole/class_weights.json").read_text())
    assert model.classes[weighted.argmax()] == model.predict("images/red/0.png")[0] == "red"


@pytest.mark.parametrize(("failure", "raised"), [(KeyboardInterrupt, KeyboardInterrupt), (OSError, fs.RunError)])
def test_an_export_that_fails_while_writing_leaves_nothing(failure, raised, tmp_path, monkeypatch):
    def torn(arrays, path, metadata):
        path.write_bytes(b"half")
        raise failure

    with monkeypatch.context() as patch, pytest.raises(raised):
        patch.setattr(safetensors.numpy, "save_file", torn)
        export.write_files(FILES, tmp_path)
    assert names_in(tmp_path) == []
    export.write_files(FILES, tmp_path)
    assert names_in(tmp_path) == sorted(FILES)


def test_a_killed_export_can_be_repeated_but_no_other_file_is_replaced(tmp_path):
    (tmp_path / ".config.json.partial").mkdir()
    (tmp_path / ".config.json.partial/model.safetensors").write_bytes(b"half")
    (tmp_path / "config.json").write_bytes(b"the user's")
    with pytest.raises(fs.InputError, match=r"holds config\.json already"):
        export.write_files(FILES, tmp_path)
    assert (tmp_path / "config.json").read_bytes() == b"the user's"
    (tmp_path / "config.json").write_bytes(b"{}")
    export.write_files(FILES, tmp_path)
    assert names_in(tmp_path) == sorted(FILES)
