"""One checkpoint: a folder of safetensors files and a record with their checksums."""

import zlib
from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path

from safetensors.torch import load_file, save_file

from unet3d.errors import InputError
from unet3d.runtime.atomic import atomic_folder
from unet3d.runtime.formats import NewerFormatError, read_record, write_record
from unet3d.training.scaling import LossScale
from unet3d.training.state import Progress, TrainState
from unet3d.training.tensors import Named, import_tensors

FORMAT_VERSION = 1
_RECORD = "state.json"
_SUFFIX = ".safetensors"


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while chunk := file.read(1 << 24):
            checksum = zlib.crc32(chunk, checksum)
    return checksum


def save_checkpoint(
    folder: Path,
    state: TrainState,
    groups: Iterator[tuple[str, Named]],
    on_file: Callable[[str], object],
) -> None:
    checksums = {}
    with atomic_folder(folder) as partial:
        for name, tensors in groups:
            path = partial / (name + _SUFFIX)
            on_file(str(folder / path.name))
            save_file({key: each.detach().contiguous() for key, each in tensors.items()}, path)
            checksums[path.name] = _checksum(path)
        record = {
            "progress": asdict(state.progress),
            "loss_scale": state.loss_scale and asdict(state.loss_scale),
            "crc32": dict(sorted(checksums.items())),
        }
        write_record(partial / _RECORD, FORMAT_VERSION, record)


def find_damage(folder: Path) -> str | None:
    """Say what is wrong with a checkpoint, or return None if it is whole."""
    try:
        record = read_record(folder / _RECORD, FORMAT_VERSION)
        Progress(**record["progress"])
        for name, expected in record["crc32"].items():
            if _checksum(folder / name) != expected:
                return f"{name} does not match its checksum"
    except NewerFormatError:
        raise
    except (InputError, KeyError, TypeError, AttributeError):
        return f"{_RECORD} is missing or damaged"
    except FileNotFoundError as error:
        return f"{Path(error.filename).name} is missing"
    return None


def read_progress(folder: Path) -> Progress:
    return Progress(**read_record(folder / _RECORD, FORMAT_VERSION)["progress"])


def load_checkpoint(folder: Path, state: TrainState) -> None:
    record = read_record(folder / _RECORD, FORMAT_VERSION)
    files = [folder / name for name in record["crc32"]]
    import_tensors(state, ((file.stem, load_file(file)) for file in files))
    if state.loss_scale and record["loss_scale"]:
        state.loss_scale = LossScale(**record["loss_scale"])
    state.progress = Progress(**record["progress"])
