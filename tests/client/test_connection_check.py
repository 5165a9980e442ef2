"""`client check --invite` identifies the failing layer of a connection. All on loopback."""

import socket
import socketserver
import threading
import time
from datetime import timedelta
from types import SimpleNamespace

import numpy as np
import pytest

from fedrad_client.check.connection import check_connection
from fedrad_client.site import connection
from fedrad_common.transport.address import find_free_port
from fedrad_common.transport.flower import create_context
from fedrad_common.transport.records import get_arrays
from fedrad_server.membership import authority
from fedrad_server.membership.server_directory import ServerDirectory
from fedrad_server.transport.service import open_transport
from tests.support.connections import create_identity, create_train_message, serve_in_background
from tests.support.tcp_relay import forward_bytes


@pytest.fixture(autouse=True)
def clear_proxy_environment(monkeypatch):
    for name in ("grpc_proxy", "https_proxy", "http_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)


def create_invited_server(directory, host="127.0.0.1", port=None):
    server = ServerDirectory.create(directory / "server", host, port or find_free_port())
    return server, server.invite_site("a", directory / "invite")


def get_failed_layer(invitation, identity=None):
    issue = check_connection(invitation, identity)
    return issue and issue.location


def test_check_does_not_consume_the_invitation_and_detects_a_used_one(tmp_path):
    server, invitation = create_invited_server(tmp_path)
    assert get_failed_layer(invitation) == "port"
    with open_transport(server):
        assert get_failed_layer(invitation) is None
        identity = create_identity(invitation)
        identity.certificate_pem = connection.enroll_site(invitation, identity)
        assert (get_failed_layer(invitation, identity), get_failed_layer(invitation)) == (
            None,
            "invitation",
        )
        server.revoke_site("a")
        assert "revoked" in check_connection(invitation, identity).cause


def test_unresolvable_host_is_reported_as_name(tmp_path, monkeypatch):
    def raise_unknown_host(*_):
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    monkeypatch.setattr(socket, "getaddrinfo", raise_unknown_host)
    assert get_failed_layer(create_invited_server(tmp_path, "fl.invalid")[1]) == "name"


def test_other_server_is_reported_as_certificate(tmp_path):
    server, _ = create_invited_server(tmp_path / "one")
    with open_transport(server):
        assert (
            get_failed_layer(create_invited_server(tmp_path / "two", port=server.settings.port)[1])
            == "certificate"
        )


def test_clock_offset_is_reported_as_clock(tmp_path, monkeypatch):
    server, invitation = create_invited_server(tmp_path)
    with open_transport(server), monkeypatch.context() as patch:
        clock = SimpleNamespace(time=lambda: time.time() + 7200)
        patch.setattr("fedrad_client.check.connection.time", clock)
        assert "2.0 hours ahead of" in check_connection(invitation, None).cause
    monkeypatch.setattr(authority, "CLOCK_SKEW", timedelta(days=-3))  # the site is days behind
    with open_transport(server):
        assert get_failed_layer(invitation) == "clock"


def test_proxy_is_used_reported_on_failure_and_bypassed_for_loopback(tmp_path, monkeypatch):
    server, invitation = create_invited_server(tmp_path, "fl.invalid")
    create_context()

    class Proxy(socketserver.BaseRequestHandler):
        def handle(self):
            if b"dTpwQHNz" not in self.request.recv(4096):  # u:p@ss
                self.request.sendall(b"HTTP/1.1 407 Login needed\r\n\r\n")
                return
            with socket.create_connection(("127.0.0.1", server.settings.port)) as upstream:
                self.request.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
                threading.Thread(
                    target=forward_bytes, args=(upstream, self.request), daemon=True
                ).start()
                forward_bytes(self.request, upstream)

    with (
        socketserver.ThreadingTCPServer(("127.0.0.1", 0), Proxy) as proxy,
        open_transport(server) as transport,
    ):
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        address = f"127.0.0.1:{proxy.server_address[1]}"
        monkeypatch.setenv("HTTPS_PROXY", f"http://u:wrong@{address}")
        issue = check_connection(invitation, None)
        assert (issue.location, "407" in issue.cause, "wrong" in str(issue)) == (
            "proxy",
            True,
            False,
        )
        assert connection.get_proxy_url("localhost:1") is None
        monkeypatch.setenv("HTTPS_PROXY", f"http://u:p%40ss@{address}")
        assert get_failed_layer(invitation) is None
        identity = create_identity(invitation)
        identity.certificate_pem = connection.enroll_site(invitation, identity)
        serve_in_background(invitation, identity)
        (reply,) = transport.send_and_receive(
            [create_train_message("a", w=np.ones(500_000))], timeout=60
        )
        assert get_arrays(reply, "model")["w"].sum() == 500_000
        server.revoke_site("a")
        proxy.shutdown()
