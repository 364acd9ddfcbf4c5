# @package _global_
# The reference model with the classic recipe, for a 24 GB card. Set data.root.
defaults:
  - override /data: prostate
  - override /model: reference
  - override /diffusion: ddpm

data:
  augment: # The classic network has no input that could tell it of a flip or a zoom.
    flip_probability: 0.0
    zoom_probability: 0.0
    tell_model: false
  intensity:
    _target_: unet3d.AirMarginScale
train:
  steps: 100000
  batch_size: 1
  lr: 1.0e-4
  lr_schedule: cosine
  warmup_steps: 1000
