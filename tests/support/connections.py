"""Site identities and connections, for tests of the transport."""

import threading
from concurrent.futures import Future

from flwr.app import Message, RecordDict

from fedrad import UserError
from fedrad_client.privacy.identity import Identity
from fedrad_client.site import connection
from fedrad_common.transport.keys import generate_key_pem
from fedrad_common.transport.records import encode_array_record
from fedrad_server.transport.grpc_transport import get_node_id


def create_identity(invitation):
    """Return an identity with a new key and no certificate yet."""
    return Identity(invitation_pem=invitation.certificate_pem, key_pem=generate_key_pem())


def create_train_message(site, **arrays):
    """Return a train message for `site` whose model is `arrays`."""
    return Message(
        RecordDict({"model": encode_array_record(arrays.items())}), get_node_id(site), "train"
    )


def echo_message(message):
    """Return a reply with the content of `message`."""
    return Message(message.content, reply_to=message)


def serve_in_background(invitation, identity, answer=echo_message):
    """Serve requests in a thread, and return a future for the first result or `UserError`."""
    result = Future()

    def serve():
        try:
            result.set_result(next(connection.serve_requests(invitation, identity, answer)))
        except UserError as error:
            result.set_exception(error)

    threading.Thread(target=serve, daemon=True).start()
    return result
