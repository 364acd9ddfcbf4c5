import copy
from dataclasses import replace
from itertools import cycle

import numpy as np
import pytest
import torch
from scipy import ndimage

from unet3d.config.data import preprocessing, volume_cache
from unet3d.config.load import load_config
from unet3d.data.cohort.survey import survey
from unet3d.data.stream.augment import Transform
from unet3d.evaluation.privacy.memorisation import MemorisationCheck
from unet3d.evaluation.scans import RealScans, Scan
from unet3d.structs import Geometry

GEOMETRY = Geometry((10, 32, 48), (9.6, 8.0, 8.0), (-1000, 1000))


def scans(volumes, prefix):
    return [Scan.held(f"{prefix}{index}", each) for index, each in enumerate(volumes)]


def disguised(volume, rng):
    """Flipped, zoomed, shifted by parts of voxels and noised, all at once."""
    change = Transform(rng.random() < 0.5, rng.uniform(0.9, 1.1))
    changed = change(torch.from_numpy(volume[None]).float())[0].numpy()
    moved = ndimage.shift(
        changed, rng.uniform(-0.08, 0.08, 3) * volume.shape, order=1, mode="nearest"
    )
    return moved + rng.normal(0, 30, volume.shape)


def share_found(screen, training, count):
    rng, found = np.random.default_rng(0), []
    for _, scan in zip(range(count), cycle(training)):
        match = screen.match(Scan.held("copy", disguised(scan.load(), rng)))
        found.append(screen.flags(match) and match.nearest == scan.name)
    return np.mean(found)


@pytest.fixture(scope="module")
def screen(phantoms):
    return MemorisationCheck(
        RealScans(GEOMETRY, scans(phantoms[:50], "t"), scans(phantoms[50:59], "v"))
    )


@pytest.mark.slow
def test_planted_copies_are_found_and_unseen_scans_pass_at_the_stated_rate(phantoms, screen):
    found = share_found(screen, scans(phantoms[:50], "t"), 100)
    flagged = sum(screen.flags(screen.match(each)) for each in scans(phantoms[60:], "u"))
    print(f"found {found:.0%}; flagged {flagged} of 100 at a stated {screen.rate:.0%}")
    assert found >= 0.95
    assert 0.04 < screen.rate <= 0.05
    assert flagged <= 5
    assert (screen.beyond_chance(flagged, 100), screen.beyond_chance(30, 100)) == (False, True)


@pytest.mark.parametrize(("calibrating", "count"), [(9, 9), (30, 16), (59, 32)])
def test_the_stated_rates_hold_in_simulated_cohorts(screen, calibrating, count):
    screen = copy.copy(screen)
    screen.calibration = screen.calibration[:calibrating]
    ratios = np.random.default_rng(0).random((20_000, calibrating + count))
    true_rates = ratios[:, :calibrating].min(axis=1)  # Each cohort's threshold.
    flagged = (ratios[:, calibrating:] < true_rates[:, None]).sum(axis=1)
    assert screen.threshold == min(match.ratio for match in screen.calibration)
    assert flagged.mean() / count == pytest.approx(screen.expected_rate, rel=0.05)
    assert np.mean(true_rates > screen.rate) == pytest.approx(0.05, abs=0.005)
    most = screen.most_by_chance(count)
    assert np.mean(flagged > most) < 0.011 < np.mean(flagged >= most)


def test_a_blurred_average_is_no_copy(phantoms, screen):
    assert not screen.flags(screen.match(Scan.held("mean", phantoms[:50].mean(axis=0))))


def test_planted_copies_of_real_patients_are_found(real_ct):
    data = load_config(["data.shape=[12,32,32]"]).data
    cases = survey(real_ct / "cohort" / "imagesTr", preprocessing(data), volume_cache(data)).cached
    real = [Scan.cached(case, preprocessing(data).scale) for case in cases.values()]
    screen = MemorisationCheck(RealScans(GEOMETRY, real[:20]))
    found = share_found(screen, real[:20], 60)
    flagged = sum(screen.flags(screen.match(each)) for each in real[20:])
    print(f"found {found:.0%}; flagged {flagged} of 16 at a stated {screen.rate:.1%}")
    assert found >= 0.95
    assert flagged <= 1


def test_a_patient_scanned_twice_neither_sets_the_threshold_nor_hides_a_copy(phantoms):
    twice = [
        Scan(f"{index}{visit}", lambda each=each: each, str(index))
        for index, each in enumerate(phantoms[:8])
        for visit in "ab"
    ]
    screen = MemorisationCheck(RealScans(GEOMETRY, twice))
    assert screen.threshold > 0.3
    assert screen.flags(screen.match(Scan.held("copy", phantoms[0])))


def test_without_unseen_scans_nothing_is_flagged_and_no_rate_is_claimed(phantoms):
    screen = MemorisationCheck(RealScans(GEOMETRY, scans(phantoms[:2], "t")))
    match = screen.match(Scan.held("copy", phantoms[1]))
    assert (screen.rate, screen.flags(match), match.nearest) == (None, False, "t1")


def test_a_copy_of_a_derived_training_volume_is_found_and_leaves_the_threshold_alone(phantoms):
    real = RealScans(GEOMETRY, scans(phantoms[:12], "real"))
    derived = [Scan.held("of a stranger", phantoms[40]), Scan.held("of the first", phantoms[0] + 1)]
    plain, screen = MemorisationCheck(real), MemorisationCheck(replace(real, derived=derived))
    assert screen.threshold == plain.threshold
    copy = Scan.held("copy", phantoms[40])
    assert not plain.flags(plain.match(copy))
    assert screen.flags(screen.match(copy))
    assert screen.match(copy).nearest == "of a stranger"
