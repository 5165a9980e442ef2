"""Flower's SecAgg+, on fedrad's transport, where it is many times faster than on a SuperLink."""

import json
import logging
import sys
import time
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from flwr.app import Array, ArrayRecord, Context, Message
from flwr.client import NumPyClient
from flwr.client.mod import secaggplus_mod
from flwr.clientapp import ClientApp
from flwr.common import ndarrays_to_parameters
from flwr.common.secure_aggregation.secaggplus_constants import RECORD_KEY_CONFIGS, Key
from flwr.server import LegacyContext, ServerConfig
from flwr.server.strategy import FedAvg
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow

from benchmarks.harness import SITE_COUNT, SITE_NAMES, RoundCost, count_round_bytes
from benchmarks.peers.flower import build_unet
from fedrad_client.site.start import start_site
from fedrad_common.networks.weights import get_weights
from fedrad_common.transport.flower import create_context
from fedrad_common.transport.frames import serialize_to_buffers
from fedrad_server.transport.service import open_transport
from tests.support.stub_site import create_server_with_invitations
from tests.support.subprocesses import start_processes

ROUND_COUNT = 4


def measure_empty_round(directory: Path, channels: tuple[int, ...]) -> RoundCost:
    """Return the median round time and one site's traffic."""
    weights = list(get_weights(build_unet(channels)).values())
    server, end_times = create_server_with_invitations(directory, SITE_NAMES), []
    strategy = FedAvg(
        min_fit_clients=SITE_COUNT,
        min_available_clients=SITE_COUNT,
        fraction_evaluate=0,
        initial_parameters=ndarrays_to_parameters(weights),
        evaluate_fn=lambda *_: end_times.append(time.monotonic()),
    )
    context = LegacyContext(create_context(), ServerConfig(num_rounds=ROUND_COUNT), strategy)
    logging.getLogger("flwr").setLevel(logging.ERROR)
    sites = ((__name__, directory, site) for site in SITE_NAMES)
    with start_processes(directory / "log", *sites), open_transport(server) as grid:
        while len(grid.get_node_ids()) < SITE_COUNT:
            time.sleep(0.1)
        send_and_receive = grid.send_and_receive
        grid.send_and_receive = lambda *a, **k: [
            _unpack_vectors(reply) for reply in send_and_receive(*a, **k)
        ]  # type: ignore[method-assign]
        DefaultWorkflow(SecAggPlusWorkflow(1.0, reconstruction_threshold=3))(grid, context)
    sizes_file = directory / SITE_NAMES[0] / "sizes.jsonl"
    return RoundCost(
        median(np.diff(end_times[1:])), site_bytes=count_round_bytes(sizes_file, ROUND_COUNT)
    )


def _pack_vectors(reply: Message) -> Message:
    """Move SecAgg+'s vectors from its config record to arrays, which are sent without a copy."""
    config_record = reply.content.config_records[RECORD_KEY_CONFIGS]
    if vectors := config_record.pop(Key.MASKED_PARAMETERS, None):
        arrays = {
            str(index): Array("uint8", (len(data),), "raw", data)
            for index, data in enumerate(vectors)
        }
        reply.content["vectors"] = ArrayRecord(arrays)
    return reply


def _unpack_vectors(reply: Message) -> Message:
    if vectors := reply.content.pop("vectors", None):
        config_record = reply.content.config_records[RECORD_KEY_CONFIGS]
        config_record[Key.MASKED_PARAMETERS] = [array.data for array in vectors.values()]
    return reply


class _EmptyClient(NumPyClient):
    def fit(self, parameters: Any, config: Any) -> Any:
        return [array + np.float32(0.001) for array in parameters], 10, {}


def _run_site(directory: Path, site: str) -> None:
    import monai  # noqa: F401  # as fedrad's sites do

    def log_message_sizes(message: Message, context: Context, call_next: Any) -> Message:
        size = sum(map(len, serialize_to_buffers(message)))
        reply = _pack_vectors(call_next(message, context))
        line = {
            "round": int(message.metadata.group_id),
            "bytes": size + sum(map(len, serialize_to_buffers(reply))),
        }
        with (directory / site / "sizes.jsonl").open("a") as file:
            print(json.dumps(line), file=file)
        return reply

    app = ClientApp(
        lambda context: _EmptyClient().to_client(), mods=[log_message_sizes, secaggplus_mod]
    )
    start_site(directory / f"{site}.invite", directory / "data", directory / site, app=app)


if __name__ == "__main__":
    _run_site(Path(sys.argv[1]), sys.argv[2])
