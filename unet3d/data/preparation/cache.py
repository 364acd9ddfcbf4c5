"""Preprocessed volumes on disk, shared by all ranks and workers through the page cache."""

import hashlib
import io
import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, astuple, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from unet3d.data.formats.files import files_of, reading
from unet3d.data.formats.volumes import read_volume
from unet3d.data.geometry.grid import spacing_of
from unet3d.data.preparation import cache_folder
from unet3d.data.preparation.masks import mask_files
from unet3d.data.preparation.preprocess import Preprocessing, preprocess
from unet3d.data.preparation.profile import Profile
from unet3d.runtime.atomic import atomic_file
from unet3d.runtime.errors import InputError
from unet3d.runtime.formats import read_record, write_record
from unet3d.runtime.integrity import crc32
from unet3d.runtime.permissions import note_input
from unet3d.structs import MASK, VALID, Case

# Raise it when preprocessing or its checks change: older entries are then made again in place.
# Version 2 adds checksums, and the check of a mask's grid. Version 3 adds `is_checked`, for the
# checks of wrapped and miscalibrated values, and of masks with a placeholder for a header.
FORMAT_VERSION = 3
_KEY_VERSION = 1
_FULL_SCALE = 32767


@dataclass(frozen=True)
class CachedCase:
    """Plain values, so that one rank can hand it to the others."""

    name: str
    source: str
    path: str
    images: dict[str, str]  # The files of its mask and its further images, by name.
    spacing: list[float]
    digest: str
    label_values: list[int] = field(default_factory=list)
    metadata: dict[str, str | float] = field(default_factory=dict)
    precomputed_path: str | None = None  # What the run's space has cached for it.
    mask_warning: dict[str, Any] | None = None  # A `Finding` about its mask's grid.
    voxels_from: str = "patient"  # Its origin's `voxels`.

    @property
    def is_generated(self) -> bool:
        """Whether a model made it, so that it must never stand for a real scan."""
        return self.voxels_from != "patient"

    def describe(self) -> str:
        return f"{self.source}, cached as {self.path}"

    def load(self, spans: Sequence[slice] = (), image: str | None = None) -> np.ndarray:
        """Return float32 (channel, depth, height, width) in [-1, 1]. Reads only `spans`."""
        stored = np.asarray(np.load(self.images[image] if image else self.path, "r")[:, *spans])
        return np.multiply(stored, np.float32(1 / _FULL_SCALE), dtype=np.float32)

    def load_mask(self, spans: Sequence[slice] = ()) -> np.ndarray | None:
        path = self.images.get(MASK)
        return np.array(np.load(path, mmap_mode="r")[:, *spans]) if path else None

    def shape(self) -> Sequence[int]:
        return np.load(self.path, mmap_mode="r").shape[1:]

    def load_precomputed(self, flipped: bool) -> np.ndarray:
        assert self.precomputed_path is not None
        return np.array(np.load(self.precomputed_path, mmap_mode="r")[int(flipped)])


def store_entry(
    path: Path, record: dict[str, Any], arrays: dict[str, np.ndarray]
) -> dict[str, Any]:
    """Write a cache entry: each array beside `path` under its suffix, and then the record."""
    checksums = {}
    for suffix, array in arrays.items():
        with atomic_file(path.with_suffix(suffix)) as partial:
            np.save(content := io.BytesIO(), array)  # Given a file, numpy can miss a full disk.
            partial.touch(cache_folder.PRIVATE_FILE)
            partial.write_bytes(content.getbuffer())
            checksums[suffix] = crc32(partial)
    record = {**record, "crc32": checksums}
    write_record(path, FORMAT_VERSION, record, durable=False, sealed=True)
    cache_folder.remove_access(path, cache_folder.PRIVATE_FILE)
    return record


def load_entry(path: Path) -> dict[str, Any] | None:
    """An entry that is damaged, half deleted or without checksums counts as absent."""
    with suppress(InputError, OSError):
        record = read_record(path, FORMAT_VERSION, ["crc32"], sealed_since=2)
        if all(crc32(path.with_suffix(s)) == each for s, each in record["crc32"].items()):
            return record
    return None


def _masks_of(case: Case, settings: Preprocessing) -> list[Path]:
    return mask_files(case, [*settings.crop_structures, *settings.structures])


def _sources_of(case: Case, settings: Preprocessing) -> list[Path]:
    """Return every file that a case's entry is made from."""
    others = [*_masks_of(case, settings), *(p for name, p in case.images.items() if name != MASK)]
    scan = case.slices or files_of(case.image)
    return [*scan, *(file for image in others for file in files_of(image))]


def _has_plain_masks(case: Case, settings: Preprocessing, record: dict[str, Any]) -> bool:
    """Whether an entry's masks have their scan's sizes, and raised no doubt."""
    masks = [] if case.structures else _masks_of(case, settings)
    sizes = (sorted(read_volume(mask, settings.trust).shape) for mask in masks)
    return not record["doubt"] and all(own == sorted(record["profile"]["shape"]) for own in sizes)


@dataclass(frozen=True)
class Cache:
    folder: Path

    def _record_path(self, files: Sequence[Path], settings: object) -> Path:
        """Return the path of an entry's record. The entry is kept while this process runs."""
        note_input(*files)
        described = json.dumps([_KEY_VERSION, [*map(cache_folder.stamp_of, files)], settings])
        key = hashlib.sha256(described.encode()).hexdigest()[:32]
        cache_folder.open_folder(self.folder).hold(key)
        return self.folder / f"{key}.json"

    def remember(self, files: Sequence[Path], kind: str, compute: Callable[[], Any]) -> Any:
        """Compute a JSON value again only when one of the files has changed."""
        path = self._record_path(files, [kind, [file.name for file in files]])
        if (record := load_entry(path)) is None:
            record = store_entry(path, {"value": compute()}, {})
            cache_folder.store_sources(path, files)
        elif not cache_folder.has_sources(path):
            self._adopt(path, files)
        return record["value"]

    def _adopt(self, path: Path, files: Sequence[Path]) -> None:
        """Let an earlier release's entry go when its files do."""
        if not cache_folder.open_folder(self.folder).is_older:
            cache_folder.store_sources(path, files)

    def drop_stale(self) -> None:
        cache_folder.open_folder(self.folder).drop_stale()

    def path_for(self, case: Case, settings: Preprocessing) -> Path:
        with reading(case.image):
            files = _sources_of(case, settings)
            # A setting that changes nothing stays out of the key, so that adding one to the
            # package does not make the existing entries useless.
            key = vars(settings) | {"intensity": settings.scale.cache_key}
            if key["intensity"] is None:
                del key["intensity"]
            if key["mask_alignment"] != "index":  # The other two place a mask alike.
                del key["mask_alignment"]
            if not (settings.spacing and settings.spacing_tolerance):  # It then changes nothing.
                del key["spacing_tolerance"]
            if max(settings.pooling) == 1:
                del key["pooling"]
            del key["label_names"], key["channels"], key["source_modality"], key["is_accepted"]
            modalities = {n: settings.scale_of(n).modality for n in case.images if n != MASK}
            if modalities or not settings.modality.is_absolute:
                key["modalities"] = [settings.modality, modalities]
            # These constants tell an entry from one that was framed or drawn in another way.
            key["framing"] = 2
            drawn = case.structures and (*astuple(case.structures)[1:], True)
            own: dict[str, object] = {"frames": case.frames, "drawn": drawn}
            own |= {"merged": case.merged, "indexed": bool(case.slices)}
            own["components"] = dict(case.components)
        return self._record_path(files, key | {name: v for name, v in own.items() if v})

    def find(
        self, case: Case, path: Path, settings: Preprocessing
    ) -> tuple[CachedCase, Profile] | None:
        if (record := load_entry(path)) is None:
            return None
        if not (record.get("is_checked") or settings.is_accepted):
            if not cache_folder.open_folder(self.folder).is_older:
                return None
            preprocess(case, settings)  # For its checks. An earlier release's cache stays as it is.
        if not cache_folder.has_sources(path):
            # An earlier release made it, and did not check the shape of its mask.
            if not _has_plain_masks(case, settings, record):
                return None
            self._adopt(path, _sources_of(case, settings))
        return _entry(case, path, record)

    def fill(self, case: Case, path: Path, settings: Preprocessing) -> tuple[CachedCase, Profile]:
        result = preprocess(case, settings)
        arrays = {".npy": quantised(result.image.voxels)}
        for number, image in enumerate(result.other_images.values()):
            arrays[f".{number}.npy"] = quantised(image.voxels)
        if result.mask is not None:
            arrays[".mask.npy"] = result.mask.voxels
        if result.valid is not None:
            arrays[".valid.npy"] = result.valid * np.int16(_FULL_SCALE)
        record = {
            "spacing": list(spacing_of(result.image.affine)),
            "digest": result.digest,
            "label_values": result.label_values,
            "profile": asdict(result.profile),
            "doubt": result.mask_warning and asdict(result.mask_warning),
            "is_checked": not settings.is_accepted,
        }
        record = store_entry(path, record, arrays)
        cache_folder.store_sources(path, _sources_of(case, settings))
        return _entry(case, path, record)


def quantised(voxels: np.ndarray) -> np.ndarray:
    return np.rint(voxels * _FULL_SCALE).astype(np.int16)


def _entry(case: Case, path: Path, record: dict[str, Any]) -> tuple[CachedCase, Profile]:
    stem = str(path.absolute()).removesuffix(".json")
    further = (name for name in case.images if name != MASK)
    images = {name: f"{stem}.{at}.npy" for at, name in enumerate(further)}
    images |= {n: f"{stem}.{n}.npy" for n in (MASK, VALID) if f".{n}.npy" in record["crc32"]}
    cached = CachedCase(
        case.name,
        str(case.image),
        f"{stem}.npy",
        images,
        record["spacing"],
        record["digest"],
        record["label_values"],
        dict(case.metadata),
        mask_warning=record["doubt"],
        voxels_from=case.origin.voxels,
    )
    return cached, Profile(**record["profile"])
