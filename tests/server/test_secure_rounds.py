"""Masked rounds over real sockets, with site dropouts and requests that violate a site's policy."""

import json
import shutil
import threading

import numpy as np
import pytest
from flwr.app import Message

from fedrad import UserError
from fedrad_client.privacy.identity import Identity
from fedrad_common.protocol.messages import ComputeResponse, MessageType, RejectionCode
from fedrad_common.protocol.peers import Peer
from fedrad_common.protocol.requests import parse_request
from fedrad_common.transport.records import (
    create_content,
    encode_array_record,
    get_arrays,
)
from fedrad_server.federation import aggregation
from fedrad_server.run.directory import RunDirectory
from tests.support.federation import (
    SiteExit,
    SiteRestart,
    ThreadFederation,
    inject_once,
    list_trained_sites,
    make_raising_action,
    match_message,
    match_stage,
)
from tests.support.processes import wait_until
from tests.support.stub_site import StubTrainingHandler


def test_uploads_are_uniformly_random_and_sum_to_the_mean(tmp_path):
    federation, uploads = ThreadFederation(tmp_path, "abc"), []

    def record_upload(message, handle):
        reply = handle(message)
        if match_stage("collect")(message):
            uploads.append(get_arrays(reply, "values")["update"])
        return reply

    run = federation.run(a=record_upload)
    federation.assert_exact_aggregate(run)
    assert [result.ring.bits for result in run.metrics.rounds] == [32, 16, 16]
    assert run.metrics.rounds[0].loss == pytest.approx(0.25)
    assert run.metrics.privacy.secure_aggregation
    assert uploads[0].std() == pytest.approx(2**16 / 12**0.5, rel=0.02)
    assert not (run.path / "journal").exists()


def test_increments_take_one_byte_per_weight_and_reproduce_the_model_after_a_restart(
    tmp_path, monkeypatch
):
    federation, site_weights, server_weights = ThreadFederation(tmp_path, "abcd", rounds=4), {}, {}
    validate, save = StubTrainingHandler.handle_validate, RunDirectory.save_weights

    def record_validation(handler, request, shared):
        site_weights.setdefault(request.round, set()).add(shared["w"].tobytes())
        return validate(handler, request, shared)

    def record_checkpoint(run, round_number, weights):
        server_weights[round_number] = {weights["w"].tobytes()}
        save(run, round_number, weights)

    monkeypatch.setattr(StubTrainingHandler, "handle_validate", record_validation)
    monkeypatch.setattr(RunDirectory, "save_weights", record_checkpoint)
    federation.start_site("a", change=np.linspace(0, 0.002, 7000))
    federation.run(c=inject_once(match_stage("validate", 3), make_raising_action(SiteRestart)))
    assert site_weights == server_weights

    def get_bytes_per_weight(site):
        lines = map(json.loads, (tmp_path / site / "audit.jsonl").read_text().splitlines())
        requests = [
            line for line in lines if (line["kind"], line["direction"]) == ("validate", "in")
        ]
        return [line["bytes"] // 70_000 for line in requests]

    assert get_bytes_per_weight("a") == [4, 1, 1, 1]
    assert get_bytes_per_weight("c") == [4, 1, 1, 4, 1]


def test_an_update_outside_the_16_bit_range_uses_32_bits(tmp_path):
    federation = ThreadFederation(tmp_path, "abc")
    federation.start_site("a", cases=1, change=9)
    federation.start_site("b", cases=10_000)
    run = federation.run()
    assert [result.ring.bits for result in run.metrics.rounds] == [32, 32, 32]
    assert np.allclose(run.load_weights(3)["w"], 3 * (9 + 20 + 0.09) / 10_031, atol=2e-6)


@pytest.mark.parametrize(
    ("stage_name", "second_round_sites"),
    [("train", "abd"), ("collect", "abd"), ("unmask", "abcd"), ("validate", "abcd")],
)
def test_a_site_may_drop_at_any_stage(tmp_path, stage_name, second_round_sites):
    federation = ThreadFederation(tmp_path, "abcd", deadline="2 s")
    run = federation.run(c=inject_once(match_stage(stage_name), make_raising_action(SiteExit)))
    assert list_trained_sites(run) == ["abcd", second_round_sites, "abd"]
    assert run.metrics.rounds[-1].absent == run.metrics.test.absent == ["c"]
    federation.assert_exact_aggregate(run)


@pytest.mark.parametrize("stage_name", ["train", "collect", "unmask", "validate"])
def test_a_site_that_restarts_at_any_stage_counts_exactly_once(tmp_path, stage_name):
    federation = ThreadFederation(tmp_path, "abcd")
    run = federation.run(c=inject_once(match_stage(stage_name), make_raising_action(SiteRestart)))
    assert list_trained_sites(run) == ["abcd"] * 3
    federation.assert_exact_aggregate(run)


def test_three_sites_wait_for_an_absent_one_and_unmask_nothing_meanwhile(tmp_path):
    federation = ThreadFederation(tmp_path, "abc", deadline="1 s")
    binding_files = []

    def restart_site():
        wait_until(lambda: "Waiting for c: the study needs 3 sites" in federation.read_events())
        binding_files.extend(
            path.name for path in tmp_path.glob("?/studies/light/runs/*/sums/train-*")
        )
        federation.start_site("c")

    threading.Thread(target=restart_site, daemon=True).start()
    run = federation.run(c=inject_once(match_stage("collect"), make_raising_action(SiteExit)))
    assert binding_files == ["train-1"] * 3
    assert list_trained_sites(run) == ["abc"] * 3
    federation.assert_exact_aggregate(run)


def test_revoking_an_absent_site_lowers_the_quorum_during_a_wait(tmp_path):
    federation = ThreadFederation(tmp_path, "abcdef", deadline="1 s")

    def revoke_sites():
        wait_until(lambda: "the study needs 4 sites" in federation.read_events())
        for site in "def":
            federation.server.revoke_site(site)

    threading.Thread(target=revoke_sites, daemon=True).start()
    run = federation.run(
        **{site: inject_once(match_stage("train"), make_raising_action(SiteExit)) for site in "def"}
    )
    assert list_trained_sites(run) == ["abcdef", "abc", "abc"]
    federation.assert_exact_aggregate(run)


def test_masking_stays_enabled_when_too_few_sites_remain(tmp_path):
    federation = ThreadFederation(tmp_path, "abc")

    def revoke_sites(message, handle):
        federation.server.revoke_site("c")
        raise SiteExit

    with pytest.raises(UserError, match="needs 3 sites to continue, and has 2"):
        federation.run(c=inject_once(match_stage("train"), revoke_sites))
    assert len(RunDirectory(tmp_path / "run").metrics.rounds) == 1


def test_sampling_never_goes_below_three_sites(tmp_path):
    run = ThreadFederation(tmp_path, "abcde", participation=0.2).run()
    assert [len(sites) for sites in list_trained_sites(run)] == [3, 3, 3]
    assert len(set(list_trained_sites(run))) > 1


@pytest.mark.parametrize("failing_call", [1, 2, 3])
def test_a_server_that_crashes_while_unmasking_finishes_the_same_sum(
    tmp_path, monkeypatch, failing_call
):
    federation, calls = ThreadFederation(tmp_path, "abcd", planned=False, rounds=2), []
    remove_masks = aggregation.masking.remove_masks

    def fail_once(*arguments):
        calls.append(1)
        if len(calls) == failing_call:
            raise KeyboardInterrupt
        remove_masks(*arguments)

    monkeypatch.setattr(aggregation.masking, "remove_masks", fail_once)
    with pytest.raises(KeyboardInterrupt):
        federation.run()
    run = federation.run()
    assert list_trained_sites(run) == ["abcd"] * 2
    lines = map(json.loads, (tmp_path / "a/audit.jsonl").read_text().splitlines())
    sent = [line["kind"] for line in lines if line["direction"] == "out"]
    assert (sent.count("fingerprint"), sent.count("train"), sent.count("unmask")) == (1, 2, 5)


def test_an_older_copy_of_a_run_gets_no_second_sum(tmp_path):
    federation = ThreadFederation(tmp_path, "abcd")
    shutil.copytree(tmp_path / "run", tmp_path / "copy")
    federation.run()
    shutil.rmtree(tmp_path / "run")
    (tmp_path / "copy").rename(tmp_path / "run")
    for site in "abcd":
        federation.threads.pop(site).join()
    with pytest.raises(UserError, match="already contributed round 1 to another sum"):
        federation.run()


def modify_request(message, **changes):
    request = parse_request(message).model_copy(update=changes)
    message.content["body"] = create_content(request)["body"]
    return message


def collect_rejection_codes(tmp_path, matches, create_variants, sites="abcd", **policy):
    """Return site a's rejection codes for the variants that `probe` derives from one request."""
    federation, codes = ThreadFederation(tmp_path, sites, rounds=2, deadline="2 s"), []
    federation.set_policy("a", **policy)

    def inject_fault(message, handle):
        for changes in create_variants(parse_request(message), federation):
            reply = handle(modify_request(message, **changes))
            codes.append(reply.error.code if reply.has_error() else None)
        raise SiteExit

    federation.run(a=inject_once(matches, inject_fault))
    return codes


def test_a_site_reveals_for_one_set_of_survivors_that_is_large_enough(tmp_path):
    survivor_sets = ["ab", "aab", "abz", "abcd", "abcd", "abc"]
    codes = collect_rejection_codes(
        tmp_path, match_stage("unmask"), lambda *_: ({"survivors": [*s]} for s in survivor_sets)
    )
    assert codes == [*[RejectionCode.POLICY] * 3, None, None, RejectionCode.ALREADY_SUMMED]


def test_a_site_counts_the_survivors_patients_itself(tmp_path):
    def create_variants(*_):
        return [{"survivors": [*"abc"]}, {"survivors": [*"acd"]}]

    assert collect_rejection_codes(
        tmp_path, match_stage("unmask"), create_variants, min_patients=61
    ) == [
        RejectionCode.POLICY,
        None,
    ]


def test_a_site_uses_its_masks_once_and_only_among_enough_sites(tmp_path):
    assert collect_rejection_codes(tmp_path / "1", match_stage("collect"), lambda *_: [{}, {}]) == [
        None,
        RejectionCode.VALUES_LOST,
    ]

    def create_variants(request, _):
        return [{"offers": {site: request.offers[site] for site in "ab"}}]

    assert collect_rejection_codes(tmp_path / "2", match_stage("collect"), create_variants) == [
        RejectionCode.POLICY
    ]


def test_a_site_rejects_a_group_that_is_unmasked_weak_or_forged(tmp_path):
    def create_variants(request, federation):
        group, peers = request.group, request.group.peers
        identity = Identity.load(federation.directory / "b/identity.json")
        other_run_peer = Peer.create_signed(
            peers["b"].key, "0" * 16, identity.key_pem, identity.certificate_pem
        )
        for changes in (
            {"peers": {}},
            {"threshold": 2},
            {"peers": peers | {"b": peers["c"]}},
            {"peers": peers | {"b": peers["b"].model_copy(update={"key": peers["c"].key})}},
            {"peers": peers | {"b": other_run_peer}},
            {},
        ):
            yield {"group": group.model_copy(update=changes)}

    assert collect_rejection_codes(tmp_path, match_stage("train"), create_variants) == [
        *[RejectionCode.POLICY] * 5,
        None,
    ]


def test_pinned_keys_reject_an_unknown_peer(tmp_path):
    federation = ThreadFederation(tmp_path, "abcd", deadline="2 s")

    def pin_peers(sites):
        def inject_fault(message, handle):
            fingerprints = [
                Identity.load(tmp_path / s / "identity.json").fingerprint for s in sites
            ]
            federation.set_policy(
                sites[0], peers=[fingerprint.upper() for fingerprint in fingerprints[1:]]
            )
            return handle(message)

        return inject_once(match_stage("train"), inject_fault)

    run = federation.run(a=pin_peers("abc"), b=pin_peers("bacd"))
    assert list_trained_sites(run) == ["abcd", "bcd", "bcd"]
    assert "The key of d is not under `policy.peers`" in federation.errors["a"]


def test_small_sites_scores_are_masked_and_survive_a_dropout(tmp_path):
    federation = ThreadFederation(tmp_path, "abcde", deadline="2 s", rounds=2)
    for site in "abc":
        federation.start_site(site, cases=2)
    is_score_upload = match_message(MessageType.COLLECT, 2, MessageType.VALIDATE)
    federation.start_site("d", inject_once(is_score_upload, make_raising_action(SiteExit)), cases=2)
    first, second = (result.validation for result in federation.run().metrics.rounds)
    assert (first.pooled["cases"], second.pooled["cases"]) == (5, 4)
    assert second.pooled["dice"] == pytest.approx(2 / 3)
    assert [site for site, scores in second.sites.items() if scores] == ["e"]


@pytest.mark.parametrize("values", [{"update": np.zeros(5, "i2"), "loss": np.zeros(2, "i8")}, {}])
def test_values_of_the_wrong_shape_are_discarded_and_logged(tmp_path, values):
    def send_wrong_shape(message, handle):
        return Message(
            create_content(ComputeResponse(), values=encode_array_record(values.items())),
            reply_to=message,
        )

    federation = ThreadFederation(tmp_path, "abcd", rounds=2)
    run = federation.run(b=inject_once(match_stage("collect"), send_wrong_shape))
    assert list_trained_sites(run) == ["abcd", "acd"]
    assert "b sent values that do not fit" in federation.read_events()
    federation.assert_exact_aggregate(run)


def test_a_site_with_nan_weights_is_logged_and_excluded(tmp_path):
    federation = ThreadFederation(tmp_path, "abcd", rounds=1)
    federation.start_site("b", change=float("nan"))
    run = federation.run()
    assert "the values at b became NaN" in federation.read_events()
    federation.assert_exact_aggregate(run)
    federation = ThreadFederation(tmp_path / "three", "abc", rounds=1)
    federation.start_site("b", change=200)
    with pytest.raises(UserError, match="at b became NaN or changed by more than 128"):
        federation.run()


def test_two_sites_need_each_policy_to_allow_it(tmp_path):
    federation = ThreadFederation(tmp_path, "ab")
    federation.set_policy("a", require_masking=False)

    def fix_policy():
        wait_until(
            lambda: "b" in federation.errors and "b has a policy" in federation.read_events()
        )
        federation.set_policy("b", require_masking=False)
        federation.start_site("b")

    threading.Thread(target=fix_policy, daemon=True).start()
    run = federation.run()
    assert "put `require_masking: false` under `policy:`" in federation.errors["b"]
    assert "The study is not masked: it has 2 sites" in federation.read_events()
    assert not run.metrics.privacy.secure_aggregation
    federation.assert_exact_aggregate(run)


@pytest.mark.slow
def test_fifty_sites_finish_masked_rounds(tmp_path):
    federation = ThreadFederation(tmp_path, 50, rounds=2)
    run = federation.run()
    assert [len(result.trained) for result in run.metrics.rounds if result.masked] == [50, 50]
    federation.assert_exact_aggregate(run)


def test_statistics_exclude_a_group_that_lost_a_site_after_the_test(tmp_path):
    """Subtracting a total of three sites from the test's total would reveal the fourth site."""
    federation = ThreadFederation(tmp_path, "abcde", rounds=1, deadline=2)
    for site in "abc":
        federation.start_site(site, cases=2)
    is_totals_upload = match_message(MessageType.COLLECT, 0, MessageType.TOTALS)
    federation.start_site(
        "d", inject_once(is_totals_upload, make_raising_action(SiteExit)), cases=2
    )
    run = federation.run()
    assert run.metrics.test.pooled["cases"] == 5  # one from each stub site
    assert run.load_statistics().included == ["e"]
    assert not (tmp_path / "a/studies/light/runs" / run.record.id / "sums/tally-0").exists()
