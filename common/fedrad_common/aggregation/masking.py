"""Double masking with dropout recovery (Bonawitz et al., CCS 2017), for one aggregation.

1. Each site generates a seed and a key, and offers every participant an encrypted Shamir share of
   both.
2. It adds a keystream from its seed to its values. For each other offer it adds or subtracts a
   keystream from the key that the two sites agree on, and the other site does the opposite.
3. The survivors, which are the sites whose values arrived, reveal their shares of each survivor's
   seed and of each dropped site's key. The server then removes the masks that did not cancel.

Values are signed integers, and wrap around at the width of their type.
"""

import secrets
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Annotated

import numpy as np
from Crypto.Protocol.SecretSharing import Shamir
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from pydantic import BaseModel, Field

from fedrad_common.aggregation.secret_sharing import SecretRecovery
from fedrad_common.aggregation.sums import Sums

MIN_MASKED_SITES = 3  # with two, each could subtract its own values from the sum
SECRET_BYTES = 16  # the size that PyCryptodome's Shamir accepts, and the security level of X25519
_NONCE_BYTES = 12
_BLOCK_BYTES = 1 << 17  # stays in the CPU cache while every keystream is added to it

# HKDF labels. Journaled sums were masked with these values, so they must never change.
_SELF_MASK_LABEL = b"fedrad masking self"
_PAIR_MASK_LABEL = b"fedrad masking pair"
_EPHEMERAL_KEY_LABEL = b"fedrad masking key"
_SHARE_CIPHER_LABEL = b"fedrad masking box"

PublicKeyHex = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
SecretShareHex = Annotated[str, Field(pattern=r"^[0-9a-f]{32}$")]
_Keystream = tuple[bytes, int]  # an AES key, and 1 to add its stream or -1 to subtract it


class MaskingError(ValueError):
    """A request or a response violates the secure aggregation protocol."""


class MaskOffer(BaseModel):
    """A site's ephemeral public key and encrypted shares for one aggregation."""

    key: PublicKeyHex
    patients: int  # the number of patients behind the site's values
    boxes: dict[str, Annotated[str, Field(pattern=r"^[0-9a-f]{120}$")]]  # shares, by recipient

    def filter_for_recipient(self, site: str) -> MaskOffer:
        """Return a copy that has only the shares encrypted for `site`."""
        return self.model_copy(update={"boxes": {site: self.boxes[site]}})


def derive_public_key(private_key: bytes) -> str:
    """Return the X25519 public key of 32 private bytes, in hexadecimal."""
    return X25519PrivateKey.from_private_bytes(private_key).public_key().public_bytes_raw().hex()


def get_min_threshold(participant_count: int) -> int:
    """Return the smallest safe Shamir threshold, which is a majority.

    Each participant reveals a share of only one of a site's two secrets, so both cannot reach it.
    """
    return participant_count // 2 + 1


@dataclass(frozen=True)
class MaskingParticipant:
    """A site's view of one aggregation.

    `keys` maps every participant to its public key for the run. `context` identifies the
    aggregation: shares decrypt only if the sender and the recipient use the same context.
    """

    site: str
    private_key: bytes
    keys: Mapping[str, str]
    threshold: int
    context: str

    def encrypt_shares(self, recipient: str, offer: MaskOffer, shares: bytes) -> str:
        """Encrypt `shares` for `recipient`, and authenticate `offer` and the context with them."""
        nonce = secrets.token_bytes(_NONCE_BYTES)
        associated_data = self._build_associated_data(self.site, recipient, offer)
        return (nonce + self._get_cipher(recipient).encrypt(nonce, shares, associated_data)).hex()

    def decrypt_shares(self, offers: Mapping[str, MaskOffer]) -> dict[str, bytes]:
        """Return this site's shares of each sender's seed and key, which authenticates the offers.

        Raises `MaskingError` if an offer is not authentic, if this site has none, or if there are
        fewer than `threshold`.
        """
        if self.site not in offers:
            raise MaskingError(f"the offers do not include that of {self.site}")
        if len(offers) < self.threshold:
            raise MaskingError(f"{len(offers)} offers are below the threshold of {self.threshold}")
        shares = {}
        for sender, offer in offers.items():
            try:
                encrypted = bytes.fromhex(offer.boxes[self.site])
                shares[sender] = self._get_cipher(sender).decrypt(
                    encrypted[:_NONCE_BYTES],
                    encrypted[_NONCE_BYTES:],
                    self._build_associated_data(sender, self.site, offer),
                )
            except KeyError, InvalidTag:
                raise MaskingError(
                    f"the offer of {sender} is not authentic for this aggregation"
                ) from None
        return shares

    def reveal_shares(
        self, offers: Mapping[str, MaskOffer], survivors: Collection[str]
    ) -> dict[str, str]:
        """Return one share per offer: of the seed for a survivor, and of the key for the others.

        The caller must never reveal the shares of the same offers for two sets of survivors.
        Raises `MaskingError` if a survivor has no offer, or if there are fewer than `threshold`.
        """
        survivors = set(survivors)
        if not survivors <= offers.keys():
            raise MaskingError("the survivors include a site that made no offer")
        if len(survivors) < self.threshold:
            raise MaskingError(
                f"{len(survivors)} survivors are below the threshold of {self.threshold}"
            )
        return {
            sender: (shares[:SECRET_BYTES] if sender in survivors else shares[SECRET_BYTES:]).hex()
            for sender, shares in self.decrypt_shares(offers).items()
        }

    def _get_cipher(self, peer: str) -> AESGCM:
        return _create_share_cipher(self.private_key, self.keys[peer])

    def _build_associated_data(self, sender: str, recipient: str, offer: MaskOffer) -> bytes:
        return "\n".join([self.context, sender, recipient, offer.key, str(offer.patients)]).encode()


@dataclass(frozen=True)
class MaskGenerator:
    """A site's secrets for one aggregation: `secret` is the seed followed by the key material.

    Apply the masks only once. Two masked values would reveal their difference.
    """

    participant: MaskingParticipant
    secret: bytes = field(default_factory=lambda: secrets.token_bytes(2 * SECRET_BYTES), repr=False)

    def create_offer(self, patient_count: int) -> MaskOffer:
        """Split both secrets, and encrypt one share of each for every participant."""
        participant = self.participant
        offer = MaskOffer(
            key=derive_public_key(self._ephemeral_key), patients=patient_count, boxes={}
        )
        seed_shares, key_shares = (
            Shamir.split(participant.threshold, len(participant.keys), secret, False)
            for secret in (self.secret[:SECRET_BYTES], self.secret[SECRET_BYTES:])
        )
        recipients = sorted(participant.keys)
        for site, (_, seed), (_, key) in zip(recipients, seed_shares, key_shares, strict=True):
            offer.boxes[site] = participant.encrypt_shares(site, offer, seed + key)
        return offer

    def apply_masks(self, values: Sums, offers: Mapping[str, MaskOffer]) -> None:
        """Mask `values` in place. Raises `MaskingError` unless `offers` are authentic."""
        site = self.participant.site
        self.participant.decrypt_shares(offers)
        self_mask = (_derive_key(self.secret[:SECRET_BYTES], _SELF_MASK_LABEL), 1)
        pair_masks = _derive_pair_masks(site, self._ephemeral_key, offers, offers.keys() - {site})
        _add_keystreams(values, [self_mask, *pair_masks])

    @property
    def _ephemeral_key(self) -> bytes:
        return _derive_key(self.secret[SECRET_BYTES:], _EPHEMERAL_KEY_LABEL)


def remove_masks(
    total: Sums,
    participants: Collection[str],
    threshold: int,
    offers: Mapping[str, MaskOffer],
    survivors: Collection[str],
    revealed: Mapping[str, Mapping[str, str]],
) -> None:
    """Remove the masks from `total`, the sum of the survivors' values, in place.

    `revealed` maps each responding site to the result of its `reveal_shares`. Raises
    `MaskingError` if fewer than `threshold` sites responded, or if a recovered key is wrong.
    """
    if len(revealed) < threshold:
        raise MaskingError(f"{len(revealed)} sites revealed shares, and {threshold} are required")
    share_indices = {site: index for index, site in enumerate(sorted(participants), start=1)}
    holders = sorted(revealed)[:threshold]
    recovery = SecretRecovery([share_indices[holder] for holder in holders])
    keystreams: list[_Keystream] = []
    for site, offer in offers.items():
        shares = [bytes.fromhex(revealed[holder][site]) for holder in holders]
        secret = recovery.recover_secret(shares)
        if site in survivors:
            keystreams.append((_derive_key(secret, _SELF_MASK_LABEL), -1))
            continue
        ephemeral_key = _derive_key(secret, _EPHEMERAL_KEY_LABEL)
        if derive_public_key(ephemeral_key) != offer.key:
            raise MaskingError(f"the revealed shares do not reconstruct the key of {site}")
        keystreams += _derive_pair_masks(site, ephemeral_key, offers, survivors)
    _add_keystreams(total, keystreams)


def _derive_key(secret: bytes, label: bytes) -> bytes:
    return HKDF(SHA256(), 32, None, label).derive(secret)


def _derive_shared_key(private_key: bytes, public_key: str, label: bytes) -> bytes:
    peer_key = X25519PublicKey.from_public_bytes(bytes.fromhex(public_key))
    return _derive_key(X25519PrivateKey.from_private_bytes(private_key).exchange(peer_key), label)


@lru_cache(128)  # a site's peers keep their keys for the whole run
def _create_share_cipher(private_key: bytes, public_key: str) -> AESGCM:
    return AESGCM(_derive_shared_key(private_key, public_key, _SHARE_CIPHER_LABEL))


def _derive_pair_masks(
    site: str, private_key: bytes, offers: Mapping[str, MaskOffer], peers: Iterable[str]
) -> list[_Keystream]:
    keystreams = []
    for peer in peers:
        key = _derive_shared_key(private_key, offers[peer].key, _PAIR_MASK_LABEL)
        keystreams.append((key, 1 if site < peer else -1))
    return keystreams


def _add_keystreams(values: Sums, keystreams: Iterable[_Keystream]) -> None:
    encryptors = [
        (Cipher(algorithms.AES(key), modes.CTR(bytes(16))).encryptor(), sign)
        for key, sign in keystreams
    ]
    zeros = memoryview(bytes(_BLOCK_BYTES))
    buffer = bytearray(_BLOCK_BYTES + 16)
    for name in sorted(values):
        flat = values[name].reshape(-1, copy=False)
        block_size = _BLOCK_BYTES // flat.itemsize
        for start in range(0, flat.size, block_size):
            block = flat[start : start + block_size]
            mask = np.frombuffer(buffer, flat.dtype.newbyteorder("<"), block.size)
            for encryptor, sign in encryptors:
                encryptor.update_into(zeros[: block.nbytes], buffer)
                operation = np.add if sign > 0 else np.subtract
                operation(block, mask, out=block)
