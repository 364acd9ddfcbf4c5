"""Expand overrides such as `train.lr=1e-3,4e-3` into the jobs of a sweep, by Hydra's sweeper."""

import hashlib
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from hydra import initialize_config_dir
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from unet3d.config.files import CONFIG_DIR
from unet3d.config.keys import is_path_key, key_of
from unet3d.config.load import load_config
from unet3d.config.schema import Config
from unet3d.runtime.errors import InputError

_MOST_JOBS = 1000
_LONGEST_NAME = 120


@dataclass(frozen=True)
class SweepJob:
    name: str  # Of its folder.
    config: Config

    def under(self, folder: str) -> Config:
        return replace(self.config, run=replace(self.config.run, dir=str(Path(folder, self.name))))


def _quoted(override: str) -> str:
    """Paths, as Hydra's grammar takes them. Commas part them, unless they belong to one."""
    key, _, value = override.partition("=")
    is_path = is_path_key(key_of(override)) or (key == "experiment" and "/" in value)
    if not is_path or value.startswith(("'", '"')):
        return override
    is_one = key == "run.dir" or Path(value).expanduser().exists()
    parts = [value] if is_one else value.split(",")
    quoted = (p if p == "null" else "'{}'".format(p.replace("'", r"\'")) for p in parts)
    return f"{key}={','.join(quoted)}"


def _expand(overrides: Sequence[str]) -> list[list[str]]:
    try:
        with initialize_config_dir(str(CONFIG_DIR), version_base="1.3"):
            parser = OverridesParser.create(GlobalHydra.instance().config_loader())
            parsed = parser.parse_overrides([*map(_quoted, overrides)])
            sweeps = (each.sweep_iterator() for each in parsed if each.is_discrete_sweep())
            jobs = math.prod(len([*islice(values, _MOST_JOBS + 1)]) for values in sweeps)
            if not 0 < jobs <= _MOST_JOBS:
                raise InputError(f"A sweep has 1 to {_MOST_JOBS:,} jobs. Change its values.")
            (expanded,) = BasicSweeper.split_arguments(parsed, max_batch_size=None)
    except HydraException as error:
        raise InputError(
            f"Cannot expand the sweep: {str(error).splitlines()[0]}\nGive values as in seed=0,1, "
            "seed='range(3)' or data.shape=[8,16,16],[16,32,32]."
        ) from None
    return [[_unquoted(each) for each in job] for job in expanded]


def _unquoted(override: str) -> str:
    found = re.fullmatch(r"([^=]+)='(.*)'", override)
    is_path = found and (is_path_key(key_of(override)) or found[1] == "experiment")
    return "{}={}".format(found[1], found[2].replace(r"\'", "'")) if found and is_path else override


def _folder_name(overrides: Sequence[str]) -> str:
    """As Hydra's `override_dirname`. A name that had to be altered ends in a digest."""
    name = ",".join(sorted(each.lstrip("+") for each in overrides)) or "job"
    safe = re.sub(r"[^\w=,.+\[\]-]", "_", name, flags=re.ASCII)[:_LONGEST_NAME]
    digest = hashlib.sha256(name.encode(errors="replace")).hexdigest()[:8]
    return name if safe == name else f"{safe}-{digest}"


def _swept_before(overrides: Sequence[str], swept: set[str]) -> set[str]:
    """Return the keys that name the jobs in this sweep's folder, where they are given again."""
    values = {key_of(each): each.partition("=")[2] for each in overrides}
    if values.get("run.dir") in (None, "null"):
        return set()
    names = [run.parent.name for run in Path(values["run.dir"]).expanduser().glob("*/config.yaml")]
    if _folder_name([each for each in overrides if key_of(each) in swept]) in names:
        return set()
    return {key for key in values for name in names if re.search(f"(^|,){re.escape(key)}=", name)}


def sweep_jobs(overrides: Sequence[str], config_dir: Path | None) -> list[SweepJob]:
    """Every job is composed first, so that a mistake in the last costs no training."""
    if mistakes := [each for each in overrides if "=" not in each]:
        load_config(mistakes)  # Which names the first.
    expanded = _expand(overrides)
    swept = {key_of(each) for job in expanded for each in set(job) - set(expanded[0])}
    swept |= _swept_before(expanded[0], swept)
    # The seed chooses who is held out, and runs that differ in that cannot be compared.
    unseeded = [each for each in expanded[0] if key_of(each) != "seed" or "seed" not in swept]
    split_seed, jobs = load_config(unseeded, config_dir).split_seed, {}
    for own in expanded:
        name = _folder_name([each for each in own if key_of(each) in swept])
        config = load_config(own, config_dir, sweep_job=name)
        if config.data.split_seed is None:
            config.data.split_seed = split_seed
        jobs[name] = SweepJob(name, config)
    return [*jobs.values()]
