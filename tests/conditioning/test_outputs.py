"""Samples for awkward inputs, as other programs will find them."""

import shutil

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk

from tests.support import dicom, scans
from tests.support.forked import command
from unet3d import Sample, VolumePipeline
from unet3d.data.formats.volumes import read_origin, read_volume


def first_mask(labelled):
    image = nib.load(labelled / "labelsTr" / "phantom_0000.nii.gz")
    return np.asarray(image.dataobj), image.affine


def tilted(affine):
    shear = np.eye(4)
    shear[1, 2] = np.tan(np.radians(17))
    return shear @ affine


def centre_by_itk(image, inside):
    index = np.argwhere(inside(sitk.GetArrayFromImage(image))).mean(axis=0)[::-1]
    return np.multiply(image.TransformContinuousIndexToPhysicalPoint(index.tolist()), (-1, -1, 1))


def centre(inside, affine):
    return nib.affines.apply_affine(affine, np.argwhere(inside).mean(axis=0))


@pytest.mark.parametrize("orientation", [0, 16, 24, 46])
def test_a_tilted_sample_is_saved_so_that_itk_and_nibabel_agree(tmp_path, orientation):
    values, labels, affine = scans.scan()
    scan, mask = (
        nib.Nifti1Image(each, tilted(affine)).as_reoriented(scans.ORIENTATIONS[orientation])
        for each in (values, labels)
    )
    voxels, labels = (np.asarray(each.dataobj).T[None] for each in (scan, mask))
    Sample(voxels, scan.affine, labels).save(tmp_path / "a.nii", tmp_path / "b.nii")
    expected, saved = centre(labels[0].T == 2, scan.affine), nib.load(tmp_path / "b.nii")
    by_itk = centre_by_itk(sitk.ReadImage(tmp_path / "b.nii"), lambda each: each == 2)
    assert by_itk == pytest.approx(centre(saved.get_fdata() == 2, saved.affine), abs=0.01)
    assert by_itk == pytest.approx(expected, abs=1.5)  # A voxel is 8 mm wide.
    assert nib.load(tmp_path / "a.nii").shape == saved.shape
    assert values.shape[2] in saved.shape  # No slice is blended with another.


def test_every_format_takes_a_tilt_out_and_odd_masks_are_warned_of(trained, labelled, tmp_path):
    labels, affine = first_mask(labelled)
    mask = scans.save(tmp_path / "labels.nii.gz", np.where(labels == 1, 0, labels), tilted(affine))
    words = "sample", trained("mask"), "--masks", mask, "--steps=1", "--out", tmp_path / "out"
    command(*words).require(0, "gantry tilt", "lacks 1 (fat)", "--cascade")
    command(*words, "--format=dicom").require(0)
    plain, series = tmp_path / "out" / "labels.nii.gz", tmp_path / "out" / "labels_series"
    files = sitk.ImageSeriesReader.GetGDCMSeriesFileNames(series)
    for path, image in {plain: sitk.ReadImage(plain), series: sitk.ReadImage(files)}.items():
        ours = read_volume(path)
        expected = centre(ours.voxels[0].T > -500, ours.affine)
        assert centre_by_itk(image, lambda each: each > -500) == pytest.approx(expected, abs=0.01)


def test_python_warns_of_a_mask_that_lacks_a_usual_label(trained, labelled):
    pipeline = VolumePipeline.from_pretrained(trained("mask"))
    mask = np.full(pipeline.geometry.shape, 2)
    with pytest.warns(UserWarning, match=r"lacks 1 \(fat\)"):
        pipeline(mask=mask, steps=1)


def test_dicom_output_is_replaced_as_nifti_output_is(trained, labelled, tmp_path):
    mask, out = scans.save(tmp_path / "a.nii.gz", *first_mask(labelled)), tmp_path / "out"
    plain = "sample", trained("mask"), "--masks", mask, "--steps=1", "--out", out
    command(*plain, "--format=dicom").require(0)
    command(*plain, "--seed=1").require(2, "was made with another seed")
    (out / "records" / "a.json").write_text("{")
    command(*plain, "--format=dicom", "--seed=2", "--overwrite").require(0)
    assert read_origin(out / "a").seed == read_origin(out / "labels/a.rtstruct.dcm").seed == "2"
    command(*plain, "--seed=1", "--overwrite").require(0)
    assert not [*out.glob("a/*"), *out.glob("labels/[!.]*.dcm")]


def test_a_scans_channel_number_is_not_added_twice(trained, labelled, tmp_path):
    name = "phantom_0000.nii.gz"
    for part, own in {"imagesTr": "X_0000.nii.gz", "labelsTr": "X.nii.gz"}.items():
        (tmp_path / part).mkdir()
        shutil.copy(labelled / part / name, tmp_path / part / own)
    for root, case in {tmp_path: "X", labelled: "phantom_0000"}.items():
        scan, mask = (min(root.glob(f"{part}/*")) for part in ("imagesTr", "labelsTr"))
        inputs, out = ("--scans", scan, "--masks", mask, "--strength=0.5"), tmp_path / case
        command("sample", trained("mask"), *inputs, "--format=nnunet", "--out", out).require(0)
        written = sorted(path.name for path in out.glob("*Tr/*"))
        assert written == [f"{case}.nii.gz", f"{case}_0000.nii.gz"]


def test_a_dicom_folder_serves_as_a_scan(smoke_run, tmp_path):
    dicom.save(folder := tmp_path / "scans" / "P1", dicom.slices())
    (sample,) = VolumePipeline.from_pretrained(smoke_run)(scan=folder, strength=0.5, steps=2)
    assert (sample.shape, sample.origin.voxels) == ((8, dicom.ROWS, dicom.COLUMNS), "derived")
    varied = "--scans", folder.parent, "--strength=0.5", "--steps=2"
    command("sample", smoke_run, *varied, "--out", tmp_path / "out").require(0)
    assert read_volume(tmp_path / "out" / "P1.nii.gz").shape == sample.shape

    shutil.copy(tmp_path / "out" / "P1.nii.gz", folder.with_name("P2.nii.gz"))
    mixed = command("sample", smoke_run, *varied, "--out", tmp_path / "mixed")
    mixed.require(0, "are left out", str(folder))
