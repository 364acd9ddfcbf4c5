"""The method, a network and the units together: what is saved, loaded and sampled."""

from unet3d.pipeline.pipeline import VolumePipeline

__all__ = ["VolumePipeline"]
