"""The jobs and the cohorts that cannot have an atlas."""

from collections.abc import Iterator

from unet3d.config.schema import Config
from unet3d.runtime.errors import InputError

FEWEST_PATIENTS = 10  # With fewer, the template and the modes would show single patients.


def require_enough(patients: int) -> None:
    if patients < FEWEST_PATIENTS:
        raise InputError(
            f"An atlas of {patients} training patients would show them. It needs "
            f"{FEWEST_PATIENTS}. Add scans, or use `unet3d audit --no-atlas`."
        )


def atlas_obstacles(config: Config) -> Iterator[str]:
    """Yield the reasons for which this job cannot have an atlas, whatever its network."""
    if len(config.data.channels or ()) > 1:
        yield "An atlas makes one image of each case. Name only one in data.channels."
    if config.condition.name not in ("none", "joint") or config.condition.class_name:
        yield "An atlas takes condition=none, or joint for labels. A joint one follows --masks too."
    if config.trains_autoencoder:
        yield "An autoencoder has no atlas. Use atlas.enabled=false with train.part=autoencoder."
