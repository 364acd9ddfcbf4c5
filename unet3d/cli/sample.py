"""Write synthetic volumes in HU from a trained model."""

import argparse

from unet3d.cli.arguments import add_model_arguments, positive, user_path
from unet3d.runtime.console import say

_JOIN_SECONDS = 120


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("run", type=user_path, metavar="RUN", help="a run folder, or the model folder inside one")
    add("--out", type=user_path, required=True, metavar="DIR", help="where to write *.nii.gz")
    add("--count", type=positive, default=4, help="how many volumes (default: 4)")
    add_model_arguments(parser)
    add("--sampler", choices=("ddpm", "ddim", "dpm++", "dpm++sde"), help="default: the model's own")
    add("--batch-size", type=positive, default=1, help="volumes at a time (default: 1)")
    add("--withhold-copies", action="store_true", help="write no sample that the screen flags")
    add("--real", type=user_path, metavar="DIR", help="the run's scans, if they have moved")
    add("--overwrite", action="store_true", help="replace samples of the same seed in --out")


def run(options: argparse.Namespace) -> int:
    from unet3d.runtime.devices import capability_of, choose_device, choose_precision
    from unet3d.runtime.group import Group
    from unet3d.runtime.placement import Placement
    from unet3d.sampling.job import SampleRequest, write_samples
    from unet3d.startup.finished import FinishedRun

    placement = Placement.from_environment()
    group = Group(placement, _JOIN_SECONDS)
    device = choose_device(options.device, placement)
    precision = choose_precision(options.precision, group.gather(capability_of(device)))
    trained = FinishedRun(options.run, options.checkpoint, options.real)
    pipeline = trained.pipeline()
    request = SampleRequest(
        out=options.out,
        count=options.count,
        seed=options.seed,
        steps=options.steps,
        sampler=options.sampler,
        batch_size=options.batch_size,
        overwrite=options.overwrite,
    )
    picture = write_samples(pipeline, request, group, device, precision)
    if placement.is_main:
        if pipeline.config["trained_on"] == "phantoms":
            say("This model was trained on procedural phantoms, not on real scans.")
        say(f"Wrote {options.count} volumes to {options.out}. Picture: {picture}")
    return 0
