"""The standard figures, against MONAI's and against cases with a known answer."""

import numpy as np
import pytest
import torch
from monai.metrics import FIDMetric, MultiScaleSSIMMetric
from scipy import ndimage
from scipy.spatial.distance import cdist

from unet3d.evaluation.metrics import feature_metrics
from unet3d.evaluation.metrics.similarity import SCALE_WEIGHTS, halvings, ms_ssim
from unet3d.evaluation.scans import Scan
from unet3d.evaluation.standard_figures import standard_figures
from unet3d.structs import Geometry

WINDOW = (-1000, 1000)
GEOMETRY = Geometry((10, 32, 48), (9.6, 8.0, 8.0), WINDOW)


@pytest.mark.parametrize(("rows", "width"), [(200, 12), (10, 30)])
def test_the_frechet_distance_is_monais(rows, width):
    rng = np.random.default_rng(0)
    first = rng.normal(size=(rows, width)) @ rng.normal(size=(width, width))
    second = rng.normal(1, 2, (rows + 3, width))
    expected = FIDMetric()(torch.from_numpy(first), torch.from_numpy(second)).item()
    assert feature_metrics.frechet_distance(first, second) == pytest.approx(expected, rel=1e-4)


def test_ms_ssim_is_monais_where_that_can_be_used():
    rng = np.random.default_rng(0)
    first = ndimage.gaussian_filter(rng.random((24, 26, 28)), 1)
    second = first + rng.normal(0, 0.03, first.shape)
    weights = np.array(SCALE_WEIGHTS[:2]) / sum(SCALE_WEIGHTS[:2])
    metric = MultiScaleSSIMMetric(spatial_dims=3, weights=tuple(weights))
    expected = metric(*(torch.from_numpy(each[None, None]).float() for each in (first, second)))
    assert ms_ssim(first, second, (0, 1)) == pytest.approx(expected.item(), abs=1e-4)


@pytest.mark.parametrize("shape", [(1, 32, 48), (2, 3, 4), (10, 32, 48)])
def test_ms_ssim_works_on_thin_and_small_volumes(phantoms, shape):
    first, second = phantoms[:2, 5 - shape[0] // 2 :, 16 - shape[1] // 2 :, 24 - shape[2] // 2 :][
        :, : shape[0], : shape[1], : shape[2]
    ]
    assert ms_ssim(first, first, WINDOW) == pytest.approx(1)
    assert 0 <= ms_ssim(first, second, WINDOW) < 0.999


def test_thick_slices_are_halved_less_often():
    assert halvings((26, 256, 256)) == [[2, 2, 2], [1, 2, 2], [1, 2, 2], [1, 2, 2]]


def test_kid_is_the_unbiased_estimate_of_its_paper():
    first, second = np.random.default_rng(0).normal([[[0]], [[1]]], 1, (2, 6, 5))

    def mean_kernel(xs, ys):
        pairs = [(x, y) for x in xs for y in ys if not np.array_equal(x, y)]
        return np.mean([(x @ y / 5 + 1) ** 3 for x, y in pairs])

    within = mean_kernel(first, first) + mean_kernel(second, second)
    kernel = feature_metrics.cubic_kernel({"axial": np.concatenate([first, second])[:, None]})
    found = feature_metrics.kernel_distance(kernel, np.arange(6), np.arange(6, 12))
    assert found == pytest.approx(within - 2 * mean_kernel(first, second))


def test_kid_is_unbiased_on_few_volumes_whose_slices_are_alike():
    rng = np.random.default_rng(0)

    def kid(offset):
        volumes = rng.normal(size=(16, 1, 60)) + 0.1 * rng.normal(size=(16, 4, 60))
        volumes[8:] += offset
        kernel = feature_metrics.cubic_kernel({"axial": volumes})
        return feature_metrics.kernel_distance(kernel, np.arange(8), np.arange(8, 16))

    same, apart = ([kid(offset) for _ in range(200)] for offset in (0, 0.5))
    assert abs(np.mean(same)) < 3 * np.std(same) / len(same) ** 0.5
    assert np.mean(apart) > 0.5


def test_the_neighbourhood_figures_of_points_on_a_line():
    points = np.array([0, 1, 2, 3, 20, 1.4, 1.5, 1.6, 100])[:, None]
    given = cdist(points, points), np.arange(5), np.arange(5, 9)
    assert feature_metrics.precision(*given) == 3 / 4
    assert (
        feature_metrics.recall(*given) == 1
    )  # The outlier makes every sample's neighbourhood vast.
    assert feature_metrics.density(*given) == pytest.approx((3 * 5 + 0) / 4 / 3)
    assert feature_metrics.coverage(*given) == 1
    assert feature_metrics.coverage(given[0], np.arange(4), np.array([4, 8])) == 0


def features(rng, count, shift=0.0):
    return {"axial": shift + rng.normal(size=(count, 1, 6)) + 0.3 * rng.normal(size=(count, 3, 6))}


def beyond(real, synthetic):
    figures = feature_metrics.feature_figures(real, synthetic, "Net")
    return {key for key, metric in figures.items() if metric.beyond_baseline}


def test_a_shift_and_a_collapse_are_found_and_more_of_the_same_is_not():
    rng = np.random.default_rng(0)
    real = features(rng, 40)
    assert beyond(real, features(rng, 40)) == set()
    assert beyond(real, features(rng, 40, 2)) >= {"fd_axial", "kid", "precision", "coverage"}
    collapsed = beyond(real, {"axial": 0.1 * features(rng, 40)["axial"]})
    assert "recall" in collapsed
    assert "precision" not in collapsed


def held(volumes, group=None):
    return [Scan(str(at), lambda each=each: each, group) for at, each in enumerate(volumes)]


def test_one_scan_repeated_has_an_ms_ssim_of_one_and_few_patients_get_no_figures(phantoms):
    real = held(phantoms[:9])
    found = standard_figures(real, held(phantoms[[20] * 12]), GEOMETRY, None)
    assert (found.count, found.metrics["ms_ssim"].beyond_baseline) == (8, True)
    assert found.metrics["ms_ssim"].estimate.value == pytest.approx(1)
    one_patient = held(phantoms[:9], "same")
    assert "8 patients" in standard_figures(one_patient, real, GEOMETRY, None).missing
