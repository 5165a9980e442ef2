"""The site on Flower's own runtimes, which have no invitations and no persistent process.

The node config has `site`, `state`, `data` and optionally `device`. The server certifies the
site's key by message, so that the sites can verify each other's masking keys.
"""

import logging
import os
from dataclasses import replace
from pathlib import Path

from flwr.app import Context, Message
from flwr.clientapp import ClientApp
from flwr.clientapp.typing import ClientAppCallable

from fedrad_client.privacy.audit_log import AuditLog
from fedrad_client.privacy.identity import Identity
from fedrad_client.site.app import create_app, create_rejection
from fedrad_client.site.state import SiteState
from fedrad_common.errors import UserError
from fedrad_common.protocol.messages import (
    CERTIFY,
    INTRODUCE,
    CertifyRequest,
    IntroduceResponse,
    RejectionCode,
)
from fedrad_common.storage import lock_directory
from fedrad_common.transport.flower import forward_logs_to_flower
from fedrad_common.transport.frames import serialize_to_buffers
from fedrad_common.transport.keys import generate_key_pem, load_key, serialize_public_key
from fedrad_common.transport.records import create_content, parse_body

log = logging.getLogger("fedrad")

# Separate from `identity.json`, so that one state directory can serve both transports.
IDENTITY_FILE = "flower-identity.json"


def _run_with_site_state(
    message: Message, context: Context, call_next: ClientAppCallable
) -> Message:
    """Validate the node config, and lock the state directory while a message is handled."""
    forward_logs_to_flower()
    config = context.node_config
    try:
        missing = sorted({"site", "state", "data"} - config.keys())
        if missing:
            raise UserError(f"Set {', '.join(missing)} in the SuperNode's --node-config.")
        os.umask(0o077)
        state = SiteState(Path(str(config["state"])))
        state.check_outside_data(Path(str(config["data"])))
        state.create_directory()
        config = {**config, "warm": False, "identity": IDENTITY_FILE}
        with lock_directory(state.directory, "client"):
            return call_next(message, replace(context, node_config=config))
    except Exception:
        # Flower would send the exception's text to the server.
        log.exception("The site cannot handle the request")
        return create_rejection(message, RejectionCode.FAILED)


def _handle_enrollment(message: Message, context: Context) -> Message:
    """Reply with the site's name and public key, and store the certificate if one was sent."""
    state_directory = Path(str(context.node_config["state"]))
    audit_log = AuditLog(state_directory)
    audit_log.record_message("in", "enrol", serialize_to_buffers(message))
    path = state_directory / IDENTITY_FILE
    if path.exists():
        identity = Identity.load(path)
    else:
        identity = Identity(invitation_pem="", key_pem=generate_key_pem())
    if message.metadata.message_type == CERTIFY:
        request = parse_body(message, CertifyRequest)
        identity.certificate_pem = request.pem
        identity.authority_pem = request.authority_pem
    identity.save(path)
    public_key = serialize_public_key(load_key(identity.key_pem).public_key()).hex()
    response = IntroduceResponse(site=str(context.node_config["site"]), public_key=public_key)
    reply = Message(create_content(response), reply_to=message)
    audit_log.record_message("out", "enrol", serialize_to_buffers(reply))
    return reply


app: ClientApp = create_app(mods=[_run_with_site_state])
for _message_type in (INTRODUCE, CERTIFY):
    app.query(_message_type.removeprefix("query."))(_handle_enrollment)
