"""A data set's own test set is kept out, however the data set marks it."""

import json

import pytest

from tests.safety.test_data import QUICK, cohort_of, split_of
from tests.support.forked import train
from tests.support.scans import save_scan
from unet3d.data.layouts.listing import Listing
from unet3d.data.layouts.official_split import mark_official_split
from unet3d.jobs.trained_run import TrainedRun
from unet3d.runtime.errors import InputError
from unet3d.structs import Case


def sides(root, *names, patients=()):
    """Return the first letters of each case's side."""
    owners = dict(zip(names, patients, strict=False))
    listing = Listing("", [Case(name, root / name, patient=owners.get(name)) for name in names])
    mark_official_split(root, listing, reads_paths=True)
    return " ".join((case.split or "-")[:2] for case in listing.cases)


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("RawData/Training/img/1.nii RawData/Testing/img/2.nii", "- te"),
        ("amos/imagesTr/1.nii amos/imagesVa/2.nii amos/imagesTs/3.nii", "tr va te"),
        ("images/a.nii site/test_images/b.nii TestSet/c.nii verse19test/d.nii", "- te te te"),
        ("volume-0.nii test-volume-0.nii", "- te"),
        ("my_test/train/a.nii my_test/val/b.nii my_test/test/c.nii", "tr va te"),
        ("BraTS2020_TrainingData/1/t1.nii BraTS2020_ValidationData/2/t1.nii", "- te"),
        ("case_00209/imaging.nii.gz case_00210/imaging.nii.gz", "- te"),
        ("Testing/img/1.nii Testing/img/2.nii", "te te"),
        ("latest/a.nii testis/b.nii train_test/c.nii p/test bolus/d.nii valve/e.nii", "- - - - -"),
        ("p1/test/a.nii p1/retest/a.nii", "- -"),
        ("test_1.nii test_2.nii", "- -"),
        ("test1/ct.nii test2/ct.nii", "- -"),
        ("val/a.nii val/b.nii", "- -"),
    ],
)
def test_names_give_the_sides(tmp_path, names, expected):
    paths = [f"{each.strip()}.nii" for each in names.replace(".gz", "").split(".nii")[:-1]]
    assert sides(tmp_path / "data", *paths) == expected


@pytest.mark.parametrize("root", ["", "set", "set/scans"], ids=["higher", "exact", "lower"])
@pytest.mark.parametrize(
    ("file", "text", "expected"),
    [
        ("meta.csv", "\ufeffimage_id;age;split\na;1;train\nb;2;val\nc;3;test", "tr va te"),
        ("cases.tsv", "Set\tpath\nTest\tscans\\c\\ct.nii.gz", "- - te"),
        ("dataset.json", json.dumps({"test": [{"image": "./scans/c/ct.nii"}]}), "- - te"),
        ("dataset.json", json.dumps({"test": ["./imagesTs/c/ct.nii"]}), "- - -"),
        ("splits/test.txt", "b\nc\n", "- te te"),
        ("meta.json", "{", "- - -"),
    ],
)
def test_lists_give_the_sides(tmp_path, root, file, text, expected):
    (tmp_path / "set" / "splits").mkdir(parents=True)
    (tmp_path / "set" / file).write_text(text, encoding="utf-8")
    paths = (tmp_path / "set" / "scans" / case / "ct.nii" for case in "abc")
    names = (str(path.relative_to(tmp_path / root)) for path in paths)
    assert sides(tmp_path / root, *names) == expected


def test_a_test_patients_other_scans_are_kept_out_unless_all_share_one_id(tmp_path):
    names = "train/a", "train/b", "test/c"
    assert sides(tmp_path, *names, patients="xyy") == "- te te"
    assert sides(tmp_path, *names, patients="xxx") == "- - te"


def test_a_folder_called_test_trains_only_if_it_is_the_root(tmp_path):
    for index in range(2):
        save_scan(tmp_path / "set" / "test" / "test_images" / f"{index}.nii", index)
    (tmp_path / "set" / "test.txt").write_text("0\n1")
    assert len(cohort_of(tmp_path / "set" / "test").training) == 1
    with pytest.raises(InputError, match="holds only a test set"):
        cohort_of(tmp_path / "set")


def test_a_run_that_began_on_test_cases_goes_on_without_them(tmp_path, capsys):
    root, run = tmp_path / "set", tmp_path / "run"
    for index in range(5):
        save_scan(root / f"s{index}" / "ct.nii", index)
    job = run, f"data.root={root}", "data.validation_fraction=0", *QUICK
    train(*job).require(0)
    (root / "meta.csv").write_text("id;split\ns0;train\ns1;train\ns2;val\ns3;test\ns4;test")
    resumed = train(*job, "train.steps=2").require(0, "Resuming", "3 training")
    assert resumed.output.count("has used 2 cases of the test set") == 1
    assert len(split_of(run)["training"]) == len(TrainedRun(run).cohort.training) == 5

    anew = cohort_of(root)
    assert [[case.name[:2] for case in side] for side in (anew.training, anew.validation)] == [
        ["s0", "s1"],
        ["s2"],
    ]
    assert "s3/ct.nii, s4/ct.nii: is in the test set" in capsys.readouterr().err
