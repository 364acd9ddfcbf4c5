"""Show where the cache of scans is and how large it is, or clear it."""

import argparse

from unet3d.cli.arguments import add_config_arguments
from unet3d.runtime.console import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--clear", action="store_true", help="remove every entry that no running job uses")
    add_config_arguments(parser)


def run(options: argparse.Namespace) -> int:
    from unet3d.config.data import volume_cache
    from unet3d.config.load import load_config
    from unet3d.data.preparation.cache_folder import entries_in, open_folder, size_of

    folder = volume_cache(load_config(options.overrides, options.config_dir).data).folder
    lines = []
    if folder.is_dir() and options.clear:
        lines.append(f"Removed {open_folder(folder).clear():,} entries.")
    elif folder.is_dir() and (dropped := open_folder(folder).drop_stale()):
        lines.append(f"Removed {dropped:,} entries whose scans are gone or have changed.")
    count = len(entries_in(folder))
    lines.append(f"{folder} holds {count:,} entries, in {size_of(folder) / 2**20:,.1f} MiB.")
    if count and options.clear:
        lines.append(
            "A running job uses them, or their disk cannot lock files. Once no job is running, "
            "clear it again or delete the folder."
        )
    elif count:
        lines.append("They are copies of your scans. --clear removes them.")
    print(printable("\n".join(lines)))
    return 0
