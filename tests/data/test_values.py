"""Wrapped, rescaled and offset values are named, and the advice mends their files alone."""

import json
import re
from dataclasses import replace

import nibabel as nib
import numpy as np
import pytest

from tests.support.scans import SETTINGS, as_mr, codes, save, save_scan, scan, surveyed, tensor
from unet3d.data.findings import by_cause
from unet3d.data.preparation.checks import thin_out
from unet3d.data.preparation.values import ct_fault, relative_fault
from unet3d.structs import Finding

VALUES, _, AFFINE = scan()
HU = VALUES.clip(-1000).astype(np.float32)
CORNERS = np.indices(HU.shape)[0] < 2
FAULTS = {
    "wrapped": lambda hu: hu % 2**16,
    "wrapped around": lambda hu: hu.clip(None, 2000) % 2**12,
    "offset of 1024": lambda hu: hu + 1024,
    "offset of 32768": lambda hu: hu + 32768,
    "offset of -1024": lambda hu: hu - 1024,
    "offset of 200": lambda hu: hu + 200,
    "multiplied by 2": lambda hu: hu * 2,
    "multiplied by 10": lambda hu: hu * 10,
    "multiplied by 0.5": lambda hu: hu / 2,
    "cast to bytes": lambda hu: hu % 256,
}
SOUND = {
    "as it is": lambda hu: hu,
    "soft window": lambda hu: hu.clip(-160, 240),
    "wide window": lambda hu: hu.clip(-500, 500),
    "masked": lambda hu: np.where(hu < -500, -2048, hu),
    "padded": lambda hu: np.where(np.indices(hu.shape)[1] < hu.shape[1] / 4, -3024, hu),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_the_cause_is_found(cause):
    assert cause in ct_fault(FAULTS[cause](HU)).looks_like


@pytest.mark.parametrize("change", SOUND)
def test_windows_and_fills_are_no_faults(change):
    assert ct_fault(SOUND[change](HU)) is None


def test_padding_that_wrapped_is_not_taken_for_metal():
    assert "wrapped" in ct_fault(np.where(CORNERS, 62512, HU)).looks_like


@pytest.mark.slow
def test_real_scans_are_sound_and_their_faults_are_found(real_ct):
    paths = [*real_ct.glob("cohort/imagesTr/*"), *real_ct.parent.glob("necks/imagesTr/*")]
    real = [thin_out(np.asarray(nib.load(path).dataobj)) for path in paths]
    for name, change in SOUND.items():
        assert not any(ct_fault(change(hu)) for hu in real), name
    for name, spoil in FAULTS.items():  # A lean neck may show too little fat to tell by.
        assert np.mean([ct_fault(spoil(hu)) is not None for hu in real]) > 0.75, name


def test_mr_may_have_any_scale_but_may_not_wrap():
    mr = as_mr(HU) + np.random.default_rng(0).normal(0, 0.02, HU.shape)
    assert [relative_fault(np.abs(mr) * scale) for scale in (1, 3e4, 6e4, 1e6)] == [None] * 4
    assert "negative values" in relative_fault((900 * mr).round() % 2**16).looks_like
    assert "highest values" in relative_fault((34e3 * abs(mr)).astype("u2").view("i2")).looks_like


@pytest.mark.parametrize("cause", ["offset of 1024", "offset of 32768", "multiplied by 2"])
def test_the_advice_mends_one_scan_and_leaves_the_others(tmp_path, cause):
    save(tmp_path / "set" / "odd.nii", FAULTS[cause](HU), AFFINE)
    save_scan(tmp_path / "set" / "sound.nii", 1)
    before = surveyed(tmp_path / "set")
    ((key, value),) = re.findall(r"data\.(hu_\w+)=([-\d.]+)", before.errors[0].fix)
    after = surveyed(tmp_path / "set", replace(SETTINGS, **{key: float(value)}))
    assert codes(after) == []
    np.testing.assert_array_equal(*(each.cached["sound.nii"].load() for each in (before, after)))
    right = tensor(save(tmp_path / "right.nii", HU, AFFINE))
    np.testing.assert_allclose(after.cached["odd.nii"].load(), right, atol=1e-3)


def test_a_second_fault_is_not_mended_by_undoing_the_first_ones_advice(tmp_path):
    save(tmp_path / "set" / "a.nii", HU * 10, AFFINE)
    (error,) = surveyed(tmp_path / "set", replace(SETTINGS, hu_intercept=-1024)).errors
    assert "value * 0.1" in error.fix and "data.hu_" not in error.fix


def test_a_stale_dataset_json_is_one_error(tmp_path):
    save_scan(tmp_path / "set" / "imagesTr" / "a0.nii")
    listed = [{"image": f"./imagesTr/a{index}.nii"} for index in range(123)]
    (tmp_path / "set" / "dataset.json").write_text(json.dumps({"training": listed}))
    (error,) = surveyed(tmp_path / "set").errors
    assert "lists 122 scans that are absent: ./imagesTr/a1.nii" in error.found


def test_many_findings_of_one_cause_are_told_once():
    alike = [Finding("x", f"f{n}", f"'a/{n}.nii' has {n}.5 mm", "Mend it") for n in range(30)]
    other = Finding("x", "g", "is empty", "Mend it")
    many, alone = by_cause([*alike, other])
    assert many.subject.endswith("f7 and 22 more") and alone == other
    assert by_cause(alike[:3]) == alike[:3]


def test_scans_that_no_one_remedy_makes_ct_are_told_as_one_other_modality(tmp_path):
    for index in range(6):
        save(tmp_path / f"a{index}.nii", HU + 1024 + 200 * index, AFFINE)
    errors = surveyed(tmp_path).errors
    (told,) = by_cause(errors)
    assert len({each.fix for each in errors}) > 1
    assert "Say mr or pet in data.modality" in told.fix and "a5.nii" in told.subject
