"""Find out whether samples help a segmenter, against strong data augmentation."""

import argparse

from unet3d.cli.arguments import (
    add_hardware_arguments,
    at_most,
    not_negative,
    positive,
    require_model,
    require_present,
    user_path,
)
from unet3d.runtime.console import printable, say
from unet3d.runtime.errors import InputError
from unet3d.runtime.ownership import Ledger, require_writable

_RESULTS = "utility.json"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("labelled", type=user_path, metavar="LABELLED", help="the scans that the baseline sees")
    add("overrides", nargs="*", metavar="KEY=VALUE", help="as in data.labels=[tumour]")
    add("--test", type=user_path, required=True, metavar="DIR", help="other labelled patients")
    add("--out", type=user_path, required=True, metavar="DIR", help=f"gets {_RESULTS}")
    add("--ceiling", type=user_path, metavar="DIR", help="more labelled scans, for an upper bound")
    add("--synthetic", type=user_path, metavar="DIR", help="labelled samples")
    add("--run", type=user_path, metavar="RUN", help="the run that made them")
    add("--steps", type=positive, default=1000, help="of each segmenter (default: 1000)")
    add("--seeds", type=at_most(100), default=3, help="segmenters for each arm (default: 3)")
    add(
        "--voxel", type=not_negative, metavar="MM", help="their voxels (default: coarse, for a CPU)"
    )
    add("--patch", type=at_most(256), default=32, help="their patches' side, in voxels (32)")
    add_hardware_arguments(parser)


def run(options: argparse.Namespace) -> int:
    if not options.labelled.exists():
        raise InputError(f"{options.labelled} does not exist. Check the path.")
    require_present(options, "test", "ceiling", "synthetic")
    if (options.synthetic is None) != (options.run is None):
        raise InputError("Give --synthetic and --run together: the run says what its model saw.")
    if options.run:
        require_model(options.run)
    if options.seeds < 2:
        raise InputError("--seeds is 1. An interval needs two or more.")
    if others := [each for each in options.overrides if not each.lstrip("+").startswith("data.")]:
        raise InputError(f"{others[0]} does not apply. Only data keys do, as in data.labels=[a].")
    Ledger(options.out, "utility").require(options.out / _RESULTS, "--out")
    require_writable(options.out, "--out")
    from unet3d.config.load import load_config
    from unet3d.jobs.utility.job import UtilityOptions, measure_utility

    report = measure_utility(UtilityOptions.of(options), load_config(options.overrides).data)
    print(printable(str(report)), flush=True)
    say(f"Each patient's Dice: {options.out / _RESULTS}")
    return 0
