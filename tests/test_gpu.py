"""What only a CUDA card can show."""

import json
import subprocess
import sys
import warnings

import pytest
import torch

from tests.models.test_fused import model_of
from tests.sampling.test_generation import guided
from tests.support import runs
from tests.support.launched import ACCELERATE, Job, accelerate_launch
from tests.support.paths import CHECKOUT
from unet3d.config import build
from unet3d.config.load import load_config
from unet3d.models.kernels import switch
from unet3d.runtime.memory import GIB
from unet3d.runtime.placement import Placement
from unet3d.training.step_result import agree

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA card")
ONE_CARD = (*ACCELERATE, "--num_processes", 1)


def train(run, *overrides, launcher=ONE_CARD):
    with Job(launcher, "hardware.device=cuda", f"run.dir={run}", *overrides) as job:
        assert job.finish(seconds=1800) == 0
        return runs.metrics(run), job.output


def test_fp16_with_loss_scaling_learns_as_fp32_does(tmp_path):
    losses = [
        train(tmp_path / each, "train.steps=100", f"hardware.precision={each}")[0][-1]["val_loss"]
        for each in ("fp16", "fp32")
    ]
    assert losses[0] == pytest.approx(losses[1], rel=0.15)


def test_the_fused_layers_match_the_plain_ones_in_less_memory():
    model, noisy, results = model_of().cuda(), torch.randn(1, 1, 33, 96, 96, device="cuda"), []
    for fused in (False, True):
        model.set_fused(fused)
        before = torch.cuda.memory_allocated()
        with torch.autocast("cuda", torch.float16):
            output = model(noisy, 500).sample
        held = torch.cuda.memory_allocated() - before
        (gradient,) = torch.autograd.grad(output.float().square().sum(), model.norm_out.weight)
        results.append((held, output.detach(), gradient))
        del output  # Or its graph would count against the next pass.
    plain, fused = results
    assert 0 < fused[0] < plain[0] / 2
    torch.testing.assert_close(fused[1:], plain[1:], rtol=0.05, atol=0.05)


def test_only_the_agreement_waits_for_the_card():
    model, noisy = model_of().cuda(), torch.randn(1, 1, 9, 32, 32, device="cuda")
    timesteps = torch.tensor([5], device="cuda")
    model(noisy, timesteps)  # The first pass checks the kernels.
    with warnings.catch_warnings(record=True) as waits:
        torch.cuda.set_sync_debug_mode("warn")
        warnings.simplefilter("always")
        loss = model(noisy, timesteps).sample.square().mean()
        loss.backward()
        norm = torch.nn.utils.get_total_norm([each.grad for each in model.parameters()])
        agree(loss.detach().view(1, 1), [{}], norm, max, 0, Placement())
        torch.cuda.set_sync_debug_mode("default")
    assert sum("called a synchronizing" in str(each.message) for each in waits) == 1


def test_sampling_waits_as_often_for_many_steps_as_for_few():
    pipeline, counts = guided().to("cuda"), []
    for steps in (2, 2, 12):
        with warnings.catch_warnings(record=True) as waits, torch.autocast("cuda", torch.float16):
            torch.cuda.set_sync_debug_mode("warn")
            warnings.simplefilter("always")
            pipeline.sample(steps=steps, category="venous")
            torch.cuda.set_sync_debug_mode("default")
        counts.append(sum("called a synchronizing" in str(each.message) for each in waits))
    assert 0 < counts[2] == counts[1]


def test_the_reference_model_at_full_size_is_the_same_on_the_kernels():
    model = build.blueprint(load_config(["experiment=prostate"])).network().cuda()
    noisy, found = torch.randn(1, 1, 26, 256, 256, device="cuda"), []
    for wanted in (True, False):
        assert switch.settle(noisy.device, [torch.float16], wanted) == wanted
        with torch.autocast("cuda", torch.float16):
            output = model(noisy, 500).sample.float()
        gradients = torch.autograd.grad(1024 * output.square().mean(), list(model.parameters()))
        found.append([output.detach(), torch.cat([each.flatten() for each in gradients])])
    switch.settle(noisy.device, [torch.float16])
    for ours, without in zip(*found, strict=True):
        assert (ours - without).norm() < 0.02 * without.norm()


def test_a_compiled_run_matches_an_eager_one(tmp_path):
    eager, _ = train(tmp_path / "eager")
    compiled, output = train(tmp_path / "compiled", "hardware.compile=true")
    assert "goes on without it" not in output
    assert compiled[-1]["val_loss"] == pytest.approx(eager[-1]["val_loss"], rel=0.02)


@pytest.mark.parametrize(
    "override",
    ["hardware.precision=fp32", "hardware.precision=fp16", "hardware.gradient_checkpointing=true"],
)
def test_the_plan_is_within_15_percent_of_the_cards_peak(tmp_path, override):
    job = ["model=reference", "data.shape=[26,256,256]", "train.steps=30", override]
    words = [sys.executable, "-m", "unet3d", "plan", "experiment=smoke", *job, "--json"]
    memory = json.loads(subprocess.check_output([*words, "--gpus=1"], cwd=CHECKOUT))["memory_bytes"]
    tensors = (sum(memory.values()) - memory["runtime"]) / GIB
    assert tensors == pytest.approx(train(tmp_path, *job)[0][-1]["peak_memory_gib"], rel=0.15)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA cards")
@pytest.mark.parametrize("sharding", ["none", "optimizer", "full"])
def test_two_cards_pass_the_preflight_and_train(tmp_path, sharding):
    lines, output = train(tmp_path, f"hardware.sharding={sharding}", launcher=accelerate_launch())
    assert ", tested" in output
    assert lines[-1]["samples"] == 20


@pytest.mark.parametrize("condition", ["mask", "joint", "inpaint"])
@pytest.mark.parametrize("route", ["latent", "patches"])
def test_each_route_trains_with_muon_in_fp16_and_is_evaluated(tmp_path, route, condition):
    common = ("hardware.precision=fp16", "train.optimizer=muon", "condition.regions=both")
    chosen = ("space=wavelet", "data.patch=[4,8,8]")
    if route == "latent":
        train(tmp_path / "autoencoder", *common, "train.part=autoencoder")
        chosen = ("space=latent", f"space.autoencoder={tmp_path / 'autoencoder'}", "space.tile=2")
    lines, _ = train(tmp_path / "run", *common, *chosen, f"condition={condition}")
    assert lines[-1]["val_loss"] > 0
    words = [sys.executable, "-m", "unet3d", "evaluate", tmp_path / "run", "--count=4", "--json"]
    assert json.loads(subprocess.check_output(words, cwd=CHECKOUT))["score"] > 0
