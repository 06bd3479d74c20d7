"""`join`: a site enrols, trains until the run ends, and keeps a log of what it has sent."""

import asyncio
import datetime
import functools
import hashlib
import json
import logging
from pathlib import Path
from typing import NamedTuple

from fedjax_ssp.config import Config, with_keys
from fedjax_ssp.data.summaries import Summary
from fedjax_ssp.deploy.masking.helper_client import HelperClient
from fedjax_ssp.deploy.sites.account import Account
from fedjax_ssp.deploy.sites.policy import Policy
from fedjax_ssp.deploy.sites.site import Home, Site
from fedjax_ssp.errors import Declined, InputError, RunError
from fedjax_ssp.net.https_client import Poller
from fedjax_ssp.net.trust.certificates import private_folder, read_private
from fedjax_ssp.net.trust.client import Client, Unreachable
from fedjax_ssp.net.trust.protocol import Refusal
from fedjax_ssp.net.wire import MAX_JSON_BYTES
from fedjax_ssp.scoring.tally import Row
from fedjax_ssp.storage.folder import locked, writing

_log = logging.getLogger(__name__)


class Joining(NamedTuple):
    invitation: Path | None
    keys: Path
    data: Path
    policy: Policy = Policy()  # those that this start gives
    url: str | None = None
    helper: Path | None = None  # its invitation
    accelerators: int | None = None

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


def join(joining: Joining) -> Row:
    """Return the final model's scores on the site's own held-out rows."""
    client = joining.client()
    client.key()
    secret = hashlib.sha256(b"table" + read_private(joining.keys / "site.key")).digest()
    policy, helper = joining.whole_policy(), HelperClient.find(joining.keys, joining.helper, joining.log_sent)
    account = joining.keys / (policy.account or "privacy.json")
    if policy.secure_sum and not helper:
        raise InputError("--secure-sum: needs an invitation from the helper, as --helper FILE")
    if helper and helper.invitation.fingerprint == client.invitation.fingerprint:
        raise InputError("--helper: is an invitation of the coordinator itself. The helper must be another party.")

    async def take_part() -> None:
        await client.enrol()
        await Poller(client, functools.partial(Site, home)).run(_parting_words)

    with locked(joining.keys), locked(account.parent, f".{account.name}.lock"):
        if policy != Policy.read(joining.keys):
            policy.write(joining.keys)
        masker = helper.introduce() if helper else None
        home = Home(
            client.invitation.name,
            joining.keys,
            joining.data,
            policy,
            secret,
            Account(account),
            masker,
            joining.accelerators,
        )
        try:
            asyncio.run(take_part())
        except Refusal as refusal:
            raise (RunError if home.jobs else InputError)(str(refusal)) from refusal
    return home.scores


def _parting_words(error: Exception) -> str:
    """Any other message could quote a cell or a path."""
    return str(error) if isinstance(error, Declined) else "it cannot go on, and its own screen says why"


def dry_run(joining: Joining, own_config: Config | None) -> tuple[Config, Summary]:
    """What the site would tell about its table. It asks for the config, but uses up no invitation."""
    policy = joining.whole_policy()
    try:
        config = policy.accept(asyncio.run(_fetch_config(joining.client())))
    except Refusal as refusal:
        raise InputError(str(refusal)) from refusal
    except Unreachable as trouble:
        source = "--config" if own_config else "the default keys; --config gives others"
        _log.warning("Cannot ask the coordinator how to read the table: %s. Using %s.", trouble, source)
        config = with_keys(own_config or Config(), {"runtime.engine": "sites", "data.test": None})
    return config, policy.own_file(config, joining.data, 0, b"a dry run", noised=lambda people: people).summary()


async def _fetch_config(client: Client) -> str:
    body, method = (b"", "GET") if client.is_enrolled else (client.applicant(), "POST")
    async with client.connected():
        reply = await client.request(method, "/config", body, "ask for the config", lambda: MAX_JSON_BYTES)
    return reply.body.decode(errors="replace")
