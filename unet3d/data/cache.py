"""Preprocessed volumes on disk, shared by all ranks and workers through the page cache."""

import hashlib
import json
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from unet3d.data.grid import spacing_of
from unet3d.data.preprocess import Preprocessing, preprocess
from unet3d.runtime.atomic import atomic_file
from unet3d.runtime.formats import read_record, write_record
from unet3d.structs import Case, Spacing

FORMAT_VERSION = 1
_FULL_SCALE = 32767


@dataclass(frozen=True)
class CachedCase:
    case: Case
    path: Path
    spacing: Spacing
    digest: str

    def describe(self) -> str:
        return f"{self.case.image}, cached as {self.path}"

    def load(self) -> np.ndarray:
        """Return float32 (channel, depth, height, width) in [-1, 1]."""
        return np.divide(np.load(self.path, mmap_mode="r"), _FULL_SCALE, dtype=np.float32)


class Cache:
    def __init__(self, folder: Path, settings: Preprocessing) -> None:
        self.folder = folder
        self.settings = settings

    def _path(self, case: Case) -> Path:
        status = case.image.stat()
        key = [FORMAT_VERSION, str(case.image.resolve()), status.st_size, status.st_mtime_ns]
        key.append(asdict(self.settings))
        return self.folder / f"{hashlib.sha256(json.dumps(key).encode()).hexdigest()[:32]}.npy"

    def get(self, case: Case) -> CachedCase:
        path = self._path(case)
        if not path.with_suffix(".json").exists():
            volume = preprocess(case, self.settings)
            stored = np.rint(volume.voxels * _FULL_SCALE).astype(np.int16)
            self.folder.mkdir(parents=True, exist_ok=True)
            with atomic_file(path) as partial:
                np.save(partial, stored)
            digest = hashlib.sha256(stored.tobytes()).hexdigest()[:32]
            record = {"spacing": spacing_of(volume.affine), "digest": digest}
            write_record(path.with_suffix(".json"), FORMAT_VERSION, record)
        record = read_record(path.with_suffix(".json"), FORMAT_VERSION)
        return CachedCase(case, path, tuple(record["spacing"]), record["digest"])
