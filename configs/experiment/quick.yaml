# @package _global_
# A single model for small volumes, in minutes on a CPU.
defaults:
  - override /model: small-3d
  - override /diffusion: v

data:
  augment:
    zoom_probability: 0.0 # Resampling blurs the texture that the model should learn.
  intensity:
    _target_: unet3d.StretchedScale
model:
  zero_init: true
  input_skip: true
diffusion:
  sampler: dpm++
  step_placement: karras
  autoguidance: 2.0
condition:
  label_head: true
train:
  steps: 1000
  batch_size: 4
  optimizer: muon
  lr: 4.0e-3
  warmup_steps: 30
  betas: [0.9, 0.99]
  checkpoint_every: 250
  validate_every: 250
  validation_cases: 8
  preview_every: 500
  preview_steps: 10
