"""Pytrees as inputs, labels and outputs, and a label for each token."""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy.special import log_softmax
from sklearn.metrics import f1_score

import fedjax_ssp as fs
from fedjax_ssp.data.packing import unpack
from tests.helpers import BLOBS, DATA, assert_close, configure

RNG = np.random.default_rng(0)
IDS, MASK = RNG.integers(6, size=(48, 5)), np.arange(5) < RNG.integers(0, 6, size=(48, 1))
TAGS = np.where(MASK, IDS % 3, -100)


class Pair(NamedTuple):
    left: np.ndarray
    right: np.ndarray


def test_a_pytree_comes_out_as_it_went_in():
    tree = {"b": [IDS * 2**20, MASK], 3: Pair(RNG.normal(size=48), RNG.normal(size=(48, 2, 3))), "none": None}
    data = fs.from_arrays(tree, IDS[:, 0])
    for back in (
        unpack(data.arrays.x_layout, data.train.x),
        jax.jit(lambda rows: unpack(data.arrays.x_layout, rows)["b"])(data.train.x),
    ):
        ids, mask = back["b"] if isinstance(back, dict) else back
        assert (ids == IDS * 2**20).all() and (mask == MASK).all() and (ids.dtype, mask.dtype) == (np.int32, bool)
    back = unpack(data.arrays.x_layout, data.train.x)
    assert back["none"] is None and (back[3].right == tree[3].right.astype("f4")).all() and back[3].left.shape == (48,)


def test_a_list_of_examples_is_still_one_array():
    assert fs.from_arrays(list(IDS), list(IDS[:, 0])).arrays.x_layout is None
    assert fs.from_arrays([IDS, MASK], IDS[:, 0]).arrays.x_layout["kind"] == "list"
    assert fs.from_arrays((IDS, MASK), (IDS, IDS)).arrays.y_layout["kind"] == "tuple"


@pytest.mark.parametrize(
    ("x", "test", "message"),
    [
        ({"a": IDS, "b": MASK[1:]}, None, r"x\['b'\] has 47"),
        ({"a": np.where(MASK, np.nan, 0)}, None, r"x\['a'\]\[\d+\] holds NaN"),
        ({"a": IDS * 2**40}, None, "too large for int32"),
        ({"a": IDS}, ({"b": IDS}, IDS[:, 0]), "x_test is {b"),
    ],
)
def test_a_bad_pytree_is_refused_by_its_path(x, test, message):
    with pytest.raises(fs.InputError, match=message):
        fs.from_arrays(x, IDS[:, 0], test=test)


def test_training_on_a_dict_of_columns_equals_training_on_the_array():
    def halves(x):
        return {"a": x[:, :1], "b": x[:, 1:]}

    split = fs.from_arrays(
        halves(BLOBS["x"]), BLOBS["y"], device=BLOBS["device"], test=(halves(BLOBS["x_test"]), BLOBS["y_test"])
    )
    assert_close(fs.train(None, split, configure()).params, fs.train(None, DATA, configure()).params)


class Tagger(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Embed(6, 3)(x["ids"]) * x["mask"][..., None]


@pytest.mark.slow
def test_only_the_tokens_that_count_are_trained_on_and_scored(tmp_path):
    x = {"ids": IDS, "mask": MASK}
    keys = {"data.devices": 1, "method.name": "asp", "local.steps": 1, "local.batch_size": 48, "stop.updates": 1}
    config = configure(keys | {"eval.scores": ["f1", "auc"]})
    start = {"Embed_0": {"embedding": RNG.normal(size=(6, 3)).astype("f4")}}
    result = fs.train(Tagger(), fs.from_arrays(x, TAGS, test=(x, TAGS)), config, params=start, out=tmp_path)

    def loss(table):
        return optax.softmax_cross_entropy_with_integer_labels(table[IDS[MASK]], TAGS[MASK]).mean()

    table = start["Embed_0"]["embedding"]
    assert_close(result.params["Embed_0"]["embedding"], table - 0.1 * jax.grad(loss)(jnp.asarray(table)))
    model = fs.load_model(tmp_path, Tagger())
    guesses, chances = model.predict(x)[MASK], log_softmax(model.outputs(x)[MASK], axis=1)
    assert model.classes == [0, 1, 2] and result.summary["accuracy"] == pytest.approx(np.mean(guesses == TAGS[MASK]))
    assert result.summary["f1"] == pytest.approx(f1_score(TAGS[MASK], guesses, average="macro"))
    assert result.summary["loss"] == pytest.approx(-chances[np.arange(MASK.sum()), TAGS[MASK]].mean(), rel=1e-5)


class TwoHeads(nn.Module):
    @nn.compact
    def __call__(self, x):
        return {"kind": nn.Dense(2)(x), "size": nn.Dense(1)(x)[:, 0]}


@pytest.mark.slow
def test_labels_and_outputs_may_be_pytrees():
    x = RNG.normal(size=(80, 2)).astype("f4")
    y = {"kind": (x[:, 0] > 0).astype(int), "size": 2 * x[:, 1]}

    def loss(outputs, labels):
        kind = optax.softmax_cross_entropy_with_integer_labels(outputs["kind"], labels["kind"])
        return kind + (outputs["size"] - labels["size"]) ** 2

    metrics = {"right": lambda outputs, labels: outputs["kind"].argmax(-1) == labels["kind"]}
    result = fs.train(TwoHeads(), fs.from_arrays(x, y), configure({"data.devices": 2}), loss=loss, metrics=metrics)
    assert result.summary["right"] > 0.9
    np.testing.assert_allclose(result.model.predict(x)["size"], y["size"], atol=0.05)
    with pytest.raises(fs.InputError, match="y is a pytree, so give a loss"):
        fs.train(TwoHeads(), fs.from_arrays(x, y), configure())


@pytest.mark.slow
def test_only_what_matches_trainable_changes():
    keys = {"model.name": "mlp", "model.hidden": [5], "model.trainable": ["*_1/*"], "model.frozen": ["*bias"]}
    short, long = (fs.train(None, DATA, configure(keys | {"stop.time": time})) for time in (1, 3))
    same = jax.tree.map(np.array_equal, short.params, long.params)
    assert same == {"Dense_0": {"bias": True, "kernel": True}, "Dense_1": {"bias": True, "kernel": False}}
    assert long.summary["trainable_parameters"] == 15
