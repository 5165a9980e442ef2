"""Runs a site on fedrad's own gRPC transport."""

import os
from pathlib import Path

from flwr.app import Message, UserConfig
from flwr.clientapp import ClientApp

from fedrad_client.privacy.audit_log import AuditLog
from fedrad_client.privacy.identity import Identity
from fedrad_client.site import app as site_app
from fedrad_client.site import connection
from fedrad_client.site.state import SiteState
from fedrad_client.training.device import Device
from fedrad_common.errors import UserError
from fedrad_common.memory import retain_freed_memory
from fedrad_common.protocol.messages import FATAL_REJECTION_CODES, FinishResponse, MessageType
from fedrad_common.storage import lock_directory
from fedrad_common.transport.flower import create_context
from fedrad_common.transport.invitation import Invitation
from fedrad_common.transport.keys import load_key, serialize_public_key
from fedrad_common.transport.records import parse_body


class SiteStoppedError(UserError):
    """The site has sent the server a fatal rejection code."""


def start_site(
    invitation_file: Path,
    data_directory: Path,
    state_directory: Path,
    *,
    device: str = "auto",
    once: bool = False,
    config: UserConfig | None = None,
    app: ClientApp = site_app.app,
) -> None:
    """Enrol if necessary, and take part in studies: indefinitely, or with `once` until one ends.

    `config` extends the node config. Raises `SiteStoppedError` after a fatal rejection, and
    `UserError` for invalid arguments or if the server rejects the site.
    """
    invitation = Invitation.load(invitation_file)
    state = SiteState(state_directory)
    if not data_directory.is_dir():
        raise UserError(
            f"The data directory {data_directory} does not exist. Check the path, or the mount."
        )
    state.check_outside_data(data_directory)
    # An invalid device or site.yaml fails here, before the invitation is used.
    Device.from_name(device)
    state.load_settings()
    os.umask(0o077)  # keeps new files private even if another user owns the directory
    state.create_directory()
    retain_freed_memory()
    with lock_directory(state_directory, "client"):
        state.error_file.unlink(missing_ok=True)
        identity = _ensure_enrolled(invitation, state)
        node_config: UserConfig = {
            "site": invitation.site,
            "state": str(state_directory),
            "data": str(data_directory),
            "device": device,
            **(config or {}),
        }
        context = create_context(node_config=node_config)

        def save_renewed_identity(renewed: Identity) -> None:
            certificate = str(renewed.certificate_pem).encode()
            AuditLog(state.directory).record_message("in", "renew", [certificate])
            renewed.save(state.identity_file)

        replies = connection.serve_requests(
            invitation, identity, lambda message: app(message, context), save_renewed_identity
        )
        for reply in replies:
            if reply.has_error() and reply.error.code in FATAL_REJECTION_CODES:
                raise SiteStoppedError(state.error_file.read_text(encoding="utf-8"))
            if once and _is_final_reply(reply):
                return


def _is_final_reply(reply: Message) -> bool:
    if reply.metadata.message_type != MessageType.FINISH or not reply.has_content():
        return False
    return not parse_body(reply, FinishResponse).has_more_runs


def _ensure_enrolled(invitation: Invitation, state: SiteState) -> Identity:
    # The key is stored before enrolment, so that a crash cannot waste the single-use invitation.
    # It goes in a separate file, so that a rejected invitation cannot replace a valid identity.
    pending_file = state.identity_file.with_suffix(".pending.json")
    identity = Identity.load_or_create(invitation, state.identity_file)
    if not identity.certificate_pem:
        identity = Identity.load_or_create(invitation, pending_file)
        identity.save(pending_file)
        audit_log = AuditLog(state.directory)
        public_key = serialize_public_key(load_key(identity.key_pem).public_key())
        audit_log.record_message("out", "enrol", [public_key])
        identity.certificate_pem = connection.enroll_site(invitation, identity)
        audit_log.record_message("in", "enrol", [identity.certificate_pem.encode()])
        state.approve_studies(invitation.studies, validation_only=invitation.validation_only)
    identity.authority_pem = invitation.authority_pem
    identity.save(state.identity_file)
    pending_file.unlink(missing_ok=True)
    return identity
