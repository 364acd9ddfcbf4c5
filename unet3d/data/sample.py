"""A generated scan."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from unet3d.data.formats.files import stem_of
from unet3d.data.formats.nifti import write_nifti
from unet3d.data.geometry.shear import without_shear
from unet3d.origin import SYNTHETIC, Origin
from unet3d.runtime.errors import InputError
from unet3d.structs import Volume

File = str | os.PathLike[str]


@dataclass(frozen=True)
class Sample(Volume):
    """A generated scan in HU or RU, with its label map on the same grid if the model knows one."""

    labels: np.ndarray | None = None
    description: str = SYNTHETIC  # The mark of its origin, which every writer puts in the header.

    def __post_init__(self) -> None:
        # The origin is read from the text, as a file's is, so that the two can never disagree.
        object.__setattr__(self, "origin", Origin.from_mark(self.description))

    def without_shear(self) -> "Sample":
        """Return it with any gantry tilt taken out, since ITK would misplace its voxels."""
        channels = [
            without_shear(Volume(voxels, self.affine), float(voxels.min()))
            for voxels in self.voxels[:, None]
        ]
        if channels[0].affine is self.affine:
            return self
        labels = self.labels
        if labels is not None:
            labels = without_shear(Volume(labels, self.affine), None).voxels
        voxels = np.concatenate([channel.voxels for channel in channels])
        return replace(self, voxels=voxels, affine=channels[0].affine, labels=labels)

    def save(self, path: File, labels_path: File | None = None, overwrite: bool = False) -> None:
        """Write it as NIfTI, and its label map too if that is given a path.

        Several channels get a file each, with `_0000`, `_0001` and so on added to the name. A
        gantry tilt is taken out.
        """
        square = self.without_shear()
        volumes = [(scan := Path(path).expanduser(), square.voxels)]
        if len(self.voxels) > 1 and (stem := stem_of(scan)):
            volumes = [
                (scan.with_name(f"{stem}_{number:04d}{scan.name[len(stem) :]}"), channel)
                for number, channel in enumerate(square.voxels[:, None])
            ]
        if labels_path is not None:
            if square.labels is None:
                raise InputError("The sample has no labels. Only a mask or joint model gives them.")
            volumes.append((Path(labels_path).expanduser(), square.labels))
        if len({file.resolve() for file, _ in volumes}) < len(volumes):
            raise InputError(f"{path} is given for both the scan and its labels. Give two names.")
        for file, _ in volumes:
            if not file.name.lower().endswith((".nii", ".nii.gz")):
                raise InputError(f"{file} does not end in .nii or .nii.gz. Rename it.")
            if os.path.lexists(file) and not overwrite:
                raise InputError(f"{file} exists. Choose another name, or pass overwrite=True.")
        for file, voxels in volumes:
            file.parent.mkdir(parents=True, exist_ok=True)
            write_nifti(file, Volume(voxels, square.affine), self.description)
