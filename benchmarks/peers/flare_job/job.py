"""Runs in FLARE's environment: DIRECTORY default|lean SITES ROUNDS CHANNELS..."""

import sys
from pathlib import Path

from nvflare.app_opt.pt.recipes.fedavg import FedAvgRecipe
from nvflare.client.config import ExchangeFormat
from nvflare.recipe import SimEnv

LEAN = {
    "server_expected_format": ExchangeFormat.PYTORCH,
    "enable_tensor_disk_offload": True,
    "server_memory_gc_rounds": 1,
}

directory, settings = sys.argv[1:3]
sites, rounds, *channels = map(int, sys.argv[3:])
shape = {"spatial_dims": 3, "in_channels": 1, "out_channels": 3, "channels": channels}
shape |= {"strides": [2] * (len(channels) - 1), "num_res_units": 2}
recipe = FedAvgRecipe(
    model={"class_path": "monai.networks.nets.UNet", "args": shape},
    min_clients=sites,
    num_rounds=rounds,
    train_script=str(Path(__file__).with_name("client.py")),
    train_args=directory,
    **(LEAN if settings == "lean" else {}),
)
recipe.execute(SimEnv(num_clients=sites, workspace_root=f"{directory}/workspace"))
