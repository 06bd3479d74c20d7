"""Tunes one method with Optuna, on the validation split and with seeds that the comparison does not report."""

import logging
import math
import random
import statistics
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from fedjax_ssp.api import run
from fedjax_ssp.config import CompareConfig, Config, Goal, Range, with_keys
from fedjax_ssp.errors import InputError, RunError, as_input_error
from fedjax_ssp.setup.experiment import Experiment
from fedjax_ssp.setup.fitting import Earlier
from fedjax_ssp.setup.manifest import describe
from fedjax_ssp.storage import event_log
from fedjax_ssp.storage.folder import FORMAT_VERSION, read_identity, read_json, write_json
from fedjax_ssp.storage.identity import refuse_differences
from fedjax_ssp.studies import references
from fedjax_ssp.studies.entrants import Entrant, bounds

# A trial's score is its seconds to the target. A trial that misses the target scores at least this.
_MISSED = 1e15
# A trial is cut off when it has taken this many times as long as the best one.
_PATIENCE = 2
_EDGE = 0.05  # a best value within this share of its range's end gets a warning
_KEYS_PER_TRIAL = 3  # in a built-in space, a trial changes this many keys of the best trial
# A setting that barely reaches the target may miss it on other data. So the best few run again, to a harder target.
_FINALISTS = 4
_FINAL_MARGIN = 0.01


class Tuner:
    """Tunes one entrant. Each trial is saved when it ends and depends only on earlier ones, so tuning can continue."""

    def __init__(
        self,
        entrant: Entrant,
        compare: CompareConfig,
        goal: Goal | None,
        prepare: Callable[[Config, Earlier], Experiment],
        path: Path,
    ) -> None:
        self._entrant = entrant
        self._compare = compare
        self._prepare = prepare
        self._path = path
        self._target = goal
        self._space = {key: self._distribution(key, values) for key, values in entrant.search.items()}
        saved = read_json(path) if path.exists() else None
        with as_input_error(f"{path}: damaged"):
            self._earlier = saved and read_identity(saved["identity"])
        self._identity = describe(prepare(with_keys(entrant.config, {"seed": compare.tuning_seeds[0]}), self._earlier))
        self._identity["keys"] |= {
            "compare.search": repr(entrant.search),
            "compare.target": goal and goal.value,
            "compare.score": goal.score if goal and goal.score != "accuracy" else None,
            "compare.tuning_seeds": compare.tuning_seeds,
        }
        self.trials: list[dict[str, Any]] = []
        self._winner: dict[str, Any] | None = None
        if saved:
            with as_input_error(f"{path}: damaged"):
                refuse_differences(saved["identity"], self._identity, path.parent)
                self.trials = saved["trials"]
                self._winner = saved["winner"]
        if len(self.trials) > compare.trials:
            raise InputError(f"compare.trials: {path.parent} has had {len(self.trials)} already. Choose another --out.")

    def try_next(self) -> None:
        """Run the next trial, and save it."""
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        starts = self._entrant.starts
        point = self._point(starts[len(self.trials)]) if len(self.trials) < len(starts) else self._suggested()
        values = self._values(point)
        same = next((past for past in self.trials if past["point"] == point), None)
        limit = _PATIENCE * min((trial["score"] for trial in self.trials), default=_MISSED)
        self.trials.append(
            same or {"point": point, "values": values, "score": self._score(values, self._target, limit)}
        )
        self._winner = None
        self._save()

    def _suggested(self) -> dict[str, Any]:
        """Return Optuna's next point. A built-in space has many keys, so there the point stays near the best one."""
        random_trials = 0 if self._entrant.starts else max(4, self._compare.trials // 3)
        study = optuna.create_study(
            sampler=optuna.samplers.TPESampler(seed=len(self.trials), n_startup_trials=random_trials)
        )
        for past in self.trials:
            space = {key: self._space[key] for key in past["point"]}
            study.add_trial(optuna.create_trial(params=past["point"], distributions=space, value=past["score"]))
        point = study.ask(self._space).params
        if not self._entrant.starts:
            return point
        best = study.best_params
        changes = [(key, value) for key, value in point.items() if value != best.get(key)]
        return best | dict(random.Random(len(self.trials)).sample(changes, min(_KEYS_PER_TRIAL, len(changes))))

    @property
    def finished(self) -> bool:
        return len(self.trials) == self._compare.trials and self._winner is not None

    def best(self) -> dict[str, Any]:
        """Return the winning values of the keys."""
        if self._winner is None:
            self._winner = self._run_final()
            self._save()
        return self._winner

    def _run_final(self) -> dict[str, Any]:
        """Run the best trials again to a slightly harder target, and return the values of the fastest."""
        ranked = sorted(self.trials, key=lambda trial: trial["score"])
        reached = {repr(trial["values"]): trial["values"] for trial in ranked if trial["score"] < _MISSED}
        finalists = list(reached.values())[:_FINALISTS]
        scores: list[float] = []
        if self._target is None or len(finalists) < 2:
            return ranked[0]["values"]
        score, value = self._target
        harder = value - _FINAL_MARGIN * abs(value) if score == "loss" else min(value + _FINAL_MARGIN, (value + 1) / 2)
        for values in finalists:
            # Past this, the mean over the seeds cannot win.
            limit = min(scores, default=_MISSED) * len(self._compare.tuning_seeds)
            scores.append(self._score(values, Goal(score, harder), limit))
        return finalists[scores.index(min(scores))]

    def _save(self) -> None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        found = {"trials": self.trials, "winner": self._winner}
        write_json(self._path, {"format_version": FORMAT_VERSION, "identity": self._identity, **found})

    def warnings(self) -> list[str]:
        label = self._entrant.label
        found = []
        if min(trial["score"] for trial in self.trials) >= _MISSED:
            found.append(f"{label}: no tuning trial reached the target; the nearest was taken.")
        for key, value in self.best().items():
            if self._is_at_edge(key, value):
                found.append(
                    f"{label}: the best {key}, {value:g}, is at the edge of its range; a wider one may do better."
                )
        return found

    def _is_at_edge(self, key: str, value: Any) -> bool:
        """Return whether the value is at an end of its range, beyond which the config would allow more."""
        values = self._entrant.search[key]
        if isinstance(values, Range):
            position = math.log(value / values.low) / math.log(values.high / values.low)
            low, high = position <= _EDGE, position >= 1 - _EDGE
        elif _is_ordered(values) and (not self._entrant.starts or key.startswith("local.")):
            low, high = value == min(values), value == max(values)
        else:
            return False
        return (low and value > 0 and self._allows(key, value, -1)) or (high and self._allows(key, value, 1))

    def _allows(self, key: str, value: float, direction: int) -> bool:
        """Return whether the config accepts a value beyond this one. For example, a job cannot have under one step."""
        try:
            self._entrant.configured({key: value + direction if isinstance(value, int) else value * 1.1**direction})
        except InputError:
            return False
        return True

    def _distribution(self, key: str, values: Range | list[Any]) -> BaseDistribution:
        if isinstance(values, list):
            places = range(len(values))
            return IntDistribution(0, places[-1]) if _is_ordered(values) else CategoricalDistribution(places)
        low, high = bounds(self._entrant, key, values)
        return IntDistribution(low, int(high), log=True) if isinstance(low, int) else FloatDistribution(low, high, True)

    def _point(self, values: dict[str, Any]) -> dict[str, Any]:
        options = self._entrant.search
        return {
            key: among.index(one) if isinstance(among := options[key], list) else one for key, one in values.items()
        }

    def _values(self, point: dict[str, Any]) -> dict[str, Any]:
        def value(values: Range | list[Any], at: Any) -> Any:
            return values[at] if isinstance(values, list) else float(f"{at:.3g}") if isinstance(at, float) else at

        return {key: value(self._entrant.search[key], at) for key, at in point.items()}

    def _score(self, values: dict[str, Any], target: Goal | None, time_limit: float) -> float:
        """Return the mean time to the target over the tuning seeds or, without a target, the mean final loss."""
        seeds = self._compare.tuning_seeds
        scores: list[float] = []
        config = self._entrant.configured(values)
        keys: dict[str, Any] = {"eval.split": "validation", "eval.tensorboard": False}
        if target is not None:
            keys |= {f"stop.{goal.score}": None for goal in config.stop.goals()}
            keys[f"stop.{target.score}"] = target.value
            if time_limit < _MISSED:
                keys["stop.time"] = min(max(time_limit, 1e-9), config.stop.time or math.inf)
        for seed in seeds:
            try:
                with _silencing_discarded_updates():
                    experiment = self._prepare(with_keys(config, keys | {"seed": seed}), self._earlier)
                    kind = self._entrant.reference
                    result = references.train(kind, experiment) if kind else run(experiment, None)
            except (RunError, InputError):  # diverged, or values that do not go together
                return 4 * _MISSED
            if kind and result.summary["stopped_by"] == "diverged":  # pooled and alone raise nothing
                return 4 * _MISSED
            if target is None:
                scores.append(result.summary["loss"])
            elif (shortfall := min(map(target.shortfall, result.metrics))) > 0:
                # A loss or an r2 can fall short by any amount.
                return _MISSED * (2 - len(scores) / len(seeds) + (shortfall if shortfall <= 1 else 2 - 1 / shortfall))
            else:
                scores.append(next(row["time"] for row in result.metrics if target.is_met(row)))
        mean = statistics.fmean(scores)
        return mean if math.isfinite(mean) else 4 * _MISSED


@contextmanager
def _silencing_discarded_updates() -> Iterator[None]:
    """Hide the warnings about non-finite updates, since some trials are bound to diverge."""
    log = logging.getLogger(event_log.__name__)
    was_disabled = log.disabled
    log.disabled = True
    try:
        yield
    finally:
        log.disabled = was_disabled


def _is_ordered(values: list[Any]) -> bool:
    return all(type(value) in (int, float) for value in values) and len(values) > 1
