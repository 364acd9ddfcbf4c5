import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from tests.support import runs
from tests.support.forked import command, train
from unet3d import VolumePipeline
from unet3d.diffusion.conditions.base import Conditioner, Conditioning
from unet3d.diffusion.denoiser import Denoiser
from unet3d.diffusion.guidance import GuidedNetwork
from unet3d.diffusion.process import Objective
from unet3d.diffusion.schedules import make_scheduler
from unet3d.diffusion.spaces.base import Space
from unet3d.jobs.trained_run import TrainedRun
from unet3d.runtime.errors import InputError

GUIDED = ("diffusion.autoguidance=3", "train.steps=6", "train.checkpoint_every=1")
GUIDED += ("train.keep_checkpoints=9", "train.lr=0.01")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("guided") / "run"
    train(folder, *GUIDED).require(0)
    return folder


def holds(network, run, step):
    weights = load_file(run / f"checkpoints/step-{step:08d}/ema.safetensors")
    return all(torch.equal(weights[name], own) for name, own in network.state_dict().items())


def test_the_prediction_moves_away_from_the_guide_s():
    def constant(value):
        return lambda noisy, *_: SimpleNamespace(sample=torch.full_like(noisy, value))

    denoiser = Denoiser(Space(), Objective(make_scheduler(10, "cosine", "v")), Conditioner())
    guided = GuidedNetwork(denoiser, constant(5.0), guide=constant(4.0), autoguidance=2.5)
    assert guided(torch.zeros(1, 1, 1, 1, 1), torch.tensor(3), Conditioning()).item() == 6.5


def test_the_guide_is_the_model_of_half_the_run_and_a_checkpoint_has_its_own(run):
    assert holds(VolumePipeline.from_pretrained(run).guide, run, 3)
    assert holds(TrainedRun(run, "5").pipeline().guide, run, 3)
    early = TrainedRun(run, "2").pipeline()
    assert early.guide is None
    assert early.sampling_settings(0).autoguidance == 1


def test_it_is_the_default_and_a_weight_of_one_gives_the_unguided_sample(run):
    pipeline = VolumePipeline.from_pretrained(run)
    default, asked, off = (pipeline(autoguidance=weight)[0].voxels for weight in (None, 3, 1))
    pipeline.guide = None
    assert np.array_equal(default, asked)
    assert np.array_equal(off, pipeline()[0].voxels)
    assert not np.array_equal(default, off)
    with pytest.raises(InputError, match="second half of a run"):
        pipeline(autoguidance=2)


def test_a_resumed_run_keeps_its_guide(run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run")
    for folder in (*runs.checkpoints(copy)[4:], copy / "model"):
        shutil.rmtree(folder)
    train(copy, *GUIDED).require(0, "Resuming from step 4")
    assert runs.differences(run, copy) == []


@pytest.mark.parametrize(
    ("first", "then", "guide"),
    [
        (("diffusion.autoguidance=1",), ("train.steps=8",), 4),  # Turned on late.
        (("diffusion.autoguidance=1",), (), 3),  # Turned on when the run is over.
        (("train.steps=20",), ("train.steps=8",), 4),  # Shortened.
    ],
)
def test_a_run_that_resumes_past_halfway_gets_a_guide(tmp_path, first, then, guide):
    train(tmp_path, *GUIDED, *first, fault="term:0:5")
    assert json.loads((tmp_path / "model/model_index.json").read_text())["autoguidance"] == 1
    train(tmp_path, *GUIDED, *then).require(0, f"step {guide} is the guide")
    pipeline = VolumePipeline.from_pretrained(tmp_path)
    assert holds(pipeline.guide, tmp_path, guide)
    assert pipeline.config["autoguidance"] == pipeline.sampling_settings(0).autoguidance == 3


def test_an_export_without_a_guide_does_not_claim_autoguidance(tmp_path):
    once = ("train.steps=2", "train.checkpoint_every=2")
    train(tmp_path, *once).require(0)
    train(tmp_path, *once, "diffusion.autoguidance=2").require(0, "The model samples without it")
    assert VolumePipeline.from_pretrained(tmp_path).config["autoguidance"] == 1


@pytest.mark.slow
def test_sharded_ranks_keep_a_whole_guide(tmp_path):
    train(tmp_path, *GUIDED, "hardware.sharding=full", ranks=2).require(0)
    assert holds(VolumePipeline.from_pretrained(tmp_path).guide, tmp_path, 3)


def test_samples_with_another_weight_are_not_taken_for_done(run, tmp_path):
    sample = ("sample", run, "--count", 1, "--out", tmp_path)
    command(*sample).require(0)
    (record,) = tmp_path.glob("*/sample_*.json")
    assert json.loads(record.read_text())["request"]["autoguidance"] == 3
    command(*sample, "--autoguidance", 1).require(2, "another autoguidance")
