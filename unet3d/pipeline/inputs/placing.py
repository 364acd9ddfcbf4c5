"""The one path from a user's inputs to the tensors that a model takes."""

from dataclasses import replace

import torch

from unet3d.data.geometry.resample import resample_labels
from unet3d.data.numbers import parse_number
from unet3d.data.preparation.masks import label_values
from unet3d.data.preparation.preprocess import in_units, place_image
from unet3d.data.vocabulary import class_index, label_indices, show_labels
from unet3d.pipeline.inputs.given import LABEL_MAPS, GivenInputs
from unet3d.pipeline.inputs.steps import PlacedInputs, batch_of_one
from unet3d.structs import MASK, SCAN, SOURCE, Kind


def _lacking_labels(given: GivenInputs) -> list[str]:
    if MASK not in given.label_maps or MASK not in given.conditioner.needs:
        return []
    vocabulary = given.conditioner.vocabulary
    absent = set(vocabulary.always).difference(label_values(given.label_maps[MASK]))
    if lacking := {name: value for name, value in vocabulary.labels.items() if value in absent}:
        return [
            f"{given.opened[MASK].subject} lacks {show_labels(lacking)}, which every training mask "
            "has. The model has never seen such a mask, so add the label."
        ]
    return []


def with_other_inputs(placed: PlacedInputs, given: GivenInputs) -> PlacedInputs:
    """Complete a grid that holds the scan or the source, with the condition's other inputs."""
    vocabulary, tensors = given.conditioner.vocabulary, dict(placed.tensors)
    settings = replace(given.settings, shape=placed.shape)
    for name, value in given.prompt.inputs.items():
        kind = given.conditioner.kind_of(name)
        if kind == Kind.CLASS:
            tensors[name] = torch.tensor([class_index(value, vocabulary)])
        elif kind == Kind.NUMBER:
            tensors[name] = torch.tensor([parse_number("The input", name, value)])
        elif name == MASK:
            mask = resample_labels(given.label_maps[MASK], placed.affine, placed.shape)
            tensors[name] = torch.from_numpy(label_indices(mask.voxels, vocabulary))[None]
        elif name not in (SCAN, SOURCE, *LABEL_MAPS):
            subject = given.opened[name].subject
            image = in_units(name, subject, given.opened[name].volume, settings)
            tensors[name] = batch_of_one(place_image(name, subject, image, placed.affine, settings))
    notices = [*placed.notices, *given.notices, *_lacking_labels(given)]
    images, masks = given.image_origins, given.mask_origins
    return replace(placed, tensors=tensors, notices=notices, images=images, masks=masks)
