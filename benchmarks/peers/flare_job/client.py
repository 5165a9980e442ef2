"""A FLARE site that adds a constant to the weights, and records the start time of each round."""

import sys
import time
from pathlib import Path

import monai  # noqa: F401  # as every side's sites do
import nvflare.client as flare

flare.init()
while flare.is_running():
    weights = flare.receive().params
    with Path(sys.argv[1], f"{flare.get_site_name()}.times").open("a") as file:
        file.write(f"{time.time()}\n")  # FLARE sends `print` to its log
    changed = {name: tensor + 0.001 for name, tensor in weights.items()}
    flare.send(flare.FLModel(params=changed, meta={"NUM_STEPS_CURRENT_ROUND": 1}))
