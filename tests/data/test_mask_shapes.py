"""A mask that has its scan's header and another shape is named, with the cause."""

from dataclasses import replace

import nibabel as nib
import numpy as np
import pytest

from tests.support.scans import SETTINGS, codes, save, scan, surveyed

VALUES, LABELS, AFFINE = scan()


def cohort_with(root, mask, affine=AFFINE):
    save(root / "imagesTr" / "a.nii", VALUES, AFFINE)
    save(root / "labelsTr" / "a.nii", mask, affine)
    return surveyed(root)


@pytest.mark.parametrize(
    ("mask", "cause"),
    [
        (
            LABELS[::2, ::2],
            "24x16x12 voxels, and its scan 48x32x12: it was resized by a factor of 2",
        ),
        (LABELS.repeat(2, 0).repeat(2, 1), "resized by a factor of 2"),
        (LABELS[:, :, 3:], "3 slices are missing"),
        (LABELS[3:-2, 4:-3], "cropped"),
        (np.pad(LABELS, 2), "padded"),
        (LABELS.swapaxes(0, 1), "transposed"),
        (LABELS.T, "transposed"),
    ],
    ids=["halved", "doubled", "short", "cropped", "padded", "swapped", "reversed"],
)
def test_the_cause_is_named(tmp_path, mask, cause):
    (error,) = cohort_with(tmp_path / "set", mask).errors
    assert cause in error.found
    assert ("=index" in error.fix) == (mask.shape == LABELS.T.shape)


def test_a_smaller_mask_that_was_saved_as_a_bare_array_is_named(tmp_path):
    save(tmp_path / "set" / "imagesTr" / "a.nii", VALUES, np.diag([2, 2, 3, 1]))
    save(tmp_path / "set" / "labelsTr" / "a.nii", LABELS[::2, ::2], np.eye(4))
    (error,) = surveyed(tmp_path / "set").errors
    assert "placeholder for a header" in error.found


def test_an_analyze_mask_is_named_and_its_fix_lays_it_on_the_scan(tmp_path):
    right = cohort_with(root := tmp_path / "set", LABELS).cached["a.nii"].load_mask()
    (root / "labelsTr" / "a.nii").unlink()
    nib.AnalyzeImage(LABELS, AFFINE).to_filename(root / "labelsTr" / "a.hdr")
    (error,) = surveyed(root).errors
    assert "Analyze" in error.found and "data.mask_alignment=index" in error.fix
    mended = surveyed(root, replace(SETTINGS, mask_alignment="index"))
    np.testing.assert_array_equal(mended.cached["a.nii"].load_mask(), right)


def test_a_crop_or_a_coarser_mask_with_its_own_header_is_placed(tmp_path):
    moved = AFFINE.copy()
    moved[:, 3] = AFFINE @ [3, 4, 1, 1]
    inside = np.zeros_like(LABELS)
    inside[3:-2, 4:-3, 1:] = LABELS[3:-2, 4:-3, 1:]
    crop, whole = (
        cohort_with(tmp_path / "a", LABELS[3:-2, 4:-3, 1:], moved),
        cohort_with(tmp_path / "b", inside),
    )
    np.testing.assert_array_equal(
        crop.cached["a.nii"].load_mask(), whole.cached["a.nii"].load_mask()
    )
    coarse = cohort_with(tmp_path / "c", LABELS[::2, ::2], AFFINE * [2, 2, 1, 1])
    assert codes(crop) == codes(coarse) == []
