"""Diagnosis of a site's connection to its server, layer by layer, without enrolling."""

import base64
import socket
import ssl
import tempfile
import time
from datetime import UTC, datetime
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from urllib.parse import unquote, urlsplit

import grpc

from fedrad_client.privacy.identity import Identity
from fedrad_client.site.connection import HELLO, get_proxy_url, open_channel
from fedrad_common.errors import ValidationIssue
from fedrad_common.transport.federation_pb2_grpc import FederationStub
from fedrad_common.transport.invitation import Invitation

TIMEOUT_S = 10
MAX_CLOCK_ERROR_S = 3600
_NOT_YET_VALID, _EXPIRED = 9, 10  # OpenSSL's X509_V_ERR_CERT_NOT_YET_VALID and _HAS_EXPIRED
_SET_CLOCK = "Set this machine's clock."


class _CheckFailedError(Exception):
    """Stops the diagnosis at the first layer that fails."""

    def __init__(self, layer: str, cause: str, remedy: str) -> None:
        super().__init__(cause)
        self.issue = ValidationIssue(layer, cause, remedy)


def check_connection(invitation: Invitation, identity: Identity | None) -> ValidationIssue | None:
    """Return the first problem with the connection, or None if the server would accept the site.

    The issue's `location` is name, port, proxy, certificate, clock or invitation. An enrolled
    `identity` is used instead of the invitation's credentials.
    """
    key_pem, certificate_pem = invitation.key_pem, invitation.certificate_pem
    if identity and identity.certificate_pem:
        key_pem, certificate_pem = identity.key_pem, identity.certificate_pem
    try:
        with _open_socket(invitation.address) as tcp_socket:
            _check_tls_handshake(tcp_socket, invitation, key_pem + certificate_pem)
        if certificate_pem == invitation.certificate_pem and invitation.expires < datetime.now(UTC):
            raise _CheckFailedError(
                "invitation",
                f"it expired on {invitation.expires:%Y-%m-%d}, and this machine's time is "
                f"{_format_current_time()}",
                "Check the clock, or ask for a new invitation.",
            )
        _check_server_response(invitation, key_pem, certificate_pem)
    except _CheckFailedError as error:
        return error.issue
    return None


def _format_current_time() -> str:
    return f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC"


def _open_socket(address: str) -> socket.socket:
    server = urlsplit(f"//{address}")
    host, port = server.hostname or "", server.port or 0
    proxy_url = get_proxy_url(address)
    if proxy_url:
        return _open_proxy_tunnel(proxy_url, host, port)
    try:
        return socket.create_connection((host, port), TIMEOUT_S)
    except socket.gaierror as error:
        raise _CheckFailedError(
            "name",
            f"{host} cannot be resolved ({error.strerror})",
            "Check it with the coordinator. If this network needs a proxy, set HTTPS_PROXY.",
        ) from None
    except OSError as error:
        raise _CheckFailedError(
            "port",
            f"cannot connect to {address} ({error.strerror or error})",
            "Ask whether the server is running, and allow outbound connections to that port.",
        ) from None


def _open_proxy_tunnel(proxy_url: str, host: str, port: int) -> socket.socket:
    proxy = urlsplit(proxy_url)
    headers = {}
    if proxy.username:
        login = unquote(f"{proxy.username}:{proxy.password or ''}")
        headers["Proxy-Authorization"] = f"Basic {base64.b64encode(login.encode()).decode()}"
    try:
        # 443 is also gRPC's default port for a proxy.
        connection = HTTPConnection(proxy.hostname or "", proxy.port or 443, TIMEOUT_S)
        connection.set_tunnel(host, port, headers)
        connection.connect()
    except (OSError, HTTPException, ValueError) as error:
        proxy_address = proxy.netloc.rpartition("@")[2]  # without the password
        raise _CheckFailedError(
            "proxy",
            f"{proxy_address} did not open a tunnel to {host}:{port} ({error})",
            "Check HTTPS_PROXY and its login, allow that address on the proxy, or add it to "
            "NO_PROXY.",
        ) from None
    return connection.sock


def _check_tls_handshake(
    tcp_socket: socket.socket, invitation: Invitation, credential_pem: str
) -> None:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_verify_locations(cadata=invitation.authority_pem)
    context.set_alpn_protocols(["h2"])
    with tempfile.TemporaryDirectory() as private_directory:  # ssl reads keys only from files
        path = Path(private_directory, "credential.pem")
        path.write_text(credential_pem)
        context.load_cert_chain(path)
    hostname = urlsplit(f"//{invitation.address}").hostname
    try:
        context.wrap_socket(tcp_socket, server_hostname=hostname).close()
    except ssl.SSLCertVerificationError as error:
        if error.verify_code in (_NOT_YET_VALID, _EXPIRED):
            raise _CheckFailedError(
                "clock",
                f"at this machine's time, {_format_current_time()}, the server's "
                f"{error.verify_message}",
                f"{_SET_CLOCK} If it is correct, the server's clock is wrong.",
            ) from None
        raise _CheckFailedError(
            "certificate",
            f"the endpoint is not the server that made the invitation ({error.verify_message})",
            "Exempt the address from TLS inspection, or ask for a new invitation.",
        ) from None
    except OSError as error:
        cause = f"the endpoint at {invitation.address} is not a fedrad server ({error})"
        raise _CheckFailedError("port", cause, "Check the port with the coordinator.") from None


def _check_server_response(invitation: Invitation, key_pem: str, certificate_pem: str) -> None:
    try:
        with open_channel(invitation, key_pem, certificate_pem) as channel:
            response = FederationStub(channel).Check(HELLO, timeout=TIMEOUT_S)
    except grpc.RpcError as error:
        is_rejected = error.code() != grpc.StatusCode.UNAVAILABLE
        cause, _, remedy = (error.details() or "").partition(". ")
        raise _CheckFailedError(
            "invitation" if is_rejected else "certificate",
            f"the server refuses: {cause}",
            remedy or "Ask the coordinator for a new invitation.",
        ) from None
    offset_s = time.time() - response.unix_time
    if abs(offset_s) > MAX_CLOCK_ERROR_S:
        direction = "ahead of" if offset_s > 0 else "behind"
        cause = f"this machine is {abs(offset_s) / 3600:.1f} hours {direction} the server"
        raise _CheckFailedError("clock", cause, _SET_CLOCK)
