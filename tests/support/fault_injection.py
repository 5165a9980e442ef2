"""Kill the server and the sites and drop connections during a masked run, at seeded times."""

import random
import time
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from fedrad_common.transport.invitation import Invitation
from fedrad_server.run.directory import RunDirectory
from tests.support.process_federation import SERVER, ProcessFederation
from tests.support.tcp_relay import TcpRelay

SITE_COUNT = 5
WEIGHT_COUNT = 500_000
ROUNDS_PER_FAULT = 3
DEADLINE_S = 2
LONG_OUTAGE_S = 3
STALL_TIMEOUT_S = 90
FAULTS = ("server killed", "site killed", "site killed for long", "link cut", "all links cut")


def run_with_faults(directory: Path, fault_count: int, seed: int) -> dict[str, Any]:
    """Run a federation through `fault_count` faults, and return counts of faults and rounds.

    Raises `AssertionError` if a finished round is lost or an update is counted twice.
    """
    rng, fault_counts = random.Random(seed), Counter[str]()
    round_count = ROUNDS_PER_FAULT * fault_count + 20
    weights = {"w": np.zeros(WEIGHT_COUNT, "f4")}
    with ProcessFederation(
        directory, SITE_COUNT, weights, rounds=round_count, deadline=DEADLINE_S
    ) as federation:
        relays = {site: _insert_relay(federation, site) for site in federation.sites}
        federation.start()
        rounds: list[dict[str, Any]] = []
        for _ in range(fault_count):
            # With no extra round, the fault occurs during the recovery from the previous one.
            extra_rounds = rng.randint(0 if rounds else 1, 1)
            rounds = _wait_for_rounds(federation, rounds, len(rounds) + extra_rounds)
            time.sleep(rng.uniform(0, 0.2))
            fault, site = rng.choice(FAULTS), rng.choice(federation.sites)
            assert not RunDirectory(directory / "run").finished, "the run ended before its faults"
            if "cut" in fault:
                for relay in relays.values() if "all" in fault else [relays[site]]:
                    relay.drop_connections()
            else:
                name = SERVER if "server" in fault else site
                federation.kill(name)
                time.sleep(LONG_OUTAGE_S if "long" in fault else 0)
                federation.start(name)
            fault_counts[fault] += 1
        rounds = _wait_for_rounds(federation, rounds, round_count)
        federation.processes[SERVER].join(STALL_TIMEOUT_S)
        assert federation.processes[SERVER].exitcode == 0
    _check_sums(RunDirectory(directory / "run"))
    return {
        "faults": dict(fault_counts),
        "rounds": len(rounds),
        "rounds without a site": sum(len(result["trained"]) < SITE_COUNT for result in rounds),
    }


def _wait_for_rounds(
    federation: ProcessFederation, previous: list[dict[str, Any]], round_count: int
) -> list[dict[str, Any]]:
    """Return the finished rounds once there are `round_count`; `previous` must stay a prefix."""
    deadline = time.monotonic() + STALL_TIMEOUT_S
    while True:
        current = federation.read_finished_rounds()
        assert current[: len(previous)] == previous, "a finished round was lost or changed"
        if len(current) >= round_count:
            return current
        if len(current) > len(previous):
            previous, deadline = current, time.monotonic() + STALL_TIMEOUT_S
        assert time.monotonic() < deadline, f"stalled:\n{federation.read_log(SERVER)[-2000:]}"
        for name, process in federation.processes.items():
            assert not process.exitcode, f"{name} failed:\n{federation.read_log(name)[-2000:]}"
        time.sleep(0.02)


def _insert_relay(federation: ProcessFederation, site: str) -> TcpRelay:
    relay = TcpRelay(federation.server.settings.port)
    path = federation.directory / f"{site}.invite"
    Invitation.load(path).model_copy(update={"address": relay.address}).save(path)
    return relay


def _check_sums(run: RunDirectory) -> None:
    """Check each round's mean. Each site has its own update and weight, so a miscount shows."""
    rounds, expected = run.metrics.rounds, np.float32(0)
    assert [result.round for result in rounds] == list(range(1, len(rounds) + 1))
    for result in rounds:
        numbers = np.array([int(site.removeprefix("site-")) for site in result.trained])
        mean = np.average(numbers / 1000, weights=numbers)
        assert result.masked and result.largest_change, result
        assert abs(result.largest_change - mean) < 2e-5, result
        expected += np.float32(result.largest_change)
    assert np.abs(run.load_weights(len(rounds))["w"] - expected).max() < 2e-5
