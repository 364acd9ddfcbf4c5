"""However a model samples into a labelled scan, the scan keeps its labels."""

import json

import nibabel as nib
import numpy as np
import pytest
from nibabel.eulerangles import euler2mat

from tests.support.forked import command
from unet3d import VolumePipeline
from unet3d.data.phantom import Tissue
from unet3d.data.sample import Sample
from unet3d.pipeline.inputs.prompt import Prompt
from unet3d.runtime.errors import InputError

FIRST = "phantom_0000.nii.gz"
SOME = "data.labels=[bone,prostate]"
NEW = np.s_[16:20, 10:14, 4:6]


def voxels(path):
    return np.asarray(nib.load(path).dataobj)


@pytest.fixture
def case(labelled, tmp_path):
    """A phantom's scan, its mask and a region, which is stored on other axes."""
    scan, mask = labelled / "imagesTr" / FIRST, labelled / "labelsTr" / FIRST
    region = np.zeros(nib.load(mask).shape, np.uint8)
    region[NEW] = 1
    turned = nib.Nifti1Image(region, nib.load(mask).affine).as_reoriented([[1, -1], [0, 1], [2, 1]])
    nib.save(turned, tmp_path / "region.nii")
    return {"scan": scan, "mask": mask, "region": tmp_path / "region.nii"}


@pytest.mark.parametrize(
    "model",
    [("none", "space=wavelet"), ("inpaint", "space=wavelet"), ("mask", SOME), ("joint", SOME)],
)
def test_every_model_keeps_the_labels_around_a_region(trained, labelled, case, tmp_path, model):
    inputs = [word for name, path in case.items() for word in (f"--{name}s", path)]
    command("sample", trained(*model), *inputs, "--out", tmp_path / "out").require(0)
    given, written = voxels(case["mask"]), voxels(tmp_path / "out" / "labels" / FIRST)
    if SOME in model:  # It has drawn only the labels that it knows.
        assert set(np.unique(written[NEW])) <= {0, Tissue.BONE, Tissue.PROSTATE}
        given[NEW] = written[NEW]
    np.testing.assert_array_equal(written, given)
    record = json.loads((tmp_path / "out" / "records" / "phantom_0000.json").read_text())
    assert record["labels"]["fat"] == Tissue.FAT


def test_an_extended_scan_keeps_its_labels_where_they_were(trained, case):
    scan, mask = (nib.load(case[name]).slicer[:, :, 4:] for name in ("scan", "mask"))
    pipeline = VolumePipeline.from_pretrained(trained("joint", SOME))
    (sample,) = pipeline(scan=scan, mask=mask, extend={"inferior": 20})
    assert sample.shape[0] > mask.shape[2]
    np.testing.assert_array_equal(sample.labels[0].T[..., -mask.shape[2] :], mask.dataobj)


def under(sample, image):
    """Return the image's voxels at the places of the sample's."""
    moved = np.linalg.inv(image.affine) @ sample.affine
    np.testing.assert_allclose(moved[:3, :3], np.eye(3), atol=1e-4)
    np.testing.assert_allclose(moved[:3, 3], moved[:3, 3].round(), atol=1e-3)
    sides = zip(moved[:3, 3].round().astype(int), sample.shape[::-1], strict=True)
    return np.asarray(image.dataobj)[tuple(slice(at, at + size) for at, size in sides)].T[None]


def test_a_variation_is_cropped_with_its_labels_to_what_the_model_sees(trained, case):
    pipeline = VolumePipeline.from_pretrained(trained("none", "data.crop=prostate"))
    (sample,) = pipeline(scan=case["scan"], mask=case["mask"], strength=0.001)
    given = nib.load(case["mask"])
    np.testing.assert_array_equal(sample.labels, under(sample, given))
    assert (sample.labels == Tissue.PROSTATE).sum() == (
        voxels(case["mask"]) == Tissue.PROSTATE
    ).sum()
    assert sample.voxels[sample.labels > 0].min() > -900


@pytest.mark.parametrize("degrees", [0, 12])
def test_a_sample_for_a_larger_mask_holds_no_air_that_the_model_did_not_draw(trained, degrees):
    run = trained("mask", "data.labels=[prostate]", "data.crop=prostate", "data.spacing=[4,2,2]")
    pipeline, labels = VolumePipeline.from_pretrained(run), np.zeros((50, 40, 30), np.uint8)
    labels[20:28, 12:20] = Tissue.PROSTATE  # Through every slice, as a spinal cord is.
    turn = nib.affines.from_matvec(euler2mat(x=np.radians(degrees)), [5, -7, 11])
    mask = nib.Nifti1Image(labels, turn).as_reoriented([[1, -1], [0, 1], [2, -1]])
    placed = pipeline.prepare(Prompt({"mask": mask}), pipeline.sampling_settings(0), 0)
    water = np.zeros((1, *pipeline.geometry.shape), np.int16)
    sample = placed.restore(Sample(water, placed.affine, labels=water.astype(np.uint8)))
    assert sample.voxels.size > 0.5 * water.size * 16  # Each of its voxels is 16 of the mask's.
    assert np.abs(sample.voxels).max() <= 1
    np.testing.assert_array_equal(sample.labels, under(sample, mask))
    assert any("is cropped from" in notice for notice in placed.notices)


def test_an_extension_ends_where_the_models_view_does(trained, case):
    pipeline = VolumePipeline.from_pretrained(trained("none", "data.crop=prostate"))
    scan, mask = (nib.load(case[name]).slicer[:, :, 4:] for name in ("scan", "mask"))
    placed = pipeline.prepare(
        Prompt({"scan": scan, "mask": mask}, extension={"inferior": 300}),
        pipeline.sampling_settings(0),
        0,
    )
    water = np.zeros((1, *pipeline.geometry.shape), np.int16)
    sample = placed.restore(Sample(water, placed.affine))
    assert sample.shape[0] > scan.shape[2]
    assert sample.voxels.max(axis=(0, 2, 3)).min() > -500


def test_a_new_structure_may_lie_far_from_the_one_that_a_model_crops_to(trained, case, tmp_path):
    run = trained("mask", "data.labels=[prostate]", "data.crop=prostate", "data.spacing=[4,2,2]")
    original = nib.load(case["mask"])
    old, new = voxels(case["mask"]) == Tissue.PROSTATE, np.zeros(original.shape, bool)
    new[4:6, 11:13, 4:5] = True
    for name, marked in {"both": old | new, "new": new}.items():
        labels = marked.astype(np.uint8) * np.uint8(Tissue.PROSTATE)
        nib.save(nib.Nifti1Image(labels, original.affine), tmp_path / f"{name}.nii")
    words = ("sample", run, "--scans", case["scan"], "--regions", tmp_path / "new.nii")

    both = command(*words, "--masks", tmp_path / "both.nii", "--out", tmp_path / "both").require(0)
    np.testing.assert_array_equal(voxels(tmp_path / "both" / "labels" / FIRST) > 0, old | new)
    np.testing.assert_array_equal(voxels(tmp_path / "both" / FIRST) != voxels(case["scan"]), new)
    assert "left out" not in both.output
    pipeline = VolumePipeline.from_pretrained(run)
    with pytest.raises(InputError, match="reaches beyond"):  # It has no structure to crop to.
        pipeline(scan=case["scan"], mask=case["mask"], region=tmp_path / "new.nii")
    command(*words, "--masks", tmp_path / "new.nii", "--out", tmp_path / "new").require(
        0, "no label outside its region"
    )


def test_the_user_is_told_when_there_are_no_labels_to_keep(trained, case, tmp_path):
    run, mask = trained("joint", SOME), nib.load(case["mask"])
    inputs = ("--scans", case["scan"], "--regions", case["region"], "--out", tmp_path / "out")
    command("sample", run, *inputs).require(0, "the model's guess")
    nib.save(nib.Nifti1Image(0 * voxels(case["mask"]), mask.affine), tmp_path / "empty.nii")
    command(
        "sample", trained("none", "space=wavelet"), *inputs, "--masks", tmp_path / "empty.nii"
    ).require(2, "hold no label")
