"""A site's part in one study, from its approval to its end. The site can withdraw at any time in between."""

import datetime
import threading
from collections.abc import Collection
from pathlib import Path

from fedjax_ssp.disclosure.study_names import StudyName
from fedjax_ssp.errors import Declined
from fedjax_ssp.net.trust.certificates import write_private
from fedjax_ssp.sites.messages import FinalRefusal
from fedjax_ssp.sites.site.approvals import Studies
from fedjax_ssp.sites.site.audit import AuditLog
from fedjax_ssp.sites.site.policy import Policy
from fedjax_ssp.sites.site.policy_changes import current_policy
from fedjax_ssp.sites.site.policy_file import FILE
from fedjax_ssp.storage.folder import writing

# Holds the hash of the running study, so that the next start can log the end of a site that was killed.
_RUNNING = ".running"
_STRICTER = "this site's policy has changed, and no longer allows the study"


class Participation:
    """`config` is the coordinator's text, which `policy` has accepted. `columns` are those that the study reads.

    In a protocol, `analysis` is the study's name there, and `expires` the protocol's last day.
    """

    def __init__(
        self,
        keys: Path,
        log: AuditLog,
        study: str,
        kind: StudyName,
        config: str,
        policy: Policy,
        columns: Collection[str],
        analysis: str | None = None,
        expires: datetime.date | None = None,
    ) -> None:
        self._keys = keys
        self._log = log
        self._study = study
        self._kind = kind
        self._config = config
        self._columns = columns
        self._in_analysis = {"analysis": analysis} if analysis else {}
        self._expires = expires
        self._first_policy = policy
        self._checked_entries = policy.entries()
        self._has_ended = False
        self._ending = threading.Lock()
        log_unfinished_study(keys, log)
        log.record("opened", study=study, **self._in_analysis, columns=list(columns))
        with writing(keys / _RUNNING):
            write_private(keys / _RUNNING, study.encode())

    def require_allowed(self) -> None:
        """Raise `Declined` if the study has been refused since it began, or the policy no longer allows it."""
        study = Studies(self._keys, self._log).find(self._study)
        if study is None or study.state != "approved":
            raise Declined("this site has decided against the study, and has withdrawn from it")
        if self._expires:
            require_current(self._expires)
        if (self._keys / FILE).exists() and Policy.read(self._keys).entries() != self._checked_entries:
            policy = current_policy(Policy, self._keys, self._log)
            self._require_accepted_by(policy)
            self._checked_entries = policy.entries()

    def end(self, event: str, **facts: str) -> None:
        """Log how the study ended. Only the first call counts."""
        with self._ending:
            if self._has_ended:
                return
            self._has_ended = True
            self._log.record(event, study=self._study, **self._in_analysis, **facts)
            (self._keys / _RUNNING).unlink(missing_ok=True)

    def _require_accepted_by(self, policy: Policy) -> None:
        try:
            policy.accept(self._config, self._kind)
        except FinalRefusal as error:
            raise FinalRefusal(f"{_STRICTER}: {error}", error.code) from error
        except Declined as error:
            raise Declined(f"{_STRICTER}: {error}") from error
        if policy.secure_sum and not self._first_policy.secure_sum and self._kind == "evaluate":
            raise Declined(f"{_STRICTER}: it demands secure aggregation, and the sums for a calibration are not masked")
        old = self._first_policy.consent()
        new = policy.consent()
        newly_ignored = set(new.ignored) - set(old.ignored)
        # The term site is used even where only_columns lacks it, so only a change counts.
        if any((new.forbids(name) and not old.forbids(name)) or name in newly_ignored for name in self._columns):
            raise Declined(f"{_STRICTER}: it forbids a column that the study uses")
        no_longer_released = set(old.columns) - set(new.columns)
        if no_longer_released.intersection(self._columns) or set(old.classes) - set(new.classes):
            raise Declined(f"{_STRICTER}: it no longer releases a column or a class")
        # The rules above go by the columns' names in the study, so they cannot be compared across a renaming.
        if new.group_column != old.group_column or new.translation.names != old.translation.names:
            raise Declined(f"{_STRICTER}: it names the columns, or the column of people, differently")


def require_current(expires: datetime.date) -> None:
    """Refuse a protocol whose last day is past, by this site's clock."""
    if datetime.date.today() > expires:
        raise Declined(f"the protocol has expired, on {expires}")


def log_unfinished_study(keys: Path, log: AuditLog) -> None:
    """Log the end of a study that was still running when the site was killed."""
    path = keys / _RUNNING
    if path.exists():
        study = path.read_text(encoding="utf-8", errors="replace")
        log.record("aborted", study=study, reason="this site stopped before the study ended")
        path.unlink(missing_ok=True)
