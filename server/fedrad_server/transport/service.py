"""The gRPC service that sites connect to, over mutual TLS."""

import logging
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc

from fedrad_common import __version__
from fedrad_common.config.study import MAX_SITES
from fedrad_common.errors import UserError
from fedrad_common.transport import frames
from fedrad_common.transport.address import is_loopback
from fedrad_common.transport.federation_pb2 import (
    CheckReply,
    EnrolReply,
    EnrolRequest,
    Frame,
    Hello,
    Receipt,
)
from fedrad_common.transport.federation_pb2_grpc import add_FederationServicer_to_server
from fedrad_common.transport.keys import generate_key_pem, get_seconds_until_renewal, load_key
from fedrad_server.membership.server_directory import AccessDeniedError, ServerDirectory
from fedrad_server.transport.grpc_transport import GrpcTransport, get_node_id
from fedrad_server.transport.spool import SpoolPool

log = logging.getLogger("fedrad")

REVOCATION_CHECK_INTERVAL_S = 1.0  # bounds how long an idle connection outlives its revocation
SHUTDOWN_TIMEOUT_S = 2.0
UPLOAD_WINDOW_BYTES = 4 << 20  # up to 40 MB/s per site at a round-trip time of 100 ms


def _get_client_certificate(context: grpc.ServicerContext) -> str:
    (pem,) = context.auth_context()["x509_pem_cert"]
    return pem.decode()  # type: ignore[attr-defined]  # the stubs have bytes for a list of bytes


def _check_protocol(hello: Hello, site: str, context: grpc.ServicerContext) -> None:
    if hello.protocol != frames.PROTOCOL:
        message = (
            f"{site} uses protocol {hello.protocol} (fedrad {hello.fedrad_version[:20]!r}), "
            f"and the server {frames.PROTOCOL} (fedrad {__version__}). Upgrade the older one."
        )
        log.warning(message)
        context.abort(grpc.StatusCode.FAILED_PRECONDITION, message)


@contextmanager
def _abort_if_denied(context: grpc.ServicerContext) -> Iterator[None]:
    try:
        yield
    except AccessDeniedError as error:
        context.abort(grpc.StatusCode.PERMISSION_DENIED, str(error))


class _FederationService:
    """Implements the calls of `federation.proto`."""

    def __init__(
        self, server_directory: ServerDirectory, transport: GrpcTransport, spool_pool: SpoolPool
    ) -> None:
        self._server_directory = server_directory
        self._transport = transport
        self._spool_pool = spool_pool

    def Enrol(self, request: EnrolRequest, context: grpc.ServicerContext) -> EnrolReply:
        with _abort_if_denied(context):
            try:
                certificate_pem = self._server_directory.enrol_site(
                    _get_client_certificate(context), request.signing_request_pem
                )
            except ValueError:
                context.abort(grpc.StatusCode.INVALID_ARGUMENT, "the signing request is not valid.")
        return EnrolReply(certificate_pem=certificate_pem.encode())

    def Renew(self, hello: Hello, context: grpc.ServicerContext) -> EnrolReply:
        with _abort_if_denied(context):
            renewed_pem = self._server_directory.renew_certificate(_get_client_certificate(context))
        return EnrolReply(certificate_pem=renewed_pem.encode())

    def Check(self, hello: Hello, context: grpc.ServicerContext) -> CheckReply:
        with _abort_if_denied(context):
            site = self._server_directory.check_certificate(_get_client_certificate(context))
        _check_protocol(hello, site, context)
        return CheckReply(unix_time=time.time())

    def Listen(self, hello: Hello, context: grpc.ServicerContext) -> Iterator[Frame]:
        site = self._authenticate_site(context)
        _check_protocol(hello, site, context)
        context.send_initial_metadata((("fedrad-version", __version__),))
        for message in self._transport.stream_messages(site, REVOCATION_CHECK_INTERVAL_S):
            if not context.is_active():
                return
            self._authenticate_site(context)
            if message:
                yield from frames.encode_frames(message)
        context.abort(grpc.StatusCode.UNAVAILABLE, "it has closed the connection")

    def Reply(self, stream: Iterator[Frame], context: grpc.ServicerContext) -> Receipt:
        site = self._authenticate_site(context)
        header = next(stream, Frame()).header
        try:
            metadata = frames.assemble_message(header, (b"" for _ in header.array_bytes)).metadata
        except Exception:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, "the reply is not a Flower message.")
        request_id = metadata.reply_to_message_id
        if not self._transport.is_reply_expected(site, request_id):
            log.info(
                "%s answered a request that is closed or already answered. The reply is ignored.",
                site,
            )
            return Receipt()
        max_bytes = self._transport.max_reply_bytes
        if metadata.src_node_id != get_node_id(site) or sum(header.array_bytes) > max_bytes:
            self._transport.reject_reply(request_id)
            context.abort(
                grpc.StatusCode.INVALID_ARGUMENT,
                f"the reply has another sender than {site}, or exceeds {max_bytes:,} bytes.",
            )

        try:
            upload = self._spool_pool.receive_upload(header, (frame.chunk for frame in stream))
        except OSError as error:
            error.filename = str(self._server_directory.path)
            self._transport.set_error(error)
            context.abort(grpc.StatusCode.UNAVAILABLE, "it cannot store the reply")
        if not upload:
            context.abort(grpc.StatusCode.DATA_LOSS, "the reply's size differs from its header.")
        self._authenticate_site(context)  # the site may have been revoked during the upload
        self._transport.deliver_reply(site, request_id, upload)
        return Receipt()

    def _authenticate_site(self, context: grpc.ServicerContext) -> str:
        with _abort_if_denied(context):
            return self._server_directory.authenticate_site(_get_client_certificate(context))


def _create_credentials(server_directory: ServerDirectory) -> grpc.ServerCredentials:
    """Create credentials that renew the server's certificate. gRPC checks before each handshake."""
    authority = server_directory.authority
    key_pem = generate_key_pem()
    certificate_pem = ""

    def renew_if_due() -> grpc.ServerCertificateConfiguration | None:
        nonlocal certificate_pem
        if certificate_pem and get_seconds_until_renewal(certificate_pem) > 0:
            return None
        certificate_pem = authority.issue_server_certificate(
            server_directory.settings.host, load_key(key_pem).public_key()
        )
        return grpc.ssl_server_certificate_configuration(
            [(key_pem.encode(), certificate_pem.encode())], authority.certificate_pem.encode()
        )

    initial_configuration = renew_if_due()
    assert initial_configuration
    return grpc.dynamic_ssl_server_credentials(
        initial_configuration,
        renew_if_due,  # type: ignore[arg-type]
        require_client_authentication=True,
    )


@contextmanager
def open_transport(server_directory: ServerDirectory) -> Iterator[GrpcTransport]:
    """Listen for sites on all interfaces, or only on loopback if the server's host is loopback.

    Raises `UserError` if the port cannot be bound.
    """
    settings = server_directory.settings
    credentials = _create_credentials(server_directory)
    transport = GrpcTransport(server_directory)
    spool_pool = SpoolPool(server_directory.path)
    options = [
        *frames.CHANNEL_OPTIONS,
        ("grpc.so_reuseport", 0),
        # By default, gRPC grows each site's flow-control window until it buffers about 20 MB.
        ("grpc.http2.bdp_probe", 0),
        ("grpc.http2.lookahead_bytes", UPLOAD_WINDOW_BYTES),
    ]
    server = grpc.server(ThreadPoolExecutor(3 * MAX_SITES), options=options)
    service = _FederationService(server_directory, transport, spool_pool)
    add_FederationServicer_to_server(service, server)
    address = server_directory.address if is_loopback(settings.host) else f"[::]:{settings.port}"
    try:
        server.add_secure_port(address, credentials)
    except RuntimeError:
        raise UserError(
            f"Cannot listen on port {settings.port}. Stop the program that is using it, or check "
            "that this user may bind it."
        ) from None
    server.start()
    try:
        yield transport
    finally:
        transport.close()
        server.stop(SHUTDOWN_TIMEOUT_S).wait()
        spool_pool.close()
