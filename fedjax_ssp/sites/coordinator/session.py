"""What a coordinator does at the start and the end of any kind of study."""

import logging
import time
from pathlib import Path
from typing import NamedTuple

from aiohttp import web

from fedjax_ssp.config import Config, code_references, flatten, given_keys, with_keys
from fedjax_ssp.inputs import plugins
from fedjax_ssp.models.factory import require_known_model
from fedjax_ssp.net.trust.listener import Listener, read_applicant
from fedjax_ssp.setup.fitting import Earlier
from fedjax_ssp.setup.idle_data_keys import NOT_FOR_OWN_FILES
from fedjax_ssp.setup.idle_keys import refuse_keys, without_keys
from fedjax_ssp.sites.coordinator.offer import for_sites
from fedjax_ssp.sites.coordinator.pool import SitePool
from fedjax_ssp.sites.site.policy_file import Kind

# These stand in for the sites in a rehearsal. They are passed over, so that its config can be served as it is.
_SIMULATED = (
    *("data.source", "data.devices", "data.partition", "data.alpha", "data.labels_per_device"),
    "runtime.address",
)
_REAL = ("fleet.concurrency", "fleet.turn")
_SECONDS_TO_HEAR = 0.5
_log = logging.getLogger(__name__)


class ServerAddress(NamedTuple):
    """Where a coordinator keeps its keys and listens."""

    keys: Path
    address: str
    helper: Path | None = None  # the helper's invitation, for secure aggregation


def for_real_sites(config: Config, earlier: Earlier = None) -> Config:
    """Return the config of a served study. `earlier` is the run that is being continued."""
    refuse_keys(config, NOT_FOR_OWN_FILES, earlier)
    given, defaults = given_keys(config), flatten(Config())
    unused = [key for key in given if key in _SIMULATED or (key.startswith("fleet.") and key not in _REAL)]
    if shown := [key for key in unused if given[key] != defaults[key] and key != "data.devices"]:
        _log.info("The sites bring their own data and speeds, so these keys are not used: %s.", ", ".join(shown))
    require_known_model(config.model)
    for key, reference in code_references(config):
        plugins.load(reference, key)
    return with_keys(without_keys(config, unused), {"runtime.engine": "sites"})


def offer_config(listener: Listener, config: Config, kind: Kind) -> None:
    """For `join --dry-run`."""
    text = for_sites(config).model_dump_json()

    async def give(request: web.BaseRequest, name: str) -> web.Response:
        if not name:
            applicant = await read_applicant(request)
            listener.authority.check_invitation(applicant.name, applicant.secret)
        return web.Response(status=203, text=text, headers={"Study": kind})

    listener.route("GET /config", give)
    listener.route("POST /config", give, without_certificate=True)


def send_away(pool: SitePool, reason: str) -> None:
    pool.send_away(reason)
    time.sleep(_SECONDS_TO_HEAR)
