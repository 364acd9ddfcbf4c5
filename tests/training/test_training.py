import functools
import json
import re
from itertools import groupby
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.support import runs
from tests.support.forked import train
from unet3d import VolumePipeline
from unet3d.data.formats.nifti import write_nifti
from unet3d.runtime.devices import choose_precision
from unet3d.runtime.errors import InputError
from unet3d.runtime.placement import Placement
from unet3d.structs import Batch, Volume
from unet3d.training.ema import ema_decay
from unet3d.training.schedule import LearningRate
from unet3d.training.step import stratified_quantiles


def test_two_ranks_one_batch_and_accumulation_reach_the_same_weights(tmp_path):
    train(tmp_path / "ranks", ranks=2).require(0)
    train(tmp_path / "batch", "train.batch_size=2").require(0)
    train(tmp_path / "accumulated", "train.accumulation=2").require(0)
    train(tmp_path / "half").require(0)

    def distance(name, other="batch"):
        first, second = (runs.tensors(tmp_path / each, "model") for each in (other, name))
        return max(np.abs(first[key] - second[key]).max() for key in first)

    assert distance("ranks", "accumulated") < 1e-7
    assert distance("ranks") < 5e-5  # Adam magnifies the rounding of a gradient that is nearly 0.
    assert distance("half") > 1e-3
    last = [runs.metrics(tmp_path / name)[-1] for name in ("ranks", "batch")]
    for key in ("loss", "val_loss", "grad_norm", "lr"):
        assert last[0][key] == pytest.approx(last[1][key], rel=1e-4)


def with_cores_to_spare():
    import unet3d.data.stream.loader

    unet3d.data.stream.loader.available_cores = lambda: 16


@pytest.mark.parametrize("override", ["hardware.workers=2", "hardware.gradient_checkpointing=true"])
def test_hardware_settings_change_no_bit(smoke_run, tmp_path, override):
    result = train(tmp_path, override, setup=with_cores_to_spare).require(0)
    assert ("2 data workers" in result.output) == ("workers" in override)
    assert runs.differences(tmp_path, smoke_run) == []


def test_the_run_folder_has_its_documented_parts(smoke_run):
    assert yaml.safe_load((smoke_run / "config.yaml").read_text())["data"]["shape"] == [6, 12, 16]
    lines = runs.metrics(smoke_run)
    assert [line["step"] for line in lines] == list(range(1, 11))
    logged = {"loss", "lr", "grad_norm", "volumes_per_second", "peak_memory_gib", "val_loss"}
    logged.add("val_error")
    assert all(lines[-1][key] > 0 for key in logged)
    events = EventAccumulator(str(smoke_run / "tensorboard")).Reload()
    assert set(events.Tags()["scalars"]) == logged
    assert events.Images("preview")[0].width > 400
    assert (smoke_run / "samples" / "step-00000010.png").exists()
    split = json.loads((smoke_run / "split.json").read_text())
    assert len({*split["training"], *split["validation"]}) == 12
    assert runs.status(smoke_run)["exit_status"] == 0
    modes = {path.stat().st_mode for path in smoke_run.rglob("*.safetensors")}
    assert modes == {(smoke_run / "config.yaml").stat().st_mode}


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_training_lowers_the_validation_loss(tmp_path, optimizer):
    overrides = ("train.steps=60", "train.validate_every=5", "train.lr=5e-3", "diffusion=clean")
    train(tmp_path, *overrides, f"train.optimizer={optimizer}").require(0, "PHANTOMS")
    losses = [line["val_loss"] for line in runs.metrics(tmp_path) if "val_loss" in line]
    assert losses[-1] < losses[0] / 3


def validation_is_best_at_step_4():
    from unet3d.training.validation import Validator

    Validator.validate = lambda validator: {"val_loss": abs(validator.heartbeat.step - 4) + 1.0}


def test_the_latest_checkpoints_and_the_best_are_kept(tmp_path):
    overrides = ("train.checkpoint_every=3", "train.validate_every=2", "train.keep_checkpoints=2")
    train(tmp_path, *overrides, setup=validation_is_best_at_step_4).require(0)
    assert [int(path.name[5:]) for path in runs.checkpoints(tmp_path)] == [4, 9, 10]


def test_epochs_and_rate_scaling_follow_the_global_batch(tmp_path):
    data = ("data.phantoms=10", "data.validation_fraction=0", "train.epochs=2")
    rate = ("train.lr_scaling=sqrt", "train.lr_schedule=constant", "train.batch_size=2")
    train(tmp_path, *data, *rate, ranks=2).require(0)
    assert [line["lr"] for line in runs.metrics(tmp_path)] == [1e-3, 2e-3, 2e-3, 2e-3, 2e-3]


def huge_loss_scale():
    from unet3d.config.build import training

    training.LossScale = functools.partial(training.LossScale, 2.0**24)


def test_fp16_backs_off_from_an_overflow_on_all_ranks(tmp_path):
    overrides = ("hardware.precision=fp16", "train.steps=16")
    train(tmp_path, *overrides, ranks=2, setup=huge_loss_scale).require(
        0, "loss scale is now lower"
    )
    skipped = sum("skipped" in line for line in runs.metrics(tmp_path))
    record = json.loads((runs.checkpoints(tmp_path)[-1] / "state.json").read_text())
    assert 0 < skipped < 14
    assert record["loss_scale"]["scale"] == 2.0 ** (24 - skipped)
    assert all(np.isfinite(value).all() for value in runs.tensors(tmp_path).values())


def test_wandb_gets_the_metrics_and_no_preview_that_follows_a_patient(tmp_path):
    env = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    train(tmp_path, "run.wandb_project=trial", "condition=mask", env=env).require(0)
    (log,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert b"grad_norm" in log.read_bytes()
    assert list(tmp_path.glob("samples/*.png"))
    assert not list(tmp_path.glob("wandb/**/*.png"))


def test_the_rate_warms_up_then_follows_a_cosine():
    rate = LearningRate(1e-4, warmup_steps=1000, total_steps=11_000, decay="cosine")
    assert [rate.at(step) for step in (1, 500, 1000, 1001, 6001)] == pytest.approx(
        [1e-7, 5e-5, 1e-4, 1e-4, 5e-5]
    )
    assert 0 < rate.at(11_000) < 1e-11


@pytest.mark.parametrize(("step", "moved"), [(1, 0.9), (91, 0.09), (10**6, 0.01)])
def test_the_average_warms_up_to_its_decay(step, moved):
    assert 1 - ema_decay(step, 0.99) == pytest.approx(moved)


@pytest.mark.parametrize(
    ("capabilities", "expected"),
    [([None], "fp32"), ([6], "fp32"), ([7, 7], "fp16"), ([8, 7], "fp16"), ([8, 9], "bf16")],
)
def test_precision_follows_the_oldest_card(capabilities, expected):
    assert choose_precision("auto", capabilities) == expected


def test_bf16_on_turing_is_refused():
    with pytest.raises(InputError, match=r"compute capability 7\.x"):
        choose_precision("bf16", [7])


def test_stratified_times_take_one_from_each_range_of_the_global_batch():
    settings = SimpleNamespace(
        seed=0, accumulation=2, stratified=True, placement=Placement(world_size=3)
    )
    batches = [Batch(None, (), (at, at + 1)) for at in range(40, 52, 2)]
    quantiles = torch.cat([stratified_quantiles(batch, 40, settings) for batch in batches])
    assert (12 * quantiles).long().tolist() == list(range(12))
    assert len((12 * quantiles).frac().unique()) == 12


@pytest.mark.slow
def test_an_augmentation_that_the_model_is_told_of_stays_out_of_its_samples(tmp_path):
    lopsided = np.full((4, 8, 8), -500, np.int16)
    lopsided[:, :, 4:] = 500
    write_nifti(tmp_path / "scan.nii", Volume(lopsided[None], np.eye(4)), "")
    options = (f"data.root={tmp_path / 'scan.nii'}", "data.shape=[4,8,8]", "data.check_hu=false")
    options += (
        "experiment=demo",
        "model=tiny",
        "model.block_out_channels=[16,16]",
        "train.steps=180",
    )
    train(tmp_path / "run", *options).require(0)
    samples = VolumePipeline.from_pretrained(tmp_path / "run" / "model").sample(24)
    assert not any(s.voxels[..., :4].mean() > s.voxels[..., 4:].mean() for s in samples)


def test_the_bar_says_what_is_running(tmp_path):
    output = train(tmp_path, "train.steps=1").require(0).output
    shown = [name for name, _ in groupby(re.findall(r"([A-Z][a-z ]+): +\d+%", output))]
    activities = [name for name in shown if name in ("Validating", "Saving", "Sampling previews")]
    assert (activities, shown[-1]) == (["Validating", "Saving", "Sampling previews"], "Training")


def report_threads():
    from unet3d.jobs.train import job
    from unet3d.runtime import devices

    devices.available_cores = lambda: 6
    job.train = lambda _: print(f"[{torch.get_num_threads()} threads]", flush=True)


@pytest.mark.parametrize(("ranks", "asked", "each"), [(1, "null", 1), (1, 2, 2), (2, 64, 3)])
def test_the_processes_of_a_machine_share_its_threads(tmp_path, ranks, asked, each):
    result = train(tmp_path, f"hardware.threads={asked}", ranks=ranks, setup=report_threads)
    result.require(0, f"[{each} threads]")
