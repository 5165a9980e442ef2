"""The server's memory under masked rounds: python -m benchmarks.server_memory"""

import tempfile
from pathlib import Path

from benchmarks.empty_round import CHANNELS
from benchmarks.peers.flower import build_unet
from fedrad_common.networks.weights import get_weights
from tests.support.process_federation import measure_usage_by_round

if __name__ == "__main__":
    for size, site_count, round_count in (("33M", 4, 6), ("33M", 16, 6), ("4.8M", 4, 200)):
        with tempfile.TemporaryDirectory() as scratch:
            weights = get_weights(build_unet(CHANNELS[size]))
            usage = measure_usage_by_round(Path(scratch), site_count, weights, round_count)
        peaks = ", ".join(
            f"{usage[round_].peak_bytes / 1e9:.3f} GB by round {round_}"
            for round_ in (5, round_count)
        )
        print(f"{size} parameters, {site_count} sites: {peaks}", flush=True)
