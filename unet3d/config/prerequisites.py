"""What training needs of a config, and planning does not."""

from pathlib import Path

from unet3d.config.schema import Config
from unet3d.runtime.errors import InputError
from unet3d.runtime.folders import require_utf8
from unet3d.runtime.limits import require_holdable
from unet3d.runtime.ownership import require_writable


def require_inputs(config: Config) -> None:
    data = config.data
    if config.needs_autoencoder:
        raise InputError(
            "space.autoencoder is not set. Train one first, by adding train.part=autoencoder to "
            "this command, then set space.autoencoder to that run's folder."
        )
    if data.root is None and not data.phantoms:
        raise InputError("data.root is not set. Add data.root=DIR, the folder with your scans.")
    if data.root is not None and not Path(data.root).expanduser().exists():
        raise InputError(f"data.root: {data.root} does not exist. Point it at your scans.")
    require_holdable("data.shape", data.shape)
    run_dir = Path(config.run.dir or "runs").expanduser()
    require_utf8(run_dir, "run.dir")
    require_writable(run_dir, "run.dir")
