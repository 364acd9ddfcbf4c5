"""Write a chosen strategy as an experiment file."""

import json
from dataclasses import asdict

import numpy as np

from unet3d.checks.audit.strategies import Choice
from unet3d.config.keys import as_tree, defaults
from unet3d.config.schema import FORMAT_VERSION, CascadeConfig, Config

_LENGTHS = ("steps", "warmup_steps", "checkpoint_every", "validate_every", "validation_cases")
_PREVIEWS = ("preview_every", "preview_count")
_ALWAYS_WRITTEN = (
    *("root", "shape", "spacing", "spacing_tolerance"),
    *("window", "phantoms", "augment", "intensity"),
)


def _yaml(value: object) -> str:
    """JSON is YAML. `${` would start an interpolation, and YAML needs a dot in 1e-05."""
    if isinstance(value, float):
        return np.format_float_positional(value, trim="0")
    if isinstance(value, str):
        return json.dumps(value.replace("${", "\\${"), ensure_ascii=False)
    if isinstance(value, dict):
        return f"{{{', '.join(f'{_yaml(key)}: {_yaml(each)}' for key, each in value.items())}}}"
    return f"[{', '.join(map(_yaml, value))}]" if isinstance(value, list) else json.dumps(value)


def _sections(paired: Config) -> str:
    """The keys in which a model of pairs departs from the recipe."""
    tree = as_tree(paired)
    diffusion = ("shift", "sampling_steps", "step_placement", "autoguidance")
    sections = {
        "condition": tree["condition"],
        "diffusion": {k: tree["diffusion"][k] for k in diffusion},
    }
    return "".join(
        f"\n{name}:\n" + "".join(f"  {key}: {_yaml(value)}\n" for key, value in keys.items())
        for name, keys in sections.items()
    )


def _hardware(config: Config) -> str:
    lines = []
    if config.hardware.precision == "bf16":
        lines.append(
            "  precision: bf16 # This CPU has it natively. On another machine, use auto.\n"
        )
    if threads := config.hardware.threads:
        lines.append(f"  threads: {threads} # `accelerate launch` alone would use one.\n")
    return "".join(["\nhardware:\n", *lines]) if lines else ""


def _opening(config: Config, experiment: str, gpu_gib: float | None) -> str:
    """Return the file up to the end of its `data` section."""
    data, known = config.data, defaults()
    carried = "".join(
        f"  {key}: {_yaml(value)}\n"
        for key, value in asdict(data).items()
        # In fine-tuning, a key that is left out would be the source's, and not the default.
        if key not in _ALWAYS_WRITTEN and (value != known[f"data.{key}"] or config.train.init_from)
    )
    options = data.intensity.settings().items()
    carried += "  intensity:\n" + "".join(f"    {k}: {_yaml(value)}\n" for k, value in options)
    augment = "".join(f"    {key}: {_yaml(value)}\n" for key, value in asdict(data.augment).items())
    target = (
        f"a {gpu_gib:.0f} GiB card" if gpu_gib else "a CPU; pass --memory to size it for a card"
    )
    return f"""\
# @package _global_
# Proposed by `unet3d audit`. Sized for {target}.
defaults:
  - {experiment} # the recipe
  - _self_
  - override /data: folder

format_version: {FORMAT_VERSION}

data:
  root: {_yaml(data.root)}
  # Depth, height, width. With a spacing (mm), the middle of each scan is cropped or padded to the
  # shape. With `spacing: null`, each scan is resized whole.
  shape: {_yaml(data.shape)}
  spacing: {_yaml(data.spacing)}
  # An axis whose spacing is within this share of that one is cropped, and not interpolated.
  spacing_tolerance: {_yaml(data.spacing_tolerance)}
  # Values outside it are clipped.
  window: {_yaml(data.window)}
{carried}  # Set flip_probability to 0 where left and right differ, as in the chest and abdomen.
  augment:
{augment}"""


def _training(config: Config, timing: str) -> str:
    """`timing` says how the number of steps was found."""
    train = config.train
    lengths = "".join(f"  {key}: {getattr(train, key)}\n" for key in _LENGTHS + _PREVIEWS)
    if train.init_from:
        lengths += f"  init_from: {_yaml(train.init_from)}\n"
    if timing:
        lengths = f"  # {timing}\n{lengths}"
    return f"train:\n  batch_size: {train.batch_size} # for each process\n{lengths}"


def experiment_yaml(
    choice: Choice, gpu_gib: float | None, paired: Config | None = None, timing: str = ""
) -> str:
    config, model = choice.config, choice.config.model
    space = {
        "wavelet": f"  factors: {_yaml(config.space.factors)}\n",
        "latent": "  autoencoder: null # the folder of a run with train.part=autoencoder\n"
        f"autoencoder:\n  factors: {_yaml(config.autoencoder.factors)}\n",
    }.get(config.space.name, "")
    scored = 0 if paired else config.train.quality_samples
    return f"""\
{_opening(config, choice.experiment, gpu_gib)}
# The strategy is {choice.reason}. See docs/large-volumes.md.
space:
  name: {config.space.name}
{space}
model:
  # A level is 2D while slices are at least twice as thick as pixels.
  block_out_channels: {_yaml(model.block_out_channels)}
  down_block_types: [{", ".join(model.down_block_types)}]
  up_block_types: [{", ".join(model.up_block_types)}]

{_training(config, timing)}\
  quality_samples: {scored} # scored at each validation, to choose the best
{_hardware(config)}{_sections(paired) if paired else ""}"""


def lesion_yaml(config: Config, gpu_gib: float | None, timing: str = "") -> str:
    network = "".join(f"  {key}: {_yaml(value)}\n" for key, value in config.model.options.items())
    return f"""\
{_opening(config, "lesions", gpu_gib)}
# `factors` are the voxels in a block of the network's coarse level. See docs/lesions.md.
model:
{network}
{_training(config, timing)}{_hardware(config)}"""


def cascade_yaml(cascade: CascadeConfig) -> str:
    changed = "".join(
        f"  {key}: {_yaml(value)}\n"
        for key, value in asdict(cascade).items()
        if key not in ("factors", "steps") and value != defaults()[f"cascade.{key}"]
    )
    return f"""
# `model` and `train` above are the base model's, on a coarser grid. See docs/cascade.md.
cascade:
  factors: {_yaml(cascade.factors)} # depth, height, width of each stage, coarsest first
  steps: {_yaml(cascade.steps)}
{changed}"""
