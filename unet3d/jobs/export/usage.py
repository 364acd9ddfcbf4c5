"""The commands and the program on a model card. Capitals stand for what the reader fills in."""

import json
import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from unet3d.config.keys import as_keys, comparable
from unet3d.config.schema import Config
from unet3d.config.user_keys import is_within
from unet3d.pipeline.export import CODE
from unet3d.runtime.plugins import TARGET, is_own
from unet3d.structs import MASK, SOURCE

# Each input's flag, and its argument in Python.
_INPUTS = {
    MASK: ("--masks DIR", 'mask="MASK.nii.gz"'),
    "class": ("--class NAME", 'category="NAME"'),
    "scan": ("--scans DIR", 'scan="SCAN.nii.gz"'),
    "region": ("--regions DIR", 'region="REGION.nii.gz"'),
    SOURCE: ("--sources DIR", 'source="SOURCE.nii.gz"'),
}


@dataclass(frozen=True)
class Usage:
    config: Config
    needs: Sequence[str]  # The inputs that sampling takes.

    @property
    def has_code(self) -> bool:
        return not all(is_own(str(section.class_name)) for section in self.config.plugins)

    @property
    def sample(self) -> str:
        words = ["unet3d sample MODEL --out samples"]
        words += [_INPUTS[n][0] if n in _INPUTS else "--input NAME=VALUE" for n in self.needs]
        if self.has_code:
            words.append("--trust-remote-code")
        return " ".join(words)

    @property
    def python(self) -> str:
        arguments = ["seed=0", *(_INPUTS[name][1] for name in self.needs if name in _INPUTS)]
        if others := [f"{json.dumps(name)}: VALUE" for name in self.needs if name not in _INPUTS]:
            arguments.append(f"inputs={{{', '.join(others)}}}")
        trust = ", trust_remote_code=True" if self.has_code else ""
        return (
            "from unet3d import VolumePipeline\n\n"
            f'pipeline = VolumePipeline.from_pretrained("MODEL"{trust})\n'
            f"(sample,) = pipeline({', '.join(arguments)})\n"
            'sample.save("sample.nii.gz")'
        )

    @property
    def fine_tune(self) -> str:
        words = ["unet3d", "train", "train.init_from=MODEL", "data.root=DIR", "run.dir=runs/tuned"]
        keys = comparable(as_keys(self.config))
        classes = {
            key: value
            for key, value in keys.items()
            if key.endswith(TARGET) and value and not is_own(value) and not is_within(key, ["loss"])
        }
        if classes:
            words += ["--config-dir", f"MODEL/{CODE}", *(f"{k}={v}" for k, v in classes.items())]
        return shlex.join(words)
