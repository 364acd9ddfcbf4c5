"""Fine-tuning: take from the source model whatever gives its weights their meaning.

The user's own choice of a key wins, except for the architecture. A run that resumes inherits from
its own stored config instead, so it outlives its source and goes on exactly as it began.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from unet3d.config.former_values import with_former_values
from unet3d.config.keys import defaults, plugin_section
from unet3d.config.safeguards import with_air_margin, with_told_augmentation
from unet3d.config.schema import UNET
from unet3d.config.source_model import SourceModel, autoencoder_keys
from unet3d.config.spec import gives_meaning, is_recipe
from unet3d.config.stored import read_first_part, read_resumed
from unet3d.config.user_keys import UserKeys, is_within
from unet3d.runtime.errors import InputError
from unet3d.runtime.plugins import TARGET, is_own, portable

Keys = Mapping[str, Any]

_NETWORK, _CONDITION, _SCALE = (f"{s}.{TARGET}" for s in ("model", "condition", "data.intensity"))
# Where the keys on the left change, the source's values for those on the right no longer apply.
_DEPENDENTS = {
    ("data.modality",): ("data.window", "data.intensity", "data.channels", "data.source_modality"),
    (_SCALE,): ("data.intensity",),
    ("space.name",): ("space",),
    ("condition.name", _CONDITION): (
        *("condition", "data.labels", "data.label_names", "data.source_modality"),
    ),
}
# A network's sizes follow from the data, and the rest are choices of training.
_NOT_ARCHITECTURE = {
    *("in_channels", "out_channels", "vector_channels", "label_channels", "format_version"),
    *("shape", "sample_size", "sample_depth", "window", "dropout", "zero_init"),
    *("predicted_channels", "patch", "edge_weight", "kl_weight", "intensity", TARGET),
}


def is_architecture(key: str) -> bool:
    section, _, name = key.partition(".")
    return section in ("model", "autoencoder") and name.split(".")[0] not in _NOT_ARCHITECTURE


def differs(key: str, first: Keys, second: Keys) -> bool:
    """A class is the same wherever its file lies."""
    values = [keys.get(key) for keys in (first, second)]
    if key.endswith(TARGET):
        values = [value and portable(str(value)) for value in values]
    return values[0] != values[1]


def superseded(keys: Keys, source: Keys) -> list[str]:
    """The source's keys and sections that belong to a choice which `keys` does not share."""
    names: list[str] = []
    for kind, dependents in _DEPENDENTS.items():
        if any(key in source and differs(key, keys, source) for key in kind):
            names += dependents
    return names


def _keeps_kind(kind: Sequence[str], keys: Keys, source: Keys, chosen: UserKeys) -> bool:
    """Whether the config keeps its own modality, scale, space or condition, whichever `kind` is."""
    section = plugin_section(kind[-1])
    has_arguments = any(is_within(key, [str(section)]) for key in keys.keys() - defaults().keys())
    if has_arguments and differs(f"{section}.{TARGET}", keys, defaults()):
        return True  # They are meant for the class that the experiment names.
    # Code from outside the package runs only if the user names it.
    target = source.get(f"{section}.{TARGET}")
    return any(key in chosen for key in kind) or bool(target and not is_own(str(target)))


def _recipe_needed(source: Keys) -> list[str]:
    """The keys of the source's recipe that another experiment's would not suit."""
    needed = []
    if source.get("data.augment.tell_model"):  # Or half of the samples would be mirror images.
        needed.append("data.augment.tell_model")
    if source.get("diffusion.times") == "last":  # A regressor has no use for guidance.
        needed += ["condition.drop_probability", "diffusion.autoguidance"]
    return needed


def _with_settings(keys: Keys, source: Keys, chosen: UserKeys) -> dict[str, Any]:
    kept: list[str] = []
    for kind, dependents in _DEPENDENTS.items():
        if _keeps_kind(kind, keys, source, chosen):
            kept += kind
            if any(key in source and differs(key, keys, source) for key in kind):
                kept += dependents
    result, needed = dict(keys), _recipe_needed(source)
    for key, value in source.items():
        is_wanted = gives_meaning(key) or key in needed
        is_wanted |= is_recipe(key) and not chosen.names_experiment
        if is_wanted and key not in chosen and not is_within(key, kept):
            result[key] = value
    zoom = "data.augment.zoom_probability"
    became_latent = result["space.name"] == "latent" and keys["space.name"] != "latent"
    if became_latent and zoom not in chosen:
        result[zoom] = 0.0  # As `space=latent` would have set it.
    return result


def _with_architecture(keys: Keys, architecture: Keys, network: str) -> dict[str, Any]:
    """`network` is the class that has this architecture. Any but the UNet has further keys."""
    ours = portable(str(keys[_NETWORK]))
    is_same_class = portable(network) == ours != UNET
    section = "autoencoder" if keys["train.part"] == "autoencoder" else "model"
    result = dict(keys)
    for key, value in architecture.items():
        is_known = key in defaults() or is_same_class
        if is_known and is_within(key, [section]) and is_architecture(key):
            result[key] = value
    return result


def _with_network(keys: Keys, network: str, chosen: UserKeys) -> Keys:
    """Take one of the package's own network classes, and drop the arguments of any other."""
    if not is_own(network) or network == keys[_NETWORK] or _NETWORK in chosen:
        return keys
    shared = {k: v for k, v in keys.items() if k in defaults() or not is_within(k, ["model"])}
    return shared | {_NETWORK: network}


def _fine_tuned(keys: Keys, source: SourceModel, chosen: UserKeys) -> dict[str, Any]:
    if keys["train.part"] == "autoencoder" and not source.is_autoencoder:
        return dict(keys)  # Its weights will be refused.
    settings = source.whole_keys()
    source = source.parts[0]  # The keys of `model` describe a cascade's base.
    ours = str(keys[_NETWORK])
    theirs = str(settings.get(_NETWORK, ours))
    if portable(theirs) != portable(ours) and not is_own(theirs):
        raise InputError(
            f"train.init_from: {source.path} holds a {portable(theirs)}, which is code from "
            "outside unet3d. If you trust it, name it yourself: use its experiment file, or set "
            f"{_NETWORK}."
        )
    result = _with_settings(_with_network(keys, theirs, chosen), settings, chosen)
    if not source.is_described_for(str(result[_NETWORK])):
        return result
    return _with_architecture(result, source.architecture(), theirs)


def _with_scale(keys: Keys, source: Keys, chosen: UserKeys) -> dict[str, Any]:
    """Take the window and the intensity scale alone, as a frozen autoencoder needs them."""
    scale = {k: v for k, v in source.items() if is_within(k, ["data.window", "data.intensity"])}
    if not scale:
        return dict(keys)
    # Arguments that came from train.init_from belong to that model's scale.
    own = {
        key: value
        for key, value in keys.items()
        if key in defaults() or key in chosen or not is_within(key, ["data.intensity"])
    }
    return _with_settings(own, scale, chosen)


def inherit(keys: Keys, chosen: UserKeys, run: Path | None) -> dict[str, Any]:
    """Return the composed `keys` with what they inherit. `run` is the run's folder, if named."""
    stored = read_resumed(run) if run else None
    begun = stored or (read_first_part(run) if run else {})
    result = with_former_values(keys, begun, chosen.typed)
    if stored and stored["train.init_from"]:
        network = str(stored.get(_NETWORK, UNET))
        result = _with_settings(_with_network(result, network, chosen), stored, chosen)
        result = _with_architecture(result, stored, network)
        result["train.init_from"] = keys["train.init_from"] or stored["train.init_from"]
    elif stored is None and keys["train.init_from"]:
        source = SourceModel(Path(str(keys["train.init_from"])).expanduser())
        result = _fine_tuned(result, source, chosen)
    autoencoder = result["space.autoencoder"]
    if result["space.name"] == "latent" and autoencoder and result["train.part"] != "autoencoder":
        scale = stored or autoencoder_keys(Path(str(autoencoder)).expanduser())
        result = _with_scale(result, scale, chosen)
    return with_told_augmentation(with_air_margin(result, begun), begun, chosen)
