"""The files that show several samples at once: the montage, and maps of their mean and deviation.

They are made from the samples' files, so a job that was resumed or shared among ranks gives the
same ones.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path

import numpy as np
from PIL import Image

from unet3d.data.formats.dicom.files import open_dataset
from unet3d.data.formats.dicom.headers import structure_names
from unet3d.data.formats.files import stem_of
from unet3d.data.formats.nifti import write_nifti
from unet3d.data.formats.volumes import read_origin, read_volume
from unet3d.data.geometry.grid import to_ras
from unet3d.data.preparation.masks import draw_structures
from unet3d.data.sample import Sample
from unet3d.jobs.sample.records import SampleRecords
from unet3d.jobs.sample.requests import SampleRequest
from unet3d.reports.montage import montage
from unet3d.runtime.console import say
from unet3d.runtime.errors import InputError, bullet_list
from unet3d.runtime.heartbeat import Heartbeat
from unet3d.runtime.ownership import Ledger
from unet3d.structs import Structures, Volume, Window

_PICTURED = 6


def _read_labels(path: Path, scan: Volume, labels: Mapping[str, int]) -> Volume:
    if stem_of(path):
        return read_volume(path)
    names = tuple(structure_names(open_dataset(path, pixels=False)).values())
    values = tuple(value for value in labels.values() if value)
    return draw_structures(Structures((path,), names, values), scan)


def read_back(paths: Mapping[str, Path], labels: Mapping[str, int]) -> Sample | None:
    """Return a written sample in RAS, or None if it is in a format that we do not read."""
    path, labels_path = next(iter(paths.values())), paths.get("labels")
    if not (stem_of(path) or read_origin(path).is_sample):
        return None
    scan, mask = read_volume(path), None
    if labels_path and labels_path.exists() and (stem_of(labels_path) or path.is_dir()):
        mask = to_ras(_read_labels(labels_path, scan, labels)).voxels
    upright = to_ras(scan)
    return Sample(upright.voxels, upright.affine, mask, scan.origin.mark)


def write_montage(
    records: SampleRecords, requests: Sequence[SampleRequest], window: Window | None, seed: object
) -> Path | None:
    """Without a `window`, one is fitted to the samples. Return None if none can be read."""
    labels = records.writer.label_names()
    shown = {}
    for request in requests[:_PICTURED]:
        if sample := read_back(records.paths(request), labels):
            shown[request.stem] = sample
    if not shown:
        return None
    window = window or (0, max(float(np.percentile(s.voxels, 99.5)) for s in shown.values()))
    picture = montage(list(shown.values()), window, captions=list(shown), names=labels)
    return save_picture(records, requests[:_PICTURED], picture, f"montage_{seed}.png")


def save_picture(
    records: SampleRecords, shown: Sequence[SampleRequest], picture: Image.Image, name: str
) -> Path:
    path = records.ledger.spare_name(records.folder / name, replace_own=True)
    for request in shown:
        records.note_shown(request, [path])
    with records.ledger.writing(path) as partial:
        picture.save(partial)
    return path


def write_uncertainty(
    records: SampleRecords, requests: Sequence[SampleRequest], heartbeat: Heartbeat
) -> Path:
    """Write the mean and the voxelwise deviation of the samples of each input."""
    folder = records.folder / "uncertainty"
    for name, alike in groupby(requests, lambda request: request.stem.rpartition("_s")[0]):
        paths = {kind: folder / f"{name}_{kind}.nii.gz" for kind in ("mean", "deviation")}
        mean = squares = np.zeros(())
        for count, request in enumerate(alike, 1):  # Welford's method: one sample in memory.
            path = records.scan_path(request)
            heartbeat.beat("write", str(path))
            if (sample := read_back({"scan": path}, {})) is None:
                raise InputError(f"--uncertainty cannot read {path}. Use another --format.")
            records.note_shown(request, paths.values())
            before, mean = mean, mean + (sample.voxels - mean) / count
            squares = squares + (sample.voxels - before) * (sample.voxels - mean)
            affine, origin = sample.affine, replace(sample.origin, seed=None, index=None)
        maps = {"mean": mean, "deviation": np.sqrt(squares / max(count - 1, 1))}
        for kind, voxels in maps.items():
            described = replace(origin, note=f"{kind} of {count} samples")
            with records.ledger.writing(paths[kind]) as partial:
                write_nifti(partial, Volume(voxels.astype(np.float32), affine, origin=described))
    return folder


def remove_views(ledger: Ledger, paths: Sequence[Path]) -> None:
    """Remove pictures and maps of samples that are about to be replaced or withheld."""
    ours = [path for path in paths if ledger.may_write(path)]
    for path in ours:
        path.unlink()
    if ours:
        say(f"{len(ours)} pictures and maps showed the samples that are replaced, and are removed.")
    if kept := [str(path) for path in paths if path not in ours]:
        say(
            "Warning: these files may show the samples that are replaced. They are not as unet3d "
            f"wrote them, so remove them yourself:\n{bullet_list(kept)}"
        )
