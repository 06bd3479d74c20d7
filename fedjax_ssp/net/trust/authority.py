"""A server's folder of keys: its certificate authority, and who has been invited."""

import hashlib
import hmac
import secrets
import ssl
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

import filelock
from cryptography import x509
from pydantic import BaseModel
from yarl import URL

from fedjax_ssp.errors import InputError, as_input_error, suggest
from fedjax_ssp.net.trust import certificates
from fedjax_ssp.net.trust.certificates import PEM, key_in, read_certificate, write_private
from fedjax_ssp.net.trust.invitation import Invitation, checked_name, checked_url
from fedjax_ssp.net.trust.protocol import Refusal, Status


class Member(BaseModel):
    secret_sha256: str
    expires: float
    is_used: bool = False
    certificate: str | None = None  # the only one that counts
    is_revoked: bool = False


class _Register(BaseModel):
    format_version: Literal[1] = 1
    members: dict[str, Member] = {}


class Authority:
    """`invite` and `revoke` may run beside a server, which sees their changes at once."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._file = folder / "invited.json"
        self._certificate = folder / "authority.crt"
        self._server = folder / "server.crt"
        self._read: tuple[tuple[int, ...], _Register] | None = None

    def require(self) -> None:
        """Raise unless the folder holds an authority whose files can be read."""
        if not self._file.exists():
            raise InputError(f"--keys: {self.folder} has no authority. Run fedjax-ssp invite with that folder first.")
        self.members()
        self._key()

    def members(self) -> dict[str, Member]:
        with as_input_error(f"{self._file}: damaged"):
            status = self._file.stat()
            read = self._read  # another thread may drop it
            version = status.st_mtime_ns, status.st_ino, status.st_size
            if not read or read[0] != version:
                self._read = read = version, _Register.model_validate_json(self._file.read_bytes())
        return read[1].members

    def expected(self) -> list[str]:
        """Return the names that can come: not revoked, and enrolled or with an invitation that still works."""
        members = self.members().items()
        return [
            name
            for name, member in members
            if not member.is_revoked and (member.certificate or member.expires > time.time())
        ]

    def invite(self, name: str, url: str, seconds: float, out: Path) -> Invitation:
        """Write an invitation. It voids an earlier one for the name and, once used, the name's certificate."""
        name = checked_name(name)
        url = checked_url(url, "--url")
        secret = secrets.token_hex(24)
        if (self.folder / "site.key").exists():
            raise InputError(f"--keys: {self.folder} holds a site's keys. The authority needs a folder of its own.")
        if out.exists():
            _refuse_to_overwrite(out, name)
        certificates.private_folder(self.folder)
        with self._changing() as members:
            authority = self._certify_host((URL(url).raw_host or "").rstrip("."))  # TLS names have no final dot
            invitation = Invitation(
                name, url, secret, certificates.fingerprint(authority), authority.public_bytes(PEM).decode()
            )
            invitation.write(out)
            still_valid = members[name].certificate if name in members and not members[name].is_revoked else None
            members[name] = Member(
                secret_sha256=_hashed(secret), expires=time.time() + seconds, certificate=still_valid
            )
        return invitation

    def revoke(self, name: str) -> None:
        self.require()
        with self._changing() as members:
            if (name := checked_name(name)) not in members:
                raise InputError(f"NAME: {name!r} was never invited.{suggest(name, members)}")
            members[name].is_revoked = True

    def check_invitation(self, name: str, secret: str, may_be_used: bool = False) -> Member:
        member = self.members().get(name)
        if member is None or not hmac.compare_digest(member.secret_sha256, _hashed(secret)):
            raise Refusal(
                Status.NOT_A_MEMBER, "this invitation is unknown, or a newer one has replaced it. Ask for a new one."
            )
        if member.is_revoked:
            raise Refusal(Status.NOT_A_MEMBER, f"{name!r} has been revoked")
        if member.is_used and not may_be_used:
            raise Refusal(Status.NOT_A_MEMBER, _USED)
        if not member.is_used and member.expires < time.time():
            raise Refusal(
                Status.NOT_A_MEMBER,
                f"this invitation expired on {time.asctime(time.gmtime(member.expires))} UTC. Ask for a new one.",
            )
        return member

    def enrol(self, name: str, secret: str, request: str) -> str:
        """Return the certificate. The same key may ask again, since an answer can be lost."""
        member = self.check_invitation(name, secret, may_be_used=True)
        key = certificates.requested_key(request)
        if member.is_used:
            if certificates.public_key_in(member.certificate or "") != key:
                raise Refusal(Status.NOT_A_MEMBER, _USED)
            return member.certificate or ""
        with self._changing() as members:
            self.check_invitation(name, secret)
            issued = certificates.member_certificate(name, key, self._key()).public_bytes(PEM).decode()
            members[name].is_used = True
            members[name].certificate = issued
        return issued

    def renew(self, name: str) -> str:
        """Return the member's certificate, for the same key, and the authority's."""
        with self._changing() as members:
            issued = x509.load_pem_x509_certificate((members[name].certificate or "").encode())
            if certificates.is_due(issued) and isinstance(
                key := issued.public_key(), certificates.ec.EllipticCurvePublicKey
            ):
                issued = certificates.member_certificate(name, key, self._key())
            members[name].certificate = pem = issued.public_bytes(PEM).decode()
        return pem + read_certificate(self._certificate).public_bytes(PEM).decode()

    def renew_own(self) -> bool:
        """Renew the authority's and the server's certificates if they are due. Return whether they were."""
        if not any(certificates.is_due(read_certificate(path)) for path in (self._certificate, self._server)):
            return False
        with self._changing():
            key = self._key()
            server = key_in(self.folder / "server.key").public_key()
            write_private(self._certificate, certificates.authority_certificate(key).public_bytes(PEM))
            write_private(self._server, certificates.server_certificate(server, self.hosts(), key).public_bytes(PEM))
        return True

    def identify(self, certificate: bytes) -> str:
        """Return the name of whoever presents this certificate, which TLS has checked."""
        presented = x509.load_der_x509_certificate(certificate)
        member = self.members().get(name := certificates.name_in(presented))
        if member and member.is_revoked:
            raise Refusal(Status.NOT_A_MEMBER, f"{name!r} has been revoked")
        if (
            not (member and member.certificate)
            or certificates.public_key_in(member.certificate) != presented.public_key()
        ):
            raise Refusal(Status.NOT_A_MEMBER, f"a newer invitation for {name!r} has replaced this certificate")
        return name

    def server_context(self) -> ssl.SSLContext:
        """Return the TLS settings. A client with no certificate gets through, since that is how a site enrols."""
        authority = read_certificate(self._certificate).public_bytes(PEM).decode()
        context = certificates.tls_context(ssl.PROTOCOL_TLS_SERVER, authority)
        context.verify_mode = ssl.CERT_OPTIONAL
        self.present(context)
        return context

    def present(self, context: ssl.SSLContext) -> None:
        """Load today's certificates into a server's TLS settings."""
        key_in(self.folder / "server.key")
        context.load_verify_locations(cadata=read_certificate(self._certificate).public_bytes(PEM).decode())
        with as_input_error(f"{self._server}: damaged"):
            context.load_cert_chain(self._server, self.folder / "server.key")

    def hosts(self) -> list[str]:
        return certificates.hosts_in(read_certificate(self._server)) if self._server.exists() else []

    def _key(self) -> certificates.ec.EllipticCurvePrivateKey:
        if self._certificate.exists() and not (self.folder / "authority.key").exists():
            raise InputError(f"--keys: {self.folder} has lost its authority.key")
        return key_in(self.folder / "authority.key")

    def _certify_host(self, host: str) -> x509.Certificate:
        """Add a host to the server's certificate. Return the authority's certificate."""
        key = self._key()
        hosts = self.hosts()
        if not self._certificate.exists():
            write_private(self._certificate, certificates.authority_certificate(key).public_bytes(PEM))
        if host not in hosts:
            server = key_in(self.folder / "server.key").public_key()
            write_private(self._server, certificates.server_certificate(server, [*hosts, host], key).public_bytes(PEM))
        return read_certificate(self._certificate)

    @contextmanager
    def _changing(self) -> Iterator[dict[str, Member]]:
        with filelock.FileLock(self.folder / ".invited.lock", mode=0o600):
            self._read = None
            register = _Register(members=self.members() if self._file.exists() else {}).model_copy(deep=True)
            yield register.members
            write_private(self._file, register.model_dump_json(indent=2).encode())
            self._read = None


_USED = "this invitation has been used already. If that was not you, tell the coordinator; else ask for a new one."


def _hashed(secret: str) -> str:
    return hashlib.sha256(secret.encode()).hexdigest()


def _refuse_to_overwrite(out: Path, name: str) -> None:
    try:
        holder = Invitation.read(out).name
    except InputError:
        holder = None
    if holder != name and (out.is_dir() or out.stat().st_size):
        raise InputError(f"--out: {out} exists, and is no earlier invitation for {name!r}")
