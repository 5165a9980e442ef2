"""Prediction as in MONAI's spleen tutorial, with the network and settings of a model directory.

`python -m benchmarks.peers.monai_predict MODEL SCAN OUT linear|nearest` imports nothing of
fedrad's. With `nearest` it inverts the labels and not the scores, which is cheaper and blockier.
"""

import json
import sys
from pathlib import Path

import torch
from monai import transforms
from monai.inferers import sliding_window_inference
from monai.networks.nets import UNet
from safetensors.torch import load_file

model_directory, scan, output_directory = map(Path, sys.argv[1:4])
nearest = sys.argv[4] == "nearest"
plan = json.loads((model_directory / "model.json").read_bytes())["plan"]
shape, (window,) = plan["network"]["shape"], plan["preprocessing"]["windows"]
network = UNet(3, 1, shape["out_channels"], shape["widths"], shape["strides"][1:], num_res_units=2)
network.load_state_dict(load_file(model_directory / "model.safetensors"))
device = "cuda" if torch.cuda.is_available() else "cpu"
network.to(device).eval()

window_bounds = window["low"], window["high"]
scaled_bounds = [(bound - window["mean"]) / window["deviation"] for bound in window_bounds]
preprocessing = transforms.Compose(
    [
        transforms.LoadImaged("image", ensure_channel_first=True),
        transforms.Orientationd("image", "RAS"),
        transforms.Spacingd("image", plan["preprocessing"]["spacing_mm"], mode="bilinear"),
        transforms.ScaleIntensityRanged("image", *window_bounds, *scaled_bounds, clip=True),
    ]
)
postprocessing = [
    transforms.Invertd("pred", preprocessing, "image", nearest_interp=nearest),
    transforms.AsDiscreted("pred", argmax=True),
]
save = transforms.SaveImaged(
    "pred",
    output_dir=output_directory,
    output_postfix="",
    output_dtype="uint8",
    resample=False,
    separate_folder=False,
)
case = preprocessing({"image": scan})
with torch.no_grad():
    case["pred"] = sliding_window_inference(
        case["image"][None].to(device), plan["patch_size"], 4, network, overlap=0.5, mode="gaussian"
    )[0]
transforms.Compose([*(postprocessing[::-1] if nearest else postprocessing), save])(case)
