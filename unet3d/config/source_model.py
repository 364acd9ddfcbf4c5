"""The settings of a trained model, as config keys. It imports no torch, so that it is quick."""

import json
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from unet3d.config.keys import defaults, flatten
from unet3d.config.schema import LINEAR_SCALE, UNET, Config
from unet3d.config.stored import part_folder, read_stored
from unet3d.runtime.errors import InputError
from unet3d.runtime.plugins import TARGET
from unet3d.structs import AFFINE, AUGMENTATION, STAGE

_INDEX, _AUTOENCODER, _STAGE = "model_index.json", "Autoencoder3D", "StageNetwork"
_TARGETS = {"epsilon": "noise", "sample": "clean", "v_prediction": "v", "flow_prediction": "flow"}
_SCHEDULES = {"linear": "linear", "squaredcos_cap_v2": "cosine"}
_DIFFUSION = ("sampler", "sampling_steps", "step_placement", "autoguidance", "times", "min_snr")
_FRAMING = (
    *("spacing", "spacing_tolerance", "pooling"),
    *("crop", "crop_margin", "channels", "source_modality"),
)


def _read_object(file: Path) -> dict[str, Any]:
    return dict(json.loads(file.read_bytes()))


def _unshifted_schedules(count: int) -> dict[tuple[str, bool], np.ndarray]:
    """The alphas_cumprod of each `diffusion.schedule`, with and without a zero terminal SNR."""
    times = np.arange(count + 1) / count
    cosine = np.cos((times + 0.008) / 1.008 * np.pi / 2) ** 2
    betas = {
        "linear": np.linspace(1e-4, 0.02, count),
        "cosine": np.minimum(1 - cosine[1:] / cosine[:-1], 0.999),
    }
    schedules = {("straight", False): ((1 - times) ** 2 / ((1 - times) ** 2 + times**2))[1:]}
    for name, each in betas.items():
        alpha = np.cumprod(1 - each) ** 0.5
        schedules[name, False] = alpha**2
        schedules[name, True] = ((alpha - alpha[-1]) * alpha[0] / (alpha[0] - alpha[-1])) ** 2
    return schedules


def schedule_of(scheduler: dict[str, Any]) -> tuple[str, bool, float]:
    """Return the schedule, its zero terminal SNR and its shift, from a scheduler's config.

    A shifted schedule is stored as its betas alone, so each candidate's shift is solved for at the
    middle timestep, and the candidate is then compared at every timestep.
    """
    if scheduler.get("trained_betas") is None:
        name = _SCHEDULES[scheduler["beta_schedule"]]
        return name, bool(scheduler.get("rescale_betas_zero_snr")), 1.0
    stored = np.cumprod(1 - np.array(scheduler["trained_betas"]))
    count = len(stored)
    times, middle = np.arange(1, count + 1) / count, (count - 1) // 2
    errors = {}
    for (name, zero_snr), plain in _unshifted_schedules(count).items():
        if (plain[-1] == 0) == (stored[-1] == 0):
            noise_ratio = (1 / stored[middle] - 1) / (1 / plain[middle] - 1)
            shift = float(f"{noise_ratio ** (0.5 / times[middle]):.5g}")
            shifted = plain / (plain + (1 - plain) * shift ** (2 * times))
            errors[name, zero_snr, shift] = np.abs(shifted - stored).max()
    best = min(errors, key=errors.__getitem__)
    if not errors[best] < 1e-3:
        raise ValueError("its noise schedule is none of unet3d's")
    return best


def _scale_keys(record: dict[str, Any]) -> dict[str, Any]:
    keys = flatten(record.get("intensity") or {TARGET: LINEAR_SCALE}, "data.intensity.")
    return keys | ({"data.window": record["window"]} if record.get("window") else {})


def _augmentation_keys(index: dict[str, Any]) -> dict[str, Any]:
    """A condition's own vector comes with augmentation labels, whether they were used or not."""
    vector = (index.get("channels") or {}).get("vector")
    if vector in ([], [*AUGMENTATION], [*AUGMENTATION, *AFFINE]):
        return {"data.augment.tell_model": bool(vector)}
    return {}


def _export_keys(folder: Path) -> dict[str, Any]:
    index = _read_object(folder / _INDEX)
    scheduler = _read_object(folder / "scheduler" / "scheduler_config.json")
    schedule, zero_snr, shift = schedule_of(scheduler)
    framing, space, vocabulary = index["framing"], index["space"], index["vocabulary"]
    condition = {k: v for k, v in index["condition"].items() if k not in ("fitted", STAGE)}
    named = [name for name, value in vocabulary.get("labels", {}).items() if value]
    keys = {
        "data.modality": index.get("modality", "ct"),
        "data.shape": index["shape"],
        "data.patch": index["patch"],
        "data.labels": named if vocabulary.get("ignored") else None,
        **{f"data.{name}": framing.get(name, defaults()[f"data.{name}"]) for name in _FRAMING},
        **_scale_keys(index),
        **_augmentation_keys(index),
        "diffusion.timesteps": scheduler["num_train_timesteps"],
        "diffusion.target": _TARGETS[scheduler["prediction_type"]],
        "diffusion.schedule": schedule,
        "diffusion.zero_terminal_snr": zero_snr,
        "diffusion.shift": shift,
        **{f"diffusion.{name}": index[name] for name in _DIFFUSION if name in index},
        **{key: value for key, value in defaults().items() if key.startswith("condition.")},
        **flatten(condition, "condition."),
        "space.name": space["name"],
    }
    if space["name"] == "wavelet":
        keys |= {f"space.{name}": space[name] for name in ("factors", "detail_gain")}
    if space["name"] == "latent":
        keys["space.autoencoder"] = str(folder.absolute())
    return keys


def _stage_keys(network: dict[str, Any]) -> dict[str, Any]:
    return {
        "cascade.factors": [network["factors"]],
        "cascade.widths": network["widths"],
        "cascade.blocks": network["coarse_blocks"],
        "data.patch": network["shape"],
    }


def autoencoder_keys(path: Path) -> dict[str, Any]:
    """The window and the intensity scale of the autoencoder at `path`, if it is one of ours."""
    for place in ("model/autoencoder", "autoencoder", "model", "."):
        with suppress(OSError, ValueError, TypeError):  # Opening the autoencoder reports these.
            record = _read_object(path / place / "config.json")
            return _scale_keys(record) if record.get("_class_name") == _AUTOENCODER else {}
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

    @property
    def _is_stage(self) -> bool:
        """A lesion model has a stage's network too, but nothing coarser."""
        if self.export is None or self.network.get("_class_name") != _STAGE:
            return False
        with suppress(OSError, ValueError, TypeError, KeyError):  # Damage is reported by `keys`.
            return STAGE in _read_object(self.export / _INDEX)["condition"]
        return True

    @cached_property
    def parts(self) -> list["SourceModel"]:
        """A cascade's base model and each of its stages. Any other model is its own only part."""
        if self.export is None or not self._is_stage:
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
            return keys | _scale_keys(self.network) | {"train.part": "autoencoder"}
        if self.export is None:
            return keys
        try:
            exported = _export_keys(self.export)
            network = _read_object(self.export / _INDEX).get("network") or {}
            exported[f"model.{TARGET}"] = network.get(TARGET, UNET)
            if self._is_stage:
                exported |= _stage_keys(self.network)
            elif self.network.get("_class_name") == _STAGE:
                exported["data.patch"] = self.network["shape"]
        except (OSError, ValueError, TypeError, KeyError, AttributeError, IndexError) as error:
            raise InputError(
                f"train.init_from: cannot read the settings of {self.export} "
                f"({type(error).__name__}: {error}). If a later unet3d wrote it, upgrade. "
                "Otherwise copy it again."
            ) from None
        # A run's own words are the more exact. But its shift may be null, for whatever the grid
        # asks, and the autoencoder that it names may have moved.
        resolved = {
            k: exported[k] for k in ("diffusion.shift", "space.autoencoder") if k in exported
        }
        return exported | keys | resolved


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
