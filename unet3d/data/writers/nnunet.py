"""An nnU-Net dataset that samples are written into, and its `dataset.json`."""

import json
import re
import shlex
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np

from unet3d.data.formats.files import reading
from unet3d.data.formats.volumes import read_origin
from unet3d.data.geometry.grid import MUCH_COARSER
from unet3d.data.layouts.description import read_description, read_labels
from unet3d.data.modality import modality_named
from unet3d.data.sample import Sample
from unet3d.data.vocabulary import IGNORE, label_indices
from unet3d.data.writers.folds import admit_generator, record_generator, write_folds
from unet3d.data.writers.nifti import NiftiWriter
from unet3d.runtime.atomic import atomic_file
from unet3d.runtime.console import say
from unet3d.runtime.errors import InputError
from unet3d.runtime.ownership import Ledger
from unet3d.structs import Modality, Vocabulary, Window

Channels = Mapping[str, Modality]
_ENDING = ".nii.gz"
_AIR_BELOW, _BONE_UP_TO = -900, 900  # HU
_COUNT = re.compile(rb'("numTraining"\s*:\s*)"?[\d.]+"?')


def _labels(vocabulary: Vocabulary) -> dict[str, int]:
    return {name: index for index, name in enumerate(vocabulary.labels)}


def _scans(folder: Path) -> list[Path]:
    return sorted(folder.glob("imagesTr/[!.]*"))


def _holds_real_scans(folder: Path) -> bool:
    return not all(read_origin(scan).is_generated for scan in _scans(folder))


def channel_table(channels: Channels) -> dict[str, str]:
    """nnU-Net normalises a channel as CT only if that is its very name."""
    return {
        str(number): "CT" if modality.is_absolute else name
        for number, (name, modality) in enumerate(channels.items())
    }


def _is_channel(stored: object, name: str, modality: Modality) -> bool:
    """A model whose channel has no name of its own fits any one of its modality."""
    if str(stored).casefold() == name.casefold():
        return True
    is_unnamed = name == modality.name or modality.is_absolute
    return is_unnamed and modality_named(str(stored)) is modality


def _misfit(stored: dict[str, Any], vocabulary: Vocabulary, own: Channels) -> str | None:
    channels = stored.get("channel_names")
    names = [channels[key] for key in sorted(channels)] if isinstance(channels, dict) else []
    if "dataset" in stored:
        return "lists its cases under the key `dataset`, so nnU-Net would not find the samples"
    labels = read_labels(stored)
    is_same = _labels(vocabulary) in (labels, {n: v for n, v in labels.items() if n != IGNORE})
    if not is_same or len(stored["labels"]) != len(labels):
        return f"has the labels {stored.get('labels')}, and the samples have {_labels(vocabulary)}"
    if stored.get("file_ending") != _ENDING:
        return f"has the file_ending {stored.get('file_ending')}, and the samples have {_ENDING}"
    if len(names) != len(own) or not all(map(_is_channel, names, own, own.values())):
        return f"has the channel_names {channels}, and the samples have {channel_table(own)}"
    return None


def _require_fit(folder: Path, vocabulary: Vocabulary, channels: Channels) -> None:
    """Refuse a dataset that nnU-Net would reject with these samples in it."""
    if len(vocabulary.labels) < 2:
        raise InputError(
            "--format nnunet needs labels. Use a model trained with condition=mask or joint, or "
            "give --masks with the scans."
        )
    path = folder / "dataset.json"
    if path.exists():
        problem = _misfit(read_description(path), vocabulary, channels)
        if not (problem or _COUNT.search(path.read_bytes())):
            problem = "has no numTraining, or is not UTF-8"
        if problem:
            fix = "Choose another --out"
            if problem.startswith("has the labels"):
                fix = "Give --masks that have its labels, or choose another --out"
            raise InputError(f"{path} {problem}. {fix}.")
    elif _holds_real_scans(folder):
        raise InputError(
            f"{folder} has scans but no dataset.json. Add it, or choose another --out."
        )
    endings = tuple(f"_{number:04d}{_ENDING}" for number in range(len(channels)))
    for scan in _scans(folder):
        if not scan.name.endswith(endings) and scan.name.endswith(_ENDING):
            raise InputError(
                f"{scan} is no channel, ending in {' or '.join(endings)}. Choose another --out."
            )


def _spacing_in(scan: Path) -> np.ndarray:
    """Return (depth, height, width) in mm, from the header alone."""
    with reading(scan):
        affine = nib.Nifti1Image.from_filename(scan).affine
    axes = np.argsort(nib.io_orientation(affine)[:, 0])
    return nib.affines.voxel_sizes(affine)[axes][::-1]


def _require_like_spacing(folder: Path, spacing: Sequence[float]) -> None:
    """nnU-Net plans by the median spacing, and would learn from samples that are merely blurred."""
    scans = folder.glob(f"imagesTr/[!.]*_0000{_ENDING}")
    real = [_spacing_in(scan) for scan in scans if not read_origin(scan).is_generated]
    if real and max(spacing / (usual := np.median(real, axis=0))) >= MUCH_COARSER:
        ours, theirs = (" x ".join(f"{s:.3g}" for s in each[::-1]) for each in (spacing, usual))
        raise InputError(
            f"--out: the model's voxels, of {ours} mm, are much larger than those of {folder}, "
            f"{theirs} mm. Choose an --out with no real scans, or train at their spacing:\n  "
            f"unet3d audit {shlex.quote(str(folder))} --cascade --write-config cascade.yaml"
        )


def _update_description(folder: Path, vocabulary: Vocabulary, channels: Channels) -> None:
    """In a user's own file only the count changes, and its first form is kept beside it."""
    path, cases = folder / "dataset.json", len(list(folder.glob(f"imagesTr/[!.]*_0000{_ENDING}")))
    ledger = Ledger(folder, "sample", lambda file: b"SYNTHETIC unet3d samples" in file.read_bytes())
    if not path.exists():
        description = {
            "description": "unet3d samples. records/ says how each was made, and whether it is "
            "synthetic or derived from a patient.",
            "channel_names": channel_table(channels),
            "labels": _labels(vocabulary),
            "file_ending": _ENDING,
            "numTraining": cases,
        }
        ledger.write_text(path, json.dumps(description, indent=1) + "\n")
        return
    before = path.read_bytes()
    if (after := _COUNT.sub(rb"\g<1>%d" % cases, before, count=1)) == before:
        return
    if not ledger.may_write(path):
        kept = path.with_name("dataset.json.original")
        kept = ledger.spare_name(kept, replace_own=False)
        with atomic_file(kept) as partial:
            partial.write_bytes(before)
        say(f"nnU-Net needs numTraining in {path} to be {cases}. Your file is kept as {kept.name}.")
        ledger.adopt(path)
    mode = path.stat().st_mode
    with ledger.writing(path) as partial:
        partial.write_bytes(after)
    path.chmod(mode)  # Whoever could read the file still can.


class NnunetWriter(NiftiWriter):
    _unseen: Collection[str] = ()  # The real cases that the generator has not learnt from.

    def paths(self, name: str, suffix: str) -> dict[str, Path]:
        images = {
            role: self.folder / "imagesTr" / f"{name}_{number:04d}{_ENDING}"
            for number, role in enumerate(self.channel_roles())
        }
        return images | {"labels": self.folder / "labelsTr" / f"{name}{_ENDING}"}

    def write(self, paths: Mapping[str, Path], sample: Sample) -> None:
        assert sample.labels is not None  # nnU-Net takes only consecutive labels.
        super().write(paths, replace(sample, labels=label_indices(sample.labels, self.vocabulary)))

    def label_names(self) -> Mapping[str, int]:
        return _labels(self.vocabulary)

    def _on_read(self, path: Path) -> None:
        if self.heartbeat:
            self.heartbeat.beat("load", str(path))

    def open(self, window: Window) -> None:
        _require_fit(self.folder, self.vocabulary, self.channels)
        if self.spacing:
            _require_like_spacing(self.folder, self.spacing)
        self._unseen = admit_generator(self.folder, self.learnt_from, self._on_read)
        (low, high), is_ct = window, next(iter(self.channels.values())).is_absolute
        is_narrow = is_ct and (low > _AIR_BELOW or high < _BONE_UP_TO)
        if self.is_clipped and is_narrow and _holds_real_scans(self.folder):
            say(
                f"Warning: the samples are clipped to the model's window, {low:g} to {high:g} HU, "
                f"and the real scans in {self.folder} may not be. Air and bone then tell a "
                "segmenter which is which. Clip the real scans alike, or widen data.window."
            )

    def close(self) -> None:
        _update_description(self.folder, self.vocabulary, self.channels)
        if self.learnt_from.run and self._unseen:
            record_generator(self.folder, self.learnt_from.run, self._unseen)
        for line in write_folds(self.folder):
            say(line)
