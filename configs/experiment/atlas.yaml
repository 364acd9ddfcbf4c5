# @package _global_
# 26x256x256 as an atlas at 26x64x64 and two stages, for two 24 GB cards. Set data.root.
defaults:
  - atlas-quick
  - _self_
  - override /data: prostate

data:
  patch: [24, 32, 32]
model:
  widths: [32, 96]
  coarse_blocks: 3
cascade:
  factors: [[1, 2, 2], [1, 2, 2]]
  steps: [20000]
  widths: [32, 96]
  blocks: 4
  patch: [12, 24, 24]
  batch_size: 16
  lr: 2.0e-3
train:
  steps: 10000
  batch_size: 8
  lr: 2.0e-3
  checkpoint_every: 1000
  validate_every: 1000
  validation_cases: 32
  quality_samples: 16
  preview_every: 5000
