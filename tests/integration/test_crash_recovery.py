"""Recovery from slow, absent and late sites, from crashes and from full disks."""

import errno
import logging
import resource

import numpy as np
import pytest

import fedrad
from fedrad_common.errors import format_os_error
from fedrad_common.protocol.messages import MessageType
from fedrad_common.transport.records import decode_array_record, encode_array_record
from fedrad_server import strategies
from fedrad_server.run.directory import RunDirectory
from fedrad_server.transport.spool import SpoolPool
from fedrad_server.workflows.launch import start_server
from tests.support import processes, scans
from tests.support.fault_injection import run_with_faults
from tests.support.federation import (
    ThreadFederation,
    inject_once,
    list_trained_sites,
    match_message,
    match_stage,
)
from tests.support.process_federation import measure_usage_by_round
from tests.support.processes import wait_until


def test_a_round_closes_at_its_deadline_and_the_late_answer_is_not_counted(tmp_path, caplog):
    caplog.set_level(logging.INFO, "fedrad")
    federation = ThreadFederation(tmp_path, "abcd", quorum=3, deadline="3 s", rounds=4)

    def answer_late(message, answer):
        wait_until(lambda: "Round 2/4" in federation.read_events())
        return answer(message)

    def wait_for_d(message, answer):
        wait_until(lambda: federation.read_events().count("d connected") == 2)
        return answer(message)

    run = federation.run(
        d=inject_once(match_stage("train"), answer_late),
        a=inject_once(match_stage("train", 3), wait_for_d),
    )
    assert list_trained_sites(run) == ["abcd", "abc", "abc", "abcd"]
    assert run.metrics.rounds[1].absent == ["d"]
    assert "d missed the deadline" in federation.read_events()
    assert "d answered a request that is closed" in caplog.text
    federation.assert_exact_aggregate(run)


def test_below_quorum_nothing_is_aggregated_and_no_work_is_repeated(tmp_path, caplog):
    caplog.set_level(logging.INFO, "fedrad")
    federation = ThreadFederation(tmp_path, "abcd", quorum=4, deadline="2 s", rounds=2)
    finished = []

    def answer_late(message, answer):
        wait_until(lambda: "Waiting for d: the study needs 4 sites" in federation.read_events())
        finished.append(len(RunDirectory(tmp_path / "run").metrics.rounds))
        return answer(message)

    run = federation.run(d=inject_once(match_stage("train"), answer_late))
    assert (finished, list_trained_sites(run)) == ([1], ["abcd", "abcd"])
    assert caplog.text.count("Round 2: trained") == 4


def test_a_site_joins_a_study_that_began_without_it(tmp_path):
    federation = ThreadFederation(tmp_path, "abcd", planned=False, quorum=3, deadline="5 s")
    federation.threads["d"] = None

    def start_d(message, answer):
        federation.start_site("d")
        wait_until(
            lambda: (
                "d connected" in federation.read_events()
                and "d" in RunDirectory(tmp_path / "run").record.sites
            )
        )
        return answer(message)

    run = federation.run(a=inject_once(match_stage("train"), start_d))
    assert list_trained_sites(run) == ["abc", "abc", "abcd"]
    assert run.metrics.rounds[0].absent == ["d"]


def test_a_site_invited_to_the_running_study_joins_it(tmp_path):
    federation = ThreadFederation(tmp_path, "abc", planned=False, rounds=4)
    study = federation.study.model_copy(update={"sites": None})

    def invite_during_run(message, answer):
        if match_stage("validate", 1)(message):
            federation.sites.append("d")
            federation.invite_site("d", "light")
            federation.invite_site("for-the-next-study")
            federation.start_site("d")
        if match_stage("train")(message):
            wait_until(lambda: "d" in RunDirectory(tmp_path / "run").record.sites)
        return answer(message)

    federation.start_site("a", invite_during_run)
    for site in "bc":
        federation.start_site(site)
    run = start_server(tmp_path / "server", study, tmp_path / "run")
    assert (list_trained_sites(run), run.study.sites) == (["abc", "abc", "abcd", "abcd"], [*"abcd"])
    assert start_server(tmp_path / "server", study, tmp_path / "run").finished


def test_a_resumed_run_may_lower_its_quorum(tmp_path):
    federation = ThreadFederation(tmp_path, "abcd", quorum=4, rounds=1)
    federation.threads["d"] = None
    federation.study = federation.study.model_copy(update={"quorum": 3, "deadline": 2})
    assert list_trained_sites(federation.run()) == ["abc"]


def test_a_simulation_finishes_a_journaled_sum_under_its_new_authority(tmp_path, monkeypatch):
    sites = {site: scans.write_site(tmp_path / site, 4, seed) for seed, site in enumerate("abc")}
    study = scans.create_study(rounds=1, training={"samples_per_case": 1})
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(RunDirectory, "commit_round", lambda *_: 1 / 0)
        fedrad.simulate(study, sites, tmp_path / "run")
    assert RunDirectory(tmp_path / "run").journal.has_entries()
    assert list_trained_sites(fedrad.simulate(study, sites, tmp_path / "run")) == ["abc"]


class Momentum(strategies.FedAvg):
    def aggregate_train(self, server_round, replies):
        before = self.shared
        mean, metrics = super().aggregate_train(server_round, replies)
        self.state["w"] = (
            0.5 * self.state.get("w", 0) + decode_array_record(mean)["w"] - before["w"]
        )
        return encode_array_record((before | {"w": before["w"] + self.state["w"]}).items()), metrics


def test_a_resumed_server_restores_the_strategy_state(tmp_path, monkeypatch):
    monkeypatch.setattr(strategies, "FedAvg", Momentum)
    uninterrupted = ThreadFederation(tmp_path / "uninterrupted", "abc", rounds=4).run()
    federation = ThreadFederation(tmp_path / "interrupted", "abc", rounds=4)
    commit_round = RunDirectory.commit_round

    def crash(run, finished, state):
        if finished.round == 3:
            raise KeyboardInterrupt
        commit_round(run, finished, state)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(RunDirectory, "commit_round", crash)
        federation.run()
    assert np.array_equal(federation.run().load_weights(4)["w"], uninterrupted.load_weights(4)["w"])
    assert uninterrupted.load_weights(4)["w"][0] == pytest.approx(6.125 * 14 / 6000, rel=1e-3)


def test_a_full_disk_is_reported_and_the_last_checkpoint_stays_valid(tmp_path):
    federation = ThreadFederation(tmp_path, "abc")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def limit_file_size(message, answer):
        # An upload and the journal fit within this limit, but a checkpoint does not.
        resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, limits[1]))
        return answer(message)

    try:
        with pytest.raises(OSError, match="File too large") as caught:
            federation.run(a=inject_once(match_stage("train"), limit_file_size))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "round-2.safetensors" in format_os_error(caught.value)
    assert "free disk space" in federation.read_events()
    assert [path.name for path in (tmp_path / "run/checkpoints").iterdir()] == [
        "round-1.safetensors"
    ]
    federation.assert_exact_aggregate(RunDirectory(tmp_path / "run"))
    federation.assert_exact_aggregate(federation.run())


def test_a_disk_too_full_for_an_upload_stops_the_server(tmp_path, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    federation = ThreadFederation(tmp_path, "abc")
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(SpoolPool, "receive_upload", raise_disk_full)
        federation.run()
    assert list_trained_sites(federation.run()) == ["abc"] * 3


def test_a_second_client_is_rejected_and_the_health_check_detects_the_first(tmp_path):
    federation, health_outputs = ThreadFederation(tmp_path, "abc", rounds=1), []

    def start_second_client(message, answer):
        health_outputs.append(processes.run_fedrad("health", tmp_path / "a"))
        first_thread = federation.threads["a"]
        federation.start_site("a")
        federation.threads["a"].join()
        federation.threads["a"] = first_thread
        return answer(message)

    federation.run(a=inject_once(match_message(MessageType.TRAIN, 1), start_second_client))
    federation.threads["a"].join()
    assert "A site or server is running" in health_outputs[0]
    assert "Another client is already using" in federation.errors["a"]
    assert "No site or server" in processes.run_fedrad("health", tmp_path / "a", expected_status=1)


@pytest.mark.slow
def test_memory_files_and_disk_do_not_grow_with_the_rounds(tmp_path):
    usage = measure_usage_by_round(tmp_path, 4, {"w": np.zeros(1_000_000, "f4")}, 50)
    assert usage[50].peak_bytes - usage[5].peak_bytes < 40e6  # leaking a model per round: 180e6
    assert usage[50].open_files <= usage[5].open_files + 8
    stored = [p for name in ("run", "server") for p in (tmp_path / name).rglob("*") if p.is_file()]
    assert sum(path.stat().st_size for path in stored) < 6 * 4e6


@pytest.mark.slow
def test_kills_and_dropped_connections_lose_no_round_and_count_no_update_twice(tmp_path):
    summary = run_with_faults(tmp_path, fault_count=20, seed=1)
    assert len(summary["faults"]) == 5
    assert summary["rounds without a site"]
