import pytest
import torch

from unet3d.kinds.atlas.fitting import is_symmetric
from unet3d.kinds.atlas.noise import anatomical_noise
from unet3d.kinds.atlas.registration import Targets, at_rest, registered
from unet3d.kinds.atlas.warps import Domain, Warps, identity, look_up, smoothed, splat

CPU = torch.device("cpu")
THICK = Domain((8, 24, 20), (6.0, 2.0, 2.0))


def noise(*shape, seed=0, passes=3):
    values = smoothed(torch.randn(*shape, generator=torch.Generator().manual_seed(seed)), passes)
    return values / values.std()


def random_warps(domain, mm, seed=0):
    affine = torch.randn(1, 3, 4, generator=torch.Generator().manual_seed(seed))
    return Warps(affine, mm * noise(1, 3, *domain.coarsened(2), seed=seed))


def least_jacobian(points):
    slopes = torch.gradient(points[0], dim=(2, 1, 0))
    return torch.stack(slopes, dim=-1).det().min()


@pytest.mark.parametrize("seed", range(3))
def test_a_flow_does_not_fold_where_a_plain_displacement_would(seed):
    domain = Domain((20, 20, 20), (1.0, 1.0, 1.0))
    velocity = 1.2 * noise(1, 3, *domain.shape, seed=seed, passes=8)
    assert least_jacobian(identity(domain.shape, CPU) + velocity.movedim(1, -1) / 10) < 0
    assert least_jacobian(domain.points(Warps(torch.zeros(1, 3, 4), velocity))) > 0


def test_the_identity_reads_the_template_without_interpolation():
    template = noise(1, 1, *THICK.template_shape(), passes=0)
    found = look_up(template, THICK.points(at_rest(1, THICK, CPU)))
    torch.testing.assert_close(found, template[..., 1:-1, 3:-3, 3:-3], atol=1e-4, rtol=0)


def test_splatting_is_the_transpose_of_looking_up():
    shape, points = THICK.template_shape(), THICK.points(random_warps(THICK, 2))
    volume, values = noise(1, 1, *shape), noise(1, 1, *THICK.shape, seed=1)
    there, back = look_up(volume, points) * values, volume * splat(values, points, shape)
    assert there.sum().item() == pytest.approx(back.sum().item(), rel=1e-3)


def test_mirrored_warps_give_the_mirror_image():
    template, warps = noise(1, 1, *THICK.template_shape()), random_warps(THICK, 2)
    mirrored = look_up(template.flip(-1), THICK.points(warps.mirrored()))
    expected = look_up(template, THICK.points(warps)).flip(-1)
    torch.testing.assert_close(mirrored, expected, atol=1e-3, rtol=0)


def test_registration_recovers_a_warp_of_thick_slices_and_ignores_padding():
    template = 0.4 * noise(1, 1, *THICK.template_shape(), passes=4)
    true = THICK.points(random_warps(THICK, 1.5))
    scan, weights = look_up(template, true), torch.ones(1, 1, 8, 1, 1)
    scan[:, :, :2], weights[:, :, :2] = -1, 0
    found = THICK.points(registered(Targets(scan, weights), THICK, template, lambda: None))
    before = THICK.points(at_rest(1, THICK, CPU))
    errors = [(each - true)[:, 2:].norm(dim=-1).mean() for each in (found, before)]
    assert errors[0] < 0.5 * errors[1]


def test_one_organ_on_one_side_makes_a_template_asymmetric():
    template = 0.2 * noise(1, 1, 16, 32, 32)
    template = template + template.flip(-1)
    assert is_symmetric(template)
    template[..., 4:10, 10:18, 4:12] += 0.5
    assert not is_symmetric(template)


def test_noise_is_alike_on_both_sides_only_where_their_places_are():
    places = identity((12, 16, 16), CPU).movedim(-1, 1)
    mirrored = torch.cat([places[:, :1].abs(), places[:, 1:]], dim=1)
    likeness = []
    for each in (places, mirrored):
        drawn = anatomical_noise(each, (12, 16, 16), [torch.Generator().manual_seed(0)])
        assert 0.8 < drawn.std() < 1.05
        broad = smoothed(drawn).flatten(), smoothed(drawn).flip(-1).flatten()
        likeness.append(torch.cosine_similarity(*broad, dim=0))
    assert likeness[0] < 0.3 and likeness[1] > 0.7
