"""Another value for each key of the schema, the files that those values name, and the runs that they are tried on."""

import json
import tarfile
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import flax.linen as nn
import numpy as np
import pandas as pd

import fedjax_ssp as fs
from fedjax_ssp.methods import METHODS
from fedjax_ssp.setup.idle_keys import READERS
from tests.fixtures.language_samples import RHYME, write_images, write_tokens
from tests.helpers import ROOT

SITES = ("east", "north", "south", "west")
HERE = "tests.rules.other_values"
COLUMNS = ["age", "dose", "grade", "ward", "ill", "died", "days", "family", "region"]

OTHER_VALUES = {
    "seed": 1,
    "data.source": "other_sites",
    "data.test": "held_out.csv",
    "data.devices": 3,
    "data.partition": "by_speed",
    "data.alpha": 50.0,
    "data.labels_per_device": 1,
    "data.label_column": "died",
    "data.device_column": "region",
    "data.group_column": "family",
    "data.missing": [40],
    "data.accept_differences": ["dose"],
    "data.features": ["age", "grade", "ward"],
    "data.ignore_columns": ["dose"],
    "data.columns": [*COLUMNS[1::-1], *COLUMNS[2:]],
    "data.categories": ["grade"],
    "data.levels": {"ward": ["skin", "lung", "heart"], "grade": [3, 2, 1]},
    "data.derive": {"ratio": "dose / grade"},
    "data.where": ["dose > 3.5"],
    "data.test_where": "grade == 3",
    "data.by": "ward",
    "data.bins": 3,
    "data.time_column": "days",
    "data.text_column": "note",
    "data.max_tokens": 12,
    "data.max_test_windows": 2,
    "data.tokenizer": "./llama",
    "data.token_type": "uint32",
    "data.image_size": 12,
    "data.input_feature": "image",
    "data.task": "regression",
    "data.positive": [0],
    "data.class_weights": {"1": 3},
    "data.test_share": 0.4,
    "data.validation_share": 0.3,
    "data.standardise": False,
    "data.pixels": False,
    "data.pool": 2,
    "data.augment": ["flip"],
    "model.name": "linear",
    "model.hidden": [3],
    "model.depth": 14,
    "model.width": 8,
    "model.heads": 2,
    "model.rematerialise": True,
    "model.norm": "batch",
    "model.options": {"use_bias": False},
    "model.loss": f"{HERE}:own_loss",
    "model.metrics": [f"{HERE}:own_loss"],
    "model.frozen": ["Dense_0/bias"],
    "model.trainable": ["Dense_0/bias"],
    "model.personal": ["Dense_0/bias"],
    "model.pretrained": "./llama",
    "model.tuning": "lora_both",
    "model.lora_targets": ["down_proj"],
    "model.lora_rank": 2,
    "model.start_from": "earlier_run",
    "model.trainer": "tests.trainers.linear:make",
    "model.family": "poisson",
    "model.formula": "ill ~ age * ward + dose + grade",
    "model.offset": "dose / 10",
    "model.weights": "grade",
    "model.propensity": "died ~ age + dose",
    "model.site_estimates": ["age"],
    "model.risk_at": [200.0],
    "model.ridge": 3.0,
    "model.reference": {"ward": "lung"},
    "model.missing_values": "mark",
    "fleet.table": "fleet.csv",
    "fleet.availability": "online.csv",
    "fleet.distribution": "lognormal",
    "fleet.spread": 9.0,
    "fleet.slowest_step_seconds": 0.013,
    "fleet.slow_share": 0.7,
    "fleet.download_mbps": 0.1,
    "fleet.upload_mbps": 0.1,
    "fleet.latency_seconds": 0.01,
    "fleet.server_mbps": 0.1,
    "fleet.jitter": 0.3,
    "fleet.concurrency": 2,
    "fleet.turn": 4,
    "local.steps": 7,
    "local.epochs": 3,
    "local.batch_size": 6,
    "local.micro_batch": 2,
    "local.optimizer": "rmsprop",
    "local.optimizer_options": {"momentum": 0.8},
    "local.learning_rate": 0.03,
    "local.weight_decay": 0.01,
    "local.clip": 0.5,
    "local.keep_state": True,
    "local.precision": "bfloat16",
    "local.schedule": "linear_onecycle",
    "local.schedule_options": {"decay_steps": 7},
    "method.name": "asp",
    "method.threshold": 3,
    "method.server_learning_rate": 0.6,
    "method.server_momentum": 0.3,
    "method.steer": "sizes",
    "method.clip": 1.5,
    "method.allowance": 1.5,
    "method.orthogonalise": 1.2,
    "method.quorum": 0.6,
    "method.whiten": 2.0,
    "method.balance": True,
    "method.average": 0.3,
    "method.aggregator": "median",
    "method.trim": 0.4,
    "method.offer_every": 2,
    "method.extra_scale": 0.6,
    "method.max_extra_steps": 1,
    "method.overlap": 0.7,
    "method.fragments": 2,
    "method.judge": "none",
    "method.judge_examples": 9,
    "method.extra_weight": "whole",
    "method.drift_correction": True,
    "method.buffer": 2,
    "method.max_delay": 1,
    "method.step_range": 1.5,
    "method.mixing": 0.6,
    "method.proximal": 0.2,
    "method.fill_round": True,
    "method.server_optimizer": "adam",
    "method.server_optimizer_options": {"momentum": 0.8},
    "method.over_selection": 0.3,
    "method.deadline": 0.03,
    "method.partial_work": True,
    "method.options": {"threshold": 1},
    "compression.upload": "eden",
    "compression.download": "eden",
    "compression.bits": 3,
    "compression.keep": 0.5,
    "compression.download_keep": 0.5,
    "compression.feedback": 0.5,
    "faults.devices": 2,
    "faults.kind": "noise",
    "privacy.level": "device",
    "privacy.epsilon": 3.0,
    "privacy.delta": 1e-7,
    "privacy.noise": 4.0,
    "privacy.steps": 50,
    "privacy.clip": 0.5,
    "privacy.loss_clip": 0.2,
    "privacy.public": {"age": [0, 120]},
    "privacy.secure_sum": 3,
    "privacy.secure_range": 4.0,
    "privacy.smallest_cell": 30,
    "stop.time": 0.2,
    "stop.updates": 5,
    "stop.patience": 1,
    **dict.fromkeys(("stop.accuracy", "stop.auc", "stop.pr_auc", "stop.f1", "stop.precision", "stop.recall"), 0.01),
    **dict.fromkeys(("stop.balanced_accuracy", "stop.r2", "stop.c_index"), 0.01),
    "stop.metrics": {"own_loss": 0.0},
    "stop.loss": 100.0,
    "eval.every": 0.07,
    "eval.split": "validation",
    "eval.keep": "best",
    "eval.scores": ["f1"],
    "eval.threshold": 0.3,
    "eval.leave_site_out": True,
    "eval.max_folds": 3,
    "eval.tensorboard": True,
    "runtime.engine": "threads",
    "runtime.min_sites": 2,
    "runtime.sites": ["east", "north", "south"],
    "runtime.address": "127.0.0.1:1",
    "runtime.timeout": 30.0,
    "runtime.module_folder": "sites",
    "runtime.executor": "serial",
    "runtime.accelerators_per_device": 2,
    "runtime.block_width": 2,
    "runtime.memory_mb": 1000.0,
    "runtime.data_memory_mb": 0.001,
    "checkpoint.every": 1e-9,
    "compare.methods": ["asp"],
    "compare.score": "loss",
    "compare.target": 0.6,
    "compare.trials": 2,
    "compare.built_in_search": True,
    "compare.tuning_seeds": [7],
    "compare.settings": {"nowait_ssp": {"local.steps": 9}},
    "compare.search": {"nowait_ssp": {"local.steps": [2, 9]}},
}

# For a run that has the first value already.
SECOND_VALUES = {
    "model.name": "mlp",
    "method.name": "ssp",
    "data.standardise": True,
    "data.devices": 2,
    "model.missing_values": "drop",
    "local.schedule": "cosine_decay",
}

TABLE = {
    "data.source": "sites",
    "data.label_column": "ill",
    "data.features": ["age", "dose", "grade", "ward"],
    "data.group_column": "none",
}
# Fewer slots than devices, so that the keys about turns have something to change.
RUN = {
    "method.name": "nowait_ssp",
    "model.name": "linear",
    "local.batch_size": 4,
    "fleet.slowest_step_seconds": 0.01,
    "fleet.spread": 5,
    "fleet.concurrency": 3,
    "stop.time": 1.0,
}
ON_TABLE = TABLE | RUN
WITH_MOMENTUM = ON_TABLE | {"local.optimizer_options": {"momentum": 0.5}}  # a state for local.keep_state to keep
_ON_ARRAYS = RUN | {"data.source": "pictures.npz", "data.devices": 4}
_ON_TEXT = RUN | {"data.source": "rhyme.txt", "data.max_tokens": 8, "data.devices": 4}
_TRANSFORMER = _ON_TEXT | {"model.name": "transformer", "model.depth": 1, "model.width": 16}
_PRIVATE = {"privacy.level": "example", "privacy.epsilon": 8.0}
_ADD_ONS = {
    "compression.upload": "topk",
    "compression.download": "eden",
    "faults.devices": 1,
    "fleet.distribution": "two_tier",
    "local.schedule": "cosine_decay",
    "local.schedule_options": {"decay_steps": 20},
}
_SPARSE = {"compression.upload": "sparse", "compression.download": "sparse"}
_ARCHITECTURE = "model.hidden model.depth model.width model.heads model.norm model.options model.tuning model.lora_*"
# Each method is tried with the keys that only some methods read. The transforms, which any method can take, are tried
# on nowait_plus, on one method with rounds and on one with a buffer.
_WITH_TRANSFORMS = ("fedavg", "fedbuff")
_OF_SOME_METHODS = " ".join(f"method.{key}" for key in [*READERS, "offer_every", "allowance", "partial_work"])


class Run(NamedTuple):
    keys: dict
    changed: str  # patterns of the keys that are set to other values, one at a time
    obeyed: str = ""  # patterns of those that must have an effect here; the others may be refused


RUNS = {
    "table": Run(
        WITH_MOMENTUM,
        "*",
        """seed data.source data.test data.label_column data.device_column data.group_column data.missing
        data.features data.ignore_columns data.categories data.levels data.bins data.time_column data.task
        data.where data.test_where
        data.positive data.class_weights data.test_share data.validation_share data.standardise model.name model.loss
        model.metrics model.frozen model.trainable model.personal model.start_from fleet.availability
        fleet.distribution fleet.spread fleet.slowest_step_seconds fleet.*_mbps fleet.latency_seconds fleet.jitter
        fleet.concurrency fleet.turn local.steps local.epochs local.*batch* local.optimizer* local.learning_rate
        local.weight_decay local.clip local.keep_state local.precision compression.*load faults.devices
        privacy.secure_sum stop.time stop.updates stop.*accuracy stop.*auc stop.f1 stop.precision stop.recall
        stop.loss eval.every eval.split eval.keep eval.scores eval.tensorboard runtime.engine runtime.sites
        checkpoint.every""",
    ),
    **{
        name: Run(
            ON_TABLE | {"method.name": name} | ({"fleet.turn": 8} if name == "streaming_diloco" else {}),
            "method.*" if name in _WITH_TRANSFORMS else _OF_SOME_METHODS,
            " ".join(f"method.{key}" for key, readers in READERS.items() if name in readers),
        )
        for name in METHODS
        if name not in ("nowait_ssp", "nowait_plus")
    },
    "nowait_plus": Run(
        ON_TABLE | {"method.name": "nowait_plus"},
        "method.*",
        """method.name method.threshold method.clip method.allowance method.orthogonalise method.quorum method.whiten
        method.balance method.average method.offer_every method.*extra* method.judge* method.drift_correction
        method.steer""",
    ),
    "own_method": Run(ON_TABLE | {"method.name": f"{HERE}:own_method"}, "method.options", "*"),
    "all_at_work": Run(ON_TABLE | {"method.name": "fedavg", "fleet.concurrency": None}, "method.over_selection"),
    "deadline": Run(ON_TABLE | {"method.name": "fedavg", "method.deadline": 0.03}, "method.partial_work", "*"),
    "trimmed": Run(
        ON_TABLE | {"method.name": "fedbuff", "method.aggregator": "trimmed_mean", "method.orthogonalise": 1.0},
        "method.aggregator method.trim method.quorum",
        "method.aggregator method.trim",
    ),
    "add_ons": Run(
        ON_TABLE | _ADD_ONS, "compression.bits compression.keep faults.kind *.slow_share *.schedule_options", "*"
    ),
    "slow_links": Run(
        ON_TABLE | _SPARSE | {"fleet.latency_seconds": 0.01},
        "method.overlap method.fragments compression.bits compression.*keep compression.feedback",
        "*",
    ),
    "schedule": Run(
        ON_TABLE | {"local.schedule": "cosine_onecycle", "local.schedule_options": {"transition_steps": 20}},
        "local.schedule",
        "*",
    ),
    "patience": Run(ON_TABLE | {"eval.keep": "best"}, "stop.patience", "*"),
    "fleet": Run(TABLE | {"model.name": "linear", "stop.time": 1.0}, "fleet.table", "*"),
    "fleet_table": Run(
        TABLE
        | {"model.name": "linear", "stop.time": 1.0, "fleet.table": "fleet.csv", "fleet.availability": "online.csv"},
        "fleet.distribution fleet.s* fleet.*load_mbps fleet.latency_seconds fleet.jitter runtime.sites",
        "runtime.sites",
    ),
    "secure": Run(ON_TABLE | {"privacy.secure_sum": 2}, "privacy.secure_range", "*"),
    "private": Run(
        _ON_ARRAYS | _PRIVATE,
        "privacy.* local.micro_batch method.judge_examples",
        "privacy.epsilon privacy.delta privacy.noise privacy.steps privacy.*clip",
    ),
    "private_rounds": Run(_ON_ARRAYS | _PRIVATE | {"method.name": "fedavg"}, "privacy.l*", "privacy.level"),
    "private_table": Run(ON_TABLE | _PRIVATE | {"data.features": ["age"]}, "privacy.public", "*"),
    "quantity": Run(ON_TABLE | {"data.label_column": "dose", "data.features": ["age"]}, "stop.r2", "*"),
    "survival": Run(ON_TABLE | {"data.time_column": "days"}, "stop.c_index data.class_weights", "stop.c_index"),
    "own_metric": Run(ON_TABLE | {"model.metrics": [f"{HERE}:own_loss"]}, "stop.metrics", "*"),
    "derived": Run(ON_TABLE | {"data.features": []}, "data.derive", "*"),
    "no_header": Run(ON_TABLE | {"data.source": "no_header", "data.columns": COLUMNS}, "data.columns", "*"),
    "other_units": Run(ON_TABLE | {"data.source": "other_units"}, "data.accept_differences", "*"),
    "test_part": Run(ON_TABLE | {"data.test": "held_out.csv"}, "data.test_share"),
    "one_table": Run(ON_TABLE | {"data.source": "held_out.csv", "data.devices": 4}, "data.devices runtime.sites"),
    "arrays": Run(_ON_ARRAYS, "data.* runtime.sites", "data.devices data.partition data.pixels data.pool data.augment"),
    "named_arrays": Run(
        RUN | {"data.source": "named.npz"}, "data.dev* data.partition data.group_column *.sites", "runtime.sites"
    ),
    "dirichlet": Run(_ON_ARRAYS | {"data.partition": "dirichlet"}, "data.alpha data.labels_per_device", "data.alpha"),
    "few_labels": Run(_ON_ARRAYS | {"data.partition": "labels"}, "data.alpha data.labels_per_device", "data.labels*"),
    "images": Run(_ON_ARRAYS | {"data.source": "images"}, "data.*", "data.image_size"),
    "text": Run(
        _TRANSFORMER,
        f"data.* model.rematerialise {_ARCHITECTURE}",
        "data.max_* data.tokenizer model.rematerialise model.depth model.width model.heads",
    ),
    "documents": Run(
        _TRANSFORMER | {"data.source": "documents.jsonl", "data.devices": None, "data.task": "next_token"},
        "data.label_column data.device_column data.text_column runtime.sites",
        "data.text_column data.device_column runtime.sites",
    ),
    "tokens": Run(_TRANSFORMER | {"data.source": "tokens.bin"}, "data.*"),
    "wide_tokens": Run(_TRANSFORMER | {"data.source": "wide_tokens.bin"}, "data.token_type", "*"),
    "pretrained": Run(
        _ON_TEXT | {"model.name": "mlp", "model.pretrained": "./qwen2"},
        f"model.name model.pretrained {_ARCHITECTURE}",
        "model.pretrained model.tuning model.lora_*",
    ),
    "mlp": Run(_ON_ARRAYS | {"model.name": "mlp", "model.hidden": [2]}, _ARCHITECTURE, "model.hidden"),
    "resnet": Run(
        _ON_ARRAYS | {"model.name": "resnet", "model.depth": 8, "model.width": 2}, "*.norm *.heads", "model.norm"
    ),
    "vit": Run(_ON_ARRAYS | {"model.name": "vit", "model.depth": 1, "model.width": 16}, _ARCHITECTURE),
    "own_model": Run(_ON_ARRAYS | {"model.name": f"{HERE}:OwnModel"}, _ARCHITECTURE, "model.options"),
}


class OwnModel(nn.Module):
    outputs: int
    use_bias: bool = True

    @nn.compact
    def __call__(self, x):
        return nn.Dense(self.outputs, use_bias=self.use_bias)(x.reshape(len(x), -1))


def own_loss(outputs, labels):
    return (outputs[:, 1] - labels) ** 2


def own_method(config):
    return fs.get_method("ssp", config.model_copy(update=config.options))


def site_table(seed, rows=90):
    rng = np.random.default_rng(seed)
    age = rng.integers(30, 60, rows).astype(float)
    table = pd.DataFrame(
        {
            "age": age,
            "dose": (age / 10 + rng.normal(size=rows)).round(2),
            "grade": rng.integers(1, 4, rows),
            "ward": rng.choice(["heart", "lung", "skin"], rows),
            "ill": (age + rng.normal(0, 9, rows) > 45).astype(int),
            "died": rng.integers(2, size=rows),
            "days": rng.exponential(300, rows).round(1),
            "family": 1000 * seed + np.arange(rows) // 2,
            "region": rng.choice(["coast", "hills", "plain"], rows),
        }
    )
    table.loc[::9, "age"] = np.nan
    return table[COLUMNS]


def write_inputs():
    """Write the files that the values above name, in the working folder."""
    for folder in ("sites", "other_sites", "no_header", "other_units"):
        Path(folder).mkdir()
    for number, site in enumerate(SITES):
        table = site_table(number)
        table.to_csv(f"sites/{site}.csv", index=False)
        table.to_csv(f"no_header/{site}.csv", index=False, header=False)
        table.assign(dose=table.dose * (1 if number else 1000)).to_csv(f"other_units/{site}.csv", index=False)
        site_table(10 + number).to_csv(f"other_sites/{site}.csv", index=False)
    site_table(20).to_csv("held_out.csv", index=False)
    speeds = pd.DataFrame({"device": SITES, "step_seconds": [0.002, 0.003, 0.007, 0.011]})
    speeds.to_csv("fleet.csv", index=False)
    pd.DataFrame({"device": ["east"], "online_from": [0.3], "online_until": [0.6]}).to_csv("online.csv", index=False)

    rng = np.random.default_rng(0)
    pictures = {"x": rng.integers(256, size=(80, 8, 8, 1), dtype=np.uint8), "y": np.arange(80) % 2}
    np.savez("pictures.npz", **pictures)
    np.savez("named.npz", **pictures, device=np.repeat(SITES, 20), group=np.arange(80) // 2)
    write_images("images")
    Path("rhyme.txt").write_text(RHYME * 20, encoding="utf-8")
    write_tokens("tokens.bin", rng.integers(1, 30, 400))
    write_tokens("wide_tokens.bin", rng.integers(1, 30, 400), "uint32")
    documents = [
        {"text": RHYME * 2, "note": RHYME[::-1] * 2, "device": SITES[number % 4], "region": f"r{number % 3}"}
        for number in range(12)
    ]
    Path("documents.jsonl").write_text("".join(json.dumps(line) + "\n" for line in documents), encoding="utf-8")
    with tarfile.open(ROOT / "tests/fixtures/published.tar.xz") as archive:
        archive.extractall(filter="data")
    fit = TABLE | {"method.name": "newton", "model.missing_values": "mark"}
    with mock.patch("fedjax_ssp.analysis.regression.write_run_report"):
        fs.train(config=fs.load_config(None, fit), out="earlier_run")
