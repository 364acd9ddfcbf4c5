"""Lesion insertion as a MONAI transform, for use in a segmenter's own training loop."""

import warnings
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor
from monai.data.utils import orientation_ras_lps
from monai.transforms import MapTransform, RandomizableTransform
from monai.utils import SpaceKeys

from unet3d.data.findings import UnusableError
from unet3d.data.sample import File
from unet3d.kinds.lesions.pipeline import LesionPipeline
from unet3d.kinds.lesions.placement import Insertion, Range
from unet3d.pipeline.inputs.steps import NoRoomError
from unet3d.pipeline.pipeline import VolumePipeline
from unet3d.runtime.errors import InputError
from unet3d.structs import Volume


def _as_volume(key: Hashable, image: object) -> Volume:
    if not (isinstance(image, MetaTensor) and image.ndim == 4 and len(image) == 1):
        raise InputError(
            f"RandInsertLesiond needs {key!r} as a MetaTensor with one channel first. Put it after "
            "LoadImaged with ensure_channel_first=True."
        )
    affine = image.affine.cpu().numpy()
    if image.meta.get("space") == SpaceKeys.LPS:
        affine = orientation_ras_lps(affine)
    return Volume(image.as_tensor()[0].numpy(force=True).T[None], affine)


def _with_voxels(image: MetaTensor, voxels: np.ndarray) -> MetaTensor:
    changed = image.clone()  # A CacheDataset hands the same tensor out again.
    changed[0] = torch.from_numpy(voxels[0].T.astype(np.float32)).to(image.device, image.dtype)
    return changed


class RandInsertLesiond(RandomizableTransform, MapTransform):
    """Insert a fresh lesion into an image, and add it to the image's labels.

    It needs the scan's own values and voxels, so it goes before any scaling, resampling or
    cropping. A scan that has no room is passed on unchanged, with a warning.

    Args:
        keys: The keys of the image and of its label map, in that order.
        model: The run or the export of a lesion model, or its `LesionPipeline`.
        prob: How often a lesion is inserted.
        volume, contrast, within, steps: As for `LesionPipeline.insert`.
    """

    def __init__(
        self,
        keys: tuple[Hashable, Hashable],
        model: File | LesionPipeline,
        prob: float = 0.5,
        *,
        volume: Range | float | None = None,
        contrast: Range | float | None = None,
        within: str | int | None = None,
        steps: int | None = None,
    ) -> None:
        MapTransform.__init__(self, keys)
        RandomizableTransform.__init__(self, prob)
        if len(self.keys) != 2:
            raise InputError(f'keys is {keys!r}. Give two, as in ("image", "label").')
        self._options: dict[str, Any] = {"volume": volume, "contrast": contrast}
        self._options |= {"within": within, "steps": steps}
        Insertion.of(self._options)  # Refused now, and not in a worker.
        loaded = (
            model if isinstance(model, VolumePipeline) else VolumePipeline.from_pretrained(model)
        )
        if not isinstance(loaded, LesionPipeline):
            raise InputError("model inserts no lesions. Train one with `unet3d audit --insert`.")
        self._pipeline = loaded

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        result, (image, label) = dict(data), self.keys
        self.randomize(None)
        if not self._do_transform:
            return result
        scan, mask = _as_volume(image, data[image]), _as_volume(label, data[label])
        try:
            sample = self._pipeline.insert(scan, mask, seed=self.R.randint(2**31), **self._options)
        except NoRoomError as error:
            warnings.warn(str(error), stacklevel=2)
            return result
        except UnusableError as error:
            raise InputError(
                f"RandInsertLesiond: {image!r} or {label!r} is not as it was loaded "
                f"({error.finding.found}). Put the transform before any scaling."
            ) from None
        assert sample.labels is not None
        if mask.shape != scan.shape:
            raise InputError(f"{image!r} and {label!r} differ in shape. Put them on one grid.")
        result[image] = _with_voxels(data[image], sample.voxels)
        result[label] = _with_voxels(data[label], sample.labels)
        return result
