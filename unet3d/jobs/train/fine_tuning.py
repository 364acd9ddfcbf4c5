"""`train.init_from`: start from the source's weights, and say what is kept and what differs."""

import json
import math
from pathlib import Path

from unet3d.config.build import Blueprint
from unet3d.config.build.spaces import export_with_same_latents
from unet3d.config.inheritance import differs, is_architecture, superseded
from unet3d.config.keys import as_keys, comparable, defaults
from unet3d.config.schema import Config
from unet3d.config.source_model import SourceModel, source_of
from unet3d.config.spec import gives_meaning
from unet3d.config.user_keys import is_within
from unet3d.diffusion.denoiser import network_channels
from unet3d.models.network import Network
from unet3d.pipeline import VolumePipeline
from unet3d.pipeline.export import read_index
from unet3d.runtime.errors import InputError, bullet_list
from unet3d.runtime.plugins import TARGET
from unet3d.structs import Channels
from unet3d.training.checkpoint import read_progress
from unet3d.training.finetuning import Source, initialise
from unet3d.training.weights import read_weights

# These say which kind of thing a section describes, and so are named whenever they change.
_KINDS = ("data.modality", f"data.intensity.{TARGET}", "space.name")
_CONDITION = ("condition.name", f"condition.{TARGET}")


def _source_channels(blueprint: Blueprint, export: Path | None) -> list[Channels]:
    own, space = blueprint.channels(), blueprint.space
    if export is None or not blueprint.samples:
        on_patches = bool(blueprint.patch)
        return [
            own,
            *(network_channels(space, Channels(), on_patches, told) for told in (True, False)),
        ]
    record = read_index(export)
    if record["channels"]:
        channels = Channels(**record["channels"])
    else:  # An export that does not name them has none but the package's own classes.
        channels = VolumePipeline.from_pretrained(export).denoiser.channels()
    if sum(name.startswith("volume/") for name in channels.generated) != space.channels:
        fix = f"space={record['space']['name']}"
        if factors := record["space"].get("factors"):
            fix += f" 'space.factors={json.dumps(factors, separators=(',', ':'))}'"
        raise InputError(
            f"train.init_from: {export} was trained in another space, so its weights do not fit "
            f"this run's volumes. Leave the space to it, or set {fix}."
        )
    return [channels]


def _inherited(config: Config, source: SourceModel) -> list[str]:
    """The source's settings that this run shares, where they are not the package's defaults."""
    own, theirs = comparable(as_keys(config)), source.keys | source.architecture()
    unused = "model" if config.trains_autoencoder else "autoencoder"
    return [
        f"{key}={value}"
        for key, value in own.items()
        if (gives_meaning(key) or is_architecture(key))
        and not is_within(key, [unused])
        and key in theirs
        and not differs(key, own, theirs)
        and value != defaults().get(key)
    ]


def changes_of_meaning(blueprint: Blueprint, source: SourceModel) -> list[str]:
    """The settings in which this run departs from its source, though the weights may well fit."""
    config = blueprint.config
    before, now = comparable(source.keys), comparable(as_keys(config))
    # The arguments of a class are listed only where they were set.
    known = {*before, *(key for key in now if before and key not in defaults())}
    unrelated = [*superseded(now, before), "space.autoencoder", "diffusion.shift"]
    if config.space.name != "wavelet":
        unrelated += ["space.factors", "space.detail_gain"]
    changed = [
        key
        for key in now | before
        if key in known and gives_meaning(key) and differs(key, before, now)
        if key in (*_KINDS, *_CONDITION) or not is_within(key, unrelated)
    ]
    if before.get("diffusion.shift"):
        now["diffusion.shift"] = blueprint.shift
        if not math.isclose(before["diffusion.shift"], blueprint.shift, rel_tol=1e-3):
            changed.append("diffusion.shift")
    is_latent = before.get("space.name") == config.space.name == "latent"
    if is_latent and not export_with_same_latents(config, blueprint.space):
        changed.append("space.autoencoder")
    # In another cohort, a label's number or a fitted condition may stand for something else.
    had_condition = any(before.get(key) not in (None, "none") for key in _CONDITION)
    if had_condition and "data.root" in before and differs("data.root", before, now):
        changed.append("data.root")
    return [
        f"{key}: {before.get(key, 'unset')} then, {now.get(key, 'unset')} now" for key in changed
    ]


def start_from_source(blueprint: Blueprint, network: Network) -> list[str]:
    """Load the source's weights into `network`. Return what to tell the user."""
    config = blueprint.config
    source = source_of(config)
    weights = read_weights(source.path, "train.init_from")
    channels = _source_channels(blueprint, source.export)
    is_described = source.is_described_for(str(config.model.class_name))
    kind = source.network.get("_class_name")
    changes = initialise(
        network, blueprint.channels(), Source(source.path, weights, channels, is_described, kind)
    )
    lines = []
    if inherited := _inherited(config, source):
        lines.append(f"As in train.init_from:\n{bullet_list(inherited, len(inherited))}")
    if changes:
        lines.append(f"Starting from the weights of {source.path}:\n{bullet_list(changes)}")
    if changes := changes_of_meaning(blueprint, source):
        lines.append(
            "Warning: the weights of train.init_from must adapt to these settings. To keep the "
            "source's, leave them out of your command and your experiment file.\n"
            + bullet_list(changes, len(changes))
        )
    if not source.keys:
        lines.append(
            f"Warning: {source.path} does not say how it was trained. Give this run its window, "
            "intensity scale, space, target and schedule yourself."
        )
    return lines


def source_copies(source: Path) -> bool:
    """Whether the model to fine-tune was seen to copy. This run cannot show that it has stopped."""
    if (source / "state.json").is_file():
        progress = read_progress(source)
        return progress.copies or progress.source_copies
    exports = filter(None, (part.export for part in SourceModel(source).parts))
    return any(read_index(folder)["copies"] for folder in exports)
