import numpy as np
import SimpleITK as sitk
import torch
from monai.networks.layers import GaussianFilter

from fedrad_client.imaging import preprocessing
from fedrad_client.imaging.volume import Volume
from fedrad_common.config.sections import FilterSettings
from fedrad_common.planning.plan import IntensityWindow, PreprocessingPlan
from tests.support.scans import convert_to_itk, generate_case


def create_preprocessing_plan(normalisation, **more):
    return PreprocessingPlan(
        filters=FilterSettings(), spacing_mm=(1, 1, 1.5), normalisation=normalisation, **more
    )


def test_filters_match_monais_gaussian():
    values = np.random.default_rng(0).normal(size=(24, 22, 20)).astype("f4")

    def blur(tensor, sigma):
        return GaussianFilter(3, sigma, approx="sampled")(tensor)

    smooth = blur(torch.tensor(values)[None, None], 1.0)
    expected = (smooth + (smooth - blur(smooth, 1.0)))[0, 0].numpy()
    actual = preprocessing.apply_filters(values, FilterSettings(denoise_sigma=1, unsharp_sigma=1))
    inner = (slice(8, -8),) * 3  # the two pad differently
    assert np.allclose(actual[inner], expected[inner], atol=1e-4)


def test_standardisation_is_piecewise_linear_and_goes_on_past_the_ends():
    landmarks, standard = np.array([100.0, 200, 500]), [0, 0.5, 1]
    mapped = preprocessing.standardize_intensities(
        np.array([60, 100, 150, 350, 500, 900]), landmarks, standard
    )
    assert np.allclose(mapped, [-0.1, 0, 0.25, 0.75, 1, 2])


def test_standardisation_undoes_a_scanners_curve_which_z_scoring_cannot():
    tissue = np.random.default_rng(0).uniform(0.4, 1, (1, 40, 40, 30))
    tissue[:, :10] = 0
    scanners = [Volume(300 * tissue**gamma, np.diag([1, 1, 1.5, 1])) for gamma in (0.5, 2)]

    def measure_disagreement(settings):
        first, second = (preprocessing.preprocess_scan(scan, settings)[:, 10:] for scan in scanners)
        return np.abs(first - second).mean()

    standard = np.linspace(0, 1, 11).tolist()
    assert (
        measure_disagreement(create_preprocessing_plan("nyul", landmarks=[standard]))
        < 0.01
        < 0.1
        < measure_disagreement(create_preprocessing_plan("zscore"))
    )


def test_z_scoring_ignores_padding_and_a_window_clips():
    scan, _ = generate_case()
    scan.voxels[:, :4] = 0
    scored = preprocessing.preprocess_scan(scan, create_preprocessing_plan("zscore"))[:, 4:].astype(
        float
    )
    assert np.allclose([scored.mean(), scored.std()], [0, 1], atol=1e-3)
    window = IntensityWindow(low=90, high=300, mean=200, deviation=50)
    windowed = preprocessing.preprocess_scan(
        scan, create_preprocessing_plan("window", windows=[window])
    )
    assert np.allclose(windowed, (scan.voxels.clip(90, 300) - 200) / 50, atol=2e-3)


def test_resizing_agrees_with_itk_in_world_space():
    scan, _ = generate_case()
    image, size = convert_to_itk(scan), (13, 9, 11)
    scale = np.divide(scan.size, size)
    expected = sitk.Resample(
        image,
        size,
        outputOrigin=image.TransformContinuousIndexToPhysicalPoint(((scale - 1) / 2).tolist()),
        outputSpacing=(scale * image.GetSpacing()).tolist(),
        outputDirection=image.GetDirection(),
    )
    assert np.allclose(
        preprocessing.resize_linear(scan.voxels[0], size),
        sitk.GetArrayFromImage(expected).T,
        atol=0.01,
    )


def test_z_scoring_can_exclude_the_noise_of_air():
    scan, _ = generate_case()
    scan.voxels[:, :8] = np.random.default_rng(0).uniform(1, 5, scan.voxels[:, :8].shape)
    image = preprocessing.preprocess_scan(
        scan, create_preprocessing_plan("zscore", zscore_excludes_air=True)
    )
    tissue = image[:, 8:].astype(float)
    assert np.allclose([tissue.mean(), tissue.std()], [0, 1], atol=0.01)


def test_a_channel_without_a_window_is_z_scored():
    scan, _ = generate_case()
    ct_and_pet = Volume(np.concatenate([scan.voxels, scan.voxels / 100]), scan.affine)
    window = IntensityWindow(low=90, high=300, mean=200, deviation=50)
    ct, pet = preprocessing.preprocess_scan(
        ct_and_pet, create_preprocessing_plan("window", windows=[window, None])
    )
    assert ct.max() == 2
    assert np.allclose([pet.astype(float).mean(), pet.astype(float).std()], [0, 1], atol=1e-3)
