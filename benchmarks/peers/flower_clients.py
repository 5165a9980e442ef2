"""The Flower clients of `flower.py`. A module of their own, so that its server imports no torch."""

from typing import Any

import numpy as np
import torch
from flwr.client import NumPyClient
from monai import transforms
from monai.data import CacheDataset, DataLoader
from monai.inferers import sliding_window_inference
from monai.losses import DiceCELoss
from monai.metrics import compute_dice
from monai.utils import set_determinism

KEYS = ("image", "label")
# The spleen tutorial's field of view per patch, at about the resolution of `pancreas-ct`.
SPACING_MM, PATCH_SIZE = (2.5, 2.5, 3.0), (64, 64, 64)
WINDOW_HU = (-160, 240)
SCANS_PER_BATCH, PATCHES_PER_SCAN = 2, 4
LEARNING_RATE = 1e-3


class EmptyClient(NumPyClient):
    """Adds a constant to the weights instead of training."""

    def __init__(self, network: torch.nn.Module) -> None:
        self._network = network

    def get_parameters(self, config: Any) -> Any:
        return [tensor.cpu().numpy() for tensor in self._network.state_dict().values()]

    def fit(self, parameters: Any, config: Any) -> Any:
        return [array + np.float32(0.001) for array in parameters], 1, {}


class WholeScanClient(EmptyClient):
    """Trains as MONAI's and Flower's tutorials do.

    That is: cached scans, balanced random crops, Dice plus cross-entropy, a new AdamW in each
    round, and sliding-window evaluation.
    """

    def __init__(
        self, network: torch.nn.Module, cases: dict[str, Any], epoch_count: int, seed: int
    ) -> None:
        set_determinism(seed)
        torch.backends.cudnn.deterministic = False  # set_determinism selects slower kernels
        self._device = "cuda" if torch.cuda.is_available() else "cpu"
        super().__init__(network.to(self._device))
        self._epoch_count = epoch_count
        preprocessing: list[Any] = [
            transforms.LoadImaged(KEYS, ensure_channel_first=True),
            transforms.ScaleIntensityRanged("image", *WINDOW_HU, 0, 1, clip=True),
            transforms.CropForegroundd(KEYS, "image", allow_smaller=True),
            transforms.Orientationd(KEYS, "RAS", labels=None),
            transforms.Spacingd(KEYS, SPACING_MM, mode=("bilinear", "nearest")),
            transforms.SpatialPadd(KEYS, PATCH_SIZE),
            transforms.EnsureTyped(KEYS, device=self._device, track_meta=False),
        ]
        # Cached indices, as in MONAI's fast training tutorial.
        cropping = [
            transforms.FgBgToIndicesd("label", image_key="image"),
            transforms.RandCropByPosNegLabeld(
                KEYS,
                "label",
                PATCH_SIZE,
                num_samples=PATCHES_PER_SCAN,
                fg_indices_key="label_fg_indices",
                bg_indices_key="label_bg_indices",
            ),
            transforms.SelectItemsd(KEYS),
            transforms.EnsureTyped(KEYS, track_meta=False),  # metadata would slow each step
        ]
        self._training_data = CacheDataset(
            cases["train"], transforms.Compose([*preprocessing, *cropping]), progress=False
        )
        self._test_data = CacheDataset(
            cases["test"], transforms.Compose(preprocessing), progress=False
        )

    def fit(self, parameters: Any, config: Any) -> Any:
        self._load_parameters(parameters)
        optimizer = torch.optim.AdamW(self._network.parameters(), LEARNING_RATE)
        criterion = DiceCELoss(to_onehot_y=True, softmax=True)
        for _ in range(self._epoch_count):
            for batch in DataLoader(self._training_data, batch_size=SCANS_PER_BATCH, shuffle=True):
                optimizer.zero_grad()
                criterion(self._network(batch["image"]), batch["label"]).backward()
                optimizer.step()
        return self.get_parameters({}), len(self._training_data), {}

    @torch.no_grad()
    def evaluate(self, parameters: Any, config: Any) -> Any:
        self._load_parameters(parameters)
        scores = []
        for case in DataLoader(self._test_data):
            logits: Any = sliding_window_inference(case["image"], PATCH_SIZE, 4, self._network)
            scores.append(compute_dice(logits.argmax(1, keepdim=True), case["label"]))
        return 0.0, len(scores), {"dice": float(torch.cat(scores).mean())}

    def _load_parameters(self, parameters: Any) -> None:
        names = self._network.state_dict().keys()
        self._network.load_state_dict(dict(zip(names, map(torch.tensor, parameters), strict=True)))
