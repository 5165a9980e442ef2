"""A site's representative set for RFLM: generated lesions, filtered and noised before release."""

import hashlib
import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from fedrad_client.data.cache import Sample
from fedrad_client.tasks.base import Task
from fedrad_client.tasks.outcome import wgan
from fedrad_common.models.directory import Weights, read_weights, save_weights
from fedrad_common.planning.plan import Plan
from fedrad_common.progress import track_progress
from fedrad_common.protocol.image_encoding import INTENSITY_LIMIT, encode_images
from fedrad_common.storage import write_atomically

log = logging.getLogger("fedrad")

GAN_STEP_COUNTS = {"cpu": 100, "cuda": 4000}
MAX_REAL_IMAGE_COUNT = 2000
# A blurred average of many lesions lies at about 0.7 of the distance between two of them.
NEAR_COPY_RATIO = 0.5
MAX_COPY_FRACTION = 0.25  # above it the generator has memorised its data, and nothing is released
PREVIEW_COLUMN_COUNT = 20


def get_released_images(
    task: Task, plan: Plan, patients: Sequence[Sequence[Sample]], min_patients: int, directory: Path
) -> Weights:
    """Return the encoded images of each class that has at least `min_patients` patients.

    They are generated once and stored in `directory`, because fresh noise could be averaged out.
    """
    path = directory / "released.safetensors"
    if not path.exists():
        released = _generate_images(task, plan, patients, min_patients) if patients else {}
        if released:
            preview_path = directory / "released.png"
            _write_preview(preview_path, np.concatenate([*released.values()]))
            log.info("%s shows every image that this site releases", preview_path)
        save_weights(path, released)
    return read_weights(path)


def find_near_copies(
    fakes: torch.Tensor, real: torch.Tensor, patient_indices: torch.Tensor
) -> torch.Tensor:
    """Return a Boolean mask of the `fakes` that nearly copy an image of `real`.

    The threshold is `NEAR_COPY_RATIO` times that image's distance to another patient's nearest.
    """
    fakes, real = fakes.flatten(1), real.flatten(1)
    is_same_patient = patient_indices[:, None] == patient_indices
    distances = torch.cdist(real, real).masked_fill(is_same_patient, torch.inf)
    return (torch.cdist(fakes, real) <= NEAR_COPY_RATIO * distances.amin(dim=1)).any(dim=1)


def _generate_images(
    task: Task, plan: Plan, patients: Sequence[Sequence[Sample]], min_patients: int
) -> Weights:
    options = task.study.strategy.options
    images, truth, patient_indices = _collect_real_images(patients)
    # The server knows the study's seed, and could subtract noise that depended on it alone.
    secret = int.from_bytes(hashlib.sha256(images.tobytes()).digest())
    rng = np.random.default_rng([secret, task.study.seed])
    torch.manual_seed(rng.integers(2**63))
    real = (task.device.to_tensor(images).float() / INTENSITY_LIMIT).clamp(-1, 1)
    step_count = options.get("gan_steps") or GAN_STEP_COUNTS[plan.sized_for.device]
    width = max(plan.network.shape.widths[0] // 2, 8)
    released = {}
    for label in (0, 1):
        count = len(set(patient_indices[truth == label]))
        if count < max(min_patients, 2):
            log.info("Class %d has only %d training patients: no images are released", label, count)
            continue
        class_images = real[task.device.to_tensor(truth == label)]
        with track_progress(f"Training the generator of class {label}", step_count) as advance:
            fakes = wgan.generate_images(
                class_images, options["images"], width=width, step_count=step_count, on_step=advance
            )
        withheld = find_near_copies(fakes, real, task.device.to_tensor(patient_indices))
        withheld |= fakes.isnan().flatten(1).any(1)
        if withheld.float().mean() > MAX_COPY_FRACTION:
            withheld[:] = True
        log.info(
            "Class %d: %d of %d images are withheld as copies", label, withheld.sum(), len(withheld)
        )
        accepted = fakes[~withheld].cpu().numpy()
        if len(accepted):
            # `noise` is specified for intensities from 0 to 1, and these range from -1 to 1.
            noise = rng.normal(0, 2 * options["noise"], accepted.shape)
            released[str(label)] = encode_images(accepted + noise)
    return released


def _collect_real_images(patients: Sequence[Sequence[Sample]]) -> tuple[np.ndarray, ...]:
    """Return the larger slices of each case, their classes, and their patient indices."""
    slices = [
        (patient_index, sample, index)
        for patient_index, samples in enumerate(patients)
        for sample in samples
        for index in np.flatnonzero(sample["slice_weights"] >= sample["slice_weights"].max() / 2)
    ]
    selected = np.random.default_rng(0).permutation(len(slices))[:MAX_REAL_IMAGE_COUNT]
    rows = [
        (np.array(sample["images"][index]), sample["metadata"][0], patient_index)
        for patient_index, sample, index in (slices[position] for position in selected)
    ]
    return tuple(map(np.array, zip(*rows, strict=True)))


def _write_preview(path: Path, images: np.ndarray) -> None:
    side = images.shape[-1]
    tiles = images.reshape(-1, side, side)[:, ::-1, ::-1].swapaxes(1, 2)
    tiles = np.pad(tiles, ((0, -len(tiles) % PREVIEW_COLUMN_COUNT), (0, 0), (0, 0)))
    rows = tiles.reshape(-1, PREVIEW_COLUMN_COUNT, side, side).swapaxes(1, 2)
    with write_atomically(path) as temporary_path:
        Image.fromarray(rows.reshape(-1, PREVIEW_COLUMN_COUNT * side)).save(temporary_path)
