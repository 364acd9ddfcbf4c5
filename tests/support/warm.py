"""Do once, in the server that commands are forked from, what each of them would do first."""

import gc
import importlib

import PIL.Image

from unet3d.config.keys import defaults, marks_of
from unet3d.config.load import load_config
from unet3d.evaluation.report import charts
from unet3d.evaluation.report.figure_files import PaperFigure

for name in (
    *(
        "unet3d.cli.main",
        "unet3d.jobs.propose.sizing",
        "unet3d.jobs.sample.setup",
        "unet3d.jobs.convert",
    ),
    *("unet3d.config.sweeps", "unet3d.jobs.train.sweep", "diffusers.guiders", "torch.profiler"),
    *("monai.metrics", "highdicom", "torch.distributed.optim", "multiprocessing.synchronize"),
    *("accelerate.commands.accelerate_cli", "torch.distributed.run"),
):
    importlib.import_module(name)
load_config()
for key in defaults():
    marks_of(key)
PIL.Image.preinit()
axes = charts._axes("Fonts", "and", "mathematics")
axes.semilogy([1e-3, 1], label="are loaded by the first chart")
PaperFigure("warm", lambda: charts._with_legend(axes)).files()
gc.freeze()
gc.enable()
