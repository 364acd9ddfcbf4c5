"""Whether organs are where their labels say."""

import numpy as np
import pytest
import torch

from tests.evaluation.test_stored import cached_scans
from unet3d.evaluation.metrics.label_fit import LabelFit, Training, dice_metric, label_fit
from unet3d.evaluation.scans import RealScans, Scan
from unet3d.evaluation.utility.segmenter import Segmenter
from unet3d.structs import Geometry, Volume

GEOMETRY, LABELS = Geometry((8, 16, 16), (2.0, 2.0, 2.0), (-1000, 1000)), {"gland": 3}
CPU = torch.device("cpu")


def gland(seed, value=3, is_misplaced=False):
    """A box among stripes, which have its mean value. So the mean under its label says nothing."""
    rng = np.random.default_rng(seed)
    volume, mask = np.tile([0.0, 200.0], (8, 16, 8)), np.zeros((1, 8, 16, 16), np.uint8)
    row = rng.integers(2, 8)
    volume[2:6, row : row + 6, 2:8] = 100
    mask[0, 2:6, row : row + 6, 8:14] = value * is_misplaced
    mask[0, 2:6, row : row + 6, 2:8] = value * (not is_misplaced)
    volume += rng.normal(0, 5, volume.shape)
    return Scan(str(seed), lambda: volume, None, lambda: Volume(mask, np.diag([2.0, 2, 2, 1])))


def test_a_label_beside_its_organ_is_found_by_a_segmenter_that_is_trained_once(
    tmp_path, monkeypatch
):
    real = RealScans(GEOMETRY, cached_scans(tmp_path, [gland(at) for at in range(9)]), [], LABELS)

    def fit(is_misplaced):
        samples = [gland(at, 1, is_misplaced) for at in range(20, 28)]
        return label_fit(real, samples, {"gland": 1}, Training(60, CPU, "fp32"))

    good = fit(False)
    monkeypatch.delattr(Segmenter, "train")
    poor = fit(True)
    assert (good.misplaced, poor.misplaced) == ([], ["gland"])
    assert good.dice["gland"].estimate.value > 70 > 10 > poor.dice["gland"].estimate.value
    assert good.counts == {"training": 6, "held_out": 3, "synthetic": 8}
    assert str(poor).startswith("The labels of gland do not fit")


@pytest.mark.parametrize(("patients", "samples", "steps"), [(7, 8, 1), (8, 7, 1), (8, 8, 0)])
def test_too_few_label_maps_train_no_segmenter(patients, samples, steps):
    real = RealScans(GEOMETRY, [gland(at) for at in range(patients)], [], LABELS)
    made = [gland(at) for at in range(samples)]
    assert label_fit(real, made, LABELS, Training(steps, CPU, "fp32")) is None


def test_an_organ_that_the_segmenter_has_not_learnt_is_not_judged():
    metric = dice_metric("gland", np.array([1.0, 2, 1]), np.array([20.0, 21, 22]), 1)
    fit = LabelFit({"gland": metric}, 5, {})
    assert (metric.beyond_baseline, fit.misplaced) == (True, [])
    assert "--segmenter-steps" in str(fit)
    assert not dice_metric("", np.array([5.0, 90, 40]), np.array([30.0, 95, 70]), 1).beyond_baseline
