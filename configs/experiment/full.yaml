# @package _global_
# A single model at 26x256x256, for two 24 GB cards. Set data.root.
defaults:
  - quick
  - _self_
  - override /data: prostate
  - override /model: reference

train:
  epochs: 200 # A longer run starts to copy its scans.
  batch_size: 2
  lr: 5.0e-4
  warmup_steps: 200
  checkpoint_every: 1000
  validate_every: 300
  validation_cases: 32
  quality_samples: 16
  preview_every: 2000
  preview_steps: 20
