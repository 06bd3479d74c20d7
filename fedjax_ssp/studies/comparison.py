"""Runs a comparison: checks everything, tunes each method, then trains it on each reported seed."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax

from fedjax_ssp.api import Progress, run
from fedjax_ssp.cache import Cache
from fedjax_ssp.config import Config, given_keys, to_toml, with_keys
from fedjax_ssp.data.dataset import Dataset
from fedjax_ssp.data.sources.frames import Frames
from fedjax_ssp.data.sources.load import find_data
from fedjax_ssp.errors import InputError, RunError
from fedjax_ssp.net import ray_cluster
from fedjax_ssp.report.columns import log_columns
from fedjax_ssp.schedule.events import NANOSECONDS
from fedjax_ssp.setup.defaults import with_method_defaults
from fedjax_ssp.setup.experiment import Experiment, prepare
from fedjax_ssp.setup.fitting import Earlier
from fedjax_ssp.setup.idle_keys import refuse_keys
from fedjax_ssp.setup.manifest import describe
from fedjax_ssp.setup.objective import require_score
from fedjax_ssp.setup.user_code import UserCode
from fedjax_ssp.setup.validation import with_validation
from fedjax_ssp.storage import identity
from fedjax_ssp.storage.folder import FORMAT_VERSION, RunFolder, locked, refuse_links, write_atomically, write_json
from fedjax_ssp.studies import references, spaces
from fedjax_ssp.studies.entrants import Entrant, any_method, find_entrants, race_goal, race_score
from fedjax_ssp.studies.idle_keys import refuse_idle_in_comparison, without_idle_keys
from fedjax_ssp.studies.page import write_report
from fedjax_ssp.studies.standings import MANIFEST, Standings
from fedjax_ssp.studies.tuning import Tuner
from fedjax_ssp.studies.verdict import ranking

BEST = "best.toml"
_DEFAULT_SLOWEST_JOBS = 50
_log = logging.getLogger(__name__)


def compare(
    config: Config,
    data: Dataset | Frames | None,
    own: UserCode,
    labels: Sequence[str] | None,
    seeds: Sequence[int],
    out: Path,
    progress: Progress | None = None,
) -> Standings:
    if config.runtime.engine == "ray":
        ray_cluster.share_accelerators()
    return _Comparison(config, data, own, labels or _default_labels(config, out), seeds, out).run(progress)


def _default_labels(config: Config, out: Path) -> Sequence[str]:
    if "compare.methods" in given_keys(config):
        return config.compare.methods
    if config.compare.built_in_search:
        return spaces.ENTRANTS
    began_with_plain = (out / "nowait_ssp").is_dir() and not (out / "nowait_plus").is_dir()  # and keeps its method
    return ["nowait_ssp" if began_with_plain and one == "nowait_plus" else one for one in config.compare.methods]


def with_tuning(config: Config, trials: int | None) -> Config:
    return config if trials is None else with_keys(config, {"compare.trials": trials, "compare.built_in_search": True})


class _Comparison:
    def __init__(
        self, config: Config, data: Any, own: UserCode, labels: Sequence[str], seeds: Sequence[int], out: Path
    ) -> None:
        self._compare, self._own, self._seeds, self._out = config.compare, own, seeds, out
        self._score, self._goal = race_score(config), race_goal(config)
        entrants = find_entrants(config, labels)
        _check(config, entrants, seeds, out)
        self._first_run = first = _first_run(out)
        self._dataset, self._reuse = find_data(data, config, first["encoding"] if first else None), Cache()
        self._entrants = find_entrants(self._on_equal_terms(config, entrants), labels)
        earlier = {entrant.label: self._earlier(entrant, seeds[0]) for entrant in entrants}
        refuse_idle_in_comparison(config, entrants, own, earlier)
        if own.optimizer is not None and not callable(own.optimizer):  # it has its own rate
            self._entrants = [entrant.without_built_in("local.learning_rate") for entrant in self._entrants]
        self._tuners = {
            entrant.label: Tuner(
                entrant, config.compare, self._goal, self._prepare, out / entrant.folder_name / "tuning.json"
            )
            for entrant in self._entrants
            if entrant.search
        }
        for entrant in self._entrants:
            self._refuse_changes(entrant)
        self._done, self._total = 0, len(self._tuners) * config.compare.trials + len(entrants) * len(seeds)

    def run(self, progress: Progress | None) -> Standings:
        self._progress = progress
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
        """It repeats the winner's first run. A span that is "auto" stays so, to suit another fleet too."""
        (self._out / BEST).unlink(missing_ok=True)
        for label in ranking(standings)[:1]:
            place = standings.labels.index(label)
            config = self._entrants[place].configured(standings.manifest["methods"][place]["tuned"])
            config = with_method_defaults(config, self._own, self._earlier(self._entrants[place], self._seeds[0]))
            write_atomically(self._out / BEST, to_toml(without_idle_keys(config, self._own), self._from_python))

    def _prepare(self, config: Config, earlier: Earlier = None) -> Experiment:
        return prepare(config, self._dataset, self._own, self._reuse, earlier)

    def _prepare_seed(self, entrant: Entrant, tuned: dict[str, Any], seed: int) -> Experiment:
        config, earlier = with_keys(entrant.configured(tuned), {"seed": seed}), self._earlier(entrant, seed)
        if not entrant.reference:  # so that train takes the run's config.toml
            config = without_idle_keys(config, self._own, earlier)
        return self._prepare(config, earlier)

    def _earlier(self, entrant: Entrant, seed: int) -> Earlier:
        """A new seed of an entrant that began under another format is run on that entrant's terms."""
        runs = [self._folder(entrant, seed), *sorted((self._out / entrant.folder_name).glob("seed-*"))]
        return next(filter(None, (RunFolder(folder).earlier_run() for folder in runs)), None)

    def _on_equal_terms(self, config: Config, entrants: Sequence[Entrant]) -> Config:
        """One validation set, one grid and one stop for all, where the defaults would depend on the method."""
        keys: dict[str, Any] = {"seed": self._seeds[0]}
        is_needed = any(one.search or UserCode().pace(one.config).needs_validation_set for one in entrants)
        if is_needed and config.data.validation_share == 0:
            raise InputError("data.validation_share: must be above 0 to tune, or to judge on the server")
        keeping = with_keys(config, {"eval.keep": self._keep(config, entrants)})
        held_out = with_validation(keeping, self._dataset.is_table, is_needed)
        keys |= {"eval.keep": held_out.eval.keep, "data.validation_share": held_out.data.validation_share}
        plain = self._prepare(with_keys(config, keys | any_method(config)))
        refuse_keys(config, plain.federation.idle_data_keys, self._first_run)
        self._from_python = plain.from_python()
        objective = plain.task.objective
        log_columns(objective.encoding)
        if config.compare.target or config.compare.score:
            require_score(objective, self._score, "compare.score" if config.compare.score else "compare.target")
            if self._score not in objective.columns:
                keys["eval.scores"] = [*config.eval.scores, self._score]
        keys["eval.every"] = plain.config.eval.every
        if config.stop.time is None and config.stop.updates is None:
            jobs = _DEFAULT_SLOWEST_JOBS * (20 if config.stop.goals() else 1)
            keys["stop.time"] = jobs * plain.workload.slowest_job() / NANOSECONDS
        return with_keys(config, keys)

    def _keep(self, config: Config, entrants: Sequence[Entrant]) -> str:
        """If one entrant saves its best model, all do."""
        if "eval.keep" in given_keys(config):
            return config.eval.keep
        if self._first_run:
            return self._first_run["keys"].get("eval.keep", "last")
        wanted = (with_method_defaults(entrant.config, self._own, None).eval.keep for entrant in entrants)
        return "auto" if "auto" in wanted else "last"

    def _folder(self, entrant: Entrant, seed: int) -> Path:
        return self._out / entrant.folder_name / f"seed-{seed}"

    def _refuse_changes(self, entrant: Entrant) -> None:
        tuner, folders = self._tuners.get(entrant.label), (self._out / entrant.folder_name).glob("seed-*")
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
        tuned, warnings = {}, []
        if tuner := self._tuners.get(entrant.label):
            self._done += len(tuner.trials)
            while len(tuner.trials) < self._compare.trials:
                self._announce(f"{entrant.label}, trial {len(tuner.trials) + 1}")
                tuner.try_next()
            tuned, warnings = tuner.best(), tuner.warnings()
        for warning in warnings:
            _log.warning("%s", warning)
        for seed in self._seeds:
            self._announce(f"{entrant.label}, seed {seed}")
            experiment, folder = self._prepare_seed(entrant, tuned, seed), self._folder(entrant, seed)
            try:
                if entrant.reference:
                    references.train_and_save(entrant.reference, experiment, RunFolder(folder))
                else:
                    run(experiment, folder, report=False)
            except RunError as error:
                # A run that diverged is a result; one that could not be saved is not.
                if not RunFolder(folder).summary.exists():
                    raise
                _log.warning("%s, seed %d: %s", entrant.label, seed, error)
        names = {"label": entrant.label, "folder": entrant.folder_name, "reference": entrant.reference}
        return names | {"tuned": tuned, "warnings": warnings}

    def _announce(self, activity: str) -> None:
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


def _first_run(out: Path) -> Earlier:
    """Of a comparison that is being continued, so that all its runs read and split the data alike."""
    return next(filter(None, (RunFolder(folder).earlier_run() for folder in sorted(out.glob("*/seed-*")))), None)
