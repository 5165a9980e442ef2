"""A site's masking key, signed with its certificate's key so that other sites can verify it."""

import hashlib
from functools import lru_cache
from typing import Annotated, Self

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from pydantic import BaseModel, ConfigDict, Field

from fedrad_common.aggregation.masking import MaskingError, PublicKeyHex
from fedrad_common.config.study import MAX_SITES
from fedrad_common.transport.keys import load_key, serialize_public_key


class Peer(BaseModel):
    """A site's public masking key for one run, with its certificate and signature."""

    model_config = ConfigDict(frozen=True)

    key: PublicKeyHex
    certificate_pem: Annotated[str, Field(max_length=4000)]
    signature: Annotated[str, Field(pattern=r"^[0-9a-f]{1,400}$")]

    @classmethod
    def create_signed(cls, key: str, run_id: str, key_pem: str, certificate_pem: str) -> Self:
        """Sign the masking `key` for the run `run_id` with the private key `key_pem`."""
        signature = load_key(key_pem).sign(_build_claim(key, run_id), ec.ECDSA(hashes.SHA256()))
        return cls(key=key, certificate_pem=certificate_pem, signature=signature.hex())


@lru_cache(MAX_SITES)
def verify_peer(peer: Peer, site: str, run_id: str, authority_pem: str) -> str:
    """Verify the signature of a peer's masking key, and return the signing key's fingerprint.

    Raises `MaskingError` unless the authority issued the certificate to `site`, and its key signed
    the masking key for `run_id`.
    """
    try:
        certificate = x509.load_pem_x509_certificate(peer.certificate_pem.encode())
        certificate.verify_directly_issued_by(
            x509.load_pem_x509_certificate(authority_pem.encode())
        )
        signing_key = certificate.public_key()
        subject_names = [attribute.value for attribute in certificate.subject]
        if subject_names != [site] or not isinstance(signing_key, ec.EllipticCurvePublicKey):
            raise InvalidSignature
        signing_key.verify(
            bytes.fromhex(peer.signature), _build_claim(peer.key, run_id), ec.ECDSA(hashes.SHA256())
        )
    except ValueError, InvalidSignature:
        raise MaskingError(f"the masking key of {site} is not signed by that site") from None
    return compute_key_fingerprint(signing_key)


def compute_key_fingerprint(key: ec.EllipticCurvePublicKey) -> str:
    """Return the SHA-256 of a public key, which stays the same when its certificate is renewed."""
    return hashlib.sha256(serialize_public_key(key)).hexdigest()


def _build_claim(key: str, run_id: str) -> bytes:
    # Journaled sums hold signatures of this text, so it must never change.
    return f"fedrad masking key {key} for the run {run_id}".encode()
