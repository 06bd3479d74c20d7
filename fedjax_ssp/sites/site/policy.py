"""What a site accepts of a coordinator's config."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fedjax_ssp.analysis.settings import for_newton, refuse_analysis
from fedjax_ssp.analysis.settings.validation import refuse_masked_folds
from fedjax_ssp.config import KEYS, Config, DataConfig, code_references, flatten, keys_where, with_keys
from fedjax_ssp.config.formula import SITE, model_categories
from fedjax_ssp.disclosure.studies import DESCRIBE, EVALUATE, REGRESSION, STUDIES, TRAIN
from fedjax_ssp.disclosure.study_names import StudyName
from fedjax_ssp.errors import Declined
from fedjax_ssp.inputs.text import column_name, column_names
from fedjax_ssp.sites.coordinator.offer import HUB_KEYS, NOT_SENT
from fedjax_ssp.sites.messages import FinalRefusal, RefusalCode
from fedjax_ssp.sites.site.policy_file import FILE, PolicyFile

_NAMING_COLUMNS = keys_where(lambda key: key.holds == "columns")
_CODE_OPTIONS = keys_where(lambda key: key.holds == "code options")
_PATH_OR_MODULE = re.compile(r"[/\\:~]|\w\.[a-zA-Z]")


class Policy(PolicyFile):
    """A site's policy, as it is held against a coordinator's config."""

    def accept(self, text: str, kind: StudyName = "train") -> Config:
        """Return the config that the site would run, or raise `Declined`. Nothing that it names is opened."""
        if kind not in self.studies:
            raise FinalRefusal(f"this site takes part in no study of this kind, {kind}", RefusalCode.STUDY_KIND)
        config = _read_config(text)
        keys = flatten(config)
        self._require_allowed_code(config, keys)
        self._require_own_reading(config.data, kind)
        self._require_allowed_columns(config, keys)
        if (offered := config.privacy.smallest_cell) < self.smallest_cell:
            raise Declined(f"privacy.smallest_cell: is {offered}, but this site's is {self.smallest_cell}")
        if objections := self.privacy_objections(config, kind):
            raise Declined("; ".join(objections))
        if (kind == REGRESSION.name) != config.is_exact_fit:
            raise Declined(f"method.name: {config.method.name[:200]} is not for a study of the kind {kind}")
        if kind != TRAIN.name:
            refuse_analysis(config, kind)
        if config.is_exact_fit:
            config = for_newton(config)
            refuse_masked_folds(config)
        if self.data and self.data.categories and kind != EVALUATE.name:  # a model has its own
            config = with_keys(config, {"data.categories": self.data.categories})
        own_copies = {key: self._own_copy(key, keys[key]) for key in HUB_KEYS if keys[key] is not None}
        return with_keys(config, own_copies) if own_copies else config

    def unseen_expressions(self, config: Config) -> list[str]:
        """Return a study's filters, derived variables and formulas that the site's own config does not have."""
        return [expression for expression in config.expressions.shown if expression not in self.expressions]

    def privacy_objections(self, config: Config, kind: str) -> list[str]:
        """Return in what a study offers less secure aggregation or differential privacy than the site demands."""
        found = self._secure_aggregation_objection(config, kind), self._differential_privacy_objection(config, kind)
        return [objection for objection in found if objection]

    def _secure_aggregation_objection(self, config: Config, kind: str) -> str | None:
        if not self.secure_sum:
            return None
        if kind not in STUDIES:
            return f"--secure-sum: does not cover a study of the kind {kind}"
        if kind == DESCRIBE.name and config.data.by and config.data.time_column:
            return "--secure-sum: describe cannot mask the log-rank sums that data.by and data.time_column ask for"
        if STUDIES[kind].has_sums and config.privacy.secure_sum < self.secure_sum:
            return f"--secure-sum: is {self.secure_sum}, but privacy.secure_sum is {config.privacy.secure_sum}"
        return None

    def _differential_privacy_objection(self, config: Config, kind: str) -> str | None:
        offered = config.privacy
        if self.max_epsilon is None:
            return None
        if offered.level != "example":
            return "--max-epsilon: needs privacy.level = example, since any other trusts the coordinator"
        if kind != TRAIN.name:
            return f"--max-epsilon: covers only training, and no study of the kind {kind}"
        if (offered.epsilon or 0) > self.max_epsilon:
            return f"--max-epsilon: is {self.max_epsilon:g}, but privacy.epsilon is {offered.epsilon:g}"
        if offered.delta > self.max_delta:
            return f"--max-delta: is {self.max_delta:g}, but privacy.delta is {offered.delta:g}"
        return None

    def _require_allowed_code(self, config: Config, keys: dict[str, Any]) -> None:
        """Refuse code, and any option that looks like a path or a module, unless `--allow` names it."""
        in_options = [
            (key, text) for key in _CODE_OPTIONS for text in _texts(keys[key]) if _PATH_OR_MODULE.search(text)
        ]
        for key, name in [*code_references(config), *in_options]:
            if name not in self.allowed:
                raise Declined(f"{key}: the coordinator names {name[:200]!r}. If you trust that, add it with --allow.")

    def _own_copy(self, key: str, name: str) -> str:
        """Return the site's own name for a pretrained model. The coordinator cannot choose its revision on the hub."""
        if name in self.allowed:
            return name
        names = (name, name.partition("@")[0])
        for allowed in self.allowed:
            if allowed in names or (Path(allowed).is_dir() and Path(allowed).resolve().name in names):
                return allowed
        raise Declined(f"{key}: the coordinator names {name[:200]!r}. Add it, or your folder of it, with --allow.")

    def _require_allowed_columns(self, config: Config, keys: dict[str, Any]) -> None:
        consent = self.consent()
        expressions = config.expressions
        unseen = self.unseen_expressions(config)
        if consent.only and SITE in model_categories(config):  # the reader judges a real column of that name
            consent = consent._replace(only=[*consent.only, SITE])
        for expression in expressions.all:
            for name in expressions.variables.raw_columns(expression.columns):
                if consent.forbids(name) or (unseen and name in consent.ignored):
                    key = expression.source.key
                    raise Declined(f"{key}: the coordinator asks for the column {name[:200]}, which this site forbids")
        for key in _NAMING_COLUMNS:
            if key == "data.label_column" and config.data.task == "next_token":  # which reads no label
                continue
            named = column_names([keys[key]] if isinstance(keys[key], str) else keys[key] or ())
            for name in expressions.variables.raw_columns(named):
                is_own_grouping = key == "data.group_column" and name in ("none", consent.group_column)
                if consent.forbids(name) and not is_own_grouping:
                    raise Declined(f"{key}: the coordinator asks for the column {name[:200]}, which this site forbids")

    def _require_own_reading(self, asked: DataConfig, kind: StudyName) -> None:
        """Refuse `[data]` keys that differ from the site's own. Its group column stands whatever is asked."""
        if not self.data:
            return
        own = self.data
        if by := column_name(asked.by or ""):  # a derived one is an expression, which the officer is shown
            named = column_names([*own.features, asked.label_column, own.by, *asked.derive])
            if by in column_names(own.ignore_columns) or (own.features and by not in named):
                raise Declined(f"data.by: the coordinator asks for {by[:200]}, which this site's --config leaves out")
        for key in sorted(self.data.model_fields_set - {"source", "test", "devices", "group_column", "tokenizer"}):
            matters_to_scoring = KEYS[f"data.{key}"].kept_for_new_rows or key in ("features", "ignore_columns")
            if kind == EVALUATE.name and not matters_to_scoring:
                continue
            theirs = getattr(asked, key)
            ours = getattr(self.data, key)
            if theirs != ours and not _asks_for_less(asked, key, ours, kind):
                raise Declined(
                    f"data.{key}: the coordinator asks for {str(theirs)[:200]}, which this site's --config does not. "
                    f"That is kept in its {FILE}."
                )


def _read_config(text: str) -> Config:
    try:
        config = Config(**json.loads(text))
    except (ValueError, TypeError, RecursionError) as error:
        raise Declined(f"the coordinator's config cannot be read: {error}") from error
    keys = flatten(config)
    defaults = flatten(Config())
    for key in NOT_SENT:
        if keys[key] != defaults[key]:
            raise Declined(f"{key}: the coordinator's config names a path or a source, which a site never takes")
    if not config.is_served:
        raise Declined("runtime.engine: the coordinator's config is not one for sites")
    return config


def _asks_for_less(asked: DataConfig, key: str, ours: Any, kind: StudyName) -> bool:
    """Return whether a key differs harmlessly: describe has no bins, and evaluate names its model's columns."""
    features = set(column_names(asked.features)) if kind == EVALUATE.name else set()
    match key:
        case "categories":
            return set(asked.categories) <= set(ours)
        case "features":
            return bool(features) and (not ours or features <= set(column_names(ours)))
        case "ignore_columns":
            return bool(features) and features.isdisjoint(column_names(ours))
    return key == "bins" and kind == DESCRIBE.name and not asked.bins


def _texts(options: Any) -> Iterator[str]:
    """Yield each text in nested options, with the keys of tables."""
    if isinstance(options, str):
        yield options
    elif isinstance(options, dict):
        yield from _texts([*options, *options.values()])
    elif isinstance(options, list):
        for item in options:
            yield from _texts(item)
