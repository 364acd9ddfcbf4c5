# @package _global_
# An atlas and its network, for up to about 32x64x64 voxels on a CPU. See docs/training.md.
defaults:
  - override /diffusion: v

atlas:
  enabled: true
data:
  patch: [16, 16, 16]
  augment:
    zoom_probability: 0.0 # Resampling blurs the texture that the model should learn.
  intensity:
    _target_: unet3d.StretchedScale
model:
  _target_: unet3d.StageNetwork
  factors: [2, 2, 2]
  widths: [16, 32]
  coarse_blocks: 2
diffusion:
  shift: 0.4 # The guide has the layout already, so training spends its time at low noise.
  times: logit-normal
  sampler: dpm++
  sampling_steps: 10
  step_placement: karras
condition:
  label_head: true # A stage above it then takes scans without a mask too.
  drop_probability: 0.0
train:
  steps: 8000
  batch_size: 4
  optimizer: muon
  lr: 8.0e-3
  warmup_steps: 100
  betas: [0.9, 0.99]
  checkpoint_every: 2000
  validate_every: 2000
  validation_cases: 8
  preview_every: 8000
  preview_count: 2
  preview_steps: 10
