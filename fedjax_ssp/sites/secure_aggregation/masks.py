"""The mask that hides an update, and the seal with which its seed goes to the helper (after Papaya, MLSys 2022)."""

import os
import time
from typing import Annotated, NamedTuple

import numpy as np
from cryptography.exceptions import InvalidSignature, InvalidTag
from cryptography.hazmat.primitives import hashes, hpke
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from pydantic import BaseModel, ConfigDict, Field

_SEED_BYTES = 32
_HPKE = hpke.Suite(hpke.KEM.P256, hpke.KDF.HKDF_SHA256, hpke.AEAD.AES_256_GCM)
_SIGNATURE = ec.ECDSA(hashes.SHA256())


def mask_of(seed: bytes, length: int) -> np.ndarray:
    """Return the key stream of AES-CTR. A seed is used once, so its counter may start at zero."""
    stream = Cipher(algorithms.AES(seed), modes.CTR(bytes(16))).encryptor().update(bytes(4 * length))
    return np.frombuffer(stream, "<u4")


class Seal(BaseModel):
    """A mask's seed, encrypted for the helper and signed by the site. The other fields are signed too."""

    model_config = ConfigDict(extra="forbid", ser_json_bytes="base64", val_json_bytes="base64")

    run: Annotated[str, Field(max_length=64)]
    device: Annotated[str, Field(max_length=64)]  # its name at the helper
    counter: Annotated[int, Field(ge=0, lt=2**63)]
    fewest: Annotated[int, Field(ge=2)]  # devices in any sum that holds this seed
    length: Annotated[int, Field(ge=1, le=2**31)]
    sealed_seed: Annotated[bytes, Field(max_length=200)] = b""
    signature: Annotated[bytes, Field(max_length=200)] = b""

    def context(self) -> bytes:
        return b"fedjax-ssp secure sum " + self.model_dump_json(exclude={"sealed_seed", "signature"}).encode()

    def open(self, sender: ec.EllipticCurvePublicKey, helper: ec.EllipticCurvePrivateKey) -> bytes:
        """Return the seed. Raise ValueError unless the sender made this very seal."""
        try:
            sender.verify(self.signature, self.context() + self.sealed_seed, _SIGNATURE)
            seed = _HPKE.decrypt(self.sealed_seed, helper, info=self.context())
        except (InvalidSignature, InvalidTag) as error:
            raise ValueError("forged") from error
        if len(seed) != _SEED_BYTES:
            raise ValueError("not a seed")
        return seed


class Masker(NamedTuple):
    """A site, as the helper knows it."""

    name: str
    key: ec.EllipticCurvePrivateKey
    helper: ec.EllipticCurvePublicKey

    def mask(self, integers: np.ndarray, run: str, fewest: int) -> tuple[np.ndarray, Seal]:
        """Return the integers under a fresh mask, and the seal of its seed."""
        # The time is a counter that also rises across restarts.
        seal = Seal(run=run, device=self.name, counter=time.time_ns(), fewest=fewest, length=len(integers))
        seed = os.urandom(_SEED_BYTES)
        seal.sealed_seed = _HPKE.encrypt(seed, self.helper, info=seal.context())
        seal.signature = self.key.sign(seal.context() + seal.sealed_seed, _SIGNATURE)
        return integers.view(np.uint32) + mask_of(seed, len(integers)), seal
