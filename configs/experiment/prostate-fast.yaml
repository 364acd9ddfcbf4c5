# @package _global_
# The reference job on wavelets (docs/recipes.md), for a 24 GB card. Set data.root.
defaults:
  - override /data: prostate
  - override /model: reference-wavelet
  - override /diffusion: v
  - override /space: wavelet

model:
  zero_init: true
  input_skip: true
train:
  steps: 20000
  batch_size: 2
  optimizer: muon
  lr: 5.0e-4
  warmup_steps: 500
  betas: [0.9, 0.99]
  preview_every: 2000
  preview_steps: 20
