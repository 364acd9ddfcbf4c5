"""To its user, a cascade is one run and one model."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from types import SimpleNamespace

import nibabel as nib
import numpy as np
import pytest
import torch
import torch.nn.functional as F
import yaml

from tests.cascade.conftest import SMALL
from tests.support import runs
from tests.support.forked import command, train
from unet3d import InputError, Volume, VolumePipeline
from unet3d.config.load import load_config
from unet3d.jobs.propose import sizing
from unet3d.jobs.propose.length import Costs
from unet3d.jobs.trained_run import TrainedRun
from unet3d.pipeline.inputs.prompt import Prompt

PARTS = ("stage-0", "stage-1", ".")


def voxels(path):
    return np.asarray(nib.load(path).dataobj)


def test_each_part_learns_the_block_means_of_the_next_ones_scans(joint):
    scans = [TrainedRun(joint / part).real_scans().training[0].load() for part in PARTS]
    for coarse, factors in zip(scans, [(2, 4, 4), (2, 2, 2)], strict=False):
        means = F.avg_pool3d(torch.from_numpy(scans[-1])[None].float(), factors)[0]
        np.testing.assert_allclose(coarse, means, atol=2)
    splits = [json.loads((joint / part / "split.json").read_text()) for part in PARTS]
    assert len({tuple(split["validation"]) for split in splits}) == 1


def test_samples_and_their_labels_are_on_the_final_grid(joint, scans, tmp_path):
    command("sample", joint, "--count=2", "--format=nnunet", "--out", tmp_path).require(0)
    real = nib.load(scans / "imagesTr" / "phantom_0000.nii.gz")
    written = [nib.load(path) for path in sorted(tmp_path.glob("*Tr/*"))]
    assert len(written) == 4
    for image in written:
        assert image.shape == real.shape
        assert image.header.get_zooms() == pytest.approx(real.header.get_zooms())

    alone = VolumePipeline.from_pretrained(joint)(seed=0, indices=[1])[0]
    assert not np.array_equal(*(each.get_fdata() for each in written[:2]))
    np.testing.assert_allclose(alone.voxels[0].T, written[1].get_fdata(), atol=1)


@pytest.mark.slow
def test_a_sample_follows_the_full_resolution_mask_in_bf16_too(scans, tmp_path):
    words = (*SMALL, "cascade.factors=[[2,2,2]]", f"data.root={scans}", "condition=mask")
    train(tmp_path / "run", *words, "hardware.precision=bf16").require(0)
    path = scans / "labelsTr" / "phantom_0000.nii.gz"
    given = ("--masks", path, "--precision=bf16", "--out", tmp_path / "out")
    command("sample", tmp_path / "run", *given).require(0)
    (labels,) = tmp_path.glob("out/labels/*.nii.gz")
    np.testing.assert_array_equal(voxels(labels), voxels(path))

    # The base model sees the odd voxels alone, so only the stage can notice this change.
    changed = voxels(path).copy()
    changed[::2, ::2, ::2] = 1
    nib.save(nib.Nifti1Image(changed, nib.load(path).affine), tmp_path / "changed.nii.gz")
    pipeline = VolumePipeline.from_pretrained(tmp_path / "run")
    first, second = (pipeline(mask=each)[0] for each in (path, tmp_path / "changed.nii.gz"))
    assert not np.array_equal(first.voxels, second.voxels)


@pytest.fixture(scope="module")
def plain(once, scans):
    def make(folder):
        brief = ("train.preview_every=0", "train.validate_every=0", "data.limit=3")
        train(folder, *SMALL, *brief, f"data.root={scans}", "data.spacing=[8,8,8]").require(0)

    return VolumePipeline.from_pretrained(once("plain cascade", make))


def coarse_scan(pipeline, factors, shape):
    spacing = np.multiply(pipeline.geometry.spacing, factors)[::-1]
    affine = np.diag([*spacing, 1.0])
    affine[:3, 3] = (5, -7, 11)
    hu = np.random.default_rng(0).uniform(-100, 100, (1, *shape))
    hu[..., 0] = -1000
    return Volume(hu.astype(np.float32), affine)


@pytest.mark.parametrize(("factors", "stages"), [((2, 4, 4), 2), ((2, 2, 2), 1)])
def test_a_source_enters_at_the_stage_that_fits_and_keeps_its_place(plain, factors, stages):
    source, steps = coarse_scan(plain, factors, (3, 5, 7)), []
    (sample,) = plain(source=source, on_step=lambda: steps.append(1))
    settings = plain.sampling_settings(0)
    placed = plain.prepare(Prompt({"source": source}), settings, 0)
    assert len(steps) == plain.step_count(settings, placed) == 2 * stages
    assert sample.shape == tuple(np.multiply((3, 5, 7), factors))
    assert sample.origin.voxels == "derived"
    corners = [each.affine @ [-0.5, -0.5, -0.5, 1] for each in (source, sample)]
    np.testing.assert_allclose(*corners, atol=1e-4)
    means = F.avg_pool3d(torch.from_numpy(sample.voxels).float(), factors).numpy()
    assert np.corrcoef(means.ravel(), source.voxels.ravel())[0, 1] > 0.9


def test_a_stage_is_told_where_a_sample_lies_but_not_where_a_source_does(plain):
    seen = []
    with plain.unet.register_forward_pre_hook(lambda _, given: seen.append(given[0][0, 3:6])):
        plain()
        plain(source=coarse_scan(plain, (2, 2, 2), (4, 8, 12)))
    assert seen[0][:, 0, 0, 0].tolist() == pytest.approx([-7 / 8, -15 / 16, -23 / 24])
    assert not seen[-1].any()


def test_what_a_cascade_cannot_do_is_refused_with_the_way_round(plain):
    fine = coarse_scan(plain, (1, 1, 1), (8, 16, 24))
    with pytest.raises(InputError, match="Give a coarser scan"):
        plain(source=fine)
    with pytest.raises(InputError, match="stage-0"):
        plain(scan=fine, strength=0.5)


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("data.shape=[8,18,24]", "use multiples of [2, 4, 4]"),
        ("cascade.steps=[1,2,3]", "one for each"),
        ("condition=inpaint", "generates whole scans"),
        ("cascade.factors=[2,2,2]", "cascade.factors"),
    ],
)
def test_a_config_that_cannot_work_is_refused_before_any_part_trains(override, words, tmp_path):
    train(tmp_path / "run", *SMALL, override).require(2, words)
    assert not (tmp_path / "run").exists()


def test_a_single_models_run_is_refused_before_a_base_is_trained_in_it(smoke_run, tmp_path):
    run = shutil.copytree(smoke_run, tmp_path / "run")
    before = runs.contents(run)
    train(run, *SMALL).require(2, "Cannot resume")
    assert runs.contents(run) == before


@pytest.mark.slow
def test_a_comparison_names_the_settings_of_the_base_model(joint, scans, tmp_path):
    other = shutil.copytree(joint, tmp_path / "other")
    train(other, *SMALL, f"data.root={scans}", "condition=joint", "train.steps=3").require(0)
    brief = ("--count=1", "--steps=1", "--shareable", "--out", tmp_path / "out")
    command("evaluate", joint, other, *brief).require(0)
    record = json.loads((tmp_path / "out" / "comparison-shareable.json").read_text())
    assert record["differing"] == {"train.steps": [2, 3]}


def test_a_cascade_that_is_stopped_in_its_base_and_in_a_stage_ends_with_the_same_bits(tmp_path):
    words = (*SMALL, "cascade.factors=[[2,2,2]]", "train.steps=3", "data.phantoms=6")
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    train(whole, *words, ranks=2).require(0)
    train(broken, *words, ranks=2, fault="term:1:2").require(5, f"run.dir={broken} to go on")
    assert runs.status(broken)["state"] == "preempted"
    assert not (broken / "checkpoints").exists()
    train(broken, *words, ranks=2, fault="term:0:8").require(5, "Part 2 of 2", "Step 3 is saved")
    train(broken, *words, ranks=2).require(0, "Resuming from step 3")
    for part in ("stage-0", "."):
        assert runs.differences(whole / part, broken / part) == []


def test_one_part_trains_for_longer_and_the_model_takes_it_up(joint, scans, tmp_path):
    run = shutil.copytree(joint, tmp_path / "moved")
    train(run, *SMALL, f"data.root={scans}", "condition=joint", "cascade.steps=[8,6]").require(0)
    assert [runs.last_step(run / part) for part in PARTS] == [2, 8, 6]
    steps = [each.config["step"] for each in VolumePipeline.from_pretrained(run).pipelines]
    assert steps == [2, 8, 6]


def test_a_new_stage_builds_on_a_trained_base_that_fits_it(joint, scans, tmp_path):
    words = (*SMALL, f"data.root={scans}", f"cascade.coarse={joint / 'stage-1'}")
    words += ("cascade.factors=[[2,2,2]]",)
    for key, value in {"data.window": "[-500,500]", "data.spacing": "[1,1,1]"}.items():
        train(tmp_path / key, *words, "condition=joint", f"{key}={value}").require(
            2, f"needs {key}"
        )
    train(tmp_path / "b", *words, "condition=joint").require(0, "Part 1 of 1")
    assert len(VolumePipeline.from_pretrained(tmp_path / "b").pipelines) == 3


def test_an_export_screens_both_ends_and_its_card_fine_tunes_every_part(joint, scans, tmp_path):
    model, tuned = tmp_path / "model", tmp_path / "tuned"
    command("export", joint, "--out", model, "--count=2", "--steps=1").require(0)
    card = (model / "README.md").read_text()
    assert re.search("a base model draws 4 . 4 . 6 voxels", card)
    assert "| cascade.factors | [[1, 2, 2], [2, 2, 2]] |" in card.replace("\\", "")
    assert re.search("of 2 samples", card)
    described = [*model.rglob("*.json"), *joint.glob("model/**/*.json")]
    assert str(joint) not in "".join(path.read_text() for path in described) + card

    line = re.search("^unet3d (train .*)", card, re.MULTILINE)[1]
    line = line.replace("=MODEL", f"={model}").replace("=DIR", f"={scans}")
    still = ("train.steps=1", "cascade.steps=[1]", "train.lr=1e-12", "cascade.lr=1e-12")
    words = (*shlex.split(line), *still, "train.preview_every=0", f"run.dir={tuned}")
    assert "must adapt" not in command(*words).require(0, "Part 3 of 3").output
    before, after = (VolumePipeline.from_pretrained(each).pipelines for each in (model, tuned))
    for old, new in zip(before, after, strict=True):
        torch.testing.assert_close(old.unet.state_dict(), new.unet.state_dict())
    shutil.rmtree(model)
    shutil.rmtree(tuned / "stage-0")
    resumed = load_config(list(words[1:]))
    assert resumed.cascade.factors == [[1, 2, 2], [2, 2, 2]]
    assert resumed.model.block_out_channels == TrainedRun(joint).recipe.model.block_out_channels


@pytest.mark.slow
def test_the_plan_covers_every_part_of_the_ready_experiment():
    words = ("experiment=cascade", "--gpu=titan-rtx", "--gpus=2", "--json")
    plan = json.loads(command("plan", *words).require(0).output.splitlines()[-1])
    assert (plan["fits"], len(plan["earlier_stages"])) == (True, 2)


def _nothing_is_timed():
    sizing.Trial = lambda *given: SimpleNamespace(step=0.1, costs=lambda: Costs(1, 0.1, 0.1))


@pytest.mark.parametrize(
    ("words", "is_cascade"),
    [
        (("--minutes=30",), True),
        (("--minutes=30", "--no-cascade"), False),
        (("--minutes=30", "condition=inpaint"), False),
        (("--minutes=5",), False),
    ],
)
def test_the_audit_chooses_a_cascade_where_it_wins(words, is_cascade, scans, tmp_path):
    files = ("--write-config", tmp_path / "mine.yaml", "--html", tmp_path / "audit.html")
    grid = "data.shape=[16,48,48]"
    command("audit", scans, grid, *words, *files, setup=_nothing_is_timed).require(0)
    config = load_config([f"experiment={tmp_path / 'mine.yaml'}"])
    assert (bool(config.cascade.factors), config.data.shape) == (is_cascade, [16, 48, 48])
    budget = int(words[0].removeprefix("--minutes="))
    assert 0.9 < (config.train.minutes + sum(config.cascade.minutes or ())) / budget <= 1


@pytest.mark.slow
@pytest.mark.parametrize("minutes", [0.5, 1.5])
def test_too_little_time_is_told_how_much_is_enough(minutes, scans, tmp_path):
    files = ("--write-config", tmp_path / "mine.yaml", "--html", tmp_path / "audit.html")
    words = ("audit", scans, "data.shape=[16,48,48]", "--cascade", *files)
    refused = command(*words, f"--minutes={minutes}", setup=_nothing_is_timed).require(2, "cascade")
    least = refused.output.partition("Give --minutes ")[2].split()[0]
    command(*words, f"--minutes={least}", setup=_nothing_is_timed).require(0)


def test_time_in_which_the_base_would_memorise_goes_to_the_stages(scans, tmp_path):
    files = ("--write-config", tmp_path / "mine.yaml", "--html", tmp_path / "audit.html")
    words = ("data.shape=[16,48,48]", "--hours=10")
    result = command("audit", scans, *words, *files, setup=_nothing_is_timed)
    result.require(0, "are 200 epochs", "The stages end early too")
    config = load_config([f"experiment={tmp_path / 'mine.yaml'}"])
    assert config.train.minutes < 15 < 580 < sum(config.cascade.minutes)
    assert config.cascade.minutes[-1] == pytest.approx(2 * config.cascade.minutes[0], rel=0.01)
    assert config.cascade.steps == [6000, 6000]


def test_the_audit_proposes_a_cascade_that_ends_at_the_scans_spacing(tmp_path):
    command("phantom", "--out", tmp_path / "scans", "--count=4", "--shape", 16, 48, 64).require(0)
    file, run = tmp_path / "mine.yaml", tmp_path / "run"
    words = ("--cascade", "--write-config", file, "--html", tmp_path / "audit.html")
    command("audit", tmp_path / "scans", *words).require(0, "Super-resolution by")
    assert yaml.safe_load(file.read_text())["cascade"]["factors"]
    brief = ("train.steps=1", "cascade.steps=[1]", "train.preview_every=0")
    brief += ("train.validate_every=0", "diffusion.autoguidance=1")
    command("train", f"experiment={file}", f"run.dir={run}", *brief).require(0)
    real = nib.load(tmp_path / "scans" / "imagesTr" / "phantom_0000.nii.gz")
    geometry = VolumePipeline.from_pretrained(run).geometry
    assert geometry.spacing[::-1] == pytest.approx(real.header.get_zooms(), rel=0.01)


def test_a_card_gets_stages_of_a_cards_size(scans, tmp_path):
    files = ("--write-config", tmp_path / "mine.yaml", "--html", tmp_path / "audit.html")
    words = ("--cascade", "--gpu=titan-rtx", "cascade.factors=[[2,2,2]]", "cascade.blocks=5")
    command("audit", scans, "data.shape=[16,48,48]", *words, *files).require(0)
    proposed = load_config([f"experiment={tmp_path / 'mine.yaml'}"]).cascade
    ready = load_config(["experiment=cascade"]).cascade
    assert (proposed.widths, proposed.batch_size) == (ready.widths, ready.batch_size)
    assert proposed.blocks == 5


def test_the_process_that_forks_the_parts_has_not_imported_diffusers():
    """That import can start CUDA, which a forked process then cannot use."""
    program = "import sys, unet3d.jobs.train.parts; sys.exit('diffusers' in sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)
