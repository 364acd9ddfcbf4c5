"""Another generator's samples are measured rightly, or the cause is named."""

from dataclasses import replace

import numpy as np
import pytest

from tests.support.scans import SETTINGS, save, scan
from unet3d.data.formats.nifti import write_nifti
from unet3d.data.geometry.grid import centred_affine, spacing_of
from unet3d.data.preparation.cache import Cache
from unet3d.jobs.evaluate.folders import samples_in
from unet3d.jobs.evaluate.samples import list_samples
from unet3d.origin import SYNTHETIC
from unet3d.runtime.errors import InputError
from unet3d.structs import Geometry, Volume

VALUES, LABELS, AFFINE = scan()
HU, SPACING = VALUES.clip(-1000, 1000), spacing_of(AFFINE)
MODEL = replace(SETTINGS, shape=HU.shape[::-1], spacing=SPACING, crop="body")
GRID = centred_affine(MODEL.shape, SPACING)


def measured(folder):
    listing = list_samples(folder, MODEL, Cache(folder.parent / "cache"))
    samples = samples_in(listing, MODEL, Geometry(MODEL.shape, SPACING, MODEL.window))
    return [(each.load(), each.load_labels()) for each in samples]


def test_a_bare_array_of_the_models_shape_lies_on_its_grid(tmp_path, capsys):
    save(tmp_path / "made" / "a.nii", HU, np.eye(4))
    save(tmp_path / "made" / "labels" / "a.nii", LABELS, np.eye(4))
    ((voxels, labels),) = measured(tmp_path / "made")
    np.testing.assert_array_equal(voxels, HU.T)
    np.testing.assert_array_equal(labels.affine, GRID)
    assert "placeholder" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("values", "affine", "cause"),
    [
        (HU.T, np.eye(4), "transposed"),
        (HU[::2, ::2], np.eye(4), "24x16x12 voxels where the model's grid has 48x32x12"),
        (HU / 990, GRID, "already scaled"),
        (HU + 1024, GRID, "value \\* 1 - 1024"),
        (HU.astype("u2"), GRID, "wrapped"),
        (HU // 2, GRID, "multiplied by 0.5"),
    ],
    ids=["transposed", "halved", "scaled", "offset", "wrapped", "rescaled"],
)
def test_a_slip_in_saving_is_named(tmp_path, values, affine, cause):
    save(tmp_path / "made" / "a.nii", values, affine)
    with pytest.raises(InputError, match=rf"a\.nii.*{cause}"):
        measured(tmp_path / "made")


def test_a_poor_models_noise_is_measured(tmp_path, capsys):
    noise = np.random.default_rng(0).normal(0, 3000, HU.shape).clip(-1000, 1000)
    save(tmp_path / "made" / "a.nii", noise, GRID)
    assert len(measured(tmp_path / "made")) == 1
    assert "It is measured as HU" in capsys.readouterr().err


@pytest.mark.parametrize("kept", [0, 100, 3000])
def test_a_truncated_sample_is_not_dropped(tmp_path, kept):
    (folder := tmp_path / "made").mkdir()
    for name in "ab":
        write_nifti(folder / f"{name}.nii.gz", Volume(HU.T[None], GRID), SYNTHETIC)
    (folder / "b.nii.gz").write_bytes((folder / "b.nii.gz").read_bytes()[:kept])
    with pytest.raises(InputError, match=r"b\.nii\.gz"):
        measured(folder)
