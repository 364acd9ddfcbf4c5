"""Keys whose values are sound alone and cannot work together."""

from collections.abc import Iterator
from importlib.util import find_spec

from unet3d.config.schema import UNET, Config, DiffusionConfig
from unet3d.model_kind import all_kinds
from unet3d.models.layout import read_layout
from unet3d.runtime.errors import InputError
from unet3d.structs import MASK, RESERVED_NAMES, SOURCE


def _recipe_problems(diffusion: DiffusionConfig) -> Iterator[str]:
    if not diffusion.zero_terminal_snr and diffusion.schedule != "straight":
        return
    cause = "diffusion.zero_terminal_snr" if diffusion.zero_terminal_snr else "diffusion.schedule"
    if diffusion.target == "noise":
        yield (
            f"{cause} ends in pure noise, where predicting the noise says nothing of the volume. "
            "Use diffusion.target=v."
        )
    elif diffusion.min_snr is not None:
        yield (
            f"{cause} ends in pure noise, which diffusion.min_snr weighs at 0, so the first "
            "sampling step would never be trained. Use diffusion.min_snr=null."
        )


def _space_problems(config: Config) -> Iterator[str]:
    data, space, autoencoder = config.data, config.space, config.autoencoder
    if len(autoencoder.widths) != (halvings := max(autoencoder.factors).bit_length() - 1):
        yield f"autoencoder.widths needs {halvings} widths for these autoencoder.factors."
    if config.trains_autoencoder:
        return
    is_whole = not data.patch and space.name != "latent"
    if data.augment.affine_probability and not (is_whole and data.augment.tell_model):
        yield (
            "data.augment.affine_probability needs data.augment.tell_model=true, and whole volumes "
            "in voxel or wavelet space. Use 0."
        )
    if space.name == "latent":
        if data.patch:
            yield "data.patch works in voxel and wavelet space. Use null with space=latent."
        if data.augment.zoom_probability:
            yield "Latents are cached and cannot be zoomed. Use data.augment.zoom_probability=0."
        if (config.diffusion.target, config.diffusion.schedule) == ("noise", "cosine"):
            yield (
                "The cosine schedule magnifies an error in the predicted noise 20,000 times, and "
                "latents cannot be clipped. Use diffusion.target=v."
            )
    factors = space.factors if space.name == "wavelet" else (1, 1, 1)
    # An atlas's recipe has one patch for any grid, so there it is cut to fit.
    patch = data.example_shape if config.atlas.enabled else data.patch or data.shape
    sides = zip(patch, data.shape, factors, strict=True)
    if any(side > size or (side < size and side % factor) for side, size, factor in sides):
        yield (
            f"data.patch is {data.patch}. Use at most data.shape, {data.shape}, and in wavelet "
            "space multiples of space.factors."
        )


def _image_problems(config: Config) -> Iterator[str]:
    data, diffusion, condition = config.data, config.diffusion, config.condition
    if data.modality != "ct" and (data.hu_slope, data.hu_intercept) != (1, 0):
        yield "data.hu_slope and data.hu_intercept apply to CT alone. Leave them at 1 and 0."
    if taken := {*RESERVED_NAMES, MASK, SOURCE, "class"}.intersection(
        map(str.casefold, (data.channels or [])[1:])
    ):
        yield f"data.channels cannot name a further channel {min(taken)!r}. Rename it."
    is_given = condition.class_name or condition.name not in ("none", "joint")
    if diffusion.times == "last" and not (is_given and diffusion.target == "clean"):
        yield "A regressor needs diffusion.target=clean, and a condition such as condition=image."


def conflicts(config: Config) -> Iterator[str]:
    for kind in all_kinds():
        yield from kind.problems(config)
    yield from _image_problems(config)
    yield from _space_problems(config)
    steps = {
        "diffusion.sampling_steps": config.diffusion.sampling_steps,
        "train.preview_steps": config.train.preview_steps,
    }
    for key, count in steps.items():
        if count > config.diffusion.timesteps:
            yield f"{key} is {count}. Use at most diffusion.timesteps."
    yield from _recipe_problems(config.diffusion)
    condition = config.condition
    is_given = condition.class_name or condition.name not in ("none", "joint")
    if condition.guidance != 1 and not (is_given and condition.drop_probability):
        yield (
            "condition.guidance needs a mask, class or inpaint condition, and a "
            "condition.drop_probability above 0. Use 1."
        )
    if condition.class_name and condition.name != "none":
        yield (
            f"condition={condition.name} would be ignored, since condition._target_ names a class. "
            "Keep one. A class of your own can read a mask too."
        )
    if config.run.wandb_project and find_spec("wandb") is None:
        yield 'run.wandb_project is set, but wandb is missing. Run pip install ".[wandb]".'
    hardware = config.hardware
    if hardware.cpu_offload and hardware.sharding != "full":
        yield "hardware.cpu_offload needs hardware.sharding=full. Add it."
    if hardware.checkpoint_levels and not hardware.gradient_checkpointing:
        yield "hardware.checkpoint_levels needs hardware.gradient_checkpointing=true. Add it."
    if hardware.sharding == "full" and config.train.optimizer == "muon":
        yield "hardware.sharding=full splits the matrices that Muon needs whole. Use optimizer."
    model = config.model
    if model.class_name != UNET:
        return
    try:
        read_layout(
            model.down_block_types,
            model.up_block_types,
            model.block_out_channels,
            model.norm_num_groups,
        )
    except InputError as error:
        yield f"model.{error}"
