"""What a site accepts of a coordinator's config."""

import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from fedjax_ssp.analysis.settings import READING, for_newton
from fedjax_ssp.config import Config, DataConfig, code_references, flatten, with_keys
from fedjax_ssp.data.encoding import Encoding
from fedjax_ssp.disclosure.site_file import SiteFile
from fedjax_ssp.errors import Declined
from fedjax_ssp.features import refuse_use
from fedjax_ssp.inputs.text import column_names
from fedjax_ssp.setup.validation import with_validation
from fedjax_ssp.sites.coordinator.offer import ABSTAINS, HUB_KEYS, NOT_SENT
from fedjax_ssp.sites.safeguards import SAFEGUARDS, Terms
from fedjax_ssp.sites.site.policy_file import FILE, Kind, PolicyFile

_NAMING_COLUMNS = (
    *("data.label_column", "data.time_column", "data.text_column", "data.group_column"),
    *("data.features", "data.categories", "privacy.public", "model.reference"),
)
_OPTIONS = ("model.options", "method.options")


class Policy(Terms, PolicyFile):
    """A site's policy, as it is held against a coordinator's config."""

    def own_file(
        self,
        config: Config,
        path: Path,
        place: int,
        secret: bytes,
        told: Callable[[int], int],
        earlier: Encoding | None = None,
    ) -> SiteFile:
        """`told` gives the number of people that may leave, where the true one may not."""
        config, consent = with_validation(config, None), self.consent()
        files = (one.own_file(config, str(path), secret, consent, told) for one in SAFEGUARDS)
        return next(filter(None, files), None) or SiteFile(config, str(path), place, secret, consent, earlier)

    def accept(self, text: str, kind: Kind = "train") -> Config:
        """Nothing that the config names is imported or opened here."""
        if kind not in self.studies:
            raise Declined(f"{ABSTAINS}, {kind}")
        try:
            config = Config(**json.loads(text))
        except (ValueError, TypeError, RecursionError) as error:
            raise Declined(f"the coordinator's config cannot be read: {error}") from error
        keys, defaults = flatten(config), flatten(Config())
        for key in NOT_SENT:
            if keys[key] != defaults[key]:
                raise Declined(f"{key}: the coordinator's config names a path or a source, which a site never takes")
        if not config.is_served:
            raise Declined("runtime.engine: the coordinator's config is not one for sites")
        named = [
            (key, word) for key in _OPTIONS for word in _words(keys[key]) if re.search(r"[/\\:~]|\w\.[a-zA-Z]", word)
        ]
        for key, name in [*code_references(config), *named]:
            if name not in self.allowed:
                raise Declined(f"{key}: the coordinator names {name[:200]!r}. If you trust that, add it with --allow.")
        self._require_own_reading(config.data, kind)
        self._require_allowed_columns(config)
        if (offered := config.privacy.smallest_cell) < self.smallest_cell:
            raise Declined(f"privacy.smallest_cell: is {offered}, but this site's is {self.smallest_cell}")
        if objections := [*filter(None, (one.objection(self, config, kind) for one in SAFEGUARDS))]:
            raise Declined("; ".join(objections))
        if (kind == "newton") != (config.method.name == "newton"):
            raise Declined(f"method.name: {config.method.name[:200]} is not for a study of the kind {kind}")
        if kind != "train":
            refuse_use(config, kind)
        config = for_newton(config) if kind == "newton" else config
        if self.data and self.data.categories and kind != "evaluate":  # a model has its own
            config = with_keys(config, {"data.categories": self.data.categories})
        own_copies = {key: self._own_copy(key, keys[key]) for key in HUB_KEYS if keys[key] is not None}
        return with_keys(config, own_copies) if own_copies else config

    def _own_copy(self, key: str, name: str) -> str:
        """Return the site's own name for the model. The coordinator cannot choose its revision on the hub."""
        if name in self.allowed:
            return name
        names = (name, name.partition("@")[0])
        own = [
            one for one in self.allowed if one in names or (Path(one).is_dir() and Path(one).resolve().name in names)
        ]
        if not own:
            raise Declined(f"{key}: the coordinator names {name[:200]!r}. Add it, or your folder of it, with --allow.")
        return own[0]

    def _require_allowed_columns(self, config: Config) -> None:
        keys, consent = flatten(config), self.consent()
        for key in (key for key in _NAMING_COLUMNS if key != "data.label_column" or config.data.task != "next_token"):
            for name in column_names([keys[key]] if isinstance(keys[key], str) else keys[key] or ()):
                if consent.forbids(name) and (key != "data.group_column" or name not in ("none", consent.group_column)):
                    raise Declined(f"{key}: the coordinator asks for the column {name[:200]}, which this site forbids")

    def _require_own_reading(self, asked: DataConfig, kind: Kind) -> None:
        """The site's own group column stands whatever is asked."""
        keys = self.data.model_fields_set if self.data else set()
        keys = keys & {*READING, "features", "ignore_columns"} if kind == "evaluate" else keys
        for key in sorted(keys - {"source", "test", "devices", "group_column", "tokenizer"}):
            theirs = getattr(asked, key)
            if theirs != (ours := getattr(self.data, key)) and not _asks_for_less(asked, key, ours, kind):
                raise Declined(
                    f"data.{key}: the coordinator asks for {str(theirs)[:200]}, which this site's --config does not. "
                    f"That is kept in its {FILE}."
                )


def _asks_for_less(asked: DataConfig, key: str, ours: Any, kind: Kind) -> bool:
    """`describe` has no bins, and `evaluate` names the model's own columns."""
    features = {*column_names(asked.features)} if kind == "evaluate" else set()
    match key:
        case "categories":
            return set(asked.categories) <= set(ours)
        case "features":
            return bool(features) and (not ours or features <= {*column_names(ours)})
        case "ignore_columns":
            return bool(features) and features.isdisjoint(column_names(ours))
    return key == "bins" and kind == "describe" and not asked.bins


def _words(options: Any) -> Iterator[str]:
    if isinstance(options, str):
        yield options
    for item in (
        [*options, *options.values()] if isinstance(options, dict) else options if isinstance(options, list) else ()
    ):
        yield from _words(item)
