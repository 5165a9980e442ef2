import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fedrad import UserError
from fedrad_common.aggregation.sums import add_sums
from fedrad_common.models.directory import build_network
from fedrad_common.planning.fingerprint import compute_fingerprint
from fedrad_common.planning.plan import Capacity, create_plan
from tests.support import scans
from tests.support.plans import CPU, GPU, create_profile, create_test_plan


def test_the_sites_sums_give_the_pooled_median_and_mean():
    cases = [
        create_profile(spacing=(mm, mm, 3), landmarks=[[0, mm / 4, 1]])
        for mm in (0.5, 0.6, 0.8, 1, 2)
    ]
    pooled = add_sums([compute_fingerprint(cases[:1]), compute_fingerprint(cases[1:])])
    plan = create_plan(scans.create_study(preprocessing={"normalisation": "nyul"}), pooled, GPU, 2)
    assert plan.preprocessing.spacing_mm == (0.8, 0.8, 3)
    assert plan.preprocessing.landmarks == [[0, 0.245, 1]]
    assert plan.task["connected_labels"] == ["head"]


def test_the_patch_size_grows_with_the_capacity():
    small = Capacity(device="cuda", memory_gb=4)
    voxels = [
        math.prod(create_test_plan(create_profile(), capacity).patch_size)
        for capacity in (CPU, small, GPU)
    ]
    assert voxels[0] < voxels[1] < voxels[2]


def test_a_cpu_coarsens_large_scans_unless_a_part_is_small():
    assert create_test_plan(create_profile()).preprocessing.spacing_mm[0] > 2
    assert create_test_plan(create_profile(part_mm3=500)).preprocessing.spacing_mm == (1.2, 1.2, 3)


def test_the_patch_has_the_shape_of_a_compact_target_and_is_centered_on_it():
    organ = create_profile((512, 512, 150), (0.75, 0.75, 3), 80_000, target_mm=(160, 90, 100))
    plan = create_test_plan(organ)
    patch_mm = np.multiply(plan.patch_size, plan.preprocessing.spacing_mm)
    assert (patch_mm > (160, 90, 100)).all() and patch_mm[0] > 1.4 * patch_mm[1]
    assert plan.task["is_target_centered"]
    assert plan.network.shape.strides[0] == [2, 2, 2]
    assert create_test_plan(organ, GPU).network.shape.strides[0] == [1, 1, 1]


def test_lesions_throughout_the_scan_are_not_treated_as_one_target():
    assert not create_test_plan(create_profile(part_mm3=3000)).task["is_target_centered"]


@pytest.mark.parametrize(
    ("signs", "expected_axes"),
    [([1, -1] * 6, [0]), ([1] * 10 + [-1] * 2, []), ([1, -1] * 2, [])],
    ids=["either side", "mostly one side", "too few cases"],
)
def test_mirroring_needs_labels_that_occur_on_either_side(signs, expected_axes):
    fingerprint = compute_fingerprint([create_profile(handedness=sign) for sign in signs])
    plan = create_plan(scans.create_study(), fingerprint, CPU, 2)
    assert plan.task["mirror_axes"] == expected_axes


def test_validation_is_rare_on_large_scans_and_covers_each_round_of_a_short_run():
    profile = create_profile(part_mm3=3000)
    plan = create_test_plan(profile)
    assert 1 < plan.schedule.validation_interval <= plan.rounds / 8
    assert plan.schedule.early_stopping_rounds == plan.rounds / 2
    short_schedule = create_test_plan(profile, rounds=10).schedule
    assert (short_schedule.validation_interval, short_schedule.early_stopping_rounds) == (1, None)


def test_server_momentum_applies_only_where_the_server_averages_weights_alone():
    assert create_test_plan(create_profile()).schedule.server_momentum > 0
    for strategy in ("scaffold", "harmofl", "local"):
        assert create_test_plan(create_profile(), strategy=strategy).schedule.server_momentum == 0
    with pytest.raises(UserError, match="server_momentum"):
        create_test_plan(create_profile(), strategy="local", training={"server_momentum": 0.5})


def test_pet_beside_ct_gets_no_window():
    profile = create_profile(has_air=True, is_in_hu=[True, False])
    profile.landmarks *= 2
    profile.foreground_quantiles *= 2
    ct_window, pet_window = create_test_plan(profile, modality="CT").preprocessing.windows
    assert ct_window.low < 0 and pet_window is None


def test_ct_is_recognised_and_windowed():
    plan = create_test_plan(create_profile(has_air=True), modality=None)
    (window,) = plan.preprocessing.windows
    assert plan.modality == "CT"
    assert np.allclose(
        [window.low, window.high, window.mean, window.deviation], [-60, 260, 100, 46], atol=6
    )
    (window,) = create_test_plan(
        create_profile(), preprocessing={"window": "Lung"}
    ).preprocessing.windows
    assert (window.low, window.high) == (-1000, 400)


def test_the_study_overrides_the_plan():
    training = {"patch_size": [128, 128, 32], "batch_size": 3, "learning_rate": 1e-4}
    plan = create_test_plan(
        create_profile(), rounds=7, training=training, preprocessing={"spacing": [1, 1, 4]}
    )
    assert (plan.patch_size, plan.batch_size, plan.learning_rate) == ((128, 128, 32), 3, 1e-4)
    assert (plan.rounds, plan.preprocessing.spacing_mm) == (7, (1, 1, 4))
    with pytest.raises(UserError, match=r"multiples of \[32, 32, 32\]"):
        create_test_plan(
            create_profile(), network="swin-unetr", training={"patch_size": [48, 48, 48]}
        )


@settings(max_examples=25)
@given(
    st.tuples(*[st.integers(1, 600)] * 3),
    st.tuples(*[st.sampled_from([0.3, 1, 2.5, 8])] * 3),
    st.sampled_from([CPU, GPU]),
    st.sampled_from(["residual-unet", "dynunet", "unet", "attention-unet"]),
)
def test_any_geometry_gives_a_network_that_takes_its_patch(size, spacing, capacity, name):
    plan = create_test_plan(create_profile(size, spacing), capacity, network=name)
    with torch.device("meta"):
        output = build_network(scans.create_study(), plan).eval()(
            torch.zeros(1, 1, *plan.patch_size)
        )
    assert output.shape == (1, 3, *plan.patch_size)


def test_an_axis_too_short_to_halve_does_not_make_the_others_count_as_thick():
    shape = create_test_plan(
        create_profile((44, 44, 6), (0.7, 0.7, 1.25), part_mm3=100), network="dynunet"
    ).network.shape
    assert shape.strides == [[1, 1, 1], *[[2, 2, 1]] * 3]
    assert shape.kernels == [[3, 3, 3]] * 4
