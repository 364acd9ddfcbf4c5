"""Say what a job costs and whether it fits. Needs no GPU and no data."""

import argparse
import json

from unet3d.checks.planner.targets import CARDS, choose_target
from unet3d.cli.arguments import add_config_arguments, gibibytes, positive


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

    from unet3d.checks.planner.job import JobPlan
    from unet3d.checks.planner.plan import Planner

    plan = JobPlan(config, Planner(target))
    print(json.dumps(plan.as_json()) if options.json else plan)
    return 0
