import shutil
import subprocess

import nibabel as nib
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from matplotlib.path import Path as Polygon

from tests.support import runs, scans
from tests.support.forked import command
from unet3d import DicomWriter, Sample, Vocabulary
from unet3d.data.formats.dicom.contours import fill
from unet3d.data.formats.volumes import read_origin
from unet3d.data.geometry.grid import to_ras
from unet3d.data.layouts import list_cohort
from unet3d.data.preparation.cache import Cache
from unet3d.data.preparation.masks import mask_origin
from unet3d.data.writers.structure_set import _outlines
from unet3d.jobs.sample.views import read_back
from unet3d.origin import DERIVED, SYNTHETIC
from unet3d.structs import Modality, Volume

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
            assert (data.ImageType[0], data.SyntheticData) == ("DERIVED", "YES")
            for shown in (data.PatientName, data.PatientID, data.SeriesDescription):
                assert str(shown).startswith(mark.split()[0])
            seen |= {data.StudyInstanceUID, data.SeriesInstanceUID, data.SOPInstanceUID}
    assert len(seen) == 10


@pytest.mark.skipif(not shutil.which("dciodvfy"), reason="needs dciodvfy, of dicom3tools")
def test_the_validator_finds_no_error(tmp_path):
    paths = written(tmp_path)[1]
    for file in (paths["scan"] / "slice_0001.dcm", paths["labels"], paths["structure set"]):
        said = subprocess.run(["dciodvfy", file], capture_output=True, text=True).stderr
        assert any(kind in said for kind in ("CTImage", "Segmentation", "RTStructureSet"))
        # Its older builds do not know Synthetic Data.
        assert not [line for line in said.splitlines() if "Error" in line and "0x001c" not in line]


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


def test_the_structure_set_outlines_the_labels_and_is_read_back_without_a_note(tmp_path):
    sample, paths = written(tmp_path / "out", scans.ORIENTATIONS[13])
    files = sitk.ImageSeriesReader.GetGDCMSeriesFileNames(paths["scan"])
    image, data = sitk.ReadImage(files), pydicom.dcmread(paths["structure set"])
    assert data.SyntheticData == "YES"
    assert [roi.ROIName for roi in data.StructureSetROISequence][::2] == ["Blase ü", "absent"]
    drawn = np.zeros(image.GetSize()[::-1], int)
    centres = np.indices(drawn.shape[1:])[::-1].reshape(2, -1).T
    for value, roi in zip((5, 6), data.ROIContourSequence, strict=False):
        for contour in roi.ContourSequence:
            points = np.reshape(contour.ContourData, (-1, 3)).tolist()
            indices = np.array([*map(image.TransformPhysicalPointToContinuousIndex, points)])
            inside = Polygon(indices[:, :2]).contains_points(centres).reshape(drawn.shape[1:])
            drawn[round(indices[0, 2])] |= value * inside
    labels = to_ras(Volume(sample.labels, sample.affine)).voxels[0]
    np.testing.assert_array_equal(drawn[:, ::-1, ::-1], labels)
    listing = list_cohort(tmp_path / "out", Cache(tmp_path / "cache"))
    assert "several-masks" not in [finding.code for finding in listing.findings]
    assert mask_origin(listing.cases[0]).is_sample


@pytest.mark.parametrize("share", [0.5, 0.7, 0.9])
def test_holes_are_keyholes_so_that_no_outline_need_be_subtracted(share):
    inside = np.random.default_rng(0).random((24, 30)) < share
    outlines, centres = list(_outlines(inside)), np.indices(inside.shape)[::-1].reshape(2, -1).T
    np.testing.assert_array_equal(sum(fill([each], inside.shape) for each in outlines), inside)
    theirs = sum(Polygon(each).contains_points(centres) for each in outlines)
    np.testing.assert_array_equal(theirs.reshape(inside.shape), inside)


@pytest.mark.skipif(not shutil.which("plastimatch"), reason="needs plastimatch")
def test_plastimatch_reads_the_structure_set_with_its_holes(tmp_path):
    values, labels, affine = scans.scan()
    sample = Sample(values.T[None], affine, (labels == 2).T[None].astype(np.uint8))
    writer = DicomWriter(tmp_path, Vocabulary({"background": 0, "muscle": 1}))
    (tmp_path / "labels").mkdir()
    writer.write(paths := writer.paths("a", ""), sample)
    inputs = "--input", paths["structure set"], "--referenced-ct", paths["scan"]
    options = "--output-prefix", tmp_path / "masks"
    subprocess.run(["plastimatch", "convert", *inputs, *options], check=True, capture_output=True)
    mask = sitk.DICOMOrient(sitk.ReadImage(tmp_path / "masks" / "muscle.mha"), "RAS")
    np.testing.assert_array_equal(sitk.GetArrayFromImage(mask), sample.labels[0])


@pytest.mark.parametrize(("peak", "factor"), [(1200, 1), (50_000, 1), (1, 10_000), (1e6, 0.01)])
def test_mr_is_right_in_a_viewer_that_shows_the_stored_values(tmp_path, peak, factor):
    values, _, affine = scans.scan()
    voxels = peak * scans.as_mr(values).T[None]
    writer = DicomWriter(tmp_path, Vocabulary())
    writer.channels = {"T1": Modality.MR}
    writer.write(paths := writer.paths("a", ""), Sample(voxels, affine))
    data = pydicom.dcmread(paths["scan"] / "slice_0004.dcm")
    assert "RescaleSlope" not in data
    assert data.pixel_array == pytest.approx(factor * voxels[0, 3, ::-1, ::-1], abs=0.51)
