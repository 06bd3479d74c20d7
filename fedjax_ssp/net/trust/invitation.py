"""The file with which a site first reaches a server."""

import ipaddress
import re
import tomllib
import unicodedata
from pathlib import Path
from typing import NamedTuple

import tomli_w
from cryptography import x509
from pydantic import TypeAdapter
from yarl import URL

from fedjax_ssp.errors import InputError, as_input_error
from fedjax_ssp.inputs.text import read_text
from fedjax_ssp.net.trust.certificates import fingerprint, public_key_in, write_private

_MAX_NAME_BYTES = 64
_MAX_FILE_LENGTH = 2**16
_HEADING = (
    "# An invitation for `fedjax-ssp join`. Whoever holds it can take this name, once, so hand it over privately.\n"
)


class Invitation(NamedTuple):
    name: str
    url: str
    secret: str  # empty once it has been used
    fingerprint: str
    authority: str  # its certificate

    def is_from_issuer_of(self, other: "Invitation") -> bool:
        return public_key_in(self.authority) == public_key_in(other.authority)

    def write(self, path: Path) -> None:
        with as_input_error(f"{path}: cannot be written"):
            write_private(path, (_HEADING + tomli_w.dumps(self._asdict(), multiline_strings=True)).encode())

    @staticmethod
    def read(path: Path) -> "Invitation":
        text = read_text(path)[:_MAX_FILE_LENGTH]
        with as_input_error(f"{path}: not a whole invitation; ask for the file again"):
            keys = tomllib.loads(text)
            found = TypeAdapter(Invitation).validate_python([keys[name] for name in Invitation._fields])
            if fingerprint(x509.load_pem_x509_certificate(found.authority.encode())) != found.fingerprint:
                raise ValueError("its fingerprint is not that of its authority")
        return found._replace(name=checked_name(found.name), url=checked_url(found.url, str(path)))


def checked_name(name: str) -> str:
    name = unicodedata.normalize("NFC", name).strip()
    if not name or not name.isprintable() or len(name.encode()) > _MAX_NAME_BYTES:
        raise InputError(f"NAME: must be printable text of 1 to {_MAX_NAME_BYTES} bytes, but is {name[:80]!r}")
    return name


def checked_url(text: str, key: str) -> str:
    expected = f"{key}: must be https://HOST:PORT, as the sites reach it, but is {text[:200]!r}"
    with as_input_error(expected):
        url = URL(text.strip())
        host = url.raw_host or ""
        if url.scheme != "https" or not url.port or url.path_qs != "/" or url.user:
            raise InputError(expected)
        is_address = ":" in host or re.fullmatch("[0-9.]*", host)
        if ipaddress.ip_address(host).is_unspecified if is_address else not re.fullmatch(r"[\w.-]{1,253}", host):
            raise InputError(f"{expected}. The address to bind goes in --listen.")
    return str(url.origin())
