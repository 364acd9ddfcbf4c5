# @package _global_
# Seconds: runs every part once and learns nothing.
defaults:
  - override /model: tiny

data:
  phantoms: 12
  shape: [6, 12, 16]
diffusion:
  sampling_steps: 4
train:
  steps: 10
  lr: 1.0e-3
  warmup_steps: 2
  checkpoint_every: 100
  validate_every: 100
  quality_samples: 0
  preview_every: 1000
  preview_count: 2
  preview_steps: 2
