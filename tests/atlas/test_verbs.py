import math
import shutil

import nibabel as nib
import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from tests.atlas.conftest import SHAPE
from tests.support import pretend_card
from tests.support.forked import command
from tests.support.runs import metrics
from unet3d import AtlasPipeline, InputError, VolumePipeline
from unet3d.config.load import load_config
from unet3d.data.formats.nifti import read_nifti
from unet3d.evaluation.scans import Scan
from unet3d.evaluation.utility.segmenter import dice
from unet3d.jobs.screening import screen_of
from unet3d.jobs.trained_run import TrainedRun
from unet3d.kinds.atlas import fitting
from unet3d.kinds.atlas.proposal import is_measurement
from unet3d.kinds.atlas.warps import Warps, identity, look_up

BONE, BLADDER = 3, 5


@pytest.fixture(scope="module")
def pipeline(run):
    return VolumePipeline.from_pretrained(run)


def millilitres(sample, label):
    return (sample.labels == label).sum() * abs(np.linalg.det(sample.affine)) / 1000


def weights(run):
    return load_file(run / "model" / "unet" / "diffusion_pytorch_model.safetensors")


def test_samples_differ_and_their_labels_fit_their_voxels(pipeline):
    assert isinstance(pipeline, AtlasPipeline)
    samples = pipeline(3)
    for sample in samples:
        assert sample.voxels.shape == (1, *SHAPE) and sample.origin.may_be_shown
        assert set(np.unique(sample.labels)) == {0, BONE, BLADDER}
        bone, bladder = (np.median(sample.voxels[sample.labels == n]) for n in (BONE, BLADDER))
        assert bone > bladder + 100
    assert not np.array_equal(samples[0].labels, samples[1].labels)
    assert np.array_equal(pipeline([1])[0].labels, samples[1].labels)


def test_a_volume_is_steered_and_the_rest_of_the_patient_stays(pipeline):
    name = pipeline.atlas.structure_names[2]
    wanted = np.interp((0.25, 0.75), (0, 1), pipeline.atlas.ranges[name])
    small, large = (pipeline(inputs={name: each})[0] for each in wanted)
    assert [millilitres(each, BLADDER) for each in (small, large)] == pytest.approx(
        wanted, rel=0.08
    )
    other = pipeline([1], inputs={name: wanted[0]})[0]
    changed, between = (
        ((e.labels == BONE) != (small.labels == BONE)).sum() for e in (large, other)
    )
    assert changed < between / 2


def test_a_manifests_number_is_steered(pipeline):
    young, old = (pipeline(inputs={"Age": age})[0] for age in pipeline.atlas.ranges["age"])
    assert (old.voxels > -500).mean() > 1.1 * (young.voxels > -500).mean()


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"age": 5}, r"age is 5, which no training scan is near\. Ask for \d+.* to \d+"),
        ({"body": "1 ml"}, r"Ask for .* ml\."),
        ({"liver": 5}, "knows only body"),
        ({"age": "old"}, "plain number"),
    ],
)
def test_a_value_that_the_cohort_lacks_is_refused(pipeline, inputs, message):
    with pytest.raises(InputError, match=message):
        pipeline(inputs=inputs)


def test_a_shape_is_fitted_to_a_mask(pipeline, cohort):
    path = cohort.parent / "labelsTr" / "phantom_0013.nii.gz"
    fitted, free = pipeline(mask=path)[0], pipeline()[0]
    given = np.asarray(nib.load(path).dataobj).T[None] == BONE
    assert np.array_equal(fitted.labels == BONE, given) and fitted.origin.follows_patient
    assert fitted.voxels[given].mean() > free.voxels[given].mean() + 20


def test_an_export_holds_fewer_modes_than_patients_and_nothing_of_a_case(run, tmp_path, pipeline):
    command("export", run, "--no-evaluation", "--out", tmp_path / "model").require(0)
    files = [path for path in (tmp_path / "model").rglob("*") if path.is_file()]
    assert not any(b"phantom_00" in path.read_bytes() for path in files)
    exported = VolumePipeline.from_pretrained(tmp_path / "model")
    assert len(exported.atlas.shapes) <= 12 and len(exported.atlas.appearances) <= 2
    assert np.array_equal(exported()[0].voxels, pipeline()[0].voxels)
    assert "atlas" in (tmp_path / "model" / "README.md").read_text()


def test_samples_are_screened_written_and_evaluated(run, tmp_path):
    out = tmp_path / "Dataset001_Made"
    command("sample", run, "--count=2", "--format=nnunet", "--out", out).require(0)
    assert len(list(out.glob("labelsTr/*"))) == 2
    command("sample", run, "--count=1", "--format=dicom", "--out", tmp_path / "dicom").require(0)
    assert len(list(tmp_path.glob("dicom/labels/*.dcm"))) == 2
    command("evaluate", run, "--count=2", "--extractor=none", "--out", tmp_path).require(0)


def stop_after_two_rounds():
    descend, calls = fitting.descend, []

    def stopping(*arguments, **options):
        calls.append(None)
        if len(calls) > 2:
            raise InputError("Stopped.")
        return descend(*arguments, **options)

    fitting.descend = stopping


def test_a_fit_that_is_stopped_resumes_and_two_ranks_train_the_same(run, train_atlas, tmp_path):
    train_atlas(tmp_path / "run", setup=stop_after_two_rounds).require(2, "Stopped")
    train_atlas(tmp_path / "run", "train.batch_size=2", ranks=2).require(0, "2/2")
    atlases = [(each / "model" / "atlas.safetensors") for each in (run, tmp_path / "run")]
    torch.testing.assert_close(*map(load_file, atlases), rtol=0, atol=0)
    torch.testing.assert_close(weights(run), weights(tmp_path / "run"), rtol=0, atol=5e-3)


def test_a_resumed_run_keeps_its_atlas_and_refits_a_damaged_one(run, train_atlas, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run")
    assert "template" not in train_atlas(copy, "train.steps=5").require(0, "Resuming").output
    next(copy.glob("fit/*/atlas.safetensors")).write_bytes(b"damaged")
    train_atlas(copy, "train.steps=6").require(0, "Resuming")
    atlases = [(each / "model" / "atlas.safetensors") for each in (run, copy)]
    torch.testing.assert_close(*map(load_file, atlases), rtol=0, atol=0)


def test_too_few_patients_are_refused(train_atlas, tmp_path):
    train_atlas(tmp_path / "run", "data.limit=9").require(2, "9 training patients", "needs 10")


STAGE = ("cascade.factors=[[1,2,2]]", "cascade.steps=[1]", "cascade.sampling_steps=1")
STAGE += ("cascade.widths=[2,2]", "cascade.blocks=1", "cascade.batch_size=1", "train.steps=1")


def test_a_stage_follows_an_atlas_on_a_coarser_grid(train_atlas, tmp_path):
    train_atlas(tmp_path / "run", *STAGE).require(0)
    cascade = VolumePipeline.from_pretrained(tmp_path / "run")
    atlas = cascade.coarse.atlas
    wanted = np.mean(atlas.ranges[atlas.structure_names[2]])
    sample = cascade(inputs={atlas.structure_names[2]: wanted})[0]
    assert atlas.domain.shape == (10, 12, 16) and sample.labels.shape == (1, *SHAPE)
    assert millilitres(sample, BLADDER) == pytest.approx(wanted, rel=0.3)


@pytest.mark.slow
def test_an_atlas_keeps_to_one_device(train_atlas, tmp_path):
    small = ("train.steps=1", "data.shape=[6,12,12]")
    train_atlas(tmp_path / "run", *small, setup=pretend_card.insert).require(0, pretend_card.IN_USE)
    words = ("sample", tmp_path / "run", "--count=1", "--out", tmp_path / "out")
    body = np.mean(VolumePipeline.from_pretrained(tmp_path / "run").atlas.ranges["body"])
    command(*words, f"--input=body={body}", setup=pretend_card.insert).require(0)


def audit(root, folder, *words):
    files = ("--html", folder / "audit.html", "--write-config", folder / "mine.yaml")
    result = command("audit", root, *files, "--overwrite", *words).require(0)
    return result.output, load_config([f"experiment={folder / 'mine.yaml'}"])


def test_the_audit_chooses_an_atlas_says_why_and_names_a_scan_that_is_upside_down(cohort, tmp_path):
    root = shutil.copytree(cohort.parent, tmp_path / "scans")
    path = root / "imagesTr" / "phantom_0004.nii.gz"
    image = nib.load(path)
    nib.save(nib.Nifti1Image(np.asarray(image.dataobj)[:, ::-1, ::-1], image.affine), path)
    said, config = audit(root / cohort.name, tmp_path)
    assert "share one anatomy" in said and said.count("[poor-fit]") == 1
    assert config.atlas.enabled and config.condition.name == "joint"
    assert config.atlas.numbers == ["age"] and not config.cascade.factors
    page = (tmp_path / "audit.html").read_text()
    assert "The template" in page and "badly: imagesTr/phantom_0004.nii.gz." in page
    assert not audit(root / cohort.name, tmp_path, "--no-atlas")[1].atlas.enabled


def test_scans_that_share_no_anatomy_get_an_atlas_only_on_request(tmp_path):
    rng, grid = np.random.default_rng(0), np.indices((16, 16, 16)).transpose(1, 2, 3, 0)
    (tmp_path / "scans").mkdir()
    for at in range(14):
        voxels = np.full(grid.shape[:3], -1000, np.int16)
        for value in (40, -100, 40, 700, 40, -100, 700, 40):
            voxels[np.linalg.norm(grid - rng.uniform(0, 16, 3), axis=-1) < 4.5] = value
        nib.save(nib.Nifti1Image(voxels, np.diag([4, 4, 4, 1])), tmp_path / f"scans/{at}.nii")
    said, config = audit(tmp_path / "scans", tmp_path)
    assert "No atlas: The scans share no anatomy" in said and not config.atlas.enabled
    assert audit(tmp_path / "scans", tmp_path, "--atlas")[1].atlas.enabled


def test_large_scans_get_a_coarser_atlas_and_stages_for_a_card(cohort, tmp_path):
    card = ("--gpu=titan-rtx", "--gpus=2", "--hours=2", "--atlas", "data.shape=[12,128,128]")
    _, config = audit(cohort.parent, tmp_path, *card)
    assert config.atlas.enabled and [math.prod(each) for each in config.cascade.factors] == [2]
    assert (
        config.model.options["widths"] == load_config(["experiment=atlas"]).model.options["widths"]
    )
    assert config.train.minutes + sum(config.cascade.minutes) <= 120


@pytest.mark.parametrize(
    ("heading", "values", "expected"),
    [
        ("Age (years)", [61, 48, 73], True),
        ("BMI", [21.5, 30.2, 26], True),
        ("CaseID", [14, 3, 99], False),
        ("Record no.", [14, 3, 99], False),
        ("Year of birth", [55, 61, 48], False),
        ("admitted", [20190304, 20200101, 20180512], False),
        ("row", [1, 2, 3], False),
        ("kvp", [120, 120, 120], False),
    ],
)
def test_no_number_that_names_a_patient_is_steered(heading, values, expected):
    assert is_measurement(heading, list(map(float, values))) == expected


def test_labels_are_carried_to_an_unseen_scan_by_registration(pipeline, cohort):
    scan, truth = (
        read_nifti(cohort.parent / part / "phantom_0013.nii.gz")
        for part in ("imagesTr", "labelsTr")
    )
    truth = truth.voxels[0] * np.isin(truth.voxels[0], (BONE, BLADDER))
    assert (
        dice(pipeline.transferred_labels(scan), truth) > dice(pipeline()[0].labels[0], truth) + 10
    )


def test_the_model_is_the_latest_checkpoint_that_does_not_copy(run, train_atlas, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run")
    watched = ("train.steps=6", "train.validate_every=1", "train.preview_steps=1")
    train_atlas(copy, *watched).require(0, "samples of step 6 do not copy")
    scored = [line for line in metrics(copy) if "score" in line]
    assert len(scored) == 2 and not any("distance" in line for line in scored)


def test_the_screen_allows_for_the_template_and_still_finds_a_warped_patient(run, pipeline):
    screen = screen_of(TrainedRun(run), pipeline, pipeline.sampling_settings(0), "fp32")
    assert sum(screen.match(Scan.of_sample("", each)).flagged for each in pipeline(6)) <= 1
    patient, atlas = screen.real.training[3], pipeline.atlas
    bend = Warps(torch.zeros(1, 3, 4), atlas.draw(torch.Generator().manual_seed(0)).bend[None])
    moved = atlas.domain.points(bend) - atlas.domain.points(
        bend._replace(velocity=0 * bend.velocity)
    )
    voxels = torch.from_numpy(patient.load()).float()[None, None]
    warped = look_up(voxels, identity(SHAPE, voxels.device) + moved)[0, 0].numpy()
    match = screen.match(Scan.held("", warped))
    assert match.flagged and match.nearest == patient.name
