"""What a site keeps from one session to the next, and whether it takes part in a study."""

import logging
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np

from fedjax_ssp.config import Config
from fedjax_ssp.data.dataset import Dataset, Reading
from fedjax_ssp.data.sources.load import is_a_table, read_data
from fedjax_ssp.deploy.own_model import OwnModel, move_aside
from fedjax_ssp.disclosure.differencing import DamagedHistory, History
from fedjax_ssp.disclosure.gate import NeedsOfficer
from fedjax_ssp.disclosure.regression import rare_levels_concern
from fedjax_ssp.disclosure.review import Review, review_file, review_whole_table
from fedjax_ssp.disclosure.tables import SiteTable
from fedjax_ssp.disclosure.wording import approval_text
from fedjax_ssp.errors import Declined, InputError
from fedjax_ssp.inputs.paths import file_digest
from fedjax_ssp.inputs.text import column_names
from fedjax_ssp.report.formatting import score_name, shown
from fedjax_ssp.scoring.tally import Row
from fedjax_ssp.setup.validation import with_validation
from fedjax_ssp.sites.safeguard import Guard, Guarding
from fedjax_ssp.sites.site.approvals import Studies, Study
from fedjax_ssp.sites.site.audit import AuditLog
from fedjax_ssp.sites.site.policy import Policy
from fedjax_ssp.sites.site.policy_changes import current_policy
from fedjax_ssp.sites.site.policy_file import FILE, Kind
from fedjax_ssp.sites.stored_keys import consent_text, study_hash
from fedjax_ssp.storage.folder import writing

_PROGRESS_SECONDS, _MAX_WAITING = 10, 100
_MAX_PLACES, _MAX_HASHED_BYTES = 4, 2**30
_log = logging.getLogger(__name__)


@dataclass
class SiteState:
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
    _review: Review = field(default_factory=Review)  # of the study that was last asked for
    _places: dict[str | None, set[int]] = field(default_factory=dict)

    @cached_property
    def log(self) -> AuditLog:
        return AuditLog(self.folder, self.secret)

    @cached_property
    def studies(self) -> Studies:
        return Studies(self.folder, self.log)

    @cached_property
    def history(self) -> History:
        return History(self.folder / "answered")

    def reread_policy(self) -> None:
        if self.stays or (self.folder / FILE).exists():
            self.policy = current_policy(self.folder, self.log)

    def hash_of(self, config: Config, kind: Kind, model: str | None) -> str:
        """A standing site approves a study of one table, or the same answer for a later one would show who is new."""
        config, rules = with_validation(config, is_a_table(self.data, config)), consent_text(self.policy.consent())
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

    def decision(self, config: Config, kind: Kind, place: int) -> Study:
        """Return the study that was last asked for, which is approved or waiting. A refused one raises `Declined`."""
        assert self.study
        # Without --stay there is only one study, or the coordinator could ask about the table in ever new ways.
        if not self.stays and self.joined not in (None, self.study):
            raise Declined(
                "the coordinator has changed the study, or this site its policy. "
                "To take part in the new study, run join again."
            )
        self.joined = self.study
        study = self.studies.find(self.study)
        if study is None and self.stays and len(self.studies.waiting()) >= _MAX_WAITING:
            raise Declined(f"{_MAX_WAITING} studies are waiting at this site already")
        if study is None or study.state == "approved" or (study.state == "waiting" and self.is_automatic(kind)):
            study = self._reviewed(study, config, kind, place)
        if study.state == "waiting" and self.is_automatic(kind) and not study.concerns:
            decider = "the policy" if self.stays else "join, as the first that it met"
            study = self.studies.decide(study, "approved", decider, by_officer=False)
            _log.info("Study %s is %s automatically.", study.hash[:8], study.state)
        if study.state == "waiting" and not self.stays:
            study = self._decided_at_the_terminal(study)
        if study.state == "refused":
            _log.info("To approve the study after all: %s", self.studies.command_for(study))
            raise Declined("this site has decided against the study")
        return study

    def is_automatic(self, kind: Kind) -> bool:
        """Return whether a study of this kind is approved without asking, if nothing speaks against that."""
        return not self.stays or kind in self.policy.auto_approved

    def may_expose_rare_levels(self, config: Config) -> bool:
        """Return whether the approved regression may have derivatives, given this site's rare levels."""
        study = self.studies.find(str(self.study))
        has_consent = self.policy.allow_small_cells or bool(study and study.by_officer)
        return has_consent or not rare_levels_concern(self._review.rare_levels, config)

    def note_answers(self, study: Study) -> None:
        """Remember the rows behind the approved study, before anything about them leaves."""
        if self._review.footprint:
            self.history.add(self._review.footprint)
        if study.concerns:  # the approval has covered these, and covers no later change of the table
            self.studies.save(study.model_copy(update={"concerns": []}))

    def _reviewed(self, stored: Study | None, config: Config, kind: Kind, place: int) -> Study:
        """Return the study with today's concerns. An approval lapses if there is one that it did not cover."""
        self._review, words = self.review(config, kind, place)
        study = stored or Study(hash=str(self.study), kind=kind, words=words)
        concerns = self._review.concerns(self.policy.allow_small_cells)
        if study.state == "approved":
            unseen = set(self._review.differences) - set(study.concerns) if study.by_officer else concerns
            if not unseen:
                return study
            self.log.record("waiting", study=study.hash, reason="it could now single out a few people")
        study = study.model_copy(update={"words": words, "concerns": concerns, "state": "waiting"})
        if study != stored:
            self.studies.save(study)
            command = self.studies.command_for(study)
            is_approved = self.is_automatic(kind) and not concerns
            how = f"To withdraw from it: {command} --refuse" if is_approved else f"To decide: {command} [--refuse]"
            _log.info("%s\n%s", study.shown(), how)
        return study

    def _decided_at_the_terminal(self, study: Study) -> Study:
        if sys.stdin and sys.stdin.isatty():
            print("Approve it? [y/N] ", end="", flush=True)
            if sys.stdin.readline().strip().lower() in ("y", "yes"):
                return self.studies.decide(study, "approved", "join, at the terminal")
        remedy = f"run {self.studies.command_for(study)}, and then join again"
        if not self._review.differences:
            remedy = f"add --allow-small-cells, or {remedy}"
        raise NeedsOfficer(f"{' '.join(study.concerns)} To take part all the same, {remedy}.")

    def review(self, config: Config, kind: Kind, place: int) -> tuple[Review, str]:
        """Return what the site finds in its own table, and the study in words.

        The coordinator does not learn before the approval whether the table can be read for the study.
        """
        review, used = Review(), f"the examples in {self.data}"
        if config.data.text_column:
            used += f", with the texts in {config.data.text_column}"
        try:
            if is_a_table(self.data, config):
                review, columns = self._review_of_table(config, kind, place)
                used = ", ".join(columns_used(columns, config))
        except DamagedHistory:
            raise
        except InputError as error:
            used = f"none yet, since the table cannot be read for it. {' '.join(str(error).split())}"
        return review, approval_text(kind, config, self.coordinator, used, review.rare_levels)

    def _review_of_table(self, config: Config, kind: Kind, place: int) -> tuple[Review, list[str] | None]:
        if config.privacy.level == "example":  # whose noise covers any difference of one person
            return Review(), self.read(config, describes=False).columns
        if kind in ("describe", "evaluate"):
            data = self.read(config, kind == "describe")
            return review_whole_table(data, config, self.history, self.secret), data.columns
        file = self.policy.own_file(config, self.data, place, self.secret, int)
        return review_file(file, config, self.history, self.secret), file.table.columns

    def table_to_describe(self, config: Config) -> SiteTable:
        data = self.read(config, describes=True)
        if not data.is_table:
            raise InputError(f"{self.data}: describe is for tables")
        return SiteTable(data, np.arange(len(data.train.y)), config, config.privacy.smallest_cell)

    def read(self, config: Config, describes: bool) -> Dataset:
        consent, keys = self.policy.consent(), config.data.model_copy(update={"source": str(self.data)})
        how = Reading(consent, False, consent.translation, describes)
        return read_data(None, config.model_copy(update={"data": keys}), how)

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
