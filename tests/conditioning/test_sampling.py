import json
import shutil
from itertools import permutations, product
from types import SimpleNamespace

import nibabel as nib
import numpy as np
import pytest
import torch

from tests.conditioning.test_kept_labels import under
from tests.support.forked import command
from unet3d import VolumePipeline
from unet3d.data.phantom import Tissue, draw_phantom
from unet3d.data.stream.augment import deform
from unet3d.runtime.errors import InputError

FIRST = "phantom_0000.nii.gz"
ORIENTATIONS = [
    np.c_[order, signs] for order in permutations(range(3)) for signs in product((1, -1), repeat=3)
]


def load(run):
    return VolumePipeline.from_pretrained(run / "model")


def voxels(path):
    return np.asarray(nib.load(path).dataobj)


def save(path, values, affine):
    nib.save(nib.Nifti1Image(values, affine), path)
    return path


def test_a_mask_in_any_orientation_gives_a_scan_that_overlays_it(trained, labelled, tmp_path):
    pipeline = load(trained("mask", "diffusion=clean", "data.shape=[10,24,36]"))
    fat = list(pipeline.config["vocabulary"]["labels"].values())
    fat = 1 + sorted(fat).index(Tissue.FAT)
    # A network that paints the fat bright, so that the scan shows where the mask arrived.
    pipeline.unet.forward = lambda inputs, *_: SimpleNamespace(sample=2 * inputs[:, fat, None] - 1)
    original, angle = nib.load(labelled / "labelsTr" / FIRST), 0.05
    moved = nib.affines.from_matvec(np.eye(3), (40, -300, 900)) @ original.affine
    for orientation in ORIENTATIONS:
        mask = nib.Nifti1Image(original.dataobj, moved).as_reoriented(orientation)
        nib.save(mask, tmp_path / "mask.nii")
        (sample,) = pipeline.sample(steps=1, mask=tmp_path / "mask.nii")
        np.testing.assert_allclose(sample.affine, mask.affine, atol=1e-3)
        np.testing.assert_array_equal(sample.voxels[0].T > 0, mask.get_fdata() == Tissue.FAT)
        np.testing.assert_array_equal(sample.labels[0].T, mask.get_fdata())

    finer = draw_phantom(0, 0, (15, 60, 80))[1]
    turn = nib.affines.from_matvec(nib.eulerangles.euler2mat(z=angle))
    path = save(tmp_path / "oblique.nii", finer.voxels[0].T, turn @ finer.affine)
    (sample,) = pipeline.sample(steps=1, mask=path)
    assert ((sample.voxels > 0) == (finer.voxels == Tissue.FAT)).mean() > 0.93


@pytest.mark.parametrize("condition", ["none", "inpaint"])
@pytest.mark.parametrize("dtype", [np.int16, np.int32, np.float32])
def test_inpainting_leaves_the_outside_bit_identical(trained, labelled, tmp_path, condition, dtype):
    original = nib.load(labelled / "imagesTr" / FIRST)
    values = original.get_fdata() + np.random.default_rng(0).random(original.shape)
    values[:2], values[20, 12, 8] = -3024, 9000  # Beyond the window.
    region = np.zeros(values.shape, np.uint8)
    region[8:15, 9:14, 3:6] = 7
    scan = nib.Nifti1Image(values.astype(dtype), original.affine).as_reoriented(ORIENTATIONS[29])
    nib.save(scan, tmp_path / "scan.nii")
    save(tmp_path / "region.nii.gz", region, original.affine)
    inputs = ("--scans", tmp_path / "scan.nii", "--regions", tmp_path / "region.nii.gz")
    command(
        "sample", trained(condition, "space=wavelet"), *inputs, "--out", tmp_path / "out"
    ).require(0)
    result = nib.load(tmp_path / "out" / "scan.nii")
    assert result.get_data_dtype() == dtype
    np.testing.assert_array_equal(result.affine, nib.load(tmp_path / "scan.nii").affine)
    after = np.asarray(nib.as_closest_canonical(result).dataobj)
    assert after[region == 0].tobytes() == values.astype(dtype)[region == 0].tobytes()
    assert (after != values.astype(dtype))[region > 0].mean() > 0.95


def test_an_unconditional_model_is_shown_the_scan_around_the_region(trained, labelled, tmp_path):
    pipeline, affine = (
        load(trained("none", "space=wavelet")),
        nib.load(labelled / "imagesTr" / FIRST).affine,
    )
    region = np.zeros((36, 24, 10), np.uint8)
    region[18, 12, 5] = 1  # Smaller than one of the model's voxels.
    path = save(tmp_path / "region.nii", region, affine)
    first, second = (
        [each.voxels[0, 5, 12, 18] for each in pipeline.sample(8, scan=scan, region=path)]
        for scan in sorted(labelled.glob("imagesTr/*"))[:2]
    )
    assert first != second


def test_a_variation_moves_further_with_its_strength(trained, labelled):
    pipeline, scan = load(trained("none", "data.shape=[10,24,36]")), labelled / "imagesTr" / FIRST
    results = [
        pipeline.sample(scan=scan, strength=each)[0].voxels[0].T for each in (0.001, 0.1, 0.6)
    ]
    near, middle, far = (np.abs(each - voxels(scan).astype(float)).mean() for each in results)
    assert near < 15 < middle < far / 2


def test_a_deformation_moves_labels_by_about_its_size_and_invents_none():
    mask = draw_phantom(0, 0, (12, 48, 72))[1]
    results = [deform(mask, size, np.random.default_rng(0)).voxels for size in (0, 0.01, 3, 12)]
    changed = [(each != mask.voxels).mean() for each in results]
    assert changed[0] == changed[1] == 0
    assert 0.02 < changed[2] < changed[3] / 2
    assert set(np.unique(results[3])) <= set(np.unique(mask.voxels))


def test_masks_give_scans_under_their_names_with_records(trained, labelled, tmp_path):
    run, masks = trained("mask", "data.labels=[bone,prostate]"), labelled / "labelsTr"
    command(
        "sample", run, "--masks", masks, "--out", tmp_path, "--batch-size=3", "--guidance=2"
    ).require(0)
    assert {path.name for path in tmp_path.glob("*.nii.gz")} == {
        path.name for path in masks.iterdir()
    }
    given = voxels(masks / FIRST)
    assert (voxels(tmp_path / "labels" / FIRST) == given * np.isin(given, (3, 6))).mean() > 0.999
    record = json.loads((tmp_path / "records" / "phantom_0000.json").read_text())["request"]
    assert (record["mask"]["name"], record["seed"], record["guidance"], len(record["model"])) == (
        FIRST,
        0,
        2,
        64,
    )
    words = "--synthetic", tmp_path, "--segmenter-steps=1", "--out", tmp_path / "report"
    command("evaluate", run, *words).require(0, "whether the labels fit")
    report = json.loads((tmp_path / "report" / "evaluation.json").read_text())
    assert (list(report["hu_by_label"]), report["counts"]["synthetic"]) == (
        ["background", "bone", "prostate"],
        8,
    )
    assert report["hu_by_label"]["prostate"]["real"]["value"] == pytest.approx(30, abs=40)
    command("sample", run, "--masks", masks, "--out", masks, "--overwrite").require(
        2, "never replaced"
    )


@pytest.mark.parametrize("condition", ["mask", "joint"])
def test_an_nnunet_dataset_is_whole_and_can_grow(trained, labelled, tmp_path, condition):
    run, words = trained(condition, "data.labels=[bone,prostate]"), ("--count=2", "--format=nnunet")
    masks = sorted(labelled.glob("labelsTr/*"))
    for turn in range(2):
        asked = ("--masks", masks[turn], "--deform=6") if condition == "mask" else ("--seed", turn)
        command("sample", run, *words, *asked, "--out", tmp_path, ranks=1 + turn).require(0)
    description = json.loads((tmp_path / "dataset.json").read_text())
    assert description["labels"] == {"background": 0, "bone": 1, "prostate": 2}
    labels = sorted(tmp_path.glob("labelsTr/*"))
    assert description["numTraining"] == len({voxels(path).tobytes() for path in labels}) == 4
    for path in labels:
        scan = nib.load(tmp_path / "imagesTr" / path.name.replace(".nii", "_0000.nii"))
        assert (scan.shape, set(np.unique(voxels(path))) - {0, 1, 2}) == (voxels(path).shape, set())
        np.testing.assert_array_equal(scan.affine, nib.load(path).affine)
    command("sample", run, *words, *asked, "--out", labelled).require(2, "has the labels")


def test_a_class_is_given_by_name(trained):
    pipeline = load(trained("class"))
    upper, lower, other = (
        pipeline.sample(category=name)[0].voxels for name in ("VENOUS", "venous", "arterial")
    )
    assert (upper == lower).all()
    assert (upper != other).any()


def test_a_wrong_condition_is_told_what_the_model_was_trained_with(trained, labelled, tmp_path):
    scan, mask = labelled / "imagesTr" / FIRST, labelled / "labelsTr" / FIRST
    affine, labels = nib.load(mask).affine, voxels(mask)
    strange = save(tmp_path / "strange.nii", labels + 20 * (labels == 3).astype(np.uint8), affine)
    away = save(tmp_path / "away.nii", labels, nib.affines.from_matvec(affine[:3, :3], (900, 0, 0)))
    empty = save(tmp_path / "empty.nii", labels * 0, affine)
    by_mask, plain = ("mask", "data.labels=[bone,prostate]"), ("none", "space=wavelet")
    for model, asked, words in [
        (by_mask, {}, r"Give a mask .*condition=mask: 0 \(background\), 3 \(bone\)"),
        (
            by_mask,
            {"mask": strange},
            r"strange.nii holds the unknown labels \[23\].*6 \(prostate\)",
        ),
        (by_mask, {"mask": scan}, "Give the label map, not a scan"),
        (by_mask, {"mask": away, "scan": scan, "strength": 0.5}, "away.nii: lies outside its scan"),
        (["class"], {}, "Give a class .*rterial, venous"),
        (["class"], {"category": "late"}, "'late' is unknown.*rterial, venous"),
        (("inpaint", "space=wavelet"), {"scan": scan}, "Give a region .*condition=inpaint"),
        (plain, {"mask": mask}, "cannot use a mask .*condition=none"),
        (plain, {"scan": scan}, "needs a region"),
        (plain, {"scan": scan, "region": away}, "lies outside its scan"),
        (plain, {"scan": scan, "region": empty}, "marks no voxel"),
        (plain, {"scan": mask, "strength": 0.5}, "is a label mask"),
        (plain, {"guidance": 2}, "Guidance needs"),
        (plain, {"strength": 0.5}, "needs a scan"),
    ]:
        with pytest.raises(InputError, match=words):
            load(trained(*model)).sample(**asked)
    shutil.copy(mask, tmp_path)
    out = ("--out", tmp_path / "out")
    command("sample", trained(*by_mask), "--masks", tmp_path, *out, ranks=2).require(
        2, "unknown labels"
    )
    command("sample", trained(*plain), "--format=nnunet", *out).require(
        2, "condition=mask or joint"
    )
    assert not (tmp_path / "out").exists()


def test_a_part_too_small_for_the_model_to_see_is_left_out_of_the_labels(trained, tmp_path):
    labels = np.zeros((160, 120, 60), np.uint8)
    labels[20:60, 20:60, 20:40] = labels[91:93, 91:93, 11:13] = Tissue.PROSTATE
    mask = save(tmp_path / "mask.nii", labels, np.eye(4))
    run = trained("mask", "data.labels=[bone,prostate]")
    command("sample", run, "--masks", mask, "--out", tmp_path / "out").require(
        0, "parts of prostate"
    )
    labels[91:93] = 0
    np.testing.assert_array_equal(voxels(tmp_path / "out" / "labels" / "mask.nii"), labels)


def test_a_scan_is_cropped_to_its_mask_as_in_training_and_never_to_the_region(trained, labelled):
    pipeline = load(trained("none", "data.crop=muscle"))
    scan, mask = labelled / "imagesTr" / FIRST, labelled / "labelsTr" / FIRST
    with pytest.raises(InputError, match=r"data.crop=muscle. Give each scan's mask"):
        pipeline.sample(scan=scan, region=mask)
    (varied,) = pipeline.sample(scan=scan, mask=mask, strength=0.001)
    muscle = under(varied, nib.load(mask)) == Tissue.MUSCLE
    assert muscle.sum() == (voxels(mask) == Tissue.MUSCLE).sum()
    assert np.median(np.abs(varied.voxels - under(varied, nib.load(scan)))[muscle]) < 100
    assert varied.voxels.size < voxels(scan).size


def test_a_model_that_reads_masks_but_gives_none_knows_when_it_is_done(trained, labelled, tmp_path):
    inputs = ("--scans", labelled / "imagesTr" / FIRST, "--regions", labelled / "labelsTr" / FIRST)
    words = ("sample", trained("inpaint", "condition.regions=labels"), *inputs, "--out", tmp_path)
    command(*words).require(0)
    command(*words).require(0, "1 were already done")
    command(*words, "--format=nnunet").require(2, "condition=mask or joint")


def test_a_mask_may_be_a_file_an_image_or_an_array(trained, labelled):
    pipeline = load(trained("mask", "diffusion=clean", "data.shape=[10,24,36]"))
    path = labelled / "labelsTr" / FIRST
    image, (expected,) = nib.load(path), pipeline(mask=path)
    array = voxels(path).T
    for mask in (
        str(path),
        image,
        nib.Nifti1Image(image.get_fdata(), image.affine),
        array,
        torch.tensor(array[None]),
    ):
        (sample,) = pipeline(mask=mask)
        np.testing.assert_array_equal(sample.voxels, expected.voxels)
        np.testing.assert_array_equal(sample.labels, expected.labels)
    (changed,) = pipeline(mask=array, scan=expected, region=array == Tissue.BONE, seed=1)
    assert set(array[(changed.voxels != expected.voxels)[0]]) == {Tissue.BONE}
    moved = nib.Nifti1Image(expected.voxels[0].T, nib.affines.from_matvec(np.eye(3), (5, 0, 0)))
    for inputs, words in [
        ({"mask": array.T}, r"\(depth, height, width\) = \(10, 24, 36\)"),
        ({"mask": nib.Nifti1Image(voxels(path), None)}, "neither a qform nor an sform"),
        ({"mask": array, "scan": moved, "strength": 0.5}, "not on the model's grid"),
    ]:
        with pytest.raises(InputError, match=words):
            pipeline(**inputs)
