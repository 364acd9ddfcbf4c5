"""Judge an autoencoder by how well it reconstructs held-out scans."""

from unet3d.diffusion.spaces.latent import LatentSpace
from unet3d.evaluation.report.autoencoder import autoencoder_section
from unet3d.evaluation.report.report import Report, settings_section
from unet3d.jobs.evaluate.job import EvaluationOptions
from unet3d.jobs.evaluate.reconstruction import reconstruction_of
from unet3d.jobs.trained_run import TrainedRun
from unet3d.training.autoencoder_loader import open_autoencoder


def report_on(run: TrainedRun, options: EvaluationOptions) -> Report:
    model = open_autoencoder(run.folder, run.config.space.monai_range)
    if checkpoint := run.other_checkpoint:
        model.load_state_dict(checkpoint.ema)
    space = LatentSpace(model.to(options.checked_hardware()[0]), run.config.space.tile)
    settings = settings_section(run.measured(model))
    sections = [autoencoder_section(reconstruction_of(run, space)), settings]
    return Report("Evaluation", sections, str(run.path), is_shareable=options.shareable)
