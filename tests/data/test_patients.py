"""One patient's scans stay together, by their names and by the data set's own files."""

import json
from itertools import product

import pytest

from tests.data.test_pairing import listed
from tests.support.scans import codes
from unet3d.data.cohort.split import assign_sides, group_cases
from unet3d.data.writers.folds import sides_by_folds, sides_in_fold

PEOPLE = range(1, 7)


@pytest.fixture
def root(tmp_path):
    return tmp_path / "set"


def groups_of(listing):
    return sorted(sorted(c.name for c in own) for own in group_cases(listing.cases, ()).values())


@pytest.mark.parametrize(
    ("form", "visits"),
    [
        ("imagesTr/patient00{}_frame{}_0000.nii.gz", ["01", "12"]),
        ("imagesTr/sub-x{}_ses-{}_0000.nii.gz", ["a", "b"]),
        ("imagesTr/BraTS-GLI-0000{}-{}_0000.nii.gz", ["000", "001"]),
        ("case{}_day{}.nii", [0, 20, 22]),
        ("P0{}{}.nii", ["", "_followup"]),
        ("A{}_{}.nii", ["ED", "ES"]),
        ("00{}{}.nii", "ab"),
        ("lung{}_T{}0.nii", range(10)),
        ("HN-00{}_{}.nii", ["2020-01-31", "20210507"]),
        ("P{}_{}.nii", [1, 2]),
        ("1000{0}_100000{0}{1}.nii", [1, 2]),
        ("OAS3000{}_MR_d{}.nii", ["0129", "0757"]),
        ("{1}/p{0}.nii", ["baseline", "followup"]),
        ("{1}_p{0}.nii", ["pre", "post"]),
        ("p{}_visit{}/ct.nii", [1, 2]),
        ("site1/n{}/{}.nii", ["chest", "neck"]),
    ],
)
def test_visits_are_told_by_their_names(root, form, visits):
    names = [[form.format(person, visit) for visit in visits] for person in PEOPLE]
    listing = listed(root, [name for own in names for name in own])
    expected = sorted(sorted(name.removeprefix("imagesTr/") for name in own) for own in names)
    assert groups_of(listing) == expected


def test_surnames_with_visits_are_patients(root):
    names = [f"{who}_{when}.nii" for who in ("jones", "smith") for when in ("post", "pre")]
    assert groups_of(listed(root, names)) == [names[:2], names[2:]]


@pytest.mark.parametrize(
    "form",
    [
        "site{}_{}.nii",
        "TCGA-0{}-000{}.nii",
        "00{}_S_029{}.nii",
        "LUNG1-0{}{}.nii",
        "ct_scan{}{}.nii",
        "2020010{}_00{}.nii",
        "study{}_00{}.nii",
        "patient{}{}.nii",
    ],
)
def test_sites_dates_and_running_numbers_join_nobody(root, form):
    listing = listed(root, [form.format(*each) for each in product(range(1, 5), range(1, 4))])
    if form.startswith("2020"):  # A date may as well be a patient's number, so this is said.
        assert codes(listing) == ["names-as-patients"]
    else:
        assert ({case.patient for case in listing.cases}, codes(listing)) == ({None}, [])


ROWS = [("a", "07"), ("b", "8"), ("c", "7"), ("d", "")]


@pytest.mark.parametrize(
    "files",
    [
        {"info.csv": "age;Patient ID;case\n" + "\n".join(f"5;{p};{c}" for c, p in ROWS)},
        {"participants.tsv": "file\tsubject\n" + "\n".join(f"{c}.nii\t{p}" for c, p in ROWS)},
        {"dataset.json": {"training": [{"image": f"./{c}.nii", "patient": p} for c, p in ROWS]}},
        {"meta.json": [{"case_id": c, "subject_id": p} for c, p in ROWS]},
        {"cases.json": {c: {"patient_id": p} for c, p in ROWS}},
        {f"{c}.json": {"PatientID": p} for c, p in ROWS},
    ],
    ids=lambda files: next(iter(files)),
)
def test_a_data_sets_own_files_name_its_patients(root, files):
    root.mkdir()
    for name, content in files.items():
        (root / name).write_text(content if isinstance(content, str) else json.dumps(content))
    listing = listed(root, [f"{case}.nii" for case in "abcd"])
    assert groups_of(listing) == [["a.nii", "c.nii"], ["b.nii"], ["d.nii"]]


def test_a_manifest_overrules_names_and_its_own_folder_says_nothing(root):
    names = [f"person1/{name}.nii" for name in ("p1_pre", "p1_post", "p2_pre", "p2_post")]
    listed(root, names)
    (root / "a.csv").write_text("\n".join(["image", *names]))
    (root / "b.csv").write_text("\n".join(["image,patient", *(f"{n},{n}" for n in names)]))
    assert [len(groups_of(listed(root / name, []))) for name in ("a.csv", "b.csv")] == [2, 4]


@pytest.mark.parametrize(("fraction", "count"), [(0, 0), (0.1, 2), (0.4, 4)])
def test_whole_folds_of_the_data_sets_own_are_held_out(root, fraction, count):
    cases, folds = "abcdefghij", ["af", "bg", "ch", "di", "ej"]
    groups = group_cases(listed(root, [f"imagesTr/{c}_0000.nii.gz" for c in cases]).cases, ())
    own = [{"train": [c for c in cases if c not in val], "val": list(val)} for val in folds]
    (root / "splits_final.json").write_text(json.dumps(own))
    sides = assign_sides(groups, fraction, 3, sides_by_folds(root, groups, fraction, 3))
    held_out = {name[0] for name, side in sides.items() if side == "validation"}
    assert held_out == set("diej"[:count])


def test_folds_keep_visits_together_or_else_are_not_followed(root):
    cases = [f"patient{person}_frame{visit}" for person in PEOPLE for visit in (1, 2)]
    groups = group_cases(listed(root, [f"imagesTr/{c}_0000.nii.gz" for c in cases]).cases, ())
    assert len({(name[:8], side) for name, side in sides_in_fold(root, 0).items()}) == 6
    (root / "splits_final.json").write_text(json.dumps([{"train": cases[3:], "val": cases[:3]}]))
    assert sides_by_folds(root, groups, 0.2, 0) == {}
