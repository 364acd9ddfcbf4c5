"""Say whether a job fits, and what time and disk it takes. Needs no GPU and no data."""

import argparse
import json
from pathlib import Path

from unet3d.checks.planner.targets import CARDS, choose_target
from unet3d.cli.arguments import add_config_arguments, gibibytes, positive
from unet3d.model_kind import kind_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    add = parser.add_argument
    add("--gpu", type=str.lower, help=f"{', '.join(CARDS)} (default: this machine)")
    add("--gpus", type=positive, help="how many processes")
    add("--memory", type=gibibytes, help="memory of each card, as in 24GB")
    add("--json", action="store_true", help="print one JSON object")


def run(options: argparse.Namespace) -> int:
    from unet3d.config.load import load_config

    target = choose_target(options.gpu, options.memory, options.gpus)
    config = load_config(options.overrides, options.config_dir)

    import torch

    from unet3d.checks.planner.job import JobPlan
    from unet3d.checks.planner.plan import Planner
    from unet3d.jobs.totals import Totals

    if config.hardware.threads:
        torch.set_num_threads(config.hardware.threads)  # A CPU is timed as it will train.
    planner = Planner(target)
    parts = [part.config for part in kind_of(config).parts(config, Path())] or [config]
    *earlier, last = jobs = [JobPlan(each, planner) for each in parts]
    totals = Totals(config, jobs, planner)
    if options.json:
        record = last.as_json() | {"fits": all(job.fits for job in jobs)}
        record |= {"earlier_stages": [job.as_json() for job in earlier], "totals": totals.as_json()}
        print(json.dumps(record))
        return 0
    for number, job in enumerate(jobs):
        print(f"Stage {number}. {job}\n" if earlier else f"{job}\n")
    print(totals)
    return 0
