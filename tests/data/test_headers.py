"""A header that contradicts itself, or that is a placeholder among real ones, is named."""

from dataclasses import replace

import nibabel as nib
import numpy as np
import pytest

from tests.support.scans import SETTINGS, codes, edit_header, save, save_scan, scan, surveyed
from unet3d.data.cohort.stored import StoredSplit
from unet3d.data.cohort.survey import survey
from unet3d.data.formats.nifti import contradiction
from unet3d.data.preparation.cache import Cache

VALUES, LABELS, AFFINE = scan()
FINER = AFFINE @ np.diag([0.8, 0.8, 1, 1])
MOVED = AFFINE @ nib.affines.from_matvec(np.eye(3), [5, 4, 0])
TURNED = nib.affines.from_matvec(nib.eulerangles.euler2mat(0.2)) @ AFFINE
TILTED = AFFINE + 0.4 * AFFINE[2, 2] * np.outer([0, 1, 0, 0], [0, 0, 1, 0])


def with_forms(path, qform, sform, code=1, values=VALUES):
    image = nib.Nifti1Image(values, None)
    image.header.set_qform(qform, 1)
    image.header.set_sform(sform, code)
    path.parent.mkdir(parents=True, exist_ok=True)
    nib.save(image, path)
    return path


@pytest.mark.parametrize(
    ("qform", "sform", "code", "is_fatal"),
    [
        (FINER, AFFINE, 1, True),
        (FINER, AFFINE, 2, True),
        (MOVED, AFFINE, 2, False),
        (TURNED, AFFINE, 1, False),
        (AFFINE, AFFINE, 1, None),
        (AFFINE, TURNED, 2, None),  # It was registered.
        (AFFINE, FINER, 4, None),  # To a template.
        (AFFINE, TILTED, 1, None),
        (TILTED, TILTED, 1, None),
    ],
)
def test_two_forms_must_agree_where_they_mean_the_same(tmp_path, qform, sform, code, is_fatal):
    found = contradiction(with_forms(tmp_path / "a.nii", qform, sform, code), "auto")
    assert (found and found.fatal) is is_fatal


def test_a_spacing_that_was_set_without_the_sform_is_named(tmp_path):
    edit_header(save_scan(tmp_path / "set" / "a.nii"), pixdim=[1, 2, 2, 2, 1, 1, 1, 1])
    (error,) = surveyed(tmp_path / "set").errors
    assert "pixdim 2 x 2 x 2 mm" in error.found


def test_a_stale_sform_is_the_cause_named_and_its_fix_mends_that_case_alone(tmp_path):
    root = tmp_path / "set"
    with_forms(root / "imagesTr" / "a.nii", FINER, AFFINE)
    save(root / "labelsTr" / "a.nii", LABELS, FINER)
    save_scan(root / "imagesTr" / "b.nii", 1)
    before, after = surveyed(root), surveyed(root, replace(SETTINGS, trust="qform"))
    assert [each.code for each in before.errors] == ["header-conflict"]
    assert after.errors == []
    assert after.profiles["a.nii"].spacing[2] == pytest.approx(FINER[0, 0])
    assert after.cached["b.nii"].digest == before.cached["b.nii"].digest


@pytest.mark.parametrize("lost", [np.eye(4), np.diag([-1, -1, 1, 1])])
def test_a_placeholder_is_named_among_real_headers_only(tmp_path, lost):
    root = tmp_path / "set"
    save(root / "a.nii", VALUES, lost)
    save(root / "b.nii", scan(1)[0], nib.affines.from_matvec(np.eye(3), [20, 30, 40]))
    assert codes(surveyed(root)) == []
    save_scan(root / "c.nii", 2), save_scan(root / "d.nii", 3)
    (error,) = surveyed(root).errors
    assert (error.code, error.subject) == ("lost-geometry", str(root / "a.nii"))
    assert "a.nii" in surveyed(root, replace(SETTINGS, trust="sform")).cached


def test_a_run_keeps_the_scans_that_it_began_with_and_its_cache_hides_nothing(tmp_path):
    root = tmp_path / "set"
    with_forms(root / "a.nii", FINER, AFFINE)
    save(root / "b.nii", VALUES, np.eye(4))
    save(root / "c.nii", 2 * scan(1)[0], AFFINE)
    stored = StoredSplit({"a.nii": ""}, {}, [], None, None, [])
    assert len(survey(root, SETTINGS, Cache(tmp_path / ".cache"), stored=stored).cached) == 3
    assert {"header-conflict", "lost-geometry", "not-hu"} <= set(codes(surveyed(root)))
