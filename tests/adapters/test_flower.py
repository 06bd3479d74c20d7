"""The Flower adapter by itself. These clients have Flower's interface, and need no Flower."""

import numpy as np
import pytest

import fedjax_ssp as fs
from fedjax_ssp.adapters.flower import FlowerTrainer
from fedjax_ssp.errors import InputError


class Base:
    """Like Flower's `NumPyClient`."""

    def get_parameters(self, config):
        return []

    def evaluate(self, parameters, config):
        return 0.0, 0, {}

    get_parameters.__module__ = evaluate.__module__ = "flwr.compat.client.numpy_client"


class Stepping(Base):
    def fit(self, parameters, config):
        parameters[0] += config.get("lr", 1)  # in place, as scikit-learn does
        return parameters, 12, {}


class Scoring(Stepping):
    def get_parameters(self, config):
        return [np.zeros(2, np.float32)]

    def evaluate(self, parameters, config):
        return 10 - parameters[0].sum(), 5, {"accuracy": np.float32(config["answer"]), "site": "north"}


def test_a_step_is_a_fit_at_the_steered_rate():
    trainer = FlowerTrainer(Scoring(), {"lr": 2}, {"answer": 0.5}, rate_key="lr", names=["bias"])
    before = trainer.get_weights()
    for factor in (0.5, 0.25):
        trainer.scale_learning_rate(factor)
        assert trainer.train(2) is None
    assert trainer.examples == 12 and before["bias"].tolist() == [0, 0]
    assert trainer.evaluate() == {"examples": 5, "loss": 4, "accuracy": 0.5}


def test_what_only_flowers_base_class_has_is_absent():
    with pytest.raises(InputError, match="parameters: give the first weights"):
        FlowerTrainer(Stepping())
    trainer = FlowerTrainer(Stepping(), parameters=[np.zeros(2)])
    assert trainer.evaluate is None and trainer.scale_learning_rate is None


@pytest.mark.parametrize(
    ("shapes", "statistics", "axes"),
    [
        (
            [(8, 3, 3, 3), 8, 8, 8, 8, 8, (), (2, 8), 2],
            "456",
            {"0": 0, "7": 0},
        ),  # PyTorch: convolution, BatchNorm, linear
        ([(3, 3, 3, 8), 8, 8, 8, 8, 8, (8, 2), 2], "45", {"0": -1, "6": -1}),  # the same in Keras
        ([(8, 4), 8, 8, 8, (2, 8), 2], "", {"0": 0, "4": 0}),  # LayerNorm has no statistics
        ([(10, 64), 10], "", {"0": 0}),  # scikit-learn's logistic regression
    ],
)
def test_layouts_and_statistics_are_recognised(shapes, statistics, axes):
    parameters = [np.zeros(shape, np.int64 if shape == () else np.float32) for shape in shapes]
    trainer = FlowerTrainer(Stepping(), parameters=parameters)
    assert trainer.statistics == set(statistics)
    assert trainer.output_axes == axes


@pytest.mark.parametrize("options", [{"client": Base()}, {"names": "ab"}, {"statistics": ["mean"]}, {"rate_key": "lr"}])
def test_a_wrong_argument_is_named(options):
    with pytest.raises(InputError, match=f"^{next(iter(options))}: "):
        FlowerTrainer(**{"client": Scoring()} | options)


def test_fedavg_gives_flowers_weighted_mean():
    class Halving(Scoring):
        def __init__(self, aim, examples):
            self.aim, self.examples = aim, examples

        def fit(self, parameters, config):
            return [(parameters[0] + self.aim) / 2], self.examples, {}

    clients = [Halving(1, 10), Halving(5, 30)]
    expected = np.zeros(2)
    for _ in range(3):
        expected = np.average([client.fit([expected], {})[0][0] for client in clients], 0, [10, 30])
    trainers = [FlowerTrainer(client, evaluate_config={"answer": 1}) for client in clients]
    result = fs.train(trainers=trainers, config=fs.Config(method={"name": "fedavg"}, stop={"updates": 6}))
    np.testing.assert_allclose(result.weights["0"], expected, rtol=1e-6)
