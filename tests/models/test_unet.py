import random

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from unet3d import UNet3DModel
from unet3d.config import build
from unet3d.config.load import load_config
from unet3d.models.layers import SelfAttention, convolution

REFERENCE = {
    "sample_size": 256,
    "sample_depth": 26,
    "in_channels": 1,
    "out_channels": 1,
    "layers_per_block": 2,
    "block_out_channels": (32, 64, 64, 128, 256, 512, 512),
    "down_block_types": (
        *("DownBlock3D", "DownBlock2D", "DownBlock3D", "DownBlock2D"),
        *("DownBlock3D", "AttnDownBlock3D", "DownBlock3D"),
    ),
    "up_block_types": (
        *("UpBlock3D", "AttnUpBlock3D", "UpBlock2D", "UpBlock3D"),
        *("UpBlock2D", "UpBlock3D", "UpBlock3D"),
    ),
    "norm_num_groups": 32,
    "dropout": 0.0,
}


def narrow(**changes):
    torch.manual_seed(0)
    return UNet3DModel(
        **REFERENCE | {"block_out_channels": (8,) * 7, "norm_num_groups": 2} | changes
    )


def test_the_reference_model_at_full_size_on_fake_tensors():
    depths, attended = [], []
    with FakeTensorMode():
        model = UNet3DModel(**REFERENCE)
        for block in model.down_blocks:
            block.register_forward_pre_hook(lambda _, inputs: depths.append(inputs[0].shape[2]))
        for layer in (each for each in model.modules() if isinstance(each, SelfAttention)):
            layer.register_forward_pre_hook(lambda _, x: attended.append(tuple(x[0].shape[2:])))
        output = model(torch.randn(1, 1, 26, 256, 256), torch.tensor([500])).sample
        output.mean().backward()
    assert output.shape == (1, 1, 26, 256, 256)
    assert depths == [26, 13, 13, 7, 7, 4, 2]
    assert attended == [(4, 8, 8)] * 2 + [(2, 4, 4)] + [(4, 8, 8)] * 3
    assert round(model.num_parameters() / 1e6, 1) == 274.7
    assert model.config.block_out_channels == REFERENCE["block_out_channels"]


@pytest.mark.slow
def test_the_reference_model_for_real_gives_every_parameter_a_gradient():
    model = UNet3DModel(**REFERENCE)
    noisy = torch.randn(1, 1, 26, 64, 64)
    output = model(noisy, torch.tensor([500])).sample
    output.square().mean().backward()
    assert output.shape == noisy.shape
    assert all(each.grad.isfinite().all() for each in model.parameters())
    assert all(each.grad.any() for each in model.parameters() if each.ndim > 1)


def test_the_preset_is_the_reference_model_and_planar_kernels_shrink_it():
    with torch.device("meta"):
        preset = build.blueprint(load_config(["experiment=prostate"])).network()
        planar = UNet3DModel(**REFERENCE, planar_kernels=True)
    for key, value in REFERENCE.items():
        assert preset.config[key] == (list(value) if isinstance(value, tuple) else value)
    assert round(planar.num_parameters() / 1e6, 1) == 259.9


def test_any_size_works():
    model, rng = narrow(planar_kernels=True), random.Random(0)
    for shape in [(1, 1, 1), *([rng.randint(1, 21) for _ in range(3)] for _ in range(10))]:
        assert model(torch.randn(2, 1, *shape), 7).sample.shape == (2, 1, *shape)


def test_the_timestep_reaches_layers_with_one_channel_a_group():
    model = narrow(norm_num_groups=8)
    model(torch.randn(1, 1, 9, 70, 70), 3).sample.square().mean().backward()
    assert model.down_blocks[0].layers[0].resnet.time_shift.weight.grad.abs().max() > 1e-5


def test_gradient_checkpointing_saves_memory_and_changes_nothing():
    def run(checkpointing):
        model, saved = narrow(dropout=0.2), []
        if checkpointing:
            model.enable_gradient_checkpointing()
        with torch.autograd.graph.saved_tensors_hooks(
            lambda x: saved.append(x.nbytes) or x, lambda x: x
        ):
            loss = model(torch.randn(1, 1, 7, 30, 30), 5).sample.square().mean()
        loss.backward()
        return sum(saved), [each.grad for each in model.parameters()]

    (plain_bytes, plain), (kept_bytes, recomputed) = run(False), run(True)
    assert kept_bytes < plain_bytes / 2
    torch.testing.assert_close(recomputed, plain)


def test_saving_and_loading_keeps_the_function(tmp_path):
    model, noisy = narrow().eval(), torch.randn(1, 1, 5, 9, 9)
    model.save_pretrained(tmp_path)
    loaded = UNet3DModel.from_pretrained(tmp_path)
    torch.testing.assert_close(loaded(noisy, 3).sample, model(noisy, 3, return_dict=False)[0])


def test_lists_that_do_not_mirror_are_shown_side_by_side():
    with pytest.raises(ValueError, match=r"\[1\] DownBlock2D +\[4\] UpBlock3D +<- differs"):
        narrow(up_block_types=("UpBlock3D",) * 7)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"up_block_types": ("UpBlock3D",) * 2}, r"\(none\)"),
        ({"down_block_types": ("DownBlock1D",) * 7}, "unknown block 'DownBlock1D'"),
        ({"block_out_channels": (8, 8)}, "2 widths for 7 blocks"),
        ({"norm_num_groups": 3}, "8 is not a positive multiple"),
        ({"format_version": 2}, "Upgrade unet3d"),
    ],
)
def test_bad_arguments_are_named(changes, words):
    with pytest.raises(ValueError, match=words):
        narrow(**changes)


def test_a_zero_initialised_model_says_nothing_and_soon_moves_every_weight():
    model = UNet3DModel(
        block_out_channels=(8, 8, 8),
        norm_num_groups=2,
        label_channels=2,
        zero_init=True,
        input_skip=True,
    )
    optimizer, volume = torch.optim.Adam(model.parameters()), torch.randn(2, 1, 8, 8, 8)
    assert not model(volume, 3).sample.any()
    for _ in range(3):
        optimizer.zero_grad()
        (model(volume, 3, torch.ones(2, 2)).sample - volume).square().mean().backward()
        optimizer.step()
    assert [name for name, each in model.named_parameters() if not each.grad.any()] == []


@pytest.mark.parametrize("depth", [1, 2, 3])
def test_bf16_gradients_on_a_cpu_are_right_where_a_volume_is_thinner_than_the_kernel(depth):
    torch.manual_seed(0)
    layer, features = convolution(32, 48, planar=False), torch.randn(4, 32, depth, 4, 3)
    gradients = []
    for is_bf16 in (False, True):
        with torch.autocast("cpu", torch.bfloat16, enabled=is_bf16):
            output = layer(features)
        gradients += torch.autograd.grad(output.float().square().sum(), layer.weight)
    exact, found = gradients
    assert output.dtype == torch.bfloat16
    assert (found - exact).norm() < (0.01 if depth == 3 else 0.002) * exact.norm()
