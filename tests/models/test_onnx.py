"""An exported model reads every spelling of a cell as `predict` does."""

import unicodedata

import jax
import numpy as np
import onnxruntime
import pandas as pd
import pytest

import fedjax_ssp as fs
from fedjax_ssp.data.encoding import Encoding
from fedjax_ssp.data.rules import Rules
from fedjax_ssp.data.tables.schema.column import Column
from fedjax_ssp.data.tables.spelling import tidied
from fedjax_ssp.data.tables.translation import Translation
from fedjax_ssp.models.factory import build_network
from fedjax_ssp.models.trained import TrainedModel

WORDS = ["İzmir", "Iğdır", "izmir", "Évry", "ΟΔΟΣ", "οδοσ", "Σάμος", "Straße", "strasse", "ſt", "St", "µg", "μg"]  # noqa: RUF001
WORDS += ["Việt Nam", "서울", "ǰ", "Ångström", "Kelvin", "ﬁt", "ᾳ", "-x", "a.b", "a,b", "not known", "İptal"]
WORDS += ["3", "-3", "0", "007", "1.5", "1.50", "01.5", "1e5", "999", "99.9"]


def spellings(words):
    cells = {"", "?", "N/A", "-", "other", "two\nlines", "\N{KELVIN SIGN}elvin", "Vie\u0302\u0323t Nam", "STRA\u1e9eE"}
    for word in words:
        for cased in {word, word.lower(), word.upper(), word.title(), word.casefold(), word.swapcase()}:
            cells |= {unicodedata.normalize(form, cased) for form in ("NFC", "NFD", "NFKC")}
        cells |= {f"\x0b{word}\x85", f"\u3000{word}\x1f", f"\u200b{word}", word.replace(" ", "\t\xa0")}
        cells |= {f"+{word}", f"'{word}", f"'+{word}", f"0{word}", f"{word}.0", f"{word},", word.replace(".", ",")}
    return sorted(cells)


def model_of(column, translation=None, **fields):
    """Return a linear model with a different weight for each feature, so that its output shows which was read."""
    encoding = Encoding(None, (1,), ()).with_fields(columns=[column.name], table=[column], **fields)
    config = fs.Config(model={"name": "linear"})
    network = build_network(config, encoding)
    params = jax.tree.map(lambda leaf: 1 + np.arange(leaf.size, dtype="f4").reshape(leaf.shape), network.start.params)
    return TrainedModel(
        network, network.start._replace(params=params), encoding, config, None, translation or Translation()
    )


def exported(model, cells, folder):
    model.export(folder / "model.onnx")
    return onnxruntime.InferenceSession(folder / "model.onnx").run(None, {"x": np.array(cells, object)})[0]


def assert_agrees(model, cells, folder):
    expected = model.predict(pd.DataFrame({"x": cells}))
    assert len(set(expected)) > 1
    found = exported(model, cells, folder)
    assert [cell for cell, ours, theirs in zip(cells, found, expected, strict=True) if abs(ours - theirs) > 1e-4] == []


LEVELS = sorted({tidied(word).lower() for word in WORDS})
COLUMN = Column("x", LEVELS, has_gaps=True)


@pytest.mark.parametrize(
    ("column", "fields"),
    [
        (COLUMN, {}),
        (Column("x", sorted({tidied(word) for word in WORDS})), {}),
        (COLUMN, {"missing": {"x": ["999", "99.9", "007", "Not known", "İptal", "Évry", "ΟΔΟΣ"], "y": ["3"]}}),
        (Column("x", ["a", "b"], has_gaps=True), {"constants": [(0, 1.0)]}),
        (Column("x", ["-3", "0", "1.5", "7", "évry"], has_gaps=True), {"rules": Rules(reads_literally=True)}),
    ],
    ids=["any case", "cases told apart", "missing codes", "constant", "format 2"],
)
def test_every_spelling_of_a_category_agrees(column, fields, tmp_path):
    assert_agrees(model_of(column, **fields), spellings(WORDS), tmp_path)


def test_every_spelling_of_a_sites_own_code_agrees(tmp_path):
    codes = {word: f"level {number}" for number, word in enumerate(WORDS)}
    model = model_of(Column("x", sorted(codes.values())), Translation(codes={"x": codes}))
    assert_agrees(model, spellings(WORDS), tmp_path)


def test_a_number_that_predict_refuses_gives_no_prediction(tmp_path):
    model = model_of(Column("x", has_gaps=True), Translation(codes={"x": {"low": "2,5"}}), missing=["unknown", "9"])
    assert_agrees(model, ["LOW", "3.5", "Yes", "no", "", "-", "Unknown", "9.0"], tmp_path)
    with pytest.raises(fs.InputError, match="must be a finite number"):
        model.predict(pd.DataFrame({"x": ["high"]}))
    assert np.isnan(exported(model, ["high", "1e39"], tmp_path / "again")).all()


def test_a_labelled_column_takes_its_codes_and_its_labels(tmp_path):
    model = model_of(Column("x", ["former", "never"]), value_labels={"x": {"1": "Never", "2": "Former"}})
    # The weights of the two levels are 1 and 2, and the bias is 1.
    assert exported(model, ["1", "never", "2.0", "Former", "3"], tmp_path).tolist() == [3, 3, 2, 2, 1]
