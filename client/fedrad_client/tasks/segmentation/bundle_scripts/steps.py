"""The steps of the bundle's `inference.json`, around the modules that fedrad itself runs."""

import json
from collections.abc import Callable
from pathlib import Path
from pkgutil import resolve_name
from types import SimpleNamespace
from typing import Any

import nibabel
import numpy as np
import torch
from monai.data import MetaTensor
from monai.transforms import Orientation

from . import inference, preprocessing  # type: ignore[attr-defined]  # copied here on export


def read_description(bundle_root: str) -> SimpleNamespace:
    """Return `model.json`, with its fields as attributes."""
    text = (Path(bundle_root) / "configs" / "model.json").read_bytes()
    return json.loads(text, object_hook=lambda fields: SimpleNamespace(**fields))


def build_network(builder: str, description: SimpleNamespace) -> torch.nn.Module:
    """Call the function named `builder` with the planned shape and options."""
    network = description.plan.network
    return resolve_name(builder)(network.shape, **vars(network.options))


class Segmenter:
    """Converts a channels-first scan from `LoadImage` to a label map on the same grid."""

    def __init__(self, description: SimpleNamespace) -> None:
        self._plan, self._labels = description.plan, vars(description.study.labels)

    def __call__(self, image: MetaTensor, network: Callable[[torch.Tensor], Any]) -> MetaTensor:
        plan, names = self._plan, list(self._labels.values())
        canonical = Orientation("RAS")(image)
        assert isinstance(canonical, MetaTensor)
        scan = SimpleNamespace(
            voxels=canonical.numpy(),
            size=canonical.shape[1:],
            spacing_mm=[float(mm) for mm in canonical.pixdim],
        )
        preprocessed = preprocessing.preprocess_scan(scan, plan.preprocessing)
        label_map = inference.segment_image(
            network, preprocessed, scan.size, plan, plan.task, names
        )
        values = np.array([0, *map(int, self._labels)])[label_map]
        mask = MetaTensor(torch.from_numpy(values[None]), meta=canonical.meta)
        restored = Orientation("".join(nibabel.aff2axcodes(image.affine.numpy())))(mask)
        assert isinstance(restored, MetaTensor)
        return restored
