import nibabel as nib
import numpy as np
import pytest

from tests.support import scans
from tests.support.scans import codes, surveyed
from unet3d.data.formats.volumes import read_volume
from unet3d.data.layouts import list_cohort
from unet3d.data.preparation.cache import Cache
from unet3d.structs import Kind


def listed(root, names, **options):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return list_cohort(root, Cache(root.parent / ".cache"), **options)


@pytest.mark.parametrize(
    ("scan", "mask"),
    [
        ("images/a{}.nii.gz", "labels/a{}.nii.gz"),
        ("train/Images/a{}_0000.nii", "train/Masks/a{}.nii.gz"),
        ("volume-{}.nii", "segmentation-{}.nii"),
        ("img/img000{}.nii.gz", "label/label000{}.nii.gz"),
        ("case{}_ct.nii", "case{}_seg.nii"),
        ("liver_seg/case{}.nrrd", "liver_seg/case{}.seg.nrrd"),
    ],
)
def test_masks_meet_their_scans(tmp_path, scan, mask):
    numbers = (1, 2, 11)
    listing = listed(tmp_path, [form.format(n) for form in (scan, mask) for n in numbers])
    expected = {scan.format(n): tmp_path / mask.format(n) for n in numbers}
    assert {case.name: case.mask for case in listing.cases} == expected


def test_of_two_possible_masks_none_is_guessed(tmp_path):
    listing = listed(tmp_path, ["images/a.nii", "labels/a.nii", "masks/a.nii"])
    assert [case.mask for case in listing.cases] == [None] * 3


def test_folders_are_classes_for_a_condition_that_reads_one(tmp_path):
    names = ["grade1/ann.nii", "grade1/bo.nii", "grade2/ann.nii", "grade2/cy/ct.nii"]
    listing = listed(tmp_path, names, reads={"class": Kind.CLASS})
    assert [(c.metadata["class"], c.patient) for c in listing.cases] == [
        *(("grade1", "ann"), ("grade1", "bo"), ("grade2", "ann"), ("grade2", "cy"))
    ]


def test_folders_that_may_be_classes_are_not_taken_for_patients_in_silence(tmp_path):
    listing = listed(tmp_path, ["grade1/a.nii", "grade1/b.nii", "grade2/c.nii", "grade2/d.nii"])
    assert codes(listing) == ["folders-as-patients"]


def test_a_quaternion_that_is_off_by_rounding_is_read(tmp_path):
    values, _, affine = scans.scan()
    turned = np.diag([-1, -1, 1, 1]) @ affine
    image = nib.Nifti1Image(values, None)
    image.set_qform(turned, code=1)
    nib.save(image, tmp_path / "a.nii")
    scans.edit_header(tmp_path / "a.nii", quatern_d=1.0001, sform_code=0)
    np.testing.assert_allclose(read_volume(tmp_path / "a.nii").affine, turned, atol=1e-3)


def test_probabilities_in_scaled_bytes_are_still_no_labels(tmp_path):
    values, labels, affine = scans.scan()
    scans.save(tmp_path / "scans" / "images" / "a.nii", values, affine)
    mask = nib.Nifti1Image(labels / 8, affine)
    mask.set_data_dtype(np.uint8)
    (tmp_path / "scans" / "labels").mkdir()
    nib.save(mask, tmp_path / "scans" / "labels" / "a.nii")
    assert codes(surveyed(tmp_path / "scans")) == ["bad-mask"]


def test_visits_stay_with_their_patient_below_a_folder_of_images(tmp_path):
    visits = ["smith/CT_2020.nii", "smith/CT_2021.nii", "jones/CT_2019.nii", "jones/CT_2022.nii"]
    listing = listed(tmp_path, [f"{top}/{each}" for top in ("images", "labels") for each in visits])
    assert [case.patient for case in listing.cases] == ["jones", "jones", "smith", "smith"]
