"""`join`: a site enrols, takes part in one study or stays for many, and keeps a log of what it has sent."""

import asyncio
import contextlib
import datetime
import functools
import json
import logging
import time
from pathlib import Path
from typing import NamedTuple

from fedjax_ssp.config import Config, with_keys
from fedjax_ssp.disclosure.gate import fields_in, parting_words
from fedjax_ssp.disclosure.wording import dry_run_text
from fedjax_ssp.errors import InputError, RunError
from fedjax_ssp.net.https_client import Poller
from fedjax_ssp.net.trust.certificates import key_in, private_folder
from fedjax_ssp.net.trust.client import Client, Unreachable
from fedjax_ssp.net.trust.protocol import REPLACED, Refusal
from fedjax_ssp.net.wire import MAX_JSON_BYTES
from fedjax_ssp.scoring.tally import Row
from fedjax_ssp.sites.safeguard import NO_PARTIES, Parties, SiteContext
from fedjax_ssp.sites.safeguards import SAFEGUARDS
from fedjax_ssp.sites.site.audit import AuditLog, site_secret
from fedjax_ssp.sites.site.participation import log_unfinished_study
from fedjax_ssp.sites.site.policy import Policy
from fedjax_ssp.sites.site.policy_changes import change_policy
from fedjax_ssp.sites.site.policy_file import KINDS, Kind
from fedjax_ssp.sites.site.state import SiteState
from fedjax_ssp.sites.site.worker import Site
from fedjax_ssp.storage.folder import locked, writing

_SHORTEST_PAUSE, _LONGEST_PAUSE = 1, 60
_SHUT_OUT = (401, 403, 404, 426, 495)
_log = logging.getLogger(__name__)


class Joining(NamedTuple):
    invitation: Path | None
    keys: Path
    data: Path
    policy: Policy = Policy()  # those that this start gives
    url: str | None = None
    parties: Parties = NO_PARTIES
    accelerators: int | None = None
    stays: bool = False

    def client(self) -> Client:
        if not self.data.exists():
            raise InputError(f"--data: {self.data} does not exist")
        return Client(self.keys, self.invitation, "the coordinator", self.url, self.log_sent)

    def whole_policy(self) -> Policy:
        return Policy.read(self.keys).updated(self.policy)

    def log_sent(self, kind: str, size: int, **query: str | int) -> None:
        line = {"time": datetime.datetime.now(datetime.UTC).isoformat(), "kind": kind, "bytes": size, **query}
        private_folder(self.keys)
        with writing(self.keys / "sent.jsonl"), (self.keys / "sent.jsonl").open("a", encoding="utf-8") as log:
            log.write(json.dumps(line) + "\n")
        key_in(self.keys / "site.key")
        AuditLog(self.keys, site_secret(self.keys)).record("sent", kind=kind, bytes=size)


def join(joining: Joining) -> Row | None:
    """Return a new model's scores on the site's own held-out rows, or None after a study that leaves no model."""
    client = joining.client()
    client.key()
    policy = joining.whole_policy()
    premises = SiteContext(joining.keys, client.invitation, joining.parties, joining.log_sent)
    safeguards = [one.at_site(policy, premises) for one in SAFEGUARDS]

    async def take_part() -> None:
        await client.enrol()
        await (
            _stay(client, home) if joining.stays else Poller(client, functools.partial(Site, home)).run(parting_words)
        )

    with locked(joining.keys), contextlib.ExitStack() as entered:
        guarding = [*map(entered.enter_context, safeguards)]  # first, so that a start that fails leaves the policy
        policy = change_policy(joining.keys, joining.policy)
        home = SiteState(
            client.invitation.name,
            joining.keys,
            joining.data,
            policy,
            site_secret(joining.keys),
            guarding,
            joining.accelerators,
            joining.stays,
            f"the coordinator at {client.invitation.url}",
        )
        log_unfinished_study(home.folder, home.log)
        try:
            asyncio.run(take_part())
        except Refusal as refusal:
            raise (RunError if home.jobs else InputError)(str(refusal)) from refusal
    if not home.has_model:
        home.shown_at = 0
        home.show_progress("The study is finished")
    return home.scores if home.has_model else None


async def _stay(client: Client, home: SiteState) -> None:
    """No study ends a standing site. Being shut out does."""
    _log.info("This site stays for one study after another, until it is stopped.")
    pause = _SHORTEST_PAUSE
    while True:
        started = time.monotonic()
        try:
            await Poller(client, functools.partial(Site, home), stays=True).run(parting_words)
        except (InputError, RunError, Refusal) as error:
            if isinstance(error, Refusal) and (error.status in _SHUT_OUT or REPLACED in str(error)):
                raise
            _log.warning("This site has left the study, and stays for the next: %s", error)
        pause = _SHORTEST_PAUSE if time.monotonic() - started > _LONGEST_PAUSE else min(2 * pause, _LONGEST_PAUSE)
        await asyncio.sleep(pause)


def dry_run(joining: Joining, own_config: Config | None) -> str:
    """Return what the site would disclose about its table. It asks for the config, but uses up no invitation."""
    policy, client = joining.whole_policy(), joining.client()
    try:
        kind, text = asyncio.run(_fetch_config(client))
        config = policy.accept(text, kind)
    except Refusal as refusal:
        raise InputError(str(refusal)) from refusal
    except Unreachable as trouble:
        source = "--config" if own_config else "the default keys; --config gives others"
        _log.warning("Cannot ask the coordinator how to read the table: %s. Using %s.", trouble, source)
        kind, config = "train", with_keys(own_config or Config(), {"runtime.engine": "sites", "data.test": None})
    secret = site_secret(joining.keys) if (joining.keys / "site.key").exists() else b"a dry run"
    asker = f"the coordinator at {client.invitation.url}"
    home = SiteState(client.invitation.name, joining.keys, joining.data, policy, secret, (), coordinator=asker)
    review, words = home.review(config, kind, place=0)
    lines = [words]
    if kind in ("train", "newton"):
        summary = policy.own_file(config, joining.data, 0, b"a dry run", told=int).summary()
        lines.append(dry_run_text(kind, config, fields_in("open", {"summary": json.dumps(summary)})))
        lines.append("  These figures can differ a little in the study, by which rows are held out and by any noise.")
    elif kind == "describe" and (description := home.table_to_describe(config).description()):
        lines.append(dry_run_text(kind, config, fields_in(kind, description._asdict())))
    if concerns := review.concerns(policy.allow_small_cells):
        lines += ["  Why it could not be approved automatically:", *(f"    {concern}" for concern in concerns)]
    return "\n".join([*lines, "Nothing about the table has been sent."])


async def _fetch_config(client: Client) -> tuple[Kind, str]:
    body, method = (b"", "GET") if client.is_enrolled else (client.applicant(), "POST")
    async with client.connected():
        reply = await client.request(method, "/config", body, "ask for the config", lambda: MAX_JSON_BYTES)
    return next((kind for kind in KINDS if kind == reply.headers.get("Study")), "train"), reply.body.decode(
        errors="replace"
    )
