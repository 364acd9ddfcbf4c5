"""Features are computed once, are as private as the cache, and go with it."""

import stat
from dataclasses import replace

import numpy as np
import pytest
import torch

from unet3d.data.preparation.cache import CachedCase
from unet3d.data.preparation.cache_folder import CacheFolder, entries_in
from unet3d.evaluation.metrics.extractors import PretrainedNetwork
from unet3d.evaluation.privacy.gallery import Gallery
from unet3d.evaluation.privacy.memorisation import MemorisationCheck
from unet3d.evaluation.scans import RealScans, Scan
from unet3d.evaluation.standard_figures import standard_figures
from unet3d.structs import Geometry

GEOMETRY = Geometry((4, 8, 8), (1, 1, 1), (-1000, 1000))


def cached_scans(folder, scans):
    """The scans, as if each had a file in this folder and an entry in its cache."""
    found = []
    for scan in scans:
        (source := folder / f"{scan.name}.nii").touch()
        case = CachedCase(scan.name, str(source), str(folder / "cache/entry.npy"), {}, [1] * 3, "")
        found.append(replace(scan, case=case))
    return found


class Counting(PretrainedNetwork):
    name = family = method = "Counting"

    def __init__(self, seed=0):
        self.module, self.seen = torch.nn.Linear(8, 3).requires_grad_(False), 0
        self.module.weight.normal_(generator=torch.Generator().manual_seed(seed))
        self.module.bias.zero_()

    def views(self, volume):
        self.seen += 1
        return {"axial": self.module(volume.mean(dim=1)).numpy()}


def scans(seed):
    volumes = np.random.default_rng(seed).normal(size=(8, 4, 8, 8))
    return [Scan.held(str(at), each) for at, each in enumerate(volumes)]


@pytest.fixture
def real(tmp_path):
    return cached_scans(tmp_path, scans(0))


def test_only_new_volumes_or_new_weights_are_computed_again(real):
    def judged(samples, weights=0):
        network = Counting(weights)
        return standard_figures(real, scans(samples), GEOMETRY, network).metrics, network.seen

    first, again, others, retrained = judged(1), judged(1), judged(2), judged(1, weights=1)
    assert [seen for _, seen in (first, again, others, retrained)] == [16, 0, 8, 16]
    assert first[0] == again[0] != others[0]


def test_a_screen_without_a_run_is_calibrated_once(real, monkeypatch):
    first = MemorisationCheck.of(RealScans(GEOMETRY, real[:3])).calibration
    monkeypatch.delattr(Gallery, "nearest")
    assert MemorisationCheck.of(RealScans(GEOMETRY, real[:3])).calibration == first
    assert len(first.unseen) == 3


def test_features_are_private_and_go_with_their_patient_or_the_cache(real, tmp_path):
    standard_figures(real, scans(1), GEOMETRY, Counting())
    folder = tmp_path / "cache"
    assert {stat.S_IMODE(path.stat().st_mode) & 0o077 for path in (folder, *folder.iterdir())} == {
        0
    }
    assert len(entries_in(folder)) == 9
    (tmp_path / "3.nii").unlink()
    assert CacheFolder(folder).drop_stale() == 2  # The patient's own, and those of the samples.
    CacheFolder(folder).clear()
    assert not entries_in(folder)
