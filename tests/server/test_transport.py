"""The gRPC transport and the site's connection, over real sockets with real TLS."""

import gc
import subprocess
import sys
import threading
import time
import weakref
from datetime import UTC, datetime, timedelta

import grpc
import numpy as np
import pytest
from flwr.app import Array, ConfigRecord, Message, MetricRecord
from hypothesis import given
from hypothesis import strategies as st

from fedrad import UserError
from fedrad_client.site import connection
from fedrad_common.protocol.messages import ComputeResponse
from fedrad_common.transport import flower, frames
from fedrad_common.transport.address import find_free_port
from fedrad_common.transport.federation_pb2 import Hello
from fedrad_common.transport.federation_pb2_grpc import FederationStub
from fedrad_common.transport.keys import generate_key_pem, has_expired, load_key
from fedrad_common.transport.records import (
    create_content,
    encode_array_record,
    get_arrays,
    parse_body,
)
from fedrad_server.membership import authority
from fedrad_server.membership.authority import CertificateAuthority
from fedrad_server.membership.server_directory import ServerDirectory
from fedrad_server.transport.service import open_transport
from tests.support.connections import (
    create_identity,
    create_train_message,
    echo_message,
    serve_in_background,
)
from tests.support.processes import wait_until
from tests.support.tcp_relay import TcpRelay

HELLO = Hello(protocol=frames.PROTOCOL)


@pytest.fixture
def server(tmp_path):
    flower.create_context()
    return ServerDirectory.create(tmp_path / "server", "127.0.0.1", find_free_port())


@pytest.fixture
def transport(server):
    with open_transport(server) as transport:
        yield transport


def create_enrolled_site(server, site):
    invitation = server.invite_site(site, server.path.parent / f"{site}.invite")
    identity = create_identity(invitation)
    identity.certificate_pem = connection.enroll_site(invitation, identity)
    return invitation, identity


def create_stub(invitation, identity):
    return FederationStub(
        connection.open_channel(invitation, identity.key_pem, identity.certificate_pem)
    )


def get_error_code(call):
    with pytest.raises(grpc.RpcError) as caught:
        call()
    return caught.value.code()


@given(st.lists(st.binary(max_size=9)), st.data())
def test_rechunking_preserves_every_byte(buffers, data):
    content = b"".join(buffers)
    ends = [*sorted(data.draw(st.lists(st.integers(0, len(content))))), len(content)]
    starts = [0, *ends[:-1]]
    expected = [content[start:end] for start, end in zip(starts, ends, strict=True)]
    assert list(frames.rechunk_bytes(buffers, map(len, expected))) == expected


def test_encoded_arrays_equal_flowers_encoding():
    for array in (np.array(3), np.arange(12, dtype="f4").reshape(3, 4), np.zeros((0, 2), bool)):
        assert encode_array_record([("a", array)])["a"] == Array(array)


def test_a_model_of_many_chunks_arrives_bit_exact(server, transport):
    rng = np.random.default_rng(0)
    arrays = {"z": rng.random(5_000_001), "count": np.array(3), "a": rng.random((3, 5), "f4").T}
    message = create_train_message("a", **arrays)
    message.content["b"] = encode_array_record([("x", np.arange(3))])
    message.content["notes"] = ConfigRecord({"raw": b"\0\1"})
    message.content["scores"] = MetricRecord({"loss": 0.5})
    serve_in_background(*create_enrolled_site(server, "a"))
    (reply,) = transport.send_and_receive([message], timeout=60)
    assert reply.metadata.reply_to_message_id == message.metadata.message_id
    assert (reply.content["notes"]["raw"], reply.content["scores"]["loss"]) == (b"\0\1", 0.5)
    assert get_arrays(reply, "b")["x"].tolist() == [0, 1, 2]
    for name, array in arrays.items():
        np.testing.assert_array_equal(reply.content["model"][name].numpy(), array, strict=True)


@pytest.mark.parametrize(
    "credential_type", ["none", "foreign", "unlisted", "invitation", "revoked"]
)
def test_a_client_without_a_valid_certificate_is_denied(server, transport, credential_type):
    invitation, identity = create_enrolled_site(server, "a")
    transport.push_messages([create_train_message("a", secret=np.ones(3))])
    key = generate_key_pem()
    if credential_type == "revoked":
        server.revoke_site("a")
    key, certificate = {
        "none": (None, None),
        "foreign": (
            key,
            CertificateAuthority.create().issue_client_certificate("a", load_key(key).public_key()),
        ),
        "unlisted": (
            key,
            server.authority.issue_client_certificate("a", load_key(key).public_key()),
        ),
        "invitation": (invitation.key_pem, invitation.certificate_pem),
        "revoked": (identity.key_pem, identity.certificate_pem),
    }[credential_type]
    pems = (invitation.authority_pem, key, certificate)
    credentials = grpc.ssl_channel_credentials(*(pem and pem.encode() for pem in pems))
    stub = FederationStub(
        grpc.secure_channel(invitation.address, credentials, [("grpc.enable_http_proxy", 0)])
    )
    expected = grpc.StatusCode[
        "UNAVAILABLE" if credential_type in ("none", "foreign") else "PERMISSION_DENIED"
    ]
    assert get_error_code(lambda: next(stub.Listen(HELLO, timeout=20))) == expected
    assert (
        get_error_code(
            lambda: stub.Reply(frames.encode_frames(create_train_message("a")), timeout=20)
        )
        == expected
    )


def test_enrolment_is_idempotent_for_one_key_and_rejects_another(server, transport):
    invitation, identity = create_enrolled_site(server, "a")
    assert connection.enroll_site(invitation, identity) == identity.certificate_pem
    with pytest.raises(UserError, match="has been used"):
        connection.enroll_site(invitation, create_identity(invitation))


def test_replaced_expired_and_foreign_invitations_are_explained(server, transport, tmp_path):
    replaced = server.invite_site("a", tmp_path / "a")
    expired = server.invite_site("a", tmp_path / "a").model_copy(
        update={"expires": datetime.now(UTC)}
    )
    other = ServerDirectory.create(tmp_path / "other", "127.0.0.1", server.settings.port)
    foreign = other.invite_site("a", tmp_path / "b")
    for invitation, cause in (
        (replaced, "replaced"),
        (expired, "expired"),
        (foreign, "not the one"),
    ):
        with pytest.raises(UserError, match=cause):
            connection.enroll_site(invitation, create_identity(invitation))


def test_revocation_ends_a_connection_and_fails_its_messages(server, transport):
    future = serve_in_background(*create_enrolled_site(server, "a"))
    wait_until(transport.get_node_ids)
    server.revoke_site("a")
    (reply,) = transport.send_and_receive([create_train_message("a")], timeout=20)
    assert reply.error.code == flower.NODE_UNAVAILABLE
    with pytest.raises(UserError, match="revoked"):
        future.result(20)


def test_a_protocol_mismatch_reports_the_version(server, transport):
    stub = create_stub(*create_enrolled_site(server, "a"))
    with pytest.raises(grpc.RpcError, match="protocol 99"):
        next(stub.Listen(Hello(protocol=99)))


def test_an_oversized_reply_is_rejected_unread_and_returned_as_an_error(server, transport):
    stub, message = (
        create_stub(*create_enrolled_site(server, "a")),
        create_train_message("a", w=np.ones(3)),
    )
    message_ids = transport.push_messages([message])
    oversized = next(frames.encode_frames(echo_message(message)))
    oversized.header.array_bytes[0] = 10**10
    assert get_error_code(lambda: stub.Reply(iter([oversized]))) == grpc.StatusCode.INVALID_ARGUMENT
    assert [reply.error.code for reply in transport.pull_messages(message_ids)] == [
        flower.REPLY_REJECTED
    ]


def test_only_the_first_complete_reply_from_the_addressed_site_is_accepted(server, transport):
    a, b = (create_stub(*create_enrolled_site(server, site)) for site in "ab")
    message = create_train_message("a", w=np.ones(400_000))
    message_ids = transport.push_messages([message])
    upload = list(frames.encode_frames(echo_message(message)))
    assert get_error_code(lambda: a.Reply(iter(upload[:-1]))) == grpc.StatusCode.DATA_LOSS
    b.Reply(iter(upload))
    assert not list(transport.pull_messages(message_ids))
    for _ in range(2):
        a.Reply(iter(upload))
    assert len([*transport.pull_messages(message_ids), *transport.pull_messages(message_ids)]) == 1


@pytest.mark.parametrize("has_firewall", [False, True])
def test_a_dropped_connection_does_not_repeat_training(server, transport, has_firewall):
    relay, calls = TcpRelay(server.settings.port, idle_timeout_s=0.5 if has_firewall else None), []

    def handle_request(message):
        calls.append(message)
        if has_firewall:
            time.sleep(1.5)
        else:
            relay.drop_connections()
        return echo_message(message)

    invitation, identity = create_enrolled_site(server, "a")
    invitation.address = relay.address
    serve_in_background(invitation, identity, handle_request)
    (reply,) = transport.send_and_receive([create_train_message("a", w=np.ones(3))], timeout=60)
    assert (len(calls), get_arrays(reply, "model")["w"].sum()) == (1, 3)
    assert relay.connection_count >= 2


def test_keepalive_pings_hold_an_idle_connection_through_a_firewall(server, monkeypatch):
    keepalive_options = {
        "grpc.keepalive_time_ms": 500,
        "grpc.http2.min_ping_interval_without_data_ms": 100,
    }
    monkeypatch.setattr(
        frames, "CHANNEL_OPTIONS", [*(dict(frames.CHANNEL_OPTIONS) | keepalive_options).items()]
    )
    with open_transport(server) as transport:
        relay, (invitation, identity) = (
            TcpRelay(server.settings.port, 2),
            create_enrolled_site(server, "a"),
        )
        invitation.address = relay.address
        serve_in_background(
            invitation, identity, lambda message: time.sleep(4.5) or echo_message(message)
        )
        assert (
            len(transport.send_and_receive([create_train_message("a")], timeout=60))
            == relay.connection_count
            == 1
        )


def test_certificates_renew_on_both_sides_before_they_expire(server, monkeypatch):
    monkeypatch.setattr(authority, "CERTIFICATE_LIFETIME", timedelta(seconds=6))
    monkeypatch.setattr(authority, "CLOCK_SKEW", timedelta(0))
    with open_transport(server) as transport:
        (invitation, identity), saved_identities = create_enrolled_site(server, "a"), []
        original_identity = identity.model_copy()
        replies = connection.serve_requests(
            invitation, identity, echo_message, saved_identities.append
        )
        threading.Thread(target=next, args=(replies,), daemon=True).start()
        wait_until(lambda: saved_identities)
        assert (
            create_stub(invitation, original_identity).Check(HELLO).unix_time
        )  # in case the response was lost
        wait_until(lambda: has_expired(original_identity.certificate_pem))
        time.sleep(1)
        assert create_stub(invitation, identity).Check(HELLO).unix_time
        assert len(transport.send_and_receive([create_train_message("a")], timeout=60)) == 1
        assert identity.fingerprint == original_identity.fingerprint
        with pytest.raises(UserError, match="has expired"):
            next(connection.serve_requests(invitation, original_identity, echo_message))
        server.revoke_site("a")
        error_code = get_error_code(lambda: create_stub(invitation, identity).Renew(HELLO))
        assert error_code == grpc.StatusCode.PERMISSION_DENIED


def test_a_port_in_use_raises_a_user_error(server, transport):
    with pytest.raises(UserError, match="Cannot listen on port"), open_transport(server):
        pass


def test_flower_telemetry_is_disabled():
    code = "import fedrad_common.transport.flower, flwr.supercore.telemetry as t\n"
    code += "print(t.FLWR_TELEMETRY_ENABLED)"
    environment = {"FLWR_TELEMETRY_ENABLED": "1"}
    assert subprocess.check_output([sys.executable, "-c", code], env=environment).strip() == b"0"


def test_a_message_is_freed_as_soon_as_it_has_been_read():
    flower.create_context()
    content = create_content(
        ComputeResponse(), values=encode_array_record([("update", np.zeros(9))])
    )
    gc.disable()
    try:
        (message,) = frames.decode_frames(
            frames.encode_frames(Message(content, 1, "query.collect"))
        )
        assert parse_body(
            message, ComputeResponse
        ) == ComputeResponse() and frames.get_payload_size(message)
        assert get_arrays(message, "values")["update"].shape == (9,)
        record = weakref.ref(message.content["values"])
        del message
        assert record() is None
    finally:
        gc.enable()
