"""The Triton kernels against the plain layers: on a card if there is one, else interpreted."""

import json
import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

from benchmarks.work import Work, count_pass
from tests.models.test_fused import dynamo  # noqa: F401 - a fixture
from tests.support.interpreter import DEVICE, ENVIRONMENT
from tests.support.paths import CHECKOUT
from unet3d import UNet3DModel
from unet3d.checks.planner.counting import peak_of
from unet3d.diffusion.spaces.latent import LatentSpace
from unet3d.models.autoencoder import Autoencoder3D
from unet3d.models.inference import cast_once
from unet3d.models.kernels import check, group_norm, group_norm_backward, ops, switch
from unet3d.models.kernels.convolutions import channels_last
from unet3d.models.layers import ResnetBlock
from unet3d.runtime.devices import DTYPES, autocast
from unet3d.training.compilation import compile_blocks

TOLERANCES = {"fp32": 2e-5, "fp16": 5e-3, "bf16": 5e-2}


@pytest.fixture(autouse=True)
def kernels_on(monkeypatch):
    for name, value in ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(switch, "_verdicts", {(DEVICE, each): True for each in DTYPES.values()})
    torch.manual_seed(0)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False, deterministic=True):
        yield


def randomised(module):
    """Norms start at gain 1 and some layers at 0, which hides mistakes."""
    for parameter in module.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    return module.to(DEVICE)


def volumes(*shape):
    return (torch.randn(shape) + 1).to(DEVICE).requires_grad_()


def results(forward, leaves, precision="fp32"):
    with autocast(DEVICE, precision):
        output = forward().float()
    upstream = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).to(DEVICE)
    return [output, *torch.autograd.grad(output, leaves, upstream)]


def assert_close(found, expected, tolerance):
    """Each by its own norm, but for gradients that are zero in exact arithmetic."""
    floor = 1e-2 * max(each.norm() for each in expected)
    for at, (value, truth) in enumerate(zip(found, expected, strict=True)):
        assert (value - truth).norm() <= tolerance * max(truth.norm(), floor), at


def launches(work):
    return sum(count for name, count in work.calls.items() if name.startswith("unet3d."))


def small_unet(**changes):
    arguments = {"block_out_channels": (4, 6), "norm_num_groups": 1, "layers_per_block": 1}
    blocks = {"down_block_types": ["DownBlock3D"] * 2, "up_block_types": ["UpBlock3D"] * 2}
    return randomised(UNet3DModel(**arguments | blocks | changes))


@pytest.mark.parametrize(
    ("widths", "out", "groups", "shape", "precision"),
    [
        ((6,), 6, 3, (2, 3, 5, 7), "fp32"),
        ((5, 7), 9, 3, (2, 3, 5, 7), "fp32"),  # A group straddles the parts.
        ((40, 34), 34, 2, (1, 1, 3, 5), "fp32"),  # Each part is wider than a tile.
        ((1, 2), 3, 3, (1, 2, 3, 3), "fp32"),  # One channel a group, and no shortcut.
        ((4,), 4, 1, (3, 1, 1, 1), "fp32"),
        ((16, 8), 8, 2, (1, 3, 5, 7), "fp16"),
        ((8,), 8, 2, (1, 3, 5, 7), "bf16"),
    ],
)
def test_a_block_and_every_gradient_match_the_plain_block(widths, out, groups, shape, precision):
    block = randomised(ResnetBlock(sum(widths), out, 4, groups, 0.0, planar=False))
    parts, time = [volumes(shape[0], each, *shape[1:]) for each in widths], volumes(shape[0], 4)
    leaves = [*parts, time, *block.parameters()]
    with Work() as work:
        found = results(lambda: block(parts, time), leaves, precision)
    block.fused = False
    assert_close(found, results(lambda: block(parts, time), leaves), TOLERANCES[precision])
    assert launches(work) == 13


def test_dropout_stays_on_the_kernels_and_backward_drops_the_same_values():
    block, time = randomised(ResnetBlock(4, 4, 4, 2, 0.4, planar=True)), volumes(2, 4)
    features = volumes(2, 4, 3, 5, 7)
    leaves = [features, time, *block.parameters()]
    torch.manual_seed(3)
    with Work() as work:
        found = results(lambda: block([features], time), leaves)
    assert launches(work) == 13
    assert not torch.equal(block([features], time), found[0])
    torch.manual_seed(3)
    kept = check.dropout_mask(features.detach(), torch.randint(2**62, (1,), device=DEVICE), 0.4)
    assert kept.float().mean().item() == pytest.approx(0.6, abs=0.05)
    assert not torch.equal(kept[0], kept[1])
    evaluated = block.eval()([features], time)
    block.fused = False
    torch.testing.assert_close(evaluated, block([features], time), atol=1e-4, rtol=1e-4)
    block.dropout.register_forward_hook(lambda _module, _input, output: output * kept / 0.6)
    assert_close(found, results(lambda: block([features], time), leaves), TOLERANCES["fp32"])


@pytest.mark.parametrize("mean", [100, 10_000])
def test_the_variance_is_sound_when_the_mean_is_large(monkeypatch, mean):
    """With chunks of several tiles, and an outlier in the first voxel, as padding makes."""
    monkeypatch.setattr(ops, "MOST_CHUNKS", 3)
    monkeypatch.setattr(ops, "_MOST_PLAIN_CHUNKS", 2)
    features = channels_last(mean + torch.randn(1, 4, 7, 9, 11, device=DEVICE))
    features[:, :, 0, 0, 0] += 10
    gain, offset = torch.ones(4, device=DEVICE), torch.zeros(4, device=DEVICE)
    partials = ops.norm_moments([features])
    statistics = ops.norm_statistics(partials, gain, offset, None, None, 2, 7 * 9 * 11, 1e-5)
    variance = features.double().reshape(2, -1).var(1, correction=0) + 1e-5
    assert statistics[0, 1, ::2].tolist() == pytest.approx(variance.rsqrt().tolist(), rel=1e-4)
    expected = F.silu(F.group_norm(features.double(), 2))
    found = ops.norm_activate([features], statistics, None, 0.0)
    assert_close([found], [expected], 2e-7 * mean)  # The mean itself is rounded to fp32.


def test_the_unet_matches_the_plain_one_under_checkpointing_with_frozen_weights():
    model, noisy = small_unet(input_skip=True), volumes(1, 1, 3, 5, 4)
    model.down_blocks[0].requires_grad_(False)
    leaves = [noisy, *(each for each in model.parameters() if each.requires_grad)]
    model.enable_gradient_checkpointing(levels=1)
    with Work() as work:
        found = results(lambda: model(noisy, 300).sample, leaves)
    model.set_fused(False)
    assert_close(found, results(lambda: model(noisy, 300).sample, leaves), 1e-4)
    assert launches(work) == 8 * 13 + 6 + 3 * 7  # The blocks, the head, and what is run again.


@pytest.mark.parametrize(("width", "precision"), [(35, "fp32"), (8, "fp16")])
def test_the_autoencoder_matches_the_plain_one(width, precision):
    model = randomised(Autoencoder3D((1, 2, 2), (width,), 2))
    voxels, noise = volumes(2, 1, 3, 6, 10), torch.randn(2, 2, 3, 3, 5, device=DEVICE)
    leaves = [voxels, *model.parameters()]
    with Work() as work:
        found = results(lambda: model(voxels, noise)[0], leaves, precision)
    switch.settle(DEVICE, [torch.float32], wanted=False)
    assert_close(found, results(lambda: model(voxels, noise)[0], leaves), TOLERANCES[precision])
    assert launches(work) == 2 * 5


def test_tiles_keep_their_margin_on_the_kernels():
    space = LatentSpace(randomised(Autoencoder3D((1, 2, 2), (4,), 2)), tile=4)
    with_kernels = space.largest_tile([99, 99, 99])
    switch.settle(DEVICE, [torch.float32], wanted=False)
    assert with_kernels == space.largest_tile([99, 99, 99]) == [12, 12, 12]


@pytest.mark.slow
def test_blocks_compile_with_the_kernels_in_one_graph(dynamo):  # noqa: F811
    model, time = small_unet(dropout=0.2), volumes(1, 16)
    layer, upsample = model.up_blocks[1].layers[0], model.up_blocks[0].upsample
    features, skip = volumes(1, 6, 1, 2, 3), volumes(1, 4, 2, 3, 5)
    leaves = [features, skip, time, *layer.parameters(), *upsample.parameters()]

    def passed():
        torch.manual_seed(2)
        return results(lambda: layer(upsample(features, skip.shape[2:]), time, skip), leaves)

    expected = passed()
    assert compile_blocks(model, DEVICE, backend="aot_eager") is None
    torch._dynamo.config.suppress_errors = False
    assert_close(passed(), expected, 1e-6)
    assert dynamo["stats"]["unique_graphs"] == 3  # The trial's, and one for each block.
    assert not dynamo["graph_break"]


def test_sampling_casts_no_large_weight_and_gives_the_same():
    model, noisy = small_unet().eval(), volumes(1, 1, 2, 2, 2)
    with torch.no_grad(), autocast(DEVICE, "fp16"):
        twin = cast_once(model)
        with Work() as each_time:
            expected = model(noisy, 9).sample
        with Work() as once:
            assert torch.equal(twin(noisy, 9).sample, expected)
    assert expected.dtype == torch.float16
    assert {each.dtype for each in model.parameters()} == {torch.float32}
    copied = [work.bytes["aten._to_copy.default"] for work in (each_time, once)]
    assert copied[1] < copied[0] / 10


def test_fake_tensors_take_the_memory_that_real_ones_do():
    def peak():
        with torch.device(DEVICE):
            block = ResnetBlock(8, 4, 4, 1, 0.0, planar=False)
            parts, time = [torch.randn(1, 4, 4, 6, 6) for _ in range(2)], torch.randn(1, 4)
        return peak_of(lambda: block(parts, time), [*block.parameters(), *parts, time])

    with torch._subclasses.FakeTensorMode():
        planned = peak()
    assert planned == pytest.approx(peak(), rel=0.02)


@pytest.mark.slow
def test_the_reference_step_is_within_its_budget_of_operations_and_bytes():
    work = count_pass(["experiment=prostate"], kernels=True)
    assert work.calls.total() <= 2300
    assert work.bytes_outside_products <= 40e9


@pytest.mark.parametrize("precision", DTYPES)
def test_the_check_passes_from_within_any_mode_and_draws_no_random_number(precision):
    switch._verdicts.clear()
    before = torch.get_rng_state()
    with torch.inference_mode(), autocast(DEVICE, precision):
        assert switch.runs_on(torch.empty(1, device=DEVICE))
    assert torch.equal(torch.get_rng_state(), before)


class Tampered:
    """A kernel with one argument changed, as a miscompiled one might behave."""

    def __init__(self, kernel, at, change):
        self.kernel, self.at, self.change = kernel, at, change

    def __getitem__(self, grid):
        def launch(*arguments, **options):
            arguments = list(arguments)
            arguments[self.at] = self.change(arguments[self.at])
            self.kernel[grid](*arguments, **options)

        return launch


def no_compiler(_):
    raise RuntimeError("Failed to find C compiler.")


@pytest.mark.parametrize(
    ("kernel", "at", "change", "reason"),
    [
        ("pool_moments", -1, lambda eps: 0.1, "differ from the plain layers"),
        ("pool_gradients", -2, lambda voxels: 2 * voxels, "differ from the plain layers"),
        ("input_gradient", 3, lambda seed: None, "differ from the plain layers"),
        ("input_gradient", 6, lambda residual: None, "in a residual block"),
        ("activate", 5, lambda dropout: 0.5, "dropout keeps the wrong share"),
        ("moments", 0, no_compiler, "Failed to find C compiler"),
    ],
)
def test_a_planted_fault_is_caught_in_one_line(monkeypatch, capfd, kernel, at, change, reason):
    module = group_norm_backward if "gradient" in kernel else group_norm
    monkeypatch.setattr(module, kernel, Tampered(getattr(module, kernel), at, change))
    switch._verdicts.clear()
    model, noisy = small_unet(), volumes(1, 1, 3, 5, 4)
    with Work() as work, autocast(DEVICE, "fp16"):
        assert model(noisy, 1).sample.isfinite().all()
    (line,) = capfd.readouterr().err.splitlines()
    assert reason in line
    assert launches(work) == 0


def test_without_triton_the_reason_says_so(monkeypatch):
    monkeypatch.delitem(sys.modules, "unet3d.models.kernels.group_norm")
    monkeypatch.setitem(sys.modules, "triton", None)
    assert "Triton is not installed" in switch.find_fault(DEVICE, torch.float16)


@pytest.mark.skipif(DEVICE.type == "cuda", reason="the other tests compile them for this card")
@pytest.mark.slow
def test_every_variant_compiles_for_turing_ampere_and_hopper_without_atomics(tmp_path):
    targets = ["75:float16", "80:bfloat16", "90:float32"]
    environment = {**os.environ, "TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.support.compile_kernels", *targets]
    output = subprocess.check_output(command, cwd=CHECKOUT, env=environment)
    made = [json.loads(line) for line in output.splitlines()]
    for capability in (75, 80, 90):
        assert len({each["kernel"] for each in made if each["capability"] == capability}) == 9
    assert [
        each for each in made if each["atomics"] or each["narrow_loads"] or not each["bytes"]
    ] == []
