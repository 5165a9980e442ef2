"""The federation's certificate authority."""

import secrets
from datetime import UTC, datetime, timedelta
from typing import Self

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from fedrad_common.storage import VersionedModel
from fedrad_common.transport.address import parse_ip_address
from fedrad_common.transport.keys import generate_key_pem, load_key

AUTHORITY_LIFETIME = timedelta(days=20 * 365)
CERTIFICATE_LIFETIME = timedelta(days=2 * 365)
CLOCK_SKEW = timedelta(days=1)


def get_certificate_fingerprint(certificate_pem: str) -> str:
    """Return the certificate's SHA-256 fingerprint in hexadecimal."""
    certificate = x509.load_pem_x509_certificate(certificate_pem.encode())
    return certificate.fingerprint(hashes.SHA256()).hex()


def _create_name(common_name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, common_name)])


def _create_builder(
    subject: x509.Name,
    public_key: ec.EllipticCurvePublicKey,
    lifetime: timedelta,
    *,
    is_authority: bool = False,
) -> x509.CertificateBuilder:
    now = datetime.now(UTC)
    builder = x509.CertificateBuilder(
        subject_name=subject,
        public_key=public_key,
        serial_number=x509.random_serial_number(),
        not_valid_before=now - CLOCK_SKEW,
        not_valid_after=now + lifetime,
    )
    constraints = x509.BasicConstraints(ca=is_authority, path_length=0 if is_authority else None)
    return builder.add_extension(constraints, critical=True)


def _sign_certificate(builder: x509.CertificateBuilder, issuer: x509.Name, key_pem: str) -> str:
    certificate = builder.issuer_name(issuer).sign(load_key(key_pem), hashes.SHA256())
    return certificate.public_bytes(serialization.Encoding.PEM).decode()


class CertificateAuthority(VersionedModel):
    """A private key and its self-signed certificate, stored as `authority.json`."""

    private = True

    key_pem: str
    certificate_pem: str

    @classmethod
    def create(cls) -> Self:
        """Create an authority with a new key."""
        key_pem = generate_key_pem()
        name = _create_name(f"fedrad authority {secrets.token_hex(4)}")
        public_key = load_key(key_pem).public_key()
        builder = _create_builder(name, public_key, AUTHORITY_LIFETIME, is_authority=True)
        return cls(key_pem=key_pem, certificate_pem=_sign_certificate(builder, name, key_pem))

    def issue_client_certificate(
        self, name: str, public_key: ec.EllipticCurvePublicKey, lifetime: timedelta | None = None
    ) -> str:
        """Return a PEM client certificate. `lifetime` defaults to `CERTIFICATE_LIFETIME`."""
        builder = _create_builder(_create_name(name), public_key, lifetime or CERTIFICATE_LIFETIME)
        return self._issue_certificate(builder, ExtendedKeyUsageOID.CLIENT_AUTH)

    def issue_server_certificate(self, host: str, public_key: ec.EllipticCurvePublicKey) -> str:
        """Return a PEM server certificate for `host`, a DNS name or an IP address."""
        ip_address = parse_ip_address(host)
        alternative_name = x509.IPAddress(ip_address) if ip_address else x509.DNSName(host)
        builder = _create_builder(_create_name("fedrad server"), public_key, CERTIFICATE_LIFETIME)
        builder = builder.add_extension(
            x509.SubjectAlternativeName([alternative_name]), critical=False
        )
        return self._issue_certificate(builder, ExtendedKeyUsageOID.SERVER_AUTH)

    def _issue_certificate(
        self, builder: x509.CertificateBuilder, key_usage: x509.ObjectIdentifier
    ) -> str:
        issuer = x509.load_pem_x509_certificate(self.certificate_pem.encode()).subject
        builder = builder.add_extension(x509.ExtendedKeyUsage([key_usage]), critical=False)
        return _sign_certificate(builder, issuer, self.key_pem)
