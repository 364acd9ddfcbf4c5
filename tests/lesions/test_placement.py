"""The shapes, places and measures of lesions, which need no network."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import ndimage

from tests.support.limbs import LABELS, MUSCLE_HU, SPACING, TUMOUR_HU, limb
from unet3d import Batch, InputError
from unet3d.kinds.lesions.library import LesionLibrary
from unet3d.kinds.lesions.measures import grown, measure, rim_for
from unet3d.kinds.lesions.shapes import Outline
from unet3d.kinds.lesions.sites import Site
from unet3d.structs import Modality

VOXEL_ML = np.prod(SPACING) / 1000


def site(library, **options):
    values, labels = limb(9)
    return Site.of(library, values, SPACING, (-1000, 1000), Modality.CT, labels, LABELS, **options)


def placed(where, ml, seed):
    new = where.new_lesion(ml, np.random.default_rng(seed))
    mask = np.zeros(where.values.shape, bool)
    mask[new.box] = new.mask
    return mask


def test_a_lesion_is_measured_against_its_surroundings():
    values, labels = limb(0)
    tumour, rim = labels == LABELS["tumour"], rim_for(SPACING)
    found = measure(values, tumour, SPACING, rim, Modality.CT)
    assert found.ml == pytest.approx(tumour.sum() * VOXEL_ML)
    assert found.contrast == pytest.approx(TUMOUR_HU - MUSCLE_HU, abs=4)
    assert 0.8 < found.noise_ratio < 1.6
    ball = measure(np.where(grown(tumour, rim), 10, values), tumour, SPACING, rim, Modality.CT)
    assert ball.noise_ratio == 0
    assert ball.sharpness < found.sharpness / 2


def test_a_varied_shape_keeps_its_proportions_in_millimetres():
    z, y, x = np.indices((21, 21, 21)) - 10
    rod = Outline.of((z / 9) ** 2 + (y / 3) ** 2 + (x / 3) ** 2 < 1, (1, 1, 1))
    masks = [rod.varied(600, (2, 1, 1), (40, 40, 40), np.random.default_rng(s)) for s in range(5)]
    for mask in masks:
        spreads = np.linalg.eigvalsh(np.cov(np.argwhere(mask).T * [[2], [1], [1]])) ** 0.5
        assert 590 <= mask.sum() <= 600
        assert 2 < spreads[2] / spreads[1] < 4.5
    assert len({mask.tobytes() for mask in masks}) == 5


@pytest.mark.parametrize("seed", range(6))
def test_a_new_lesion_has_its_volume_and_avoids_air_bone_and_labels(pipeline, seed):
    mask, (values, labels) = placed(site(pipeline.library), (0.3, 1.0), seed), limb(9)
    with_rim = grown(mask, pipeline.library.rim)
    assert 0.3 <= mask.sum() * VOXEL_ML <= 1.0
    assert ndimage.label(mask)[1] == 1
    assert not labels[with_rim].any()
    assert values[with_rim].min() > -500
    assert values[with_rim].max() < 200


def test_a_region_holds_the_lesion_and_its_rim(pipeline):
    region = np.zeros(limb(9)[0].shape, bool)
    region[:, 6:24, 21:33] = True
    mask = placed(site(pipeline.library, region=region), (0.2, 0.3), 0)
    assert not (grown(mask, pipeline.library.rim) & ~region).any()


def test_lesions_go_into_bone_if_real_ones_lie_there(pipeline):
    library = pipeline.library
    of_bone = replace(library, lesions=[replace(each, bone=0.9) for each in library.lesions])
    bone, rng = limb(9)[0] > 200, np.random.default_rng(0)
    region = {"region": grown(bone, library.rim)}
    assert site(library, **region).new_lesion((0.06, 0.1), rng) is None
    assert bone[placed(site(of_bone, **region), (0.06, 0.1), 0)].any()


def test_the_library_is_stored_with_a_version(pipeline):
    record = json.loads(json.dumps(pipeline.library.as_json()))
    assert LesionLibrary.from_json(record) == pipeline.library
    with pytest.raises(InputError, match="Upgrade unet3d"):
        LesionLibrary.from_json(record | {"format_version": 3})


def test_the_network_sees_nothing_of_the_real_lesion_but_its_level_and_noise(pipeline):
    values, labels = (torch.from_numpy(each)[None, None] for each in limb(0))
    denoiser, mask = pipeline.denoiser, (labels == LABELS["tumour"]).byte()
    inputs = denoiser.conditioner.draw(Batch(values / 1000, ["a"], [0], {"mask": mask}), [])
    wiped = inputs | {"scan": inputs["scan"].masked_fill(inputs["region"], 0.7)}
    seen = [denoiser.conditioner.encode(each, denoiser.space).spatial for each in (inputs, wiped)]
    assert torch.equal(*seen)
    assert np.array_equal(inputs["valid"][0, 0], grown(mask[0, 0].numpy(), pipeline.library.rim))


def test_lesions_go_into_the_organ_that_real_ones_lie_in_even_if_it_is_bright(pipeline):
    (values, _), library = limb(9), pipeline.library
    hosted = [replace(each, labels={"vessel": 0.8}) for each in library.lesions]
    organ = np.zeros(values.shape, np.uint8)
    organ[3:9, 10:18, 22:30], values[3:9, 10:18, 22:30] = LABELS["vessel"], 220
    described = (values, SPACING, (-1000, 1000), Modality.CT, organ, LABELS)
    where = Site.of(replace(library, lesions=hosted), *described)
    for seed in range(4):
        assert organ[placed(where, (0.2, 0.3), seed)].mean() >= 0.5
