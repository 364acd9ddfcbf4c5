# @package _global_
# The reference job on wavelets (docs/training.md), for a 24 GB card. Set data.root.
defaults:
  - override /data: prostate
  - override /model: reference-wavelet
  - override /diffusion: v
  - override /space: wavelet

data:
  intensity:
    _target_: unet3d.AirMarginScale
model:
  zero_init: true
  input_skip: true
train:
  epochs: 200 # A longer run starts to copy its scans.
  batch_size: 2
  optimizer: muon
  lr: 5.0e-4
  warmup_steps: 200
  betas: [0.9, 0.99]
  validate_every: 300
  preview_every: 2000
  preview_steps: 20
