# @package _global_
# Learn to draw one kind of lesion into scans. `unet3d audit --insert` fits it. See docs/editing.md.
defaults:
  - override /data: folder
  - override /diffusion: v

data:
  crop: mask
  shape: [48, 192, 192] # The box around each scan's lesions that patches are cut from.
  spacing: [3.0, 1.0, 1.0]
  spacing_tolerance: 0.2 # Resampling would change the noise that the model should learn.
  patch: [8, 32, 32]
  augment:
    zoom_probability: 0.0
    tell_model: false # The scan around a lesion shows its side.
  intensity:
    _target_: unet3d.StretchedScale
model:
  _target_: unet3d.StageNetwork
  factors: [1, 4, 4]
  widths: [16, 48]
  coarse_blocks: 3
diffusion:
  shift: 1.0
  sampler: dpm++
  sampling_steps: 12
  step_placement: karras
condition:
  name: lesion
  drop_probability: 0.0
train:
  steps: 10000
  batch_size: 4
  optimizer: muon
  lr: 8.0e-3
  warmup_steps: 100
  betas: [0.9, 0.99]
  checkpoint_every: 2500
  validate_every: 2500
  validation_cases: 8
  preview_every: 5000
  preview_count: 2
  preview_steps: 12
