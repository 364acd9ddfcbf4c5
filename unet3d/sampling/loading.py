"""Open an exported model."""

from pathlib import Path

import diffusers.utils.logging
from safetensors import SafetensorError

from unet3d.errors import InputError, JobError
from unet3d.pipeline import VolumePipeline


def find_export(path: Path) -> Path:
    """Accept a run folder or its `model` folder."""
    for folder in (path, path / "model"):
        if (folder / "model_index.json").is_file():
            return folder
    raise InputError(
        f"{path} holds no exported model. Give a run folder that has reached its first "
        "checkpoint, or the `model` folder inside one."
    )


def load_pipeline(path: Path) -> VolumePipeline:
    folder = find_export(path)
    diffusers.utils.logging.disable_progress_bar()
    try:
        return VolumePipeline.from_pretrained(folder, use_safetensors=True)
    except JobError:
        raise
    except (OSError, ValueError, KeyError, TypeError, RuntimeError, SafetensorError) as error:
        raise InputError(f"{folder} is damaged or incomplete: {error} Copy it again.") from None
