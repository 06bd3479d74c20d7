"""What a site's process keeps from one session with the coordinator to the next."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from fedjax_ssp.data.tables.consent import Consent
from fedjax_ssp.deploy.trainer_worker import OwnTrainer
from fedjax_ssp.disclosure.differencing import History
from fedjax_ssp.disclosure.study_names import ApprovalKind
from fedjax_ssp.errors import Declined
from fedjax_ssp.sites.differential_privacy.account import Account
from fedjax_ssp.sites.secure_aggregation.masks import Masker
from fedjax_ssp.sites.site.approvals import Studies
from fedjax_ssp.sites.site.audit import AuditLog
from fedjax_ssp.sites.site.data import SiteData
from fedjax_ssp.sites.site.display import Display
from fedjax_ssp.sites.site.policy import Policy
from fedjax_ssp.sites.site.policy_changes import current_policy
from fedjax_ssp.sites.site.policy_file import FILE

T = TypeVar("T")
_MAX_PLACES = 4


class SiteState:
    """A site's settings, the records in its folder of keys, and what the coordinator has asked so far."""

    def __init__(
        self,
        name: str,
        folder: Path,
        data: Path,
        policy: Policy,
        secret: bytes,  # keys the audit log and the hashes of rows
        *,
        account: Account | None = None,  # a dry run has none
        masker: Masker | None = None,  # if the site has a helper
        accelerators: int | None = None,  # to shard over, whatever the coordinator says
        stays: bool = False,  # for one study after another
        coordinator: str = "the coordinator",
        trainer: OwnTrainer | None = None,  # which reads its own data
    ) -> None:
        self.name = name
        self.folder = folder
        self.data = SiteData(data, secret)
        self.policy = policy
        self.secret = secret
        self.account = account
        self.masker = masker
        self.accelerators = accelerators
        self.stays = stays
        self.coordinator = coordinator
        self.trainer = trainer
        self.log = AuditLog(folder, secret)
        self.studies = Studies(folder, self.log)
        self.history = History(folder / "answered")
        self.display = Display()
        self.study: str | None = None  # the hash of the last that was asked for
        self._only_study: str | None = None  # of a site that does not stay
        self._places: defaultdict[tuple[str | None, ...], set[int]] = defaultdict(set)  # by study and analysis
        self._last_review: tuple[Any, ...] = ()
        self._cached_review: tuple[tuple[Any, ...], Any] = (), None

    def consent(self) -> Consent:
        """Return the rules by which the site's table is read."""
        return self.policy.consent()._replace(site=self.name)

    def reread_policy(self) -> None:
        if self.stays or (self.folder / FILE).exists():
            self.policy = current_policy(Policy, self.folder, self.log)

    def note_request(self, study: str, kind: ApprovalKind) -> None:
        """Log that the coordinator has asked for a study, unless it was the last one too."""
        if study != self.study:
            self.study = study
            self.display.note_scores({})
            self.log.record("asked", study=study, kind=kind, by=self.coordinator)

    def require_one_study(self) -> None:
        """Refuse a second study unless the site stays, or its table could be asked about in ever new ways."""
        if not self.stays and self._only_study not in (None, self.study):
            raise Declined(
                "the coordinator has changed the study, or this site its policy. "
                "To take part in the new study, run join again."
            )
        self._only_study = self.study

    def note_place(self, place: int, analysis: str | None) -> None:
        """Refuse too many places in one study. Each holds out other rows, and their summaries could be subtracted."""
        places = self._places[self.study, analysis]
        places.add(place)
        if len(places) > _MAX_PLACES:
            raise Declined(f"the coordinator has given this site more than {_MAX_PLACES} places in one study")

    def note_review(self, place: int) -> None:
        self._last_review = self._what_a_review_depends_on(place)

    def has_reviewed(self, place: int) -> bool:
        """Return whether reviewing a standing site's study again would find what the last review did."""
        return self.stays and self._last_review == self._what_a_review_depends_on(place)

    def cached_review(self, places: Mapping[str, int], review: Callable[[], T]) -> T:
        """Return the review of a protocol, without reading the table again each time that the coordinator asks."""
        if self._cached_review[0] != (key := self._what_a_review_depends_on(places)):
            self._cached_review = key, review()
        return self._cached_review[1]

    def _what_a_review_depends_on(self, place: int | Mapping[str, int]) -> tuple[Any, ...]:
        # A standing site's hash of a study covers the config, the table and the rules for its columns.
        return self.study, place, self.policy.allow_small_cells, self.policy.expressions, self.history.names()
