import numpy as np
import pytest
from scipy import ndimage

from unet3d.evaluation.metrics.descriptors import describe, stack
from unet3d.evaluation.metrics.fidelity import fidelity
from unet3d.evaluation.metrics.score import variety, variety_metric
from unet3d.evaluation.metrics.statistics import jackknife
from unet3d.structs import Geometry

WINDOW = (-1000, 1000)


def described(volumes):
    geometry = Geometry(volumes.shape[1:], (1, 1, 1), WINDOW)
    return stack(describe(np.clip(each, *WINDOW).round(), geometry) for each in volumes)


def diversity(real, synthetic):
    return {"variety": variety_metric(real["layout"], synthetic["layout"])}


def measure(real, synthetic):
    real, synthetic = described(real), described(synthetic)
    return fidelity(real, synthetic, WINDOW) | diversity(real, synthetic)


FAULTS = {
    "blur": lambda v, rng: ndimage.gaussian_filter(v.astype(float), (0, 0, 0.7, 0.7)),
    "shuffled slices": lambda v, rng: np.stack([rng.permutation(each) for each in v]),
    "HU shift": lambda v, rng: v + 90,
    "noise": lambda v, rng: v + rng.normal(0, 20, v.shape),
    "collapse": lambda v, rng: v[:1].repeat(len(v), axis=0),
}


@pytest.mark.parametrize(
    ("fault", "catchers", "unmoved"),
    [
        ("blur", ["spectrum"], []),
        ("shuffled slices", ["continuity"], ["histogram", "spectrum"]),
        ("HU shift", ["histogram", "tissues"], ["continuity", "variety"]),
        ("noise", ["spectrum"], ["variety"]),
        ("collapse", ["variety"], []),
    ],
)
def test_each_fault_worsens_the_metrics_meant_to_catch_it(phantoms, fault, catchers, unmoved):
    real, unseen = phantoms[:20], phantoms[20:40]
    before, after = (
        measure(real, unseen),
        measure(real, FAULTS[fault](unseen, np.random.default_rng(0))),
    )
    for key in catchers:
        assert after[key].beyond_baseline, key
        was, now = (
            abs(each[key].estimate.value - each[key].baseline.value) for each in (before, after)
        )
        assert now > 2 * was, key
    assert [
        key for key in unmoved if after[key].beyond_baseline > before[key].beyond_baseline
    ] == []


def test_twenty_unseen_real_scans_seldom_leave_the_baseline_and_intervals_hold_the_truth(phantoms):
    everything, rng, beyond, missed = described(phantoms), np.random.default_rng(0), [], []
    for _ in range(30):
        pair = rng.permutation(len(phantoms))[:40].reshape(2, 20)
        real, unseen = ({key: rows[at] for key, rows in everything.items()} for at in pair)
        found = fidelity(real, unseen, WINDOW)
        missed += [not each.estimate.low <= 0 <= each.estimate.high for each in found.values()]
        beyond += [each.beyond_baseline for each in (found | diversity(real, unseen)).values()]
    assert np.mean(beyond) < 0.06
    assert np.mean(missed) < 0.08


def test_the_reports_variety_is_the_scores_with_each_sample_left_out_in_turn():
    real, synthetic = np.random.default_rng(0).normal(size=(2, 6, 9))
    sets = [synthetic, *(np.delete(synthetic, at, axis=0) for at in range(6))]
    expected = jackknife(np.array([variety(real, each) for each in sets]))
    assert vars(variety_metric(real, synthetic).estimate) == pytest.approx(vars(expected))


def test_known_differences_come_out_in_their_units():
    rng = np.random.default_rng(0)
    real, noisier = (rng.normal(40, sigma, (6, 4, 64, 64)) for sigma in (10, 20))
    assert measure(real, real + 35)["histogram"].estimate.value == pytest.approx(35, abs=0.5)
    assert measure(real, noisier)["spectrum"].estimate.value == pytest.approx(6.02, abs=0.3)


@pytest.mark.parametrize("shape", [(1, 32, 48), (2, 32, 48), (10, 1, 48), (3, 3, 3)])
def test_thin_volumes_and_four_scans_give_finite_metrics(phantoms, shape):
    cut = phantoms[:8, -shape[0] :, : shape[1], : shape[2]]
    found = measure(cut[:4], cut[4:])
    assert ("continuity" in found) == (shape[0] > 1)
    for each in found.values():
        assert np.isfinite([*vars(each.estimate).values(), *vars(each.baseline).values()]).all()
