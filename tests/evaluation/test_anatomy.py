"""Generated label maps against real ones."""

import json

import numpy as np
import pytest

from tests.evaluation.test_command import evaluate
from tests.support.forked import command, train
from unet3d.data.formats.nifti import write_nifti
from unet3d.data.preparation.cache import Cache
from unet3d.data.preparation.preprocess import Preprocessing
from unet3d.evaluation.metrics.anatomy import AnatomyCheck, measure_cases, structures_in
from unet3d.evaluation.scans import RealScans
from unet3d.jobs.evaluate.folders import cohort_in
from unet3d.structs import Volume

LABELS, SPACING = {"background": 0, "gland": 2, "cord": 5, "nodes": 7}, (5, 2, 2)


def label_map(index=0):
    """A gland on the left and a cord in the middle. Every second case has nodes, in two pieces."""
    mask = np.zeros((10, 16, 20), np.uint16)
    mask[2:6, 2 : 6 + index % 2, 1:5], mask[:, 10:12, 9:11] = 2, 5
    mask[[1, 8], 14, 17] = 7 * (index % 2)
    return mask


def faults(mask):
    real = [structures_in(label_map(index), LABELS, SPACING) for index in range(8)]
    return AnatomyCheck(real).faults(structures_in(mask, LABELS, SPACING))


def test_a_structure_is_measured_in_millilitres_and_on_the_patients_side():
    found = structures_in(label_map(1), LABELS, SPACING)
    assert {name: tuple(vars(each).values()) for name, each in found.items()} == {
        "gland": (1.6, 1, -1),
        "cord": (0.8, 1, 0),
        "nodes": (0.04, 0.5, 1),
    }


@pytest.mark.parametrize(
    ("erased", "expected"),
    [
        (np.s_[:0], []),
        (np.s_[:, 14], []),
        (np.s_[:, :8], ["gland is missing"]),
        (np.s_[7], ["cord is in pieces"]),
        (np.s_[5:, 8:13], ["cord is too small"]),
    ],
)
def test_only_what_real_cases_nearly_always_show_is_asked(erased, expected):
    mask = label_map(1)
    mask[erased] = 0
    assert faults(mask) == expected


def test_a_mirrored_case_is_on_the_wrong_side():
    assert faults(label_map()[..., ::-1]) == ["gland is not on the left"]


def test_the_report_names_the_implausible_cases_of_any_folder(tmp_path):
    masks = {"real": map(label_map, range(8)), "made": [label_map(), label_map()[..., ::-1]]}
    rng = np.random.default_rng(0)
    for side, cases in masks.items():
        for index, mask in enumerate(cases):
            scan = (rng.normal(0, 50, mask.shape) - 1000 * (np.arange(20) > 16)).astype(np.int16)
            for folder, voxels in {"imagesTr": scan, "labelsTr": mask}.items():
                (path := tmp_path / side / folder).mkdir(parents=True, exist_ok=True)
                write_nifti(path / f"c{index}.nii", Volume(voxels[None], np.diag([2, 2, 5, 1])), "")
        named = {"<b>gland" if name == "gland" else name: value for name, value in LABELS.items()}
        (tmp_path / side / "dataset.json").write_text(json.dumps({"labels": named}))
    found = evaluate(tmp_path, "--real", tmp_path / "real", "--synthetic", tmp_path / "made")
    assert found["anatomy"]["faults"] == {"c1.nii": ["<b>gland is not on the left"]}
    assert found["anatomy"]["labels"]["<b>gland"]["synthetic"]["on_its_side"] == 0.5
    page = (tmp_path / "evaluation.html").read_text(encoding="utf-8")
    assert "1 of 2 label maps are plausible, as are 8 of 8" in page
    assert "<b>" not in page


def test_scans_that_were_resized_from_different_spacings_keep_their_own_volumes(tmp_path):
    rng, widths = np.random.default_rng(0), (1, 1, 1, 3, 3)
    for index, width in enumerate(widths):
        mask = label_map().repeat(2, axis=2)
        scan = (rng.normal(0, 50, mask.shape) - 1000 * (np.arange(40) > 32)).astype(np.int16)
        for folder, voxels in {"imagesTr": scan, "labelsTr": mask}.items():
            (path := tmp_path / "real" / folder).mkdir(parents=True, exist_ok=True)
            volume = Volume(voxels[None], np.diag([width, 2, 5, 1]))
            write_nifti(path / f"c{index}.nii", volume, "")
    (tmp_path / "real" / "dataset.json").write_text(json.dumps({"labels": LABELS}))
    settings = Preprocessing(shape=(10, 16, 20), window=(-1000, 1000))
    cohort = cohort_in(tmp_path / "real", None, settings, Cache(tmp_path / "cache"))
    found = measure_cases(RealScans.of(cohort, settings).training, LABELS)
    sizes = [found[f"c{index}.nii"]["gland"].millilitres for index in range(len(widths))]
    assert sizes == pytest.approx([1.28 * width for width in widths])


def test_sampling_drops_implausible_cases_and_records_why(smoke_run, tmp_path):
    run, out = tmp_path / "run", tmp_path / "out"
    train(run, "condition=joint", "train.steps=1").require(0)
    for _ in range(2):
        result = command("sample", run, "--count=2", "--drop-implausible", "--out", out)
        result.require(0, "2 were withheld for implausible labels")
    assert "2 were already done" in result.output
    assert json.loads((out / "records" / "sample_0_0000.json").read_text())["faults"]
    assert not list(out.rglob("*.nii.gz"))
    command("sample", run, "--count=2", "--out", out).require(0, "2 volumes")
    command("sample", smoke_run, "--drop-implausible", "--out", out).require(2, "mask or joint")
