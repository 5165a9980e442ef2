import numpy as np
import pytest
import torch
from torch.nn import functional

from fedrad_client.tasks.segmentation import patches
from fedrad_client.tasks.segmentation.loss import SegmentationLoss
from fedrad_client.tasks.segmentation.profile import compute_label_profile
from fedrad_client.training.augmentation import (
    AugmentationStrengths,
    Augmenter,
    interpolate_field,
)
from tests.support.devices import FLOAT32


def create_sampler(size, spacing_mm, strengths, foreground_fraction=0.5):
    augmenter = Augmenter(strengths, FLOAT32, np.random.default_rng(0))
    return patches.PatchSampler(
        size, spacing_mm, foreground_fraction, patches.LABEL_JITTER, augmenter
    )


def compute_dice_loss(probabilities, mask):
    return 1 - (2 * probabilities[mask].sum() + 1) / (probabilities.sum() + mask.sum() + 1)


@pytest.mark.parametrize("cross_entropy_weight", [0, 2])
def test_the_loss_is_weighted_dice_plus_cross_entropy(cross_entropy_weight):
    torch.manual_seed(0)
    logits, labels = torch.randn(2, 3, 5, 4, 3), torch.randint(3, (2, 5, 4, 3))
    probabilities = logits.softmax(1)
    expected = cross_entropy_weight * -probabilities.gather(1, labels[:, None]).log().mean()
    for label, weight in ((1, 0.25), (2, 0.75)):
        expected += weight * compute_dice_loss(probabilities[:, label], labels == label)
    loss = SegmentationLoss([1, 3], cross_entropy_weight=cross_entropy_weight)
    assert torch.isclose(loss(logits, labels), expected)


def test_an_absent_label_has_no_dice_term_and_an_auxiliary_output_counts_half():
    torch.manual_seed(0)
    logits, coarse_logits = torch.randn(1, 3, 4, 4, 2), torch.randn(1, 3, 2, 2, 2)
    labels, loss = torch.randint(2, (1, 4, 4, 2)), SegmentationLoss([1, 3], cross_entropy_weight=1)
    expected = functional.cross_entropy(logits, labels)
    expected += compute_dice_loss(logits.softmax(1)[:, 1], labels == 1)
    assert torch.isclose(loss(logits, labels), expected)
    expected += 0.5 * loss(coarse_logits, labels[:, 1::2, 1::2])
    assert torch.isclose(loss([logits, coarse_logits], labels), expected)


def test_a_field_is_the_trilinear_interpolation_of_its_control_points():
    control = np.random.default_rng(0).normal(size=(3, 4, 4, 4)).astype("f4")
    expected = functional.interpolate(
        torch.tensor(control)[None], (9, 1, 6), mode="trilinear", align_corners=True
    )
    assert torch.allclose(interpolate_field(control, (9, 1, 6), FLOAT32), expected[0], atol=1e-5)


def test_a_patch_without_augmentation_is_a_zero_padded_crop():
    rng = np.random.default_rng(0)
    image = np.asfortranarray(rng.normal(size=(2, 20, 9, 12)).astype("f2"))
    label_map = rng.integers(3, size=image.shape[1:], dtype=np.uint8)
    sampler = create_sampler((8, 12, 6), (1, 2, 3), AugmentationStrengths())
    sampler.draw_corner = lambda *_: np.array([5, -2, 7])
    patch, labels = sampler.sample_patch(image, label_map, [], [])
    padding = [(0, 0), (2, 1), (0, 1)]
    assert np.allclose(patch, np.pad(image[:, 5:13, :, 7:], [(0, 0), *padding]), atol=1e-4)
    assert np.array_equal(labels, np.pad(label_map[5:13, :, 7:], padding))


def test_warped_patches_keep_image_and_labels_aligned_and_find_a_small_label():
    label_map = np.zeros((90, 80, 40), np.uint8)
    label_map[5:17, 60:70, 30:36] = 1
    strengths = patches.STRONG_AUGMENTATION.select_kinds(["rotate", "zoom", "flip"])
    sampler = create_sampler((24, 20, 12), (1, 1, 2), strengths)
    centers = patches.sample_label_centers(label_map)
    pairs = [
        sampler.sample_patch(label_map[None].astype("f2"), label_map, centers, centers[:0])
        for _ in range(60)
    ]
    for image, labels in pairs:
        assert image.shape == (1, 24, 20, 12)
        assert (labels[image[0] > 0.9] == 1).all() and not labels[image[0] < 0.1].any()
    assert 20 <= sum(bool(labels.any()) for _, labels in pairs) <= 45


def test_negative_patches_favor_tissue_that_resembles_the_label():
    label_map, image = np.zeros((90, 80, 40), np.uint8), np.zeros((1, 90, 80, 40), "f2")
    label_map[5:17, 60:70, 30:36] = image[0, 5:17, 60:70, 30:36] = image[0, 70:76, 8:14, 4:8] = 1
    image[0, 40:50, 30:50] = 3
    negatives = patches.sample_negative_centers(image[0], label_map)
    assert (negatives >= (70, 8, 4)).all() and (negatives < (76, 14, 8)).all()
    sampler = create_sampler((24, 20, 12), (1, 1, 2), AugmentationStrengths(), 0)
    pairs = [sampler.sample_patch(image, label_map, negatives[:0], negatives) for _ in range(40)]
    assert 24 <= sum(0.9 < patch.max() < 1.1 and not labels.any() for patch, labels in pairs) < 40


def test_a_rotated_sphere_stays_a_sphere_on_thick_slices():
    spacing_mm = (1, 2, 3)
    axes = np.ix_(*((np.arange(60 // mm) - (60 // mm - 1) / 2) * mm for mm in spacing_mm))
    radius = np.sqrt(sum(axis**2 for axis in axes)).astype("f4")
    strengths = patches.STRONG_AUGMENTATION.select_kinds(["rotate"])
    sampler = create_sampler(radius.shape, spacing_mm, strengths)
    sampler.draw_corner = lambda *_: np.zeros(3, int)
    rotated = [sampler.sample_patch(radius[None], radius, [], [])[0][0].numpy() for _ in range(10)]
    assert 0.01 < np.abs(rotated - radius)[:, radius < 24].max() < 0.6


@pytest.mark.parametrize("shape", [(2, 12, 10, 7), (1, 12, 10, 1)])
def test_intensity_changes_keep_the_contrast_and_leave_a_uniform_patch_finite(shape):
    augmenter = Augmenter(patches.STRONG_AUGMENTATION, FLOAT32, np.random.default_rng(0))
    image = torch.linspace(-2, 2, shape[1]).view(-1, 1, 1).expand(shape).contiguous()
    for _ in range(30):
        changed = augmenter.change_intensities(image)
        assert 0.9 < np.corrcoef(image.ravel(), changed.ravel())[0, 1] < 1 - 1e-9
        assert augmenter.change_intensities(torch.zeros(shape)).isfinite().all()


def test_a_mirror_negates_the_handedness_of_the_labels():
    label_map = np.zeros((30, 12, 10), np.uint8)
    label_map[2:8, 2:5, 2:5] = label_map[6:10, 4:9, 4:7] = 1
    label_map[12:14, 3:5, 3:5] = label_map[14:17, 1:4, 5:8] = 3
    profile = compute_label_profile(label_map, 3, (1, 2, 3))
    mirrored = compute_label_profile(label_map[::-1], 3, (1, 2, 3))
    assert profile.handedness == [[-1, -1, 1, 1], [0, 0, 0, 0], [-1, 1, -1, 1]]
    assert np.array_equal(mirrored.handedness, np.negative(profile.handedness))
    assert profile.extent_mm == [15, 16, 18]
    assert profile.volumes_mm3 == [112 * 6, 0, 35 * 6]
