"""Say what a job costs and whether it fits. Needs no GPU and no data."""

import argparse
import json
from pathlib import Path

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
    from unet3d.config.cascade import stage_configs
    from unet3d.config.load import load_config

    target = choose_target(options.gpu, options.memory, options.gpus)
    config = load_config(options.overrides, options.config_dir)

    from unet3d.checks.planner.job import JobPlan
    from unet3d.checks.planner.plan import Planner

    *earlier, last = (JobPlan(each, Planner(target)) for each in stage_configs(config, Path()))
    if options.json:
        record = last.as_json() | {"fits": all(plan.fits for plan in (*earlier, last))}
        print(json.dumps(record | {"earlier_stages": [plan.as_json() for plan in earlier]}))
    elif earlier:
        for number, plan in enumerate((*earlier, last)):
            print(f"Stage {number}. {plan}\n")
    else:
        print(last)
    return 0
