"""`helper`: the second party of secure aggregation. It sees seeds, but never an update, masked or not."""

import asyncio
import hashlib
import logging
import sqlite3
import threading
from contextlib import closing
from pathlib import Path

import numpy as np
from aiohttp import web
from cryptography import x509
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec
from pydantic import TypeAdapter

from fedjax_ssp.errors import as_input_error
from fedjax_ssp.net import wire
from fedjax_ssp.net.trust.authority import Authority
from fedjax_ssp.net.trust.certificates import PEM, key_in
from fedjax_ssp.net.trust.listener import Listener, respond
from fedjax_ssp.net.trust.protocol import Refusal, Status, read_body
from fedjax_ssp.sites.secure_aggregation.masks import Seal, mask_of

SEALS = TypeAdapter(list[Seal])
_log = logging.getLogger(__name__)


class Helper:
    def __init__(self, authority: Authority) -> None:
        authority.require()
        self._authority = authority
        self._key = key_in(authority.folder / "seals.key")
        self._seeds = authority.folder / "seeds.sqlite"
        self._seeds.touch(0o600)
        with as_input_error(f"{self._seeds}: damaged"), closing(sqlite3.connect(self._seeds)) as used:
            used.execute("create table if not exists used (seed blob primary key, sum blob) without rowid")

    def public_key(self) -> bytes:
        return self._key.public_key().public_bytes(PEM, serialization.PublicFormat.SubjectPublicKeyInfo)

    def sum_of_masks(self, seals: list[Seal], asker: str) -> np.ndarray:
        """Return the sum of a group's masks. The same group may be asked for again, but no other may share a seed."""
        if len({(seal.run, seal.length) for seal in seals}) != 1:
            raise Refusal(Status.SUM_REFUSED, "the seeds are not all of one run")
        seeds = [self._open(seal, asker) for seal in seals]
        if (devices := len({seal.device for seal in seals})) < (fewest := max(seal.fewest for seal in seals)):
            raise Refusal(Status.SUM_REFUSED, f"too few devices: the sum has {devices}, and its seeds ask for {fewest}")
        self._use_once([hashlib.sha256(seed).digest() for seed in seeds])
        total = np.zeros(seals[0].length, np.uint32)
        for seed in seeds:
            total += mask_of(seed, len(total))
        return total

    def _open(self, seal: Seal, asker: str) -> bytes:
        member = self._authority.members().get(seal.device)
        if not member or member.is_revoked or not member.certificate or seal.device == asker:
            raise Refusal(Status.SUM_REFUSED, f"{seal.device!r} is not one of the helper's devices")
        sender = x509.load_pem_x509_certificate(member.certificate.encode()).public_key()
        assert isinstance(sender, ec.EllipticCurvePublicKey)
        try:
            return seal.open(sender, self._key)
        except ValueError:
            raise Refusal(Status.SUM_REFUSED, f"the seed of {seal.device!r} is forged or damaged") from None

    def _use_once(self, seeds: list[bytes]) -> None:
        """Record on the disk which sum the seeds belong to, and refuse any that belongs to another."""
        this_sum = hashlib.sha256(b"".join(sorted(seeds))).digest()
        with closing(sqlite3.connect(self._seeds)) as used, used:
            used.executemany("insert or ignore into used values (?, ?)", [(seed, this_sum) for seed in seeds])
            sums = {used.execute("select sum from used where seed = ?", [seed]).fetchone()[0] for seed in seeds}
            if sums != {this_sum} or len(set(seeds)) < len(seeds):
                raise Refusal(Status.SUM_REFUSED, "a seed is used twice")


def run_helper(keys: Path, address: str, stop: threading.Event) -> None:
    """Answer the coordinator's requests for sums of masks, until `stop` is set."""
    authority = Authority(keys)
    listener = Listener(authority, address)
    helper = Helper(authority)

    async def give_key(request: web.BaseRequest, name: str) -> web.Response:
        return web.Response(status=203, body=helper.public_key())

    async def give_sum(request: web.BaseRequest, name: str) -> web.StreamResponse:
        seals = SEALS.validate_json(await read_body(request.content, request.content_length, wire.MAX_JSON_BYTES))
        masks = await asyncio.to_thread(helper.sum_of_masks, seals, name)
        return await respond(request, wire.encode({"masks": masks}), {})

    listener.route("GET /key", give_key)
    listener.route("POST /sum", give_sum)
    with listener.running():
        stop.wait()
