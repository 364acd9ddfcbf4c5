"""One checkpoint: a folder of safetensors files and a record with their checksums."""

import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path

from safetensors.torch import load_file, save_file
from torch import Tensor

from unet3d.errors import InputError
from unet3d.runtime.atomic import atomic_folder
from unet3d.runtime.formats import NewerFormatError, read_record, write_record
from unet3d.training.state import Progress, TrainState

FORMAT_VERSION = 1
_RECORD = "state.json"
_OPTIMIZER = "optimizer."
_SUFFIX = ".safetensors"


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while chunk := file.read(1 << 24):
            checksum = zlib.crc32(chunk, checksum)
    return checksum


def _tensor_files(state: TrainState) -> Iterator[tuple[str, dict[str, Tensor]]]:
    """No file is larger than the model, which bounds the host memory that a save needs."""
    yield "model", state.pipeline.unet.state_dict()
    yield "ema", state.average.unet.state_dict()
    moments: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for name, parameter in state.pipeline.unet.named_parameters():
        for kind, tensor in state.optimizer.state.get(parameter, {}).items():
            moments[_OPTIMIZER + kind][name] = tensor
    yield from moments.items()


def size_in_bytes(state: TrainState) -> int:
    return sum(tensor.nbytes for _, tensors in _tensor_files(state) for tensor in tensors.values())


def save_checkpoint(folder: Path, state: TrainState, on_file: Callable[[str], object]) -> None:
    checksums = {}
    with atomic_folder(folder) as partial:
        for name, tensors in _tensor_files(state):
            path = partial / (name + _SUFFIX)
            on_file(str(folder / path.name))
            save_file({key: each.contiguous() for key, each in tensors.items()}, path)
            checksums[path.name] = _checksum(path)
        record = {"progress": asdict(state.progress), "scaler": state.scaler.state_dict()}
        write_record(partial / _RECORD, FORMAT_VERSION, {**record, "crc32": checksums})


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


def load_checkpoint(folder: Path, state: TrainState) -> None:
    record = read_record(folder / _RECORD, FORMAT_VERSION)
    model = state.pipeline.unet
    model.load_state_dict(load_file(folder / f"model{_SUFFIX}"))
    state.average.unet.load_state_dict(load_file(folder / f"ema{_SUFFIX}"))

    # Moments are stored by name and hyperparameters not at all: those come from the config.
    names = {parameter: name for name, parameter in model.named_parameters()}
    parameters = [each for group in state.optimizer.param_groups for each in group["params"]]
    moments: dict[int, dict[str, Tensor]] = defaultdict(dict)
    for file in record["crc32"]:
        if file.startswith(_OPTIMIZER):
            kind, stored = file[len(_OPTIMIZER) : -len(_SUFFIX)], load_file(folder / file)
            for index, parameter in enumerate(parameters):
                if (tensor := stored.get(names[parameter])) is not None:
                    # A copy, laid out as its parameter, that does not keep the file mapped.
                    same_shape = tensor.shape == parameter.shape
                    moments[index][kind] = (
                        parameter.detach().clone().copy_(tensor) if same_shape else tensor.clone()
                    )
    state.optimizer.load_state_dict({**state.optimizer.state_dict(), "state": moments})
    if record["scaler"]:
        state.scaler.load_state_dict(record["scaler"])
    state.progress = Progress(**record["progress"])
