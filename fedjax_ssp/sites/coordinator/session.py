"""What a coordinator does at the start of any kind of study."""

import logging
from pathlib import Path
from typing import NamedTuple

from aiohttp import web

from fedjax_ssp.config import KEYS, Config, code_references, flatten, given_keys, with_keys
from fedjax_ssp.config.sections.model import OWN_TRAINER
from fedjax_ssp.disclosure.study_names import ApprovalKind, StudyName
from fedjax_ssp.inputs import plugins
from fedjax_ssp.models.factory import require_known_model
from fedjax_ssp.net.trust.listener import Listener, read_applicant
from fedjax_ssp.setup.fitting import Earlier
from fedjax_ssp.setup.idle_data_keys import NOT_FOR_OWN_FILES
from fedjax_ssp.setup.idle_keys import refuse_keys, without_keys
from fedjax_ssp.setup.trainer_keys import refuse_keys_beside_trainers
from fedjax_ssp.sites.coordinator.offer import for_sites

_log = logging.getLogger(__name__)


class ServerAddress(NamedTuple):
    """Where a coordinator keeps its keys and listens."""

    keys: Path
    address: str
    helper: Path | None = None  # the helper's invitation, for secure aggregation


def for_real_sites(config: Config, earlier: Earlier = None) -> Config:
    """Return the config of a served study. `earlier` is the run that is being continued."""
    refuse_keys(config, NOT_FOR_OWN_FILES, earlier)
    if config.model.trainer or (earlier and earlier["keys"].get("model.trainer")):
        config = with_keys(config, {"model.trainer": OWN_TRAINER})  # a site's code is never the coordinator's to name
    given = given_keys(config)
    defaults = flatten(Config())
    # These are passed over, and not refused, so that the config of a rehearsal can be served as it is.
    unused = [key for key in given if KEYS[key].simulated]
    if shown := [key for key in unused if given[key] != defaults[key] and key != "data.devices"]:
        _log.info("The sites bring their own data and speeds, so these keys are not used: %s.", ", ".join(shown))
    require_known_model(config.model)
    for key, reference in code_references(config):
        plugins.load(reference, key)
    config = without_keys(config, unused)
    if config.model.trainer:
        refuse_keys_beside_trainers(config)
    return with_keys(config, {"runtime.engine": "sites"})


def offer_config(listener: Listener, config: Config, kind: StudyName) -> None:
    """Let invited sites fetch the config, for `join --dry-run`."""
    offer_text(listener, for_sites(config).model_dump_json(), kind)


def offer_text(listener: Listener, text: str, kind: ApprovalKind) -> None:
    """Let invited sites fetch a config or a protocol."""

    async def give(request: web.BaseRequest, name: str) -> web.Response:
        if not name:
            applicant = await read_applicant(request)
            listener.authority.check_invitation(applicant.name, applicant.secret)
        return web.Response(status=203, text=text, headers={"Study": kind})

    listener.route("GET /config", give)
    listener.route("POST /config", give, without_certificate=True)
