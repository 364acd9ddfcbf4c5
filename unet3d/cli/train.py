"""Train a model, or resume the run in run.dir."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from unet3d.cli.arguments import add_config_arguments, user_path
from unet3d.model_kind import kind_of
from unet3d.runtime.launcher_detach import leave_launchers_tree
from unet3d.runtime.memory import frozen_imports
from unet3d.runtime.permissions import note_input
from unet3d.runtime.placement import under_elastic_launcher
from unet3d.runtime.signals import accelerate_command

if TYPE_CHECKING:
    from unet3d.config.schema import Config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument("--print-config", action="store_true", help="print the config and exit")
    parser.add_argument(
        "-m", "--multirun", action="store_true", help="train once with each value, as in seed=0,1"
    )


def _train(config: "Config") -> NoReturn:
    from unet3d.runtime.watchdog.client import Watchdog

    watchdog = Watchdog(config.watchdog.enabled, config.watchdog.timeout)

    def work() -> None:
        with frozen_imports():
            from unet3d.jobs.train.job import run_training

        run_training(config, watchdog)

    watchdog.run(work)


def _train_all_parts(config: "Config") -> NoReturn:
    if not kind_of(config).parts(config, Path()):
        _train(config)
    from unet3d.jobs.train.parts import train_parts

    raise SystemExit(train_parts(config, _train))


def run(options: argparse.Namespace) -> int:
    from unet3d.config.load import load_config, to_yaml
    from unet3d.config.prerequisites import require_inputs
    from unet3d.config.sweeps import sweep_jobs
    from unet3d.jobs.train.launcher import adopt_launcher_settings, warn_of_mixed_recipe

    jobs = sweep_jobs(options.overrides, options.config_dir) if options.multirun else []
    configs = [job.config for job in jobs] or [load_config(options.overrides, options.config_dir)]
    if options.print_config:
        print("---\n".join(map(to_yaml, configs)), end="")
        return 0
    for config in configs:
        require_inputs(config)
        # Before the watchdog and a model's parts start, which then inherit the umask.
        inputs = config.data.root, config.train.init_from, config.space.autoencoder
        note_input(*(user_path(each) for each in inputs if each))
    adopt_launcher_settings(*configs)
    warn_of_mixed_recipe(options.overrides)
    if accelerate_command() and not under_elastic_launcher():
        leave_launchers_tree()
    if not jobs:
        _train_all_parts(configs[0])
    from unet3d.jobs.train.sweep import run_sweep

    return run_sweep(jobs, _train_all_parts)
