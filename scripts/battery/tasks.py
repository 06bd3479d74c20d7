"""The battery's fourteen tasks. A default may be tuned on the first seven, and is judged on the other seven."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import data
import models

import fedjax_ssp as fs
from fedjax_ssp.models.zoo import ResNet

EVALUATIONS = 8


class Task(NamedTuple):
    """A model, its data and its fleet. The slowest device takes a second for a job of five steps."""

    name: str
    score: str  # accuracy, auc or loss
    seconds: int  # virtual
    first_rate: float  # where a grid of learning rates begins
    keys: dict[str, Any]
    splits: Callable[..., data.Splits]
    file: str | None = None  # in the folder of `--data`, for `splits`
    module: Any = None
    is_pretrained: bool = False

    def all_keys(self) -> dict[str, Any]:
        """Return the keys that all entrants share. Each may save its best model of a table, as the default does."""
        return self.keys | {"stop.time": self.seconds, "eval.every": self.seconds / EVALUATIONS, "eval.keep": "auto"}

    def read(self, folder: Path) -> data.Splits:
        return self.splits(folder / self.file) if self.file else self.splits()


def _fleet(devices: int, spread: int, batch_size: int) -> dict[str, Any]:
    return {"data.devices": devices, "fleet.spread": spread, "local.batch_size": batch_size}


def _dirichlet(alpha: float) -> dict[str, Any]:
    return {"data.partition": "dirichlet", "data.alpha": alpha}


def _mlp(*hidden: int) -> dict[str, Any]:
    return {"model.hidden": list(hidden)}


_MOMENTUM = {"local.optimizer_options": {"momentum": 0.9}}
_ADAM = {"local.optimizer": "adam"}
_TRANSFORMER = {"model.name": "transformer", "model.depth": 1, "model.width": 32}  # its default is AdamW
_LORA = {"data.task": "next_token", "model.lora_targets": ["q_proj", "v_proj", "up_proj", "down_proj"]}
_RESNET = ResNet(10, depth=4, width=8, norm="batch", stages=1)  # one block, since each layer is slow to compile
_TABLE = {"model.name": "auto"}  # the default method's own choice, for the rivals too
_TWO_LABELS = {"data.partition": "labels", "data.labels_per_device": 2}

TUNING = [
    Task("skewed_images", "accuracy", 256, 0.3, _fleet(50, 3, 16) | _mlp(32) | _dirichlet(0.1), data.garments),
    Task("regression", "loss", 400, 0.01, _fleet(2, 10, 16) | _mlp(64, 64) | _MOMENTUM, data.smooth_function),
    Task("code_transformer", "loss", 240, 0.003, _fleet(5, 4, 4) | _TRANSFORMER, data.python_sources),
    Task("credit_table", "auc", 160, 0.1, _fleet(5, 10, 32) | _TABLE, data.credit),
    Task("unet", "loss", 320, 0.03, _fleet(2, 4, 4) | _MOMENTUM, data.garment_masks, module=models.UNet(3)),
    Task(
        "autoencoder",
        "loss",
        240,
        0.01,
        _fleet(50, 1, 16) | _ADAM,
        data.garments_as_targets,
        module=models.Autoencoder(),
    ),
    Task("lora", "loss", 160, 0.01, _fleet(5, 1, 4) | _LORA, data.python_sources, is_pretrained=True),
]
HELD_OUT = [
    Task("resnet", "accuracy", 320, 0.03, _fleet(5, 2, 8) | _MOMENTUM | _dirichlet(0.5), data.garments, module=_RESNET),
    Task("raw_regression", "loss", 480, 0.003, _fleet(5, 4, 32) | _mlp(32, 32) | _ADAM, data.impedance),
    Task("plays_transformer", "loss", 240, 0.003, _fleet(5, 4, 4) | _TRANSFORMER, data.plays, "tinyshakespeare.txt"),
    Task("census_table", "auc", 96, 0.3, _fleet(50, 3, 32) | _TABLE, data.rare_incomes, "adult/adult.data.gz"),
    Task(
        "recommender",
        "loss",
        640,
        0.1,
        _fleet(2, 5, 32) | _MOMENTUM,
        data.ratings,
        module=models.Recommender(data.USERS, data.ITEMS),
    ),
    Task("lstm", "loss", 240, 0.003, _fleet(2, 1, 8) | _ADAM, data.python_manual, module=models.LSTM(data.CHARACTERS)),
    Task("deep_digits", "accuracy", 640, 0.1, _fleet(5, 1, 16) | _mlp(32, 32, 32) | _TWO_LABELS, data.digits),
]
HALVES = {"tuning": TUNING, "held_out": HELD_OUT}


def pretrained_model(out: Path) -> Path:
    """Return the folder of a tiny Llama that has learnt Python's manual. The first call trains it."""
    folder = out / "pretrained"
    if not folder.exists():
        keys = {"method.name": "fedavg", "local.learning_rate": 0.003, "stop.time": 400, "eval.every": 400}
        config = fs.load_config(None, _TRANSFORMER | _fleet(1, 1, 16) | keys)
        fs.train(data=data.python_manual().for_run(on_validation=True), config=config).model.export(folder)
    return folder
