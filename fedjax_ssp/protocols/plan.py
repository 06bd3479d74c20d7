"""Reads a protocol's plan, and checks all of it before any analysis runs."""

import datetime
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel, ConfigDict, ValidationError

from fedjax_ssp.analysis import settings
from fedjax_ssp.analysis.settings.common import accepted_by
from fedjax_ssp.config import EXACT_FIT, KEYS, Config, flatten, given_keys, read_toml, with_keys
from fedjax_ssp.config.problems import describe
from fedjax_ssp.config.protocol import MAX_ANALYSES, AnalysisName, Heading
from fedjax_ssp.config.whole import anchor_paths, merge, validate
from fedjax_ssp.disclosure.studies import DESCRIBE, EVALUATE, REGRESSION
from fedjax_ssp.disclosure.study_names import StudyName
from fedjax_ssp.errors import InputError, RunError, suggest
from fedjax_ssp.inputs.paths import local_path
from fedjax_ssp.inputs.text import printable
from fedjax_ssp.models.trained import TrainedModel
from fedjax_ssp.protocols.variables import without_unused_variables
from fedjax_ssp.storage.saved_model import load_model

_KINDS: dict[str, StudyName] = {
    "describe": DESCRIBE.name,
    "regression": REGRESSION.name,
    "newton": REGRESSION.name,
    "evaluate": EVALUATE.name,
}
# Besides those that `evaluate` accepts anywhere, these shared keys say how to read the rows that it scores.
_FOR_SCORED_ROWS = ("data.device_column", "data.ignore_columns", "data.accept_differences")


class _Entry(BaseModel):
    """The fields of an `[[analysis]]` that are no config keys."""

    model_config = ConfigDict(strict=True)

    name: AnalysisName
    kind: str
    of: str | None = None
    run: str | None = None


class PlannedAnalysis(NamedTuple):
    """One analysis of a plan."""

    name: str
    kind: StudyName
    keys: dict[str, Any]  # the shared ones that apply, and its own
    config: Config  # with its defaults filled in, as it is offered to the sites
    source: str | None = None  # the table of a rehearsal
    of: str | None = None  # the earlier analysis whose model is evaluated
    run: Path | None = None  # or else the run folder with that model
    model: TrainedModel | None = None  # of that run folder


class Plan(NamedTuple):
    heading: Heading
    analyses: list[PlannedAnalysis]
    is_served: bool


def read_plan(path: Path, is_served: bool) -> Plan:
    """Return the plan in a TOML file, or raise an `InputError` that names the first mistake and its analysis."""
    shared = read_toml(path)
    entries = shared.pop("analysis", None)
    with naming(str(path)):
        heading = _heading({name: shared.pop(name) for name in Heading.model_fields if name in shared})
        if not (isinstance(entries, list) and entries and all(isinstance(entry, dict) for entry in entries)):
            raise InputError("has no analyses. Begin each with the line [[analysis]], in double brackets.")
        if len(entries) > MAX_ANALYSES:
            raise InputError(f"has {len(entries)} analyses, but a protocol takes up to {MAX_ANALYSES}")
        shared = given_keys(validate(shared))
    analyses: dict[str, PlannedAnalysis] = {}
    for number, fields in enumerate(entries, 1):
        with naming(f"{path}, analysis {printable(str(fields.get('name', number))[:80])}"):
            entry = _checked(_Entry, fields)
            if entry.name.casefold() in map(str.casefold, analyses):
                raise InputError("name: an earlier analysis has it too")
            own = flatten({key: value for key, value in fields.items() if key not in _Entry.model_fields})
            analyses[entry.name] = _planned(entry, shared, anchor_paths(own, path.parent), analyses, path, is_served)
    obeyed = {key for analysis in analyses.values() for key in (*analysis.keys, *accepted_by(analysis.kind))}
    if idle := [key for key in shared if key not in obeyed and not KEYS[key].simulated]:
        raise InputError(f"{path}: {idle[0]}: no analysis of this plan obeys it")
    return Plan(heading, without_unused_variables(list(analyses.values()), shared), is_served)


@contextmanager
def naming(place: str) -> Iterator[None]:
    """Begin the message of any error with the place where it arose."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}") from error
    except RunError as error:
        raise RunError(f"{place}: {error}") from error


def _heading(fields: dict[str, Any]) -> Heading:
    if "expires" in fields and type(fields["expires"]) not in (datetime.date, str):
        raise InputError("expires: should be a date, such as 2030-12-31")
    return _checked(Heading, fields)


def _checked(record: Any, fields: Mapping[str, Any]) -> Any:
    try:
        return record.model_validate(fields)
    except ValidationError as error:
        problem = error.errors()[0]
        if problem["type"] == "missing":
            raise InputError(
                f"{problem['loc'][0]}: is needed. Its line must come before any further [table]."
            ) from None
        raise InputError(describe(problem, record.model_fields)) from None


def _planned(
    entry: _Entry,
    shared: dict[str, Any],
    own: dict[str, Any],
    earlier: Mapping[str, PlannedAnalysis],
    path: Path,
    is_served: bool,
) -> PlannedAnalysis:
    if entry.kind == "train":
        raise InputError(
            "kind: a protocol does not train networks. Run that with train or serve, and evaluate it here."
        )
    if entry.kind not in _KINDS:
        raise InputError(f"kind: should be describe, regression or evaluate.{suggest(entry.kind, _KINDS)}")
    kind = _KINDS[entry.kind]
    if kind != EVALUATE.name and (entry.of or entry.run):
        raise InputError(f"{'of' if entry.of else 'run'}: names the model to score, so it is for kind = evaluate")
    keys = _joined(shared, own)
    source = keys.get("data.source")
    if not (is_served or source):
        raise InputError("data.source: a rehearsal needs a table. To ask the sites, add --keys and --listen.")
    if keys.get("runtime.engine", "simulator") != "simulator":
        raise InputError("runtime.engine: a protocol runs on local files or, with --keys and --listen, at the sites")
    if is_served:
        keys = {key: value for key, value in keys.items() if not KEYS[key].simulated}
    if kind == EVALUATE.name:
        return _planned_evaluation(entry, keys, own, earlier, path, is_served)._replace(source=source)
    if kind == DESCRIBE.name:
        if idle := [key for key in own if key not in accepted_by(kind)]:
            raise InputError(f"{idle[0]}: describe does not obey it")
        config = settings.for_description(validate(keys))
        keys = {key: value for key, value in keys.items() if key in accepted_by(kind)}
        return PlannedAnalysis(entry.name, kind, keys, _placed(config, is_served), source)
    if "data.by" in own:
        raise InputError("data.by: a regression does not obey it. Choose a subgroup with data.where.")
    if keys.setdefault("method.name", EXACT_FIT) != EXACT_FIT:
        raise InputError(f"method.name: a protocol's regression is fitted exactly, by {EXACT_FIT}")
    config = settings.for_newton(_placed(validate(keys), is_served))
    return PlannedAnalysis(entry.name, kind, keys, config, source)


def _placed(config: Config, is_served: bool) -> Config:
    if not is_served:
        return config
    from fedjax_ssp.sites.coordinator.session import for_real_sites  # a rehearsal needs no extra

    return for_real_sites(config)


def _joined(shared: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    """Lay an analysis's keys over the shared ones. Its own criteria narrow the shared cohort."""
    if "model.formula" in own:  # which names its own terms and outcome; shared classes belong to the shared label
        replaced = ["data.features"] if "data.positive" in shared else ["data.features", "data.label_column"]
        shared = {key: value for key, value in shared.items() if key not in replaced}
    keys = given_keys(validate(merge(shared, own)))
    if "data.where" in own:
        keys["data.where"] = list(dict.fromkeys([*shared.get("data.where", []), *keys["data.where"]]))
    return keys


def _planned_evaluation(
    entry: _Entry,
    keys: dict[str, Any],
    own: dict[str, Any],
    earlier: Mapping[str, PlannedAnalysis],
    path: Path,
    is_served: bool,
) -> PlannedAnalysis:
    if bool(entry.of) == bool(entry.run):
        raise InputError("name its model, with either of = an earlier regression's name, or run = a run folder")
    taken = {*own, *accepted_by(EVALUATE.name), *_FOR_SCORED_ROWS} - {"data.source"}
    run, model = None, None
    if entry.run:
        run = local_path(entry.run, "run", path.parent)
        model = load_model(run)
        if not model._encoding.tabular.columns:
            raise InputError("run: a protocol scores models of tables")
        keys = {key: value for key, value in keys.items() if key in taken or KEYS[key].kept_for_new_rows}
        config = settings.for_validation(model, keys)
    else:
        regressions = {name: analysis for name, analysis in earlier.items() if analysis.kind == REGRESSION.name}
        if entry.of not in regressions:
            raise InputError(f"of: no earlier regression has this name.{suggest(str(entry.of), regressions)}")
        fitted = regressions[entry.of]
        # The model brings the keys by which its rows were read.
        keys = {key: value for key, value in keys.items() if key in taken}
        keys = {key: value for key, value in keys.items() if key in own or not KEYS[key].kept_for_new_rows}
        keys = merge({key: value for key, value in fitted.keys.items() if key in keys}, keys)
        columns = {key: flatten(fitted.config)[key] for key in ("data.features", "data.categories")}
        config = with_keys(settings.for_planned_validation(fitted.config, keys), columns)
    return PlannedAnalysis(
        entry.name, EVALUATE.name, keys, _placed(config, is_served), of=entry.of, run=run, model=model
    )
