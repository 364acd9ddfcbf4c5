"""A stage's network and condition, without any training."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from unet3d import Batch, StageNetwork, StretchedScale, Vocabulary
from unet3d.diffusion.conditions import make_conditioner
from unet3d.kinds.cascade.condition import (
    COARSE,
    COARSE_NOISE,
    MOST_NOISE,
    SuperResolution,
    smooth_labels,
)
from unet3d.kinds.cascade.grids import choose_factors
from unet3d.kinds.cascade.parts import combined
from unet3d.models import stage

WINDOW = (-1000, 2000)


def random_network(factors):
    torch.manual_seed(0)
    network = StageNetwork(3, 1, 1, [4, 4, 4], factors, (4, 4), coarse_blocks=1).double()
    for weight in network.parameters():  # Some start at zero, which would hide a fault.
        torch.nn.init.normal_(weight, std=0.3)
    return network


@pytest.mark.parametrize("factors", [(2, 2, 2), (1, 2, 2), (1, 3, 4)])
@torch.no_grad()
def test_tiles_give_what_one_pass_gives(factors, monkeypatch):
    network, sizes = random_network(factors), []
    shape = [factor * side for factor, side in zip(factors, (3, 17, 14), strict=True)]
    arguments = torch.randn(1, 3, *shape).double(), torch.tensor([500]), torch.ones(1, 1).double()
    whole = network(*arguments).sample

    monkeypatch.setattr(stage, "_TILE_VOXELS", np.prod(shape) // 3)
    network.enter.register_forward_hook(lambda _, given, __: sizes.append(given[0][0, 0].numel()))
    torch.testing.assert_close(network(*arguments).sample, whole)
    assert len(sizes) == 4
    assert max(sizes) < np.prod(shape)

    monkeypatch.setattr(StageNetwork, "margins", lambda self: list(factors))
    assert not torch.allclose(network(*arguments).sample, whole)


def condition(scale):
    base = make_conditioner({"name": "none"}, Vocabulary(), WINDOW)
    return SuperResolution(base, (2, 2, 2), scale.normalise)


def test_the_coarse_volume_is_the_mean_in_hounsfield_units():
    scale = StretchedScale(WINDOW)
    hu = np.random.default_rng(0).choice([-1000, -100, 50, 900], (1, 4, 4, 4)).astype(np.float32)
    shrunk = condition(scale).shrunk(torch.from_numpy(scale.normalise(hu))[None])
    expected = F.avg_pool3d(torch.from_numpy(hu), 2)
    np.testing.assert_allclose(scale.denormalise(shrunk[0].numpy()), expected, atol=1)


def test_training_noises_the_coarse_volume_by_the_level_that_it_tells_the_network():
    batch = Batch(torch.zeros(16, 1, 16, 16, 16), ("scan",) * 16, range(16))
    generators = [torch.Generator().manual_seed(seed) for seed in range(16)]
    inputs = condition(StretchedScale(WINDOW)).draw(batch, generators)
    levels = inputs[COARSE_NOISE]
    torch.testing.assert_close(inputs[COARSE].flatten(1).std(1), levels, rtol=0.15, atol=1e-4)
    assert levels.min() < 0.01 < MOST_NOISE / 2 < levels.max() <= MOST_NOISE


def test_some_training_patches_are_given_no_position():
    box = torch.tensor([[-1.0, -1, -1], [0, 0, 0]]).expand(100, 2, 3)
    batch = Batch(torch.zeros(100, 1, 2, 2, 2), ("scan",) * 100, range(100), {}, {"box": box})
    generators = [torch.Generator().manual_seed(seed) for seed in range(100)]
    drawn = condition(StretchedScale(WINDOW)).draw(batch, generators)["box"]
    is_placed = drawn.flatten(1).any(1)
    assert 70 < is_placed.sum() < 90
    assert torch.equal(drawn[is_placed], box[is_placed])


def test_enlarged_labels_follow_a_ball_better_than_repeated_voxels_do():
    def ball(side):
        axis = (torch.arange(side) + 0.5) / side - 0.5
        radius = torch.stack(torch.meshgrid(axis, axis, axis, indexing="ij")).norm(dim=0)
        return 2 * (radius < 0.35).to(torch.uint8)[None, None]

    smooth = smooth_labels(ball(12), (4, 4, 4), count=3)
    repeated = F.interpolate(ball(12), scale_factor=4)
    assert set(smooth.unique().tolist()) == {0, 2}  # Label 1 lies between them only as a number.
    assert (smooth != ball(48)).sum() < 0.7 * (repeated != ball(48)).sum()


@pytest.mark.parametrize(
    ("shape", "spacing", "factors"),
    [
        ((32, 56, 48), (3, 4, 4), [[2, 2, 2], [2, 2, 2]]),
        ((16, 28, 24), (6, 8, 8), []),
        ((32, 128, 128), (3.3, 1, 1), [[2, 2, 2], [1, 2, 2], [1, 2, 2]]),
    ],
)
def test_the_finest_axes_are_split_and_thick_slices_are_not(shape, spacing, factors):
    assert choose_factors(shape, spacing, base_voxels=2**12) == factors


def test_with_a_margin_a_small_error_leaves_air_flat_and_other_values_come_back():
    scale, hu = StretchedScale(WINDOW, air_margin=0.1), np.array([-1000.0, -995, -100, 40, 2000])
    np.testing.assert_array_equal(scale.denormalise(scale.normalise(hu)), hu)
    assert scale.denormalise(scale.normalise(hu[:1]) + 0.05) == -1000


def test_the_factors_always_divide_the_shape():
    rng = random.Random(0)
    for _ in range(200):
        shape = [rng.randrange(1, 40) * rng.choice([1, 2, 16]) for _ in range(3)]
        spacing = [rng.uniform(0.4, 6) for _ in range(3)]
        total = combined(choose_factors(shape, spacing, rng.choice([2**12, 2**17])))
        assert not np.mod(shape, total).any()
