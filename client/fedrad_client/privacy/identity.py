"""A site's private key and certificates."""

from pathlib import Path
from typing import ClassVar, Self

from fedrad_common.protocol.peers import compute_key_fingerprint
from fedrad_common.storage import Migrations, VersionedModel, add_fields
from fedrad_common.transport.invitation import Invitation
from fedrad_common.transport.keys import generate_key_pem, load_key


class Identity(VersionedModel):
    """The key with which a site authenticates to the server and signs its masking keys."""

    private = True
    migrations: ClassVar[Migrations] = {1: add_fields(authority_pem=None)}

    version: int = 2
    invitation_pem: str  # a different invitation requires a new enrolment
    key_pem: str
    certificate_pem: str | None = None  # None until the site has enrolled
    authority_pem: str | None = None  # verifies the peers' certificates

    @property
    def fingerprint(self) -> str:
        """The value that other sites list under `policy.peers`."""
        return compute_key_fingerprint(load_key(self.key_pem).public_key())

    @classmethod
    def load_or_create(cls, invitation: Invitation, path: Path) -> Self:
        """Load the identity at `path` if it is for `invitation`, or else create an unsaved one."""
        if path.exists():
            stored = cls.load(path)
            if stored.invitation_pem == invitation.certificate_pem:
                return stored
        return cls(invitation_pem=invitation.certificate_pem, key_pem=generate_key_pem())
