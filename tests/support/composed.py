"""Let Hydra merge each choice of packaged groups once, since that is most of a config's cost."""

import hashlib
import os
import pickle
from contextlib import suppress
from pathlib import Path

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra.core.override_parser.overrides_parser import OverridesParser

from unet3d.config import load
from unet3d.config.files import GROUPS, choices
from unet3d.runtime.atomic import atomic_file

compose_afresh = load._compose
_PACKAGED = {f"{group}={name}" for group in GROUPS for name in choices(group)}


def _merged(groups):
    name = hashlib.sha256(" ".join(groups).encode()).hexdigest()
    file = Path(os.environ["COMPOSED_CONFIGS"], name)
    if not file.exists():
        with atomic_file(file) as partial:
            partial.write_bytes(pickle.dumps(compose_afresh(groups, None)))
    return pickle.loads(file.read_bytes())


def compose(overrides, config_dir):
    """Users' own files, and whatever Hydra refuses, go the whole way."""
    groups = [each for each in overrides if each.partition("=")[0] in GROUPS]
    if config_dir is None and _PACKAGED.issuperset(groups):
        with suppress(Exception):
            values = [each for each in overrides if each not in groups]
            parsed, config = OverridesParser.create().parse_overrides(values), _merged(groups)
            if not any(each.is_sweep_override() for each in parsed):
                ConfigLoaderImpl._apply_overrides_to_config(parsed, config)
                return config
    return compose_afresh(overrides, config_dir)


load._compose = compose
