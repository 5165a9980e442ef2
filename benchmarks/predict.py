"""`fedrad predict` on one large CT, from launch to the written label map.

The model is planned and briefly trained on phantoms with the scan's field of view.
"""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.harness import Comparison, measure_command
from fedrad.demo.phantoms import LABELS, Scanner, generate_phantom
from fedrad_client.imaging.image_files import read_volume, write_nifti
from fedrad_client.imaging.volume import Volume
from fedrad_common.config.study import Study
from fedrad_common.metrics.segmentation import score_labels

SIZE, SPACING_MM = (512, 512, 200), (0.75, 0.75, 1.25)
TRAINING_CASE_COUNT, TRAINING_DOWNSAMPLING, ROUND_COUNT = 10, (3, 3, 2), 8
PEERS = {"linear": "MONAI sliding window", "nearest": "MONAI sliding window, nearest inverse"}


def _write_ct(directory: Path, seed: int, downsampling: tuple[int, ...] = (1, 1, 1)) -> Path:
    scanner = Scanner(gain=1500, gamma=1, noise=0.01, shading=0, zoom=1, stores_lps=True)
    grid = np.floor_divide(SIZE, downsampling), np.multiply(SPACING_MM, downsampling)
    scan, mask = generate_phantom(np.random.default_rng(seed), scanner, *grid)
    write_nifti(directory / f"labels/{seed}.nii.gz", mask)
    path = directory / f"images/{seed}.nii.gz"
    write_nifti(path, Volume(scan.voxels - 1024, scan.affine))
    return path


def _train_model(directory: Path) -> Path:
    for seed in range(1, TRAINING_CASE_COUNT + 1):
        _write_ct(directory / "site", seed, TRAINING_DOWNSAMPLING)
    settings = {"modality": "CT", "labels": LABELS, "network": "unet", "rounds": ROUND_COUNT}
    Study.from_dict({"name": "ct", "task": "segmentation"} | settings).save(
        directory / "study.yaml"
    )
    options = f"--site=a={directory / 'site'}", f"--out={directory / 'run'}"
    measure_command(directory, "fedrad", "simulate", directory / "study.yaml", *options)
    return directory / "run/model"


def run_comparisons(scratch: Path, data_directory: Path | None) -> Iterator[Comparison]:
    """Yield time and peak memory against each of MONAI's two inverse resamplings."""
    model, scan = _train_model(scratch), _write_ct(scratch / "new", 0)
    reference = read_volume(scratch / "new/labels" / scan.name).voxels[0]

    def compute_dice(side: str) -> float:
        labels = read_volume(scratch / side / scan.name).voxels[0]
        return np.mean([row["dice"] for row in score_labels(labels, reference, len(LABELS), None)])

    seconds, memory = measure_command(
        scratch, "fedrad", "predict", model, scan, "--out", scratch / "ours"
    )
    name = f"predict on {'x'.join(map(str, SIZE))} CT"
    for interpolation, peer in PEERS.items():
        peer_seconds, peer_memory = measure_command(
            scratch,
            "benchmarks.peers.monai_predict",
            model,
            scan,
            scratch / interpolation,
            interpolation,
        )
        print(
            f"  Dice {compute_dice('ours'):.3f}, and the peer's {compute_dice(interpolation):.3f}"
        )
        yield Comparison(f"{name}, time", peer, seconds, peer_seconds, "s")
        yield Comparison(f"{name}, peak memory", peer, memory / 1e9, peer_memory / 1e9, "GB")
