"""Trains one task under given keys, and keeps each run's curve as a file, so that nothing is computed twice."""

import hashlib
import json
import math
import time
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd
from data import Splits
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from tasks import Task, pretrained_model
from verdicts import Outcome

import fedjax_ssp as fs
from fedjax_ssp.api import Watchers, run
from fedjax_ssp.cache import Cache
from fedjax_ssp.setup.experiment import prepare
from fedjax_ssp.setup.user_code import UserCode
from fedjax_ssp.storage.folder import write_atomically

SEEDS = (0, 1, 2)
TUNING_SEED = 1000  # this seed and all above it are scored on validation data, and lower ones on test data


class NotRunError(Exception):
    """A result is missing, and there was to be no training."""


class Runs:
    """The runs of one task. They share their compiled programs."""

    def __init__(self, task: Task, data_folder: Path, out: Path, may_train: bool = True) -> None:
        self.task = task
        self._data_folder = data_folder
        self._out = out
        self._may_train = may_train
        self._cache = Cache(size=8)

    @cached_property
    def _splits(self) -> Splits:
        return self.task.read(self._data_folder)

    def outcome(self, keys: dict[str, Any], seed: int, again: bool = False) -> Outcome:
        """Return the result under the task's keys and these. A key that is None gets the method's default."""
        keys = {key: value for key, value in (self.task.all_keys() | keys).items() if value is not None}
        digest = hashlib.sha256(json.dumps(keys, sort_keys=True).encode()).hexdigest()[:10]
        file = self._out / self.task.name / f"{keys['method.name']}_{digest}_{seed}.json"
        if again or not file.exists():
            if not self._may_train:
                raise NotRunError
            started = time.monotonic()
            outcome = self._train(keys | {"seed": seed})
            about = {"keys": keys, "wall_seconds": round(time.monotonic() - started, 1)}
            file.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(file, json.dumps(about | {"outcome": outcome._asdict()}))
        return Outcome(**json.loads(file.read_text())["outcome"])

    def _train(self, keys: dict[str, Any]) -> Outcome:
        if self.task.is_pretrained:
            keys = keys | {"model.pretrained": str(pretrained_model(self._out.resolve()))}
        data = self._splits.for_run(on_validation=keys["seed"] >= TUNING_SEED)
        experiment = prepare(fs.load_config(None, keys), data, UserCode(self.task.module), self._cache)
        rows: list[dict[str, Any]] = []
        try:
            saved = run(experiment, None, Watchers(callback=rows.append)).summary[self.task.score]
        except fs.RunError as error:
            return self._outcome_of(rows, math.nan, str(error))
        return self._outcome_of(rows, saved, None)

    def _outcome_of(self, rows: list[dict[str, Any]], saved: float, error: str | None) -> Outcome:
        def column(name: str) -> list[float]:
            return [math.nan if row.get(name) is None else row[name] for row in rows]

        return Outcome(column("time"), column("loss"), column(self.task.score), column("learning_rate"), saved, error)

    def pooled_auc(self, on_validation: bool) -> float:
        """Return the AUC of scikit-learn's logistic regression on all of a table's training rows."""
        splits = self._splits
        x, scored = pd.get_dummies(splits.x, dtype=float), splits.scored(on_validation)
        model = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000))
        model.fit(x[splits.training], splits.y[splits.training])
        return float(roc_auc_score(splits.y[scored], model.decision_function(x[scored])))
