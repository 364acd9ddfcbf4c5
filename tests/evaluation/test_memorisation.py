from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from benchmarks.screen import disguised
from unet3d.config.data import preprocessing, volume_cache
from unet3d.config.load import load_config
from unet3d.data.cohort.survey import survey
from unet3d.data.phantom import draw_phantom
from unet3d.evaluation.privacy import memorisation
from unet3d.evaluation.privacy.calibration import STORED, Calibration
from unet3d.evaluation.privacy.gallery import Gallery
from unet3d.evaluation.privacy.memorisation import MemorisationCheck, Screening
from unet3d.evaluation.scans import RealScans, Scan
from unet3d.structs import Geometry

GEOMETRY = Geometry((10, 32, 48), (9.6, 8.0, 8.0), (-1000, 1000))


def scans(volumes, prefix):
    return [Scan.held(f"{prefix}{index}", each) for index, each in enumerate(volumes)]


@pytest.fixture(scope="module")
def screen(phantoms):
    real = RealScans(GEOMETRY, scans(phantoms[:4], "t"), scans(phantoms[4:5], "v"))
    return MemorisationCheck.of(real)


def test_turned_and_warped_copies_of_real_patients_are_found(real_ct):
    data = load_config(["data.shape=[16,28,24]"]).data
    settings = preprocessing(data)
    cases = survey(real_ct.parent / "necks" / "imagesTr", settings, volume_cache(data)).cached
    real = [Scan.cached(case, settings.scale) for case in cases.values()]
    geometry, rng = Geometry((16, 28, 24), (6.0, 8.0, 8.0), (-1000, 1000)), np.random.default_rng(0)
    screen = MemorisationCheck.of(RealScans(geometry, real[:14]))
    copies = [
        Scan.held(scan.name, disguised(scan.load(), geometry.spacing, rng, degrees=10, warp=1))
        for scan in real[:6]
    ]
    assert [m.name == m.nearest for m in Screening.of(screen, copies).flagged] == [True] * 6
    assert len(Screening.of(screen, real[14:22]).flagged) <= 1
    blurred_average = np.mean([scan.load() for scan in real[:14]], axis=0)
    assert not screen.match(Scan.held("mean", blurred_average)).flagged


def test_one_exact_copy_decides_with_five_scans_and_comes_first(phantoms, screen):
    strangers = scans(phantoms[20:26], "new")
    assert not Screening.of(screen, strangers).has_copies
    found = Screening.of(screen, [*strangers, Scan.held("copy", phantoms[2, :, :, ::-1])])
    assert (found.has_copies, found.is_beyond_chance) == (True, False)
    assert [(m.name, m.nearest) for m in found.sure] == [("copy", "t2")]
    assert found.matches[0].name == "copy"


def test_a_held_out_patient_is_known_unless_the_sample_was_made_for_that_patient(phantoms, screen):
    copy = Scan.held("copy", phantoms[4])
    assert (screen.match(copy).nearest, screen.match(copy).is_sure) == ("v0", True)
    assert not screen.match(replace(copy, group="v0")).is_sure


def test_the_likeness_that_a_mask_explains_is_no_copy(phantoms, screen):
    def for_mask(at):
        return 0.8 * phantoms[at] + 0.2 * phantoms[30]

    allowing = replace(screen, draw_controls=lambda: [Scan.held("v0", for_mask(4))])
    alike = Scan.held("sample", for_mask(1))
    assert (screen.match(alike).flagged, allowing.match(alike).is_sure) == (True, False)
    assert allowing.match(Scan.held("copy", phantoms[1])).is_sure


@pytest.mark.parametrize(("calibrating", "count"), [(9, 9), (30, 16), (100, 32)])
def test_the_stated_rates_hold_in_simulated_cohorts(screen, calibrating, count):
    calibration = Calibration(list(np.linspace(0.5, 1, calibrating)))
    screen = replace(screen, calibrations=[calibration])
    ratios = np.random.default_rng(0).random((20_000, calibrating + count))
    true_rates = np.sort(ratios[:, :calibrating])[:, calibration.rank - 1]  # The thresholds.
    flagged = (ratios[:, calibrating:] < true_rates[:, None]).sum(axis=1)
    assert calibration.threshold == calibration.unseen[calibration.rank - 1]
    assert flagged.mean() / count == pytest.approx(screen.expected_rate, rel=0.05)
    assert np.mean(true_rates > calibration.rate) == pytest.approx(0.05, abs=0.005)
    most = screen.most_by_chance(count)
    assert np.mean(flagged > most) < 0.011 < np.mean(flagged >= most)


@pytest.mark.parametrize("is_declared", [True, False])
def test_a_patient_scanned_twice_neither_sets_the_threshold_nor_hides_a_copy(phantoms, is_declared):
    again = Scan("again", lambda: phantoms[0], "t0" if is_declared else None)
    screen = MemorisationCheck.of(RealScans(GEOMETRY, [*scans(phantoms[:5], "t"), again]))
    assert screen.calibration.threshold > 0.3
    assert screen.match(Scan.held("copy", phantoms[0])).is_sure


def test_with_two_scans_only_a_sure_copy_is_flagged_and_no_rate_is_claimed(phantoms):
    screen = MemorisationCheck.of(RealScans(GEOMETRY, scans(phantoms[:2], "t")))
    copy, stranger = (screen.match(Scan.held("", phantoms[at])) for at in (1, 9))
    assert (screen.calibration.rate, screen.expected_rate) == (None, None)
    assert (copy.is_sure, copy.nearest, stranger.flagged) == (True, "t1", False)


def test_a_copy_of_a_derived_training_volume_is_found_and_leaves_the_threshold(phantoms, screen):
    further = [Scan.held("of a stranger", phantoms[40]), Scan.held("of the first", phantoms[0] + 1)]
    wider = MemorisationCheck.of(replace(screen.real, further=further))
    assert wider.calibration == screen.calibration
    copy = Scan.held("copy", phantoms[40])
    assert not screen.match(copy).is_sure
    assert (wider.match(copy).is_sure, wider.match(copy).nearest) == (True, "of a stranger")
    assert wider.match(Scan.held("copy", phantoms[0])).is_sure


def test_a_copy_by_a_cascades_base_is_found_under_detail_of_its_own(phantoms, screen):
    def blocks(volume):
        pooled = F.avg_pool3d(torch.from_numpy(volume.astype(np.float32))[None, None], (2, 4, 4))
        return F.interpolate(pooled, scale_factor=(2, 4, 4))[0, 0].numpy()

    base = Geometry((5, 8, 12), (19.2, 32.0, 32.0), GEOMETRY.window)
    sample = Scan.held("copy", blocks(phantoms[1]) + phantoms[30] - blocks(phantoms[30]))
    match = MemorisationCheck.of(screen.real, base).match(sample)
    assert (match.is_sure, match.flagged_at_the_base, match.nearest) == (True, True, "t1")
    assert not screen.match(sample).is_sure


def test_the_calibration_is_stored_for_the_same_scans_alone(
    phantoms, screen, tmp_path, monkeypatch
):
    MemorisationCheck.of(screen.real, run=tmp_path)
    assert "t0" not in (tmp_path / STORED).read_text()
    monkeypatch.setattr(memorisation, "_calibrate", lambda *_: {"ratios": np.array([0.5])})
    assert MemorisationCheck.of(screen.real, run=tmp_path).calibration == screen.calibration
    changed = replace(screen.real, held_out=scans(phantoms[5:6], "v"))
    assert MemorisationCheck.of(changed, run=tmp_path).calibration.unseen == [0.5]


@pytest.mark.parametrize("shape", [(4, 4, 6), (4, 8, 8)])
def test_noise_is_no_copy_even_on_a_grid_so_small_that_a_warp_can_match_anything(shape):
    drawn = [draw_phantom(0, index, (8, 32, 48))[0].voxels for index in range(8)]
    pooled = F.adaptive_avg_pool3d(torch.tensor(np.stack(drawn)).float(), shape)[:, 0].numpy()
    scans = [Scan.held(str(index), each) for index, each in enumerate(pooled)]
    gallery = Gallery(scans, [], Geometry(shape, (24, 32, 48), (-1000, 1000)), lambda: None)
    noise = np.random.default_rng(0).normal(0, 800, (8, *shape)).astype(np.float32)
    assert min(gallery.nearest(Scan.held("noise", each)).ratio for each in noise) > 0.6


def test_one_pair_of_look_alikes_does_not_blind_a_small_cohorts_screen():
    usual = np.linspace(0.68, 0.84, 11).tolist()
    plain, with_pair = Calibration.of([0.66, *usual]), Calibration.of([0.4, *usual])
    assert (plain.threshold, with_pair.threshold) == (0.66, 0.68)
    assert with_pair.rate > plain.rate  # The report owns up to the further false alarms.
