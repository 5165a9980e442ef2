"""The cost of a round without training: each site adds a constant to the weights.

fedrad runs its real server and site apps with plain FedAvg, as the peers do. Its rounds also
include masking, audit logs, a validation exchange and a checkpoint on disk.
"""

from collections.abc import Iterator
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks.harness import SITE_NAMES, Comparison, RoundCost, count_round_bytes, measure_command
from benchmarks.peers import flare, flower, secagg, superlink
from fedrad_common.networks.weights import get_weights
from tests.support.stub_site import (
    create_planned_run,
    create_server_with_invitations,
    create_stub_study,
)
from tests.support.subprocesses import start_processes

ROUND_COUNT = 9
CHANNELS = {"4.8M": (16, 32, 64, 128, 256), "33M": (42, 84, 168, 336, 672)}
PEERS = {
    "Flower start_server with FedAvg": flower.measure_empty_round,
    "Flower SecAgg+": secagg.measure_empty_round,
    "NVIDIA FLARE": flare.measure_empty_round,
    "Flower SuperLink": superlink.measure_empty_round,
}


def _measure_fedrad(directory: Path, channels: tuple[int, ...]) -> RoundCost:
    create_server_with_invitations(directory, SITE_NAMES)
    study = create_stub_study(SITE_NAMES, rounds=ROUND_COUNT)
    run = create_planned_run(directory / "run", study, get_weights(flower.build_unet(channels)))
    role = ("benchmarks.stub_process", directory)
    with start_processes(directory / "sites.log", *((*role, site) for site in SITE_NAMES)):
        _, memory = measure_command(directory, *role, "server")
    end_times = [
        np.datetime64(event["time"][:-6])
        for event in run.events.read_events()
        if event["event"] == "round"
    ]
    # The last round is not used, because the final test is logged under its number.
    site_bytes = count_round_bytes(directory / SITE_NAMES[0] / "audit.jsonl", ROUND_COUNT - 1)
    return RoundCost(median(np.diff(end_times) / np.timedelta64(1, "s")), site_bytes, memory)


def run_comparisons(scratch: Path, data_directory: Path | None) -> Iterator[Comparison]:
    """Yield time, traffic and server memory for each model size and peer."""
    for size, channels in CHANNELS.items():
        parameter_count = sum(
            array.size for array in get_weights(flower.build_unet(channels)).values()
        )
        ours = _measure_fedrad(scratch / size, channels)
        for index, (peer, measure_peer) in enumerate(PEERS.items()):
            theirs = measure_peer(scratch / f"{size}-peer-{index}", channels)
            for name, fedrad_cost, peer_cost, unit, divisor in (
                ("empty round", ours.seconds, theirs.seconds, "s", 1),
                (
                    "bytes per round",
                    ours.site_bytes,
                    theirs.site_bytes,
                    "B/parameter",
                    parameter_count,
                ),
                ("server memory", ours.server_memory, theirs.server_memory, "GB", 1e9),
            ):
                if fedrad_cost and peer_cost:
                    yield Comparison(
                        f"{name}, {size} parameters",
                        peer,
                        fedrad_cost / divisor,
                        peer_cost / divisor,
                        unit,
                    )
