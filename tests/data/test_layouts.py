import json
import random
import unicodedata
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from tests.support import scans
from tests.support.scans import ORIENTATIONS, SETTINGS, codes, save, save_scan, surveyed
from unet3d.data.cohort.split import assign_sides, group_cases
from unet3d.runtime.errors import InputError
from unet3d.structs import Case


def labelled(image, mask, index=0):
    values, labels, affine = scans.scan(index)
    save(image, values, affine)
    save(mask, labels, affine)


def pairs(found):
    return {case.name: case.mask and case.mask.name for case in found.listing.cases}


def test_decathlon(tmp_path):
    root = tmp_path / "task"
    labelled(root / "imagesTr/p_0000.nii.gz", root / "labelsTr/p_0000.nii.gz")
    save_scan(root / "imagesTr/p_0001.nii.gz", 1)
    save_scan(root / "imagesTs/p_0002.nii.gz", 2)
    listed = [{"image": f"./imagesTr/p_000{index}.nii.gz"} for index in (0, 1, 7)]
    description = {"modality": {"0": "CT"}, "labels": {"6": "prostate"}, "training": listed}
    (root / "dataset.json").write_text(json.dumps(description), encoding="utf-8-sig")
    found = surveyed(root)
    assert pairs(found) == {"p_0000.nii.gz": "p_0000.nii.gz", "p_0001.nii.gz": None}
    assert (found.listing.labels, codes(found)) == (
        {"prostate": 6},
        ["missing", "no-mask", "test-set", "undeclared-label"],
    )


def test_nnunet_takes_the_ct_channel(tmp_path):
    root = tmp_path / "Dataset001"
    labelled(root / "imagesTr/a_0001.nii.gz", root / "labelsTr/a.nii.gz")
    (root / "imagesTr/a_0000.nii.gz").write_bytes(b"the PET")
    description = {"channel_names": {"0": "PET", "1": "CT"}, "labels": {"gland": 6, "all": [1, 2]}}
    (root / "dataset.json").write_text(json.dumps(description))
    found = surveyed(root)
    assert pairs(found) == {"a_0001.nii.gz": "a.nii.gz"}
    assert found.listing.labels == {"all_rest": 1, "all_rest_2": 2, "gland": 6}
    assert codes(found) == ["regions", "undeclared-label", "unused-channel"]


def test_one_folder_a_case(tmp_path):
    root = tmp_path / "cases"
    labelled(root / "s1/ct.nii.gz", root / "s1/segmentations/liver.nii.gz")
    labelled(root / "s2/imaging.nii.gz", root / "s2/segmentation.nii.gz", 1)
    save_scan(root / "s3/before.nii", 2)
    save_scan(root / "s3/after.nii", 3)
    (root / "s3/loop").symlink_to(root)
    save_scan(root / "__MACOSX/s1/ct.nii", 4)
    found = surveyed(root)
    assert pairs(found) == {
        "s1/ct.nii.gz": "segmentations",
        "s2/imaging.nii.gz": "segmentation.nii.gz",
        "s3/after.nii": None,
        "s3/before.nii": None,
    }
    assert sorted(map(len, found.groups.values())) == [1, 1, 2]
    assert found.findings == []


def test_a_folder_without_scans_says_what_is_read(tmp_path):
    with pytest.raises(InputError, match="holds no scans"):
        surveyed(tmp_path)


CLEAN = "image,mask,class,patient,split\nsub/é 1.nii,m.nii,Größe,007,train\nb.nii,,small,8,val\n"
SPELLINGS = {
    "clean": CLEAN.encode(),
    "Excel": ("\ufeffsep=;\r\n" + CLEAN.replace(",", ";").replace("\n", "\r\n")).encode(),
    "Windows": CLEAN.replace("/", "\\").encode("cp1252"),
    "UTF-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "zero-width space": CLEAN.replace("small", "sm\u200ball").encode(),
    "macOS": unicodedata.normalize("NFD", CLEAN).replace("\n", "\r").encode(),
    "title and gaps": ("Our cohort, 2024\n\n" + CLEAN.replace("\n", ",,\n,,,,\n")).encode(),
    "typed": CLEAN.replace(",", " , ")
    .replace("image", "Image Path")
    .replace("val", "VAL")
    .encode(),
    "pandas": CLEAN.replace("007", "7.0").replace(",,", ",NaN,").encode(),
    "joined": (CLEAN + CLEAN.splitlines()[0]).encode(),
}


@pytest.fixture
def manifest(tmp_path):
    labelled(tmp_path / "sub" / "é 1.nii", tmp_path / "m.nii")
    save_scan(tmp_path / "b.nii", 1)
    return tmp_path / "cases.csv"


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_manifest_reads_the_same_however_it_was_saved(manifest, spelling):
    manifest.write_bytes(SPELLINGS[spelling])
    found, folder = surveyed(manifest), manifest.parent
    assert found.findings == []
    assert found.listing.cases == [
        Case("b.nii", folder / "b.nii", (), {}, {"class": "small"}, "8", "validation"),
        Case(
            "sub/é 1.nii",
            folder / "sub/é 1.nii",
            (),
            {"mask": folder / "m.nii"},
            {"class": "Größe"},
            "7",
            "training",
        ),
    ]


@pytest.mark.parametrize("content", [CLEAN.encode("utf-16-le"), b"image\n\x81.nii\n"])
def test_a_manifest_in_another_encoding_is_refused_with_the_fix(manifest, content):
    manifest.write_bytes(content)
    with pytest.raises(InputError, match=r"not text in UTF-8.*Save it as CSV"):
        surveyed(manifest)


@pytest.mark.parametrize(
    "spelt", ["01001", "1001.0", "1,001", "1.001", "1 001", "1.001E+03", "'1001"]
)
def test_a_respelt_patient_number_is_the_same_patient(manifest, spelt):
    manifest.write_text(f"image;patient\nb.nii;{spelt}\n")
    assert surveyed(manifest).listing.cases[0].patient == "1001"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (CLEAN.replace("image", "picture"), "no header row"),
        (CLEAN.replace("mask", "scan"), "line 1: two columns mean 'image'"),
        (CLEAN.replace("small", "small, round"), "line 3: 6 cells under 5 headings"),
        (CLEAN + "b.nii,,large,8,val\n", "also on line 3"),
        ("image,format_version\nb.nii,2\n", "Upgrade unet3d"),
    ],
)
def test_an_ambiguous_manifest_is_refused_with_its_line(manifest, text, words):
    manifest.write_text(text)
    with pytest.raises(InputError, match=words):
        surveyed(manifest)


@pytest.mark.parametrize(
    ("old", "new", "code"),
    [
        ("b.nii", "c.nii", "missing"),
        ("val", "fold 2", "bad-row"),
        (",8,", ",#REF!,", "bad-row"),
        (",8,", ",7,", "split-conflict"),
    ],
)
def test_a_bad_row_is_a_finding(manifest, old, new, code):
    manifest.write_text(CLEAN.replace(old, new))
    assert codes(surveyed(manifest)) == [code]


@pytest.mark.parametrize(
    ("cell", "cause"), [("7", "007 for a number"), ("2-Jan", "a date"), ("?.nii", "accents")]
)
def test_a_path_that_a_spreadsheet_has_changed_is_named_with_that_cause(manifest, cell, cause):
    manifest.write_text(f"image\n{cell}\n")
    assert cause in surveyed(manifest).errors[0].fix


def test_fuzzed_manifests_give_findings_or_a_message(manifest):
    rng, outcomes = random.Random(0), set()
    pieces = [b'"', b"\0", b",", b";", b"\n", b"\xff\xfe", b"..", b"/", b"~", b"x" * 5000, b"sub"]
    for _ in range(400):
        content = bytearray(rng.choice(list(SPELLINGS.values())))
        for _ in range(rng.randint(1, 4)):
            at = rng.randrange(len(content))
            content[at : at + rng.randint(0, 8)] = rng.choice([*pieces, rng.randbytes(2)])
        manifest.write_bytes(content)
        try:
            outcomes.update(codes(surveyed(manifest)) or ["fine"])
        except InputError as error:
            assert str(manifest) in str(error)
            outcomes.add("refused")
    assert {"fine", "refused", "missing", "bad-row"} <= outcomes


def sides_of(cases, copies=(), fraction=0.3, seed=0):
    return assign_sides(group_cases(cases, copies), fraction, seed)


def test_the_split_is_seeded_and_stable_when_files_are_added():
    cases = [Case(f"{index}.nii", None) for index in range(400)]
    few, many = sides_of(cases[:100]), sides_of(cases)
    assert few.items() <= many.items()
    assert list(many.values()).count("validation") == pytest.approx(120, abs=25)
    assert many != sides_of(cases, seed=1)


@pytest.mark.parametrize(("patients", "most"), [(10, 1), (12, 2), (20, 2)])
def test_a_small_cohort_loses_no_more_than_its_share_to_validation(patients, most):
    cases = [Case(str(index), None) for index in range(patients)]
    splits = [[*sides_of(cases, fraction=0.1, seed=seed).values()] for seed in range(50)]
    assert {sides.count("validation") for sides in splits} == {1, most}


@pytest.mark.parametrize(("masks", "may_be_held_out"), [(2, False), (5, False), (6, True)])
def test_scarce_masks_are_never_held_out(masks, may_be_held_out):
    cases = [Case(str(index), None) for index in range(20)]
    cases[:masks] = [case.with_mask(Path("mask.nii")) for case in cases[:masks]]
    splits = [sides_of(cases, seed=seed) for seed in range(20)]
    held_out = {name for sides in splits for name, side in sides.items() if side == "validation"}
    assert any(case.name in held_out for case in cases[:masks]) == may_be_held_out
    assert all("validation" in sides.values() for sides in splits)


@pytest.mark.parametrize("seed", range(10))
def test_patients_and_duplicates_never_straddle_the_split(seed):
    rng = random.Random(seed)
    cases = [Case(str(index), None, patient=str(rng.randrange(30))) for index in range(60)]
    copies = [tuple(map(str, rng.sample(range(60), 2))) for _ in range(8)]
    sides = sides_of(cases, copies, seed=seed)
    assert len({(case.patient, sides[case.name]) for case in cases}) == len(
        {c.patient for c in cases}
    )
    assert all(sides[first] == sides[second] for first, second in copies)
    assert set(sides.values()) == {"training", "validation"}


@pytest.mark.parametrize(
    ("count", "fraction", "held"), [(1, 0.5, 0), (2, 0.01, 1), (3, 0.99, 2), (5, 0, 0)]
)
def test_a_small_cohort_keeps_both_sides_if_it_can(count, fraction, held):
    sides = sides_of([Case(str(index), None) for index in range(count)], fraction=fraction)
    assert list(sides.values()).count("validation") == held


def test_a_mask_on_another_grid_and_in_another_type_lands_by_world_position(tmp_path):
    values, labels, affine = scans.scan()
    image, settings = (
        save(tmp_path / "ct.nii", values, affine),
        replace(SETTINGS, shape=(12, 32, 48)),
    )
    finer = np.kron(labels[4:], np.ones((3, 1, 1))).astype("f4") * 10
    finer_affine = affine @ [[1 / 3, 0, 0, 4 - 1 / 3], [0, 1, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]]
    mask = save(tmp_path / "mask.nii", finer, finer_affine, ORIENTATIONS[29])
    labels[:4] = 0
    case = Case("", image).with_mask(mask)
    np.testing.assert_array_equal(scans.preprocess(case, settings).mask.voxels[0], labels.T * 10)
    assert set(np.unique(scans.preprocess(case, SETTINGS).mask.voxels)) <= set(range(0, 90, 10))


@pytest.mark.parametrize(
    ("scale", "shift", "words"), [(0.3, 0, "whole numbers"), (1, 900, "outside")]
)
def test_a_bad_mask_is_named(tmp_path, scale, shift, words):
    values, labels, affine = scans.scan()
    image = save(tmp_path / "ct.nii", values, affine)
    affine[2, 3] += shift
    with pytest.raises(InputError, match=words):
        scans.tensor(image, mask=save(tmp_path / "mask.nii", labels * float(scale), affine))


@pytest.mark.parametrize("spacing", [None, (4.0, 4.0, 4.0)])
@pytest.mark.parametrize("layout", ["label name", "label number", "structure"])
def test_a_crop_centres_the_label_of_a_long_scan(tmp_path, layout, spacing):
    values, labels, affine = scans.scan(shape=(24, 64, 96))
    beyond = ((0, 0), (0, 0), (10, 90))
    values, labels = np.pad(values, beyond, mode="edge"), np.pad(labels, beyond)
    root, wanted = tmp_path / "cohort", 1 if layout == "structure" else 6
    if layout == "structure":
        save(root / "s1/ct.nii", values, affine)
        save(root / "s1/segmentations/prostate.nii", (labels == 6).astype("u1"), affine)
    else:
        save(root / "imagesTr/a.nii", values, affine)
        save(root / "labelsTr/a.nii", labels, affine)
        (root / "dataset.json").write_text('{"labels": {"Prostate": 6}}')
    crop = "6" if layout == "label number" else "prostate"
    settings = replace(SETTINGS, shape=(21, 21, 21), spacing=spacing, crop=crop, crop_margin=10)
    (cached,) = surveyed(root, settings).cached.values()
    gland = cached.load_mask()[0] == wanted
    np.testing.assert_allclose(np.argwhere(gland).mean(axis=0), 10, atol=1.2)
    assert gland.mean() > 0.03
    assert np.median(cached.load()[0][gland]) * 1012 - 12 == pytest.approx(38, abs=15)


def test_a_crop_that_cannot_be_made_is_named(tmp_path):
    labelled(tmp_path / "c/imagesTr/a.nii", tmp_path / "c/labelsTr/a.nii")
    assert codes(surveyed(tmp_path / "c", replace(SETTINGS, crop="99"))) == ["no-crop"]
    with pytest.raises(InputError, match=r"data\.crop is 'liver'"):
        surveyed(tmp_path / "c", replace(SETTINGS, crop="liver"))


def test_the_body_crop_leaves_out_air_and_the_table(tmp_path):
    values, _, affine = scans.scan(shape=(12, 64, 96))
    roomy = np.pad(values, ((30, 5), (25, 10), (0, 0)), constant_values=-1000)
    roomy[:, 5:7] = 300
    settings = replace(SETTINGS, crop="body")
    tight, loose = (
        scans.tensor(save(tmp_path / "ct.nii", v, affine), settings) for v in (values, roomy)
    )
    np.testing.assert_allclose(loose, tight, atol=0.01)
    assert (tight > -0.5).mean() > 0.8
