import json
import subprocess
import sys
from dataclasses import replace

import pytest

from tests.support import runs
from tests.support.forked import SMOKE, command, train
from unet3d.checks.planner.advice import cheapest_overrides
from unet3d.checks.planner.plan import Planner
from unet3d.checks.planner.targets import CARDS, choose_target
from unet3d.cli.main import main
from unet3d.config.load import load_config
from unet3d.models.autoencoder import MonaiAutoencoder
from unet3d.runtime.memory import GIB

TITANS = replace(CARDS["titan-rtx"], processes=2)
SMALL = ["experiment=smoke", "data.shape=[32,128,128]", "model.block_out_channels=[32,512]"]


def plan(*overrides, target=TITANS):
    return Planner(target).plan(load_config(overrides))


def report_of(capsys, *words):
    """In this process, whose fake tensors remember the operations of earlier tests."""
    assert main(["plan", *words, "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_the_totals_add_up_a_cascades_parts(capsys):
    job = ("experiment=smoke", "cascade.factors=[[1,2,2]]", "cascade.steps=[5000]")
    job += ("data.phantoms=50", "train.epochs=100", "--gpu=titan-rtx", "--gpus=2")
    report = report_of(capsys, *job)
    totals, (base, stage) = report["totals"], report["totals"]["parts"]
    assert (base["steps"], base["epochs"], totals["steps"]) == (2250, 100, 7250)
    assert stage["hours"] > 5000 * report["estimated_step_seconds"] / 3600
    for key in ("hours", "sample_seconds", "run_bytes", "cache_bytes"):
        assert 0 < base[key] < totals[key] == pytest.approx(base[key] + stage[key])
    assert totals["timing"].startswith("estimated for 2 x titan-rtx")


def test_the_totals_foretell_a_runs_disk_use_and_keep_to_its_clock(capsys, smoke_run):
    totals = report_of(capsys, *SMOKE, "train.checkpoint_every=4")["totals"]
    written = sum(file.stat().st_size for file in smoke_run.rglob("*.safetensors"))
    assert totals["run_bytes"] == pytest.approx(written, rel=0.15)
    endless = report_of(capsys, *SMOKE, "train.steps=100000000", "train.minutes=60")["totals"]
    assert endless["hours"] == pytest.approx(1, abs=0.01)


def test_the_reference_job_is_lean():
    exact = ("experiment=prostate", "hardware.precision=fp32")
    plain, tuned = plan(*exact, "hardware.fused=false"), plan(*exact)
    assert plain.flops / 1e12 == pytest.approx(8.61, abs=0.01)
    assert plain.saved_activations / GIB == pytest.approx(12.51, abs=0.1)
    without_kernels = plan(*exact, target=replace(TITANS, kernels=False))
    assert tuned.saved_activations <= without_kernels.saved_activations <= 3.6 * GIB
    assert tuned.total_memory < without_kernels.total_memory - GIB
    assert tuned.flops < 0.9 * plain.flops


@pytest.mark.slow
def test_the_reference_job_fits_an_11_gb_card_in_fp16_with_checkpointing(capsys):
    words = ("experiment=prostate", "hardware.gradient_checkpointing=true", "--memory", "11GB")
    report = report_of(capsys, *words, "--gpus=2")
    assert (report["fits"], report["precision"], report["overrides"]) == (True, "fp16", [])
    assert report["communication_bytes_per_step"] == 2 * report["parameters"]


@pytest.mark.slow
def test_activations_and_work_follow_the_voxel_count():
    one, ten = (plan("model=small", f"data.shape=[{depth},64,64]") for depth in (32, 320))
    assert ten.memory["activations"] <= 10 * one.memory["activations"]
    assert ten.flops / one.flops == pytest.approx(10, rel=0.05)


def test_checkpointing_more_levels_saves_more_and_costs_more():
    on = "hardware.gradient_checkpointing=true"
    plans = [plan(*SMALL, *each) for each in ([], [on, "hardware.checkpoint_levels=1"], [on])]
    assert plans[0].saved_activations > plans[1].saved_activations > plans[2].saved_activations
    assert plans[0].flops < plans[1].flops < plans[2].flops


@pytest.mark.parametrize(
    ("start", "share", "expected"),
    [
        (["hardware.precision=fp32"], 0.9, {"hardware.precision"}),
        (["train.batch_size=4"], 0.6, {"train.batch_size", "train.accumulation"}),
        ([], 0.98, {"hardware.sharding"}),
    ],
)
def test_the_advice_is_the_cheapest_that_fits(start, share, expected):
    config = load_config([*SMALL, *start])
    planner = Planner(TITANS)
    planner.target = replace(TITANS, memory=planner.plan(config).total_memory * share)
    overrides = cheapest_overrides(config, planner)
    assert {each.partition("=")[0] for each in overrides} == expected
    assert planner.plan(load_config([*SMALL, *start, *overrides])).fits


@pytest.mark.slow
def test_the_last_resort_is_a_coarser_grid_with_the_same_field_of_view():
    start = ["experiment=smoke", "data.shape=[64,1024,1024]", "data.spacing=[1,0.5,0.5]"]
    planner = Planner(choose_target(None, 2, None))
    config = load_config([*start, *cheapest_overrides(load_config(start), planner)])
    assert planner.plan(config).fits
    assert config.data.shape[1] * config.data.spacing[1] == pytest.approx(512, abs=1)
    assert cheapest_overrides(config, Planner(choose_target(None, 0.5, None))) is None


@pytest.mark.slow
def test_the_plan_is_within_15_percent_of_a_real_runs_peak(tmp_path):
    job = [
        "model=small",
        "data.shape=[24,160,160]",
        "data.phantoms=2",
        "train.steps=2",
        "train.batch_size=2",
    ]
    # A forked child would miss the libraries' pages, and a direct one inherit this process's peak.
    quiet = ("train.preview_every=0", "train.validate_every=0", f"run.dir={tmp_path}")
    words = ["timeout", "300", sys.executable, "-m", "unet3d", "train", *SMOKE, *job, *quiet]
    subprocess.run(words, check=True)
    planned = plan("experiment=smoke", *job, target=replace(TITANS, capability=None, processes=1))
    measured = runs.metrics(tmp_path)[-1]["peak_memory_gib"]
    assert planned.total_memory / GIB == pytest.approx(measured, rel=0.15)


def test_training_refuses_a_job_that_cannot_fit_and_says_what_would(tmp_path):
    result = train(tmp_path, "train.batch_size=10000000")
    result.require(2, "add: train.batch_size=1 train.accumulation=10000000")


@pytest.mark.slow
def test_the_large_experiment_trains_and_samples_in_24_gb_with_its_autoencoder(capsys):
    words = ("experiment=large", "condition=mask", "--memory=24GB", "--gpus=2")
    report = report_of(capsys, *words)
    assert (report["fits"], report["autoencoder"]["fits"]) == (True, True)
    assert (
        4 * 128 * 512 * 512 + 4 * report["parameters"] < report["sampling_memory_bytes"] < 24 * GIB
    )


def test_patches_cost_what_the_patch_costs_but_sampling_follows_the_volume():
    planner, base = Planner(TITANS), ["experiment=smoke", "data.patch=[8,16,16]"]
    small, large = (load_config([*base, f"data.shape=[{depth},256,256]"]) for depth in (16, 512))
    assert planner.plan(small).flops == planner.plan(large).flops
    assert planner.sampling_memory(large, 0) > planner.sampling_memory(small, 0) + GIB
    assert planner.plan(large).total_memory > planner.plan(small).total_memory + GIB  # Previews.
    large.train.preview_every = small.train.preview_every = 0
    assert planner.plan(large).total_memory == planner.plan(small).total_memory


@pytest.mark.slow
def test_the_plan_counts_the_autoencoder_that_is_given(tmp_path):
    arguments = {
        "spatial_dims": 3,
        "channels": [32, 32],
        "num_res_blocks": 1,
        "attention_levels": [False] * 2,
    }
    MonaiAutoencoder(arguments).save_pretrained(tmp_path)
    job = ("experiment=smoke", "space=latent", "data.shape=[64,128,128]")
    command("plan", *job, f"space.autoencoder={tmp_path}", "--memory=1GB").require(
        0, "cannot be tiled"
    )
    narrow, wide = (
        plan(*job, f"autoencoder.widths=[{width},8]", "autoencoder.latent_channels=8")
        for width in (8, 256)
    )
    assert wide.memory["activations"] > narrow.memory["activations"] + 4 * 256 * 32 * 32 * 32


def test_wavelets_cut_the_reference_jobs_cost():
    plain = ("hardware.precision=fp32", "hardware.fused=false", "train.batch_size=1")
    found = plan("experiment=prostate-fast", *plain)
    assert found.flops / 1e12 == pytest.approx(3.57, abs=0.03)
    assert found.saved_activations / GIB == pytest.approx(3.06, abs=0.1)
