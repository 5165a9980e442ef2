import numpy as np
import pytest
import torch
from monai.inferers import sliding_window_inference
from torch import nn

from fedrad_client.imaging.preprocessing import resize_linear
from fedrad_client.tasks.segmentation import blending, resizing
from fedrad_client.tasks.segmentation.components import remove_small_components
from fedrad_client.tasks.segmentation.inference import segment_image
from fedrad_common.tasks.segmentation.plan import SegmentationPlan
from tests.support.plans import create_profile, create_test_plan
from tests.support.scans import generate_case


def create_plans(class_count=3, **patch_settings):
    plan = create_test_plan(create_profile((16, 16, 16), (1, 1, 1)))
    plan.patch_size, plan.patch_multiple = (16, 16, 16), None
    plan.network.shape.out_channels = class_count
    settings = {"connected_labels": [], "is_target_centered": False, "mirror_axes": []}
    return plan, SegmentationPlan(**plan.task | settings | patch_settings)


def compute_dense_argmax(probabilities, size):
    return np.argmax([resize_linear(each, size) for each in probabilities], axis=0)


def test_sliding_windows_agree_with_monai():
    torch.manual_seed(0)
    network = nn.Sequential(nn.Conv3d(1, 3, 3, padding=1), nn.InstanceNorm3d(3))
    image = torch.randn(1, 45, 21, 9)
    with torch.no_grad():
        probabilities = sliding_window_inference(
            image[None], 16, 1, lambda window: network(window).softmax(1), 0.5, "gaussian"
        )
    expected = compute_dense_argmax(probabilities[0].numpy(), (60, 20, 14))
    actual = segment_image(network, image.numpy(), (60, 20, 14), *create_plans(), [])
    assert np.count_nonzero(actual != expected) <= 1


def test_mirrored_windows_make_the_prediction_symmetric():
    torch.manual_seed(0)
    network, image = nn.Conv3d(1, 3, 3, padding=1), torch.randn(1, 16, 16, 16).numpy()

    def count_asymmetric_voxels(plans):
        label_map, mirrored = (
            segment_image(network, each.copy(), (16, 16, 16), *plans, [])
            for each in (image, image[:, ::-1])
        )
        return np.count_nonzero(label_map != mirrored[::-1])

    assert count_asymmetric_voxels(create_plans(mirror_axes=[0])) == 0
    assert count_asymmetric_voxels(create_plans()) > 100


def test_centered_windows_complete_every_lesion():
    """The network recognizes a lesion's dim rim only if the lesion is away from the edges."""
    image = np.zeros((1, 70, 40, 16), np.float32)
    for x, y, side in ((9, 9, 6), (34, 22, 4), (46, 10, 5)):
        image[0, x : x + side, y : y + side, 5:11] = 1
        image[0, x + 1 : x + side - 1, y + 1 : y + side - 1, 5:11] = 2

    def run_network(window):
        is_centered = window[..., 2:-2, 2:-2, :].sum() == window.sum()
        mask = (window > (0.5 if is_centered else 1.5)).float()
        return torch.cat([1 - mask, mask], dim=1) * 5

    plans = create_plans(2, is_target_centered=True)
    label_map = segment_image(run_network, image, image.shape[1:], *plans, [])
    assert np.array_equal(label_map, image[0] > 0)
    sliding = segment_image(
        run_network, image, image.shape[1:], *create_plans(2), [], is_final=False
    )
    assert sliding.sum() < label_map.sum()


def test_a_scan_without_a_target_gives_an_empty_label_map():
    def run_network(window):
        return torch.cat([window + 1, window], dim=1)

    image, plans = np.zeros((1, 40, 20, 16), np.float16), create_plans(2, is_target_centered=True)
    assert not segment_image(run_network, image, (50, 20, 9), *plans, []).any()


def test_many_classes_are_blended_in_a_few_slots_with_the_same_result(monkeypatch):
    torch.manual_seed(0)
    image = torch.randint(40, (1, 10, 7, 5)).float()
    image = nn.functional.interpolate(image[None], scale_factor=4)[0].numpy()

    def run_network(window):  # its output depends on the window, so that windows disagree
        classes = torch.arange(40).view(1, -1, 1, 1, 1)
        return -8 * (window + window.mean().sin() * 0.7 - classes).square()

    dense = segment_image(run_network, image, (50, 30, 31), *create_plans(40), [])
    monkeypatch.setattr(blending, "MAX_DENSE_SCORE_COUNT", 1000)
    monkeypatch.setattr(blending, "CHUNK_SCORE_COUNT", 50_000)
    assert blending.ClassScores(40, image.shape[1:], "cpu").slot_count == 3
    sparse = segment_image(run_network, image, (50, 30, 31), *create_plans(40), [])
    assert len(np.unique(dense)) == 40
    assert np.mean(sparse != dense) < 0.01
    unresized = segment_image(run_network, image, image.shape[1:], *create_plans(40), [])
    monkeypatch.undo()
    expected = segment_image(run_network, image, image.shape[1:], *create_plans(40), [])
    assert np.array_equal(unresized, expected)


@pytest.mark.parametrize("size", [(20, 18, 16), (47, 31, 29), (7, 40, 5)])
def test_resizing_in_boxes_and_slabs_equals_resizing_every_class(size, monkeypatch):
    monkeypatch.setattr(resizing, "SLAB_VOXEL_COUNT", 3000)
    label_map = generate_case()[1].voxels[0]
    label_map[0, 0, 0] = 2
    noise = np.random.default_rng(0).uniform(0, 0.6, (3, *label_map.shape))
    scores = (noise + [label_map == label for label in range(3)]).astype("f4")
    probabilities = scores / scores.sum(axis=0)
    actual = resizing.resize_argmax(
        lambda box: enumerate(probabilities[:, *box]), 3, label_map.shape, size
    )
    assert np.array_equal(actual, compute_dense_argmax(probabilities, size))


def test_resizing_a_label_map_creates_no_label_between_two_others():
    label_map = generate_case()[1].voxels[0]
    label_map[label_map == 1] = 3
    larger = resizing.resize_label_map(label_map, (45, 40, 37))
    assert set(np.unique(larger)) == {0, 2, 3}
    assert (resizing.resize_label_map(larger, label_map.shape) == label_map).mean() > 0.99


def test_only_small_components_of_the_listed_labels_are_removed():
    label_map = np.zeros((20, 8, 8), np.uint8)
    label_map[:4, :4] = label_map[6:9, :4] = 1
    label_map[:4, 5:] = label_map[19, 7, 7] = 2
    expected = label_map.copy()
    label_map[15, 0, 0] = 1
    remove_small_components(label_map, [1, 3])
    assert np.array_equal(label_map, expected)
