import shutil
import subprocess

import nibabel as nib
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk

from tests.support import runs, scans
from tests.support.forked import command
from unet3d import DicomWriter, Sample, Vocabulary
from unet3d.data.formats.volumes import read_origin
from unet3d.data.geometry.grid import to_ras
from unet3d.jobs.sample.views import read_back
from unet3d.origin import DERIVED, SYNTHETIC
from unet3d.structs import Volume

NAMES = {"background": 0, "Blase ü": 5, "prostate\\gland": 6, "absent": 9}


def written(folder, orientation=scans.ORIENTATIONS[0], mark=SYNTHETIC):
    values, labels, affine = scans.scan()
    affine = nib.affines.from_matvec(nib.eulerangles.euler2mat(0.2, 0.1)) @ affine
    scan, mask = (
        nib.Nifti1Image(each, affine).as_reoriented(orientation)
        for each in (values, labels * np.isin(labels, (5, 6)))
    )
    voxels, labels = (np.asarray(each.dataobj).T[None] for each in (scan, mask))
    sample = Sample(voxels, scan.affine, labels, f"{mark} seed=0 index=3")
    writer = DicomWriter(folder, Vocabulary(NAMES))
    (folder / "labels").mkdir(parents=True)
    writer.write(paths := writer.paths("a", ""), sample)
    return sample, paths


@pytest.mark.parametrize("orientation", [0, 13, 46])
def test_simpleitk_reads_the_same_voxels_and_geometry_and_we_the_labels(tmp_path, orientation):
    sample, paths = written(tmp_path, scans.ORIENTATIONS[orientation])
    files = sitk.ImageSeriesReader.GetGDCMSeriesFileNames(paths["scan"])
    theirs, upright = sitk.DICOMOrient(sitk.ReadImage(files), "RAS"), to_ras(sample)
    np.testing.assert_array_equal(sitk.GetArrayFromImage(theirs), upright.voxels[0])
    for index in [(0, 0, 0), (40, 0, 0), (0, 30, 0), (0, 0, 11)]:
        in_ras = np.multiply(theirs.TransformIndexToPhysicalPoint(index), (-1, -1, 1))
        np.testing.assert_allclose((upright.affine @ [*index, 1])[:3], in_ras, atol=1e-3)
    labels = to_ras(Volume(sample.labels, sample.affine)).voxels
    np.testing.assert_array_equal(read_back(paths, NAMES).labels, labels)


def test_it_is_marked_where_a_viewer_looks_and_has_fresh_uids(tmp_path):
    seen = set()
    for mark in (SYNTHETIC, DERIVED):
        paths = written(tmp_path / mark, mark=mark)[1]
        assert read_origin(paths["scan"]).index == read_origin(paths["labels"]).index == 3
        for file in (paths["scan"] / "slice_0002.dcm", paths["labels"]):
            data = pydicom.dcmread(file)
            assert data.ImageType[0] == "DERIVED"
            for shown in (data.PatientName, data.PatientID, data.SeriesDescription):
                assert str(shown).startswith(mark.split()[0])
            seen |= {data.StudyInstanceUID, data.SeriesInstanceUID, data.SOPInstanceUID}
    assert len(seen) == 10


@pytest.mark.skipif(not shutil.which("dciodvfy"), reason="needs dciodvfy, of dicom3tools")
def test_the_validator_finds_no_error(tmp_path):
    paths = written(tmp_path)[1]
    for file in (paths["scan"] / "slice_0001.dcm", paths["labels"]):
        said = subprocess.run(["dciodvfy", file], capture_output=True, text=True).stderr
        assert "CTImage" in said or "Segmentation" in said
        assert "Error" not in said, said


def test_a_series_is_resumed_evaluated_and_never_replaced_once_changed(smoke_run, tmp_path):
    sample = (
        "sample",
        smoke_run,
        "--format",
        "dicom",
        "--count",
        2,
        "--out",
        out := tmp_path / "a",
    )
    command(*sample).require(0, "2 volumes", "Picture")
    command(*sample).require(0, "2 were already done")
    command(*sample, "--overwrite").require(0)
    command("evaluate", smoke_run, "--synthetic", out, "--out", tmp_path).require(0)
    (out / "sample_0_0001" / "notes.txt").write_text("mine")
    before = runs.contents(out / "sample_0_0001")
    command(*sample, "--overwrite").require(2, "has been changed since")
    assert runs.contents(out / "sample_0_0001") == before
