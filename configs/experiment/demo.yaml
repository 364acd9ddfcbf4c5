# @package _global_
# Minutes on a CPU.
defaults:
  - override /model: small
  - override /diffusion: clean

train:
  steps: 1600
  batch_size: 2
  optimizer: muon
  lr: 4.0e-3
  warmup_steps: 40
  betas: [0.9, 0.99]
  checkpoint_every: 400
  validate_every: 400
  validation_cases: 8
  preview_every: 400
  preview_steps: 10
