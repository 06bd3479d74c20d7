"""Keys and X.509 certificates, and the files that hold them."""

import datetime
import ipaddress
import os
import ssl
from collections.abc import Iterable
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.types import CertificatePublicKeyTypes
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from fedjax_ssp.errors import InputError, as_input_error

PEM = serialization.Encoding.PEM
_VALID = datetime.timedelta(days=3650)
_CLOCK_SKEW = datetime.timedelta(days=1)
_AUTHORITY = "The authority of a fedjax-ssp federation"


def private_folder(path: Path) -> None:
    with as_input_error(f"--keys: {path} cannot be made"):
        path.mkdir(0o700, parents=True, exist_ok=True)


def write_private(path: Path, content: bytes) -> None:
    """Write a file that only its owner can read. It is written whole or not at all, and is flushed to the disk."""
    partial = path.with_name(f".{path.name}.partial")
    partial.unlink(missing_ok=True)
    with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)
    if os.name == "posix":
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def read_private(path: Path) -> bytes:
    with as_input_error(f"{path}: cannot be read"):
        if os.name == "posix" and path.stat().st_mode & 0o077:
            raise InputError(f"{path}: other users of this machine can read it. Run chmod 600 on it.")
        return path.read_bytes()


def key_in(path: Path) -> ec.EllipticCurvePrivateKey:
    """Return the private key in a file, which the first call makes."""
    if not path.exists():
        plain = serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        write_private(path, ec.generate_private_key(ec.SECP256R1()).private_bytes(PEM, *plain))
    with as_input_error(f"{path}: damaged"):
        key = serialization.load_pem_private_key(read_private(path), None)
        if not isinstance(key, ec.EllipticCurvePrivateKey):
            raise ValueError("not an elliptic-curve key")
    return key


def read_certificate(path: Path) -> x509.Certificate:
    with as_input_error(f"{path}: damaged"):
        return x509.load_pem_x509_certificate(path.read_bytes())


def fingerprint(certificate: x509.Certificate) -> str:
    return certificate.fingerprint(hashes.SHA256()).hex()


def is_due(certificate: x509.Certificate) -> bool:
    """Return whether a certificate is to be renewed, since half of its life is over."""
    start, end = certificate.not_valid_before_utc, certificate.not_valid_after_utc
    return datetime.datetime.now(datetime.UTC) > start + (end - start) / 2


def public_key_in(pem: str) -> CertificatePublicKeyTypes:
    """Return a certificate's key. A renewal keeps it, so it is what a party is known by."""
    return x509.load_pem_x509_certificate(pem.encode()).public_key()


def name_in(certificate: x509.Certificate) -> str:
    return str(certificate.subject.get_attributes_for_oid(NameOID.COMMON_NAME)[0].value)


def hosts_in(certificate: x509.Certificate) -> list[str]:
    return [
        str(name.value) for name in certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    ]


def signing_request(key: ec.EllipticCurvePrivateKey) -> str:
    request = x509.CertificateSigningRequestBuilder().subject_name(x509.Name([]))
    return request.sign(key, hashes.SHA256()).public_bytes(PEM).decode()


def requested_key(request: str) -> ec.EllipticCurvePublicKey:
    """Return the key in a signing request. Raise ValueError unless the sender holds that key."""
    parsed = x509.load_pem_x509_csr(request.encode())
    if not isinstance(key := parsed.public_key(), ec.EllipticCurvePublicKey) or not parsed.is_signature_valid:
        raise ValueError("not a signed request for an elliptic-curve key")
    return key


def authority_certificate(key: ec.EllipticCurvePrivateKey) -> x509.Certificate:
    usage = x509.KeyUsage(
        False, False, False, False, False, key_cert_sign=True, crl_sign=True, encipher_only=False, decipher_only=False
    )
    return _signed(_AUTHORITY, key.public_key(), key, [x509.BasicConstraints(ca=True, path_length=0), usage])


def server_certificate(
    key: ec.EllipticCurvePublicKey, hosts: Iterable[str], authority: ec.EllipticCurvePrivateKey
) -> x509.Certificate:
    names = x509.SubjectAlternativeName(map(_general_name, hosts))
    return _signed("server", key, authority, [x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), names])


def member_certificate(
    name: str, key: ec.EllipticCurvePublicKey, authority: ec.EllipticCurvePrivateKey
) -> x509.Certificate:
    """Return a certificate that is good only for a client, so that no member can pose as the server."""
    return _signed(name, key, authority, [x509.ExtendedKeyUsage([ExtendedKeyUsageOID.CLIENT_AUTH])])


def tls_context(protocol: ssl._SSLMethod, authority: str) -> ssl.SSLContext:
    """Return settings for TLS 1.3 that trust this authority and no other."""
    context = ssl.SSLContext(protocol)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.hostname_checks_common_name = False
    context.load_verify_locations(cadata=authority)
    return context


def _general_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)


def _signed(
    name: str, key: ec.EllipticCurvePublicKey, signer: ec.EllipticCurvePrivateKey, extensions: list[x509.ExtensionType]
) -> x509.Certificate:
    subject, issuer = (x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text)]) for text in (name, _AUTHORITY))
    now = datetime.datetime.now(datetime.UTC)
    builder = x509.CertificateBuilder(issuer, subject, key, x509.random_serial_number())
    builder = builder.not_valid_before(now - _CLOCK_SKEW).not_valid_after(now + _VALID)
    identifiers = [
        x509.SubjectKeyIdentifier.from_public_key(key),
        x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()),
    ]
    for extension in (*extensions, *identifiers):
        builder = builder.add_extension(
            extension, critical=isinstance(extension, x509.BasicConstraints | x509.KeyUsage)
        )
    return builder.sign(signer, hashes.SHA256())
