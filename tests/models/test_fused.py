"""The tuned layers against plain torch modules: the same function from the same weights."""

import contextlib
import itertools

import pytest
import torch
import torch.nn.functional as F

from unet3d import UNet3DModel
from unet3d.models import cpu_kernels
from unet3d.models.layers import convolution
from unet3d.models.subpixel import upsample_conv
from unet3d.training.compilation import compile_blocks


@pytest.fixture(autouse=True, params=["fused", "fused with Winograd", "small with Winograd"])
def path(request, monkeypatch):
    """Move the size thresholds, so that small tensors take each path that large ones do."""
    if request.param.startswith("fused"):
        monkeypatch.setattr("unet3d.models.fused.LARGE", 1)
    if request.param.endswith("Winograd"):
        monkeypatch.setattr(cpu_kernels, "_WINOGRAD_CHANNELS", 1)
        monkeypatch.setattr(cpu_kernels, "_WINOGRAD_VOXELS_A_CHANNEL", 0)
        monkeypatch.setattr(cpu_kernels, "_WINOGRAD_DEPTH", 1)


def model_of(**changes):
    torch.manual_seed(0)
    model = UNet3DModel(
        block_out_channels=(6, 12, 12),
        down_block_types=("DownBlock3D", "DownBlock2D", "AttnDownBlock3D"),
        up_block_types=("AttnUpBlock2D", "UpBlock3D", "UpBlock3D"),
        **{"norm_num_groups": 3, "layers_per_block": 1} | changes,
    )
    for parameter in model.parameters():  # Norms start at gain 1 and bias 0, which hides mistakes.
        parameter.data += 0.05 * torch.randn_like(parameter)
    return model


def output_and_gradients(model, shape, fused, dtype=None):
    model.set_fused(fused)
    model.zero_grad()
    torch.manual_seed(1)
    noisy = (torch.randn(shape).to(model.dtype) + 2).requires_grad_()
    with torch.autocast("cpu", dtype, enabled=dtype is not None):
        output = model(noisy, torch.arange(shape[0]) * 300).sample
    (output.to(noisy.dtype) * torch.randn(shape)).sum().backward()
    return [output, noisy.grad, *(each.grad for each in model.parameters() if each.requires_grad)]


@pytest.mark.parametrize("planar_kernels", [False, True])
@pytest.mark.parametrize(
    "shape", [(2, 1, 8, 16, 24), (1, 1, 7, 21, 19), (2, 1, 1, 18, 3), (1, 1, 2, 3, 2)]
)
def test_output_and_gradients_equal_the_plain_models(shape, planar_kernels):
    model = model_of(planar_kernels=planar_kernels).double()
    plain, fused = (output_and_gradients(model, shape, each) for each in (False, True))
    torch.testing.assert_close(fused, plain, rtol=1e-9, atol=1e-9)


def test_frozen_weights_and_checkpointing_change_nothing():
    model = model_of().double()
    model.down_blocks.requires_grad_(False)
    plain = output_and_gradients(model, (2, 1, 7, 12, 13), fused=False)
    model.enable_gradient_checkpointing(levels=1)
    fused = output_and_gradients(model, (2, 1, 7, 12, 13), fused=True)
    torch.testing.assert_close(fused, plain, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("dtype", [None, torch.float16, torch.bfloat16])
def test_rounding_is_about_that_of_the_plain_model(dtype):
    shape = (1, 1, 7, 16, 15)
    exact = output_and_gradients(model_of().double(), shape, fused=False)

    def error(fused):
        # A CPU would take the plain layers in bf16.
        with cpu_kernels.as_on_a_gpu() if dtype else contextlib.nullcontext():
            pairs = zip(output_and_gradients(model_of(), shape, fused, dtype), exact, strict=True)
        return sum((value - truth).square().sum() for value, truth in pairs).sqrt()

    assert error(fused=True) < (3 if dtype else 10) * error(fused=False)


def test_in_bf16_a_cpu_runs_the_plain_layers():
    plain, tuned = (
        output_and_gradients(model_of(), (1, 1, 7, 16, 15), fused, torch.bfloat16)
        for fused in (False, True)
    )
    torch.testing.assert_close(tuned, plain, rtol=0, atol=0)


def test_one_volume_keeps_off_the_slow_convolution_and_equals_its_place_in_a_batch():
    model, volumes = model_of(), torch.randn(2, 1, 12, 28, 24)

    def generic_kernels(fused):
        model.set_fused(fused)
        with torch.profiler.profile(record_shapes=True) as profile:
            model(volumes[:1], 5).sample.sum().backward()
        forward = [e for e in profile.events() if e.name == "aten::slow_conv3d_forward"]
        return [each for each in forward if each.input_shapes[1][2:] == [3, 3, 3]]

    assert generic_kernels(fused=False)
    assert not generic_kernels(fused=True)
    alone, together = model(volumes[1:], 5).sample, model(volumes, 5).sample[1:]
    torch.testing.assert_close(alone, together, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("path", ["any"], indirect=True)
def test_a_small_convolution_keeps_second_derivatives_hooks_and_torch_func():
    conv, volume = convolution(3, 4, planar=False, stride=(1, 2, 2)), torch.randn(1, 3, 4, 6, 5)
    assert cpu_kernels.misses_onednn(volume, conv.weight)

    def derivatives(call):
        given = volume.clone().requires_grad_()
        first = torch.autograd.grad(call(given).square().sum(), [given, *conv.parameters()])
        (slope,) = torch.autograd.grad(call(given).square().sum(), given, create_graph=True)
        second = torch.autograd.grad(slope.square().sum(), conv.weight)
        return first, second, torch.func.grad(lambda each: call(each).sum())(volume)

    found = derivatives(lambda each: cpu_kernels.call_onednn(conv, each))
    torch.testing.assert_close(found, derivatives(conv), rtol=1e-4, atol=1e-4)
    conv.register_forward_hook(lambda _, inputs, output: 0 * output)
    assert not cpu_kernels.call_onednn(conv, volume).any()


def test_large_activations_do_not_overflow_in_fp16():
    model = model_of()
    model.conv_in.weight.data *= 1000
    assert output_and_gradients(model, (1, 1, 6, 12, 12), True, torch.float16)[0].isfinite().all()


def test_subpixel_upsampling_is_exact_for_every_mix_of_odd_and_even():
    conv = convolution(2, 2, planar=False).double()
    features = torch.randn(1, 2, 2, 3, 4, dtype=torch.double)
    for size in itertools.product((2, 3, 4), (5, 6), (7, 8)):
        expected = conv(F.interpolate(features, size=size, mode="nearest"))
        torch.testing.assert_close(upsample_conv(features, conv, size), expected)


@pytest.fixture
def dynamo():
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    with torch._dynamo.config.patch(suppress_errors=False, recompile_limit=8):
        yield torch._dynamo.utils.counters
    torch.compiler.reset()


@pytest.mark.parametrize("path", ["fused with Winograd"], indirect=True)
@pytest.mark.slow
def test_blocks_compile_without_a_graph_break(dynamo):
    model, shape = model_of(), (1, 1, 5, 12, 12)
    expected = output_and_gradients(model, shape, fused=True)
    assert compile_blocks(model, torch.device("cpu"), backend="eager") is None
    torch._dynamo.config.suppress_errors = False
    compiled = output_and_gradients(model, shape, fused=True)
    torch.testing.assert_close(compiled, expected, rtol=1e-3, atol=1e-3)
    assert dynamo["stats"]["unique_graphs"] > 8
    assert not dynamo["graph_break"]


def test_a_machine_that_cannot_compile_gets_a_reason_and_a_working_model(dynamo):
    def broken(graph, inputs):
        raise OSError("no compiler")

    model = model_of()
    assert compile_blocks(model, torch.device("cpu"), backend=broken)
    assert model(torch.randn(1, 1, 4, 4, 4), 1).sample.isfinite().all()
