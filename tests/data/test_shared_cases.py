"""The inputs of ../shared/cases, each with the result that its docstring asks for."""

import runpy
from dataclasses import replace

import nibabel as nib
import numpy as np
import pytest

from tests.support.scans import SETTINGS, codes, surveyed
from unet3d.data.formats.volumes import read_scan

# Usable cases, patients and findings.
EXPECTED = {
    **dict.fromkeys(
        ["mask_identity_affine", "mask_other_origin", "mask_other_spacing"], (0, 0, ["mask-grid"])
    ),
    **dict.fromkeys(["enhanced_frames_unordered", "enhanced_rescale_per_frame"], (1, 1, [])),
    **dict.fromkeys(["padding_value_unsigned", "seg_nrrd_in_labels", "mostly_bone"], (1, 1, [])),
    **dict.fromkeys(["tilt_cuts_corners", "two_slice_thicknesses"], (1, 1, [])),
    **dict.fromkeys(["slice_copied", "scout_beside_series"], (1, 1, ["set-aside"])),
    **dict.fromkeys(["enhanced_two_phases", "tilt_corrected_twin"], (2, 1, ["duplicate"])),
    "secondary_capture_series": (2, 2, []),
    "one_anonymous_id": (3, 3, []),
    "class_folders_as_patients": (9, 9, []),
    "label_not_declared": (6, 6, ["undeclared-label"]),
    "two_acquisitions": (2, 1, []),
    "seg_nrrd_two_layers": (0, 0, ["bad-mask"]),
    "labels_scaled_to_bytes": (1, 1, []),
    "series_uid_for_each_slice": (1, 1, ["series-uids"]),
    "bytes_with_flat_soft_tissue": (0, 0, ["not-hu"]),
}
LABELS = {"seg_nrrd_in_labels": [0, 1, 2], "labels_scaled_to_bytes": [0, 1, 2, 12]}


@pytest.fixture(scope="module")
def shared(real_ct):
    return runpy.run_path(str(real_ct.parent / "cases" / "make_cases.py"))


@pytest.mark.parametrize("name", EXPECTED)
def test_a_case_gives_its_right_result(shared, tmp_path, name):
    assert set(shared["CASES"]) == set(EXPECTED)
    shared["CASES"][name](root := tmp_path / name)
    found = surveyed(root)
    assert (len(found.cached), len(found.groups), codes(found)) == EXPECTED[name]
    if name in LABELS:
        assert [case.label_values for case in found.cached.values()] == [LABELS[name]]
    if name == "bytes_with_flat_soft_tissue":
        assert surveyed(root, replace(SETTINGS, check_hu=False)).cached
    for case in (case for case in found.listing.cases if case.slices and name != "mostly_bone"):
        scan = read_scan(case)
        points = nib.affines.apply_affine(scan.affine, np.indices(scan.shape[::-1]).T)
        truth = shared["body"](*np.moveaxis(points, -1, 0))[0]
        assert (np.abs(scan.voxels[0] - truth) < 50).mean() > 0.98
