"""Train a model, or resume the run in run.dir."""

import argparse

from unet3d.cli.arguments import add_config_arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument("--print-config", action="store_true", help="print the config and exit")


def run(options: argparse.Namespace) -> int:
    from unet3d.config.load import load_config, to_yaml
    from unet3d.config.rules import require_inputs
    from unet3d.runtime.watchdog.client import Watchdog
    from unet3d.startup.launcher import adopt_launcher_settings

    config = load_config(options.overrides, options.config_dir)
    if options.print_config:
        print(to_yaml(config), end="")
        return 0
    require_inputs(config)
    adopt_launcher_settings(config)
    watchdog = Watchdog(config.watchdog.enabled, config.watchdog.timeout)

    def work() -> None:
        from unet3d.startup.job import run_training

        run_training(config, watchdog)

    return watchdog.run(work)
