"""What a site keeps from one session to the next, and whether it takes part in a study."""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from fedjax_ssp.config import Config
from fedjax_ssp.data.dataset import Dataset, Reading
from fedjax_ssp.data.sources import is_a_table, read_data
from fedjax_ssp.deploy.own_model import OwnModel, move_aside
from fedjax_ssp.deploy.sites.approvals import Studies, Study, study_hash
from fedjax_ssp.deploy.sites.audit import AuditLog
from fedjax_ssp.deploy.sites.disclosure import study_in_words
from fedjax_ssp.deploy.sites.policy import Policy
from fedjax_ssp.deploy.sites.policy_changes import current_policy
from fedjax_ssp.deploy.sites.policy_file import FILE, Kind
from fedjax_ssp.deploy.sites.safeguard import Guard, Guarding
from fedjax_ssp.errors import Declined, InputError, MissingColumn
from fedjax_ssp.paths import file_digest
from fedjax_ssp.report.formatting import score_name, shown
from fedjax_ssp.scoring.tally import Row
from fedjax_ssp.setup.validation import with_validation
from fedjax_ssp.storage.folder import writing
from fedjax_ssp.text import column_names, printable

_PROGRESS_SECONDS, _MAX_WAITING = 10, 100
_MAX_PLACES, _MAX_HASHED_BYTES = 4, 2**30
_log = logging.getLogger(__name__)


def parting_words(error: Exception) -> str:
    """Return what the coordinator is told about an error. Most messages could quote a cell or a path."""
    if isinstance(error, MissingColumn):
        return error.for_coordinator()
    return str(error) if isinstance(error, Declined) else "it cannot go on, and its own screen says why"


@dataclass
class Home:
    name: str
    folder: Path
    data: Path
    policy: Policy
    secret: bytes
    guarding: Sequence[Guarding]  # one for each safeguard
    accelerators: int | None = None  # to shard over, whatever the coordinator says
    stays: bool = False
    coordinator: str = "the coordinator"
    study: str | None = None  # the hash of the last that was asked for
    joined: str | None = None  # that of the only one, for a site that does not stay
    jobs: int = 0
    scores: Row = field(default_factory=dict)  # on its own held-out rows
    has_model: bool = False
    shown_at: float = 0.0
    _places: dict[str | None, set[int]] = field(default_factory=dict)

    @cached_property
    def log(self) -> AuditLog:
        return AuditLog(self.folder, self.secret)

    def reread_policy(self) -> None:
        if self.stays or (self.folder / FILE).exists():
            self.policy = current_policy(self.folder, self.log)

    def hash_of(self, config: Config, kind: Kind, model: str | None) -> str:
        """A standing site approves a study of one table, or the same answer for a later one would show who is new."""
        config, rules = with_validation(config, is_a_table(self.data, config)), str(self.policy.consent())
        return study_hash(
            config, kind, model, rules, self.secret.hex() + self._version_of_data() if self.stays else None
        )

    def guards(self, config: Config, run: str) -> list[Guard]:
        return [guard for guard_for in self.guarding if (guard := guard_for(config, run))]

    def files(self) -> list[Path]:
        return sorted(path for path in (self.data, *self.data.glob("**/*")) if path.is_file())

    def _version_of_data(self) -> str:
        if self.data.is_file() and self.data.stat().st_size < _MAX_HASHED_BYTES:
            return file_digest(self.data)
        return repr([(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in self.files()])

    def note_place(self, place: int) -> None:
        """It decides who is held out. It moves when sites are invited, but many summaries could be subtracted."""
        self._places.setdefault(self.study, set()).add(place)
        if len(self._places[self.study]) > _MAX_PLACES:
            raise Declined(f"the coordinator has given this site more than {_MAX_PLACES} places in one study")

    def note_request(self, study: str, kind: Kind) -> None:
        if study != self.study:
            self.study, self.scores = study, {}
            self.log.record("asked", study=study, kind=kind, by=self.coordinator)

    def is_approved(self, config: Config, kind: Kind) -> bool:
        """Whether the study that was last asked for is. False while it waits."""
        assert self.study
        # Without --stay there is only one study, or the coordinator could ask about the table in ever new ways.
        if not self.stays and self.joined not in (None, self.study):
            raise Declined(
                "the coordinator has changed the study, or this site its policy. "
                "To take part in the new study, run join again."
            )
        self.joined = self.study
        studies = Studies(self.folder, self.log)
        is_automatic = not self.stays or kind in self.policy.auto_approved
        if (study := studies.find(self.study)) is None:
            if self.stays and len(studies.waiting()) >= _MAX_WAITING:
                raise Declined(f"{_MAX_WAITING} studies are waiting at this site already")
            studies.save(study := Study(hash=self.study, kind=kind, words=self.in_words(config, kind)))
            command = studies.command_for(study)
            how = f"To withdraw from it: {command} --refuse" if is_automatic else f"To decide: {command} [--refuse]"
            _log.info("%s\n%s", study.shown(), how)
        if study.state == "waiting" and is_automatic:
            study = studies.decide(study, "approved", "the policy" if self.stays else "join, as the first that it met")
            _log.info("Study %s is %s automatically.", study.hash[:8], study.state)
        if study.state == "refused":
            _log.info("To approve the study after all: %s", studies.command_for(study))
            raise Declined("this site has decided against the study")
        return study.state == "approved"

    def read(self, config: Config, describes: bool) -> Dataset:
        consent, keys = self.policy.consent(), config.data.model_copy(update={"source": str(self.data)})
        how = Reading(consent, False, consent.translation, describes)
        return read_data(None, config.model_copy(update={"data": keys}), how)

    def in_words(self, config: Config, kind: Kind) -> str:
        """Whether the table can be read so is not told before the approval, since that would say something of it."""
        try:
            columns = self.read(config, kind == "describe").columns if is_a_table(self.data, config) else None
            used = ", ".join(columns_used(columns, config)) if columns else f"the examples in {self.data}"
            used += f", with the texts in {config.data.text_column}" * bool(config.data.text_column)
        except InputError as error:
            used = f"none yet, since the table cannot be read for it. {error}"
        return study_in_words(kind, config, self.coordinator, printable(used))

    def keep(self, model: OwnModel) -> None:
        """`model` among the keys is the newest. At a standing site, it is a link to its study's."""
        model, newest = model._replace(translation=self.policy.consent().translation), self.folder / "model"
        model.keep(path := self.folder / "studies" / str(self.study) / "model" if self.stays else newest, self.name)
        if self.stays:
            with writing(newest):
                move_aside(newest)
                newest.symlink_to(path.relative_to(self.folder))
            _log.info("Its model is in %s, and until the next in %s.", path, newest)
        self.has_model = True

    def finish(self) -> None:
        if self.stays:
            self.shown_at = 0
            self.show_progress(f"Study {str(self.study)[:8]} is finished, and this site stays for the next")

    def show_progress(self, doing: str) -> None:
        if time.monotonic() - self.shown_at > _PROGRESS_SECONDS:
            self.shown_at = time.monotonic()
            scores = [f"{score_name(name)} {shown(name)(value)}" for name, value in self.scores.items()]
            jobs = f" Jobs done: {self.jobs}." * bool(self.jobs)
            _log.info("%s.%s%s", doing, jobs, f" On its held-out rows: {', '.join(scores)}." * bool(scores))


def columns_used(features: list[str] | None, config: Config) -> list[str]:
    outcomes = column_names([config.data.label_column, config.data.time_column])
    return [*dict.fromkeys([*features, *outcomes])] if features else []
