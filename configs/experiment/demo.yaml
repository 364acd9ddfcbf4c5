# @package _global_
# Minutes on a CPU.
defaults:
  - override /model: small-wavelet
  - override /diffusion: clean
  - override /space: wavelet

model:
  zero_init: true
  input_skip: true
train:
  steps: 1600
  batch_size: 4
  optimizer: muon
  lr: 4.0e-3
  warmup_steps: 30
  betas: [0.9, 0.99]
  checkpoint_every: 400
  validate_every: 400
  validation_cases: 8
  preview_every: 400
  preview_steps: 10
