"""How a site and the coordinator reach the helper. Each has keys for it in the folder `helper` among its own."""

import asyncio
from collections.abc import Callable
from pathlib import Path

import numpy as np
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from fedjax_ssp.config import Config
from fedjax_ssp.errors import InputError, as_input_error
from fedjax_ssp.net import wire
from fedjax_ssp.net.trust.certificates import write_private
from fedjax_ssp.net.trust.client import Client
from fedjax_ssp.net.trust.invitation import Invitation
from fedjax_ssp.net.trust.protocol import SMALL_BODY, Refusal
from fedjax_ssp.sites.secure_aggregation.helper import SEALS
from fedjax_ssp.sites.secure_aggregation.masks import Masker, Seal


class HelperClient(Client):
    @staticmethod
    def find(
        keys: Path, invitation: Path | None, on_send: Callable[..., None] = lambda kind, size, **query: None
    ) -> "HelperClient | None":
        """Return the client, or None if this party has never had an invitation from a helper."""
        if invitation is None and not (keys / "helper/server.toml").exists():
            return None
        return HelperClient(keys / "helper", invitation, "the helper", on_send=on_send)

    @staticmethod
    def of_coordinator(config: Config, keys: Path, invitation: Path | None) -> "HelperClient | None":
        """Return the coordinator's enrolled client, or None if the config asks for no secure aggregation."""
        if not config.privacy.secure_sum:
            if invitation:
                raise InputError("--helper: nothing is masked unless privacy.secure_sum is set")
            return None
        if (client := HelperClient.find(keys, invitation)) is None:
            raise InputError("privacy.secure_sum: needs an invitation from a helper, as --helper FILE")
        client.introduce()
        return client

    @staticmethod
    def of_site(
        keys: Path, invitation: Path | None, coordinator: Invitation, is_required: bool, on_send: Callable[..., None]
    ) -> "HelperClient | None":
        """Return a site's client, if it has a helper. `is_required` says that its policy demands secure aggregation."""
        client = HelperClient.find(keys, invitation, on_send)
        if is_required and not client:
            raise InputError("--secure-sum: needs an invitation from the helper, as --helper FILE")
        if client and client.invitation.is_from_issuer_of(coordinator):
            raise InputError("--helper: is an invitation of the coordinator itself. The helper must be another party.")
        return client

    def introduce(self) -> Masker:
        """Enrol and fetch the helper's key, unless that has been done."""
        saved = self.folder / "seals.pub"
        was_enrolled = self.is_enrolled and saved.exists()

        async def fetch() -> None:
            await self.enrol()
            async with self.connected():
                if not was_enrolled:
                    write_private(saved, (await self.insist("GET", "/key")).body)
                await self.renew_if_due()

        try:
            asyncio.run(fetch())
        except Refusal as refusal:
            raise InputError(f"--helper: {refusal}") from refusal
        with as_input_error(f"{saved}: damaged"):
            if not isinstance(key := serialization.load_pem_public_key(saved.read_bytes()), ec.EllipticCurvePublicKey):
                raise ValueError("not an elliptic-curve key")
        return Masker(self.invitation.name, self.key(), key)

    def sum_of_masks(self, seals: list[Seal], length: int) -> np.ndarray:
        """Ask the helper once for the sum of these masks. Raise `Unreachable` or `Refusal`."""

        async def ask() -> bytes:
            async with self.connected():
                return (
                    await self.request("POST", "/sum", SEALS.dump_json(seals), "sum", lambda: SMALL_BODY + 4 * length)
                ).body

        try:
            return wire.tree_like(np.zeros(length, np.uint32), {"0": wire.decode(asyncio.run(ask())).get("masks")})
        except ValueError as error:
            raise Refusal(502, "the helper's answer cannot be read") from error
