"""One checkpoint: a folder of safetensors files and a record with their checksums."""

from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file

from unet3d.runtime.atomic import atomic_folder
from unet3d.runtime.formats import NewerFormatError, read_record, write_record
from unet3d.runtime.integrity import crc32
from unet3d.runtime.upgrades import upgrade_progress
from unet3d.training.scaling import LossScale
from unet3d.training.state import Progress, TrainState
from unet3d.training.state_dict import Named, import_tensors

# Version 2 adds a checksum of the record itself, and may hold a guide. Version 3 says whether the
# model copies, and counts its gains and its seconds.
FORMAT_VERSION = 3
_RECORD = "state.json"
_SUFFIX = ".safetensors"


def _read(folder: Path) -> dict[str, Any]:
    keys = ("progress", "loss_scale", "crc32")
    record = read_record(folder / _RECORD, FORMAT_VERSION, keys, sealed_since=2)
    return record | {"progress": upgrade_progress(record["progress"])}


def save_checkpoint(
    folder: Path,
    state: TrainState,
    groups: Iterator[tuple[str, Named]],
    on_file: Callable[[str], object],
) -> None:
    """Write one file per group of tensors, atomically. `on_file` is called before each file."""
    checksums = {}
    with atomic_folder(folder) as partial:
        for name, tensors in groups:
            path = partial / (name + _SUFFIX)
            on_file(str(folder / path.name))
            save_file({key: tensor.detach().contiguous() for key, tensor in tensors.items()}, path)
            checksums[path.name] = crc32(path)
        record = {
            "progress": asdict(state.progress),
            "loss_scale": asdict(state.loss_scale) if state.loss_scale else None,
            "crc32": dict(sorted(checksums.items())),
        }
        write_record(partial / _RECORD, FORMAT_VERSION, record, sealed=True)


def find_damage(folder: Path) -> str | None:
    """Return what is wrong with a checkpoint, or None if it is intact."""
    try:
        record = _read(folder)
        step = Progress(**record["progress"]).step
        if not folder.name.endswith(f"-{step:08d}"):
            return f"{_RECORD} names another step"
        for name, expected in record["crc32"].items():
            if crc32(folder / name) != expected:
                return f"{name} does not match its checksum"
    except NewerFormatError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError):
        return f"{_RECORD} is missing or damaged"
    except FileNotFoundError as error:
        return f"{Path(error.filename).name} is missing"
    return None


def holds_other_files(folder: Path) -> bool:
    """Return whether the folder has files that are not part of a checkpoint.

    Pruning must not delete those: they may be a user's notes. Hidden files belong to the operating
    system and do not count.
    """
    prefixes = ("model.", "ema.", "guide.", "optimizer.")
    for file in folder.glob("[!.]*"):
        is_tensor_file = file.suffix == _SUFFIX and file.name.startswith(prefixes)
        if file.name != _RECORD and not is_tensor_file:
            return True
    return False


def read_progress(folder: Path) -> Progress:
    return Progress(**_read(folder)["progress"])


def load_checkpoint(folder: Path, state: TrainState) -> None:
    record = _read(folder)
    files = [folder / name for name in record["crc32"]]
    import_tensors(state, ((file.stem, load_file(file)) for file in files))
    if state.loss_scale and record["loss_scale"]:
        stored = LossScale(**record["loss_scale"])
        state.loss_scale = LossScale() if stored.is_exhausted else stored
    state.progress = Progress(**record["progress"])
