"""A mask that has its scan's header and another shape is named, with the cause."""

import numpy as np
import pytest

from tests.support.scans import codes, save, scan, surveyed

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
