"""A site's ledger, policy and audit log, and its disclosures under DP."""

import dataclasses
import hashlib
import json
import logging

import numpy as np
import pytest
from opacus.accountants import PRVAccountant
from torch import nn

from fedrad import UserError
from fedrad_client.privacy.audit_log import AuditLog
from fedrad_client.privacy.ledger import Ledger, PrivacyAccount
from fedrad_client.privacy.policy import Policy
from fedrad_client.settings import SiteSettings
from fedrad_client.site import private_trainer
from fedrad_client.tasks.segmentation.task import SegmentationTask
from fedrad_common import registry
from fedrad_common.aggregation.sums import decode_sums
from fedrad_common.protocol.messages import (
    AggregationGroup,
    EvaluationSpec,
    JoinResponse,
    MessageType,
    RejectionCode,
)
from fedrad_common.statistics.design import ComparisonDesign
from fedrad_common.transport import frames
from fedrad_common.transport.records import parse_body
from tests.support import processes, scans
from tests.support.site import SiteHarness


def create_dp_settings(rounds=3, **options):
    return {"rounds": rounds, "privacy": {"dp": {"epsilon": 2} | options}}


def load_ledger(site):
    return Ledger.load(site.state.ledger_file)


def compute_reference_epsilon(*runs):
    accountant = PRVAccountant()
    for plan, steps in runs:
        for _ in range(steps):
            accountant.step(noise_multiplier=plan.noise_multiplier, sample_rate=plan.sample_rate)
    return accountant.get_epsilon(1e-5)


def test_budget_composes_over_restarts_and_studies_up_to_max_epsilon(tmp_path):
    site = SiteHarness(tmp_path, max_epsilon=2.5)
    site.assign_run(**create_dp_settings(steps_per_round=2))
    first = site.run_spec.plan.dp
    for round_ in (1, 2, 3):
        site.restart()
        site.collect_values(MessageType.TRAIN, round_)
    assert site.send_request(MessageType.TRAIN, round=4).error.code == RejectionCode.BUDGET
    assert "more than the study's epsilon of 2" in site.last_error

    site.assign_run("1" * 16, name="other", **create_dp_settings(steps_per_round=2))
    assert (
        site.send_request(MessageType.JOIN).error.code
        == site.send_request(MessageType.TRAIN, round=1).error.code
        == RejectionCode.BUDGET
    )
    line = site.last_error.split("`")[1]
    site.set_policy(max_epsilon=float(line.removeprefix("max_epsilon: ")))
    site.collect_values(MessageType.TRAIN, 1)
    site.set_policy(max_epsilon=2.1)
    assert site.send_request(MessageType.TRAIN, round=2).error.code == RejectionCode.BUDGET

    budget = json.loads(
        processes.run_fedrad("client", "budget", "--state", site.state.directory, "--json")
    )
    assert budget["epsilon"] == pytest.approx(compute_reference_epsilon((first, 8)))
    assert budget["runs"][0]["epsilon"] == pytest.approx(compute_reference_epsilon((first, 6)))
    assert 1.98 < budget["runs"][0]["epsilon"] <= 2


@pytest.mark.parametrize("unit", ["patient", "site"])
def test_repeated_round_reuses_its_noise_unless_the_model_differs(tmp_path, unit):
    site = SiteHarness(tmp_path)
    site.assign_run(**create_dp_settings(unit=unit))
    per_round = site.run_spec.plan.dp.steps_per_round
    first = site.collect_values(MessageType.TRAIN, 1)
    assert not first["loss"].any()
    site.restart()
    assert np.array_equal(site.collect_values(MessageType.TRAIN, 1)["update"], first["update"])
    assert load_ledger(site).get_history()[0].count == per_round
    site.weights = {name: array * np.float32(0.9) for name, array in site.weights.items()}
    assert not np.array_equal(
        site.collect_values(MessageType.TRAIN, 1, "second")["update"], first["update"]
    )
    assert load_ledger(site).get_history()[0].count == 2 * per_round


def test_crash_before_the_ledger_write_sends_nothing_and_is_charged_once(tmp_path, monkeypatch):
    site = SiteHarness(tmp_path)
    site.assign_run(**create_dp_settings(steps_per_round=2))
    record = PrivacyAccount.record_steps
    with monkeypatch.context() as patch:
        patch.setattr(
            PrivacyAccount, "record_steps", lambda self, steps: 1 / 0 if steps else record(self)
        )
        assert site.send_request(MessageType.TRAIN, round=1).error.code == RejectionCode.FAILED
    site.collect_values(MessageType.TRAIN, 2)
    assert load_ledger(site).get_history()[0].count == 4


def test_empty_draws_still_add_noise_and_are_charged(tmp_path, monkeypatch):
    site = SiteHarness(tmp_path)
    site.assign_run(**create_dp_settings(steps_per_round=2), training={"weight_decay": 0})
    monkeypatch.setattr(private_trainer, "draw_poisson_sample", lambda *_: [])
    update = site.collect_values(MessageType.TRAIN, 1)["update"]
    assert np.count_nonzero(update) > 0.9 * update.size
    assert load_ledger(site).get_history()[0].count == 2


def test_sample_rate_is_per_patient_regardless_of_scan_count(tmp_path, monkeypatch):
    site = SiteHarness(tmp_path, case_count=8)
    rows = [f"case-{n:02},{'many' if n < 6 else n},train" for n in range(8)]
    (site.data_directory / "cases.csv").write_text("\n".join(["case_id,patient_id,split", *rows]))
    site.assign_run(
        **create_dp_settings(1, sample_rate=0.3, steps_per_round=1000), training={"batch_size": 3}
    )
    drawn, grouped, train_private_round = [], [], private_trainer.train_private_round

    def record_patients(task, plan, trainer, patients, *rest):
        grouped.append(patients)
        train_private_round(task, plan, trainer, patients, *rest)

    monkeypatch.setattr(private_trainer, "train_private_round", record_patients)

    def record_draws(self, draws, plan, rng):
        drawn.extend({sample._directory for sample in patient} for patient in draws)
        return iter(())

    monkeypatch.setattr(SegmentationTask, "create_batches", record_draws)
    site.collect_values(MessageType.TRAIN, 1)
    patients = [{sample._directory for sample in samples} for samples in grouped[0]]
    assert sorted(map(len, patients)) == [1, 1, 6]
    assert all(any(draw <= samples for samples in patients) for draw in drawn)
    rates = [sum(draw <= samples for draw in drawn) / 1000 for samples in patients]
    assert np.allclose(rates, load_ledger(site).get_history()[0].sample_rate, atol=0.085)


def test_metadata_and_fingerprint_under_dp_do_not_depend_on_training_scans(tmp_path):
    site = SiteHarness(tmp_path, case_count=6)
    splits = ["train,p", "train,p", "train,p", "train,q", "validation,r", "test,s"]
    rows = [f"case-{n:02},{split}" for n, split in enumerate(splits)]
    (site.data_directory / "cases.csv").write_text("\n".join(["case_id,split,patient_id", *rows]))
    site.assign_run(**create_dp_settings())
    assert (
        parse_body(site.send_request(MessageType.JOIN), JoinResponse).metadata.cases["train"] == 2
    )
    before = decode_sums(site.collect_values(MessageType.FINGERPRINT))
    scans.write_site(site.data_directory, 4, seed=9, spacing=(2, 2, 2))
    site.restart()
    after = decode_sums(site.collect_values(MessageType.FINGERPRINT))
    assert before["cases"] == 1
    assert all(np.array_equal(before[name], after[name]) for name in before)


def test_site_rejects_too_little_noise_and_changed_dp_settings(tmp_path):
    site = SiteHarness(tmp_path)
    site.assign_run(**create_dp_settings())
    site.run_spec.plan.dp.noise_multiplier *= 0.9
    assert site.send_request(MessageType.TRAIN, round=1).error.code == RejectionCode.BUDGET
    site.assign_run("1" * 16, **create_dp_settings(unit="site"))
    site.collect_values(MessageType.TRAIN, 1)
    site.assign_run("1" * 16, **create_dp_settings())
    assert site.send_request(MessageType.TRAIN, round=2).error.code == RejectionCode.BUDGET
    assert "changed this run's privacy settings" in site.last_error


def test_dp_incompatible_network_is_rejected_on_join(tmp_path, monkeypatch):
    site = SiteHarness(tmp_path)
    site.assign_run(**create_dp_settings())
    layers = nn.Sequential(nn.BatchNorm3d(4, affine=False), nn.Conv3d(4, 3, 1))
    monkeypatch.setattr(private_trainer, "build_network", lambda study, plan: layers)
    assert site.send_request(MessageType.JOIN).error.code == RejectionCode.UNSUITABLE
    assert "its layer '0' is a batch norm" in site.last_error


@pytest.fixture
def revealing_strategy(monkeypatch):
    fedavg = registry.get_entry(registry.StrategyEntry, "fedavg")
    entry = dataclasses.replace(
        fedavg, name="revealing", works_on_sums=False, releases_images=True, allows_dp=False
    )
    known = [*registry._load_entries(), entry]
    monkeypatch.setattr(registry, "_load_entries", lambda: known)


@pytest.mark.parametrize(
    ("policy", "settings", "lines"),
    [
        ({}, {}, []),
        ({}, {"sites": [*"ab"]}, ["require_masking: false", "min_patients: 4"]),
        (
            {"min_patients": 4},
            {"privacy": {"secure_aggregation": False}},
            ["require_masking: false"],
        ),
        ({"min_sites": 5}, {}, ["min_sites: 3"]),
        ({"max_epsilon": 9}, {}, ["max_epsilon: none"]),
        (
            {"require_masking": False, "min_patients": 1},
            {"strategy": "revealing"},
            ["allow_single_models: true", "allow_generated_images: true"],
        ),
    ],
)
def test_policy_violations_name_the_settings_that_resolve_them(
    revealing_strategy, policy, settings, lines
):
    study = scans.create_study(**{"sites": [*"abc"]} | settings)
    violations = list(Policy(**policy).find_violations(study, training_patients=4))
    assert [violation.yaml_line for violation in violations] == lines
    assert not list(
        Policy(**policy | {n.key: n.value for n in violations}).find_violations(study, 4)
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"sites": [*"ab"], "privacy": {"secure_aggregation": True}}, "masking requires three"),
        (
            {"strategy": "revealing", "privacy": {"secure_aggregation": True}},
            "single sites' models",
        ),
        ({"strategy": "revealing", **create_dp_settings()}, "cannot protect each patient"),
        ({"strategy": "local", **create_dp_settings(unit="site")}, "cannot protect each site"),
        ({"quorum": 2}, "too few for a masked sum"),
        (create_dp_settings(unit="site", sample_rate=0.5), "for `unit: patient` only"),
        ({"privacy": {"dp": {"epsilom": 8}}}, "Did you mean 'epsilon'"),
    ],
)
def test_unsupported_privacy_settings_are_rejected(revealing_strategy, settings, message):
    with pytest.raises(UserError, match=message):
        scans.create_study(**settings)


def test_settings_template_matches_the_default_policy(tmp_path):
    processes.run_fedrad("client", "init", "--state", tmp_path)
    assert SiteSettings.load(tmp_path / "site.yaml").policy.model_dump() == Policy().model_dump()


def test_site_logs_the_privacy_statement_of_an_unapproved_study(tmp_path, caplog):
    site = SiteHarness(tmp_path)
    site.assign_run(name="uninvited", **create_dp_settings())
    with caplog.at_level(logging.INFO, "fedrad"):
        assert site.send_request(MessageType.JOIN).error.code == RejectionCode.NOT_APPROVED
    for phrase in ("NOT masked", "epsilon 2", "does not cover the number", "client approve"):
        assert phrase in caplog.text
    assert not site.state.cache_directory.exists()


def test_site_enforces_min_patients_and_entry_versions(tmp_path):
    site = SiteHarness(tmp_path, min_patients=2)
    group = AggregationGroup(id="0" * 16, step=MessageType.VALIDATE)
    assert (
        site.send_request(MessageType.VALIDATE, round=1, group=group).error.code
        == RejectionCode.POLICY
    )
    site.run_spec.versions = {"segmentation": 99}
    assert site.send_request(MessageType.JOIN).error.code == RejectionCode.INCOMPATIBLE


@pytest.fixture
def audit_log(tmp_path):
    log = AuditLog(tmp_path)
    for number in range(6):
        log.record_message(
            "out" if number % 2 else "in", "train", [b"ab", bytes(number)], study="tiny"
        )
    return log


def test_audit_log_records_the_size_and_digest_of_the_serialized_message(tmp_path):
    site = SiteHarness(tmp_path)
    sent = b"".join(frames.serialize_to_buffers(site.send_request(MessageType.JOIN)))
    log = AuditLog(site.state.directory)
    line = json.loads(log.path.read_text().splitlines()[-1])
    assert (line["direction"], line["kind"], line["study"]) == ("out", "join", "tiny")
    assert (line["bytes"], line["sha256"]) == (len(sent), hashlib.sha256(sent).hexdigest())
    assert log.verify_chain()["lines"] == 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda lines: [*lines[:2], lines[2].replace('"bytes": 4', '"bytes": 1'), *lines[3:]],
            "line 3",
        ),
        (lambda lines: lines[:1] + lines[2:], "line 2"),
        (lambda lines: [lines[1], lines[0], *lines[2:]], "line 1"),
        (lambda lines: [*lines[:3], "[]\n", *lines[3:]], "line 4"),
        (lambda lines: lines[:4], "it has 4 lines, and had 6"),
        (lambda lines: [], "it has 0 lines, and had 6"),
    ],
)
def test_modified_audit_log_fails_verification_even_after_appending(audit_log, change, message):
    audit_log.path.write_text("".join(change(audit_log.path.read_text().splitlines(keepends=True))))
    with pytest.raises(UserError, match=message):
        audit_log.verify_chain()
    audit_log.record_message("out", "train", [])
    with pytest.raises(UserError, match="is broken"):
        audit_log.verify_chain()


def test_partial_last_line_does_not_break_the_audit_log(audit_log):
    audit_log.record_message("in", "train", [])
    with audit_log.path.open("a") as file:
        file.write('{"version": 1, "num')
    assert audit_log.verify_chain()["lines"] == 7
    audit_log.record_message("out", "train", [])
    assert audit_log.verify_chain()["lines"] == 8


def test_validation_only_site_and_evaluation_reject_training_requests(tmp_path):
    site = SiteHarness(tmp_path)
    site.state.approve_studies(["tiny"], validation_only=True)
    assert site.send_request(MessageType.TRAIN, round=1).error.code == RejectionCode.POLICY
    assert "validation only" in site.last_error
    site.run_spec.evaluation = EvaluationSpec(design=ComparisonDesign(methods={"m": ["1" * 16]}))
    assert site.send_request(MessageType.JOIN).has_content()
    for message_type in (
        MessageType.TRAIN,
        MessageType.FINGERPRINT,
        MessageType.VALIDATE,
        MessageType.RELEASE,
    ):
        assert site.send_request(message_type, round=1).error.code == RejectionCode.POLICY
