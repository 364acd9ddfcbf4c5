# @package _global_
# 26x256x256 as a base model at 26x64x64 and two stages, for two 24 GB cards. Set data.root.
defaults:
  - quick
  - _self_
  - override /data: prostate

model:
  block_out_channels: [32, 64, 128, 256]
  down_block_types: [DownBlock3D, DownBlock3D, DownBlock3D, AttnDownBlock3D]
  up_block_types: [AttnUpBlock3D, UpBlock3D, UpBlock3D, UpBlock3D]
cascade:
  factors: [[1, 2, 2], [1, 2, 2]]
  steps: [20000]
  widths: [32, 96]
  blocks: 4
  patch: [12, 24, 24]
  batch_size: 16
  lr: 2.0e-3
train:
  epochs: 200 # A longer run starts to copy its scans.
  batch_size: 8
  lr: 1.0e-3
  warmup_steps: 50
  checkpoint_every: 400
  validate_every: 80
  validation_cases: 32
  quality_samples: 16
  preview_every: 400
  preview_steps: 20
