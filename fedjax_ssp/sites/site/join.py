"""`join`: a site enrols, takes part in one study or stays for many, and keeps a log of what it has sent."""

import asyncio
import datetime
import functools
import json
import logging
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from fedjax_ssp.config import Config, with_keys
from fedjax_ssp.config.sections.model import OWN_TRAINER
from fedjax_ssp.deploy.trainer_worker import OwnTrainer
from fedjax_ssp.disclosure import own_trainer
from fedjax_ssp.disclosure.description import released_description
from fedjax_ssp.disclosure.gate import fields_in
from fedjax_ssp.disclosure.studies import STUDIES
from fedjax_ssp.disclosure.study_names import KINDS, PROTOCOL, ApprovalKind
from fedjax_ssp.disclosure.wording import dry_run_text
from fedjax_ssp.errors import InputError, RunError
from fedjax_ssp.net.https_client import Poller
from fedjax_ssp.net.trust.certificates import key_in, private_folder
from fedjax_ssp.net.trust.client import Client, Unreachable
from fedjax_ssp.net.trust.protocol import SHUT_OUT, Refusal
from fedjax_ssp.net.wire import MAX_JSON_BYTES
from fedjax_ssp.scoring.tally import Row
from fedjax_ssp.sites.differential_privacy.account import Account
from fedjax_ssp.sites.secure_aggregation.helper_client import HelperClient
from fedjax_ssp.sites.site import protocols
from fedjax_ssp.sites.site.audit import AuditLog, site_secret
from fedjax_ssp.sites.site.data import SiteData
from fedjax_ssp.sites.site.endpoint import SiteEndpoint, farewell
from fedjax_ssp.sites.site.own_trainer import why_not_yet
from fedjax_ssp.sites.site.participation import log_unfinished_study
from fedjax_ssp.sites.site.policy import Policy
from fedjax_ssp.sites.site.policy_changes import change_policy
from fedjax_ssp.sites.site.review import Findings, Proposal, concerns_about, review_study, study_in_words
from fedjax_ssp.sites.site.state import SiteState
from fedjax_ssp.storage.folder import locked, writing

NO_DATA = Path(os.devnull)
_SHORTEST_PAUSE = 1
_LONGEST_PAUSE = 60
_DRY_RUN_SECRET = b"a dry run"
_log = logging.getLogger(__name__)


class Joining(NamedTuple):
    """The arguments of `join`."""

    invitation: Path | None
    keys: Path
    data: Path
    policy: Policy = Policy()  # the entries that this start adds
    url: str | None = None
    helper: Path | None = None  # the helper's invitation, for secure aggregation
    accelerators: int | None = None
    stays: bool = False
    trainer: Callable[[str], OwnTrainer] | None = None  # makes it, given the site's name; `data` is then `NO_DATA`

    def client(self) -> Client:
        if not (self.trainer or self.data.exists()):
            raise InputError(f"--data: {self.data} does not exist")
        return Client(self.keys, self.invitation, "the coordinator", self.url, self.log_sent)

    def whole_policy(self) -> Policy:
        return Policy.read(self.keys).updated(self.policy)

    def log_sent(self, kind: str, size: int, **query: str | int) -> None:
        """Record a message in `sent.jsonl` and in the audit log, before it is sent."""
        line = {"time": datetime.datetime.now(datetime.UTC).isoformat(), "kind": kind, "bytes": size, **query}
        private_folder(self.keys)
        with writing(self.keys / "sent.jsonl"), (self.keys / "sent.jsonl").open("a", encoding="utf-8") as log:
            log.write(json.dumps(line) + "\n")
        key_in(self.keys / "site.key")
        AuditLog(self.keys, site_secret(self.keys)).record("sent", kind=kind, bytes=size)


def join(joining: Joining) -> Row | None:
    """Take part. Return the new model's scores on the site's test split, or None after a study that leaves no model."""
    client = joining.client()
    trainer = joining.trainer(client.invitation.name) if joining.trainer else None
    client.key()
    policy = joining.whole_policy()
    if trainer and policy.max_epsilon:
        raise InputError(
            "--max-epsilon: needs DP-SGD (privacy.level = example), which cannot reach into your own trainer"
        )
    keys = joining.keys
    helper = HelperClient.of_site(keys, joining.helper, client.invitation, bool(policy.secure_sum), joining.log_sent)
    account_path = keys / (policy.account or "privacy.json")
    with locked(keys), locked(account_path.parent, f".{account_path.name}.lock"):
        # These two come first, so that a start that fails at them leaves the saved policy as it was.
        masker = helper.introduce() if helper else None
        account = Account(account_path)
        state = SiteState(
            client.invitation.name,
            keys,
            joining.data,
            change_policy(keys, joining.policy),
            site_secret(keys),
            account=account,
            masker=masker,
            accelerators=joining.accelerators,
            stays=joining.stays,
            coordinator=_name_of_coordinator(client),
            trainer=trainer,
        )
        log_unfinished_study(keys, state.log)
        try:
            asyncio.run(_take_part(client, state))
        except Refusal as refusal:
            raise (RunError if state.display.jobs else InputError)(str(refusal)) from refusal
    if state.display.has_model:
        return state.display.scores
    state.display.show("The study is finished")
    return None


def _name_of_coordinator(client: Client) -> str:
    return f"the coordinator at {client.invitation.url}"


async def _take_part(client: Client, state: SiteState) -> None:
    await client.enrol()
    if state.stays:
        await _stay(client, state)
    else:
        await Poller(client, functools.partial(SiteEndpoint, state)).run(farewell)


async def _stay(client: Client, state: SiteState) -> None:
    """Take part in one study after another, until the site is shut out."""
    _log.info("This site stays for one study after another, until it is stopped.")
    pause = _SHORTEST_PAUSE
    while True:
        started = time.monotonic()
        try:
            await Poller(client, functools.partial(SiteEndpoint, state), stays=True).run(farewell)
        except (InputError, RunError, Refusal) as error:
            if isinstance(error, Refusal) and error.status in SHUT_OUT:
                raise
            _log.warning("This site has left the study, and stays for the next: %s", error)
        pause = _SHORTEST_PAUSE if time.monotonic() - started > _LONGEST_PAUSE else min(2 * pause, _LONGEST_PAUSE)
        await asyncio.sleep(pause)


def dry_run(joining: Joining, own_config: Config | None) -> str:
    """Return what the site would disclose about its table. It asks for the config, but uses up no invitation."""
    policy = joining.whole_policy()
    client = joining.client()
    proposal = _proposal(client, policy, own_config)
    secret = site_secret(joining.keys) if (joining.keys / "site.key").exists() else _DRY_RUN_SECRET
    trainer = joining.trainer(client.invitation.name) if joining.trainer else None
    asker = _name_of_coordinator(client)
    state = SiteState(
        client.invitation.name, joining.keys, joining.data, policy, secret, coordinator=asker, trainer=trainer
    )
    if trainer or (isinstance(proposal, Proposal) and proposal.config.model.trainer):
        lines, concerns = _trainer_in_advance(state, proposal)
    elif isinstance(proposal, Proposal):
        lines, concerns = _study_in_advance(state, proposal)
    else:
        review = protocols.review_protocol(state, proposal, {})
        for analysis, error in review.errors.items():
            raise InputError(f"analysis {analysis}: {error}") from error
        lines, concerns = [review.study.words], review.study.concerns
    if concerns:
        lines += ["  Why it could not be approved automatically:", *(f"    {concern}" for concern in concerns)]
    return "\n".join([*lines, "Nothing about the table has been sent."])


def _trainer_in_advance(state: SiteState, proposal: Proposal | protocols.Accepted) -> tuple[list[str], list[str]]:
    """Like `_study_in_advance`, for a run in which the sites bring their own trainers."""
    if not (isinstance(proposal, Proposal) and proposal.kind == "train"):
        raise InputError("--trainer: the coordinator's study is no training run")
    keys = {"model.trainer": OWN_TRAINER}
    if proposal.config.model.name == "auto":  # the coordinator has yet to learn that the sites bring trainers
        keys["model.name"] = Config().model.name
    proposal = proposal._replace(config=with_keys(proposal.config, keys))
    why_not_yet(state.trainer, proposal.config)
    assert state.trainer
    sent = own_trainer.released_description(state.trainer.description, proposal.config.privacy.smallest_cell)
    values = sent._asdict() | {"weights": [(weight.name, list(weight.shape), weight.dtype) for weight in sent.weights]}
    lines = [study_in_words(state, proposal, Findings())]
    lines.append(dry_run_text("train", proposal.config, {"open.trainer": values}))
    return lines, concerns_about(state, proposal, Findings())


def _study_in_advance(state: SiteState, proposal: Proposal) -> tuple[list[str], list[str]]:
    """Return the lines of a dry run of one study, and why it could not be approved automatically."""
    kind, config = proposal.kind, proposal.config
    findings = review_study(state, proposal)
    if findings.error:
        raise findings.error
    lines = [study_in_words(state, proposal, findings)]
    if STUDIES[kind].sends_summary:
        data = SiteData(state.data.path, _DRY_RUN_SECRET)
        if config.privacy.level == "example":
            file = data.split_privately(config, state.consent(), noised=lambda people: people)
        else:
            file = data.split(config, state.consent(), proposal.place)
        lines.append(dry_run_text(kind, config, fields_in("open", {"summary": json.dumps(file.summary())})))
        lines.append("  These figures can differ a little in the study, by which rows are held out and by any noise.")
    elif findings.table and (description := released_description(findings.table)):
        lines.append(dry_run_text(kind, config, fields_in(kind, description._asdict())))
    return lines, concerns_about(state, proposal, findings)


def _proposal(client: Client, policy: Policy, own_config: Config | None) -> Proposal | protocols.Accepted:
    """Return the coordinator's study or, if that cannot be reached, training with the site's own config."""
    try:
        kind, text = asyncio.run(_fetch_config(client))
    except Refusal as refusal:
        raise InputError(str(refusal)) from refusal
    except Unreachable as trouble:
        source = "--config" if own_config else "the default keys; --config gives others"
        _log.warning("Cannot ask the coordinator how to read the table: %s. Using %s.", trouble, source)
        return Proposal("train", with_keys(own_config or Config(), {"runtime.engine": "sites", "data.test": None}))
    return protocols.accepted_by(policy, text) if kind == PROTOCOL else Proposal(kind, policy.accept(text, kind))


async def _fetch_config(client: Client) -> tuple[ApprovalKind, str]:
    body, method = (b"", "GET") if client.is_enrolled else (client.applicant(), "POST")
    async with client.connected():
        reply = await client.request(method, "/config", body, "ask for the config", lambda: MAX_JSON_BYTES)
    kinds: tuple[ApprovalKind, ...] = (*KINDS, PROTOCOL)
    kind: ApprovalKind = next((kind for kind in kinds if kind == reply.headers.get("Study")), "train")
    return kind, reply.body.decode(errors="replace")
