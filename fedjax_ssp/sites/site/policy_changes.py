"""Changes to a site's policy. They are made one at a time, and each is recorded in the audit log."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import filelock

from fedjax_ssp.errors import as_input_error
from fedjax_ssp.net.trust.certificates import key_in, private_folder, write_private
from fedjax_ssp.sites.site.audit import AuditLog, os_user, site_secret
from fedjax_ssp.sites.site.policy_file import FILE, PolicyFile
from fedjax_ssp.storage.folder import writing

# The policy as the audit log last saw it, by which an edit by hand is noticed.
_LOGGED = ".policy.logged"
# A running site passes its `Policy`. The command `policy` passes a plain `PolicyFile`, which is far quicker to import.
P = TypeVar("P", bound=PolicyFile)


def change_policy(keys: Path, given: P) -> P:
    """Add the entries that `given` sets to the saved policy, and return the result."""
    private_folder(keys)
    with _locked(keys):
        key_in(keys / "site.key")
        log = AuditLog(keys, site_secret(keys))
        old = _read_and_log_edits(type(given), keys, log)
        new = old.updated(given)
        if new.entries() != old.entries():
            new.require_keys_in_place(keys)
            _record(log, old, new, **os_user())
            new.write(keys)
            _remember(keys, new)
    return new


def current_policy(policy_type: type[P], keys: Path, log: AuditLog) -> P:
    """Read the saved policy, and log any edit that was made by hand."""
    with _locked(keys):
        return _read_and_log_edits(policy_type, keys, log)


@contextmanager
def _locked(keys: Path) -> Iterator[None]:
    with writing(keys / FILE), filelock.FileLock(keys / ".policy.lock", mode=0o600):
        yield


def _read_and_log_edits(policy_type: type[P], keys: Path, log: AuditLog) -> P:
    policy = policy_type.read(keys)
    path = keys / _LOGGED
    if not path.exists():
        _remember(keys, policy)
        return policy
    with as_input_error(f"{path}: damaged"):
        logged = PolicyFile(**json.loads(path.read_bytes()))
    if logged.entries() != policy.entries():
        _record(log, logged, policy, decider=f"an edit of {FILE}")
        _remember(keys, policy)
    return policy


def _remember(keys: Path, policy: PolicyFile) -> None:
    write_private(keys / _LOGGED, policy.model_dump_json(exclude_unset=True).encode())


def _record(log: AuditLog, old: PolicyFile, new: PolicyFile, **who: str) -> None:
    before = old.entries()
    after = new.entries()
    changed = [name for name in after if before[name] != after[name]]
    log.record(
        "policy changed",
        reason=f"in {', '.join(changed)}",
        old={name: before[name] for name in changed},
        new={name: after[name] for name in changed},
        **who,
    )
