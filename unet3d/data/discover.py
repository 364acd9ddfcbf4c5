"""Find the cases of a cohort."""

from pathlib import Path

from unet3d.errors import InputError
from unet3d.structs import Case


def find_cases(root: Path) -> list[Case]:
    if not root.is_dir():
        raise InputError(f"data.root: {root} is not a folder. Point it at your scans.")
    paths = sorted(path for path in root.iterdir() if path.name.endswith((".nii", ".nii.gz")))
    if not paths:
        raise InputError(f"data.root: {root} holds no .nii or .nii.gz file.")
    return [Case(path.name, path) for path in paths]
