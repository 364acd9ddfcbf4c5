"""Well-known data sets in the layouts that they are downloaded in, and what `convert` keeps."""

import json
from dataclasses import replace

import nibabel as nib
import numpy as np
import pytest

from tests.support import scans
from tests.support.scans import as_mr, codes, save, surveyed
from unet3d.config.data import preprocessing
from unet3d.config.load import load_config
from unet3d.data.preparation.checks import looks_like_hu
from unet3d.jobs.convert import convert
from unet3d.structs import Modality

_, PHANTOM_LABELS, AFFINE = scans.scan()
MASK = PHANTOM_LABELS.clip(0, 3).astype(np.uint8)


def ct(index):
    return scans.scan(index)[0]


def mr(index):
    return 900 * as_mr(ct(index))


@pytest.fixture
def root(tmp_path):
    return tmp_path / "download"


def write(root, files, **description):
    for name, values in files.items():
        save(root / f"{name}.nii.gz", values, AFFINE)
    if description:
        (root / "dataset.json").write_text(json.dumps(description))


def converted(root, *overrides):
    """Return the dataset's description, and its volumes by name."""
    out = (root if root.is_dir() else root.parent).parent / "dataset"
    convert(root, load_config([*overrides]).data, out, overwrite=True)
    files = {
        path.relative_to(out).as_posix().removesuffix(".nii.gz"): np.asarray(nib.load(path).dataobj)
        for path in out.glob("*/*.nii.gz")
    }
    return json.loads((out / "dataset.json").read_text()), files


def assert_same(found, expected):
    assert sorted(found) == sorted(expected)
    for name, values in expected.items():
        np.testing.assert_allclose(found[name], values, atol=1e-3, err_msg=name)


def test_the_decathlons_fourth_axis_holds_channels(root):
    files = {"imagesTr/a": np.stack([mr(0), mr(1)], -1), "labelsTr/a": MASK}
    files["imagesTs/b"] = np.stack([mr(2), mr(3)], -1)
    labels = {"0": "background", "1": "PZ", "2": "TZ", "3": "rest"}
    write(root, files, modality={"0": "T2", "1": "ADC"}, labels=labels)
    description, found = converted(root)
    assert description["channel_names"] == {"0": "T2", "1": "ADC"}
    assert list(description["labels"]) == list(labels.values())
    images = ("imagesTr/a_0000", "imagesTr/a_0001", "imagesTs/b_0000", "imagesTs/b_0001")
    assert_same(found, {name: mr(at) for at, name in enumerate(images)} | {"labelsTr/a": MASK})

    settings = preprocessing(load_config(["data.modality=mr", "data.shape=[7,16,20]"]).data)
    first, second = (surveyed(root, replace(settings, channels=[name])) for name in ("T2", "ADC"))
    assert first.cached["a.nii.gz"].digest != second.cached["a.nii.gz"].digest
    assert codes(surveyed(root, settings)) == ["test-set", "unused-channel"]


@pytest.mark.parametrize(
    ("folder", "joint", "contrasts"),
    [
        ("BraTS-GLI-0000{}-00{}", "-", ("t1c", "t1n", "t2f", "t2w")),
        ("HGG/Brats18_{}_{}", "_", ("flair", "t1", "t1ce", "t2")),
    ],
)
def test_brats_has_a_file_for_each_contrast(root, folder, joint, contrasts):
    for study, name in enumerate(folder.format(*each) for each in ((1, 0), (1, 1), (2, 0))):
        start = f"{name}/{name.rpartition('/')[2]}{joint}"
        files = {start + each: mr(4 * study + at) for at, each in enumerate(contrasts)}
        write(root, files | {f"{start}seg": MASK})
    settings = preprocessing(load_config(["data.modality=mr", "data.shape=[7,16,20]"]).data)
    apart = surveyed(root, settings)
    assert (len(apart.cached), len(apart.groups)) == (12, 2 if joint == "-" else 3)
    assert all(case.label_values == [0, 1, 2, 3] for case in apart.cached.values())
    assert (apart.listing.channels, apart.listing.modality) == (list(contrasts), Modality.MR)
    _, found = converted(root, "data.modality=mr", f"data.channels=[{contrasts[2]},{contrasts[0]}]")
    images = [found[name] for name in sorted(found) if name.startswith("images")]
    np.testing.assert_allclose(images, [mr(at) for at in (2, 0, 6, 4, 10, 8)], atol=1e-3)


@pytest.mark.parametrize(
    "masks",
    [
        ["segmentation", "instances/kidney_instance-1_annotation-1"],
        ["aggregated_MAJ_seg", "aggregated_OR_seg", "segmentations/tumor_instance-1_annotation-2"],
    ],
)
def test_kits_uses_the_merged_mask_and_names_the_others(root, masks):
    for index in range(2):
        files = {"imaging": ct(index), masks[0]: MASK} | dict.fromkeys(masks[1:], MASK // 3)
        write(root / f"case_0000{index}", files)
    found = surveyed(root)
    assert [case.label_values for case in found.cached.values()] == [[0, 1, 2, 3]] * 2
    assert (codes(found), len(found.groups)) == (["set-aside"], 2)


def test_amos_keeps_its_validation_set_and_parts_ct_from_mr(root):
    files = {"Tr/amos_0001": ct(0), "Tr/amos_0507": mr(1), "Va/amos_0008": ct(2)}
    write(root, {f"labels{name}": MASK for name in files})
    files["Ts/amos_0002"] = ct(3)
    write(root, {f"images{name}": each for name, each in files.items()}, modality={"0": "CT"})
    found = surveyed(root)
    splits = {case.name: case.split for case in found.listing.cases}
    assert splits == {"amos_0001.nii.gz": "training", "amos_0008.nii.gz": "validation"}
    assert codes(found) == ["set-aside", "test-set"]
    assert "imagesTs/amos_0002_0000" in converted(root)[1]
    folds = json.loads((root.parent / "dataset" / "splits_final.json").read_text())
    assert folds == [{"train": ["amos_0001"], "val": ["amos_0008"]}]
    assert sorted(converted(root, "data.modality=mr")[1]) == [
        "imagesTr/amos_0507_0000",
        "labelsTr/amos_0507",
    ]


def test_btcv_pairs_its_folders(root):
    for index in (1, 2, 3):
        write(root / "Training", {f"img/img000{index}": ct(index), f"label/label000{index}": MASK})
    write(root, {"Testing/img/img0061": ct(0)})
    found = surveyed(root)
    assert [len(case.label_values) for case in found.cached.values()] == [4, 4, 4]
    assert (codes(found), len(found.groups)) == (["test-set"], 3)
    assert [name for name in converted(root)[1] if "Ts/" in name] == [
        "imagesTs/Testing_img_img0061_0000"
    ]


def test_totalsegmentator_gives_all_its_structures_by_name(root, capsys):
    for index in range(2):
        masks = {"liver": MASK == 1, "aorta": MASK == 2, "brain": MASK == 9}
        files = {f"segmentations/{name}": each.astype(np.uint8) for name, each in masks.items()}
        write(root / f"s000{index}", files | {"ct": ct(index)})
    description, found = converted(root)
    assert description["labels"] == {"background": 0, "aorta": 1, "liver": 2}
    np.testing.assert_array_equal(found["labelsTr/s0000_ct"], (MASK == 2) + 2 * (MASK == 1))
    assert "no mask holds brain" in capsys.readouterr().err


def test_regions_keep_their_names_and_their_order(root):
    regions = {"background": 0, "kidney": [1, 2, 3], "masses": [2, 3], "tumor": 2}
    write(
        root,
        {"imagesTr/a_0000": ct(0), "labelsTr/a": MASK},
        labels=regions,
        regions_class_order=[1, 3, 2],
    )
    (root / "splits_final.json").write_text('[{"train": ["a"], "val": ["gone"]}]')
    found = surveyed(root)
    assert found.listing.labels == {"background": 0, "kidney_rest": 1, "tumor": 2, "masses_rest": 3}
    assert codes(found) == ["regions"]
    description, files = converted(root)
    assert (description["labels"], description["regions_class_order"]) == (regions, [1, 3, 2])
    np.testing.assert_array_equal(files["labelsTr/a"], MASK)
    folds = json.loads((root.parent / "dataset" / "splits_final.json").read_text())
    assert folds == [{"train": ["a"], "val": []}]


def test_numbered_scans_are_no_contrasts_and_a_mask_stays_with_its_namesake(root):
    write(root / "flat", {f"ct00{index}": ct(index) for index in range(3)})
    found = surveyed(root / "flat")
    assert (len(found.groups), found.listing.channels) == (3, [])
    write(root / "pairs" / "p1", {"ct": ct(0), "cbct": ct(1), "ct_seg": MASK})
    masked = {case.name: bool(case.mask) for case in surveyed(root / "pairs").listing.cases}
    assert masked == {"p1/cbct.nii.gz": False, "p1/ct.nii.gz": True}


def test_a_dataset_of_ct_and_pet_is_converted_whole(root):
    names = ("imagesTr/a_0000", "imagesTr/a_0001", "imagesTs/b_0000", "imagesTs/b_0001")
    files = dict(zip(names, (ct(0), mr(0), ct(1), mr(1)), strict=True))
    files |= {"labelsTr/a": MASK, "labelsTs/b": MASK}
    write(root, files, channel_names={"0": "CT", "1": "PET"})
    description, found = converted(root)
    assert (description["channel_names"], description["numTraining"]) == (
        {"0": "CT", "1": "PET"},
        1,
    )
    assert_same(found, files)


def test_a_manifests_split_survives_conversion(root):
    write(root, {name: ct(at) for at, name in enumerate("abc")})
    rows = "a.nii.gz,p,", "b.nii.gz,q,val", "c.nii.gz,q,"
    (root / "cases.csv").write_text("\n".join(["image,patient,split", *rows]))
    converted(root / "cases.csv")
    out = root.parent / "dataset"
    assert json.loads((out / "splits_final.json").read_text()) == [
        {"train": ["a"], "val": ["b", "c"]}
    ]
    assert [case.split for case in surveyed(out).listing.cases] == [None, *["validation"] * 2]


@pytest.mark.parametrize("fill", [-1000, -1024, -2048, 0])
def test_masked_lungs_are_ct_whatever_fills_the_rest(fill):
    rng = np.random.default_rng(0)
    lungs = np.r_[rng.normal(-850, 60, 9000), rng.uniform(-700, -100, 1000)].round()
    assert looks_like_hu(np.r_[lungs, np.full(60_000, fill)])


def test_other_values_below_zero_are_not_taken_for_air():
    phase = np.random.default_rng(0).uniform(-3142, 3142, 10_000)
    assert not looks_like_hu(phase)
    assert not looks_like_hu(ct(0) - 1024)  # Its offset was taken off twice.
    assert not looks_like_hu(np.where(ct(0) < -900, -2048, ct(0) - 1024))
