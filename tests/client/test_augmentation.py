"""The augmenter's in-plane transforms, which the nodule and outcome tasks use."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from fedrad_client.tasks.nodule import windows
from fedrad_client.tasks.outcome import task as outcome
from fedrad_client.training.augmentation import Augmenter
from tests.support.devices import FLOAT32


def create_augmenter(strengths, kinds):
    return Augmenter(strengths.select_kinds(kinds), FLOAT32, np.random.default_rng(0))


def test_axial_transforms_are_orthogonal_and_mostly_need_no_interpolation():
    augmenter = create_augmenter(windows.AUGMENTATION, ["rotate", "zoom"])
    matrices, zooms = augmenter.draw_axial_transforms(2000)
    assert np.allclose(matrices @ matrices.mT, np.eye(3))
    assert set(matrices[:, 2, 2]) == {-1, 1}
    is_permutation = np.isclose(matrices, matrices.round()).all(axis=(1, 2))
    assert is_permutation.mean() == pytest.approx(0.7, abs=0.04)
    assert np.array_equal(zooms == 1, is_permutation)
    assert np.abs(np.log(zooms)).max() == pytest.approx(0.15, abs=0.005)


def test_slices_are_unchanged_without_augmentation():
    images = torch.rand(3, 2, 8, 8)
    assert torch.equal(create_augmenter(outcome.AUGMENTATION, []).augment_slices(images), images)


def test_each_slice_is_mirrored_independently():
    augmenter = create_augmenter(outcome.AUGMENTATION, [])
    augmenter.strengths = replace(augmenter.strengths, mirror_axes=(0,))
    image = torch.rand(2, 8, 8)
    results = augmenter.augment_slices(image.expand(20, -1, -1, -1))
    counts = [
        sum(torch.allclose(result, expected, atol=1e-5) for result in results)
        for expected in (image, image.flip(-1))
    ]
    assert sum(counts) == 20 and min(counts) > 0


def test_slice_intensities_change_within_their_bounds():
    augmenter = create_augmenter(outcome.AUGMENTATION, ["intensity", "noise"])
    results = augmenter.augment_slices(torch.ones(2000, 1, 16, 16)).flatten(1)
    assert float((results.mean(1) - 1).abs().max()) == pytest.approx(0.2, abs=0.015)
    assert float((results.std(1) > 1e-5).float().mean()) == pytest.approx(0.15, abs=0.03)
    assert float(results.std(1).max()) == pytest.approx(0.1, abs=0.015)
