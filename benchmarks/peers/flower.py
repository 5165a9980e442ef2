"""Flower's `start_server` and `start_client` with TLS and stock FedAvg, on MONAI's U-Net.

This is Flower's fastest way to run over a network. Each role is a process of its own.
"""

import json
import sys
import time
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from benchmarks.harness import SITE_COUNT, RoundCost, count_threads_per_site, read_json
from fedrad_common.transport.address import find_free_port
from fedrad_common.transport.keys import generate_key_pem, load_key
from fedrad_server.membership.authority import CertificateAuthority
from tests.support.subprocesses import start_processes

MAX_MESSAGE_BYTES = 2**31 - 1
EMPTY_ROUND_COUNT = 4


def run_federation(
    directory: Path, rounds: int, site_count: int, **job: Any
) -> list[dict[str, float]]:
    """Return each round's `seconds` since launch and, if `job` has `cases`, its `dice`.

    `job` holds the U-Net's `channels`. For training it also holds the `epochs` of a round, and each
    site's `cases` as lists of image and label paths under `train` and `test`.
    """
    directory.mkdir()
    authority, key = CertificateAuthority.create(), generate_key_pem()
    job |= {
        "rounds": rounds,
        "site_count": site_count,
        "address": f"127.0.0.1:{find_free_port()}",
        "authority": authority.certificate_pem,
        "certificate": authority.issue_server_certificate("127.0.0.1", load_key(key).public_key()),
        "key": key,
        "started": time.time(),
    }
    (directory / "job.json").write_text(json.dumps(job))
    commands = [(__name__, directory, role) for role in ("server", *range(site_count))]
    with start_processes(directory / "log", *commands) as (server, *_):
        server.wait()
        results = read_json(directory / "rounds.json")
        # Flower's server finishes normally even if every site has failed.
        assert "cases" not in job or all("dice" in result for result in results)
        return results


def measure_empty_round(directory: Path, channels: tuple[int, ...]) -> RoundCost:
    """Return the median round time and one site's traffic."""
    rounds = run_federation(directory, EMPTY_ROUND_COUNT, SITE_COUNT, channels=channels)
    seconds = median(np.diff([each["seconds"] for each in rounds]))
    return RoundCost(seconds, site_bytes=2 * int(rounds[-1]["model_bytes"]))


def build_unet(channels: Any, classes: int = 3) -> Any:
    """Return MONAI's residual 3D U-Net. The import is lazy, because the server needs no torch."""
    from monai.networks.nets import UNet

    return UNet(3, 1, classes, channels, strides=[2] * (len(channels) - 1), num_res_units=2)


def _run_server(directory: Path, job: dict[str, Any]) -> None:
    from flwr.server import ServerConfig, start_server
    from flwr.server.strategy import FedAvg

    rounds: list[dict[str, float]] = []

    def record_time(_: int, weights: list[np.ndarray], __: Any) -> None:
        size = sum(array.nbytes for array in weights)
        rounds.append({"seconds": time.time() - job["started"], "model_bytes": size})

    def record_dice(results: Any) -> dict[str, Any]:
        dice = np.average(
            [metrics["dice"] for _, metrics in results], weights=[count for count, _ in results]
        )
        rounds[-1] = {"seconds": time.time() - job["started"], "dice": float(dice)}
        return {}

    start_server(
        server_address=job["address"],
        config=ServerConfig(num_rounds=job["rounds"]),
        strategy=FedAvg(
            min_fit_clients=job["site_count"],
            min_evaluate_clients=job["site_count"],
            min_available_clients=job["site_count"],
            fraction_evaluate=1.0 if "cases" in job else 0.0,
            evaluate_fn=record_time,
            evaluate_metrics_aggregation_fn=record_dice,
        ),
        grpc_max_message_length=MAX_MESSAGE_BYTES,
        certificates=(job["authority"].encode(), job["certificate"].encode(), job["key"].encode()),
    )
    (directory / "rounds.json").write_text(json.dumps(rounds[1:]))  # the first is before round 1


def _run_site(index: int, job: dict[str, Any]) -> None:
    import torch
    from flwr.client import start_client

    from benchmarks.peers.flower_clients import EmptyClient, WholeScanClient

    torch.set_num_threads(count_threads_per_site(job["site_count"]))
    torch.manual_seed(0)
    if "cases" in job:
        client: EmptyClient = WholeScanClient(
            build_unet(job["channels"], classes=2), job["cases"][index], job["epochs"], seed=index
        )
    else:
        client = EmptyClient(build_unet(job["channels"]))
    start_client(
        server_address=job["address"],
        client=client.to_client(),
        root_certificates=job["authority"].encode(),
        grpc_max_message_length=MAX_MESSAGE_BYTES,
    )


if __name__ == "__main__":
    job_directory, role = Path(sys.argv[1]), sys.argv[2]
    if role == "server":
        _run_server(job_directory, read_json(job_directory / "job.json"))
    else:
        _run_site(int(role), read_json(job_directory / "job.json"))
