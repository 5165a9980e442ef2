"""The P-256 keys and the validity periods of a federation's certificates."""

from datetime import UTC, datetime

from cryptography import x509
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec


def generate_key_pem() -> str:
    """Generate a private key, as unencrypted PKCS #8 PEM."""
    key = ec.generate_private_key(ec.SECP256R1())
    return key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    ).decode()


def load_key(pem: str) -> ec.EllipticCurvePrivateKey:
    """Parse the output of `generate_key_pem`."""
    key = serialization.load_pem_private_key(pem.encode(), None)
    assert isinstance(key, ec.EllipticCurvePrivateKey)
    return key


def serialize_public_key(key: ec.EllipticCurvePublicKey) -> bytes:
    """Return the key as DER-encoded SubjectPublicKeyInfo."""
    return key.public_bytes(
        serialization.Encoding.DER, serialization.PublicFormat.SubjectPublicKeyInfo
    )


def get_seconds_until_renewal(certificate_pem: str) -> float:
    """Return the time until the middle of the validity period, which is negative once past.

    A site that is offline at that moment has the second half in which to renew.
    """
    certificate = x509.load_pem_x509_certificate(certificate_pem.encode())
    start, end = certificate.not_valid_before_utc, certificate.not_valid_after_utc
    return (start + (end - start) / 2 - datetime.now(UTC)).total_seconds()


def has_expired(certificate_pem: str) -> bool:
    """Return whether the certificate's validity period has ended, by this machine's clock."""
    certificate = x509.load_pem_x509_certificate(certificate_pem.encode())
    return certificate.not_valid_after_utc < datetime.now(UTC)
