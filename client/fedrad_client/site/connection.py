"""The site's one outbound connection: enrolment, then a stream of requests and their replies."""

import logging
import random
import time
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import grpc
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from flwr.app import Message

from fedrad_client.privacy.identity import Identity
from fedrad_common import __version__
from fedrad_common.errors import UserError
from fedrad_common.transport import frames
from fedrad_common.transport.address import is_loopback
from fedrad_common.transport.federation_pb2 import EnrolRequest, Hello
from fedrad_common.transport.federation_pb2_grpc import FederationStub
from fedrad_common.transport.invitation import Invitation
from fedrad_common.transport.keys import get_seconds_until_renewal, has_expired, load_key

log = logging.getLogger("fedrad")

HELLO = Hello(protocol=frames.PROTOCOL, fedrad_version=__version__)
MIN_RETRY_DELAY_S = 0.2
MAX_RETRY_DELAY_S = 10.0
CERTIFICATE_REQUEST_TIMEOUT_S = 30
_NON_RETRYABLE_CODES = (
    grpc.StatusCode.PERMISSION_DENIED,
    grpc.StatusCode.FAILED_PRECONDITION,
    grpc.StatusCode.INVALID_ARGUMENT,
    grpc.StatusCode.RESOURCE_EXHAUSTED,  # a frame exceeds gRPC's size limit
)


class ExponentialBackoff:
    """Retry delay that doubles up to `MAX_RETRY_DELAY_S`, with jitter."""

    def __init__(self, address: str) -> None:
        self._address = address
        self._delay_s = 0.0

    def wait_before_retry(self, error: grpc.RpcError) -> None:
        """Sleep after a failed call. Raises `UserError` if a retry cannot succeed."""
        if error.code() in _NON_RETRYABLE_CODES:
            raise UserError(f"The server at {self._address} refuses: {error.details()}") from None
        if not self._delay_s:
            log.info("Waiting for the server at %s (%s)", self._address, error.details())
        self.wait_next_delay()

    def wait_next_delay(self) -> None:
        """Double the delay, and sleep for 50% to 100% of it."""
        self._delay_s = min(max(2 * self._delay_s, MIN_RETRY_DELAY_S), MAX_RETRY_DELAY_S)
        time.sleep(self._delay_s * random.uniform(0.5, 1))

    def reset_delay(self) -> None:
        """Start again from `MIN_RETRY_DELAY_S`, after a successful call."""
        self._delay_s = 0.0


def get_proxy_url(address: str) -> str | None:
    """Return the HTTP proxy that the environment sets for `address` (`host:port`), if any."""
    host = urlsplit(f"//{address}").hostname or ""
    proxies = getproxies()
    proxy = proxies.get("grpc") or proxies.get("https") or proxies.get("http")
    if not proxy or is_loopback(host) or proxy_bypass(host):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def open_channel(invitation: Invitation, key_pem: str, certificate_pem: str) -> grpc.Channel:
    """Open a mutual TLS channel to the invitation's server, with the given client credentials."""
    credentials = grpc.ssl_channel_credentials(
        invitation.authority_pem.encode(), key_pem.encode(), certificate_pem.encode()
    )
    proxy = get_proxy_url(invitation.address)
    options = [
        *frames.CHANNEL_OPTIONS,
        ("grpc.http_proxy", proxy) if proxy else ("grpc.enable_http_proxy", 0),
        ("grpc.use_local_subchannel_pool", 1),  # a new channel does not inherit gRPC's backoff
        ("grpc.enable_retries", 0),  # retries would buffer a second copy of each upload
    ]
    return grpc.secure_channel(invitation.address, credentials, options)


def enroll_site(invitation: Invitation, identity: Identity) -> str:
    """Request a certificate for the site's key, and return it as PEM.

    Repeating the request with the same key is safe. Retries while the server is unreachable, and
    raises `UserError` if the server rejects the invitation or the invitation expires.
    """
    signing_request = (
        x509.CertificateSigningRequestBuilder()
        .subject_name(x509.Name([]))
        .sign(load_key(identity.key_pem), hashes.SHA256())
        .public_bytes(serialization.Encoding.PEM)
    )
    backoff = ExponentialBackoff(invitation.address)
    while datetime.now(UTC) < invitation.expires:
        try:
            with open_channel(
                invitation, invitation.key_pem, invitation.certificate_pem
            ) as channel:
                reply = FederationStub(channel).Enrol(
                    EnrolRequest(signing_request_pem=signing_request),
                    timeout=CERTIFICATE_REQUEST_TIMEOUT_S,
                )
                return reply.certificate_pem.decode()
        except grpc.RpcError as error:
            if "CERTIFICATE_VERIFY_FAILED" in (error.details() or ""):
                raise UserError(
                    f"The server at {invitation.address} is not the one that made this invitation, "
                    "or this machine's clock is wrong. Ask the coordinator for a new invitation."
                ) from None
            backoff.wait_before_retry(error)
    raise UserError(f"The invitation expired on {invitation.expires:%Y-%m-%d}. Ask for a new one.")


def serve_requests(
    invitation: Invitation,
    identity: Identity,
    handle_message: Callable[[Message], Message],
    on_renewal: Callable[[Identity], None] = lambda renewed: None,
) -> Iterator[Message]:
    """Handle the server's messages indefinitely, and yield each reply once it is delivered.

    After a lost connection the server repeats its message, and gets the existing reply.
    `on_renewal` is called whenever the identity's certificate has been renewed. Raises `UserError`
    if the certificate has expired or the server rejects the site.
    """
    assert identity.certificate_pem
    backoff = ExponentialBackoff(invitation.address)
    reply: Message | None = None
    while True:
        if has_expired(identity.certificate_pem):
            raise UserError(
                "This site's certificate has expired, or this machine's clock is wrong. "
                "Ask the coordinator for a new invitation."
            )
        try:
            with open_channel(invitation, identity.key_pem, identity.certificate_pem) as channel:
                stub = FederationStub(channel)
                seconds_until_renewal = get_seconds_until_renewal(identity.certificate_pem)
                if seconds_until_renewal <= 0:
                    renewed = stub.Renew(HELLO, timeout=CERTIFICATE_REQUEST_TIMEOUT_S)
                    identity.certificate_pem = renewed.certificate_pem.decode()
                    on_renewal(identity)
                    # With a wrong clock, the new certificate would be due for renewal too.
                    backoff.wait_next_delay()
                    continue
                stream = stub.Listen(HELLO, timeout=seconds_until_renewal)
                if stream.initial_metadata():
                    log.info("Connected to %s as %s", invitation.address, invitation.site)
                    backoff.reset_delay()
                for message in frames.decode_frames(stream):
                    message_id = message.metadata.message_id
                    if not reply or reply.metadata.reply_to_message_id != message_id:
                        reply = handle_message(message)
                    stub.Reply(frames.encode_frames(reply))
                    yield reply
                    reply = None
        except grpc.RpcError as error:
            backoff.wait_before_retry(error)
