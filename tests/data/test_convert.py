import json

import numpy as np
import pytest
import SimpleITK as sitk

from tests.support import dicom, runs
from tests.support.forked import command
from tests.support.scans import surveyed
from unet3d.data.formats.volumes import read_volume
from unet3d.data.geometry.grid import to_ras

MERGED = "data.label_names={GTV:[gtv_1]}"


def test_an_export_becomes_a_dataset_that_keeps_its_patients(tmp_path):
    root, out = dicom.export(tmp_path / "export"), tmp_path / "out"
    later = dicom.slices(series="later", offset=70, patient="P1")
    dicom.save(root / "P1" / "later", later + dicom.structure_set(later, {"GTV": dicom.rod(0, 9)}))
    dicom.save(root / "P9", dicom.slices(cosines=dicom.tilted(20), offset=90, patient="../P9"))
    command("convert", root, "--out", out, MERGED).require(0, "4 cases", "1 have no mask", "tilt")

    description = json.loads((out / "dataset.json").read_text())
    assert description["labels"] == {"background": 0, "cord": 1, "GTV": 2}
    found = surveyed(out)
    assert (description["numTraining"], len(found.cached), len(found.groups)) == (4, 4, 3)
    scan, mask = (read_volume(out / p) for p in ("imagesTr/P0_0000.nii.gz", "labelsTr/P0.nii.gz"))
    np.testing.assert_array_equal(scan.voxels[0] + 1024, [s.pixel_array for s in dicom.slices()])
    centre = dicom.points_of(mask)[mask.voxels[0] == 2].mean(axis=0)
    np.testing.assert_allclose(centre, (-20, 0, 10.5), atol=0.5)
    tilted = out / "imagesTs" / "P9_0000.nii.gz"
    assert sitk.ReadImage(tilted).GetDepth() == 8  # It refuses sheared axes.
    assert dicom.error_of(read_volume(tilted), 90) <= 1

    before = runs.contents(out)
    command("convert", root, "--out", out).require(2, "--overwrite")
    command("convert", out / "imagesTr", "--out", out, "--overwrite").require(2, "holds the input")
    assert runs.contents(out) == before
    command("convert", root, "--out", out, MERGED, "data.labels=[cord]", "--overwrite").require(0)
    assert len(surveyed(out).cached) == 3
    (out / "labelsTr" / "P0.nii.gz").write_bytes(b"edited")
    command("convert", root, "--out", out, "--overwrite").require(2, "has been changed since")


@pytest.fixture
def pacs(real_ct):
    return real_ct.parent / "cases" / "pacs"


@pytest.mark.slow
def test_the_real_export_gives_the_published_voxels_and_masks(pacs, real_ct, tmp_path):
    census = "8 CT used; 8 MR and 8 PET skipped; 24 structure sets"
    command("convert", pacs, "--out", tmp_path).require(0, census, "8 cases")
    for name in (folder.name for folder in pacs.iterdir()):
        scan, mask, published, outlined = (
            to_ras(read_volume(path))
            for path in (
                tmp_path / f"imagesTr/{name}_0000.nii.gz",
                tmp_path / f"labelsTr/{name}.nii.gz",
                *(real_ct / f"cohort/{part}/{name}.nii.gz" for part in ("imagesTr", "labelsTr")),
            )
        )
        np.testing.assert_array_equal(scan.voxels, published.voxels)
        np.testing.assert_allclose(scan.affine, published.affine, atol=0.01)
        dice = (
            2 * (mask.voxels & outlined.voxels).sum() / (mask.voxels.sum() + outlined.voxels.sum())
        )
        print(name, dice)
        assert dice >= 0.97
