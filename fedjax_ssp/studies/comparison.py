"""Runs a comparison: checks the settings, tunes each method, then trains it with each reported seed.

An *entrant* is one method with its settings, and its *label* is its name in the results.
"""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import jax

from fedjax_ssp.api import Progress, Watchers, run
from fedjax_ssp.cache import Cache
from fedjax_ssp.config import Config, given_keys, to_toml, with_keys
from fedjax_ssp.data.dataset import Dataset
from fedjax_ssp.data.sources.frames import Frames
from fedjax_ssp.data.sources.load import find_data
from fedjax_ssp.errors import InputError, RunError
from fedjax_ssp.net import ray_cluster
from fedjax_ssp.report.columns import log_columns
from fedjax_ssp.run.callback import Callback, takes_model
from fedjax_ssp.schedule.events import NANOSECONDS
from fedjax_ssp.setup.default_model import with_default_model, with_model_for_data
from fedjax_ssp.setup.defaults import with_method_defaults
from fedjax_ssp.setup.experiment import Experiment, prepare
from fedjax_ssp.setup.fitting import Earlier
from fedjax_ssp.setup.idle_keys import refuse_keys
from fedjax_ssp.setup.manifest import describe
from fedjax_ssp.setup.objective import require_score
from fedjax_ssp.setup.trainer_keys import for_simulated_trainers, keys_for_trainers
from fedjax_ssp.setup.trainers import require_metric
from fedjax_ssp.setup.user_code import UserCode
from fedjax_ssp.setup.validation import with_validation
from fedjax_ssp.storage import identity
from fedjax_ssp.storage.folder import FORMAT_VERSION, RunFolder, locked, refuse_links, write_atomically, write_json
from fedjax_ssp.storage.in_buckets import publish_or_warn
from fedjax_ssp.studies import references, spaces
from fedjax_ssp.studies.entrants import Entrant, any_method, find_entrants, race_goal, race_score
from fedjax_ssp.studies.idle_keys import refuse_idle_in_comparison, without_idle_keys
from fedjax_ssp.studies.page import write_report
from fedjax_ssp.studies.python_methods import Definitions
from fedjax_ssp.studies.standings import MANIFEST, Standings, labelled
from fedjax_ssp.studies.tuning import Tuner
from fedjax_ssp.studies.verdict import ranking

BEST = "best.toml"
_DEFAULT_SLOWEST_JOBS = 50
_log = logging.getLogger(__name__)


def compare(
    config: Config,
    data: Dataset | Frames | None,
    user_code: UserCode,
    labels: Sequence[str] | None,
    seeds: Sequence[int],
    out: Path,
    progress: Progress | None = None,
    callback: Callback | None = None,
    definitions: Definitions | None = None,
) -> Standings:
    """Run the comparison in the folder `out`, or continue it, and return its results."""
    if config.model.trainer or user_code.trainers is not None:
        config = for_simulated_trainers(config, data, user_code)
    if config.runtime.engine == "ray":
        ray_cluster.share_accelerators()
    entrants_of = partial(find_entrants, labels=labels or _default_labels(config, out), definitions=definitions)
    return _Comparison(config, data, user_code, entrants_of, seeds, out, Watchers(progress, callback)).run()


def _default_labels(config: Config, out: Path) -> Sequence[str]:
    if "compare.methods" in given_keys(config):
        return config.compare.methods
    if config.compare.built_in_search:
        return spaces.ENTRANTS
    # A comparison that began when `nowait_ssp` was the default continues with that method.
    if (out / "nowait_ssp").is_dir() and not (out / "nowait_plus").is_dir():
        return ["nowait_ssp" if label == "nowait_plus" else label for label in config.compare.methods]
    return config.compare.methods


def with_tuning(config: Config, trials: int | None) -> Config:
    """Return the config with the keys that `--tune` sets."""
    return config if trials is None else with_keys(config, {"compare.trials": trials, "compare.built_in_search": True})


class _Comparison:
    """One comparison. The constructor makes every check, so that a refusal comes before any training."""

    def __init__(
        self,
        config: Config,
        data: Any,
        user_code: UserCode,
        entrants_of: Callable[[Config], list[Entrant]],
        seeds: Sequence[int],
        out: Path,
        watchers: Watchers,
    ) -> None:
        self._settings = config.compare
        self._user_code = user_code
        self._seeds = seeds
        self._out = out
        self._score = race_score(config)
        self._goal = race_goal(config)
        self._progress, self._callback = watchers
        entrants = entrants_of(config)
        _check(config, entrants, seeds, out)
        _check_callback(watchers.callback, entrants)
        if config.model.trainer:
            _check_for_trainers(entrants, user_code)
        self._first_run = first = _first_run(out)
        self._dataset = None if config.model.trainer else find_data(data, config, first["encoding"] if first else None)
        self._is_table = bool(self._dataset and self._dataset.is_table)
        self._cache = Cache()
        self._entrants = entrants_of(self._on_equal_terms(config, entrants))
        earlier = {entrant.label: self._earlier_manifest(entrant, seeds[0]) for entrant in entrants}
        refuse_idle_in_comparison(config, entrants, user_code, earlier)
        if user_code.optimizer is not None and not callable(user_code.optimizer):  # it has its own rate
            self._entrants = [entrant.without_built_in("local.learning_rate") for entrant in self._entrants]
        self._tuners = {
            entrant.label: Tuner(
                entrant,
                config.compare,
                self._goal,
                partial(self._prepare, entrant),
                out / entrant.folder_name / "tuning.json",
            )
            for entrant in self._entrants
            if entrant.search
        }
        for entrant in self._entrants:
            self._refuse_changes(entrant)
        self._done = 0
        self._total = len(self._tuners) * config.compare.trials + len(entrants) * len(seeds)

    def run(self) -> Standings:
        with locked(self._out):
            methods = [self._run_entrant(entrant) for entrant in self._entrants]
            manifest = {
                "format_version": FORMAT_VERSION,
                "score": self._score,
                "target": self._goal and self._goal.value,
                "seeds": list(self._seeds),
                "methods": methods,
            }
            write_json(self._out / MANIFEST, manifest)
            standings = Standings.read(self._out)
            standings.write_csv()
            self._write_best(standings)
            write_report(standings)
        return standings

    def _write_best(self, standings: Standings) -> None:
        """Write the config of the winner's first run. Keys that are "auto" stay so, to suit another fleet too."""
        (self._out / BEST).unlink(missing_ok=True)
        ranked = ranking(standings)
        if not ranked:
            return
        index = standings.labels.index(ranked[0])
        winner = self._entrants[index]
        config = winner.configured(standings.manifest["methods"][index]["tuned"])
        user_code = winner.code(self._user_code)
        as_given, config = (
            config,
            with_method_defaults(config, user_code, self._earlier_manifest(winner, self._seeds[0])),
        )
        if self._described:
            config = with_keys(config, keys_for_trainers(as_given, config, user_code, self._described))
        from_python = [*self._from_python, "method"] if winner.method else self._from_python
        write_atomically(self._out / BEST, to_toml(without_idle_keys(config, user_code), from_python))

    def _prepare(self, entrant: Entrant, config: Config, earlier: Earlier) -> Experiment:
        return prepare(config, self._dataset, entrant.code(self._user_code), self._cache, earlier)

    def _prepare_seed(self, entrant: Entrant, tuned: dict[str, Any], seed: int) -> Experiment:
        config = with_keys(entrant.configured(tuned), {"seed": seed})
        earlier = self._earlier_manifest(entrant, seed)
        if not entrant.reference:  # `train` must accept the run's config.toml, and it refuses keys that have no effect
            config = without_idle_keys(config, entrant.code(self._user_code), earlier)
        return self._prepare(entrant, config, earlier)

    def _earlier_manifest(self, entrant: Entrant, seed: int) -> Earlier:
        """Return the manifest of this seed's run, or else of another seed's, so that all follow the same rules."""
        runs = [self._folder(entrant, seed), *sorted((self._out / entrant.folder_name).glob("seed-*"))]
        return next(filter(None, (RunFolder(folder).earlier_run() for folder in runs)), None)

    def _on_equal_terms(self, config: Config, entrants: Sequence[Entrant]) -> Config:
        """Return the config with one model, validation split, evaluation interval and stop for all methods."""
        keys: dict[str, Any] = {"seed": self._seeds[0]}
        configs = (
            with_default_model(entrant.config, entrant.code(self._user_code), self._first_run) for entrant in entrants
        )
        if any(with_model_for_data(one, self._is_table).model.name == "table" for one in configs):
            keys["model.name"] = "table"
        needs_validation = any(
            entrant.search or entrant.code(self._user_code).pace(entrant.config).needs_validation_set
            for entrant in entrants
        )
        if needs_validation and config.data.validation_share == 0:
            raise InputError("data.validation_share: must be above 0 to tune, or to judge on the server")
        keeping = with_keys(config, {"eval.keep": self._eval_keep(config, entrants)})
        validated = with_validation(keeping, self._is_table, needs_validation)
        keys |= {"eval.keep": validated.eval.keep, "data.validation_share": validated.data.validation_share}
        plain = prepare(with_keys(config, keys | any_method(config)), self._dataset, self._user_code, self._cache)
        refuse_keys(config, plain.federation.idle_data_keys, self._first_run)
        self._from_python = plain.from_python()
        self._described = plain.trainers.described if plain.trainers else None
        objective = plain.task.objective
        log_columns(objective.encoding)
        if plain.trainers and (config.compare.target or config.compare.score):
            key = "compare.score" if config.compare.score else "compare.target"
            require_metric(self._score, plain.trainers.metrics, key)
        elif config.compare.target or config.compare.score:
            require_score(objective, self._score, "compare.score" if config.compare.score else "compare.target")
            if self._score not in objective.columns:
                keys["eval.scores"] = [*config.eval.scores, self._score]
        keys["eval.every"] = plain.config.eval.every
        if config.stop.time is None and config.stop.updates is None:
            jobs = _DEFAULT_SLOWEST_JOBS * (20 if config.stop.goals() else 1)
            keys["stop.time"] = jobs * plain.workload.slowest_job() / NANOSECONDS
        return with_keys(config, keys)

    def _eval_keep(self, config: Config, entrants: Sequence[Entrant]) -> str:
        """Return `eval.keep` for all entrants. If any would save its best model, all do."""
        if "eval.keep" in given_keys(config):
            return config.eval.keep
        if self._first_run:
            return self._first_run["keys"].get("eval.keep", "last")
        wanted = (
            with_method_defaults(entrant.config, entrant.code(self._user_code), None).eval.keep for entrant in entrants
        )
        return "auto" if "auto" in wanted else "last"

    def _folder(self, entrant: Entrant, seed: int) -> Path:
        return self._out / entrant.folder_name / f"seed-{seed}"

    def _refuse_changes(self, entrant: Entrant) -> None:
        """Raise `InputError` if the entrant's runs in the folder were made with other settings."""
        tuner = self._tuners.get(entrant.label)
        folders = (self._out / entrant.folder_name).glob("seed-*")
        if tuner and not tuner.finished:
            if any(folders):
                raise InputError(f"compare.trials: {entrant.label} has its runs in {self._out}. Choose another --out.")
            return
        tuned = tuner.best() if tuner else {}
        for seed in self._seeds:
            folder = RunFolder(self._folder(entrant, seed))
            if seed == self._seeds[0] or folder.path.exists():
                experiment = self._prepare_seed(entrant, tuned, seed)
                if entrant.reference:
                    references.check(entrant.reference, experiment, folder)
                else:
                    identity.refuse_changes(folder, describe(experiment))

    def _run_entrant(self, entrant: Entrant) -> dict[str, Any]:
        """Tune the entrant, train it with each seed, and return its entry in the comparison's manifest."""
        tuned = {}
        warnings = []
        if tuner := self._tuners.get(entrant.label):
            self._done += len(tuner.trials)
            while len(tuner.trials) < self._settings.trials:
                self._report_progress(f"{entrant.label}, trial {len(tuner.trials) + 1}")
                tuner.try_next()
                publish_or_warn(self._out)
            tuned, warnings = tuner.best(), tuner.warnings()
        for warning in warnings:
            _log.warning("%s", warning)
        for seed in self._seeds:
            self._report_progress(f"{entrant.label}, seed {seed}")
            experiment = self._prepare_seed(entrant, tuned, seed)
            folder = self._folder(entrant, seed)
            callback = self._callback and _labelling(self._callback, entrant.label, seed)
            try:
                if entrant.reference:
                    references.train_and_save(entrant.reference, experiment, RunFolder(folder), callback)
                else:
                    run(experiment, folder, Watchers(callback=callback), report=False)
            except RunError as error:
                # A run that diverged is a result; one that could not be saved is not.
                if not RunFolder(folder).summary.exists():
                    raise
                _log.warning("%s, seed %d: %s", entrant.label, seed, error)
            publish_or_warn(self._out)
        names = {"label": entrant.label, "folder": entrant.folder_name, "reference": entrant.reference}
        return names | {"tuned": tuned, "warnings": warnings}

    def _report_progress(self, activity: str) -> None:
        if self._progress:
            self._progress(self._done / self._total, {"activity": activity})
        self._done += 1


def _check(config: Config, entrants: Sequence[Entrant], seeds: Sequence[int], out: Path) -> None:
    if not entrants:
        raise InputError("compare.methods: name at least one method")
    if jax.process_count() > 1:
        raise InputError("compare runs in one process; give each host a comparison of its own")
    if not seeds:
        raise InputError("seeds: give at least one")
    if len(set(seeds)) < len(seeds):
        raise InputError("--seeds: a seed is given twice")
    for seed in seeds:
        with_keys(config, {"seed": seed})
    if any(entrant.search for entrant in entrants):
        if not config.compare.tuning_seeds:
            raise InputError("compare.tuning_seeds: give at least one seed")
        if both := set(seeds) & set(config.compare.tuning_seeds):
            raise InputError(f"compare.tuning_seeds: {min(both)} is also a reported seed")
    refuse_links(out / entrant.folder_name for entrant in entrants)
    if RunFolder(out).manifest.exists():
        raise InputError(f"{out}: holds a single run; choose another --out")
    for name in ("comparison.csv", "by_device.csv", "report.html", BEST):
        if (out / name).exists() and not (out / MANIFEST).exists():
            raise InputError(f"{out}: holds {name} but is not a comparison; choose another --out")


def _check_for_trainers(entrants: Sequence[Entrant], user_code: UserCode) -> None:
    if isinstance(user_code.trainers, Sequence):
        raise InputError("trainers: each run needs new ones, so give compare a function that makes a device's trainer")
    for entrant in entrants:
        if entrant.reference:
            raise InputError(f"compare.methods: {entrant.label} needs the examples, which your own trainers keep")
        if entrant.search:
            raise InputError("compare.search: tuning needs a validation split, which your own trainers do not have")


def _check_callback(callback: Callback | None, entrants: Sequence[Entrant]) -> None:
    baselines = [entrant.label for entrant in entrants if entrant.reference]
    if takes_model(callback) and baselines:
        raise InputError(f"callback: takes a model, but the baseline {baselines[0]} keeps none")


def _labelling(callback: Callback, label: str, seed: int) -> Callback:
    """Return the callback of one run, whose rows say which run that is."""
    if takes_model(callback):
        return lambda row, model: callback(labelled(row, label, seed), model)
    return lambda row: callback(labelled(row, label, seed))


def _first_run(out: Path) -> Earlier:
    """Return the first run's manifest, if there is one, so that a continued comparison splits the data alike."""
    return next(filter(None, (RunFolder(folder).earlier_run() for folder in sorted(out.glob("*/seed-*")))), None)
