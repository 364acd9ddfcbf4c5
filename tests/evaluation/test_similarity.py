import numpy as np
import pytest
import torch

from unet3d.evaluation.metrics.similarity import ssim


@pytest.mark.parametrize(("shape", "sides"), [((9, 12, 10), [7, 7, 7]), ((4, 12, 5), [3, 7, 5])])
def test_ssim_is_monais(shape, sides):
    from monai.metrics.regression import KernelType, compute_ssim_and_cs

    rng = np.random.default_rng(0)
    scan = rng.uniform(200, 800, shape)
    result = (scan + rng.normal(20, 100, shape)).clip(0, 1000)
    pair = (torch.from_numpy(each)[None, None] for each in (result, scan))
    theirs = compute_ssim_and_cs(*pair, 3, sides, [0] * 3, 1000, KernelType.UNIFORM)[0].mean()
    ours = ssim(scan - 500, result - 500, (-500, 500), np.ones(shape, bool))
    assert 0.5 < ours < 0.95
    assert ours == pytest.approx(float(theirs), abs=1e-4)
