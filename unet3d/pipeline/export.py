"""An exported model's folder: what is saved in it, and what is checked before it is loaded."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from unet3d.model_kind import all_kinds
from unet3d.models.network import Network
from unet3d.runtime import plugins
from unet3d.runtime.atomic import write_text
from unet3d.runtime.errors import InputError
from unet3d.runtime.formats import read_record
from unet3d.runtime.integrity import require_whole_weights
from unet3d.runtime.permissions import note_input
from unet3d.runtime.plugins import TARGET, locate, require_trust
from unet3d.runtime.upgrades import upgrade_export_index

# Version 2 names the classes and the channels, and may hold a guide. Version 3 holds the
# model's spec, and says whether it copies its training scans.
FORMAT_VERSION = 3
INDEX, CODE = "model_index.json", "code"
_LOADED_FROM = "_name_or_path"  # diffusers stores the path that it loaded a part from.
_NETWORKS = ("unet", "guide")
_PLUGINS = ("network", "loss", "condition", "intensity")
_NETWORK_OPTIONS = ("torch_dtype", "dtype", "variant", "use_safetensors")
_HUB_OPTIONS = ("revision", "cache_dir", "token", "local_files_only", "force_download")
_SCHEDULERS = ("DDPMScheduler", "DDIMScheduler", "DPMSolverMultistepScheduler")
_NETWORK_CLASSES = [["unet3d", name] for name in ("UNet3DModel", "StageNetwork", "Network")]
_PARTS: dict[str, list[list[Any]]] = {
    "unet": [*_NETWORK_CLASSES],
    "guide": [[None, None], *_NETWORK_CLASSES],
    "scheduler": [["diffusers", name] for name in _SCHEDULERS],
    "autoencoder": [[None, None], ["unet3d", "Autoencoder3D"], ["unet3d", "MonaiAutoencoder"]],
}


def portable(section: dict[str, Any]) -> dict[str, Any]:
    """Return a config section whose class is named without the path of this machine."""
    return section | {TARGET: plugins.portable(section[TARGET])} if section.get(TARGET) else section


def class_names(unet: Any, has_guide: bool, autoencoder: Any) -> dict[str, Any]:
    """Name each part's class by its public name, so that the modules are free to move."""
    network = type(getattr(unet, "_orig_mod", unet))  # Without torch.compile's wrapper.
    target = plugins.target_of(network)
    public = ("unet3d", network.__name__ if plugins.is_own(target) else "Network")
    names = {
        "unet": public,
        "guide": public if has_guide else (None, None),
        "network": {TARGET: target},
    }
    if autoencoder is not None:
        names["autoencoder"] = ("unet3d", type(autoencoder).__name__)
    return names


def copy_code(folder: Path, parts: Iterable[object]) -> None:
    """Copy the files that define a user's own classes among these objects."""
    for part in parts:
        for name, source in plugins.source_of(type(getattr(part, "_orig_mod", part))).items():
            (folder / CODE).mkdir(parents=True, exist_ok=True)
            (folder / CODE / name).write_bytes(source)


def find_export(path: Path) -> Path:
    """Accept a run folder or its `model` folder."""
    for folder in (path, path / "model"):
        if (folder / INDEX).is_file():
            return folder
    raise InputError(
        f"{path} holds no exported model. Give a run folder that has reached its first "
        "checkpoint, or the `model` folder inside one."
    )


def _download(name: str, **options: Any) -> Path:
    from huggingface_hub import snapshot_download

    try:
        wanted = ["*.json", "*.safetensors", f"*{CODE}/*.py"]
        return Path(snapshot_download(name, allow_patterns=wanted, **options))
    except Exception as error:  # The hub's client raises many kinds, and its transport more.
        raise InputError(
            f"{name} is neither a folder nor a model that the Hugging Face hub gives "
            f"({type(error).__name__}). Check the path, or the name and your access to it."
        ) from None


def read_index(folder: Path) -> dict[str, Any]:
    """Refuse a file that would make diffusers import anything but our own parts."""
    note_input(folder / INDEX)  # Weights may give their patients away.
    record = upgrade_export_index(read_record(folder / INDEX, FORMAT_VERSION))
    sections = [record.get(name) or {} for name in _PLUGINS]
    if (
        any(record.get(part, [None, None]) not in kinds for part, kinds in _PARTS.items())
        or not isinstance(record.get("_class_name"), str)
        or not all(isinstance(s, dict) and isinstance(s.get(TARGET) or "", str) for s in sections)
    ):
        raise InputError(f"{folder / INDEX} does not describe a unet3d model.")
    return record


def _trusted_plugins(folder: Path, record: dict[str, Any], trusted: bool) -> dict[str, Any]:
    """Return the sections that name a class, each pointed at the export's copy of its file."""
    sections = {name: record[name] for name in _PLUGINS if (record.get(name) or {}).get(TARGET)}
    require_trust(folder, (section[TARGET] for section in sections.values()), trusted)
    return {
        name: section | {TARGET: locate(section[TARGET], [folder / CODE])}
        for name, section in sections.items()
    }


def network_options(options: dict[str, Any]) -> dict[str, Any]:
    """Return those of `from_pretrained`'s options that apply to any network."""
    return {key: options[key] for key in _NETWORK_OPTIONS if key in options}


def forget_paths(folder: Path) -> None:
    for path in folder.rglob("*.json"):
        if (config := json.loads(path.read_bytes())).pop(_LOADED_FROM, None) is not None:
            write_text(path, json.dumps(config, indent=2) + "\n")


def mark_as_copying(folder: Path) -> None:
    index = json.loads((folder / INDEX).read_bytes())
    marked = index | {"copies": True, "format_version": FORMAT_VERSION}
    write_text(folder / INDEX, json.dumps(marked, indent=2) + "\n")


def prepare_loading(
    name: str | os.PathLike[str], kind: type, trusted: bool, options: dict[str, Any]
) -> tuple[Path, Any, dict[str, Any]]:
    """Find and check an export. Return its folder, its class, and the options to load it with."""
    path = Path(name).expanduser()
    hub_options = {key: options[key] for key in _HUB_OPTIONS if key in options}
    options = {key: value for key, value in options.items() if key not in hub_options}
    if not path.exists() and isinstance(name, str):
        path = _download(name, **hub_options)
    folder = find_export(path)
    record = read_index(folder)
    if kind.__name__ == "VolumePipeline" != record["_class_name"]:  # It loads every kind of model.
        classes = (each.pipeline() for each in all_kinds())
        kind = next((each for each in classes if each.__name__ == record["_class_name"]), kind)
    plugins.require_own_class(folder, record["_class_name"], kind)
    if "unet" in options:
        record["network"] = None
        options.setdefault("guide", None)  # The stored one belongs to the stored network.
    sections = _trusted_plugins(folder, record, trusted)
    for part in (*_NETWORKS, "autoencoder"):
        for weights in folder.glob(f"{part}/[!.]*.safetensors"):
            require_whole_weights(weights)

    if record["unet"][1] == "Network" and "network" in sections:  # diffusers cannot import it.
        network = plugins.find_class("model", sections["network"][TARGET], Network)
        shared = network_options(options)
        for part in _NETWORKS:
            if part not in options and any(record.get(part, ())):
                # With low_cpu_mem_usage, buffers that are not saved would stay empty.
                options[part] = network.from_pretrained(
                    folder / part, low_cpu_mem_usage=False, **shared
                )
    return folder, kind, sections | options
