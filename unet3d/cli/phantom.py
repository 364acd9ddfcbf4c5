"""Write procedural pelvic CT phantoms and their label masks."""

import argparse

from unet3d.cli.arguments import at_most, positive, user_path
from unet3d.runtime.console import progress_bar, say
from unet3d.runtime.errors import InputError
from unet3d.runtime.limits import MOST_PHANTOMS, require_holdable
from unet3d.runtime.outputs import claim_folder
from unet3d.runtime.ownership import require_writable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--out", type=user_path, required=True, metavar="DIR", help="gets imagesTr and labelsTr")
    add("--count", type=at_most(MOST_PHANTOMS), default=32, help="how many cases (default: 32)")
    add("--seed", type=int, default=0, help="training on data=phantom uses 0 (default: 0)")
    add("--shape", type=positive, nargs=3, metavar=("D", "H", "W"), help="default: 24 96 144")
    add("--overwrite", action="store_true", help="replace phantoms that are already in --out")


def run(options: argparse.Namespace) -> int:
    require_writable(options.out, "--out")
    require_holdable("--shape", options.shape or ())
    from unet3d.data.phantom import (
        DEFAULT_SHAPE,
        is_phantom,
        phantom_ledger,
        phantom_paths,
        write_phantoms,
    )

    indices = list(range(options.count))
    depth, height, width = options.shape or DEFAULT_SHAPE
    with claim_folder(options.out, "--out", ["imagesTr", "labelsTr"]):
        paths = [path for index in indices for path in phantom_paths(options.out, index)]
        for path in paths:
            phantom_ledger(options.out).require(path, "--out")
        present = [path for path in paths if path.exists()]
        # Those that a stopped command left are the same again, so it may simply be repeated.
        is_unfinished = len(present) < len(paths) and all(
            is_phantom(path, options.seed, (depth, height, width)) for path in present
        )
        if present and not (options.overwrite or is_unfinished):
            raise InputError(f"{present[0]} exists. Choose another --out, or pass --overwrite.")
        with progress_bar("Drawing phantoms", options.count, "case") as bar:
            for _ in write_phantoms(options.out, indices, options.seed, (depth, height, width)):
                bar.update()
    say(f"Wrote {options.count} phantoms to {options.out}.")
    return 0
