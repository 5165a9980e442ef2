"""Request parsing, dispatch and the held result, at a site that is called directly."""

import json

import numpy as np
import pytest
from flwr.app import Message, RecordDict

from fedrad_client.privacy.audit_log import AuditLog
from fedrad_common.disclosure import Disclosure
from fedrad_common.protocol.messages import (
    AggregationGroup,
    EvaluationSpec,
    MessageType,
    RejectionCode,
)
from fedrad_common.protocol.requests import (
    REQUEST_TYPES,
    JoinRequest,
    TrainRequest,
    create_request_content,
)
from fedrad_common.statistics.design import ComparisonDesign
from tests.support.site import SiteHarness


@pytest.fixture
def site(tmp_path):
    return SiteHarness(tmp_path)


def create_group(message_type, group_id="0" * 16):
    return AggregationGroup(id=group_id, step=message_type)


def test_every_message_type_has_a_request_model():
    assert REQUEST_TYPES.keys() == set(MessageType)


def test_malformed_requests_are_rejected_as_incompatible_and_audited(site):
    train_content = create_request_content(site.run_spec, TrainRequest(round=1))
    for content, message_type, cause in [
        (RecordDict(), MessageType.JOIN, "no record 'run_spec'"),
        (train_content, MessageType.JOIN, "Extra inputs"),
        (create_request_content(site.run_spec, JoinRequest()), MessageType.COLLECT, "required"),
        (train_content, MessageType.TRAIN, "without a model"),
    ]:
        reply = site.app(Message(content, 1, message_type), site.context)
        assert reply.error.code == RejectionCode.INCOMPATIBLE
        assert cause in site.last_error
    lines = AuditLog(site.state.directory).path.read_text().splitlines()
    assert [json.loads(line)["kind"] for line in lines[-2:]] == ["train", "train: INCOMPATIBLE"]
    assert len(lines) == 8


def test_training_run_rejects_requests_outside_its_handler_table(site):
    reply = site.send_request(MessageType.EVALUATE_MODEL, model_index=0)
    assert reply.error.code == RejectionCode.POLICY
    assert "not allowed in a training run" in site.last_error


@pytest.mark.parametrize("is_evaluation", [False, True])
def test_declared_disclosure_is_stated_and_enforced(site, monkeypatch, is_evaluation):
    disclosure = Disclosure(
        "Sent once: thumbnails.",
        "allow_generated_images",
        "the task sends thumbnails",
        applies_to_evaluation=True,
    )
    definition_type = type(site.run_spec.study.task_definition)
    monkeypatch.setattr(definition_type, "list_disclosures", lambda self, study: [disclosure])
    if is_evaluation:
        site.run_spec.evaluation = EvaluationSpec(
            design=ComparisonDesign(methods={"m": ["1" * 16]})
        )
    assert site.send_request(MessageType.JOIN).error.code == RejectionCode.POLICY
    assert disclosure.description in site.last_error
    assert site.last_error.count(disclosure.policy_reason) == 1
    site.set_policy(allow_generated_images=True)
    assert site.send_request(MessageType.JOIN).has_content()


def test_result_is_not_offered_to_the_group_of_another_operation(site):
    reply = site.send_request(MessageType.FINGERPRINT, group=create_group(MessageType.TRAIN))
    assert reply.error.code == RejectionCode.INCOMPATIBLE


@pytest.mark.parametrize("is_persistent", [True, False])
def test_result_is_collected_once_and_only_for_its_group(site, is_persistent):
    site.context.node_config["warm"] = is_persistent
    group = create_group(MessageType.FINGERPRINT)
    site.send_request(MessageType.FINGERPRINT, group=group)
    other_group = create_group(MessageType.FINGERPRINT, "1" * 16)
    reply = site.send_request(MessageType.COLLECT, group=other_group)
    assert reply.error.code == RejectionCode.VALUES_LOST

    assert site.collect_values(MessageType.FINGERPRINT)["cases"] > 0
    reply = site.send_request(MessageType.COLLECT, group=group)
    assert reply.error.code == RejectionCode.VALUES_LOST


def test_update_is_collected_from_a_file_after_a_restart(site):
    expected = site.collect_values(MessageType.TRAIN, 1)
    site.context.node_config["warm"] = False
    send_request = site.send_request

    def restart_and_send(*args, **kwargs):
        site.restart()
        return send_request(*args, **kwargs)

    site.send_request = restart_and_send
    actual = site.collect_values(MessageType.TRAIN, 1)
    assert actual.keys() == {"loss", "update"}
    assert np.array_equal(actual["update"], expected["update"])
