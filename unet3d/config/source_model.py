"""A trained model that a new run builds on. This imports no torch, so that it is quick."""

import json
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from unet3d.config.keys import flatten
from unet3d.config.schema import UNET, Config
from unet3d.config.spec import scale_keys
from unet3d.config.stored import part_folder, read_stored
from unet3d.runtime.errors import InputError

SOURCE_KEYS = ("train.init_from", "cascade.coarse")  # They name models that have seen scans.
_INDEX, _AUTOENCODER = "model_index.json", "Autoencoder3D"


def _read_object(file: Path) -> dict[str, Any]:
    return dict(json.loads(file.read_bytes()))


def autoencoder_keys(path: Path) -> dict[str, Any]:
    """The window and the intensity scale of the autoencoder at `path`, if it is one of ours."""
    for place in ("model/autoencoder", "autoencoder", "model", "."):
        with suppress(OSError, ValueError, TypeError):  # Opening the autoencoder reports these.
            record = _read_object(path / place / "config.json")
            return scale_keys(record) if record.get("_class_name") == _AUTOENCODER else {}
    return {}


@dataclass(frozen=True)
class SourceModel:
    """What `train.init_from` names: a run, an export, a checkpoint or a file of weights."""

    path: Path

    @cached_property
    def run(self) -> Path | None:
        """The run that it lies in, if any."""
        path = self.path.resolve()
        for folder in (path, *path.parents[:3]):
            if (folder / "split.json").is_file() and (folder / "config.yaml").is_file():
                return folder
        return None

    def _folders(self) -> list[Path]:
        """Where its descriptions may be, the nearest first."""
        folders = [self.path / "model", self.path]
        if self.path.is_file():
            # A config.json that lies beside any other file may describe something else.
            is_exported = self.path.name.startswith("diffusion_pytorch_model")
            folders = [self.path.parent, self.path.parent.parent] if is_exported else []
        if self.path.name == "unet":
            folders.append(self.path.parent)
        if self.run:
            folders.append(self.run / "model")
        return folders

    @cached_property
    def export(self) -> Path | None:
        """The pipeline's folder. One that diffusers saved for another library has no version."""
        for folder in self._folders():
            if (folder / _INDEX).is_file():
                with suppress(OSError, ValueError, TypeError):  # Damage is reported by `keys`.
                    if "_class_name" in (index := _read_object(folder / _INDEX)):
                        return folder if "format_version" in index else None
                return folder
        return None

    @cached_property
    def network(self) -> dict[str, Any]:
        """Its network's config.json, or an empty dict if it has none."""
        for folder in self._folders():
            for file in (folder / "unet" / "config.json", folder / "config.json"):
                with suppress(OSError, ValueError, TypeError):
                    if isinstance((record := _read_object(file)).get("_class_name"), str):
                        return record
        return {}

    @cached_property
    def parts(self) -> list["SourceModel"]:
        """A cascade's base model and each of its stages. Any other model is its own only part."""
        if self.export is None or not self.keys.get("cascade.factors"):
            return [self]
        earlier = SourceModel(self.export / "coarse").parts
        if self.run and self.export.resolve() == self.run / "model":
            # Their runs know their recipes and their scans, which their exports do not.
            runs = [part_folder(self.run, number) for number in range(len(earlier))]
            if all(run.is_dir() for run in runs):
                earlier = [SourceModel(run) for run in runs]
        return [*earlier, self]

    def whole_keys(self) -> dict[str, Any]:
        """Its `keys`. For a cascade, those of its base model, its final grid and its stages."""
        base, *stages = (part.keys for part in self.parts)
        if not stages:
            return base
        grid = ("data.shape", "data.spacing", "data.pooling")
        last = {k: v for k, v in stages[-1].items() if k in grid or k.startswith("cascade.")}
        return base | last | {"cascade.factors": [each["cascade.factors"][0] for each in stages]}

    def learnt_from(self) -> set[str]:
        """Return "scans", "phantoms" or both. Weights whose history is unknown saw scans."""
        with suppress(InputError, OSError, ValueError, TypeError, KeyError):
            if self.export:
                recorded = str(_read_object(self.export / _INDEX)["trained_on"]).split(" and ")
                return {kind if kind == "phantoms" else "scans" for kind in recorded}
            if self.run:  # An autoencoder's export records no history.
                keys = read_stored(self.run / "config.yaml")
                if not (keys["data.root"] or keys["train.init_from"]):
                    return {"phantoms"}
        return {"scans"}

    @property
    def is_autoencoder(self) -> bool:
        return self.network.get("_class_name") == _AUTOENCODER

    def is_described_for(self, target: str) -> bool:
        """Whether its config.json holds arguments of the class that `model._target_` names."""
        classes = [name.replace(":", ".").rpartition(".")[2] for name in (target, UNET)]
        return self.network.get("_class_name") in (*classes, _AUTOENCODER)

    def architecture(self) -> dict[str, Any]:
        section = "autoencoder." if self.is_autoencoder else "model."
        return flatten({k: v for k, v in self.network.items() if not k.startswith("_")}, section)

    @cached_property
    def keys(self) -> dict[str, Any]:
        """All that is known of how it was trained. A bare file of weights gives none."""
        keys = {}
        # Another model's export may have been copied into the run's folder.
        if self.run and (self.export is None or self.export.resolve() == self.run / "model"):
            keys = read_stored(self.run / "config.yaml")
        if self.is_autoencoder:
            used = ("data.", "train.", "autoencoder.")
            keys = {key: value for key, value in keys.items() if key.startswith(used)}
            return keys | scale_keys(self.network) | {"train.part": "autoencoder"}
        if self.export is None:
            return keys
        from unet3d.config.former_exports import implied_spec  # NumPy would slow down --help.

        try:
            index = _read_object(self.export / _INDEX)
            spec = dict(index.get("spec") or implied_spec(self.export, index))
            # A run's config may leave the shift to the grid, and its autoencoder may have moved.
            resolved = {"diffusion.shift": spec["diffusion.shift"]}
            if spec["space.name"] == "latent":
                resolved["space.autoencoder"] = str(self.export.absolute())
        except (OSError, ValueError, TypeError, KeyError, AttributeError, IndexError) as error:
            raise InputError(
                f"train.init_from: cannot read the settings of {self.export} "
                f"({type(error).__name__}: {error}). If a later unet3d wrote it, upgrade. "
                "Otherwise copy it again."
            ) from None
        return spec | keys | resolved


def source_of(config: Config) -> SourceModel:
    return SourceModel(Path(str(config.train.init_from)).expanduser())


def trained_on(config: Config, resumed_export: Path | None) -> str:
    """Say what a run's weights have learnt from, with the models that it builds on."""
    sources = [config.train.init_from, config.cascade.coarse]
    if config.space.name == "latent":
        sources.append(config.space.autoencoder)
    paths = [Path(source).expanduser() for source in sources if source]
    if resumed_export and (resumed_export / _INDEX).is_file():  # It outlives those models.
        paths = [resumed_export, *filter(Path.exists, paths)]
    kinds = {"scans" if config.data.root else "phantoms"}
    for path in paths:
        kinds |= SourceModel(path).learnt_from()
    return " and ".join(sorted(kinds, reverse=True))
