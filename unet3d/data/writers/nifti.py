"""NIfTI files side by side, with their label maps in a folder of their own."""

import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from unet3d.data.formats.nifti import write_nifti
from unet3d.data.formats.records import CHANNELS, LABELS
from unet3d.data.sample import Sample
from unet3d.data.writers.base import Writer
from unet3d.structs import Volume


def plain_paths(writer: Writer, name: str) -> dict[str, Path]:
    """The scan lies in the folder itself, and each further channel in one of its own."""
    names = [re.sub(r"[^\w-]", "_", each) for each in writer.channels]
    folders = [writer.folder / CHANNELS / f"{at}_{each}" for at, each in enumerate(names) if at]
    files = [folder / name for folder in (writer.folder, *folders)]
    return dict(zip(writer.channel_roles(), files, strict=True))


class NiftiWriter(Writer):
    def paths(self, name: str, suffix: str) -> dict[str, Path]:
        return plain_paths(self, name + suffix) | {"labels": self.folder / LABELS / (name + suffix)}

    def write(self, paths: Mapping[str, Path], sample: Sample) -> None:
        for role, voxels in zip(self.channel_roles(), sample.voxels[:, None], strict=True):
            write_nifti(paths[role], Volume(voxels, sample.affine), sample.description)
        if sample.labels is not None:
            labels = sample.labels.astype(np.min_scalar_type(max(self.vocabulary.labels.values())))
            write_nifti(paths["labels"], Volume(labels, sample.affine), sample.description)
