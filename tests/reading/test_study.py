"""Making a study: nothing but the voxels may give an answer away."""

import base64
import shutil

import numpy as np
import pytest

from tests.support.forked import command
from tests.support.runs import contents
from tests.support.studies import SHAPE, VOXELS, cases_of, volumes_in, write_sides
from unet3d.data.formats.nifti import read_nifti, write_nifti
from unet3d.data.phantom import draw_phantom
from unet3d.evaluation.reading.cues import cues_of, telling_cues
from unet3d.jobs.reading.sides import Sides, sides_as_sampled
from unet3d.jobs.reading.study import write_study
from unet3d.runtime.errors import InputError
from unet3d.structs import Geometry, Modality, Volume


def folders(study):
    return "--real", study.parent / "patients", "--synthetic", study.parent / "made"


def test_each_case_is_the_file_that_the_key_names(study):
    for case, shown in zip(cases_of(study), volumes_in(study / "reading.html"), strict=True):
        side = {"real": "patients", "synthetic": "made"}[case["truth"]]
        original = read_nifti(study.parent / side / case["name"]).voxels[0]
        assert np.array_equal(shown, original.clip(-1000, 1000))


def test_the_pages_bytes_apart_from_the_voxels_do_not_depend_on_the_key(study, tmp_path):
    _, real, _, synthetic = folders(study)
    swapped = "--real", synthetic, "--synthetic", real
    command("reading", *swapped, "--out", tmp_path).require(0, "it is patient data")
    assert cases_of(tmp_path) != cases_of(study)
    first, second = ((each / "reading.html").read_text("utf-8") for each in (study, tmp_path))
    assert VOXELS.sub("", first) == VOXELS.sub("", second)
    assert "secret" not in VOXELS.sub("", first)
    assert len({base64.b64decode(text)[:10] for text in VOXELS.findall(first + second)}) == 1


@pytest.mark.parametrize(
    ("change", "cue"),
    [
        (lambda volume: volume, None),
        (lambda volume: np.where(volume < -900, -1000, volume), "air that is perfectly flat"),
        (lambda volume: volume.clip(max=300), "The highest value"),
        (lambda volume: volume // 8 * 8, "step between the values"),
        (lambda volume: np.where(np.arange(48) < 20, -1000, volume), "empty slices"),
    ],
)
def test_a_trivial_cue_is_named(change, cue):
    volumes = [draw_phantom(5, at, SHAPE)[0].voxels[0].clip(-1000, 1000) for at in range(20)]
    real = [cues_of(each, Modality.CT) for each in volumes[:10]]
    found = telling_cues(real, [cues_of(change(each), Modality.CT) for each in volumes[10:]])
    assert any(cue in each for each in found) if cue else found == []


def test_the_command_warns_of_a_clipped_range(tmp_path):
    sides = write_sides(tmp_path, lambda voxels: voxels.clip(max=300))
    result = command("reading", *sides, "--out", tmp_path / "study")
    result.require(0, "Warning: The highest value gives the answer away")


def test_bad_requests_are_refused_and_a_key_is_never_replaced(study, tmp_path):
    before, sides = contents(study), folders(study)
    command("reading", *sides, "--out", study).require(2, "never replaced")
    command("reading", *sides, "--count", 3, "--out", tmp_path).require(2, "an even number")
    command("reading", *sides, "--count", 12, "--out", tmp_path).require(2, "give --count 10")
    same = "--real", sides[1], "--synthetic", sides[1]
    command("reading", *same, "--out", tmp_path).require(2, "are the same volume")
    command("reading", tmp_path, "--answers", "a.csv").require(2, "holds no key.json")
    assert (contents(study), contents(tmp_path)) == (before, {})


def test_no_sample_is_shown_twice(study, tmp_path, capsys):
    made = shutil.copytree(study.parent / "made", tmp_path / "made")
    first = read_nifti(made / "secret1.nii.gz")
    as_floats = Volume(first.voxels.astype(np.float32) + 0.6, first.affine)
    write_nifti(made / "secret3.nii.gz", as_floats, "")
    sides = sides_as_sampled(study.parent / "patients", made, None, "ct")
    with pytest.raises(InputError, match=r"5 and 4\. Add some, or give --count 8"):
        write_study(sides, 10, 0, tmp_path)
    write_study(sides, None, 0, tmp_path)
    assert "is the same volume as secret" in capsys.readouterr().err
    names = {case["name"] for case in cases_of(tmp_path)}
    assert (len(names), len(names & {"secret1.nii.gz", "secret3.nii.gz"})) == (8, 1)


def test_a_study_that_is_too_large_for_a_page_is_refused_before_any_work(tmp_path):
    scans = [pytest.fail] * 40
    sides = Sides(scans, scans, Geometry((26, 256, 256), (3, 1, 1), (-1000, 1000)))
    with pytest.raises(InputError, match="several studies of --count 58"):
        write_study(sides, 60, 0, tmp_path)


def test_with_a_run_the_real_scans_are_put_on_its_grid(smoke_run, study, tmp_path):
    words = "reading", *folders(study), "--run", smoke_run, "--out", tmp_path
    command(*words).require(0, "5 samples and 5 real scans")
    assert '"shape": [10, 32, 48]' not in (tmp_path / "reading.html").read_text("utf-8")
