"""The server directory: the server's address, its certificate authority and its members."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from pathlib import Path
from typing import ClassVar, Self

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec
from filelock import FileLock
from pydantic import AwareDatetime, BaseModel

from fedrad_common.errors import UserError, suggest_alternative
from fedrad_common.settings_file import require_valid_name
from fedrad_common.storage import (
    JsonObject,
    Migrations,
    VersionedModel,
    create_private_directory,
    require_empty_directory,
)
from fedrad_common.transport.address import format_address, parse_ip_address
from fedrad_common.transport.invitation import Invitation
from fedrad_common.transport.keys import generate_key_pem, load_key
from fedrad_server.membership.authority import CertificateAuthority, get_certificate_fingerprint

_HOST_NAME_PATTERN = r"[a-z0-9]([a-z0-9._-]{0,250}[a-z0-9])?"
_INVITATION_USED_MESSAGE = (
    "this invitation has been used. Pass the state directory that used it, or ask for a new one."
)


class AccessDeniedError(Exception):
    """A certificate grants no access. The message is sent to the client."""


class ServerSettings(VersionedModel):
    """The content of `server.json`."""

    host: str
    port: int
    run: Path | None = None  # the directory of the most recently started run


class Member(BaseModel):
    """An invited site."""

    invitation: str  # the fingerprint of the newest invitation's certificate
    expires: AwareDatetime
    studies: list[str]
    validation_only: bool = False
    invitation_used: bool = False
    certificate_pem: str | None = None
    revoked: bool = False


def _add_validation_only(fields: JsonObject) -> JsonObject:
    sites = {site: {"validation_only": False} | member for site, member in fields["sites"].items()}
    return fields | {"sites": sites}


class _Members(VersionedModel):
    migrations: ClassVar[Migrations] = {1: _add_validation_only}

    version: int = 2
    sites: dict[str, Member] = {}  # noqa: RUF012


class ServerDirectory:
    """The state that commands and the running server share, through files."""

    def __init__(self, path: Path) -> None:
        if not (path / "server.json").is_file():
            raise UserError(
                f"{path} is not a server directory. Create one with `fedrad server init`."
            )
        self.path = path
        self.settings = ServerSettings.load(path / "server.json")
        self.authority = CertificateAuthority.load(path / "authority.json")

    @classmethod
    def create(cls, path: Path, host: str, port: int) -> Self:
        """Create a server directory with a new authority.

        Raises `UserError` if `path` is not empty, or if sites could not connect to `host`.
        """
        host = host.strip().strip("[]").lower()
        ip_address = parse_ip_address(host)
        if not ip_address and not re.fullmatch(_HOST_NAME_PATTERN, host):
            raise UserError(
                f"'{host}' is not a host name. Pass the name or IP address at which the sites "
                "reach this machine, such as fl.example.org, and the port with `--port`."
            )
        if ip_address and ip_address.is_unspecified:
            raise UserError(f"No site can connect to {host}. Pass this machine's own address.")
        require_empty_directory(path)
        create_private_directory(path)
        CertificateAuthority.create().save(path / "authority.json")
        ServerSettings(host=host, port=port).save(path / "server.json")
        return cls(path)

    @property
    def address(self) -> str:
        """The `host:port` that sites connect to."""
        return format_address(self.settings.host, self.settings.port)

    def set_current_run(self, run_path: Path) -> None:
        """Store the path of the run that `server status` shows."""
        self.settings.run = run_path.resolve()
        self.settings.save(self.path / "server.json")

    def load_members(self) -> dict[str, Member]:
        """Read every invited site by name, including revoked ones."""
        return _Members.load_or_default(self.path / "members.json").sites

    def invite_site(
        self,
        site: str,
        invitation_path: Path,
        studies: Sequence[str] = (),
        days: int = 1,
        *,
        validation_only: bool = False,
    ) -> Invitation:
        """Write an invitation that expires in `days` and replaces any earlier one for `site`.

        Raises `UserError` for an invalid name, or if `invitation_path` is another existing file.
        """
        for name in (site, *studies):
            require_valid_name(name)
        if invitation_path.exists() and not _is_invitation_for(invitation_path, site):
            raise UserError(
                f"{invitation_path} exists, and is not an invitation for {site}. Name a new file."
            )
        key_pem = generate_key_pem()
        lifetime = timedelta(days=days)
        invitation = Invitation(
            site=site,
            address=self.address,
            studies=list(studies),
            validation_only=validation_only,
            expires=datetime.now(UTC) + lifetime,
            authority_pem=self.authority.certificate_pem,
            certificate_pem=self.authority.issue_client_certificate(
                "invitation", load_key(key_pem).public_key(), lifetime
            ),
            key_pem=key_pem,
        )
        with self._edit_members() as members:
            for name in members:
                if name != site and name.casefold() == site.casefold():
                    raise UserError(f"There is already a site '{name}'. Use that spelling.")
            invitation.save(invitation_path)
            members[site] = Member(
                invitation=get_certificate_fingerprint(invitation.certificate_pem),
                expires=invitation.expires,
                studies=invitation.studies,
                validation_only=validation_only,
                # The site's current certificate stays valid until the new invitation is used.
                certificate_pem=members[site].certificate_pem if site in members else None,
            )
        return invitation

    def revoke_site(self, site: str) -> None:
        """Revoke the certificate and invitation of `site`. Raises `UserError` if it is unknown."""
        with self._edit_members() as members:
            if site not in members:
                advice = suggest_alternative(site, members) if members else "Invite one first."
                raise UserError(f"No site '{site}' was invited. {advice}")
            members[site].revoked = True
            members[site].certificate_pem = None

    def enrol_site(self, invitation_pem: str, signing_request_pem: bytes) -> str:
        """Exchange an invitation for a PEM client certificate. Idempotent for the same key.

        Raises `ValueError` for an invalid signing request, and `AccessDeniedError` if the
        invitation is invalid or was used with another key.
        """
        request = x509.load_pem_x509_csr(signing_request_pem)
        public_key = request.public_key()
        if not request.is_signature_valid or not isinstance(public_key, ec.EllipticCurvePublicKey):
            raise ValueError("the signing request is not valid")
        with self._edit_members() as members:
            site = _find_invited_site(members, invitation_pem)
            member = members[site]
            if not member.invitation_used:
                member.certificate_pem = self.authority.issue_client_certificate(site, public_key)
                member.invitation_used = True
            assert member.certificate_pem
            if _parse_subject(member.certificate_pem) != (site, public_key):
                raise AccessDeniedError(_INVITATION_USED_MESSAGE)
            return member.certificate_pem

    def check_certificate(self, certificate_pem: str) -> str:
        """Return the site that could enrol or connect with this certificate, changing nothing.

        Raises `AccessDeniedError` if there is none.
        """
        members = self.load_members()
        fingerprint = get_certificate_fingerprint(certificate_pem)
        if all(member.invitation != fingerprint for member in members.values()):
            return self.authenticate_site(certificate_pem)
        site = _find_invited_site(members, certificate_pem)
        if members[site].invitation_used:
            raise AccessDeniedError(_INVITATION_USED_MESSAGE)
        return site

    def renew_certificate(self, certificate_pem: str) -> str:
        """Issue a new certificate for the same site and key, or raise `AccessDeniedError`."""
        with self._edit_members() as members:
            site = self.authenticate_site(certificate_pem)
            _, public_key = _parse_subject(certificate_pem)
            assert isinstance(public_key, ec.EllipticCurvePublicKey)
            renewed_pem = self.authority.issue_client_certificate(site, public_key)
            members[site].certificate_pem = renewed_pem
            return renewed_pem

    def authenticate_site(self, certificate_pem: str) -> str:
        """Return the site of a certificate that TLS has verified, or raise `AccessDeniedError`.

        A certificate is accepted while its key is the site's current key. A renewal therefore
        does not invalidate the previous certificate, in case the site lost the response.
        """
        site, public_key = _parse_subject(certificate_pem)
        member = self.load_members().get(site)
        current_pem = member.certificate_pem if member else None
        if current_pem and _parse_subject(current_pem) == (site, public_key):
            return site
        raise AccessDeniedError(
            "this site's certificate was revoked or replaced. Ask for a new invitation."
        )

    @contextmanager
    def _edit_members(self) -> Iterator[dict[str, Member]]:
        with FileLock(self.path / "members.lock"):
            members = self.load_members()
            yield members
            _Members(sites=members).save(self.path / "members.json")


@lru_cache(1024)
def _parse_subject(certificate_pem: str) -> tuple[str, object]:
    """Return the certificate's common name and public key."""
    certificate = x509.load_pem_x509_certificate(certificate_pem.encode())
    (common_name,) = certificate.subject
    return str(common_name.value), certificate.public_key()


def _find_invited_site(members: dict[str, Member], invitation_pem: str) -> str:
    fingerprint = get_certificate_fingerprint(invitation_pem)
    for site, member in members.items():
        if (
            member.invitation == fingerprint
            and not member.revoked
            and datetime.now(UTC) < member.expires
        ):
            return site
    raise AccessDeniedError("this invitation was withdrawn or replaced. Ask for a new one.")


def _is_invitation_for(path: Path, site: str) -> bool:
    try:
        return Invitation.load(path).site == site
    except UserError:
        return False
